//! A group of failures that have one explanation, and the example that stands for it.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use offcheck_protocol::Line;
use serde::{Deserialize, Serialize};

use super::known::Entry;
use crate::{
    case::{Case, Tag, Tags, real::traits},
    support::dice::Dice,
    worker::execute::Failure,
};

/// A cure is tried on so many failing cases, beside the reduced one.
const MOST_EXAMPLES: usize = 6;

/// When a finding shows in a fresh process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Shows {
    /// Every time.
    #[default]
    Always,
    /// Not every time.
    Sometimes,
    /// Only after other cases have run in that process.
    AfterEarlierCases,
}

impl Shows {
    pub(crate) fn caveat(self) -> Option<&'static str> {
        match self {
            Self::Always => None,
            Self::Sometimes => Some("It shows only sometimes."),
            Self::AfterEarlierCases => Some("It shows only after earlier cases in the same process."),
        }
    }
}

/// A line of the library that a finding's case runs, and that the change added or removed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChangedLine {
    /// If so, the line and its number are the baseline's.
    pub removed: bool,
    /// The line.
    #[serde(flatten)]
    pub line: Line,
}

/// A change under which the failing cases pass. docs/reference/reports.md describes the fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(
    missing_docs,
    reason = "docs/reference/reports.md describes every field, for files and for code alike"
)]
pub struct Cure {
    pub advice: String,
    pub lines: Option<String>,
    pub cases: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Cause {
    pub failure: Failure,
    /// What a case must have to fail for this reason.
    pub needs: Vec<Tag>,
    pub known: Option<Entry>,
    /// An entry that says what the bug is, and does not excuse it.
    pub explained_by: Option<Entry>,
    pub advisory: bool,
    /// Whether the baseline fails in the same way.
    pub old: bool,
    /// The baseline or release that does not fail in this way.
    pub new_since: Option<String>,
    /// That one again, if it passes the case.
    pub passes_on: Option<String>,
    /// The lines of its case which differ there, or on one that fails it in another way.
    pub changed: Vec<ChangedLine>,
    /// The library's lines that its case runs, and its nearest passing neighbour does not.
    pub suspects: Vec<Line>,
    /// Those that no passing neighbour runs.
    pub signature: Vec<Line>,
    /// The index of the cause that this is another face of. It is then reported only with that one.
    pub face_of: Option<usize>,
    /// The reduced causes that it has taken in. They may still be other bugs, so their cases are kept.
    pub alike: Vec<Cause>,
    /// How many earlier findings of a replay would have had its name.
    pub namesakes: usize,
    /// How many of its later cases were reduced too, in case they have another cause.
    pub second_looks: u64,
    /// The cases that failed for this reason.
    pub count: u64,
    pub reduced: bool,
    pub reduce_seconds: f64,
    /// The cases run, and the seconds gone, when it was first seen.
    pub found_after: (u64, f64),
    pub shows: Shows,
    /// What must run before it in the same process.
    pub earlier: Vec<Case>,
    /// The file that it was replayed from.
    pub source: Option<PathBuf>,
    /// A plain script that has been seen to show it.
    pub script: Option<String>,
    /// The real models that show it, and the layouts in which they do.
    pub models: BTreeSet<String>,
    pub layouts: BTreeSet<String>,
    /// The budgets with which the planner meets it at full size, if that was tried.
    pub max_memory: Option<Vec<String>>,
    /// Some of its real models' cases as they failed, each in another layout.
    pub examples: Vec<Case>,
    pub cure: Option<Cure>,
}

impl Cause {
    pub fn new(failure: Failure) -> Self {
        let needs = possible_needs(&failure).into_iter().find(|needs| !needs.is_empty()).unwrap_or_default();
        Self {
            models: failure.case.origin().map(|(model, _)| model.clone()).into_iter().collect(),
            layouts: failure.case.origin().and_then(|(_, layout)| layout.cloned()).into_iter().collect(),
            failure,
            needs,
            count: 1,
            ..Self::default()
        }
    }

    /// Counts one more failure with it.
    pub fn meet(&mut self, failure: &Failure) {
        self.count += 1;
        if let Some((model, layout)) = failure.case.origin() {
            self.models.insert(model.clone());
            self.layouts.extend(layout.cloned());
            self.keep_example(failure);
        }
    }

    pub fn keep_example(&mut self, failure: &Failure) {
        let is_other = |example: &Case| example.origin() != failure.case.origin();
        let is_wanted = self.is_new() && failure.site.is_some() && self.examples.len() < MOST_EXAMPLES;
        if is_wanted && self.examples.iter().all(is_other) {
            self.examples.push(failure.case.up_to(failure.step));
        }
    }

    /// Counts the failures of another with it.
    pub fn join(&mut self, other: &Self) {
        self.count += other.count;
        self.models.extend(other.models.iter().cloned());
        self.layouts.extend(other.layouts.iter().cloned());
    }

    pub fn entry(&self) -> Option<&Entry> {
        self.known.as_ref().or(self.explained_by.as_ref())
    }

    /// Its place, and the traits that it needs, as reports and known failures spell them.
    pub fn site(&self) -> Option<String> {
        let traits = self.needs.iter().filter(|need| matches!(need, Tag::Trait(_))).map(ToString::to_string);
        let own = || Some(traits::key(self.failure.place()?, &traits.collect()));
        self.entry().map_or_else(own, |entry| entry.site.clone())
    }

