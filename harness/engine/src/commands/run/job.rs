//! One worker's share of a search.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::baselines::Baselines;
use crate::{
    case::{Case, Tags},
    commands::{console::Watcher, ledger::Ledger},
    findings::{
        Cause, Shows,
        baseline::Baseline,
        neighbour,
        triage::{self, Explanation},
    },
    oracle::exact,
    support::error::{Error, Result},
    worker::{
        Worker,
        execute::{Failure, Trial},
        watch,
    },
};

/// Cases per forked process. It bounds leaks, and how many cases a finding can depend on.
const BATCH: usize = 250;
/// After this many, the run stops: the adapter needs mending, and the rest would say the same.
const MOST_ERRORS: usize = 10;
/// Findings with one symptom that get reduced. Any more are counted with the first of them.
const CAUSES_PER_SYMPTOM: usize = 8;
/// Taking a failure apart costs several runs, so a new cause that is seen all the time is checked
/// this often. A known one always is, since there the exit status depends on it.
const CHECK_EVERY: u64 = 8;
/// A case with no more modules is quick to reduce.
const SMALL_MODULES: usize = 6;

pub struct Job<'a> {
    pub worker: Worker,
    ledger: &'a Mutex<Ledger>,
    watcher: &'a dyn Watcher,
    /// What has run in the worker's process.
    pub(super) history: Vec<Case>,
    pub(super) baselines: &'a Baselines,
    /// Whether known failures may excuse the failure at hand.
    pub(super) excuses: bool,
    /// For a case that is aimed at a change, the code from before it.
    pub(super) aimed_from: Option<Arc<Baseline>>,
}

impl<'a> Job<'a> {
    pub fn new(
        worker: Worker,
        ledger: &'a Mutex<Ledger>,
        watcher: &'a dyn Watcher,
        baselines: &'a Baselines,
    ) -> Self {
        Self { worker, ledger, watcher, history: Vec::new(), baselines, excuses: true, aimed_from: None }
    }

    pub fn ledger(&self) -> MutexGuard<'a, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a case and deals with what comes of it. An error of the backend is recorded, and only
    /// ends the run once there have been too many. A variation, which has no tags, is in no tally.
    pub fn examine(&mut self, case: &Case, tags: Option<&Tags>) -> Result<Option<Trial>> {
        match self.judge(case, tags) {
            Err(Error::Backend(message)) => {
                self.history.clear();
                let mut ledger = self.ledger();
                let file = PathBuf::from(format!("errors/{}.toml", ledger.base.errors.len() + 1));
                ledger.out.write(&file, &case.to_string())?;
                let entry = format!("{message}\nThe case is {}", ledger.out.path.join(file).display());
                ledger.base.errors.push(entry);
                let enough = || Error::Backend(format!("stopped after {MOST_ERRORS} errors"));
                if ledger.base.errors.len() < MOST_ERRORS { Ok(None) } else { Err(enough()) }
            }
            result => result.map(Some),
        }
    }

    /// Runs a stored case as part of a search, where known failures do excuse it.
    pub fn examine_stored(&mut self, (file, case): &(PathBuf, Case)) -> Result<()> {
        let tags = exact::survey(case).unwrap_or_default();
        if let Some(reason) = self.worker.capabilities.obstacle(&tags) {
            self.ledger().note_skipped(file, reason);
        } else if let Some(trial) =
            self.examine(&Case { about: Default::default(), ..case.clone() }, Some(&tags))?
        {
            self.ledger().note_replayed(file, &trial);
        }
        Ok(())
    }

    fn judge(&mut self, case: &Case, tags: Option<&Tags>) -> Result<Trial> {
        if self.history.len() >= BATCH {
            if self.worker.declaration.forks {
                self.worker.refresh()?;
            }
            self.history.clear();
        }
        let trial = watch::run(&mut self.worker, case)?;
        if let Some(tags) = tags {
            let mut ledger = self.ledger();
            ledger.count(case, tags, &trial);
            self.watcher.counted(&ledger.base);
            trial.advisories.iter().try_for_each(|advisory| ledger.note_advisory(advisory))?;
        } else {
            self.ledger().variations += 1;
        }
        self.weigh(case, &trial)?;
        self.history.push(case.clone());
        Ok(trial)
    }

    pub(super) fn investigate(&mut self, failure: Failure, against: Option<&Baseline>) -> Result<()> {
        let failure = triage::at_its_source(&mut self.worker, failure)?;
        let Some(failure) = self.unexplained(failure)? else { return Ok(()) };
        let history = std::mem::take(&mut self.history);
        let Some(mut cause) = triage::confirm(&mut self.worker, failure, &history)? else { return Ok(()) };
        let draft = {
            let mut ledger = self.ledger();
            cause.found_after = (ledger.base.cases, ledger.started.elapsed().as_secs_f64());
            // Saved before it is reduced, so that an interruption does not lose it.
            ledger.store(&cause)?;
            ledger.drafts.push(cause.clone());
            ledger.save()?;
            cause.file()
        };
        let mut reduced = self.reduce(&cause)?;
        if let Some((cause, baseline)) = reduced.as_mut().zip(against) {
            self.trace(baseline, cause)?;
        }
        let mut kin = Vec::new();
        if let Some(cause) = reduced.as_mut().filter(|cause| cause.reduced) {
            neighbour::locate(&mut self.worker, cause)?;
            kin = self.kin_of(cause)?;
        }
        self.worker.refresh()?;
        let mut ledger = self.ledger();
        ledger.drafts.retain(|other| other.file() != draft);
        if let Some(cause) =
            reduced.filter(|it| !ledger.causes.iter().any(|other| other.has_file(&it.file())))
        {
            ledger.store(&cause)?;
            if !ledger.causes.iter_mut().any(|other| other.absorb(&cause)) {
                if kin.is_empty() {
                    self.watcher.found(&ledger.findings(&cause));
                }
                ledger.add(cause, &kin);
            }
        }
        ledger.save()?;
        if !ledger.causes.iter().chain(&ledger.drafts).any(|other| other.has_file(&draft)) {
            let _ = std::fs::remove_file(ledger.out.path.join(draft));
        }
        Ok(())
    }

