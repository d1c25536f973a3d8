//! Python processes that import what several workers share, and fork them.
//!
//! One has torch, for both sides of a comparison. For a built-in adapter, a fork of that has each side's library.
//! A user's adapter is loaded by each worker, since it may make a folder or a thread that is not for sharing.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Weak},
    time::Instant,
};

use offcheck_protocol::Devices;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    DiskFaults, Launch, Limits, Process, Scratch, Silence, child::Child, not_working, process::Streams,
    unstarted,
};
use crate::support::error::{Error, Result};

/// By what they were started with. Each lives as long as any of its forks.
static PARENTS: Mutex<BTreeMap<String, Arc<Mutex<Weak<Parent>>>>> = Mutex::new(BTreeMap::new());

struct Parent {
    /// With what has gone wrong, once it can fork no more.
    process: Mutex<(Process, Option<String>)>,
    devices: Devices,
    /// Those of the one that has only torch. A fork of that has none, and loads its adapter.
    files: Option<(DiskFaults, Scratch)>,
}

/// What `offcheck/worker/parent.py` is asked, and what it answers.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
enum Ask<'a> {
    Fork {
        devices: Devices,
        adapter: &'a str,
        loads: bool,
        streams: [PathBuf; 3],
        environment: Vec<(&'a Path, &'a Path)>,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Told {
    /// The parent is not the process that we started, if Python is behind a script.
    Forked {
        id: u32,
        parent: u32,
    },
    Error {
        message: String,
    },
}

/// Starts a worker, which has yet to be told `hello`.
pub fn start(launch: &Launch, devices: Devices, limits: Limits, command: Command) -> Result<Process> {
    // CUDA does not survive a fork.
    if launch.adapter().is_none() || devices == Devices::Cuda || !Child::can_follow_forks() {
        return spawn(command, limits);
    }
    let first = launch.for_parent();
    let root = shared(format!("{devices} {first:?}"), || Parent::spawn(first, devices, limits))?;
    if !launch.is_built_in() {
        return root.fork(launch, &command, limits);
    }
    let own = launch.command();
    let side = shared(format!("{devices} {own:?}"), || {
        Ok(Parent::of(root.fork(launch, &own, limits)?, devices, None))
    })?;
    side.fork(launch, &command, limits)
}

fn spawn(command: Command, limits: Limits) -> Result<Process> {
    let program = PathBuf::from(command.get_program());
    Process::spawn(command, limits.memory).map_err(Error::io("start", &program))
}

fn shared(key: String, start: impl FnOnce() -> Result<Parent>) -> Result<Arc<Parent>> {
    let slot = PARENTS.lock().entry(key).or_default().clone();
    let mut slot = slot.lock();
    if let Some(parent) = slot.upgrade().filter(|it| it.may_fork()) {
        return Ok(parent);
    }
    let parent = Arc::new(start()?);
    *slot = Arc::downgrade(&parent);
    Ok(parent)
}

impl Parent {
    fn spawn(mut command: Command, devices: Devices, limits: Limits) -> Result<Self> {
        let scratch = Scratch::small()?;
        let faults = DiskFaults::new(scratch.path(), &scratch.path().join("case-"))?;
        faults.load_into(command.env("TMPDIR", scratch.path()))?;
        Ok(Self::of(spawn(command, limits)?, devices, Some((faults, scratch))))
    }

    fn of(process: Process, devices: Devices, files: Option<(DiskFaults, Scratch)>) -> Self {
        Self { process: Mutex::new((process, None)), devices, files }
    }

    /// One that is busy may still be importing.
    fn may_fork(&self) -> bool {
        self.process.try_lock().is_none_or(|it| it.1.is_none() && it.0.child.is_running())
    }

    /// The fork gets the variables that `command` sets.
    fn fork(self: &Arc<Self>, launch: &Launch, command: &Command, limits: Limits) -> Result<Process> {
        let streams = Streams::new().map_err(Error::io("make a pipe for", Path::new("Python")))?;
        let set = command.get_envs().filter_map(|(name, value)| Some((name.as_ref(), value?.as_ref())));
        let ask = Ask::Fork {
            devices: self.devices,
            adapter: launch.adapter().unwrap_or_default(),
            loads: self.files.is_none(),
            streams: streams.paths(),
            environment: set.collect(),
        };
        let line = serde_json::to_string(&ask)
            .map_err(|error| Error::Usage(format!("cannot start {}: {error}", launch.name)))?;
        let (process, failure) = &mut *self.process.lock();
        if let Some(failure) = failure {
            return Err(Error::Backend(failure.clone()));
        }
        let problem = match process.exchange((line + "\n").as_bytes(), Instant::now() + limits.start) {
            Ok(reply) => match serde_json::from_slice(&reply) {
                Ok(Told::Forked { id, parent }) => {
                    return Ok(streams.to(Child::Forked { id, parent, _keeper: self.clone() }, limits.memory));
                }
                Ok(Told::Error { message }) => message,
                Err(_) => format!("it wrote this in place of a reply: {}", super::excerpt(&reply)),
            },
            Err(Silence::Interrupted) => return Err(Error::Interrupted),
            Err(silence) => unstarted(&silence.breakdown(limits.start)),
        };
        let error = not_working(launch, &problem, &process.take_stderr());
        *failure = Some(error.to_string());
        Err(error)
    }
}
