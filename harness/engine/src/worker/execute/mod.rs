//! Running one case on a worker, and what came of it.

mod contact;
mod cost;
mod files;
mod lines;
pub mod real;
mod scratch;
mod session;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use offcheck_protocol::{Clause, Invariant, Operation};
use serde::{Deserialize, Serialize};

pub use lines::{Lines, lines, traced};

use crate::{
    case::{Case, FaultKind, Tags},
    oracle::{evidence::Mismatch, exact::Net, twin::Site},
    support::error::Result,
    worker::Worker,
};

/// The most points of one step that are failed in turn. Beyond it they are sampled evenly.
const SWEPT_POINTS: u64 = 64;

/// The clauses that one step broke.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The case, with the point of any fault fixed.
    pub case: Case,
    /// The index of the step. One past the last means the end, when the models are dropped.
    pub step: usize,
    /// The most telling first.
    pub breaches: Vec<(Clause, Mismatch)>,
    pub raised: Option<Raised>,
    pub stderr: String,
    /// The model as it should be after that step.
    pub net: Net,
    /// What the case contained up to that step, with the features of maps that the backend made.
    pub tags: Tags,
    /// Why the backend does not promise this here, if it does elsewhere.
    pub unpromised: Option<String>,
    /// Only for a real model, whose `net` and `tags` are empty, and whose step 0 is its placing.
    pub site: Option<Site>,
}

/// The type of an error, and the function that raised it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Raised {
    pub error: String,
    pub origin: Option<String>,
}

impl Failure {
    pub fn new(
        case: &Case,
        step: usize,
        net: Net,
        tags: Tags,
        mut breaches: Vec<(Clause, Mismatch)>,
    ) -> Self {
        // Wrong values and memory follow from nearly every other breach.
        let follows =
            |clause: Clause| clause == Clause::StateValues || clause.invariant() == Invariant::BoundedMemory;
        breaches.sort_by_key(|(clause, _)| (clause.is_general(), follows(*clause), *clause));
        Self {
            case: case.clone(),
            step,
            breaches,
            raised: None,
            stderr: String::new(),
            net,
            tags,
            unpromised: None,
            site: None,
        }
    }

    /// What the failures of real models that have one cause have in common.
    pub fn key(&self) -> Option<&str> {
        self.site.as_ref().map(|site| site.key.as_str())
    }

    pub fn clauses(&self) -> impl Iterator<Item = Clause> + '_ {
        self.breaches.iter().map(|(clause, _)| *clause)
    }

    pub fn breaks(&self, clause: Clause) -> bool {
        self.clauses().any(|each| each == clause)
    }

    /// Whether this breaks `clause` in the way that `other` does.
    pub fn resembles(&self, other: &Self, clause: Clause) -> bool {
        self.breaks(clause)
            && self.raised == other.raised
            && self.key() == other.key()
            && self.races_as(other)
    }

    /// Whether both race at the same lines of the library, or neither races. Releases number a line differently.
    pub fn races_as(&self, other: &Self) -> bool {
        let lines = |failure: &Self| {
            let race = failure.breaches.iter().find_map(|(_, mismatch)| mismatch.race())?;
            // After a careless free, whichever tensor comes next is the second.
            let second = if race.freed_at.is_empty() { &race.second.lines } else { &race.freed_at };
            let innermost = [race.first.lines.first(), second.first()];
            Some(innermost.map(|line| line.map(|it| (it.function.clone(), it.text.clone()))))
        };
        lines(self) == lines(other)
    }
}

/// Indices into the statements of the functions that differ from a baseline's.
pub type Ran = BTreeSet<usize>;

/// What came of one case.
#[derive(Clone, Debug, Default)]
pub struct Trial {
    /// What it broke of the claimed clauses.
    pub failure: Option<Failure>,
    /// What it broke of the advisory ones, step by step. Each has a clause that those before it lack.
    pub advisories: Vec<Failure>,
    /// The clauses that were put to the test, whether or not they held.
    pub exercised: BTreeSet<Clause>,
    /// Those, and the ones that held where the library had nothing to do. That is enough for a stored
    /// case, which somebody chose because doing nothing there can go wrong.
    pub checked: BTreeSet<Clause>,
    /// If a step should have put tensors elsewhere, whether one was seen to.
    pub moved: Option<bool>,
    pub operations: BTreeMap<Operation, u64>,
    /// The faults that fired.
    pub faults: BTreeMap<FaultKind, u64>,
    /// Why the adapter declined a step, if it did.
    pub declined: Option<String>,
    /// The step at which the case was cut short, by a decline or by a breach that is no failure.
    pub cut_at: Option<usize>,
    /// Why the backend did not promise a step, if it said so.
    pub unpromised: Option<String>,
    /// The first part of the case that was not tested as it is written.
    pub caveat: Option<String>,
    /// Whether a real model's case was declined because its twin failed.
    pub twin_failed: bool,
    /// Whether its last edit left every tensor of the twin as it was.
    pub idle_edit: bool,
    /// Whether it was declined because the model could not be built, or crashed or passed a limit.
    pub stopped: bool,
    /// What it ran of the change, if that was watched.
    pub ran: Ran,
    /// The steps whose fault has no `at`, each with its number of points.
    points: Vec<(usize, u64)>,
}

/// Alters what each case on a worker appears to have broken, so that confirming and reducing follow only
/// the failures of interest.
pub type Lens = std::sync::Arc<dyn Fn(&mut Trial) -> Result<()> + Send + Sync>;

impl Trial {
    fn advise(&mut self, advisory: Failure) {
        if !advisory.clauses().all(|clause| self.advises(clause)) {
            self.advisories.push(advisory);
        }
    }

    /// Whether it ran to its end, and broke no claim.
    pub fn is_clean(&self) -> bool {
        self.failure.is_none() && self.cut_at.is_none()
    }

    pub fn advises(&self, clause: Clause) -> bool {
        self.advisories.iter().any(|advisory| advisory.breaks(clause))
    }
}

/// Runs a valid case. If a step has a fault with no `at`, runs it once to count that step's points,
/// and then again for each point until one fails.
pub fn run(worker: &mut Worker, case: &Case) -> Result<Trial> {
    let mut trial = match &case.real {
        Some(real) => {
            let mut trial = real::run(worker, real)?;
            let failures = trial.failure.iter_mut().chain(&mut trial.advisories);
            failures.for_each(|failure| failure.case.about.clone_from(&case.about));
            trial
        }
        None => session::run(worker, case)?,
    };
    for (index, points) in std::mem::take(&mut trial.points) {
        if points == 0 {
            let caveat = || format!("step {} has no point at which its fault could strike", index + 1);
            trial.caveat.get_or_insert_with(caveat);
        }
        let swept = points.min(SWEPT_POINTS);
        for at in (0..swept).map(|nth| nth * points / swept) {
            if trial.failure.is_some() {
                break;
            }
            let mut pinned = case.clone();
            pinned.steps[index].at = Some(at);
            let faulted = session::run(worker, &pinned)?;
            trial.exercised.extend(faulted.exercised);
            trial.checked.extend(faulted.checked);
            faulted
                .faults
                .into_iter()
                .for_each(|(kind, count)| *trial.faults.entry(kind).or_default() += count);
            faulted.advisories.into_iter().for_each(|it| trial.advise(it));
            trial.failure = faulted.failure;
        }
    }
    worker.lens.iter().try_for_each(|lens| lens(&mut trial))?;
    Ok(trial)
}
