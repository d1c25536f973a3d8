//! Saving and then loading gives the same state and ties.

use std::collections::BTreeMap;

use offcheck_protocol::{Answer, Clause, Operation, Value};

use super::{Mismatch, StepRecord, Verdicts};
use crate::oracle::exact::Net;

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    if let (Some(Answer::State(expected)), Some(Answer::State(observed))) =
        (&record.plan.answer, record.answer())
    {
        verdicts.check(Clause::TripState, wrong_state(expected, observed));
    }
    match &record.now.saved {
        Some(Ok(saved)) => judge_saved(record.net(), saved, verdicts),
        Some(Err(error)) => {
            verdicts.check(Clause::TripSaved, Some(Mismatch::new("the checkpoint", "it opens", error)))
        }
        None => {}
    }
    if record.operation == Operation::Load && record.now.values {
        let diff = &record.diff;
        let mismatch = diff.first_value().or_else(|| diff.metadata.mismatch.clone());
        verdicts.check(Clause::TripLoaded, mismatch.or_else(|| diff.ties.parameters.mismatch.clone()));
    }
    if let Some(tampered) = &record.now.tampered {
        let mismatch = tampered
            .as_ref()
            .map(|file| Mismatch::new(file, "the file as it was written", "changed or gone"));
        verdicts.check(Clause::TripUntouched, mismatch);
    }
}

fn wrong_state(
    expected: &BTreeMap<String, Option<Value>>,
    observed: &BTreeMap<String, Option<Value>>,
) -> Option<Mismatch> {
    expected.keys().chain(observed.keys()).find_map(|name| match (expected.get(name), observed.get(name)) {
        (Some(Some(expected)), Some(Some(observed))) => Mismatch::of_values(name, expected, observed),
        (None, _) => Some(Mismatch::new(name, "no such key", "a key")),
        (_, None) => Some(Mismatch::new(name, "a value", "no such key")),
        _ => Some(Mismatch::new(name, "a value", "a meta tensor")),
    })
}

fn judge_saved(net: &Net, saved: &BTreeMap<String, Value>, verdicts: &mut Verdicts) {
    let mut unclaimed = saved.clone();
    for (cell, names) in net.persistent() {
        let stored: Vec<_> = names.iter().filter_map(|named| unclaimed.remove_entry(&named.path)).collect();
        let missing =
            stored.is_empty().then(|| Mismatch::new(&names[0].path, "in the checkpoint", "missing"));
        let wrong = stored.iter().find_map(|(name, value)| {
            Mismatch::of_values(format!("the saved {name}"), &net.cells[cell].value, value)
        });
        verdicts.check(Clause::TripSaved, missing.or(wrong));
        // An empty tensor has no storage by which a library could see that it is tied.
        if names.len() > 1 && net.cells[cell].bytes() > 0 {
            let twice = stored.get(1).map(|(second, _)| {
                Mismatch::new(second, format!("saved once, with {}", stored[0].0), "saved again")
            });
            verdicts.check(Clause::TripTiesOnce, twice);
        }
    }
    if let Some(extra) = unclaimed.keys().next() {
        verdicts.check(Clause::TripSaved, Some(Mismatch::new(extra, "not in the checkpoint", "a key")));
    }
}
