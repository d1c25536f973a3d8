//! A backend's worker: starting it, talking to it, and starting it again.

pub mod base;
mod child;
pub mod coverage;
mod disk_fault;
pub mod execute;
mod launch;
mod parent;
mod process;
pub mod python;
mod range;
mod release;
mod scratch;
pub mod subject;
pub mod watch;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use offcheck_protocol::{
    Clause, Declaration, Devices, Feature, Invariant, PROTOCOL, Reply, Request, Unpromised, adapter::Ask,
    real::Kind,
};
use strum::VariantArray;

pub use disk_fault::{DiskFaults, Tally};
pub use launch::{Launch, find_python};
pub use process::{Process, Silence};
pub use release::{apart, pip};
pub use scratch::Scratch;
pub use subject::Subject;

use crate::{
    case::Capabilities,
    oracle::evidence::Breakdown,
    support::error::{Error, Result},
};

/// Lines that are no reply are taken for stray prints, up to this many before a reply.
const STRAY_LINES: usize = 1000;

/// What a worker may take before it counts as hung or crashed.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub start: Duration,
    pub step: Duration,
    pub memory: u64,
}

pub struct Worker {
    pub launch: Launch,
    pub devices: Devices,
    pub limits: Limits,
    pub declaration: Declaration,
    pub capabilities: Capabilities,
    pub disk_faults: DiskFaults,
    pub lens: Option<execute::Lens>,
    pub open: Option<execute::real::open::Open>,
    /// The kinds of generated models, while its process has imported what they need.
    pub warm: Option<Arc<[Kind]>>,
    pub coverage: Option<coverage::Log>,
    pub watch: Option<Arc<watch::Watch>>,
    /// Declared before `scratch`, so that it has ended by the time that is removed.
    process: Option<Process>,
    scratch: Scratch,
    /// Whether the process has served a case since it started or forked.
    used: bool,
    had_ranks: bool,
    stderr: String,
    folders: u64,
}

impl Worker {
    pub fn start(launch: &Launch, devices: Devices, limits: Limits) -> Result<Self> {
        launch.adapter().map_or(Ok(()), |adapter| range::check_found(launch.bare_command(), adapter))?;
        let scratch = Scratch::small()?;
        let temporary = scratch.path().join("tmp");
        fs::create_dir(&temporary).map_err(Error::io("create", &temporary))?;
        let log = launch.coverage.clone().map(|it| coverage::Log::create(scratch.path(), it));
        let mut worker = Self {
            launch: launch.clone(),
            devices,
            limits,
            declaration: Declaration::default(),
            capabilities: Capabilities::everything(0),
            disk_faults: DiskFaults::new(scratch.path(), &scratch.path().join("case-"))?,
            lens: None,
            open: None,
            warm: None,
            watch: None,
            coverage: log.transpose()?,
            process: None,
            scratch,
            used: false,
            had_ranks: false,
            stderr: String::new(),
            folders: 0,
        };
        worker.declaration = worker.spawn()?;
        worker.capabilities = worker.check_declaration().map_err(|problem| worker.broken(&problem))?;
        Ok(worker)
    }

    fn spawn(&mut self) -> Result<Declaration> {
        let mut command = self.launch.command();
        // Whatever a library leaves in temporary files goes when we do.
        command.env("TMPDIR", self.scratch.path().join("tmp"));
        let log = self.coverage.as_ref().map(|_| self.scratch.path().join(coverage::Log::FILE));
        command.envs(log.map(|log| ("OFFCHECK_COVERAGE_LOG", log)));
        self.disk_faults.load_into(&mut command)?;
        self.process = Some(parent::start(&self.launch, self.devices, self.limits, command)?);
        (self.used, self.open, self.warm) = (false, None, None);
        match self
            .exchange(&Request::Hello { protocol: PROTOCOL, devices: self.devices }, self.limits.start)?
        {
            Ok(Reply::Hello(declaration)) => Ok(declaration),
            Ok(_) => Err(self.broken("its first reply must be `hello`")),
            Err(how) => Err(self.broken(&unstarted(&how))),
        }
    }

