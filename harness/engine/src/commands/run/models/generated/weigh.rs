//! From the failures of generated models to findings.
//!
//! A site names what a bug needs, which only reducing shows. To spare most of that, a failure is counted
//! with a site if it has its symptom and traits, and goes away without one of those.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use offcheck_protocol::real::Outline;

use super::Visit;
use crate::{
    case::real::{
        Purpose, RealCase,
        traits::{self, Traits},
    },
    findings::{Cause, Shows, baseline::Answer, changed::changed_lines, known::Known, reduce},
    report::{Model, ModelStatus},
    support::error::Result,
    worker::execute::{Failure, Trial, real::open},
};

/// The key of each site so far.
pub struct Memory(Mutex<Vec<String>>);

impl Memory {
    pub fn new(known: &[Known]) -> Self {
        let ours = known.iter().filter(|it| it.witness.real.as_ref().is_some_and(RealCase::is_generated));
        Self(Mutex::new(ours.filter_map(|it| it.entry.site.clone()).collect()))
    }

    fn keys(&self) -> MutexGuard<'_, Vec<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn like(&self, failure: &Failure, outline: &Outline) -> Option<String> {
        let (symptom, has) = parts(failure);
        // An error's function says which code ran, whichever call led there.
        let is_any_way =
            |need: &String| failure.raised.is_some() && outline.ways.iter().any(|it| it.name == *need);
        let is_met = |need: &String| is_any_way(need) || has.iter().any(|each| implies(outline, each, need));
        let fits = |key: &&String| {
            let (theirs, needs) = traits::parts(key);
            theirs == symptom && needs.iter().all(is_met)
        };
        self.keys().iter().find(fits).cloned()
    }
}

/// Whether a trait is that one, or a less simple form of it.
fn implies(outline: &Outline, each: &str, need: &str) -> bool {
    let (each, need) = each.strip_prefix("before-").zip(need.strip_prefix("before-")).unwrap_or((each, need));
    std::iter::successors(Some(each), |it| outline.simpler.get(*it).map(String::as_str)).any(|it| it == need)
}

fn broken(trial: &Trial) -> Option<&Failure> {
    trial.failure.as_ref().or(trial.advisories.first())
}

fn parts(failure: &Failure) -> (&str, Traits) {
    traits::parts(failure.key().unwrap_or_default())
}

fn with_key(mut failure: Failure, key: String) -> Failure {
    failure.site.get_or_insert_default().key = key;
    failure
}

impl Visit<'_> {
    /// Counts what a case broke. Returns what is left of the case without that, and how it ran.
    pub(super) fn weigh(&mut self, case: &RealCase, trial: &Trial) -> Result<Option<(RealCase, Trial)>> {
        let Some(failure) = broken(trial) else { return Ok(None) };
        let Ok(outline) = open::open(self.causes.worker, &case.model)? else { return Ok(None) };
        let advisory = trial.failure.is_none();
        let like = self.memory.like(failure, &outline).filter(|_| !advisory);
        let site = if advisory || like.is_some() { like.clone() } else { self.investigate(failure, false)? };
        let needs = traits::parts(site.as_deref().unwrap_or_default()).1;
        let condition = outline.unpromised.iter().find(|(why, _)| failure.unpromised.as_ref() == Some(why));
        let rest = case.without(|each| match condition {
            Some((_, condition)) => condition.split_whitespace().any(|word| traits::names(word, each)),
            None => needs.iter().any(|need| implies(&outline, each, need)),
        });
        let next = rest.map(|rest| self.run(rest)).transpose()?.flatten();
        let again = next.as_ref().and_then(|(_, trial)| broken(trial));
        if again.is_some_and(|again| parts(again).0 == parts(failure).0) {
            return Ok(next);
        } else if advisory {
            self.advise(failure)?;
        } else if let Some(key) = like {
            self.count(failure, key)?;
        }
        // The steps after one that only looks at the model can still be tried on all of it.
        if matches!(case.purpose(failure.step), Purpose::Read | Purpose::Save)
            && failure.step < case.steps.len()
        {
            let mut rest = case.clone();
            rest.steps.remove(failure.step - 1);
            return self.run(rest);
        }
        Ok(next)
    }

    /// Advisories are one for each clause and reason. They fail no run, so the smallest is kept and none reduced.
    fn advise(&mut self, failure: &Failure) -> Result<()> {
        let why = failure.unpromised.as_deref().unwrap_or("the adapter lists it as an advisory");
        let keyed = with_key(failure.clone(), format!("{}, where {why}", failure.breaches[0].0));
        let (cause, _) = self.causes.classify(&keyed, true)?;
        if !cause.advisory {
            return self.investigate(failure, true).map(drop);
        }
        self.causes.keep(cause.clone(), way_of(failure))?;
        let size = |it: &Failure| it.case.to_string().len();
        let mut ledger = self.causes.survey.ledger();
        let is_larger = |it: &&mut Cause| it.file() == cause.file() && size(&it.failure) > size(failure);
        let Some(larger) = ledger.causes.iter_mut().find(is_larger) else { return Ok(()) };
        larger.failure = keyed;
        ledger.store(&cause)
    }

    /// Counts a failure with a site that it is like, unless a baseline tells them apart.
    fn count(&mut self, failure: &Failure, key: String) -> Result<()> {
        let (cause, _) = self.causes.classify(&with_key(failure.clone(), key), false)?;
        if cause.known.is_some() {
            self.keep(cause, way_of(failure))
        } else if self.causes.count(&cause, way_of(failure)) {
            Ok(())
        } else {
            self.investigate(failure, false).map(drop)
        }
    }

    /// Reduces a failure, and confirms it in a fresh process if it is new. Returns the key of its site.
    fn investigate(&mut self, failure: &Failure, advisory: bool) -> Result<Option<String>> {
        let (started, way) = (Instant::now(), way_of(failure));
        let (_, against) = self.causes.classify(failure, advisory)?;
        let wanted = |failure: &Failure| {
            against.as_ref().map_or(Ok(true), |it| Ok(it.ask(failure)? == Answer::Passes))
        };
        let (failure, reduced) = reduce::real::reduce(self.causes.worker, failure.clone(), &wanted)?;
        let (mut cause, against) = self.causes.classify(&failure, advisory)?;
        (cause.reduced, cause.reduce_seconds) = (reduced, started.elapsed().as_secs_f64());
        if cause.is_new() {
            open::fresh(self.causes.worker)?;
            if !self.causes.recurs(&failure.case, &failure)? {
                if !self.causes.recurs(&failure.case, &failure)? {
                    self.skipped = Some("it failed once, and not in a fresh process".into());
                    return Ok(None);
                }
                cause.shows = Shows::Sometimes;
            }
            if let Some(baseline) = &against {
                cause.changed = changed_lines(self.causes.worker, baseline, &failure.case)?;
            }
        }
        let key = failure.key().map(str::to_owned);
        self.memory.keys().extend(key.clone());
        self.keep(cause, way).map(|()| key)
    }

    fn keep(&mut self, cause: Cause, way: &str) -> Result<()> {
        for need in parts(&cause.failure).1 {
            if let Some(model) = self.causes.survey.ledger().base.models.get_mut(&Model::of_kind(&need)) {
                (model.status, model.reason) =
                    (ModelStatus::Violated, cause.failure.key().map(str::to_owned));
            }
        }
        self.causes.keep(cause, way)
    }
}

fn way_of(failure: &Failure) -> &str {
    failure.case.real.as_ref().map_or("", |real| &real.layout.way)
}
