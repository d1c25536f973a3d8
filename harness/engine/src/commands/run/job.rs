//! One worker's share of a search.

use std::{path::PathBuf, sync::Arc, time::Instant};

use itertools::Itertools;
use parking_lot::{Mutex, MutexGuard};

use super::{Search, baselines::Baselines};
use crate::{
    case::{Case, Tag, Tags},
    commands::{console::Console, ledger::Ledger, remedies::needs_script},
    findings::{
        Cause, Shows,
        baseline::Baseline,
        full_size,
        known::Known,
        neighbour,
        script::Writer,
        triage::{self, Explanation},
    },
    support::error::{Error, Result},
    worker::{
        Worker,
        execute::{Failure, Ran, Trial},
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

/// What the jobs of a search share.
pub struct Shared<'a> {
    pub search: &'a Search,
    pub ledger: Mutex<Ledger>,
    /// The writer of scripts, if it has been started ahead.
    pub writer: Mutex<Option<Writer>>,
    pub console: &'a Console,
    pub baselines: Baselines,
    /// The code from before the change, if there is one.
    pub older: Option<Arc<Baseline>>,
    /// The known failures whose witnesses are not run first, as each would need a model built.
    pub untried: Vec<Known>,
    /// The options that known failures need. A model is not failed for a bug of an option that nobody chose.
    pub avoided: Vec<Tag>,
}

/// Which tallies a case is in.
#[derive(Clone, Copy)]
pub enum Tally<'a> {
    Case(&'a Tags),
    /// All but that of the cases, which is of those that the user asked for.
    Extra(&'a Tags),
    Variation,
}

pub struct Job<'a> {
    pub worker: Worker,
    shared: &'a Shared<'a>,
    /// What has run in the worker's process, with the case at hand last.
    pub(super) history: Vec<Case>,
    /// Whether known failures may excuse the failure at hand.
    pub(super) excuses: bool,
    /// For a case that is aimed at a change, the code from before it.
    pub(super) aimed_from: Option<Arc<Baseline>>,
    /// What the cases of its turn have run of the change.
    pub(super) ran: Ran,
    pub(super) deadline: Option<Instant>,
    /// Whether the last failure was a hang or a crash that did not come again.
    pub(super) was_fluke: bool,
}

impl<'a> std::ops::Deref for Job<'a> {
    type Target = Shared<'a>;

    fn deref(&self) -> &Shared<'a> {
        self.shared
    }
}

impl<'a> Job<'a> {
    pub fn new(worker: Worker, shared: &'a Shared<'a>) -> Self {
        let (history, aimed_from, ran, deadline) = Default::default();
        Self { worker, shared, history, excuses: true, aimed_from, ran, deadline, was_fluke: false }
    }

    pub fn shared(&self) -> &'a Shared<'a> {
        self.shared
    }

