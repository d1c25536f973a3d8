//! A commit changes every alias or nothing, and nothing shows before it.

use std::collections::BTreeMap;

use offcheck_protocol::{Answer, Clause, Operation, Tier, Value};

use super::{Ending, StepRecord, Verdicts};
use crate::oracle::{
    evidence::{Mismatch, Topic},
    exact::{Net, Rest},
};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    if let (Some(Answer::Value(expected)), Some(Answer::Value(observed))) =
        (&record.plan.answer, record.answer())
    {
        verdicts.check(Clause::CommitIsolated, Topic::CheckedOut.contrast(expected, observed));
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
        Err(error) => return Some(Topic::Store.unreadable(Some(error))),
    };
    old.aliases().into_iter().find_map(|(cell, names)| {
        let on_disk: Vec<_> =
            names.iter().filter(|named| named.slot.rest == Rest::Offloaded(Tier::Disk)).collect();
        // A store may know a shared module by just one of its names.
        let is_stored = |slot| {
            on_disk.iter().any(|other| std::ptr::eq(other.slot, slot) && store.contains_key(&other.path))
        };
        let (lost, old, new) = (old.cells[cell].lost, &old.cells[cell].value, &new.cells[cell].value);
        let written = on_disk.iter().any(|named| store.get(&named.path) == Some(new));
        let key = |path: &String| Topic::StoreKey { path: path.clone(), written };
        if let Some(named) = on_disk.iter().find(|named| !is_stored(named.slot) && !lost) {
            return Some(key(&named.path).missing());
        }
        let whole = if written { new } else { old };
        on_disk.iter().find_map(|named| key(&named.path).contrast(whole, store.get(&named.path)?))
    })
}
