//! Where to look for a bug: the library's lines that a failing case runs, and the most similar case
//! that passes does not.

use std::collections::HashSet;

use offcheck_protocol::Clause;

use super::reduce;
use crate::{
    support::error::Result,
    worker::{
        Worker,
        execute::{self, Failure, Lines},
    },
};

/// A reduced case has fewer, and tracing is slow.
const MOST_NEIGHBOURS: usize = 40;

/// None if the worker cannot trace, or if every passing neighbour runs all of the case's lines.
pub fn suspects(worker: &mut Worker, failure: &Failure) -> Result<Lines> {
    if failure.breaks(Clause::ValidNoHang) || failure.breaks(Clause::ValidNoCrash) {
        return Ok(Lines::new());
    }
    // The first run in a process also fills the library's caches, which no later one does.
    execute::lines(worker, &failure.case)?;
    let Some((_, failing)) = execute::traced(worker, &failure.case)? else { return Ok(Lines::new()) };
    let mut nearest = Lines::new();
    for case in reduce::neighbours(&failure.case, &worker.capabilities).into_iter().take(MOST_NEIGHBOURS) {
        let Some((trial, lines)) = execute::traced(worker, &case)? else { continue };
        if trial.failure.is_none() && trial.declined.is_none() {
            let passing: HashSet<_> = lines.iter().collect();
            let only: Lines = failing.iter().filter(|line| !passing.contains(line)).cloned().collect();
            if !only.is_empty() && (nearest.is_empty() || only.len() < nearest.len()) {
                nearest = only;
            }
        }
    }
    Ok(nearest)
}
