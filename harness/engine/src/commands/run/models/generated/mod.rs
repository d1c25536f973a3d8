//! The share of a default search that goes to generated models.

mod weigh;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use offcheck_protocol::real::{Kind, Role};
use weigh::Memory;

use super::{Search, Survey, causes::Causes};
use crate::{
    case::real::{
        FORWARD, RealCase,
        traits::{self, GENERATED},
    },
    commands::start::side_by_side,
    report::{
        Model,
        models::{Counts, UNMET},
    },
    source::layouts::generated::{Designer, refit},
    support::{
        error::{Error, Result},
        interrupt,
    },
    worker::{
        Worker,
        execute::{Trial, real::open},
        watch,
    },
};

const CASES_PER_MODEL: u64 = 50;
const SHARE_OF_TIME: u32 = 4;
/// A shorter search would spend their share on imports.
const LEAST: (u64, Duration) = (200, Duration::from_secs(20));
/// Models in one process, which bounds what they leave behind.
const BATCH: u64 = 100;

/// How much of a search they get.
#[derive(Clone, Copy)]
pub struct Share {
    pub models: Option<u64>,
    pub time: Option<Duration>,
}

impl Share {
    pub fn of(search: &Search) -> Option<Self> {
        let (cases, time) = (search.cases_asked(), search.time);
        let short = cases.is_some_and(|cases| cases < LEAST.0) || time.is_some_and(|time| time < LEAST.1);
        (search.model.is_empty() && search.from.is_none() && !short).then(|| Self {
            models: cases.map(|cases| cases / CASES_PER_MODEL),
            time: time.map(|time| time / SHARE_OF_TIME),
        })
    }

    /// For a search that ends when it has seen enough, and has run so many cases.
    pub fn after(self, cases: u64) -> Self {
        Self { models: Some(cases / CASES_PER_MODEL), ..self }
    }
}

impl Survey<'_> {
    pub fn generate(&self, workers: Vec<Worker>, share: Share) -> Result<Vec<Worker>> {
        let (started, next, memory) =
            (std::sync::OnceLock::new(), AtomicU64::new(0), Memory::new(self.known));
        let (first, stride) = self.search.shard.map_or((0, 1), |it| (it.index - 1, it.count));
        let is_cut_off = || self.search.fail_fast && self.ledger().causes.iter().any(|cause| cause.is_new());
        // The clock starts once the first worker has imported what it needs.
        let is_late = || share.time.is_some_and(|time| started.get_or_init(Instant::now).elapsed() >= time);
        let work = |worker: &mut Worker| {
            let kinds = open::warm(worker)?;
            self.list(&kinds);
            let designer =
                Designer { seed: self.seed, kinds: &kinds, accelerators: worker.capabilities.accelerators };
            for done in 1.. {
                interrupt::check()?;
                let number = next.fetch_add(1, Relaxed) * u64::from(stride) + u64::from(first);
                if share.models.is_some_and(|models| number >= models) || is_late() || is_cut_off() {
                    break;
                }
                let causes = self.causes(worker, GENERATED, false);
                let mut visit = Visit { causes, memory: &memory, tally: BTreeMap::new(), skipped: None };
                visit.model(&designer, number)?;
                visit.report();
                if done % BATCH == 0 {
                    open::fresh(worker)?;
                }
            }
            Ok(())
        };
        if is_cut_off() {
            return Ok(workers);
        }
        let mut workers = side_by_side(workers, |mut worker| work(&mut worker).map(|()| worker))?;
        self.causes(&mut workers[0], GENERATED, false).check_witnesses()?;
        Ok(workers)
    }

    /// Every kind is in the report, so that one which was never judged shows.
    fn list(&self, kinds: &[Kind]) {
        let all = Kind { name: String::new(), role: Role::Layer, cpu_only: false, missing: None };
        for kind in kinds.iter().chain([&all]).filter(|kind| kind.name != traits::PLAIN) {
            let reason = kind.missing.clone().unwrap_or(UNMET.into());
            let model = Model { generated: Some(Counts::default()), ..Model::skipped(reason) };
            self.ledger().base.models.entry(Model::of_kind(&kind.name)).or_insert(model);
        }
    }
}

