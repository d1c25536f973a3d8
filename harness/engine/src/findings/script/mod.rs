//! The plain script that shows a finding without offcheck.
//!
//! The Python package `offcheck.scripts` writes and runs the scripts, since only it can record the
//! calls that an adapter makes.

mod brief;
#[cfg(test)]
mod tests;

use std::{env, path::Path, time::Instant};

use serde::Deserialize;
use serde_json::json;

use super::cause::Cause;
use crate::{
    support::error::{Error, Result},
    worker::{Process, Scratch, Silence, Worker, execute::Failure},
};

/// Set this to be told about each script that was tried and not offered.
const EXPLAIN: &str = "OFFCHECK_EXPLAIN_SCRIPTS";

/// A line from `offcheck.scripts`.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line {
    Tried(Attempt),
    /// Why a script could not be written.
    Skipped(String),
    Done {},
}

/// One run of one script.
#[derive(Deserialize)]
struct Attempt {
    /// The index of its failure.
    finding: usize,
    script: String,
    status: i32,
    output: String,
    shows: bool,
}

impl std::fmt::Display for Attempt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}\nThat script exited with {}, and printed:\n{}", self.script, self.status, self.output)
    }
}

/// For each cause, the text of a script that has been run and has shown it, if one can be made.
///
/// A finding stands without its script, so only an interruption is an error.
pub fn write_and_check(worker: &Worker, causes: &[&Cause]) -> Result<Vec<Option<String>>> {
    let mut scripts = vec![None; causes.len()];
    if worker.launch.python.is_none() || causes.is_empty() {
        return Ok(scripts);
    }
    let failures: Vec<_> = causes.iter().map(|cause| &cause.failure).collect();
    let ending = try_scripts(worker, &failures, |attempt| match attempt.shows {
        true => scripts[attempt.finding] = Some(attempt.script),
        false => explain(&attempt),
    });
    match ending {
        Err(Error::Interrupted) => return Err(Error::Interrupted),
        Err(error) => eprintln!("warning: some findings have no plain script: {error}"),
        Ok(()) => {}
    }
    Ok(scripts)
}

fn explain(why: &dyn std::fmt::Display) {
    if env::var_os(EXPLAIN).is_some() {
        eprintln!("{why}");
    }
}

fn try_scripts(worker: &Worker, failures: &[&Failure], mut take: impl FnMut(Attempt)) -> Result<()> {
    let request = json!({
        "adapter": worker.launch.adapter(),
        "devices": worker.devices,
        "seconds": worker.limits.step.as_secs_f64(),
        "findings": failures.iter().copied().map(brief::brief).collect::<Vec<_>>(),
    });
    let mut request = format!("{request}\n").into_bytes();
    // Declared first, so that it goes, with whatever the scripts left in it, after the process.
    let scratch = Scratch::large()?;
    let mut command = worker.launch.bare_command();
    command.args(["-P", "-m", "offcheck.scripts"]).env("TMPDIR", scratch.path());
    worker.disk_faults.load_into(&mut command)?;
    let mut process =
        Process::spawn(command, worker.limits.memory).map_err(Error::io("start", Path::new("Python")))?;
    loop {
        // Between two lines it may import the library, record a model's steps, and run a script and its control.
        let deadline = Instant::now() + 2 * worker.limits.start + 6 * worker.limits.step;
        let line = match process.exchange(&std::mem::take(&mut request), deadline) {
            Ok(line) => line,
            Err(Silence::Interrupted) => return Err(Error::Interrupted),
            Err(silence) => {
                let said = process.take_stderr();
                return Err(Error::Backend(format!("their writer stopped ({silence:?})\n{said}")));
            }
        };
        match serde_json::from_slice(&line) {
            Ok(Line::Tried(attempt)) => take(attempt),
            Ok(Line::Skipped(why)) => explain(&why),
            Ok(Line::Done {}) => return Ok(()),
            // Python's start-up files may print before the writer can stop them.
            Err(_) => {}
        }
    }
}