    /// The new findings so far that are this cause too: it would have explained them had it come first,
    /// or just the same lines of the library set both apart from the cases that pass.
    fn kin_of(&mut self, cause: &Cause) -> Result<Vec<usize>> {
        let (earlier, mut kin) = (self.ledger().causes.clone(), Vec::new());
        for (index, other) in
            earlier.into_iter().enumerate().filter(|(_, it)| it.known.is_none() && it.reduced)
        {
            let same_lines = !cause.signature.is_empty()
                && cause.signature == other.signature
                && cause.failure.races_as(&other.failure);
            let alone = std::slice::from_ref(cause);
            if same_lines
                || matches!(
                    triage::explain(&mut self.worker, other.failure, alone, |_| false)?,
                    Explanation::Old(_)
                )
            {
                kin.push(index);
            }
        }
        Ok(kin)
    }

    /// With the rest stripped away a cause may turn out to be an old one after all. That explains
    /// only the clauses which that one breaks, so the case is reduced again for each of the others.
    fn reduce(&mut self, cause: &Cause) -> Result<Option<Cause>> {
        let mut explained = Vec::new();
        for clause in cause.failure.clauses() {
            if !explained.contains(&clause) {
                let reduced = triage::shrink(&mut self.worker, cause.clone(), clause)?;
                if self.unexplained(reduced.failure.clone())?.is_some() {
                    return Ok(Some(reduced));
                }
                explained.extend(reduced.failure.clauses());
            }
        }
        Ok(None)
    }

    /// Counts a failure with its cause, or returns it, perhaps without what old causes need.
    fn unexplained(&mut self, failure: Failure) -> Result<Option<Failure>> {
        let (indices, causes): (Vec<_>, Vec<_>) = self
            .ledger()
            .causes
            .iter()
            .enumerate()
            .filter(|(_, cause)| cause.describes(&failure) && (self.excuses || cause.known.is_none()))
            .map(|(index, cause)| (index, cause.clone()))
            .unzip();
        let trusted = |cause: &Cause| {
            cause.known.is_none()
                && (cause.shows != Shows::Always
                    || !cause.reduced
                    || (cause.count > CHECK_EVERY && !cause.count.is_multiple_of(CHECK_EVERY)))
        };
        let new_causes: Vec<_> = (0..causes.len()).filter(|index| causes[*index].known.is_none()).collect();
        // One that could not be reduced has no needs worth the name, so its symptoms must do.
        let vague = new_causes.iter().copied().find(|index| !causes[*index].reduced);
        let index = match triage::explain(&mut self.worker, failure.clone(), &causes, trusted)? {
            Explanation::Old(index) => index,
            Explanation::New(_) if new_causes.len() >= CAUSES_PER_SYMPTOM => new_causes[0],
            Explanation::New(failure) => match vague {
                Some(index) => index,
                None => return Ok(Some(*failure)),
            },
        };
        self.ledger().causes[indices[index]].count += 1;
        self.look_again(&failure, indices[index], &causes)?;
        Ok(None)
    }

    /// A cause with few needs explains the failures of any bug that has those needs and more. So some of
    /// its small cases are reduced too: as many as the square root of its count.
    fn look_again(&mut self, failure: &Failure, index: usize, causes: &[Cause]) -> Result<()> {
        let found_after = {
            let mut ledger = self.ledger();
            let cause = &mut ledger.causes[index];
            let due = cause.second_looks.pow(2) < cause.count && cause.alike.len() < CAUSES_PER_SYMPTOM;
            let may_differ = !failure.tags.has_all(&cause.needs) || !cause.extra_features(failure).is_empty();
            let is_small = failure.case.modules.len() <= SMALL_MODULES;
            if !(due && may_differ && is_small && cause.is_new() && cause.reduced) {
                return Ok(());
            }
            cause.second_looks += 1;
            (ledger.base.cases, ledger.started.elapsed().as_secs_f64())
        };
        let listed: Vec<_> = causes.iter().flat_map(|cause| cause.alike.iter().chain([cause])).collect();
        let Some(other) = triage::second_look(&mut self.worker, failure, &listed)? else { return Ok(()) };
        let mut ledger = self.ledger();
        if !ledger.causes.iter().any(|cause| cause.has_file(&other.file())) {
            ledger.store(&other)?;
            ledger.causes[index].alike.push(Cause { found_after, ..other });
        }
        Ok(())
    }
}
