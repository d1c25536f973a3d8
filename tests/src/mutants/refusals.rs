//! Checks that are missing, late or vague. Stale rollbacks are with the transactions.

use offcheck_protocol::{Action, Clause::*, Refusal, Status, Target};
use offcheck_reference::{Result, Weight};
use offcheck_reference_backend::convert;
use tch::{Kind, Tensor};

use super::{Mutant, cpu};
use crate::{entry::Entry, turn::Turn};

pub const MUTANTS: &[Mutant] = &[
    cpu("commit-broadcasts", ClosedRefused, "A result of the wrong shape is broadcast.", |turn| {
        if let Action::Commit { value: Some(result), .. } = turn.action
            && turn.refused(Refusal::WrongShape)
            && let Some(subject) = turn.subject()
            && let Ok(result) = convert::tensor(result)?.f_broadcast_to(&subject.meta.shape)
        {
            commit_instead(turn, &result)?;
        }
        Ok(())
    }),
    cpu("commit-accepts-integers", ClosedRefused, "A result that is not a float is cast to one.", |turn| {
        if let Action::Commit { value: Some(result), .. } = turn.action
            && !result.dtype.is_float()
        {
            commit_instead(turn, &convert::tensor(result)?.f_to_kind(Kind::Float)?)?;
        }
        Ok(())
    }),
    cpu("packed-mark-ignored", ClosedRefused, "A packed parameter is known only by its dtype.", |turn| {
        turn.run_edited(|action| {
            if let Action::Build { tree, .. } = action {
                tree.tensors.iter_mut().for_each(|tensor| tensor.packed = false);
            }
        })
    }),
    cpu("commit-hits-replacement", ClosedRefused, "A commit goes to whatever has the name now.", |turn| {
        if let Action::Commit { value: Some(value), .. } = turn.action
            && turn.refused(Refusal::Replaced)
            && let Some(subject) = turn.subject()
        {
            turn.run_instead(&Action::Update { tensor: subject.name, value: value.clone() });
        }
        Ok(())
    }),
    cpu("read-only-commit-dropped", ClosedRefused, "A commit to a read-only store fails silently.", |turn| {
        if matches!(turn.action, Action::Commit { .. }) && turn.refused(Refusal::ReadOnly) {
            turn.succeed();
        }
        Ok(())
    }),
    cpu("commit-fills-lost-value", ClosedRefused, "A commit needs no backing value.", |turn| {
        if let Action::Commit { value: Some(result), .. } = turn.action
            && turn.refused(Refusal::NoBacking)
            && let Some(name) = turn.name()
        {
            turn.model().replace_tensor(&name, Weight::new(convert::tensor(result)?))?;
            turn.succeed();
        }
        Ok(())
    }),
    cpu("validate-misses-lost", ClosedRefused, "Validation does not look for backing values.", |turn| {
        if *turn.action == Action::Validate && turn.refused(Refusal::NoBacking) {
            turn.succeed();
        }
        Ok(())
    }),
    cpu("validate-misses-read-only", ClosedRefused, "Validation passes a read-only store.", |turn| {
        if *turn.action == Action::Validate && turn.refused(Refusal::ReadOnly) {
            turn.succeed();
        }
        Ok(())
    }),
    cpu("dispatch-fills-gaps", ClosedRefused, "What a map leaves out goes to the CPU.", |turn| {
        if matches!(turn.action, Action::Dispatch { .. }) && turn.refused(Refusal::InvalidMap) {
            turn.run_edited(|action| {
                if let Action::Dispatch { map, .. } = action {
                    map.entry(String::new()).or_insert(Target::CPU);
                }
            })?;
        }
        Ok(())
    }),
    cpu("check-map-skips-unknown", ClosedRefused, "Checking a map skips names that do not exist.", |turn| {
        if let Action::CheckMap { map } = turn.action {
            let (mut map, model) = (map.clone(), turn.model());
            map.retain(|key, _| model.module(key).is_ok() || model.tensor(key).is_ok());
            turn.run_instead(&Action::CheckMap { map });
        }
        Ok(())
    }),
    cpu("dispatch-unhooks-first", ClosedUnchanged, "Offload is removed before the map is checked.", |turn| {
        if matches!(turn.action, Action::Dispatch { .. })
            && turn.refused(Refusal::InvalidMap)
            && !turn.entries(Entry::is_offloaded).is_empty()
        {
            // A lost value stops the removal, and the map's error is still the one to report.
            let _ = turn.model().remove_offload();
        }
        Ok(())
    }),
    cpu("shape-error-is-untyped", ClosedTyped, "A wrong shape raises a general error.", |turn| {
        if turn.refused(Refusal::WrongShape)
            && let Status::Raised { error, refusal, .. } = &mut turn.outcome.status
        {
            (*error, *refusal) = ("Error".to_owned(), None);
        }
        Ok(())
    }),
];

fn commit_instead(turn: &mut Turn, result: &Tensor) -> Result<()> {
    let result = convert::value(&result.f_contiguous()?)?;
    turn.run_edited(|action| {
        if let Action::Commit { value, .. } = action {
            *value = Some(result);
        }
    })
}
