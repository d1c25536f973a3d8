//! The plain script that shows a finding without offcheck.
//!
//! The Python package `offcheck.scripts` writes and runs the scripts, since only it can record the
//! calls that an adapter makes.

mod brief;
#[cfg(test)]
mod tests;

use std::{env, path::Path, time::Instant};

use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::{
    support::error::{Error, Result},
    worker::{Limits, Process, Scratch, Silence, Worker, execute::Failure},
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

/// A failure, and its title.
pub type Titled<'a> = (&'a Failure, String);

/// The process that writes scripts. It imports what it needs while it waits for the findings.
pub struct Writer {
    process: Process,
    limits: Limits,
    /// Declared last, so that it goes, with whatever the scripts left in it, after the process.
    _scratch: Scratch,
}

impl Writer {
    /// None for a backend that is not Python's. `of_models` says that no finding will be of a tree.
    pub fn beside(worker: &Worker, of_models: bool) -> Result<Option<Self>> {
        let Some(adapter) = worker.launch.adapter() else { return Ok(None) };
        let (seconds, limits, scratch) = (worker.limits.step.as_secs_f64(), worker.limits, Scratch::large()?);
        let setting = json!({ "adapter": adapter, "devices": worker.devices, "seconds": seconds, "of_models": of_models });
        let mut command = worker.launch.bare_command();
        command.args(["-P", "-m", "offcheck.scripts", &setting.to_string()]).env("TMPDIR", scratch.path());
        worker.disk_faults.load_into(&mut command)?;
        let process =
            Process::spawn(command, limits.memory).map_err(Error::io("start", Path::new("Python")))?;
        Ok(Some(Self { process, limits, _scratch: scratch }))
    }

    /// For each failure, the text of a script that has been run and has shown it, if one can be made.
    ///
    /// A finding stands without its script, so only an interruption is an error.
    pub fn write_and_check(self, failures: &[Titled<'_>]) -> Result<Vec<Option<String>>> {
        let mut scripts = vec![None; failures.len()];
        let ending = try_scripts(self, failures, |attempt| match attempt.shows {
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
}

fn explain(why: &dyn std::fmt::Display) {
    if env::var_os(EXPLAIN).is_some() {
        eprintln!("{why}");
    }
}

fn try_scripts(mut writer: Writer, failures: &[Titled<'_>], mut take: impl FnMut(Attempt)) -> Result<()> {
    let (process, limits) = (&mut writer.process, writer.limits);
    let titled = |(failure, title): &Titled<'_>| {
        brief::brief(failure).map(|mut brief| {
            brief["title"] = title.as_str().into();
            brief
        })
    };
    let mut request = format!("{}\n", Json::from_iter(failures.iter().map(titled))).into_bytes();
    loop {
        // Between two lines it may import the library, record a model's steps, and run a script and its control.
        let deadline = Instant::now() + 2 * limits.start + 6 * limits.step;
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
