//! How soon a search meets a backend's bug, which is how the generator is measured.

use super::{DEFAULT_CASES, source::Source, start_workers, triage};
use crate::{
    error::Result,
    execute, interrupt,
    options::Subject,
    worker::{Launch, Worker},
};

/// For each seed, how many cases of a default run it takes to get a confirmed failure, if any does.
///
/// These are the counts that `run --no-known --jobs 1` reports, without a start and a reduction for
/// each seed, which take far longer than most kills.
pub fn cases_to_kill(subject: &Subject, seeds: &[u64]) -> Result<Vec<Option<u64>>> {
    let launch = Launch::resolve(&subject.backend, subject.python.as_deref())?;
    let mut worker = start_workers(subject, &launch, 1)?.remove(0);
    seeds.iter().map(|seed| first_failure(&mut worker, *seed)).collect()
}

fn first_failure(worker: &mut Worker, seed: u64) -> Result<Option<u64>> {
    let source = Source::new(seed, worker.scope.clone(), None, Vec::new())?;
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
