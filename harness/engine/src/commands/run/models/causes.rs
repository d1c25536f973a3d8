//! From the failures of real models to findings. Failures with one key have one cause, in whatever model.

use std::{sync::Arc, time::Instant};

use super::Survey;
use crate::{
    case::{
        Case, Stance,
        real::{RealCase, traits::GENERATED},
    },
    findings::{
        Cause, Shows,
        baseline::{Answer, Baseline},
        changed::changed_lines,
        known::Known,
        reduce,
    },
    report::Fixed,
    support::error::{Error, Result},
    worker::{
        Worker,
        execute::{self, Failure, Trial},
    },
};

/// One model's dealings with the findings of the run.
pub struct Causes<'a> {
    pub survey: &'a Survey<'a>,
    pub worker: &'a mut Worker,
    pub source: &'a str,
    /// Whether the user named the model. What is known of it is then worth reducing too.
    pub named: bool,
}

impl Causes<'_> {
    /// Counts what a case broke with its cause. Returns the key of a failure that is no advisory, unless
    /// that cannot be repeated.
    pub fn weigh(&mut self, layout: &str, case: &RealCase, trial: &Trial) -> Result<Option<String>> {
        let Some(failure) = trial.failure.as_ref().or(trial.advisories.first()) else {
            return self.look_for_fix(case).map(|()| None);
        };
        let (cause, against) = self.classify(failure, trial.failure.is_none())?;
        let key = failure.key().filter(|_| !cause.advisory).map(str::to_owned);
        let is_explained = |other: &Cause| {
            !other.advisory && other.failure.key() == failure.key() && other.models.contains(self.source)
        };
        if (cause.advisory && self.survey.ledger().causes.iter().any(is_explained))
            || self.count(&cause, layout)
        {
            return Ok(key);
        }
        let Some(cause) = self.investigate(cause, against.as_ref())? else { return Ok(None) };
        self.keep(cause, layout).map(|()| key)
    }

    /// Adds a cause to the run, or counts it with an earlier one.
    pub fn keep(&self, cause: Cause, layout: &str) -> Result<()> {
        if !self.count(&cause, layout) {
            let mut ledger = self.survey.ledger();
            let found_after = (ledger.base.cases, ledger.started.elapsed().as_secs_f64());
            let (models, layouts) = ([self.source.to_owned()].into(), [layout.to_owned()].into());
            let cause = Cause { found_after, models, layouts, ..cause };
            ledger.store(&cause)?;
            if cause.is_new() || (self.named && !cause.advisory) {
                self.survey.watcher.found(&ledger.findings(&cause));
            }
            ledger.causes.push(cause);
            ledger.save()?;
        }
        Ok(())
    }

    /// Whether a failure is known, old or new, and the older code that passes its case if any does.
    pub fn classify(&self, failure: &Failure, advisory: bool) -> Result<(Cause, Option<Arc<Baseline>>)> {
        let Survey { baselines, known, search, .. } = self.survey;
        let entry = known.iter().find(|known| !advisory && known.covers(failure)).map(|known| &known.entry);
        // Whoever names a model asks whether it works, and not whether its bugs are news to us.
        let unexcused = self.named && !search.model.is_empty() && search.known.is_none();
        let older = baselines.chosen.as_ref().or_else(|| baselines.release_of(&entry?.id));
        let answer = older.map(|older| older.ask(failure)).transpose()?;
        let cause = Cause::new(failure.clone());
        Ok(match answer {
            // What the library does not promise is still a regression if it used to hold.
            Some(Answer::Passes) => {
                (Cause { passes_on: older.map(|it| it.name.clone()), ..cause }, older.cloned())
            }
            _ if advisory => (Cause { advisory, ..cause }, None),
            Some(Answer::FailsAlike) if baselines.chosen.is_some() => (Cause { old: true, ..cause }, None),
            _ => (Cause { known: entry.cloned(), unexcused, ..cause }, None),
        })
    }

    /// Counts a failure with an earlier cause, if there is one.
    pub fn count(&self, cause: &Cause, layout: &str) -> bool {
        let mut ledger = self.survey.ledger();
        let Some(earlier) = ledger.causes.iter_mut().find(|other| other.file() == cause.file()) else {
            return false;
        };
        earlier.count += 1;
        earlier.models.insert(self.source.to_owned());
        earlier.layouts.insert(layout.to_owned());
        true
    }

    /// Confirms a failure in a fresh process, and reduces it. None if it does not show again.
    fn investigate(&mut self, cause: Cause, against: Option<&Arc<Baseline>>) -> Result<Option<Cause>> {
        let excused = !cause.is_new() && !cause.advisory;
        if excused && !self.named {
            return Ok(Some(cause));
        }
        if !excused {
            if self.worker.declaration.forks {
                self.worker.refresh()?;
            }
            if !self.recurs(&cause.failure.case, &cause.failure)? {
                let shows_here = self.recurs(&cause.failure.case, &cause.failure)?;
                return Ok(shows_here.then_some(Cause { shows: Shows::Sometimes, ..cause }));
            }
        }
        let started = Instant::now();
        let wanted =
            |failure: &Failure| against.map_or(Ok(true), |it| Ok(it.ask(failure)? == Answer::Passes));
        let (failure, reduced) = reduce::real::reduce(self.worker, cause.failure, &wanted)?;
        let changed =
            against.map(|baseline| changed_lines(self.worker, baseline, &failure.case)).transpose()?;
        let reduce_seconds = started.elapsed().as_secs_f64();
        Ok(Some(Cause { failure, reduced, reduce_seconds, changed: changed.unwrap_or_default(), ..cause }))
    }

    pub fn recurs(&mut self, case: &Case, like: &Failure) -> Result<bool> {
        let trial = execute::run(self.worker, case)?;
        Ok(trial.failure.iter().chain(&trial.advisories).any(|again| again.key() == like.key()))
    }

    /// With every architecture, running all that passes on the baseline too would double the time.
    fn look_for_fix(&mut self, case: &RealCase) -> Result<()> {
        let Some(baseline) = self.survey.baselines.chosen.as_ref().filter(|_| self.named) else {
            return Ok(());
        };
        let theirs = || match execute::run(&mut *baseline.worker()?, &case.clone().into()) {
            Err(Error::Backend(_) | Error::Usage(_)) => Ok(None),
            trial => trial.map(|trial| trial.failure),
        };
        match theirs()? {
            Some(old) if theirs()?.is_some() => {
                let id = Cause::new(old.clone()).id();
                self.survey.ledger().note_fixed(Fixed::new(Some(id), None, &old), &old.case)
            }
            _ => Ok(()),
        }
    }

    /// Runs the witnesses that are cases of this model, for the known failures that it has not shown.
    pub fn check_witnesses(&mut self) -> Result<()> {
        for Known { entry, witness } in self.survey.known {
            let is_ours = witness.real.as_ref().is_some_and(|real| real.model.source == self.source);
            let is_it =
                |cause: &Cause| cause.known.as_ref().is_some_and(|known| known.name() == entry.name());
            if !is_ours
                || !(self.source == GENERATED || self.survey.has_layout(0, usize::MAX))
                || self.survey.ledger().causes.iter().any(is_it)
            {
                continue;
            }
            let trial = execute::run(self.worker, witness)?;
            let claims = |clause: &_| self.worker.capabilities.stance(*clause) == Stance::Claimed;
            // What the backend does not promise has not been fixed.
            let unpromised =
                !entry.clauses.iter().any(claims) || entry.clauses.iter().any(|it| trial.advises(*it));
            let unclaimed =
                (unpromised && trial.failure.is_none()).then(|| "it breaks no claimed clause".to_owned());
            let mut ledger = self.survey.ledger();
            match trial.declined.or(unclaimed) {
                Some(why) => drop(ledger.base.skipped_known.insert(entry.name(), why)),
                None if trial.failure.is_some_and(|failure| entry.describes(&failure)) => {}
                None => ledger.base.stale.push(entry.name()),
            }
        }
        Ok(())
    }
}