    fn check_declaration(&self) -> Result<Capabilities, String> {
        let Declaration { protocol, operations, claims, accelerators, .. } = &self.declaration;
        let problem = match self.devices {
            _ if *protocol != PROTOCOL => {
                format!("it speaks protocol {protocol}, and this offcheck speaks {PROTOCOL}")
            }
            _ if operations.iter().all(|operation| *operation == offcheck_protocol::Operation::Build) => {
                "it declares no operation".into()
            }
            _ if claims.is_empty() => "it claims no invariant, so there is nothing to check".into(),
            Devices::Sim | Devices::Cuda if *accelerators == 0 => {
                format!("it has no accelerator for `--devices {}`: try `--devices cpu`", self.devices)
            }
            _ => {
                let mut usable = self.declaration.clone();
                usable.accelerators = if self.devices == Devices::Cpu { 0 } else { *accelerators };
                // Only offcheck's own Python worker has ranks behind it.
                usable.accepts.retain(|it| *it != Feature::Ranks || self.launch.python.is_some());
                let mut capabilities = Capabilities::declared(&usable)?;
                if !self.can_judge(Invariant::NoRace) {
                    capabilities.waive(Invariant::NoRace);
                }
                return Ok(capabilities);
            }
        };
        Err(problem)
    }

    /// Only offcheck's own Python worker tracks order, and only on simulated devices.
    pub fn can_judge(&self, invariant: Invariant) -> bool {
        invariant != Invariant::NoRace || (self.launch.python.is_some() && self.devices == Devices::Sim)
    }

    /// What is not promised after a mark that names these clauses.
    pub(crate) fn released_by(&self, named: &[Clause]) -> Vec<Clause> {
        match self.devices {
            _ if named.is_empty() => Clause::VARIANTS.to_vec(),
            // On real GPUs a race shows in no other way.
            Devices::Cuda if named.iter().any(|clause| clause.invariant() == Invariant::NoRace) => {
                [named, &[Clause::OutputValues, Clause::StateValues]].concat()
            }
            _ => named.to_vec(),
        }
    }

    /// A path for the files of one case. No two cases get the same, since libraries cache by path.
    pub fn case_folder(&mut self) -> PathBuf {
        self.folders += 1;
        self.scratch.path().join(format!("case-{}", self.folders))
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// Asks, after starting the worker again if it is gone.
    pub fn ask(&mut self, request: &Request) -> Result<Result<Reply, Breakdown>> {
        if self.process.is_none() {
            self.spawn()?;
        }
        self.used = true;
        self.had_ranks |= matches!(request, Request::Ranks(_));
        self.exchange(request, self.limits.step)
    }

    /// Does work whose requests may each take this long.
    pub fn with_step_limit<T>(&mut self, limit: Duration, work: impl FnOnce(&mut Self) -> T) -> T {
        let usual = std::mem::replace(&mut self.limits.step, limit);
        let result = work(self);
        self.limits.step = usual;
        result
    }

    /// Does work whose requests may each take as long as a start, such as parsing a large library.
    pub fn with_time_to_start<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.with_step_limit(self.limits.step.max(self.limits.start), work)
    }

    /// Asks about the adapter, with as much time as a start has.
    pub fn ask_patiently(&mut self, ask: Ask) -> Result<Result<Reply, Breakdown>> {
        self.with_time_to_start(|worker| worker.ask(&Request::Adapter(ask)))
    }

    /// Makes sure that the next case meets a process which has served no other.
    pub fn refresh(&mut self) -> Result<()> {
        if self.open.as_mut().is_some_and(|open| open.refresh()) {
            return Ok(());
        }
        if self.used && self.process.is_some() {
            let forked = self.declaration.forks
                && matches!(
                    self.exchange(&Request::Refresh {}, self.limits.step)?,
                    Ok(Reply::Ready {} | Reply::Real(_))
                );
            self.process.take_if(|_| !forked);
        }
        (self.used, self.open) = (false, None);
        self.take_stderr();
        Ok(())
    }

