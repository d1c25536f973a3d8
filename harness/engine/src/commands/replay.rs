//! `offcheck replay`: running stored cases as they stand.

use std::path::PathBuf;

use clap::Args;
use itertools::Itertools;

use super::{
    console::{Console, conclude},
    ledger::Ledger,
    remedies,
    start::{start_baseline, start_worker},
};
use crate::{
    findings::{Cause, baseline::Baseline, changed, triage},
    report::{self, Attempt, Report},
    source::stored::{self, Stored},
    support::{
        error::{Error, Exit, Result},
        interrupt,
    },
    worker::{Subject, Worker, base, execute},
};

/// A replay of stored cases.
#[derive(Clone, Debug, Args)]
#[non_exhaustive]
pub struct Replay {
    /// The backend.
    #[command(flatten)]
    pub subject: Subject,
    /// Case files, or folders to search for them
    #[arg(value_name = "CASE_OR_FOLDER", required = true)]
    pub paths: Vec<PathBuf>,
    /// Where the report goes [default: a folder in offcheck-out]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Fail only on what this older code does not do too. It is named as for `run`
    #[arg(long, value_name = "BASE")]
    pub baseline: Option<String>,
    /// Run all cases in one process, for a finding that needs earlier cases
    #[arg(long)]
    pub same_process: bool,
    /// Write no plain script for each finding, which saves a start of Python for each
    #[arg(long)]
    pub no_scripts: bool,
}

impl Replay {
    /// A replay of files or folders with every default.
    pub fn new(subject: Subject, paths: Vec<PathBuf>) -> Self {
        Self { subject, paths, out: None, baseline: None, same_process: false, no_scripts: false }
    }
}

pub fn command(options: &Replay) -> Result<Exit> {
    replay_watched(options, &Console::new(None, None)).map(|report| conclude(&report))
}

/// Runs stored cases, each in a fresh process, and writes the report. No known failure excuses one.
pub fn replay(options: &Replay) -> Result<Report> {
    replay_watched(options, &Console::default())
}

fn replay_watched(options: &Replay, console: &Console) -> Result<Report> {
    let Replay { subject, out, .. } = options;
    Attempt::new(&subject.backend, subject.devices, out.as_deref())
        .make(|attempt| replay_all(options, console, attempt))
}

fn replay_all(options: &Replay, console: &Console, attempt: &mut Attempt) -> Result<Report> {
    let Replay { subject, paths, baseline, same_process, no_scripts, .. } = options;
    let cases = stored::read_all(paths)?;
    let named = cases.iter().flat_map(|it| &it.case.real).flat_map(|real| real.named_code()).unique();
    console.note_code(&Vec::from_iter(named));
    let mut launch = subject.launch()?;
    baseline.iter().try_for_each(|name| base::check(name, &launch))?;
    let models: Vec<_> = cases.iter().filter_map(|it| Some(it.case.origin()?.0.clone())).collect();
    if !models.is_empty() && launch.python.is_some() {
        launch = launch.for_real_models(&models)?;
    }
    let out = attempt.folder("replay")?;
    let mut worker = start_worker(subject, &launch)?;
    let baseline = start_baseline(subject, baseline.as_ref(), &launch, 1)?
        .map(|(source, older)| Baseline::new(source, older, &worker.capabilities));
    let mut ledger = Ledger::new(subject, &worker, out);
    ledger.base.baseline = baseline.as_deref().map(report::Baseline::of);
    console.started(&ledger.save()?);
    let ending = cases.iter().try_for_each(|stored| {
        interrupt::check()?;
        if !same_process {
            worker.refresh()?;
        }
        match replay_one(&mut worker, baseline.as_deref(), stored, !same_process, &mut ledger, console) {
            Err(Error::Backend(message)) => {
                ledger.base.errors.push(format!("{}: {message}", stored.file.display()))
            }
            other => other?,
        }
        Ok(())
    });
    let ending = ending.and_then(|()| remedies::add(&mut ledger, &mut [worker], !no_scripts, None));
    ledger.finish(ending)
}

fn replay_one(
    worker: &mut Worker,
    baseline: Option<&Baseline>,
    Stored { file, case, tags }: &Stored,
    fresh: bool,
    ledger: &mut Ledger,
    console: &Console,
) -> Result<()> {
    if let Some(reason) = worker.capabilities.obstacle(tags) {
        ledger.note_skipped(file, reason);
        return Ok(());
    }
    let mut trial = execute::run(worker, case)?;
    // A busy machine can kill or starve a worker, and then it does not happen again.
    if let Some(failure) = trial.failure.as_ref().filter(|failure| fresh && failure.is_breakdown())
        && triage::confirm(worker, failure.clone(), &[])?.is_none()
    {
        worker.refresh()?;
        trial = triage::patiently(worker, |worker| execute::run(worker, case))?;
    }
    ledger.count(case, tags, &trial);
    if let Some(old) = baseline.map(|baseline| baseline.sift(&mut trial)).transpose()?.flatten() {
        ledger.note_old(&old)?;
    }
    let mut cause = trial.failure.take().map(|it| Cause { source: Some(file.to_owned()), ..Cause::new(it) });
    if let Some((cause, baseline)) = cause.as_mut().zip(baseline) {
        changed::trace(worker, baseline, cause)?;
    }
    trial.failure = cause.as_ref().map(|cause| cause.failure.clone());
    ledger.note_replayed(file, &trial);
    trial.advisories.iter().try_for_each(|advisory| ledger.note_advisory(advisory))?;
    if let Some(cause) = cause {
        console.found();
        ledger.keep(cause)?;
    }
    Ok(())
}
