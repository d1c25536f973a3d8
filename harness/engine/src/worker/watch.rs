//! The statements in which the code under test differs from older code, and which of them cases have run.

use std::{path::PathBuf, sync::Arc};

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

pub struct Watch {
    pub edits: Edits,
    /// The statements, for each fork of each worker to read.
    file: NamedTempFile,
    ran: Mutex<Ran>,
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
        let statements = serde_json::to_vec(&edits.statements).expect("they came as JSON");
        let file = NamedTempFile::new().and_then(|file| std::fs::write(&file, statements).map(|()| file));
        let file = file.map_err(Error::io("write a file in", &std::env::temp_dir()))?;
        Ok(Some(Arc::new(Self { edits, file, ran: Mutex::default() })))
    }

    /// The changed statements, each with whether any case has run it.
    pub fn changed(&self) -> Vec<(&Statement, bool)> {
        let ran = self.ran.lock();
        let all = self.edits.statements.iter().enumerate();
        all.filter(|(_, it)| it.changed).map(|(index, it)| (it, ran.contains(&index))).collect()
    }
}

/// As [`execute::run`], and notes what the case ran of the change, if the worker watches one.
pub fn run(worker: &mut Worker, case: &Case) -> Result<Trial> {
    let Some(watch) = worker.watch.clone().filter(|it| !it.edits.statements.is_empty()) else {
        return execute::run(worker, case);
    };
    let started = worker.ask(&Request::Adapter(Ask::Watch(watch.file.path().to_owned())))?.is_ok();
    let mut trial = execute::run(worker, case)?;
    // What a crash or a hang had run is lost with its process.
    if started
        && worker.is_running()
        && let Ok(Reply::Adapter(Told::Watched(ran))) = worker.ask(&Request::Adapter(Ask::Watched {}))?
    {
        if trial.declined.is_none() || trial.declined_by == Decline::Idle {
            watch.ran.lock().extend(&ran);
        }
        trial.ran = ran;
    }
    Ok(trial)
}
