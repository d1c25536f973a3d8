//! Bugs that hold too much. Each keeps real tensors or files, and the counters are left to see that.

use std::fs;

use offcheck_protocol::{Action, Clause::*};
use offcheck_reference::{Hook, Model, Place, Result, Scope};
use offcheck_reference_backend::convert;
use tch::Device;

use super::{Mutant, cpu, sim};
use crate::{
    entry::{Entry, within},
    turn::{Turn, in_file},
};

pub const MUTANTS: &[Mutant] = &[
    sim("tie-placed-twice", MemoryTieOnce, "Each name is moved, and the spare outlives retying.", |turn| {
        turn.notes.hoard.clear();
        if !turn.placed() {
            return Ok(());
        }
        for alias in turn.entries(|each| each.is_alias && each.is_parameter() && each.on_accelerator()) {
            if let Place::Resident(device) = alias.place
                && alias.aliases(turn.model()).iter().any(|other| other.place == alias.place)
            {
                hoard(turn, &alias, device)?;
            }
        }
        Ok(())
    }),
    sim("tie-loaded-twice", MemoryLoadedTieOnce, "A tie is loaded again while it is loaded.", |turn| {
        let Action::Forward { .. } = turn.action else { return Ok(()) };
        for alias in turn.entries(|each| each.is_alias && each.is_parameter() && each.is_streamed()) {
            if alias.aliases(turn.model()).iter().any(|other| loaded_together(turn.model(), other, &alias)) {
                hoard(turn, &alias, alias.runs_on)?;
            }
        }
        turn.run();
        turn.notes.hoard.clear();
        Ok(())
    }),
    sim("forward-unloads-late", MemoryPeak, "Nothing is unloaded until the whole forward ends.", |turn| {
        let Action::Forward { .. } = turn.action else { return Ok(()) };
        turn.model().open_scope(Scope::KeepLoaded)?;
        turn.run();
        turn.model().close_scope()
    }),
    sim("keep-loaded-never-frees", MemoryLeak, "What a scope kept loaded stays after it closes.", |turn| {
        if matches!(turn.action, Action::ExitScope { .. }) && turn.scopes() == [&Action::KeepLoaded] {
            turn.succeed();
        }
        Ok(())
    }),
    sim("disk-keeps-host-copy", MemoryHost, "What goes to disk stays in host memory too.", |turn| {
        if turn.placed() {
            turn.notes.hoard.clear();
            turn.entries(Entry::on_disk).iter().try_for_each(|each| hoard(turn, each, Device::Cpu))?;
        }
        Ok(())
    }),
    cpu("removal-leaves-files", MemoryDiskFreed, "Removing offload leaves a file in the folder.", |turn| {
        if *turn.action == Action::Remove
            && let Some(file) = turn.folder(turn.number).map(|folder| folder.join("weights.dat"))
            && let Some(stored) = turn.entries(Entry::on_disk).pop()
            && turn.run()
        {
            let value = convert::value(&stored.read(turn.model())?)?;
            fs::write(&file, &*value.bytes).map_err(in_file(&file))?;
        }
        Ok(())
    }),
    cpu("forward-spills-input", MemoryDisk, "A forward from disk leaves its input in the folder.", |turn| {
        if let Action::Forward { input, .. } = turn.action
            && let Some(file) = turn.folder(turn.number).map(|folder| folder.join("input.dat"))
            && !turn.entries(Entry::on_disk).is_empty()
            && turn.run()
        {
            fs::write(&file, &*input.bytes).map_err(in_file(&file))?;
        }
        Ok(())
    }),
];

/// Keeps a copy of a tensor alive on a device.
pub fn hoard(turn: &mut Turn, entry: &Entry, device: Device) -> Result<()> {
    let copy = entry.read(turn.model())?.f_to_device(device)?;
    turn.notes.hoard.push(copy);
    Ok(())
}

/// Whether `outer` is on the device when `inner` is loaded: by nesting, or by one ancestor's hook.
fn loaded_together(model: &Model, outer: &Entry, inner: &Entry) -> bool {
    let loads_both = |path: &str| within(&outer.name, path) && within(&inner.name, path);
    outer.is_offloaded()
        && outer.runs_on == inner.runs_on
        && (loads_both(outer.module())
            || model
                .modules()
                .any(|(path, module)| module.hook() == Some(Hook::Subtree) && loads_both(&path)))
}
