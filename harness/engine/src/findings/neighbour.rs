//! Where to look for a bug: the library's lines that a failing case runs, and the most similar case
//! that passes does not.

use std::collections::HashSet;

use offcheck_protocol::Line;

use super::{Cause, reduce};
use crate::{
    support::error::Result,
    worker::{
        Worker,
        execute::{self, Lines},
    },
};

/// A reduced case has fewer, and tracing is slow.
const MOST_NEIGHBOURS: usize = 40;

/// Gives a cause its `suspects` and its `signature`, if the worker can trace.
pub fn locate(worker: &mut Worker, cause: &mut Cause) -> Result<()> {
    let failure = &cause.failure;
    let neighbours = reduce::neighbours(&failure.case, &worker.capabilities);
    if neighbours.is_empty() || failure.is_breakdown() {
        return Ok(());
    }
    // The first run in a process also fills the library's caches, which no later one does.
    execute::lines(worker, &failure.case)?;
    let Some((_, failing)) = execute::traced(worker, &failure.case)? else { return Ok(()) };
    let mut differences = Vec::new();
    for case in neighbours.into_iter().take(MOST_NEIGHBOURS) {
        let Some((trial, lines)) = execute::traced(worker, &case)? else { continue };
        if trial.failure.is_none() && trial.declined.is_none() {
            let passing: HashSet<_> = lines.iter().collect();
            differences
                .push(Lines::from_iter(failing.iter().filter(|line| !passing.contains(line)).cloned()));
        }
    }
    let nearest = differences.iter().filter(|lines| !lines.is_empty()).min_by_key(|lines| lines.len());
    cause.suspects = nearest.cloned().unwrap_or_default();
    let only_here = |line: &&Line| differences.iter().all(|lines| lines.contains(line));
    cause.signature = cause.suspects.iter().filter(only_here).cloned().collect();
    Ok(())
}
