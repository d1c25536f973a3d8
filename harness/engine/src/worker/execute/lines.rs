//! Which lines of the library a case runs.

use offcheck_protocol::{Line, Reply, Request};

use super::Trial;
use crate::{
    case::Case,
    support::error::{Result, unless_broken},
    worker::Worker,
};

/// Each line once, in the order in which they first ran.
pub type Lines = Vec<Line>;

/// Runs a case, in a fresh process where that is cheap, and returns the library's lines that it ran.
///
/// Only our own Python worker can say, and not of a case that ends its process.
pub fn lines(worker: &mut Worker, case: &Case) -> Result<Option<Lines>> {
    if worker.launch.python.is_some() && worker.declaration.forks {
        worker.refresh()?;
    }
    Ok(traced(worker, case)?.map(|(_, lines)| lines))
}

/// As [`lines`], but in the process at hand, and with what came of the case.
pub fn traced(worker: &mut Worker, case: &Case) -> Result<Option<(Trial, Lines)>> {
    if worker.launch.python.is_none() {
        return Ok(None);
    }
    let mut work = || {
        switch(worker, true)?;
        let trial = super::run(worker, case)?;
        Ok((trial, switch(worker, false)?))
    };
    // A broken worker has been stopped, and its tracing with it. Lines only ever add to a verdict.
    Ok(unless_broken(work())?.filter(|(_, lines)| !lines.is_empty()))
}

fn switch(worker: &mut Worker, on: bool) -> Result<Lines> {
    match worker.ask(&Request::Trace { on })? {
        Ok(Reply::Traced(lines)) => Ok(lines),
        _ => Err(worker.broken("it owes the reply `traced`")),
    }
}
