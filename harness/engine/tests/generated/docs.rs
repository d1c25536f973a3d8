//! The docs as a whole: their links lead somewhere, and the manual stays short enough to read.

use std::{
    fs,
    path::{Path, PathBuf},
};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use walkdir::WalkDir;

use crate::in_checkout;

const MOST_PAGES: usize = 10;
const MOST_WORDS: usize = 15_000;

fn pages(folder: &str, depth: usize) -> Vec<PathBuf> {
    let files = WalkDir::new(in_checkout(folder)).max_depth(depth).into_iter();
    let files = files.map(|entry| entry.unwrap().into_path());
    files.filter(|file| file.extension().is_some_and(|it| it == "md")).collect()
}

/// The anchor of each heading, as GitHub makes it.
fn anchors(text: &str) -> Vec<String> {
    let (mut anchors, mut heading) = (Vec::new(), String::new());
    for event in Parser::new(text) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(words) | Event::Code(words) => heading.push_str(&words),
            Event::End(TagEnd::Heading(_)) => {
                heading.retain(|letter| letter.is_alphanumeric() || " -_".contains(letter));
                anchors.push(heading.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

fn broken_links(page: &Path) -> Vec<String> {
    let resolves = |link: &str| {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let file = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
        let has_anchor = || anchors(&fs::read_to_string(&file).unwrap()).iter().any(|it| it == anchor);
        file.exists() && (anchor.is_empty() || has_anchor())
    };
    let text = fs::read_to_string(page).unwrap();
    let links = Parser::new_ext(&text, Options::ENABLE_TABLES).filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. }) => Some(dest_url.into_string()),
        _ => None,
    });
    links.filter(|link| !link.contains("://") && !resolves(link)).collect()
}

#[test]
fn every_link_and_anchor_resolves() {
    let all = [pages("", 1), pages("docs", usize::MAX)].concat();
    let broken = all.iter().map(|page| (page, broken_links(page))).filter(|(_, links)| !links.is_empty());
    let broken = Vec::from_iter(broken);
    assert!(broken.is_empty(), "these links lead nowhere: {broken:#?}");
}

#[test]
fn a_planted_broken_link_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("a.md");
    fs::write(&page, "# It's `here`\n\n[1](#its-here) [2](a.md#its-here) [3](#gone) [4](b.md)").unwrap();
    assert_eq!(broken_links(&page), ["#gone", "b.md"]);
}

#[test]
fn the_manual_stays_short() {
    let manual = pages("docs", 1);
    let words = manual.iter().map(|page| fs::read_to_string(page).unwrap().split_whitespace().count());
    let (pages, words) = (manual.len(), words.sum::<usize>());
    assert!(
        pages <= MOST_PAGES && words <= MOST_WORDS,
        "docs/ has {pages} pages and {words} words: cut some, or move what is for look-up to docs/reference"
    );
}
