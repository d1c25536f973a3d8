//! Bugs in changing a model's structure, in wrappers, and between two models.

use offcheck_protocol::{Action, Clause::*};
use offcheck_reference::{Layout, Model, Result, Tier};
use offcheck_reference_backend::convert;

use super::{Mutant, cpu};
use crate::{
    entry::{self, Entry, within},
    turn::Turn,
};

pub const MUTANTS: &[Mutant] = &[
    cpu("added-tensor-not-stored", StateValues, "A new tensor is made meta but never stored.", |turn| {
        if matches!(turn.action, Action::AddTensor { .. })
            && turn.run()
            && let Some(added) = turn.subject().filter(Entry::is_offloaded)
        {
            turn.model().discard(&added.name)?;
        }
        Ok(())
    }),
    cpu("delete-keeps-placeholder", StateNames, "An offloaded tensor cannot be deleted.", |turn| {
        if matches!(turn.action, Action::DeleteTensor { .. })
            && turn.subject().is_some_and(|subject| subject.is_offloaded())
        {
            turn.succeed();
        }
        Ok(())
    }),
    cpu("delete-frees-tie", StateValues, "Deleting one name drops the value behind its aliases.", |turn| {
        let Action::DeleteTensor { .. } = turn.action else { return Ok(()) };
        then_to_aliases(turn, |alias, model| model.discard(&alias.name))
    }),
    cpu("set-none-clears-aliases", StateNames, "Setting one name to None clears its aliases.", |turn| {
        let Action::SetNone { .. } = turn.action else { return Ok(()) };
        then_to_aliases(turn, |alias, model| model.set_none(&alias.name))
    }),
    cpu("replace-writes-through", StateValues, "Replacing one name overwrites its aliases.", |turn| {
        let Action::Replace { new, .. } = turn.action else { return Ok(()) };
        then_to_aliases(turn, |alias, model| alias.rebind(model, convert::tensor(&new.value)?))
    }),
    cpu("added-module-misses-disk", PlacementParameters, "A new module is offloaded to memory.", |turn| {
        if let Action::AddModule { module, .. } = turn.action
            && turn.run()
            && let Some(added) = turn.entries(|each| within(&each.name, module) && each.on_disk()).pop()
        {
            turn.model().offload(module, Tier::Memory, added.runs_on, &Layout::default())?;
        }
        Ok(())
    }),
    cpu("delete-module-frees-ties", StateValues, "Deleting a module drops values tied outside it.", |turn| {
        let Action::DeleteModule { module } = turn.action else { return Ok(()) };
        let inside = turn.entries(|each| within(&each.name, module));
        if turn.run() {
            let was_inside = |each: &Entry| inside.iter().any(|gone| gone.tie == each.tie);
            turn.each(was_inside, |each, model| model.discard(&each.name))?;
        }
        Ok(())
    }),
    cpu("wrap-loses-disk-names", StateValues, "The disk store misses names that got a prefix.", |turn| {
        if let Action::Wrap { module, .. } = turn.action
            && turn.run()
        {
            turn.each(
                |each| within(&each.name, module) && each.on_disk(),
                |each, model| model.discard(&each.name),
            )?;
        }
        Ok(())
    }),
    cpu("unwrap-stops-at-root", StateNames, "Only a model that is wrapped whole is unwrapped.", |turn| {
        if *turn.action == Action::Unwrap
            && !["DataParallel", "OptimizedModule"].contains(&turn.model().module("")?.class())
        {
            turn.succeed();
        }
        Ok(())
    }),
    cpu(
        "copy-shares-buffers",
        TiesSeparate,
        "A copy shares its resident buffers with the original.",
        |turn| {
            let Action::Copy { from } = turn.action else { return Ok(()) };
            if !turn.run() {
                return Ok(());
            }
            for buffer in turn.entries(|each| !each.is_parameter() && !each.is_offloaded()) {
                let original = turn.reference.model(*from).expect("it was just copied");
                if let Some(tensor) = original.tensor(&buffer.name)?.in_slot()? {
                    buffer.rebind(turn.model(), tensor)?;
                }
            }
            Ok(())
        },
    ),
    cpu(
        "shared-folder-collides",
        StateValues,
        "Models in one folder overwrite each other's files.",
        |turn| {
            let other = 1 - turn.number;
            let writes = turn.is_placing()
                || matches!(turn.action, Action::Load { .. } | Action::Update { .. } | Action::Commit { .. });
            if !writes
                || turn.folder(other).is_none_or(|folder| Some(folder) != turn.folder(turn.number))
                || !turn.run()
            {
                return Ok(());
            }
            for ours in turn.entries(Entry::on_disk) {
                let value = ours.read(turn.model())?;
                let model = turn.reference.model_mut(other).expect("it was given a folder");
                if entry::find(model, &ours.name)
                    .is_some_and(|theirs| theirs.on_disk() && theirs.meta == ours.meta)
                {
                    model.update(&ours.name, &value)?;
                }
            }
            Ok(())
        },
    ),
];

/// Runs the action, and then does something to the names that were tied to its tensor.
fn then_to_aliases(turn: &mut Turn, change: impl Fn(&Entry, &mut Model) -> Result<()>) -> Result<()> {
    let aliases = turn.subject().map(|subject| subject.aliases(turn.model())).unwrap_or_default();
    if turn.run() {
        aliases.iter().try_for_each(|alias| change(alias, turn.model()))?;
    }
    Ok(())
}
