//! Bugs that show only when something else goes wrong: no memory, an error, a full disk or a kill.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use offcheck_protocol::{Action, Clause::*};
use offcheck_reference::{Dispatch, Scope, Target};

use super::{Mutant, cpu, memory::hoard, sim};
use crate::{
    entry::Entry,
    turn::{Turn, in_file, raise},
};

/// A short write fails two calls, so the third try gets through.
const WRITE_TRIES: usize = 3;

pub const MUTANTS: &[Mutant] = &[
    cpu("torn-commit", CommitDurable, "A commit truncates the tensor's file and writes in place.", |turn| {
        let Some(file) = committed_file(turn) else { return Ok(()) };
        let contents = fs::read(&file).map_err(in_file(&file))?;
        // It gets over a full disk, so that only a kill can show it.
        if (0..WRITE_TRIES).any(|_| fs::write(&file, &contents).is_ok()) { Ok(()) } else { raise("no space") }
    }),
    cpu("full-disk-tears-commit", CommitNoTrace, "A commit can fail after it has switched files.", |turn| {
        let Some(journal) = committed_file(turn).map(|file| file.with_extension("log")) else {
            return Ok(());
        };
        let written = fs::write(&journal, "committed");
        let _ = fs::remove_file(&journal);
        written.map_err(in_file(&journal))
    }),
    sim("leak-after-error", RecoversMemory, "A forward that fails keeps a weight on the device.", |turn| {
        if matches!(turn.action, Action::Forward { .. })
            && turn.scopes().is_empty()
            && turn.faulted()
            && let Some(weight) = turn.entries(Entry::is_streamed).pop()
        {
            hoard(turn, &weight, weight.runs_on)?;
        }
        Ok(())
    }),
    cpu("error-leaves-module-loaded", RecoversForward, "A forward that fails skips unloading.", |turn| {
        if matches!(turn.action, Action::Forward { .. })
            && turn.scopes().is_empty()
            && turn.faulted()
            && let Some(weight) = turn.entries(Entry::is_offloaded).pop()
        {
            turn.model().open_scope(Scope::Load(weight.module()))?;
        }
        Ok(())
    }),
    cpu(
        "failed-write-loses-value",
        RecoversSurgery,
        "A write drops the old value before it fails.",
        |turn| {
            if matches!(turn.action, Action::Update { .. } | Action::Commit { .. })
                && let Some(subject) = turn.subject().filter(Entry::is_offloaded)
                && turn.faulted()
            {
                turn.model().discard(&subject.name)?;
            }
            Ok(())
        },
    ),
    cpu("failed-dispatch-half-done", RecoversLayout, "Placing that fails leaves its hooks on.", |turn| {
        if turn.is_placing() && turn.faulted() {
            let map = [(String::new(), Target::CPU)].into();
            turn.model().dispatch(&Dispatch { map, force: true, ..Dispatch::default() })?;
        }
        Ok(())
    }),
    cpu("error-keeps-lock", RecoversNextStep, "A forward that fails never releases its lock.", |turn| {
        let Action::Forward { .. } = turn.action else { return Ok(()) };
        if turn.notes.locked {
            return raise("the model is already running");
        }
        turn.notes.locked = turn.faulted();
        Ok(())
    }),
];

/// Runs the action if it is a commit, and gives the file that it replaced.
fn committed_file(turn: &mut Turn) -> Option<PathBuf> {
    let Action::Commit { .. } = turn.action else { return None };
    let folder = turn.folder(turn.number)?;
    let before = stored_files(&folder);
    turn.run().then(|| stored_files(&folder).into_iter().find(|file| !before.contains(file)))?.map(|it| it.0)
}

/// The files of the stores in an offload folder, each with its inode.
fn stored_files(folder: &Path) -> Vec<(PathBuf, u64)> {
    let list =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = list(folder.to_owned()).flat_map(list);
    files.filter_map(|file| Some((file.clone(), fs::metadata(file).ok()?.ino()))).collect()
}
