//! The steps at which a clause is too easy to hold: a backend with one answer for everything would.

use std::collections::BTreeSet;

use itertools::Itertools;
use offcheck_protocol::{Action, Answer, Clause, Device, Role};

use super::{StepRecord, Verdicts};
use crate::oracle::exact::Rest;

/// Whether it says nothing about the backend that the clause held at this step.
pub fn is_trivial(clause: Clause, record: &StepRecord<'_>, verdicts: &Verdicts) -> bool {
    let (net, trace) = (record.net(), &record.outcome.trace);
    // A write that was lost is not undone, nor seen through too few names.
    if record.earlier.damaged || !record.diff.values.is_empty() {
        return true;
    }
    let broke = |other: Clause| verdicts.clauses.get(&other).is_some_and(Option::is_some);
    match (clause, &record.plan.action, record.answer()) {
        // What a map or a file leaves out is in no wrong place.
        (Clause::MapMatches | Clause::MapBudgets, ..) if broke(Clause::MapCovers) => true,
        (Clause::TripTiesOnce, ..) => broke(Clause::TripSaved),
        // Only right values show that the files were opened at all.
        (Clause::TripUntouched, ..) => !record.now.values,
        (Clause::MapMatches, ..) => {
            let parameters = net.slots().filter(|(_, slot, _)| slot.role == Role::Parameter);
            let rests: BTreeSet<_> = parameters.map(|(_, slot, _)| slot.rest).collect();
            rests.len() < 2 && !rests.iter().any(|rest| rest.is_offloaded())
        }
        (Clause::MapTies | Clause::MapNoSplit, _, Some(Answer::Map(map))) => map.values().all_equal(),
        (Clause::MapBudgets, Action::Plan { budgets, dtype, .. }, _) => {
            let bytes: u64 = net.aliases().keys().map(|cell| net.cells[*cell].planned_bytes(*dtype)).sum();
            budgets.values().all(|budget| *budget >= bytes)
        }
        (Clause::PlacementExecution, ..) => trace.calls.iter().all(|call| call.device == Device::Cpu),
        (Clause::PlacementFunctions, ..) => trace.functions.iter().all(|call| call.given.iter().all_equal()),
        (Clause::PlacementAnswers, _, Some(Answer::Device(device))) => {
            *device == Device::Cpu && net.live().all(|(_, node)| node.runs_on == Device::Cpu)
        }
        (Clause::PlacementAnswers, ..) => {
            net.slots().all(|(_, slot, _)| matches!(slot.rest, Rest::Resident(_)))
        }
        _ => false,
    }
}
