//! Running one case on a worker, and what came of it.

mod contact;
mod cost;
mod failure;
mod files;
mod lines;
mod ranks;
pub mod real;
mod scratch;
mod session;
#[cfg(test)]
mod tests;
mod trial;

use offcheck_protocol::Clause;

use crate::{
    case::{Case, Stance},
    oracle::{
        evidence::{Breakdown, Fact, Topic},
        invariants::Verdicts,
    },
    support::error::Result,
    worker::Worker,
};
pub use failure::{Failure, Raised, Symptom};
pub use lines::{Lines, lines, traced};
pub use ranks::Rank;
pub use trial::{Decline, Ran, Trial};

/// Alters what each case on a worker appears to have broken, so that confirming and reducing follow only
/// the failures of interest.
pub type Lens = std::sync::Arc<dyn Fn(&mut Trial) -> Result<()> + Send + Sync>;

/// Runs a valid case. If a step has a fault with no `at`, runs it once to count that step's points,
/// and then again for each point until one fails.
pub fn run(worker: &mut Worker, case: &Case) -> Result<Trial> {
    let mut trial = once(worker, case)?;
    for (step, at) in std::mem::take(&mut trial.points) {
        if trial.failure.is_none() {
            trial.add_faulted(once(worker, &case.clone().pinned(step, at))?);
        }
    }
    worker.lens.iter().try_for_each(|lens| lens(&mut trial))?;
    Ok(trial)
}

/// With the oracle of the case's kind.
fn once(worker: &mut Worker, case: &Case) -> Result<Trial> {
    match &case.real {
        Some(real) => real::run(worker, real, &case.about),
        None => session::run(worker, case),
    }
}

/// The verdict on a step that crashed or hung. That is an error if the backend says nothing of the clause.
fn breakdown(worker: &mut Worker, step: usize, how: Breakdown) -> Result<Verdicts> {
    let clause = if how.is_hang() { Clause::ValidNoHang } else { Clause::ValidNoCrash };
    if worker.capabilities.stance(clause) == Stance::NotClaimed {
        return Err(worker.broken(&format!("step {} failed: {how}", step + 1)));
    }
    let mut verdicts = Verdicts::default();
    verdicts.check(clause, Some(Topic::Worker.mismatch(Fact::Present(true), Fact::Breakdown(how))));
    Ok(verdicts)
}
