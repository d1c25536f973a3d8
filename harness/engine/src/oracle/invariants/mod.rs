//! The judge. Each invariant is one file: a pure function of the expected state, the step and what was seen.

mod accepts_valid;
mod atomic_commit;
mod bounded_memory;
mod clean_removal;
mod cost;
mod fails_closed;
mod map_valid;
mod no_race;
mod placement;
mod recovers;
mod rollback_restores;
mod round_trip;
mod same_output;
mod same_state;
mod shared;
mod single_device_collapse;
mod state_diff;
mod stays_meta;
#[cfg(test)]
mod tests;
mod ties_hold;
mod trivial;

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use offcheck_protocol::{
    Answer, Clause, Invariant, Memory, Operation, Outcome, Snapshot, Status, Value, race::Order,
};

pub use atomic_commit::judge_reopened;
pub use bounded_memory::judge_end;
pub use cost::Cost;
pub use no_race::judge_order;
pub use recovers::clause_for as recovery_clause;
pub use shared::{judge_shared_left, judge_sharing};
pub use state_diff::StateDiff;

use super::evidence::{Fact, Mismatch, Topic};
use crate::oracle::exact::{Expectation, Net, StepPlan, World};

/// Everything seen between two steps.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub models: Rc<Vec<Snapshot>>,
    /// Whether the values were read.
    pub values: bool,
    /// Whether one of them was wrong. A case goes on after that if the backend does not claim them.
    pub damaged: bool,
    pub memory: Option<Memory>,
    /// The bytes in the offload folders.
    pub disk: u64,
    /// Of the step before it.
    pub cost: Cost,
    /// Of the step before it, and empty if it was not tracked.
    pub order: Order,
    /// What a `save` wrote, or why that does not open.
    pub saved: Option<Result<BTreeMap<String, Value>, String>>,
    /// Present once a checkpoint was loaded: the first of its files that has changed.
    pub tampered: Option<Option<String>>,
}

/// How a step ended, measured against how it should have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It was taken, as it should be.
    Taken,
    /// It was refused, as it should or may be.
    Refused,
    /// It failed after an injected fault.
    Faulted,
    /// It should have been taken, but raised.
    Raised,
    /// It should have been refused, but was taken.
    Unrefused,
}

impl Ending {
    pub fn of(plan: &StepPlan, outcome: &Outcome) -> Self {
        match (&plan.expectation, outcome.status == Status::Done) {
            (Expectation::Refuse(_), true) => Self::Unrefused,
            (_, true) => Self::Taken,
            (Expectation::Accept, false) if outcome.fired => Self::Faulted,
            (Expectation::Accept, false) => Self::Raised,
            (_, false) => Self::Refused,
        }
    }
}

/// One step, with all that is known about it.
pub struct StepRecord<'a> {
    pub operation: Operation,
    pub plan: &'a StepPlan,
    pub outcome: &'a Outcome,
    pub ending: Ending,
    /// Whether this is the second try, after a fault.
    pub retry: bool,
    pub before: &'a World<'a>,
    /// The same as `before` unless the step was taken.
    pub after: &'a World<'a>,
    pub earlier: &'a Observation,
    pub now: &'a Observation,
    /// Between `after` and `now`.
    pub diff: StateDiff,
}

impl StepRecord<'_> {
    /// The model that the step acted on, as it should be now.
    pub fn net(&self) -> &Net {
        self.after.nets.get(self.plan.model).unwrap_or(&self.after.nets[0])
    }

    fn taken(&self, operations: &[Operation]) -> bool {
        self.ending == Ending::Taken && operations.contains(&self.operation)
    }

    /// Whether values were right before the step and read after it, so that it can be blamed.
    fn accountable(&self) -> bool {
        self.earlier.values && !self.earlier.damaged && self.now.values
    }

    /// The first change that a step left, when it should have left none.
    fn trace(&self) -> Option<Mismatch> {
        let values = self.diff.first_value().filter(|_| self.accountable());
        values.or_else(|| state_diff::layout_change(self.after, self.earlier, self.now))
    }

    fn answer(&self) -> Option<&Answer> {
        self.outcome.answer.as_ref().filter(|_| self.ending == Ending::Taken)
    }

    /// The error that the step raised, as a mismatch with a step that works.
    fn error(&self) -> Option<Mismatch> {
        self.step().differs(Fact::Error(None), Fact::error_of(&self.outcome.status))
    }

    fn step(&self) -> Topic {
        Topic::Step { operation: self.operation }
    }
}

#[derive(Debug, Default)]
pub struct Verdicts {
    /// The clauses that apply to a step, each with its mismatch if it was broken.
    pub clauses: BTreeMap<Clause, Option<Mismatch>>,
    /// Those of them that were too easy to hold.
    pub trivial: BTreeSet<Clause>,
}

impl Verdicts {
    pub fn check(&mut self, clause: Clause, mismatch: Option<Mismatch>) {
        let verdict = self.clauses.entry(clause).or_default();
        *verdict = verdict.take().or(mismatch);
    }

    /// Leaves a race to another case if the step has also broken a claim of another kind. Simulated
    /// devices get a race's values right, so the two never have one cause.
    pub fn set_races_aside(&mut self, claimed: impl Fn(Clause) -> bool) {
        let is_race = |clause: &Clause| clause.invariant() == Invariant::NoRace;
        if self.clauses.iter().any(|(it, verdict)| verdict.is_some() && !is_race(it) && claimed(*it)) {
            self.clauses.retain(|clause, _| !is_race(clause));
        }
    }

    /// Forgets what follows from a breach that the backend never promised to avoid, and returns
    /// whether there was one. After it the backend and the oracle have parted, so the case must end.
    pub fn excuse(&mut self, claimed: impl Fn(Clause) -> bool) -> bool {
        let unpromised = |(clause, verdict): (&Clause, &Option<Mismatch>)| {
            verdict.is_some() && clause.derails() && !claimed(*clause)
        };
        let excused = self.clauses.iter().any(unpromised);
        if excused {
            self.clauses.retain(|clause, _| clause.derails() || !clause.is_general());
        }
        excused
    }
}

pub fn judge(record: &StepRecord<'_>) -> Verdicts {
    let mut verdicts = Verdicts::default();
    let of_endings = [
        accepts_valid::judge,
        fails_closed::judge,
        recovers::judge,
        atomic_commit::judge,
        rollback_restores::judge,
        map_valid::judge,
    ];
    let of_taken_steps = [
        stays_meta::judge,
        single_device_collapse::judge,
        same_output::judge,
        same_state::judge,
        ties_hold::judge,
        placement::judge,
        round_trip::judge,
        clean_removal::judge,
        bounded_memory::judge,
        cost::judge,
        no_race::judge,
    ];
    of_endings.iter().for_each(|invariant| invariant(record, &mut verdicts));
    if record.ending == Ending::Taken {
        of_taken_steps.iter().for_each(|invariant| invariant(record, &mut verdicts));
    }
    verdicts.trivial =
        verdicts.clauses.keys().copied().filter(|it| trivial::is_trivial(*it, record, &verdicts)).collect();
    verdicts
}
