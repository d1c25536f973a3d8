//! One worker's share of a search.

use std::{path::PathBuf, sync::Arc, time::Instant};

use parking_lot::{Mutex, MutexGuard};

use super::{Search, baselines::Baselines};
use crate::{
    case::{Case, Tag, Tags},
    commands::{console::Console, ledger::Ledger, remedies::needs_script},
    findings::{Cause, baseline::Baseline, known::Known, script::Writer},
    support::error::{Error, Result},
    worker::{
        Worker,
        execute::{Ran, Trial},
        watch,
    },
};

/// Cases per forked process. It bounds leaks, and how many cases a finding can depend on.
const BATCH: usize = 250;
/// After this many, the run stops: the adapter needs mending, and the rest would say the same.
const MOST_ERRORS: usize = 10;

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
    /// The known failures whose witnesses are not run first, as each would need a model built, or luck.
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

/// What the failure at hand is taken for.
#[derive(Clone, Default, strum::EnumIs)]
pub enum Pursuit {
    #[default]
    Failure,
    /// One that fails nothing.
    Advisory,
    /// With the baseline that passes its case.
    Regression(String),
}

pub struct Job<'a> {
    pub worker: Worker,
    shared: &'a Shared<'a>,
    /// What has run in the worker's process, with the case at hand last.
    pub(super) history: Vec<Case>,
    /// Whether known failures may excuse the failure at hand.
    pub(super) excuses: bool,
    /// What its worker's lens shows.
    pub(super) pursuit: Pursuit,
    /// Whether what the changed functions do in its cases is compared with what they do in the older code.
    pub(super) contrasts: bool,
    /// For a case that is aimed at a change, the code from before it.
    pub(super) aimed_from: Option<Arc<Baseline>>,
    /// What the cases of its turn have run of the change.
    pub(super) ran: Ran,
    pub(super) deadline: Option<Instant>,
    /// Whether the last failure was a hang or a crash that did not come again.
    pub(super) was_fluke: bool,
    /// Beside a worker on real GPUs, one on simulated devices, once it has been asked for and if it has started.
    pub(super) simulated: Option<Option<Worker>>,
}

impl<'a> std::ops::Deref for Job<'a> {
    type Target = Shared<'a>;

    fn deref(&self) -> &Shared<'a> {
        self.shared
    }
}

impl<'a> Job<'a> {
    pub fn new(worker: Worker, shared: &'a Shared<'a>) -> Self {
        let (history, pursuit, contrasts, aimed_from, ran, deadline, was_fluke) = Default::default();
        Self {
            worker,
            shared,
            history,
            excuses: true,
            pursuit,
            contrasts,
            aimed_from,
            ran,
            deadline,
            was_fluke,
            simulated: None,
        }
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
        let ending = self.run(case).and_then(|mut trial| {
            self.judge(case, &trial, tally)?;
            self.contrast(case, &mut trial).map(|()| trial)
        });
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
        let trial = watch::run(&mut self.worker, case, self.contrasts)?;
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
        self.console.counted(ledger.base.cases);
        ledger.save_news()?;
        drop(ledger);
        self.was_fluke = false;
        self.weigh(case, trial)?;
        let advisories = trial.advisories.iter().filter(|_| !matches!(tally, Tally::Variation));
        advisories.into_iter().try_for_each(|advisory| self.advise(advisory))
    }
}
