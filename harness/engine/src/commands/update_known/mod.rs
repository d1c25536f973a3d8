//! Bringing a user's known-failures file up to date with a run, and keeping what they wrote in it.

mod comments;
mod forms;

use std::{
    fs,
    path::{Path, PathBuf},
};

use toml_edit::{Array, DocumentMut, Item, Table, value};

use crate::{
    case::real::traits,
    findings::known::KnownFile,
    report::{Finding, Report, Shows, by_cause, text::plain},
    support::{
        error::{Error, Result},
        files::{unused, write_whole},
        version,
    },
};

#[derive(Default)]
pub struct Changes {
    pub added: Vec<String>,
    /// New causes that an entry could not stand for, and why.
    pub left_out: Vec<(String, &'static str)>,
}

/// The file, if it is there to be run with. If not, checks that it could be written after the run.
pub fn existing(file: &Path) -> Result<Option<PathBuf>> {
    match file.ancestors().find(|path| path.exists()) {
        Some(found) if found == file => Ok(Some(file.to_owned())),
        Some(found) if !found.is_dir() => Err(Error::Usage(format!("{} is not a folder", found.display()))),
        _ => Ok(None),
    }
}

/// Witnesses are written first and the file last and whole, so a failure leaves the old one working.
pub fn update(file: &Path, report: &Report) -> Result<Changes> {
    let shipped = KnownFile::shipped(&report.library.name)?;
    let origin = if file.exists() { Some(file.to_owned()) } else { shipped };
    let old = origin.as_deref().map_or_else(|| Ok(empty()), read)?;
    let parsed = old.trim_start_matches('\u{feff}').parse::<DocumentMut>();
    let mut document = parsed.map_err(|error| Error::Usage(format!("{}: {error}", file.display())))?;
    let current = |entry: &mut Table| forms::drop_stale(entry, &report.stale);
    let (mut entries, last_comments) = comments::take_entries(&mut document, current);
    if let Some(shipped) = origin.as_deref().filter(|origin| *origin != file) {
        for entry in entries.iter_mut() {
            let id = text_of(entry, "id").to_owned();
            let copy = |form: &mut Table| {
                let witness = shipped.with_file_name(text_of(form, "witness"));
                copy_witness(&witness, file, &id).map(|copy| form["witness"] = value(copy))
            };
            copy(entry)?;
            forms::others(entry).try_for_each(copy)?;
        }
    }
    let mut changes = Changes::default();
    // A finding with a reason is one that a shipped entry explains, and the file now has that entry.
    for group in by_cause(&report.findings).filter(|group| !group[0].known && group[0].reason.is_none()) {
        let first = &group[0];
        if let Some(why) = objection(first) {
            changes.left_out.push((first.cause.clone(), why));
            continue;
        }
        // An entry for another version may have come from the same case.
        let id = unused(&first.cause, |id| entries.iter().any(|entry| text_of(entry, "id") == id));
        let witness = copy_witness(&report.folder.join(&first.case), file, &id)?;
        entries.push(entry(&id, group, &report.library.version, &witness));
        changes.added.push(id);
    }
    if !file.exists() || !changes.added.is_empty() || !report.stale.is_empty() {
        document["known"] = Item::ArrayOfTables(entries);
        document.set_trailing(last_comments + document.trailing().as_str().unwrap_or_default());
        let ending = if old.contains("\r\n") { "\r\n" } else { "\n" };
        write_whole(file, &document.to_string().lines().flat_map(|line| [line, ending]).collect::<String>())?;
    }
    Ok(changes)
}

fn empty() -> String {
    toml::to_string(&KnownFile::empty()).expect("it is a table")
}

fn read(file: &Path) -> Result<String> {
    fs::read_to_string(file).map_err(Error::io("read", file))
}

fn text_of<'a>(entry: &'a Table, key: &str) -> &'a str {
    entry.get(key).and_then(Item::as_str).unwrap_or_default()
}

/// A witness must fail every time, and `needs` mean little until the case is reduced.
fn objection(finding: &Finding) -> Option<&'static str> {
    if finding.shows != Shows::Always {
        Some("it does not show every time in a fresh process, so its witness would go stale")
    } else if !finding.reduced || (finding.needs.is_empty() && finding.site.is_none()) {
        Some("it is not reduced to what it needs, so its entry could hide other bugs")
    } else {
        None
    }
}

fn entry(id: &str, group: &[Finding], version: &str, witness: &str) -> Table {
    // Open above, so that the release which fixes the bug makes the entry stale.
    let range = Some(format!(">={version}")).filter(|range| version::in_range(version, range) == Ok(true));
    let mut entry = Table::new();
    entry["id"] = value(id);
    entry["versions"] = value(range.as_deref().unwrap_or("*"));
    entry["reason"] = value(plain(group[0].heading()));
    let models = Array::from_iter(group[0].models.iter().filter(|it| *it != traits::GENERATED));
    entry.extend((!models.is_empty()).then(|| ("models", value(models))));
    entry.extend(group[0].cure.as_ref().map(|cure| ("cure", value(&cure.advice))));
    entry["clauses"] = value(group.iter().map(|finding| finding.clause.to_string()).collect::<Array>());
    if let Some(error) = &group[0].error {
        entry["errors"] = value(Array::from_iter([error]));
    }
    // A site has the traits among the needs.
    let site = group[0].site.as_ref().map(|site| site.key.as_str());
    let traits = traits::parts(site.unwrap_or_default()).1;
    let needs = Array::from_iter(group[0].needs.iter().filter(|need| !traits.contains(*need)));
    entry.extend((!needs.is_empty()).then(|| ("needs", value(needs))));
    entry.extend(site.map(|site| ("site", value(site))));
    entry["witness"] = value(witness);
    entry
}

/// Copies a case into a folder beside `file`, over no other, and returns its path from there.
fn copy_witness(case: &Path, file: &Path, id: &str) -> Result<String> {
    let text = read(case)?;
    let folder = format!("{}-witnesses", file.file_stem().unwrap_or_default().display());
    let relative = |name: &str| format!("{folder}/{name}.toml");
    let taken =
        |name: &str| fs::read(file.with_file_name(relative(name))).is_ok_and(|old| old != text.as_bytes());
    let witness = relative(&unused(&id.replace('/', "-"), taken));
    write_whole(&file.with_file_name(&witness), &text).map(|()| witness)
}
