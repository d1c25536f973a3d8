//! Real models on several workers, each in its layouts: those of `--model`, and generated ones.

mod causes;
mod choice;
mod edits;
mod generated;
mod model;

use std::{
    collections::BTreeSet,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use causes::Causes;
use generated::Share;
use offcheck_protocol::{
    DeviceMap,
    real::{Ask, OwnStep, Told},
};

use super::{Search, baselines::Baselines};
use crate::{
    commands::{console::Watcher, ledger::Ledger, start::side_by_side},
    findings::known::Known,
    report::{Model, ModelStatus, Outcome},
    support::{
        dice::Dice,
        error::{Error, Result},
        interrupt,
    },
    worker::{Worker, execute::real::open},
};

const EVERY_TYPE: &str = "type:all";

/// What the user asked for, checked by a worker.
pub struct Plan {
    /// Each source, and whether the user named it.
    sources: Vec<(String, bool)>,
    map: Option<DeviceMap>,
    own_steps: Vec<OwnStep>,
    /// Whether the question is about edits alone, so that what fails without them is no finding.
    only_edits: bool,
    pub generated: Option<Share>,
}

/// How many workers the sources can keep busy.
pub fn most_jobs(sources: &[String]) -> usize {
    if sources.iter().any(|source| tidy(source) == EVERY_TYPE) { usize::MAX } else { sources.len() }
}

fn tidy(source: &str) -> String {
    match source.trim().split_once(':') {
        Some((kind, name)) if kind.eq_ignore_ascii_case("type") => {
            let name = name.trim();
            format!("type:{}", if name.eq_ignore_ascii_case("all") { "all" } else { name })
        }
        _ => source.trim().to_owned(),
    }
}

impl Plan {
    /// None if there is no real model to test.
    pub fn new(search: &Search, worker: &mut Worker) -> Result<Option<Self>> {
        if worker.launch.python.is_none() {
            return Ok(None);
        }
        let Told::Offer { steps: own_steps, sample, offloads, generated } = ask(worker, Ask::Offer {})?
        else {
            return Err(open::owes(worker));
        };
        let generated = Share::of(search).filter(|_| generated);
        let mut named: Vec<_> = search.model.iter().map(|source| tidy(source)).collect();
        if named.is_empty() {
            // A built-in adapter's steps are for its library's own models.
            let is_users = worker.launch.adapter().is_some_and(|adapter| adapter.ends_with(".py"));
            if own_steps.is_empty() || !is_users {
                let plan = Self { sources: Vec::new(), map: None, own_steps, only_edits: false, generated };
                return Ok(generated.map(|_| plan));
            }
            named.push(sample);
        }
        let every_type = named.iter().any(|source| source == EVERY_TYPE);
        if every_type && (search.full_size || search.map.is_some()) {
            return Err(Error::Usage(format!(
                "--full-size and --map are for a model that you name, not {EVERY_TYPE}"
            )));
        }
        let request = Ask::Read {
            sources: named.iter().filter(|source| *source != EVERY_TYPE).cloned().collect(),
            every_type,
            changed: worker.watch.as_ref().map(|watch| watch.edits.files.clone()).unwrap_or_default(),
            map: search.map.clone(),
            surgery: search.surgery.clone(),
        };
        let Told::Read { types, map } = ask(worker, request)? else { return Err(open::owes(worker)) };
        let named = named.into_iter().filter(|source| source != EVERY_TYPE).map(|source| (source, true));
        let mut sources: Vec<_> =
            named.chain(types.iter().map(|name| (format!("type:{name}"), false))).collect();
        let mut seen = BTreeSet::new();
        sources.retain(|(source, _)| seen.insert(source.clone()));
        let only_edits = !offloads || search.surgery.is_some() || search.model.is_empty();
        Ok(Some(Self { sources, map, own_steps, only_edits, generated }))
    }

    /// Whether a known failure of real models can be met.
    pub fn concerns(&self, known: &Known) -> bool {
        match known.witness.real.as_ref().is_some_and(|real| real.is_generated()) {
            true => self.generated.is_some(),
            false => !self.sources.is_empty(),
        }
    }

    /// Shards are of one run only if they have the same digest.
    pub fn digest(&self, search: &Search) -> String {
        let asked =
            format!("{:?}", (&self.sources, &self.map, &search.surgery, search.full_size, search.cases));
        format!("{:016x}", Dice::new(0).with(&asked).roll())
    }
}

fn ask(worker: &mut Worker, request: Ask) -> Result<Told> {
    open::ask(worker, request)?.map_err(|stop| worker.broken(&format!("it cannot read the options: {stop}")))
}

/// What the jobs of a run share.
pub struct Survey<'a> {
    pub search: &'a Search,
    pub seed: u64,
    pub plan: &'a Plan,
    pub ledger: &'a Mutex<Ledger>,
    pub watcher: &'a dyn Watcher,
    pub baselines: &'a Baselines,
    pub known: &'a [Known],
}

