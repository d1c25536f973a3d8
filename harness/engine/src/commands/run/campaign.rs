//! The one loop of a search: jobs take the turns of a source, and vary those that run a change.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{
    aim::{Aim, Lead},
    job::{Job, Tally},
};
use crate::{
    case::Case,
    commands::start::side_by_side,
    source::Shard,
    support::{error::Result, interrupt},
    worker::Worker,
};

/// Gives the next variation of a case. It is told whether the one before is worth varying further.
pub type Variations<'a> = Box<dyn FnMut(bool) -> Option<Case> + 'a>;

/// Where cases come from. Its turns are numbered, and each is a case, or a model with all of its cases.
pub trait Source: Sync {
    /// Runs a turn's cases. Returns false if there is no such turn.
    fn take(&self, job: &mut Job<'_>, number: u64) -> Result<bool>;

    fn vary(&self, _job: &mut Job<'_>, _number: u64) -> Result<Variations<'_>> {
        Ok(Box::new(|_| None))
    }

    /// After how long no turn is started.
    fn time(&self) -> Option<Duration> {
        None
    }

    /// Whether shards divide its turns.
    fn is_shared_out(&self) -> bool {
        true
    }

    /// What a job does before the clock starts.
    fn prepare(&self, _job: &mut Job<'_>) -> Result<()> {
        Ok(())
    }

    /// What the last job does after the last turn.
    fn finish(&self, _job: &mut Job<'_>) -> Result<()> {
        Ok(())
    }
}

struct Campaign<'a> {
    source: &'a dyn Source,
    shard: Option<Shard>,
    aim: Aim,
    started: OnceLock<Instant>,
    turns: AtomicU64,
    /// The jobs that may yet take a turn.
    busy: AtomicUsize,
    stop: AtomicBool,
}

/// Works through a source on all workers.
pub fn run<'a>(
    source: &dyn Source,
    shard: Option<Shard>,
    workers: Vec<Worker>,
    job_of: impl Fn(Worker) -> Job<'a> + Sync,
) -> Result<Vec<Worker>> {
    let campaign = Campaign {
        source,
        shard: shard.filter(|_| source.is_shared_out()),
        aim: Aim::default(),
        started: OnceLock::new(),
        turns: AtomicU64::new(0),
        busy: AtomicUsize::new(workers.len()),
        stop: AtomicBool::new(false),
    };
    side_by_side(workers, |worker| {
        let mut job = job_of(worker);
        campaign.work(&mut job).inspect_err(|_| campaign.stop.store(true, Relaxed)).map(|()| job.worker)
    })
}

impl Campaign<'_> {
    fn work(&self, job: &mut Job<'_>) -> Result<()> {
        if !job.is_over() {
            self.source.prepare(job)?;
        }
        job.deadline = self.source.time().map(|time| *self.started.get_or_init(Instant::now) + time);
        while self.follow_leads(job)? {
            let turn = self.turns.fetch_add(1, Relaxed);
            let number = self.shard.map_or(turn, |it| turn * u64::from(it.count) + u64::from(it.index) - 1);
            job.ran.clear();
            job.contrasts = Aim::contrasts(turn);
            if !self.source.take(job, number)? {
                break;
            }
            self.aim.note(turn, number, std::mem::take(&mut job.ran));
        }
        if self.busy.fetch_sub(1, Relaxed) == 1 {
            self.aim.close();
            self.follow_leads(job)?;
            self.source.finish(job)?;
        } else {
            job.retire()?;
        }
        Ok(())
    }

    /// Returns whether the search goes on.
    fn follow_leads(&self, job: &mut Job<'_>) -> Result<bool> {
        while let Some(Lead { index, variations, rarest }) =
            self.goes_on(job)?.then(|| self.aim.next()).flatten()
        {
            let (mut next, mut promising) = (self.source.vary(job, index)?, false);
            job.aimed_from = job.older.clone();
            job.contrasts = job.worker.watch.as_ref().is_some_and(|watch| watch.has_effect_in(&rarest));
            for _ in 0..variations {
                let Some(case) = self.goes_on(job)?.then(|| next(promising)).flatten() else { break };
                promising =
                    job.examine(&case, Tally::Variation)?.is_some_and(|it| !it.ran.is_disjoint(&rarest));
            }
            job.aimed_from = None;
        }
        self.goes_on(job)
    }

    fn goes_on(&self, job: &Job<'_>) -> Result<bool> {
        interrupt::check().map(|()| !self.stop.load(Relaxed) && !job.is_over())
    }
}
