//! The share of a default search that goes to generated models.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use offcheck_protocol::real::{Kind, Role};

use super::Search;
use crate::{
    case::real::{
        Purpose, RealCase,
        traits::{self, GENERATED},
    },
    commands::run::{
        campaign::{Source, Variations},
        job::{Job, Tally},
    },
    findings::reduce,
    report::{
        Model,
        models::{Counts, UNMET},
    },
    source::layouts::generated::Designer,
    support::error::{Error, Result},
    worker::execute::{Decline, Failure, Trial, real::open},
};

const CASES_PER_MODEL: u64 = 50;
/// In about so long each of their kinds has had a turn.
const ROUND: Duration = Duration::from_secs(20);
/// A shorter search would spend their share on imports.
const LEAST: (u64, Duration) = (200, Duration::from_secs(20));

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
        (!search.is_of_models() && search.from.is_none() && search.several_ranks().is_none() && !short).then(
            || Self {
                models: cases.map(|cases| cases / CASES_PER_MODEL),
                time: time.map(|time| ROUND.clamp(time / 4, time / 3)),
            },
        )
    }
}

/// A turn is one generated model, with its cases.
pub struct Generated {
    seed: u64,
    share: Share,
    /// Whether the search ends when it has seen enough, so that their share follows from the cases that it took.
    follows_cases: bool,
}

impl Generated {
    pub fn new(seed: u64, share: Share, follows_cases: bool) -> Self {
        Self { seed, share, follows_cases }
    }
}

impl Source for Generated {
    /// Every kind is in the report, so that one which was never judged shows.
    fn prepare(&self, job: &mut Job<'_>) -> Result<()> {
        let all = Kind { name: String::new(), role: Role::Layer, cpu_only: false, missing: None };
        for kind in
            open::warm(&mut job.worker)?.iter().chain([&all]).filter(|kind| kind.name != traits::PLAIN)
        {
            let reason = kind.missing.clone().unwrap_or(UNMET.into());
            let model = Model { generated: Some(Counts::default()), ..Model::skipped(reason) };
            job.ledger().base.models.entry(Model::of_kind(&kind.name)).or_insert(model);
        }
        Ok(())
    }

    fn take(&self, job: &mut Job<'_>, number: u64) -> Result<bool> {
        let most = if self.follows_cases {
            Some(job.ledger().base.cases / CASES_PER_MODEL)
        } else {
            self.share.models
        };
        if most.is_some_and(|most| number >= most) {
            return Ok(false);
        }
        let kinds = open::warm(&mut job.worker)?;
        let (accelerators, reuse) = (job.worker.capabilities.accelerators, job.worker.capabilities.reuse());
        let designer = Designer { seed: self.seed, kinds: &kinds, accelerators, reuse };
        let mut visit = Visit { job, tally: BTreeMap::new(), skipped: None };
        let ending = visit.model(&designer, number);
        visit.report();
        job.outlive(ending, None).map(|_| true)
    }

    /// The same model in more layouts.
    fn vary(&self, job: &mut Job<'_>, number: u64) -> Result<Variations<'_>> {
        let (kinds, accelerators) = (open::warm(&mut job.worker)?, job.worker.capabilities.accelerators);
        let reuse = job.worker.capabilities.reuse();
        let model = Designer { seed: self.seed, kinds: &kinds, accelerators, reuse }.model(number);
        let (outline, mut seed) = (open::open(&mut job.worker, &model)?.ok(), self.seed);
        Ok(Box::new(move |_| {
            seed = seed.wrapping_add(1 << 32);
            let cases = Designer { seed, kinds: &kinds, accelerators, reuse }.cases(
                number,
                &model,
                outline.as_ref()?,
            );
            cases.into_iter().next().map(Into::into)
        }))
    }

    fn time(&self) -> Option<Duration> {
        self.share.time
    }

    fn finish(&self, job: &mut Job<'_>) -> Result<()> {
        if job.worker.warm.is_some() { job.check_witnesses_of(GENERATED, None) } else { Ok(()) }
    }
}

/// One model's turn.
struct Visit<'a, 'j> {
    job: &'a mut Job<'j>,
    /// By kind. That of no name is for the model as a whole.
    tally: BTreeMap<String, Counts>,
    /// The last reason why a case, or a part of one, went unjudged.
    skipped: Option<String>,
}

impl Visit<'_, '_> {
    fn model(&mut self, designer: &Designer<'_>, number: u64) -> Result<()> {
        let model = designer.model(number);
        self.note(&RealCase { model: model.clone(), ..RealCase::default() }, false, false);
        let cases = match open::open(&mut self.job.worker, &model)? {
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
            let mut next = Some(case);
            while let Some(trial) = next.take().map(|case| self.run(case)).transpose()?.flatten() {
                next = trial.broken().filter(|_| !trial.is_clean()).and_then(|broken| self.rest_of(broken));
            }
        }
        Ok(())
    }

    /// What is left of a case without what fails, so that this hides nothing else.
    fn rest_of(&self, failure: &Failure) -> Option<RealCase> {
        let case = failure.case.real.as_ref()?;
        // The steps after one that only looks at the model can still be tried on all of it.
        if matches!(case.purpose(failure.step), Purpose::Read | Purpose::Save)
            && failure.step < case.steps.len()
        {
            return case.without(failure.step);
        }
        let needs = self.job.needs_of(failure);
        let mut conditions = case.context.outline.iter().flat_map(|outline| &outline.unpromised);
        let condition = conditions.find(|(why, _)| failure.unpromised.as_ref() == Some(why));
        let is_needed = |tag: &_| match condition {
            Some((_, words)) => words.split_whitespace().any(|word| traits::names(word, &String::from(*tag))),
            None => needs.contains(tag),
        };
        let without = |tag| reduce::without(&failure.case, tag, &self.job.worker.capabilities)?.real;
        failure.tags.iter().filter(is_needed).find_map(without)
    }

    /// Has a case judged, without what its twin or the adapter cannot do.
    fn run(&mut self, mut case: RealCase) -> Result<Option<Trial>> {
        loop {
            let whole = case.clone().into();
            let trial = match self.job.run(&whole) {
                Err(Error::Usage(problem)) => return Err(Error::Backend(problem)),
                trial => trial?,
            };
            self.job.judge(&whole, &trial, Tally::Extra(&case.tags()))?;
            let Some(why) = &trial.declined else {
                let taken = case.up_to(trial.broken().map_or(usize::MAX, |it| it.step));
                self.note(&taken, true, trial.broken().is_none());
                return Ok(Some(trial));
            };
            self.skipped = Some(why.clone());
            let step = trial.cut_at.unwrap_or(0);
            match case.without(case.last_edit(step).unwrap_or(step)) {
                _ if trial.declined_by == Decline::Model => return Ok(None),
                Some(rest) => case = rest,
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
        let mut ledger = self.job.ledger();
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
        let seconds = [30, 60, 120].map(|time| share(None, Some(time), None));
        assert_eq!(seconds, [10, 20, 30].map(|seconds| Some((None, Some(seconds)))));
        assert_eq!(
            [share(Some(199), None, None), share(None, Some(5), None), share(None, None, Some("a"))],
            [None; 3]
        );
    }
}
