//! Bugs in loading, reading and saving state.

use std::{fs, io::Write};

use offcheck_protocol::{Action, Answer, Clause::*};
use offcheck_reference::{Model, Result};

use super::{Mutant, cpu};
use crate::{
    entry::Entry,
    turn::{Turn, in_file},
};

pub const MUTANTS: &[Mutant] = &[
    cpu("load-unties", TripLoaded, "Loading gives each resident name a tensor of its own.", |turn| {
        if matches!(turn.action, Action::Load { .. }) && turn.run() {
            turn.each(|each| each.is_alias && each.is_parameter() && !each.is_offloaded(), Entry::untie)?;
        }
        Ok(())
    }),
    cpu("shards-ignore-dtype", TripLoaded, "A sharded checkpoint is not cast as was asked.", |turn| {
        turn.run_edited(|action| {
            if let Action::Load { checkpoint, dtype, .. } = action
                && checkpoint.extension().is_some_and(|extension| extension == "json")
            {
                *dtype = None;
            }
        })
    }),
    cpu("write-reaches-checkpoint", TripUntouched, "A write to disk also goes to the checkpoint.", |turn| {
        let loaded = turn.past().rev().find_map(|past| match past {
            Action::Load { checkpoint, .. } => Some(checkpoint.clone()),
            _ => None,
        });
        if let (Action::Update { value, .. } | Action::Commit { value: Some(value), .. }, Some(file)) =
            (turn.action, loaded)
            && turn.subject().is_some_and(|subject| subject.on_disk())
            && turn.run()
        {
            let opened = fs::File::options().append(true).open(&file);
            opened.and_then(|mut opened| opened.write_all(&value.bytes)).map_err(in_file(&file))?;
        }
        Ok(())
    }),
    cpu("state-has-placeholders", TripState, "The state has meta tensors for buffers on disk.", |turn| {
        if *turn.action == Action::ReadState && turn.run() {
            let skipped = turn.entries(|each| each.on_disk() && !each.is_parameter());
            if let Some(Answer::State(state)) = &mut turn.outcome.answer {
                state.extend(skipped.into_iter().map(|each| (each.name, None)));
            }
        }
        Ok(())
    }),
    cpu("save-skips-disk", TripSaved, "Saving leaves out what is on disk.", |turn| {
        save_with(turn, Entry::on_disk, |each, copy| copy.delete_tensor(&each.name))
    }),
    cpu("save-repeats-ties", TripTiesOnce, "Saving does not see the ties of offloaded tensors.", |turn| {
        save_with(turn, |each| each.is_alias && each.is_offloaded(), Entry::untie)
    }),
];

/// Saves a copy of the model in which the wanted tensors were changed.
fn save_with(
    turn: &mut Turn,
    wanted: fn(&Entry) -> bool,
    change: fn(&Entry, &mut Model) -> Result<()>,
) -> Result<()> {
    let Action::Save { folder, shard_bytes } = turn.action else { return Ok(()) };
    let changed = turn.entries(wanted);
    // The true save goes first, so that whatever it would refuse is still refused.
    if changed.is_empty() || !turn.run() {
        return Ok(());
    }
    let mut copy = turn.model().deep_copy()?;
    copy.remove_offload()?;
    changed.iter().try_for_each(|each| change(each, &mut copy))?;
    fs::remove_dir_all(folder).and_then(|()| fs::create_dir(folder)).map_err(in_file(folder))?;
    copy.save(folder, *shard_bytes)
}
