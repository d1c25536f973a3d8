//! What comes of one case: its verdicts, sorted by what the backend promises.

use std::collections::{BTreeMap, BTreeSet};

use offcheck_protocol::{Clause, DeviceMap, Operation};

use super::Failure;
use crate::{
    case::{Capabilities, FaultKind, Stance},
    oracle::{evidence::Mismatch, invariants::Verdicts},
};

/// Indices into the statements of the functions that differ from a baseline's. After those come the functions
/// themselves, each of which counts if it did something else than the baseline's.
pub type Ran = BTreeSet<usize>;
pub type Breaches = Vec<(Clause, Mismatch)>;

/// Whose doing it is that a case got no verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Decline {
    #[default]
    Adapter,
    /// The library has run, and offloaded nothing.
    Idle,
    /// The twin fails.
    Twin,
    /// The twin differs from itself.
    Unsteady,
    /// The model cannot be built, or its twin crashes or passes a limit.
    Model,
}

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
    /// Why a step got no verdict, if one did not.
    pub declined: Option<String>,
    pub declined_by: Decline,
    /// The step at which the case was cut short, by a decline or by a breach that is no failure.
    pub cut_at: Option<usize>,
    /// Why the backend took back one of its claims for a step, if it did.
    pub unpromised: Option<String>,
    /// The first part of the case that was not tested as it is written.
    pub caveat: Option<String>,
    /// What could not have failed in it, and why.
    pub untested: BTreeMap<String, String>,
    /// The map that a planner made of a real model.
    pub planned: Option<DeviceMap>,
    /// What it ran of the change, if that was watched.
    pub ran: Ran,
    /// A digest of what each changed function did, if that was asked for and a changed statement ran.
    pub effects: BTreeMap<usize, String>,
    /// The steps whose fault has no `at`, each with a point to try.
    pub(super) points: Vec<(usize, u64)>,
    /// The clauses that the backend has stopped promising in this case, each with its reason.
    pub(super) released: BTreeMap<Clause, String>,
    /// Those that are judged in this case even if the backend says nothing of them.
    pub(super) imposed: Vec<Clause>,
}

impl Trial {
    /// Whether it ran to its end, and broke no claim.
    pub fn is_clean(&self) -> bool {
        self.failure.is_none() && self.cut_at.is_none()
    }

    pub fn advises(&self, clause: Clause) -> bool {
        self.advisories.iter().any(|advisory| advisory.breaks(clause))
    }

    /// Its failure, or else its first advisory.
    pub fn broken(&self) -> Option<&Failure> {
        self.failure.as_ref().or(self.advisories.first())
    }

    pub(super) fn advise(&mut self, advisory: Failure) {
        if !advisory.clauses().all(|clause| self.advises(clause)) {
            self.advisories.push(advisory);
        }
    }

    pub(super) fn decline(&mut self, step: usize, by: Decline, reason: String) {
        (self.declined, self.declined_by, self.cut_at) = (Some(reason), by, Some(step));
    }

    pub(super) fn note_caveat(&mut self, step: usize, what: &str) {
        self.caveat.get_or_insert_with(|| format!("step {} {what}", step + 1));
    }

    /// Makes advisories of these clauses for the rest of the case. Every "not promised" comes through here.
    pub(super) fn release(&mut self, backend: &Capabilities, step: usize, reason: &str, clauses: &[Clause]) {
        self.note_caveat(step, &format!("is not promised: {reason}"));
        for clause in clauses {
            if self.stance(backend, *clause) == Stance::Claimed {
                self.released.insert(*clause, reason.to_owned());
                self.unpromised.get_or_insert_with(|| reason.to_owned());
            }
        }
    }

    pub(super) fn stance(&self, backend: &Capabilities, clause: Clause) -> Stance {
        match backend.stance(clause) {
            _ if self.released.contains_key(&clause) => Stance::Advisory,
            Stance::NotClaimed if self.imposed.contains(&clause) => Stance::Claimed,
            stance => stance,
        }
    }

    /// Notes what came of a step's fault. If it has no `at`, up to `most` of its `points` are tried in turn.
    pub(super) fn note_fault(
        &mut self,
        step: usize,
        fault: (FaultKind, Option<u64>),
        fired: bool,
        points: u64,
        most: u64,
    ) {
        let swept = points.min(most);
        match fault {
            (kind, _) if fired => *self.faults.entry(kind).or_default() += 1,
            (_, Some(_)) => {
                self.note_caveat(step, "has fewer points than its `at`, so its fault did not fire")
            }
            _ if points == 0 => self.note_caveat(step, "has no point at which its fault could strike"),
            _ => self.points.extend((0..swept).map(|nth| (step, nth * points / swept))),
        }
    }

    /// Takes in the same case with its fault at one point.
    pub(super) fn add_faulted(&mut self, faulted: Self) {
        self.exercised.extend(faulted.exercised);
        self.checked.extend(faulted.checked);
        faulted.faults.into_iter().for_each(|(kind, count)| *self.faults.entry(kind).or_default() += count);
        faulted.advisories.into_iter().for_each(|it| self.advise(it));
        self.failure = faulted.failure;
    }

    /// Sorts a step's verdicts by what the backend says of each clause. Returns whether they end the case.
    ///
    /// `credit` says of a clause that has held whether it is `exercised`, and whether it is `checked`.
    pub(super) fn record(
        &mut self,
        backend: &Capabilities,
        step: usize,
        mut verdicts: Verdicts,
        credit: impl Fn(Clause) -> (bool, bool),
        failure: impl Fn(Breaches) -> Failure,
    ) -> bool {
        verdicts.set_races_aside(|clause| self.stance(backend, clause) == Stance::Claimed);
        let derailed = verdicts.excuse(|clause| self.stance(backend, clause) == Stance::Claimed);
        if derailed {
            self.note_caveat(step, "broke a clause that the backend does not claim, which ended the case");
        }
        let (mut claimed, mut released, mut standing) = (Vec::new(), Vec::new(), Vec::new());
        for (clause, mismatch) in verdicts.clauses {
            let (promised, broken) = (!self.released.contains_key(&clause), mismatch.is_some());
            let (telling, nominal) = credit(clause);
            let telling = telling && !verdicts.trivial.contains(&clause);
            self.exercised.extend((promised && (broken || telling)).then_some(clause));
            self.checked.extend((promised && (broken || nominal)).then_some(clause));
            let list = match self.stance(backend, clause) {
                Stance::Claimed => &mut claimed,
                Stance::Advisory if !self.advises(clause) && promised => &mut standing,
                Stance::Advisory if !self.advises(clause) => &mut released,
                _ => continue,
            };
            list.extend(mismatch.map(|mismatch| (clause, mismatch)));
        }
        // After a step that was not promised has gone wrong, nothing is known about the state.
        let derailed = derailed || !released.is_empty();
        if let Some(breaches) = [released, standing].into_iter().find(|it| !it.is_empty()) {
            let advisory = failure(breaches);
            self.advise(Failure {
                unpromised: self.released.get(&advisory.breaches[0].0).cloned(),
                ..advisory
            });
        }
        self.cut_at = derailed.then_some(step);
        self.failure = (!claimed.is_empty()).then(|| failure(claimed));
        derailed || self.failure.is_some()
    }
}
