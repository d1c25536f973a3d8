//! How much exercise is enough for a certificate.

use offcheck_protocol::{Clause, Feature, Invariant};
use strum::VariantArray;

use super::Level;
use crate::report::{Report, Status, Tally};

/// What no case has exercised after this many is out of reach of the backend's operations or of the
/// devices. The rarest clause comes up in about 1 case of 100.
pub const PATIENCE: u64 = 5000;

/// In how many cases each claimed invariant must be exercised.
#[derive(Clone, Copy)]
pub struct Quota(pub u64);

impl Quota {
    /// What a level asks of each of its clauses, some of which are far rarer than their invariant.
    pub fn per_clause(self) -> u64 {
        self.0.div_ceil(10)
    }

    /// The claimed invariants that are below the quota, with their counts.
    pub fn shortfall(self, report: &Report) -> Vec<(Invariant, u64)> {
        let short = |tally: &Tally| tally.status != Status::NotClaimed && tally.exercised < self.0;
        report
            .invariants
            .iter()
            .filter(|(_, tally)| short(tally))
            .map(|(name, tally)| (*name, tally.exercised))
            .collect()
    }

    /// Whether searching on could neither earn a certificate nor raise its level.
    pub fn is_settled(self, report: &Report) -> bool {
        let hopeless = |exercised: u64| exercised == 0 && report.cases >= PATIENCE;
        let shortfall = self.shortfall(report);
        if report.cases >= PATIENCE && report.is_mostly_declined() {
            return true;
        } else if !shortfall.is_empty() {
            return shortfall.iter().any(|(_, exercised)| hopeless(*exercised));
        }
        if report.cases < PATIENCE && untested(report).next().is_some() {
            return false;
        }
        let within_reach = |clause: Clause| {
            let tally = report.clauses[&clause];
            tally.status != Status::NotClaimed && !hopeless(tally.exercised)
        };
        let mut wanted = Level::VARIANTS
            .iter()
            .filter(|level| level.clauses().all(within_reach))
            .flat_map(|level| level.clauses());
        wanted.all(|clause| report.clauses[&clause].exercised >= self.per_clause())
    }
}

/// The claimed clauses that came up, and that no case put to the test. Without accelerators some
/// always are, and the certificate names its devices.
pub fn untested(report: &Report) -> impl Iterator<Item = Clause> {
    let accelerators = report.features.contains_key(&Feature::Accelerator);
    let idle = report.clauses.iter().filter(move |(_, it)| accelerators && it.status == Status::NotExercised);
    idle.map(|(clause, _)| *clause).filter(|clause| report.checked.contains(clause))
}
