//! What a search ran of the change from its baseline, and what it left.

use serde::{Deserialize, Serialize};

use super::phrases::{count, plain, up_to};
use crate::worker::watch::Watch;

/// The terminal and the summary show this many lines. The page has all.
const MOST_SHOWN: usize = 15;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Change {
    pub lines: u64,
    pub unreached: Vec<Unreached>,
    pub not_followed: u64,
    pub unread_files: u64,
    pub variations: u64,
    #[serde(default)]
    pub compared: u64,
    #[serde(default)]
    pub differed: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Unreached {
    pub file: String,
    pub function: String,
    pub line: u32,
    pub text: String,
}

impl Change {
    pub(crate) fn of(watch: &Watch, variations: u64) -> Self {
        let (changed, (compared, differed)) = (watch.changed(), *watch.contrasted.lock());
        let unreached = changed.iter().filter(|(_, ran)| !ran).map(|(it, _)| Unreached {
            file: it.file.clone(),
            function: it.function.clone(),
            line: it.line,
            text: it.text.clone(),
        });
        Self {
            lines: changed.len() as u64,
            unreached: unreached.collect(),
            not_followed: watch.edits.not_followed,
            unread_files: watch.edits.unread_files,
            variations,
            compared,
            differed,
        }
    }

    /// What two shards left between them.
    pub(crate) fn joined(mut self, other: &Self) -> Self {
        let theirs: std::collections::HashSet<_> = other.unreached.iter().collect();
        self.unreached.retain(|line| theirs.contains(line));
        let (compared, differed) = (self.compared + other.compared, self.differed + other.differed);
        Self { variations: self.variations + other.variations, compared, differed, ..self }
    }

    /// None of it is the library's own text. A run that has `found` something has seen a difference.
    pub(crate) fn headline(&self, found: bool) -> String {
        let (left, lines) = (self.unreached.len(), count(self.lines as usize, "changed line"));
        let (is_unseen, compared) =
            (!found && self.compared > 0 && self.differed == 0, count(self.compared as usize, "case"));
        let unseen = format!(
            "No changed function returned or altered anything else than before, in {compared} compared. \
             That is right for a refactoring, but a new behaviour has gone untested."
        );
        let mut sentences = vec![match left {
            _ if self.lines + self.not_followed + self.unread_files == 0 => {
                "No function or constant has changed.".to_owned()
            }
            _ if self.lines == 0 => "No changed line could be followed.".to_owned(),
            0 if is_unseen => unseen.clone(),
            0 => format!("Cases ran {} of {lines}.", self.lines),
            _ => format!("No case ran {left} of {lines}, so this run says nothing about those."),
        }];
        sentences.extend((left > 0 && is_unseen).then_some(unseen));
        if self.not_followed > 0 {
            let changes = count(self.not_followed as usize, "change");
            sentences.push(format!("Not followed: {changes} with no line of a function to show for it."));
        }
        if self.unread_files > 0 {
            let files = count(self.unread_files as usize, "changed file");
            sentences.push(format!("Not followed: {files} past the limit, or not valid Python."));
        }
        sentences.join(" ")
    }

    /// The first of the unreached lines, and then how many more there are.
    pub(crate) fn shown(&self) -> Vec<String> {
        let line =
            |it: &Unreached| plain(&format!("{}:{}, in {}: {}", it.file, it.line, it.function, it.text));
        up_to(self.unreached.iter().map(line).collect(), MOST_SHOWN)
    }
}
