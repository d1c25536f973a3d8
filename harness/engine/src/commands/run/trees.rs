//! The sources of trees: the corpus, and the numbered cases of a seed.

use std::time::Duration;

use offcheck_protocol::Operation;
use parking_lot::Mutex;

use super::{
    Search,
    campaign::{Source, Variations},
    job::{Job, Tally},
};
use crate::{
    case::{Case, Tag, Tags},
    commands::ledger::Ledger,
    report::{self, Report},
    source::{
        self, Combinations, Small,
        stored::{self, Stored},
        untaken,
    },
    support::error::Result,
    worker::{
        Worker,
        execute::{Failure, Trial},
    },
};

/// So many of the cases that pass are run on a baseline too, to see what the change has fixed.
const CASES_FOR_FIXES: u64 = 60;
/// A case goes on past so many failures.
const MOST_PASSED: usize = 2;
/// If the backend would decline so many variations of a case in a row, it gets no more.
const VARIATION_DRAWS: usize = 20;

/// What a search for a certificate has besides its options.
#[derive(Default)]
pub struct Extras<'a> {
    /// Stored cases to run first, and to treat like generated ones.
    pub corpus: Vec<Stored>,
    /// Ends the search early once it says that the tallies are enough.
    pub enough: Option<&'a (dyn Fn(&Report) -> bool + Sync)>,
}

impl Source for Extras<'_> {
    fn take(&self, job: &mut Job<'_>, number: u64) -> Result<bool> {
        let Some(Stored { file, case, tags }) = self.corpus.get(number as usize) else { return Ok(false) };
        let bare = Case { about: Default::default(), ..case.clone() };
        if let Some(reason) = job.worker.capabilities.obstacle(tags) {
            job.ledger().note_skipped(file, reason);
        } else if let Some(trial) = job.examine(&bare, Tally::Case(tags))? {
            job.ledger().note_replayed(file, &trial);
        }
        Ok(true)
    }

    fn is_shared_out(&self) -> bool {
        false
    }
}

pub struct Trees<'a> {
    numbered: source::Source,
    most: Option<u64>,
    pub time: Option<Duration>,
    extras: &'a Extras<'a>,
    /// The stored cases that have yet to run on both the baseline and the code under test.
    surveyed: Mutex<Vec<Stored>>,
    ran: Mutex<Combinations>,
}

impl<'a> Trees<'a> {
    pub fn new(
        search: &Search,
        extras: &'a Extras<'a>,
        (seed, tree, steering): (u64, Option<Case>, Vec<Vec<Tag>>),
        aims: bool,
        worker: &Worker,
        ledger: &mut Ledger,
    ) -> Result<Self> {
        // What a built-in adapter leaves out, it leaves out on purpose.
        if !worker.launch.is_built_in() && worker.launch.name != "reference" {
            ledger.base.could_take_on = untaken(&worker.capabilities);
        }
        let surveyed =
            if search.baseline.is_some() && !search.no_corpus { stored::corpus()? } else { Vec::new() };
        let (first, step) = search.shard.map_or((0, 1), |shard| (shard.index - 1, shard.count));
        let mut capabilities = worker.capabilities.clone();
        // A baseline judges what is not promised too.
        capabilities.seldom.retain(|_| search.baseline.is_none());
        let mut numbered = source::Source::new(seed, capabilities, tree, steering)?;
        numbered.ranks = search.ranks;
        numbered.aims = aims;
        match search.cases_asked() {
            // The quotas of a certificate count cases, and are meant for whole ones.
            _ if extras.enough.is_some() => numbered.small = Small::None,
            None => numbered.small = Small::Most,
            Some(_) => {}
        }
        Ok(Self {
            numbered,
            most: if extras.enough.is_some() { search.cases } else { search.cases_asked() },
            time: search.time,
            extras,
            ran: Mutex::new(Combinations::new(&worker.capabilities)),
            surveyed: Mutex::new(surveyed.into_iter().skip(first as usize).step_by(step as usize).collect()),
        })
    }

