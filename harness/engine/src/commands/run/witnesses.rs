//! Whether the witness of a known failure still shows it.

use offcheck_protocol::{Devices, real::Program};

use super::job::Job;
use crate::{
    case::{Case, Stance, Tag},
    commands::ledger::Ledger,
    findings::{Cause, known::Known},
    oracle::tags_of,
    support::error::Result,
    worker::{
        Worker,
        execute::{self, Failure},
    },
};

const LUCK: &str = "real devices show it only by luck";

/// Why a witness cannot be run, if it cannot.
fn obstacle(worker: &Worker, Known { entry, witness }: &Known) -> Option<String> {
    let claimed = entry.clauses.iter().any(|clause| worker.capabilities.stance(*clause) == Stance::Claimed);
    let obstacle = worker.capabilities.obstacle(&tags_of(witness));
    obstacle.or((!claimed).then(|| "the backend claims none of its clauses".into()))
}

pub fn is_left_to_luck(worker: &Worker, known: &Known) -> bool {
    worker.devices == Devices::Cuda && known.entry.is_luck()
}

/// Runs a witness, and returns its failure, with whether that is as the entry says. If not, the entry is stale,
/// unless the witness needs what this backend or machine lacks.
fn try_witness(
    worker: &mut Worker,
    known: &Known,
    mut note: impl FnMut(Option<String>),
) -> Result<Option<(bool, Failure)>> {
    let Known { entry, witness } = known;
    if let Some(why) = obstacle(worker, known).or(is_left_to_luck(worker, known).then(|| LUCK.into())) {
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

/// Before a search: admits each entry whose witness still fails as it says. Returns what each bug needs that the
/// search can meet.
pub fn check_all(worker: &mut Worker, known: &[Known], ledger: &mut Ledger) -> Result<Vec<Vec<Tag>>> {
    let mut live = Vec::new();
    for known in known {
        let tried = try_witness(worker, known, |why| note(ledger, known, why))?;
        if matches!(tried, Some((true, _)))
            || (is_left_to_luck(worker, known) && obstacle(worker, known).is_none())
        {
            live.push(known.entry.needs.clone());
        }
        match tried {
            Some((true, failure)) => ledger.admit(&known.entry, &failure)?,
            // A witness that fails in another way has found something new.
            Some((false, failure)) => ledger.keep(Cause::new(failure))?,
            None => {}
        }
    }
    if worker.declaration.forks {
        worker.refresh()?;
    }
    Ok(live)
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
