//! Saving and then loading gives the same state and ties.

use std::collections::{BTreeMap, BTreeSet};

use offcheck_protocol::{Answer, Clause, Operation, Value};

use super::{StepRecord, Verdicts};
use crate::oracle::evidence::{Fact, Mismatch, Name, Topic};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    if let (Some(Answer::State(expected)), Some(Answer::State(observed))) =
        (&record.plan.answer, record.answer())
    {
        verdicts.check(Clause::TripState, wrong_state(expected, observed));
    }
    match &record.now.saved {
        Some(Ok(saved)) => judge_saved(record, saved, verdicts),
        Some(Err(error)) => {
            verdicts.check(Clause::TripSaved, Some(Topic::Checkpoint.unreadable(Some(error))))
        }
        None => {}
    }
    if record.operation == Operation::Load && record.now.values {
        let (diff, model) = (&record.diff, record.plan.model);
        let stored: BTreeSet<_> = record.net().persistent().map(|(cell, _)| cell).collect();
        let wrong = diff.first_value_of(model, |cell| stored.contains(&cell));
        let untied = || diff.ties.parameters.of_model(model).mismatch;
        verdicts.check(Clause::TripLoaded, wrong.or_else(untied));
    }
    if let Some(tampered) = &record.now.tampered {
        let mismatch = tampered.as_ref().map(|file| Topic::CheckpointFile { file: file.clone() }.missing());
        verdicts.check(Clause::TripUntouched, mismatch);
    }
}

fn wrong_state(
    expected: &BTreeMap<String, Option<Value>>,
    observed: &BTreeMap<String, Option<Value>>,
) -> Option<Mismatch> {
    expected.iter().find_map(|(name, value)| {
        let key = Topic::StateKey { path: name.clone() };
        match (value, observed.get(name)) {
            (Some(expected), Some(Some(observed))) => key.contrast(expected, observed),
            (_, None) => Some(key.missing()),
            _ => Some(key.mismatch(Fact::Present(true), Fact::Slot(None))),
        }
    })
}

fn judge_saved(record: &StepRecord<'_>, saved: &BTreeMap<String, Value>, verdicts: &mut Verdicts) {
    let (net, mut unclaimed) = (record.net(), saved.clone());
    let key = |path: &String| Topic::SavedKey { path: path.clone() };
    for (cell, names) in net.persistent() {
        let stored: Vec<_> = names.iter().filter_map(|named| unclaimed.remove_entry(&named.path)).collect();
        let missing = stored.is_empty().then(|| key(&names[0].path).missing());
        let wrong = stored.iter().find_map(|(name, value)| key(name).contrast(&net.cells[cell].value, value));
        verdicts.check(Clause::TripSaved, missing.or(wrong));
        // An empty tensor has no storage by which a library could see that it is tied.
        if names.iter().any(|named| !std::ptr::eq(named.slot, names[0].slot)) && net.cells[cell].bytes() > 0 {
            // The names of a shared module lead to one slot, which is no tie.
            let place = |name: &str| net.find_tensor(net.root, name);
            let twice =
                stored.iter().find(|(name, _)| place(name) != place(&stored[0].0)).map(|(second, _)| {
                    let first = Name { model: record.plan.model, path: stored[0].0.clone() };
                    key(second).mismatch(Fact::Storage(Some(first)), Fact::Storage(None))
                });
            verdicts.check(Clause::TripTiesOnce, twice);
        }
    }
    if let Some(extra) = unclaimed.keys().next() {
        verdicts.check(Clause::TripSaved, Some(key(extra).unwanted()));
    }
}
