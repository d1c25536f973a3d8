//! The plain script that shows a finding without offcheck.
//!
//! The Python package `offcheck.scripts` writes and runs the scripts, since only it can see which
//! calls a release has. This file tells it what each case does, and what went wrong.

use std::{collections::BTreeMap, path::Path, time::Instant};

use offcheck_protocol::Device;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::cause::Cause;
use crate::{
    case::{Op, Step},
    error::{Error, Result},
    execute::Failure,
    model::{Hooks, Net, Script, World},
    worker::{Process, Silence, Worker},
};

/// A line from `offcheck.scripts`.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line {
    /// A script was run. It has its text if it showed the finding.
    Tried {
        finding: usize,
        script: Option<String>,
    },
    Done {},
}

/// For each cause, the text of a script that has been run and has shown it, if one can be made.
///
/// A finding stands without its script, so only an interruption is an error.
pub fn write_and_check(worker: &Worker, causes: &[&Cause]) -> Result<Vec<Option<String>>> {
    let mut scripts = vec![None; causes.len()];
    let briefs: Vec<_> = causes.iter().map(|cause| brief(&cause.failure)).collect();
    if worker.launch.python.is_none() || briefs.iter().all(Option::is_none) {
        return Ok(scripts);
    }
    let request = json!({
        "backend": worker.launch.name,
        "devices": worker.devices,
        "seconds": worker.limits.step.as_secs_f64(),
        "findings": briefs,
    });
    match converse(worker, &request, &mut scripts) {
        Err(Error::Interrupted) => return Err(Error::Interrupted),
        Err(error) => eprintln!("warning: some findings have no plain script: {error}"),
        Ok(()) => {}
    }
    Ok(scripts)
}

fn converse(worker: &Worker, request: &Json, scripts: &mut [Option<String>]) -> Result<()> {
    // Declared first, so that it goes, with whatever the scripts left in it, after the process.
    let scratch = tempfile::tempdir().map_err(Error::io("create a folder in", &std::env::temp_dir()))?;
    let mut command = worker.launch.bare_command();
    command.args(["-P", "-m", "offcheck.scripts"]).env("TMPDIR", scratch.path());
    let mut process =
        Process::spawn(command, worker.limits.memory).map_err(Error::io("start", Path::new("Python")))?;
    let mut request = format!("{request}\n").into_bytes();
    loop {
        // Between two lines it may import the library, and wait for one script to hang.
        let deadline = Instant::now() + worker.limits.start + 2 * worker.limits.step;
        let line = match process.exchange(&std::mem::take(&mut request), deadline) {
            Ok(line) => line,
            Err(Silence::Interrupted) => return Err(Error::Interrupted),
            Err(silence) => {
                return Err(Error::Backend(format!(
                    "their writer stopped ({silence:?})\n{}",
                    process.take_stderr()
                )));
            }
        };
        match serde_json::from_slice(&line) {
            Ok(Line::Tried { finding, script }) => scripts[finding] = script,
            Ok(Line::Done {}) => return Ok(()),
            // Python's start-up files may print before the writer can stop them.
            Err(_) => {}
        }
    }
}

/// The case as far as its failure, in the protocol's terms. `offcheck/scripts/brief.py` reads it.
fn brief(failure: &Failure) -> Option<Json> {
    let case = &failure.case;
    let mut world = World::new(case, Path::new("")).ok()?;
    let tree = world.nets[0].to_wire(world.nets[0].root, false);
    let mut steps = Vec::new();
    for step in case.steps.iter().take(failure.step + 1) {
        let (next, script) = world.after(step).ok()?;
        steps.push(describe(step, &script, &world.nets[step.model]));
        world = next;
    }
    let breaches = failure.breaches.iter().map(|(clause, mismatch)| {
        json!({
            "clause": clause,
            "promise": clause.promise(),
            "subject": mismatch.subject,
            "expected": mismatch.expected,
            "observed": mismatch.observed,
        })
    });
    Some(json!({
        "tree": tree,
        "dtype": case.dtype,
        "device": case.device,
        "reuse": case.reuse,
        "steps": steps,
        "at_end": failure.step == case.steps.len(),
        "breaches": breaches.collect::<Vec<_>>(),
        "raised": failure.raised,
    }))
}

fn describe(step: &Step, script: &Script, before: &Net) -> Json {
    let shards = script.load.iter().flat_map(|(_, checkpoint)| &checkpoint.shards);
    let dtypes = shards.map(|shard| shard.iter().map(|(name, value)| (name, value.dtype)).collect());
    json!({
        "model": script.model,
        "action": script.action,
        "refused": script.is_refused(),
        "fault": step.fault,
        "own_map": matches!(step.op, Op::Dispatch { map: None, .. } | Op::Load { map: None, .. }),
        "tree": before.to_wire(before.root, false),
        "plain": plain_modules(before),
        "shards": dtypes.collect::<Vec<BTreeMap<_, _>>>(),
    })
}

/// The modules that offload nothing, each with the device that a user would put a new tensor on.
fn plain_modules(net: &Net) -> BTreeMap<String, Device> {
    let is_plain = |id: usize| {
        net.hooks != Hooks::Whole && net.nodes[id].policy.is_some_and(|policy| policy.tier.is_none())
    };
    let plain = net.modules().into_iter().filter(|(_, id)| is_plain(*id));
    plain.map(|(at, id)| (at, net.nodes[id].runs_on)).collect()
}
