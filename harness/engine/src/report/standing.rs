//! The one word that every format shows for an invariant or a clause.

use offcheck_protocol::{Clause, Invariant};
use serde::Serialize;

use super::{Finding, Report, Status, Tally};

/// A status, with what a bare "held" or "violated" would hide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    #[strum(serialize = "not claimed")]
    NotClaimed,
    #[strum(serialize = "not exercised")]
    NotExercised,
    /// What is claimed of the invariant held, but that is not all of it.
    #[strum(serialize = "partly claimed")]
    PartlyClaimed,
    #[strum(serialize = "held")]
    Held,
    #[strum(serialize = "known to fail")]
    KnownToFail,
    #[strum(serialize = "violated")]
    Violated,
}

impl Report {
    pub(crate) fn standing(&self, invariant: Invariant) -> Standing {
        let partial = self.clauses_of(invariant).any(|(_, tally)| tally.status == Status::NotClaimed);
        match self.standing_of(self.invariants.get(&invariant), |finding| finding.invariant == invariant) {
            Standing::Held if partial => Standing::PartlyClaimed,
            standing => standing,
        }
    }

    pub(crate) fn clause_standing(&self, clause: Clause) -> Standing {
        self.standing_of(self.clauses.get(&clause), |finding| finding.clause == clause)
    }

    fn standing_of(&self, tally: Option<&Tally>, concerns: impl Fn(&Finding) -> bool) -> Standing {
        match tally.map_or(Status::NotClaimed, |tally| tally.status) {
            Status::NotClaimed => Standing::NotClaimed,
            Status::NotExercised => Standing::NotExercised,
            Status::Held => Standing::Held,
            Status::Violated if self.new_findings().any(concerns) => Standing::Violated,
            Status::Violated => Standing::KnownToFail,
        }
    }

    pub(crate) fn clauses_of(&self, invariant: Invariant) -> impl Iterator<Item = (Clause, Tally)> {
        let all = self.clauses.iter().map(|(clause, tally)| (*clause, *tally));
        all.filter(move |(clause, _)| clause.invariant() == invariant)
    }

    /// How many of an invariant's clauses are claimed, and how many it has.
    pub(crate) fn claimed_share(&self, invariant: Invariant) -> (usize, usize) {
        let claimed = self.clauses_of(invariant).filter(|(_, tally)| tally.status != Status::NotClaimed);
        (claimed.count(), self.clauses_of(invariant).count())
    }

    /// What an invariant's standing does not cover, such as "2 of 4 clauses claimed".
    pub(crate) fn gaps(&self, invariant: Invariant) -> Option<String> {
        let (claimed, all) = self.claimed_share(invariant);
        let idle =
            self.clauses_of(invariant).filter(|(_, tally)| tally.status == Status::NotExercised).count();
        match ((1..all).contains(&claimed), (1..claimed).contains(&idle)) {
            (true, true) => Some(format!("{claimed} of {all} clauses claimed, {idle} of them not exercised")),
            (true, false) => Some(format!("{claimed} of {all} clauses claimed")),
            (false, true) => Some(format!("{idle} of {all} clauses not exercised")),
            (false, false) => None,
        }
    }
}
