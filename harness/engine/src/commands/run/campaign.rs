//! The generated cases of a search, dealt out to its jobs until a budget is spent.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use super::{
    Search,
    aim::{Aim, Lead},
    baselines::Baselines,
    job::Job,
};
use crate::{
    case::Case,
    commands::ledger::Ledger,
    findings::baseline::Baseline,
    report::Report,
    source::{Source, stored, untaken},
    support::{error::Result, interrupt},
    worker::Worker,
};

/// The first generated cases run on the baseline even if they pass, since the corpora have few cases for
/// a user's own library.
const CASES_FOR_FIXES: u64 = 60;

/// What a search does beyond its options.
#[derive(Default)]
pub struct Extras<'a> {
    /// Stored cases to run first, and to treat like generated ones.
    pub corpus: Vec<(std::path::PathBuf, Case)>,
    /// Ends the search early once it says that the tallies are enough.
    pub enough: Option<&'a (dyn Fn(&Report) -> bool + Sync)>,
}

pub struct Campaign<'a> {
    search: &'a Search,
    extras: &'a Extras<'a>,
    source: Source,
    /// The code from before the change, if there is one. Every second case is then steered away from nothing.
    older: Option<Arc<Baseline>>,
    aim: Aim,
    /// The stored cases that have yet to run on both the baseline and the code under test.
    surveyed: Mutex<Vec<(std::path::PathBuf, Case)>>,
    started: Instant,
    /// Counts through the corpus, and then through this shard's cases.
    next: AtomicU64,
    stop: AtomicBool,
}

impl<'a> Campaign<'a> {
    pub fn new(
        search: &'a Search,
        extras: &'a Extras<'a>,
        (seed, tree): (u64, Option<Case>),
        worker: &Worker,
        ledger: &mut Ledger,
        (baselines, older): (&Baselines, Option<Arc<Baseline>>),
    ) -> Result<Self> {
        let steering = ledger
            .causes
            .iter()
            .filter(|cause| cause.known.is_some())
            .map(|cause| cause.needs.clone())
            .collect();
        let mut source = Source::new(seed, worker.capabilities.clone(), tree, steering)?;
        // Users pin a seed with a number of cases, and those must stay the same.
        source.mostly_small = search.cases_asked().is_none() && extras.enough.is_none();
        // What a built-in adapter leaves out, it leaves out on purpose.
        if worker.launch.adapter().is_none_or(|name| name.ends_with(".py"))
            && worker.launch.name != "reference"
        {
            ledger.base.could_take_on = untaken(&worker.capabilities);
        }
        let surveyed = if baselines.chosen.is_some() { stored::corpus()? } else { Vec::new() };
        let (first, step) = search.shard.map_or((0, 1), |shard| (shard.index - 1, shard.count));
        let surveyed = surveyed.into_iter().skip(first as usize).step_by(step as usize).collect();
        Ok(Self {
            search,
            extras,
            source,
            older,
            aim: Aim::default(),
            surveyed: Mutex::new(surveyed),
            started: Instant::now(),
            next: AtomicU64::new(0),
            stop: AtomicBool::new(false),
        })
    }

    pub fn work(&self, job: &mut Job<'_>) -> Result<()> {
        let mut work = || {
            while !self.stop.load(Relaxed) {
                interrupt::check()?;
                if let Some(lead) = self.aim.next() {
                    self.vary(job, &lead)?;
                    continue;
                }
                // One for each generated case, so that a short `--time` is not spent on these alone.
                let surveyed = self.survey_one(job)?;
                let turn = self.next.fetch_add(1, Relaxed);
                match turn.checked_sub(self.extras.corpus.len() as u64) {
                    None => job.examine_stored(&self.extras.corpus[turn as usize])?,
                    Some(turn) => {
                        let index = self.index(turn, &job.ledger());
                        let Some(index) = index else { if surveyed { continue } else { break } };
                        job.aimed_from = self.older.clone().filter(|_| index % 2 == 1);
                        let (case, tags) = match job.aimed_from {
                            Some(_) => self.source.unsteered(&self.source.choices(index).0),
                            None => self.source.case(index),
                        };
                        let trial = job.examine(&case, Some(&tags))?;
                        self.aim.note(
                            turn,
                            index,
                            trial.as_ref().map(|it| it.ran.clone()).unwrap_or_default(),
                        );
                        if let Some(trial) = trial.filter(|_| index < CASES_FOR_FIXES) {
                            job.look_for_fix(&case, &trial, None)?;
                        }
                    }
                }
            }
            Ok(())
        };
        work().inspect_err(|_| self.stop.store(true, Relaxed))
    }

    fn vary(&self, job: &mut Job<'_>, lead: &Lead) -> Result<()> {
        let (mut parent, mut dice) = self.source.choices(lead.index);
        job.aimed_from.clone_from(&self.older);
        for _ in 0..lead.variations {
            interrupt::check()?;
            if self.stop.load(Relaxed) || self.is_cut_off(&job.ledger()) {
                break;
            }
            let choices = parent.varied(&mut dice);
            let trial = job.examine(&self.source.unsteered(&choices).0, None)?;
            if trial.is_some_and(|trial| !trial.ran.is_disjoint(&lead.rarest)) {
                parent = choices;
            }
        }
        Ok(())
    }

    /// Returns whether there was a stored case left to run, and time for it.
    fn survey_one(&self, job: &mut Job<'_>) -> Result<bool> {
        let stored = self.surveyed.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let stored = stored.filter(|_| !self.is_cut_off(&job.ledger()));
        stored.map_or(Ok(false), |(file, case)| job.survey(&case, &file).map(|()| true))
    }

    fn is_cut_off(&self, ledger: &Ledger) -> bool {
        let has_new = || ledger.causes.iter().chain(&ledger.drafts).any(|cause| cause.known.is_none());
        self.search.time.is_some_and(|time| self.started.elapsed() >= time)
            || (self.search.fail_fast && has_new())
    }

    /// The number of the case for this turn, unless the search is over.
    fn index(&self, turn: u64, ledger: &Ledger) -> Option<u64> {
        let Search { cases, shard, .. } = self.search;
        let index = shard.map_or(turn, |shard| turn * u64::from(shard.count) + u64::from(shard.index) - 1);
        let most = if self.extras.enough.is_some() { *cases } else { self.search.cases_asked() };
        let over = most.is_some_and(|cases| index >= cases)
            || self.is_cut_off(ledger)
            || self.extras.enough.is_some_and(|enough| enough(&ledger.base));
        (!over).then_some(index)
    }
}
