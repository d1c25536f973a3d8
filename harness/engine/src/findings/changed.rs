//! The lines that differ from a baseline's, among those that a case runs.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    path::PathBuf,
};

use similar::{ChangeTag, TextDiff};

use super::{
    baseline::{Answer, Baseline},
    cause::{Cause, ChangedLine},
};
use crate::{
    case::Case,
    support::error::Result,
    worker::{Worker, execute},
};

/// A rewrite of the whole library says nothing about one finding.
const MOST_LINES: usize = 12;

/// Notes whether the baseline passes the case of a cause and, unless it fails alike, the lines which differ.
pub fn trace(tested: &mut Worker, baseline: &Baseline, cause: &mut Cause) -> Result<()> {
    let answer = baseline.ask(&cause.failure)?;
    if answer == Answer::Differs {
        baseline.lead_with_news(&mut cause.failure)?;
    }
    if answer != Answer::FailsAlike {
        cause.changed = changed_lines(tested, baseline, &cause.failure.case)?;
        cause.passes_on = (answer == Answer::Passes).then(|| baseline.name.clone());
        cause.new_since = Some(baseline.name.clone());
    }
    Ok(())
}

/// In the order of a diff.
fn changed_lines(tested: &mut Worker, baseline: &Baseline, case: &Case) -> Result<Vec<ChangedLine>> {
    let now = execute::lines(tested, case)?.unwrap_or_default();
    let before = execute::lines(&mut *baseline.worker()?, case)?.unwrap_or_default();
    let ran = now.iter().map(|line| (false, line)).chain(before.iter().map(|line| (true, line)));
    let ran = HashMap::<_, _>::from_iter(ran.map(|(old, it)| ((old, &*it.file, it.line as usize), it)));
    let mut changed = Vec::new();
    for file in now.iter().chain(&before).map(|line| line.file.as_str()).collect::<BTreeSet<_>>() {
        let read =
            |folders: &[PathBuf]| folders.iter().find_map(|each| fs::read_to_string(each.join(file)).ok());
        let (old, new) = (read(&baseline.source.folders), read(&baseline.source.tested));
        let (old, new) = (old.unwrap_or_default(), new.unwrap_or_default());
        // A checkout may have other line endings than a release.
        let (old, new): (Vec<_>, Vec<_>) = (old.lines().collect(), new.lines().collect());
        for change in TextDiff::from_slices(&old, &new).iter_all_changes() {
            let (removed, index) = match change.tag() {
                ChangeTag::Delete => (true, change.old_index()),
                ChangeTag::Insert => (false, change.new_index()),
                ChangeTag::Equal => continue,
            };
            let line = index.and_then(|index| ran.get(&(removed, file, index + 1)));
            changed.extend(line.map(|&line| ChangedLine { removed, line: line.clone() }));
        }
    }
    changed.truncate(MOST_LINES);
    Ok(changed)
}
