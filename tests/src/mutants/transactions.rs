//! Bugs in check-outs, commits, rollbacks and updates.

use offcheck_protocol::{Action, Clause::*, Refusal};
use offcheck_reference::{Place, Result, Tier};
use offcheck_reference_backend::convert;
use tch::Tensor;

use super::{Mutant, cpu, sim};
use crate::{
    entry::{self, Entry},
    turn::Turn,
};

pub const MUTANTS: &[Mutant] = &[
    sim("checkout-shares-host-store", CommitIsolated, "An edit shows at once in a host store.", |turn| {
        if let Action::Edit { value, .. } = turn.action
            && let Some(subject) = turn.subject().filter(|it| it.place == Place::Offloaded(Tier::Memory))
            && turn.run()
        {
            // A read-only store takes no edit, and the caller hears nothing of that.
            let _ = turn.model().update(&subject.name, &convert::tensor(value)?);
        }
        Ok(())
    }),
    cpu("commit-misses-disk", CommitApplied, "A commit is never written to the disk store.", |turn| {
        if let Action::Commit { .. } = turn.action
            && let Some((subject, old)) = written(turn, Entry::on_disk)?
        {
            turn.model().update(&subject.name, &old)?;
        }
        Ok(())
    }),
    cpu("commit-keeps-result-dtype", CommitApplied, "A commit does not cast to the stored dtype.", |turn| {
        if let Action::Commit { value: Some(result), .. } = turn.action
            && let Some((subject, _)) = written(turn, |it| it.meta.kind != convert::kind(result.dtype))?
        {
            subject.rebind(turn.model(), convert::tensor(result)?)?;
        }
        Ok(())
    }),
    cpu("half-updated-tie", TiesWrite, "A commit misses the offloaded aliases of its name.", |turn| {
        if let Action::Commit { .. } = turn.action
            && let Some((subject, old)) = written(turn, |_| true)?
        {
            for alias in subject.aliases(turn.model()).into_iter().filter(Entry::is_offloaded) {
                alias.rebind(turn.model(), old.shallow_clone())?;
            }
        }
        Ok(())
    }),
    sim("commit-misses-loaded-copy", CommitInScope, "In a scope, a commit reaches only the store.", |turn| {
        if let Action::Commit { .. } = turn.action
            && let Some((subject, old)) = written(turn, Entry::is_streamed)?
            && let Some(mut loaded) = turn.model().tensor(&subject.name)?.in_slot()?
        {
            loaded.f_copy_(&old)?;
        }
        Ok(())
    }),
    cpu("commit-clears-first", CommitNoTrace, "A commit zeroes the tensor, then checks the shape.", |turn| {
        if let Action::Commit { .. } = turn.action
            && turn.refused(Refusal::WrongShape)
            && let Some(subject) = turn.subject()
        {
            let zeros = subject.read(turn.model())?.f_zeros_like()?;
            turn.model().update(&subject.name, &zeros)?;
        }
        Ok(())
    }),
    cpu("rollback-misses-disk", RollbackBytes, "A rollback is never written to the disk store.", |turn| {
        if let Action::Rollback { .. } = turn.action
            && let Some((subject, committed)) = written(turn, Entry::on_disk)?
        {
            turn.model().update(&subject.name, &committed)?;
        }
        Ok(())
    }),
    cpu("rollback-unties", RollbackLayout, "A rollback binds its name to the saved copy.", |turn| {
        if let Action::Rollback { .. } = turn.action
            && let Some((subject, _)) = written(turn, |it| !it.is_offloaded())?
            && !subject.aliases(turn.model()).is_empty()
        {
            subject.untie(turn.model())?;
        }
        Ok(())
    }),
    cpu("second-rollback-redoes", RollbackIdempotent, "A rollback swaps, so a second one redoes.", |turn| {
        let Action::Rollback { .. } = turn.action else { return Ok(()) };
        if let Some((subject, committed)) = written(turn, |_| true)? {
            turn.notes.stale = vec![(turn.number, subject.name, convert::value(&committed)?)];
        } else if turn.past().any(|past| past == turn.action)
            && let Some((_, name, committed)) = turn.notes.stale.pop()
        {
            let _ = turn.model().update(&name, &convert::tensor(&committed)?);
        }
        Ok(())
    }),
    cpu("stale-rollback-clobbers", RollbackStale, "A rollback overwrites a later write.", |turn| {
        if roll_back_regardless(turn, Refusal::Superseded)? {
            turn.succeed();
        }
        Ok(())
    }),
    cpu("rollback-hits-replacement", RollbackStale, "A rollback overwrites a new parameter.", |turn| {
        if roll_back_regardless(turn, Refusal::Replaced)? {
            turn.succeed();
        }
        Ok(())
    }),
    cpu("rollback-checks-too-late", RollbackNoTrace, "A stale rollback writes, and then raises.", |turn| {
        roll_back_regardless(turn, Refusal::Superseded).map(drop)
    }),
    cpu("update-misses-disk", StateValues, "An update is never written to the disk store.", |turn| {
        if let Action::Update { .. } = turn.action
            && let Some((subject, old)) = written(turn, Entry::on_disk)?
        {
            turn.model().update(&subject.name, &old)?;
        }
        Ok(())
    }),
    cpu("update-hits-namesakes", TiesSeparate, "An update finds offloaded tensors by last name.", |turn| {
        if let Action::Update { value, .. } = turn.action
            && let Some((subject, _)) = written(turn, Entry::is_offloaded)?
        {
            let namesake = |each: &Entry| entry::split(&each.name).1 == entry::split(&subject.name).1;
            turn.each(
                |each| namesake(each) && each.is_offloaded() && each.meta == subject.meta,
                |each, model| model.update(&each.name, &convert::tensor(value)?),
            )?;
        }
        Ok(())
    }),
];

/// Runs the action if its tensor is wanted. If that changed the tensor, gives it with its old value.
fn written(turn: &mut Turn, wanted: impl Fn(&Entry) -> bool) -> Result<Option<(Entry, Tensor)>> {
    let Some(subject) = turn.subject().filter(wanted) else { return Ok(None) };
    let old = convert::value(&subject.read(turn.model())?)?;
    if !turn.run() || convert::value(&subject.read(turn.model())?)? == old {
        return Ok(None);
    }
    Ok(Some((subject, convert::tensor(&old)?)))
}

/// Keeps what commits overwrite, and writes that back when a rollback is refused for this reason.
fn roll_back_regardless(turn: &mut Turn, reason: Refusal) -> Result<bool> {
    let action = turn.action;
    match action {
        Action::Commit { .. } => {
            if let Some((subject, old)) = written(turn, |_| true)? {
                turn.notes.stale.push((turn.number, subject.name, convert::value(&old)?));
            }
        }
        Action::Rollback { .. } if turn.refused(reason) => {
            let key = turn.subject().map(|subject| (turn.number, subject.name));
            let undo = turn.notes.stale.iter().find(|(model, name, _)| key == Some((*model, name.clone())));
            if let Some((_, name, old)) = undo.cloned() {
                return Ok(turn.model().update(&name, &convert::tensor(&old)?).is_ok());
            }
        }
        _ => {}
    }
    Ok(false)
}