    /// Whether it fails the run.
    pub fn is_new(&self) -> bool {
        self.known.is_none() && !self.old && !self.advisory
    }

    pub fn id(&self) -> String {
        match self.entry() {
            Some(entry) => entry.id.clone(),
            // Not named after its clause, since one cause can raise in one layout and be silent in another.
            None if self.failure.site.is_some() => {
                let kind = [(self.old, "baseline"), (self.advisory, "advisory")].into_iter().find(|it| it.0);
                let needs = self.needs.iter().filter(|_| !self.old).map(ToString::to_string);
                let about = self.failure.place().into_iter().chain(self.failure.unpromised.as_deref());
                let clause = self.advisory.then(|| self.failure.breaches[0].0.to_string());
                let dice = about
                    .map(str::to_owned)
                    .chain(needs)
                    .chain(clause)
                    .chain((self.namesakes > 0).then(|| self.namesakes.to_string()))
                    .fold(Dice::new(0), |dice, it| dice.with(&it));
                format!("{}-{:08x}", kind.map_or("model", |it| it.1), { dice }.roll() >> 32)
            }
            None if self.old => {
                let error = self.failure.raised.iter().map(|raised| format!("-{}", raised.error));
                format!("baseline-{}{}", self.failure.breaches[0].0, error.collect::<String>())
            }
            None if self.advisory && !self.reduced => {
                let why = self.failure.unpromised.as_ref().map(|why| Dice::new(0).with(why).roll() >> 40);
                self.failure.breaches[0].0.to_string()
                    + &why.map_or(String::new(), |why| format!("-{why:06x}"))
            }
            None => format!("{}-{:06x}", self.failure.breaches[0].0, self.failure.case.fingerprint() >> 40),
        }
    }

    /// A new finding is named by its contents, so that no run overwrites that of another.
    pub fn file(&self) -> PathBuf {
        let name = self.entry().map_or_else(|| self.id(), Entry::name).replace(", ", " ");
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let folder = match self.is_new() {
            true => "findings",
            false if self.advisory => "advisories",
            false => "known",
        };
        Path::new(folder).join(name + ".toml")
    }

    /// Whether this is its file, or that of a cause which it has taken in.
    pub fn has_file(&self, file: &Path) -> bool {
        self.file() == file || self.alike.iter().any(|other| other.file() == file)
    }

    pub fn earlier_folder(&self) -> PathBuf {
        self.file().with_extension("earlier")
    }

    /// Whether a failure has this cause's symptoms.
    pub fn describes(&self, failure: &Failure) -> bool {
        match &self.known {
            Some(entry) => entry.describes(failure),
            None => self.failure.symptom().may_explain(&failure.symptom()),
        }
    }

    /// The unusual features and the options among these that its own case lacks, other than another value of an option.
    pub fn extras(&self, tags: &Tags) -> Vec<Tag> {
        let is_own = |tag: &Tag| {
            self.failure.tags.has(tag.as_option().and_then(|it| Tag::of_word(it).next()).unwrap_or(*tag))
        };
        tags.iter().filter(|tag| tag.is_unusual_feature() && !is_own(tag)).collect()
    }

    /// Only what it takes to explain a failure, as one of the forms of a cause that has this count.
    pub fn form(&self, count: u64) -> Self {
        let Failure { breaches, raised, tags, site, .. } = &self.failure;
        let (breaches, raised, tags, site) = (breaches.clone(), raised.clone(), tags.clone(), site.clone());
        let failure = Failure { breaches, raised, tags, site, ..Failure::default() };
        let (needs, known, shows, reduced) =
            (self.needs.clone(), self.known.clone(), self.shows, self.reduced);
        Self { failure, needs, known, shows, reduced, count, ..Self::default() }
    }

    /// Takes in another reduced cause if both raise the very same error and need a feature in
    /// common. What only one of them needs is then just one of several ways to that error.
    pub fn absorb(&mut self, other: &Self) -> bool {
        let same_error = other.failure.raised.is_some()
            && self.describes(&other.failure)
            && self.failure.breaches[0] == other.failure.breaches[0];
        let common: Vec<_> = self.needs.iter().copied().filter(|need| other.needs.contains(need)).collect();
        let absorbed =
            self.known.is_none() && same_error && common.iter().copied().any(Tag::is_unusual_feature);
        if absorbed {
            self.needs = common;
            self.join(other);
            self.alike.push(other.clone());
        }
        absorbed
    }
}

/// What may set a reduced case apart, the most telling first: what is unusual in it, and if no feature
/// is, where it was placed; and else what it does.
pub fn possible_needs(failure: &Failure) -> [Vec<Tag>; 2] {
    let tags = &failure.tags;
    let distinctive = tags.iter().any(Tag::is_unusual_feature);
    let is_telling = |tag: &Tag| matches!(tag, Tag::Trait(_)) || (!distinctive && tag.is_setting());
    [
        tags.iter().filter(|tag| tag.is_unusual() || is_telling(tag)).collect(),
        tags.iter().filter(|tag| matches!(tag, Tag::Operation(_))).collect(),
    ]
}