/// One model's share of the run.
struct Visit<'a> {
    causes: Causes<'a>,
    memory: &'a Memory,
    /// By kind. That of no name is for the model as a whole.
    tally: BTreeMap<String, Counts>,
    /// The last reason why a case, or a part of one, went unjudged.
    skipped: Option<String>,
}

impl Visit<'_> {
    fn model(&mut self, designer: &Designer<'_>, number: u64) -> Result<()> {
        let model = designer.model(number);
        self.note(&RealCase { model: model.clone(), ..RealCase::default() }, false, false);
        let cases = match open::open(self.causes.worker, &model)? {
            Ok(outline) => designer.cases(number, &model, &outline),
            Err(stop) => {
                self.skipped = Some(stop.to_string());
                return Ok(());
            }
        };
        self.skipped =
            cases.is_empty().then(|| "the backend has no way to offload it on these devices".into());
        for case in cases {
            self.note(&case, false, false);
            // What fails is taken out, so that it hides nothing else.
            let mut next = self.run(case)?;
            while let Some((case, trial)) = next {
                next = self.weigh(&case, &trial)?;
            }
        }
        Ok(())
    }

    /// Runs a case without what its twin or the adapter cannot do, and returns it as it ran.
    fn run(&mut self, mut case: RealCase) -> Result<Option<(RealCase, Trial)>> {
        if let Ok(outline) = open::open(self.causes.worker, &case.model)? {
            refit(&mut case.layout, &outline);
        }
        loop {
            let trial = match watch::run(self.causes.worker, &case.clone().into()) {
                Err(Error::Usage(problem)) => return Err(Error::Backend(problem)),
                trial => trial?,
            };
            let Some(why) = &trial.declined else {
                let broken = trial.failure.iter().chain(&trial.advisories).next();
                let steps =
                    case.steps.iter().take(broken.map_or(usize::MAX, |it| it.step)).cloned().collect();
                self.note(&RealCase { steps, ..case.clone() }, true, broken.is_none());
                return Ok(Some((case, trial)));
            };
            self.skipped = Some(why.clone());
            let step = trial.cut_at.unwrap_or(0);
            match case.last_edit(step).unwrap_or(step) {
                _ if trial.stopped => return Ok(None),
                step if step > 0 && case.name(step) != FORWARD => drop(case.steps.remove(step - 1)),
                _ if case.layout.before.pop().is_some() => {}
                _ => return Ok(None),
            }
        }
    }

    fn note(&mut self, case: &RealCase, judged: bool, held: bool) {
        let steps = case.layout.before.iter().chain(&case.steps).map(String::as_str);
        for kind in BTreeSet::from_iter(traits::kinds(&case.model).chain(steps).chain([""])) {
            let counts =
                self.tally.entry(kind.to_owned()).or_insert(Counts { models: 1, judged: 0, held: 0 });
            counts.judged |= u64::from(judged);
            counts.held |= u64::from(held);
        }
    }

    fn report(self) {
        let mut ledger = self.causes.survey.ledger();
        for (kind, counts) in self.tally {
            if let Some(model) = ledger.base.models.get_mut(&Model::of_kind(&kind)) {
                model.count(counts, self.skipped.as_deref());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_search_of_trees_that_is_long_enough_has_a_share() {
        let share = |cases, seconds: Option<u64>, from: Option<&str>| {
            let (time, from) = (seconds.map(Duration::from_secs), from.map(Into::into));
            let share = Share::of(&Search { cases, time, from, ..Search::new("accelerate") })?;
            Some((share.models, share.time.map(|time| time.as_secs())))
        };
        assert_eq!(share(None, None, None), Some((Some(40), None)));
        assert_eq!(share(None, Some(120), None), Some((None, Some(30))));
        assert_eq!(
            [share(Some(199), None, None), share(None, Some(5), None), share(None, None, Some("a"))],
            [None; 3]
        );
    }
}