    pub fn ledger(&self) -> MutexGuard<'a, Ledger> {
        self.shared.ledger.lock()
    }

    /// Whether its source's time is up, or `--fail-fast` has its finding.
    pub fn is_over(&self) -> bool {
        let has_new = |ledger: &Ledger| ledger.causes.iter().chain(&ledger.drafts).any(Cause::is_new);
        self.deadline.is_some_and(|it| Instant::now() >= it)
            || (self.search.fail_fast && has_new(&self.ledger()))
    }

    /// A job that has nothing left to do lends its core to the writer of scripts, which is slow to start.
    pub fn retire(&self) -> Result<()> {
        let has_work = |ledger: &Ledger| ledger.causes.iter().chain(&ledger.drafts).any(needs_script);
        let mut writer = self.writer.lock();
        if writer.is_none() && !self.search.no_scripts && has_work(&self.ledger()) {
            *writer = Writer::beside(&self.worker, self.search.is_of_models())?;
        }
        Ok(())
    }

    /// Runs a case and deals with what comes of it.
    pub fn examine(&mut self, case: &Case, tally: Tally<'_>) -> Result<Option<Trial>> {
        let ending = self.run(case).and_then(|trial| self.judge(case, &trial, tally).map(|()| trial));
        self.outlive(ending, Some(case))
    }

    /// An error of the backend is recorded, and only ends the run once there have been too many.
    pub fn outlive<T>(&mut self, ending: Result<T>, case: Option<&Case>) -> Result<Option<T>> {
        let Err(Error::Backend(mut message)) = ending else { return ending.map(Some) };
        self.history.clear();
        let mut ledger = self.ledger();
        if let Some(case) = case {
            let file = PathBuf::from(format!("errors/{}.toml", ledger.base.errors.len() + 1));
            ledger.out.write(&file, &case.to_string())?;
            message += &format!("\nThe case is {}", ledger.out.path.join(file).display());
        }
        ledger.base.errors.push(message);
        let enough = || Error::Backend(format!("stopped after {MOST_ERRORS} errors"));
        if ledger.base.errors.len() < MOST_ERRORS { Ok(None) } else { Err(enough()) }
    }

    /// Goes on in a process that has served no case, where that is cheap.
    pub fn start_afresh(&mut self) -> Result<()> {
        self.history.clear();
        if self.worker.declaration.forks { self.worker.refresh() } else { Ok(()) }
    }

    pub fn run(&mut self, case: &Case) -> Result<Trial> {
        if self.history.len() >= BATCH {
            self.start_afresh()?;
        }
        self.history.push(case.clone());
        let trial = watch::run(&mut self.worker, case)?;
        self.ran.extend(&trial.ran);
        Ok(trial)
    }

    /// Counts the case that has just run, and weighs what it broke.
    pub fn judge(&mut self, case: &Case, trial: &Trial, tally: Tally<'_>) -> Result<()> {
        let mut ledger = self.ledger();
        match tally {
            Tally::Case(tags) => ledger.count(case, tags, trial),
            Tally::Extra(tags) => ledger.credit(tags, trial),
            Tally::Variation => ledger.variations += 1,
        }
        if !matches!(tally, Tally::Variation) {
            self.console.counted(ledger.base.cases);
            trial.advisories.iter().try_for_each(|advisory| ledger.note_advisory(advisory))?;
        }
        ledger.save_news()?;
        drop(ledger);
        self.was_fluke = false;
        self.weigh(case, trial)
    }

    /// Lists the untried known failures that may explain a failure.
    pub(super) fn admit(&self, failure: &Failure) -> Result<()> {
        let mut fitting = self.untried.iter().filter(|known| known.covers(failure));
        fitting.try_for_each(|known| self.ledger().admit(&known.entry, failure))
    }

    pub(super) fn investigate(&mut self, failure: Failure, against: Option<&Baseline>) -> Result<()> {
        let failure = triage::at_its_source(&mut self.worker, failure)?;
        let Some(failure) = self.unexplained(failure)? else { return Ok(()) };
        let history = std::mem::take(&mut self.history);
        let earlier = &history[..history.len().saturating_sub(1)];
        let Some(mut cause) = triage::confirm(&mut self.worker, failure.clone(), earlier)? else {
            self.was_fluke = true;
            return Ok(());
        };
        let draft = {
            let mut ledger = self.ledger();
            cause.found_after = ledger.progress();
            // Saved before it is reduced, so that an interruption does not lose it.
            ledger.store(&cause)?;
            ledger.drafts.push(cause.clone());
            ledger.has_news = true;
            ledger.save_news()?;
            cause.file()
        };
        let mut reduced = self.reduce(&cause)?;
        reduced.iter_mut().for_each(|reduced| reduced.keep_example(&failure));
        if let Some((cause, baseline)) = reduced.as_mut().zip(against) {
            self.trace(baseline, cause)?;
        }
        if let Some(cause) = reduced.as_mut().filter(|cause| !self.excuses && cause.passes_on.is_none()) {
            let mut entries = self.untried.iter().map(|known| &known.entry);
            cause.explained_by = entries.find(|entry| entry.explains(&cause.failure)).cloned();
        }
        let mut kin = Vec::new();
        if let Some(cause) = reduced.as_mut().filter(|cause| cause.reduced) {
            neighbour::locate(&mut self.worker, cause)?;
            cause.max_memory = full_size::budgets_that_show(&mut self.worker, &cause.failure)?;
            kin = self.kin_of(cause)?;
        }
        self.worker.refresh()?;
        let mut ledger = self.ledger();
        ledger.drafts.retain(|other| other.file() != draft);
        let file = reduced.as_ref().map(Cause::file).unwrap_or_default();
        // Another job may have got there first.
        if let Some((same, cause)) =
            ledger.causes.iter_mut().find(|it| it.has_file(&file)).zip(reduced.as_ref())
        {
            same.join(cause);
        } else if let Some(cause) = reduced {
            ledger.store(&cause)?;
            if let Some(index) = ledger.causes.iter_mut().position(|other| other.absorb(&cause)) {
                // A real model's file is named after its needs, of which it may now have fewer.
                ledger.store(&ledger.causes[index])?;
            } else {
                if kin.is_empty() {
                    self.console.found();
                }
                ledger.add(cause, &kin);
            }
        }
        ledger.spent.push(draft);
        ledger.has_news = true;
        ledger.save_news()
    }

    /// The new findings so far that are this cause too: it would have explained them had it come first,
    /// or just the same lines of the library set both apart from the cases that pass.
    fn kin_of(&mut self, cause: &Cause) -> Result<Vec<usize>> {
        let (earlier, mut kin) = (self.ledger().causes.clone(), Vec::new());
        let alone = std::slice::from_ref(cause);
        for (index, other) in
            earlier.into_iter().enumerate().filter(|(_, it)| it.known.is_none() && it.reduced)
        {
            let same_lines = !cause.signature.is_empty()
                && cause.signature == other.signature
                && cause.failure.symptom().race == other.failure.symptom().race;
            if same_lines || triage::explain(&mut self.worker, other.failure, alone, |_| false)?.is_old() {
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
                // Two old bugs can strike in one step, and each has its own clauses.
                let mut rest = reduced.failure.clone();
                rest.breaches.retain(|(clause, _)| !explained.contains(clause));
                if self.unexplained(rest)?.is_some() {
                    return Ok(Some(reduced));
                }
                explained.extend(reduced.failure.clauses());
            }
        }
        Ok(None)
    }

    /// Counts a failure with its cause, or returns it, perhaps without what old causes need.
    fn unexplained(&mut self, failure: Failure) -> Result<Option<Failure>> {
        self.admit(&failure)?;
        let fits = |cause: &Cause| cause.describes(&failure) && (self.excuses || cause.known.is_none());
        let ledger = self.ledger();
        let indices = ledger.causes.iter().positions(fits).collect_vec();
        let causes = indices.iter().map(|index| ledger.causes[*index].clone()).collect_vec();
        drop(ledger);
        let trusted = |cause: &Cause| {
            cause.known.is_none()
                && (cause.shows != Shows::Always
                    || !cause.reduced
                    || (cause.count > CHECK_EVERY && !cause.count.is_multiple_of(CHECK_EVERY)))
        };
        let new_causes = causes.iter().positions(|cause| cause.known.is_none()).collect_vec();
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
        self.ledger().causes[indices[index]].meet(&failure);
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
            ledger.progress()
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
