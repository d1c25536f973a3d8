//! The workflow commands that put findings beside the lines of a change.

use std::path::Path;

use crate::{
    report::{Finding, Report, by_cause, text},
    support::error::Exit,
    worker::base::git::{ask, git},
};

/// GitHub shows no more of one kind for a step.
const MOST: usize = 10;

/// One for each of the first findings, and with what room is left, for their other changed lines.
pub fn of(report: &Report) -> Vec<String> {
    let tracked = ask(&mut git(Path::new("."), &["ls-files", "--full-name", "-z", ":/*.py"]));
    let tracked = tracked.ok().and_then(Result::ok).unwrap_or_default();
    let new = by_cause(&report.findings).map(|group| &group[0]).filter(|finding| !finding.known).take(MOST);
    let mut all = Vec::from_iter(new.flat_map(|finding| (0..).zip(about(finding, &tracked))));
    all.sort_by_key(|(rank, _)| *rank);
    let verdict = (all.is_empty() && report.exit() != Exit::Clean).then(|| error(&text::verdict(report)));
    all.into_iter().take(MOST).map(|(_, line)| line).chain(verdict).collect()
}

pub fn error(message: &str) -> String {
    format!("::error title=offcheck::{}", data(message))
}

fn about(finding: &Finding, tracked: &str) -> Vec<String> {
    let (added, removed): (Vec<_>, Vec<_>) = finding.changed.iter().partition(|it| !it.removed);
    // The number of a removed line is the baseline's, and near where it was.
    let changed = if added.is_empty() { removed } else { added }.into_iter().map(|it| &it.line);
    let lines =
        changed.chain(finding.site.iter().flat_map(|site| &site.line).filter(|_| finding.changed.is_empty()));
    let mut places = Vec::from_iter(lines.filter_map(|line| {
        let files = tracked.split('\0').filter(|file| Path::new(file).ends_with(&line.file));
        Some(format!("file={},line={},", property(files.min_by_key(|file| file.len())?), line.line))
    }));
    places.extend(places.is_empty().then(String::new));
    let cure =
        finding.cure.as_ref().map_or(String::new(), |cure| format!("\nCure: {}", text::plain(&cure.advice)));
    let (title, message) =
        (property(&text::plain(finding.heading())), data(&(text::plain(&finding.message) + &cure)));
    places.iter().map(|place| format!("::error {place}title={title}::{message}")).collect()
}

fn data(text: &str) -> String {
    text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A")
}

fn property(text: &str) -> String {
    data(text).replace(':', "%3A").replace(',', "%2C")
}
