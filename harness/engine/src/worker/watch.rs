//! The statements in which the code under test differs from older code, which of them cases have run, and
//! whether that made any difference.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use offcheck_protocol::{
    Reply, Request,
    adapter::{Ask, Edits, Statement, Told},
};
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use super::{
    Worker,
    execute::{self, Decline, Ran, Trial},
};
use crate::{
    case::Case,
    support::error::{Error, Result},
};

type Watched = (Ran, BTreeMap<usize, String>);

pub struct Watch {
    pub edits: Edits,
    /// The edits, for each fork of each worker to read.
    file: NamedTempFile,
    ran: Mutex<Ran>,
    /// The cases that were compared with the older code, and those in which a changed function did something else.
    pub contrasted: Mutex<(u64, u64)>,
}

impl Watch {
    /// None unless this is a Python library, and these folders hold its older source.
    pub fn new(worker: &mut Worker, older: &[PathBuf]) -> Result<Option<Arc<Self>>> {
        if worker.launch.python.is_none() || older.is_empty() {
            return Ok(None);
        }
        let Ok(Reply::Adapter(Told::Edits(edits))) = worker.ask_patiently(Ask::Compare(older.to_vec()))?
        else {
            return Err(worker.broken("it cannot say how the library differs from its baseline"));
        };
        let json = serde_json::to_vec(&edits).expect("they came as JSON");
        let file = NamedTempFile::new().and_then(|file| std::fs::write(&file, json).map(|()| file));
        let file = file.map_err(Error::io("write a file in", &std::env::temp_dir()))?;
        Ok(Some(Arc::new(Self { edits, file, ran: Mutex::default(), contrasted: Mutex::default() })))
    }

    /// The changed statements, each with whether any case has run it.
    pub fn changed(&self) -> Vec<(&Statement, bool)> {
        let ran = self.ran.lock();
        let all = self.edits.statements.iter().enumerate();
        all.filter(|(_, it)| it.changed).map(|(index, it)| (it, ran.contains(&index))).collect()
    }

    pub fn has_effect_in(&self, ran: &Ran) -> bool {
        ran.last().is_some_and(|index| *index >= self.edits.statements.len())
    }

    /// Runs a case on the older code, and returns the functions that did something else than in `ours`.
    pub fn contrast(&self, older: &mut Worker, case: &Case, ours: &Trial) -> Result<Ran> {
        let Some(theirs) = self.follow(older, case, true)?.1 else { return Ok(Ran::new()) };
        let differs = |nth: &usize| ours.effects.get(nth) != theirs.1.get(nth);
        let differing = (0..self.edits.functions.len()).filter(differs);
        let differing: Ran = differing.map(|nth| self.edits.statements.len() + nth).collect();
        let mut counts = self.contrasted.lock();
        *counts = (counts.0 + 1, counts.1 + u64::from(!differing.is_empty()));
        Ok(differing)
    }

    /// What a crash or a hang had run is lost with its process.
    fn follow(&self, worker: &mut Worker, case: &Case, effects: bool) -> Result<(Trial, Option<Watched>)> {
        let file = self.file.path().to_owned();
        let started = worker.ask(&Request::Adapter(Ask::Watch { file, effects }))?.is_ok();
        let trial = execute::run(worker, case)?;
        let ask = (started && worker.is_running()).then(|| worker.ask(&Request::Adapter(Ask::Watched {})));
        match ask.transpose()? {
            Some(Ok(Reply::Adapter(Told::Watched { ran, effects }))) => Ok((trial, Some((ran, effects)))),
            _ => Ok((trial, None)),
        }
    }
}

/// As [`execute::run`], and notes what the case ran of the change, if the worker watches one. With `effects` it
/// also notes what the changed functions did, if the case is a tree in one process.
pub fn run(worker: &mut Worker, case: &Case, effects: bool) -> Result<Trial> {
    let Some(watch) = worker.watch.clone().filter(|it| !it.edits.statements.is_empty()) else {
        return execute::run(worker, case);
    };
    let (mut trial, watched) =
        watch.follow(worker, case, effects && case.real.is_none() && case.ranks.is_none())?;
    (trial.ran, trial.effects) = watched.unwrap_or_default();
    if trial.declined.is_none() || trial.declined_by == Decline::Idle {
        watch.ran.lock().extend(&trial.ran);
    }
    if !trial.ran.iter().any(|index| watch.edits.statements[*index].changed) {
        trial.effects.clear();
    }
    Ok(trial)
}
