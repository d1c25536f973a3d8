//! From the failures of generated models to findings.
//!
//! A site names what a bug needs, which only reducing shows. To spare most of that, a failure is counted
//! with a site if it has its symptom and traits, and goes away without one of those.

use std::{
    sync::{Mutex, PoisonError},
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

/// The key of each site so far, with why it is not promised if it is not.
pub struct Memory(Mutex<Vec<(String, Option<String>)>>);

impl Memory {
    pub fn new(known: &[Known]) -> Self {
        let ours = known.iter().filter(|it| it.witness.real.as_ref().is_some_and(RealCase::is_generated));
        Self(Mutex::new(ours.filter_map(|it| Some((it.entry.site.clone()?, None))).collect()))
    }

    fn add(&self, failure: &Failure) {
        let site = (failure.key().unwrap_or_default().to_owned(), failure.unpromised.clone());
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(site);
    }

    fn like(&self, failure: &Failure, outline: &Outline) -> Option<String> {
        let (symptom, has) = traits::parts(failure.key()?);
        // An error's function says which code ran, whichever call led there.
        let is_any_way =
            |need: &String| failure.raised.is_some() && outline.ways.iter().any(|it| it.name == *need);
        let is_met = |need: &String| is_any_way(need) || has.iter().any(|each| implies(outline, each, need));
        let fits = |(key, unpromised): &&(String, Option<String>)| {
            let (theirs, needs) = traits::parts(key);
            theirs == symptom && *unpromised == failure.unpromised && needs.iter().all(is_met)
        };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().find(fits).map(|(key, _)| key.clone())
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

fn symptom(failure: &Failure) -> &str {
    traits::parts(failure.key().unwrap_or_default()).0
}

fn with_key(mut failure: Failure, key: String) -> Failure {
    failure.site.get_or_insert_default().key = key;
    failure
}

/// Advisories are one for each clause and reason, whatever kinds show them.
fn as_advisory(failure: Failure) -> Failure {
    let why = failure.unpromised.as_deref().unwrap_or("the adapter lists it as an advisory");
    let key = format!("{}, where {why}", failure.breaches[0].0);
    with_key(failure, key)
}

type Next = Option<(RealCase, Trial)>;

impl Visit<'_> {
    /// Counts what a case broke. Returns what is left of the case without that, and how it ran.
    pub(super) fn weigh(&mut self, case: &RealCase, trial: &Trial) -> Result<Next> {
        let Some(failure) = broken(trial) else { return Ok(None) };
        let Ok(outline) = open::open(self.causes.worker, &case.model)? else { return Ok(None) };
        let advisory = trial.failure.is_none();
        let condition = outline.unpromised.iter().find(|(why, _)| failure.unpromised.as_ref() == Some(why));
        let mut site = self.memory.like(failure, &outline);
        let reduced = site.is_none() && condition.is_none();
        if reduced {
            site = self.investigate(failure, advisory)?;
        }
        let needs: Traits = site.as_deref().map(|key| traits::parts(key).1).unwrap_or_default();
        let rest = case.without(|each| match condition {
            Some((_, condition)) => condition.split_whitespace().any(|word| traits::names(word, each)),
            None => needs.iter().any(|need| implies(&outline, each, need)),
        });
        let mut next = rest.map(|rest| self.run(rest)).transpose()?.flatten();
        let again = next.as_ref().and_then(|(_, trial)| broken(trial));
        if again.is_some_and(|again| symptom(again) == symptom(failure)) {
            return Ok(next);
        }
        if !reduced {
            self.count(failure, site, advisory)?;
        }
        // The steps after one that only looks at the model can still be tried on all of it.
        if matches!(case.purpose(failure.step), Purpose::Read | Purpose::Save)
            && failure.step < case.steps.len()
        {
            let mut rest = case.clone();
            rest.steps.remove(failure.step - 1);
            next = self.run(rest)?;
        }
        Ok(next)
    }

    /// Counts a failure with a site that it is like, or as an advisory. It is reduced if it is the first such.
    fn count(&mut self, failure: &Failure, site: Option<String>, advisory: bool) -> Result<()> {
        let keyed = match site.filter(|_| !advisory) {
            Some(key) => with_key(failure.clone(), key),
            None => as_advisory(failure.clone()),
        };
        let (cause, _) = self.causes.classify(&keyed, advisory)?;
        let way = way_of(failure);
        if cause.known.is_some() {
            self.keep(cause, &way)
        } else if self.causes.count(&cause, &way) {
            Ok(())
        } else {
            self.investigate(failure, advisory).map(drop)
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
        let keyed = if advisory { as_advisory(failure.clone()) } else { failure.clone() };
        let (mut cause, against) = self.causes.classify(&keyed, advisory)?;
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
        self.memory.add(&failure);
        self.keep(cause, &way).map(|()| failure.key().map(str::to_owned))
    }

    fn keep(&mut self, cause: Cause, way: &str) -> Result<()> {
        for need in
            traits::parts(cause.failure.key().unwrap_or_default()).1.iter().filter(|_| !cause.advisory)
        {
            if let Some(model) = self.causes.survey.ledger().base.models.get_mut(&Model::of_kind(need)) {
                (model.status, model.reason) =
                    (ModelStatus::Violated, cause.failure.key().map(str::to_owned));
            }
        }
        self.causes.keep(cause, way)
    }
}

fn way_of(failure: &Failure) -> String {
    failure.case.real.as_ref().map(|real| real.layout.way.clone()).unwrap_or_default()
}
