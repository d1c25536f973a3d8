//! Whether the witness of a known failure still shows it.

use offcheck_protocol::real::Program;

use super::job::Job;
use crate::{
    case::{Case, Stance},
    commands::ledger::Ledger,
    findings::{Cause, known::Known},
    oracle::tags_of,
    support::error::Result,
    worker::{
        Worker,
        execute::{self, Failure},
    },
};

/// Runs a witness, and returns its failure, with whether that is as the entry says. If not, the entry is stale,
/// unless the witness needs what this backend or machine lacks.
fn try_witness(
    worker: &mut Worker,
    known: &Known,
    mut note: impl FnMut(Option<String>),
) -> Result<Option<(bool, Failure)>> {
    let Known { entry, witness } = known;
    let claimed = entry.clauses.iter().any(|clause| worker.capabilities.stance(*clause) == Stance::Claimed);
    let obstacle = worker.capabilities.obstacle(&tags_of(witness));
    if let Some(why) = obstacle.or((!claimed).then(|| "the backend claims none of its clauses".into())) {
        note(Some(why));
        return Ok(None);
    }
    let shows = |failure: &Failure| entry.has_symptom_of(failure) && failure.tags.has_all(&entry.needs);
    let mut trial = execute::run(worker, witness)?;
    if !trial.failure.as_ref().is_some_and(shows) {
        worker.refresh()?;
        trial = execute::run(worker, witness)?;
    }
    let advised = entry.clauses.iter().any(|clause| trial.advises(*clause));
    match &trial.failure {
        Some(failure) if shows(failure) => {}
        // What the backend no longer promises has not been fixed.
        None if trial.declined.is_some() || advised => {
            note(trial.declined.or(trial.unpromised).or(Some("it breaks only an advisory".into())))
        }
        None if entry.needs.iter().any(|need| worker.leaves_to_luck(*need)) => {
            note(Some("it needs a freed address to be reused, which is luck on real devices".into()))
        }
        _ => note(None),
    }
    Ok(trial.failure.map(|failure| (shows(&failure), failure)))
}

/// With a reason the entry is skipped, and without one it is stale.
fn note(ledger: &mut Ledger, known: &Known, why: Option<String>) {
    match why {
        Some(why) => drop(ledger.base.skipped_known.insert(known.entry.name(), why)),
        None => ledger.base.stale.push(known.entry.name()),
    }
}

/// Before a search: admits each entry whose witness still fails as it says.
pub fn check_all(worker: &mut Worker, known: &[Known], ledger: &mut Ledger) -> Result<()> {
    for known in known {
        match try_witness(worker, known, |why| note(ledger, known, why))? {
            Some((true, failure)) => ledger.admit(&known.entry, &failure)?,
            // A witness that fails in another way has found something new.
            Some((false, failure)) => ledger.keep(Cause::new(failure))?,
            None => {}
        }
    }
    if worker.declaration.forks { worker.refresh() } else { Ok(()) }
}

impl Job<'_> {
    /// After a model's cases: tries the witnesses of that model, for the known failures that the run has not met.
    pub(super) fn check_witnesses_of(&mut self, source: &str, program: Option<&Program>) -> Result<()> {
        let processes = self.search.ranks.unwrap_or(1);
        let is_ours = |witness: &Case| {
            witness
                .real
                .as_ref()
                .is_some_and(|it| it.model.source == source && it.model.program.as_ref() == program)
                && witness.processes() == processes
        };
        let shared = self.shared();
        for known in shared.untried.iter().filter(|known| is_ours(&known.witness)) {
            let is_it =
                |it: &Cause| it.count > 0 && it.entry().is_some_and(|it| it.name() == known.entry.name());
            if !self.ledger().causes.iter().any(is_it) {
                let mut noted = None;
                try_witness(&mut self.worker, known, |why| noted = Some(why))?;
                noted.into_iter().for_each(|why| note(&mut self.ledger(), known, why));
            }
        }
        Ok(())
    }
}
