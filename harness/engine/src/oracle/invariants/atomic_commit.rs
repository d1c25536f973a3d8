//! A commit changes every alias or nothing, and nothing shows before it.

use std::collections::BTreeMap;

use offcheck_protocol::{Answer, Clause, Operation, Tier, Value};

use super::{Ending, Mismatch, StepRecord, Verdicts};
use crate::oracle::exact::{Net, Rest};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    if let (Some(Answer::Value(expected)), Some(Answer::Value(observed))) =
        (&record.plan.answer, record.answer())
    {
        verdicts
            .check(Clause::CommitIsolated, Mismatch::of_values("the checked-out value", expected, observed));
    }
    if !record.accountable() {
        return;
    }
    match (record.operation, record.ending) {
        (Operation::Checkout | Operation::Edit, Ending::Taken) => {
            verdicts.check(
                Clause::CommitIsolated,
                record.trace().or_else(|| record.diff.loaded.mismatch.clone()),
            );
        }
        (Operation::Commit, Ending::Taken) => {
            verdicts.check(Clause::CommitApplied, record.diff.first_value());
            record.diff.loaded.report(Clause::CommitInScope, verdicts);
        }
        (Operation::Commit, Ending::Refused | Ending::Faulted) => {
            verdicts
                .check(Clause::CommitNoTrace, record.trace().or_else(|| record.diff.loaded.mismatch.clone()));
        }
        _ => {}
    }
}

/// Judges the store that was left by a kill during the write that leads from `old` to `new`.
pub fn judge_reopened(
    old: &Net,
    new: &Net,
    store: &Result<BTreeMap<String, Value>, String>,
) -> Option<Mismatch> {
    let store = match store {
        Ok(store) => store,
        Err(error) => return Some(Mismatch::new("the store", "it opens", error)),
    };
    old.aliases().into_iter().find_map(|(cell, names)| {
        let on_disk: Vec<_> =
            names.iter().filter(|named| named.slot.rest == Rest::Offloaded(Tier::Disk)).collect();
        // A store may know a shared module by just one of its names.
        let is_stored = |slot| {
            on_disk.iter().any(|other| std::ptr::eq(other.slot, slot) && store.contains_key(&other.path))
        };
        if let Some(named) = on_disk.iter().find(|named| !is_stored(named.slot) && !old.cells[cell].lost) {
            return Some(Mismatch::new(&named.path, "a value in the reopened store", "none"));
        }
        let stored: Vec<_> =
            on_disk.iter().filter_map(|named| Some((&named.path, store.get(&named.path)?))).collect();
        let (old, new) = (&old.cells[cell].value, &new.cells[cell].value);
        let (whole, which) =
            if stored.iter().any(|(_, value)| *value == new) { (new, "new") } else { (old, "old") };
        stored.iter().find_map(|(path, value)| {
            Mismatch::of_values(format!("{path}, against the {which} value"), whole, value)
        })
    })
}