    /// Notes what a case has run. A failure ends it, so it is then made again without what that needs, or else
    /// without the operation that failed.
    fn go_on(&self, job: &mut Job<'_>, number: u64, mut tags: Tags, mut trial: Trial) -> Result<()> {
        let mut gone = Vec::new();
        while let Some(failure) = &trial.failure {
            self.ran.lock().note(&failure.tags);
            if gone.len() == MOST_PASSED || failure.is_breakdown() || job.is_over() {
                return Ok(());
            }
            let mut ways = job.needs_of(failure);
            ways.retain(|need| need.is_unusual_feature());
            ways.extend(hiding_operation(failure).filter(|_| ways.is_empty()).map(Tag::from));
            let without =
                |tag: Tag| Some((tag, self.numbered.without(number, &[&gone[..], &[tag]].concat())?));
            let rests = ways.into_iter().filter_map(without).filter(|(_, (_, its))| *its != tags);
            let Some((tag, (rest, its))) = rests.max_by_key(|(_, (_, its))| its.iter().count()) else {
                return Ok(());
            };
            let Some(next) = job.examine(&rest, Tally::Extra(&Tags::default()))? else { return Ok(()) };
            gone.push(tag);
            (tags, trial) = (its, next);
        }
        trial.cut_at.is_none().then(|| self.ran.lock().note(&tags));
        Ok(())
    }

    /// Returns whether there was a stored case left to run, and time for it.
    fn survey_one(&self, job: &mut Job<'_>) -> Result<bool> {
        let stored = self.surveyed.lock().pop();
        stored.filter(|_| !job.is_over()).map_or(Ok(false), |stored| job.survey(&stored).map(|()| true))
    }
}

/// The operation that has failed, if its case has others after it. A forward is in every case.
fn hiding_operation(failure: &Failure) -> Option<Operation> {
    let mut rest = failure.case.steps.iter().skip(failure.step).map(|step| step.op.operation());
    let failed = rest.next().filter(|it| *it != Operation::Forward)?;
    rest.any(|it| it != failed && it != Operation::Forward).then_some(failed)
}

impl Source for Trees<'_> {
    fn take(&self, job: &mut Job<'_>, number: u64) -> Result<bool> {
        let has_enough = self.extras.enough.is_some_and(|enough| enough(&job.ledger().base));
        if has_enough || self.most.is_some_and(|most| number >= most) {
            while self.survey_one(job)? {}
            return Ok(false);
        }
        // One for each generated case, so that a short `--time` is not spent on these alone.
        self.survey_one(job)?;
        job.aimed_from = job.older.clone().filter(|_| self.numbered.is_aimed(number));
        let (case, tags) = self.numbered.case(number);
        let Some(trial) = job.examine(&case, Tally::Case(&tags))? else { return Ok(true) };
        if number < CASES_FOR_FIXES && trial.is_clean() {
            job.look_for_fix(&case, None)?;
        }
        self.go_on(job, number, tags, trial).map(|()| true)
    }

    fn finish(&self, job: &mut Job<'_>) -> Result<()> {
        job.ledger().base.combinations = report::Combinations::of(self.ran.lock().tally());
        Ok(())
    }

    fn vary(&self, _job: &mut Job<'_>, number: u64) -> Result<Variations<'_>> {
        let (mut parent, mut dice) = (self.numbered.draw(number).0, self.numbered.dice(number));
        let mut last = parent.clone();
        Ok(Box::new(move |promising| {
            if promising {
                parent = last.clone();
            }
            (0..VARIATION_DRAWS).find_map(|_| {
                last = parent.varied(&mut dice);
                let (case, tags) = self.numbered.avoiding(&last, &[], &[], dice.clone());
                (!self.numbered.is_declined(&tags)).then_some(case)
            })
        }))
    }

    fn time(&self) -> Option<Duration> {
        self.time
    }
}
