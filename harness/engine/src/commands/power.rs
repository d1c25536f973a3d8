//! `offcheck cases-to-kill`, which serves `ci/bench-power` and is no part of the public surface.

use super::{console::say, run::search::DEFAULT_CASES, start::start_worker};
use crate::{
    findings::triage,
    source::Source,
    support::{
        error::{Exit, Result},
        interrupt,
    },
    worker::{Subject, Worker, execute},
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
pub fn command(CasesToKill { subject, seeds }: &CasesToKill) -> Result<Exit> {
    let mut worker = start_worker(subject, &subject.launch()?)?;
    let counts = seeds.iter().map(|seed| first_failure(&mut worker, *seed)).collect::<Result<Vec<_>>>()?;
    say(serde_json::json!(counts));
    Ok(Exit::Clean)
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