    fn exchange(&mut self, request: &Request, limit: Duration) -> Result<Result<Reply, Breakdown>> {
        let mut line = serde_json::to_vec(request)
            .map_err(|error| Error::Usage(format!("cannot send a request: {error}")))?;
        line.push(b'\n');
        let (deadline, mut stray) = (Instant::now() + limit, String::new());
        for _ in 0..STRAY_LINES {
            let process = self.process.as_mut().expect("callers start the process first");
            let reply = match process.exchange(&std::mem::take(&mut line), deadline) {
                Ok(reply) => reply,
                Err(silence) => return self.fell_silent(silence, limit, &stray),
            };
            match serde_json::from_slice(&reply) {
                Ok(Reply::Error { message }) => return Err(self.broken(&message)),
                Ok(Reply::Died { how }) => {
                    self.warm = None;
                    return Ok(Err(Breakdown::Crashed(how)));
                }
                Ok(Reply::Unpromised { reason, clauses, mut outcome }) => {
                    outcome.unpromised.push(Unpromised { reason, clauses });
                    return Ok(Ok(Reply::Acted(outcome)));
                }
                Ok(reply) => return Ok(Ok(reply)),
                Err(error) if is_meant_as_reply(&reply) => {
                    let reply = excerpt(&reply);
                    return Err(
                        self.broken(&format!("its reply does not fit the protocol ({error}): {reply}"))
                    );
                }
                Err(_) => stray = excerpt(&reply),
            }
        }
        Err(self.broken(&format!("it writes lines that are no replies to standard output, such as: {stray}")))
    }

    fn fell_silent(
        &mut self,
        silence: Silence,
        limit: Duration,
        stray: &str,
    ) -> Result<Result<Reply, Breakdown>> {
        self.stderr = self.take_stderr();
        self.process = None;
        match silence {
            Silence::Interrupted => Err(Error::Interrupted),
            Silence::EndlessLine => Err(self.broken("it writes a line that does not end")),
            Silence::TimedOut if !stray.is_empty() => {
                Err(self.broken(&format!("it wrote this in place of a reply: {stray}")))
            }
            silence => Ok(Err(silence.breakdown(limit))),
        }
    }

    /// The end of what the worker has printed since this was last called.
    pub fn take_stderr(&mut self) -> String {
        let last_words = std::mem::take(&mut self.stderr);
        self.process.as_mut().map(Process::take_stderr).filter(|said| !said.is_empty()).unwrap_or(last_words)
    }

    /// The error for a worker that is at fault itself. It is stopped, as its state is unknown.
    pub fn broken(&mut self, problem: &str) -> Error {
        let stderr = self.take_stderr();
        (self.process, self.open) = (None, None);
        not_working(&self.launch, problem, &stderr)
    }
}

fn not_working(launch: &Launch, problem: &str, stderr: &str) -> Error {
    let heading = if stderr.is_empty() { "" } else { "\nIts standard error ends:\n" };
    Error::Backend(format!("the backend {} is not working: {problem}{heading}{stderr}", launch.name))
}

fn unstarted(how: &Breakdown) -> String {
    match how {
        Breakdown::Hung(limit) => format!("it did not say hello within {limit:?}: see --start-timeout"),
        Breakdown::Crashed(how) | Breakdown::Stuck(how) => format!("it ended before it said hello ({how})"),
    }
}

impl Drop for Worker {
    /// A kill would leave it to torch's own daemon to free the ranks' shared memory, seconds later.
    fn drop(&mut self) {
        if self.had_ranks && self.process.is_some() {
            let _ = self.exchange(&Request::Ranks(Default::default()), self.limits.step);
        }
    }
}

/// A reply has one key, and a line of a JSON log has several.
fn is_meant_as_reply(line: &[u8]) -> bool {
    let is_log =
        || serde_json::from_slice::<serde_json::Map<_, _>>(line).is_ok_and(|object| object.len() > 1);
    line.starts_with(b"{\"") && !is_log()
}

fn excerpt(line: &[u8]) -> String {
    String::from_utf8_lossy(&line[..line.len().min(200)]).trim().replace(char::is_control, " ")
}