impl Survey<'_> {
    pub fn run(&self, workers: Vec<Worker>) -> Result<Vec<Worker>> {
        let (started, next) = (Instant::now(), AtomicUsize::new(0));
        let mine: Vec<_> =
            self.plan.sources.iter().enumerate().filter(|(index, _)| self.has_model(*index)).collect();
        let work = |mut worker: Worker| {
            while let Some((_, (source, named))) = mine.get(next.fetch_add(1, Relaxed)) {
                interrupt::check()?;
                let done = self.ledger().base.models.len();
                self.watcher.modelled(done, mine.len(), source);
                let is_over = || {
                    let has_new = || self.ledger().causes.iter().any(|cause| cause.is_new());
                    self.search.time.is_some_and(|time| started.elapsed() >= time)
                        || (self.search.fail_fast && has_new())
                };
                let model = match is_over() {
                    true => Model::skipped("the run ended before its turn".into()),
                    false => model::examine(self, &mut worker, source, *named, &is_over)?,
                };
                let mut ledger = self.ledger();
                if let Some(reason) =
                    model.reason.as_ref().filter(|_| *named && model.status == ModelStatus::Skipped)
                {
                    ledger.base.errors.push(format!("{source} got no verdict: {reason}"));
                }
                // With no model named, the sample is all that there is to test the adapter's own steps.
                for step in self
                    .plan
                    .own_steps
                    .iter()
                    .filter(|_| self.search.model.is_empty() && self.search.shard.is_none())
                {
                    if model
                        .layouts
                        .get(&model::column_of(&step.name))
                        .is_none_or(|it| *it == Outcome::Unjudged)
                    {
                        let why =
                            model.untested.get(&step.name).map_or("no layout got as far", String::as_str);
                        ledger.base.errors.push(format!(
                            "the step `{}` got no verdict, so try it with --model: {why}",
                            step.name
                        ));
                    }
                }
                ledger.base.models.insert(source.clone(), model);
            }
            Ok(worker)
        };
        side_by_side(workers, |worker| work(worker).inspect_err(|_| next.store(mine.len(), Relaxed)))
    }

    fn ledger(&self) -> std::sync::MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Shards divide the models, or if there are too few of those, the layouts of each.
    fn divides_layouts(&self) -> bool {
        self.search.shard.is_some_and(|shard| self.plan.sources.len() < shard.count as usize)
    }

    fn has(&self, index: usize) -> bool {
        self.search.shard.is_none_or(|shard| index % shard.count as usize + 1 == shard.index as usize)
    }

    fn has_model(&self, index: usize) -> bool {
        self.divides_layouts() || self.has(index)
    }

    /// A shard that would have none of a model's layouts repeats the first, as it must have a verdict.
    fn has_layout(&self, index: usize, all: usize) -> bool {
        !self.divides_layouts() || self.has(index) || (index == 0 && !(0..all).any(|other| self.has(other)))
    }

    fn causes<'w>(&'w self, worker: &'w mut Worker, source: &'w str, named: bool) -> Causes<'w> {
        Causes { survey: self, worker, source, named }
    }
}
