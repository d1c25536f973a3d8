//! `offcheck cases-to-kill` and `true-needs`, which serve `ci/bench-power` and are no part of the public surface.

use std::{path::PathBuf, sync::Arc};

use super::{console::say, run::search::DEFAULT_CASES, start::start_worker};
use crate::{
    case::Case,
    findings::{Cause, triage},
    source::Source,
    support::{
        error::{Exit, Result},
        interrupt,
    },
    worker::{
        Subject, Worker,
        execute::{self, Trial},
    },
};

#[derive(clap::Args)]
pub struct CasesToKill {
    #[command(flatten)]
    subject: Subject,
    #[arg(long, required = true, num_args = 1..)]
    seeds: Vec<u64>,
}

/// Prints a JSON list with a count for each seed: how many cases of a default run it takes to get a
/// confirmed failure, or `null` where the backend survives.
///
/// These are the counts that `run --no-known --jobs 1` reports, without a start and a reduction for
/// each seed, which take far longer than most kills.
pub fn cases_to_kill(CasesToKill { subject, seeds }: &CasesToKill) -> Result<Exit> {
    let mut worker = start_worker(subject, &subject.launch()?)?;
    let counts = seeds.iter().map(|seed| first_failure(&mut worker, *seed)).collect::<Result<Vec<_>>>()?;
    say(serde_json::json!(counts));
    Ok(Exit::Clean)
}

#[derive(clap::Args)]
pub struct TrueNeeds {
    #[command(flatten)]
    subject: Subject,
    #[arg(required = true)]
    cases: Vec<PathBuf>,
}

/// Prints a JSON list with the needs of each stored case, tested as those of a search's finding are.
/// It has `null` for a case that does not break the clause which it names.
pub fn true_needs(TrueNeeds { subject, cases }: &TrueNeeds) -> Result<Exit> {
    let mut worker = start_worker(subject, &subject.launch()?)?;
    let needs =
        cases.iter().map(|file| needs_of(&mut worker, &Case::read(file)?)).collect::<Result<Vec<_>>>()?;
    say(serde_json::json!(needs));
    Ok(Exit::Clean)
}

fn needs_of(worker: &mut Worker, case: &Case) -> Result<Option<Vec<String>>> {
    let Some(clause) = case.about.clause else { return Ok(None) };
    worker.lens = Some(Arc::new(move |trial: &mut Trial| {
        let mut breaches = trial.failure.take().into_iter().chain(trial.advisories.drain(..));
        trial.failure = breaches.find(|it| it.breaks(clause));
        trial.failure.iter_mut().for_each(|it| it.breaches.retain(|(each, _)| *each == clause));
        Ok(())
    }));
    worker.refresh()?;
    let Some(failure) = triage::attempt(worker, case)? else { return Ok(None) };
    let cause = triage::with_true_needs(worker, Cause::new(failure))?;
    Ok(Some(cause.needs.iter().map(ToString::to_string).collect()))
}

fn first_failure(worker: &mut Worker, seed: u64) -> Result<Option<u64>> {
    let source = Source::new(seed, worker.capabilities.clone(), None, Vec::new())?;
    for index in 0..DEFAULT_CASES {
        interrupt::check()?;
        if let Some(failure) = execute::run(worker, &source.case(index).0)?.failure
            && triage::recurs(worker, &[], &failure)?.is_some()
        {
            return Ok(Some(index + 1));
        }
    }
    Ok(None)
}
