//! What has run of the library, from the logs that Python workers keep under `--coverage`.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
    sync::Arc,
};

use offcheck_protocol::{
    Reply,
    adapter::{Ask, Function, Told},
};
use parking_lot::Mutex;

use super::Worker;
use crate::support::error::{Error, Result};

/// The lines of every worker's log. Each is one way from a line to the next, or one use of a parameter.
pub type Reached = Arc<Mutex<BTreeSet<String>>>;

/// A file outlives the forks that write to it, and so has what ran before a crash too.
pub struct Log {
    reader: BufReader<File>,
    reached: Reached,
}

impl Log {
    pub const FILE: &str = "coverage.log";

    pub fn create(scratch: &Path, reached: Reached) -> Result<Self> {
        let path = scratch.join(Self::FILE);
        let file = File::create_new(&path).map_err(Error::io("create", &path))?;
        Ok(Self { reader: BufReader::new(file), reached })
    }

    fn read_on(&mut self) {
        let mut reached = self.reached.lock();
        reached.extend((&mut self.reader).lines().map_while(std::io::Result::ok));
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.read_on();
    }
}

/// Every function of the library's offloading code, with what these workers have left of it.
pub fn functions(workers: &mut [Worker], reached: &Reached) -> Result<Vec<Function>> {
    for log in workers.iter_mut().filter_map(|worker| worker.coverage.as_mut()) {
        log.read_on();
    }
    let lines = reached.lock().iter().cloned().collect();
    match workers[0].ask_patiently(Ask::Coverage(lines))? {
        Ok(Reply::Adapter(Told::Coverage(functions))) => Ok(functions),
        _ => Err(workers[0].broken("it cannot say what of the library has run")),
    }
}
