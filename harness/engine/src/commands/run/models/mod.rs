//! The sources of real models: those of `--model`, each in its layouts, and generated ones.

mod budgets;
mod choice;
mod edits;
mod generated;
mod model;
mod onward;
mod parts;
mod pins;
mod saving;

use std::{collections::BTreeSet, time::Duration};

pub use generated::Generated;
use generated::Share;
use offcheck_protocol::{
    Device, DeviceMap,
    real::{Ask, Offer, OwnStep, Told},
};
use parking_lot::Mutex;
use parts::{Part, Visited};
use pins::Pins;

use super::{
    Search,
    campaign::{Source, Variations},
    job::Job,
};
use crate::{
    findings::{baseline::Baseline, known::Known},
    report::{Model, ModelStatus, Outcome},
    support::{
        dice::Dice,
        error::{Error, Result},
    },
    worker::{Worker, execute::real::open},
};

const TOO_LATE: &str = "the run ended before its turn";
const EVERY_TYPE: &str = "type:all";
/// What `--map` takes in place of a map.
const PLANNERS: [&str; 4] = ["auto", "balanced", "balanced_low_0", "sequential"];

/// What the user asked for, checked by a worker.
#[derive(Default)]
pub struct Plan {
    seed: u64,
    /// Each source, and whether the user named it.
    sources: Vec<(String, bool)>,
    /// The turns of each.
    parts: &'static [Part],
    map: Option<DeviceMap>,
    /// Whether only planners are tried, and with which budgets.
    planned: bool,
    budgets: Option<budgets::Budgets>,
    pins: Pins,
    own_steps: Vec<OwnStep>,
    /// Whether the question is about edits alone, so that what fails without them is no finding.
    only_edits: bool,
    pub generated: Option<Share>,
}

/// How many workers the sources can keep busy.
pub fn most_jobs(search: &Search) -> usize {
    match search.sources().iter().any(|source| tidy(source) == EVERY_TYPE) {
        true => usize::MAX,
        false => search.sources().len() * Part::all_of(search).len(),
    }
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
    pub fn new(
        search: &Search,
        seed: u64,
        worker: &mut Worker,
        baseline: Option<&Baseline>,
    ) -> Result<Option<Self>> {
        if worker.launch.python.is_none() {
            return Ok(None);
        }
        let Told::Offer(offer) = ask(worker, Ask::Offer {})? else { return Err(open::owes(worker)) };
        let planner = search.map.as_deref().map(|it| it.trim().trim_matches(['"', '\'']).to_lowercase());
        let planner = planner.filter(|it| PLANNERS.contains(&it.as_str()));
        let other = planner.iter().filter(|it| *it != "auto").map(|it| format!("device_map={it}"));
        let options = Vec::from_iter(search.option.iter().cloned().chain(other));
        let pins = Pins::new(&search.steps, &options, &offer, &worker.capabilities.options)?;
        let (map, budgets) = (search.map.clone().filter(|_| planner.is_none()), search.max_memory.as_deref());
        if map.is_some() && budgets.is_some() {
            return Err(Error::Usage(
                "--max-memory is for a planner: give --map auto, or leave it out".into(),
            ));
        }
        let (planned, budgets) =
            (planner.is_some() || budgets.is_some(), budgets.map(budgets::parse).transpose()?);
        let accelerators = worker.capabilities.accelerators;
        if let Some(absent) = budgets
            .iter()
            .flat_map(|it| it.keys())
            .find(|it| matches!(it, Device::Cuda(index) if *index >= accelerators))
        {
            let has = format!("this backend runs with {accelerators} accelerators here");
            return Err(Error::Usage(format!("--max-memory names {absent}, but {has}")));
        }
        let Offer { steps: mut own_steps, sample, models, offloads, generated, .. } = offer;
        own_steps.retain(|step| pins.takes(&step.name) && search.program.is_none());
        if search.program.is_some() && pins.dtype.is_some() {
            return Err(Error::Usage("a program chooses its own dtype, so --option cannot set that".into()));
        }
        let generated = Share::of(search).filter(|_| generated);
        let parts = &[Part::Whole];
        let plan = Self { seed, parts, planned, budgets, pins, own_steps, generated, ..Self::default() };
        let mut named: Vec<_> = search.sources().iter().map(|source| tidy(source)).collect();
        let is_sample = named.is_empty() && models.is_empty();
        if named.is_empty() {
            named = models;
        }
        if is_sample {
            let is_users = worker.launch.adapter().is_some_and(|adapter| adapter.ends_with(".py"));
            let Some(sample) = sample.filter(|_| is_users && !plan.own_steps.is_empty()) else {
                return Ok(generated.map(|_| plan));
            };
            named.push(sample);
        }
        let every_type = named.iter().any(|source| source == EVERY_TYPE);
        if every_type && (search.full_size || map.is_some() || plan.budgets.is_some()) {
            return Err(Error::Usage(format!(
                "--full-size, --max-memory and a map of your own are for a model that you name, not {EVERY_TYPE}"
            )));
        }
        let request = Ask::Read {
            sources: named
                .iter()
                .filter(|it| *it != EVERY_TYPE && search.program.as_ref() != Some(it))
                .cloned()
                .collect(),
            program: search.program(),
            every_type,
            changed: worker.watch.as_ref().map(|watch| watch.edits.files.clone()).unwrap_or_default(),
            map,
            surgery: search.surgery.clone(),
        };
        let Told::Read { mut types, map } = ask(worker, request.clone())? else {
            return Err(open::owes(worker));
        };
        // A type that has gone is a regression too.
        if let Some(Ok(Told::Read { types: older, .. })) =
            baseline.filter(|_| every_type).map(|baseline| ask(&mut *baseline.worker()?, request))
        {
            types.extend(older);
        }
        let named = named.into_iter().filter(|source| source != EVERY_TYPE).map(|source| (source, true));
        let mut sources: Vec<_> =
            named.chain(types.iter().map(|name| (format!("type:{name}"), false))).collect();
        let mut seen = BTreeSet::new();
        sources.retain(|(source, _)| seen.insert(source.clone()));
        let only_edits = search.program.is_none() && (!offloads || search.surgery.is_some() || is_sample);
        let parts = if only_edits { parts } else { Part::all_of(search) };
        Ok(Some(Self { sources, parts, map, only_edits, ..plan }))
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
        let placing = (&self.map, self.planned, &self.budgets, &self.pins);
        let asked = format!(
            "{:?}",
            (&self.sources, placing, &search.surgery, search.program(), search.full_size, search.cases)
        );
        format!("{:016x}", Dice::new(0).with(&asked).roll())
    }
}

fn ask(worker: &mut Worker, request: Ask) -> Result<Told> {
    open::ask(worker, request)?.map_err(|stop| worker.broken(&format!("it cannot read the options: {stop}")))
}

/// A turn is one model with all of its layouts, or a part of those.
pub struct Models<'a> {
    pub search: &'a Search,
    pub plan: &'a Plan,
    /// The part that has ended first.
    waiting: Mutex<Option<Visited>>,
}

impl<'a> Models<'a> {
    pub fn new(search: &'a Search, plan: &'a Plan) -> Self {
        Self { search, plan, waiting: Mutex::default() }
    }

    fn turn(&self, number: u64) -> Option<(&'a (String, bool), Part)> {
        let (number, parts) = (number as usize, self.plan.parts);
        Some((self.plan.sources.get(number / parts.len())?, parts[number % parts.len()]))
    }

    /// The indices that fall to this shard.
    fn has(&self, index: usize) -> bool {
        self.search.shard.is_none_or(|shard| index % shard.count as usize + 1 == shard.index as usize)
    }

    fn mine(&self) -> impl Iterator<Item = &(String, bool)> {
        let all = self.plan.sources.iter().enumerate();
        all.filter(|(index, _)| !self.is_shared_out() || self.has(*index)).map(|(_, source)| source)
    }

    fn report(&self, job: &Job<'_>, (source, named): &(String, bool), model: Model) {
        let base = &mut job.ledger().base;
        if let Some(reason) = model.reason.as_ref().filter(|_| *named && model.status == ModelStatus::Skipped)
        {
            let program = self.search.program.iter().filter(|it| *it != source).map(|it| format!("{it} on "));
            base.errors.push(format!("{}{source} got no verdict: {reason}", String::from_iter(program)));
        }
        // With no model named, the sample is all that there is to test the adapter's own steps.
        let is_sample = !self.search.is_of_models() && self.search.shard.is_none();
        for OwnStep { name, .. } in self.plan.own_steps.iter().filter(|step| is_sample && !step.built_in) {
            if model.layouts.get(&model::column_of(name)).is_none_or(|it| *it == Outcome::Unjudged) {
                let why = model.untested.get(name).map_or("no layout got as far", String::as_str);
                base.errors.push(format!("the step `{name}` got no verdict, so try it with --model: {why}"));
            }
        }
        base.models.insert(source.clone(), model);
    }

    /// `share` is how much of this model is done.
    fn show_progress(&self, job: &Job<'_>, source: &str, share: f64) {
        let done = job.ledger().base.models.len();
        job.console.modelled(done as f64 + share, self.mine().count(), source);
    }

    /// Whoever names a model asks whether it works, and not whether its bugs are news to us.
    fn set_excuses(&self, job: &mut Job<'_>, named: bool) {
        job.excuses = !named || !self.search.is_of_models() || self.search.known.is_some();
    }
}

impl Source for Models<'_> {
    fn take(&self, job: &mut Job<'_>, number: u64) -> Result<bool> {
        let Some((source, part)) = self.turn(number) else { return Ok(false) };
        self.show_progress(job, &source.0, 0.0);
        self.set_excuses(job, source.1);
        let mut visited = model::examine(self, job, &source.0, source.1, part)?;
        if part != Part::Whole {
            let mut waiting = self.waiting.lock();
            let Some(other) = waiting.take() else {
                *waiting = Some(visited);
                return Ok(true);
            };
            visited = visited.join(other);
        }
        self.report(job, source, visited.conclude(self.plan));
        Ok(true)
    }

    fn vary(&self, job: &mut Job<'_>, number: u64) -> Result<Variations<'_>> {
        let ((source, named), part) = self.turn(number).expect("the turn has been taken");
        self.set_excuses(job, *named);
        choice::variations(self, job, source, part)
    }

    fn time(&self) -> Option<Duration> {
        self.search.time
    }

    /// If there are fewer models than shards, those divide the layouts of each.
    fn is_shared_out(&self) -> bool {
        self.search.shard.is_none_or(|shard| self.plan.sources.len() >= shard.count as usize)
    }

    fn finish(&self, job: &mut Job<'_>) -> Result<()> {
        if let Some(visited) = self.waiting.lock().take() {
            self.report(job, &self.plan.sources[0], visited.conclude(self.plan));
        }
        for source in self.mine() {
            if !job.ledger().base.models.contains_key(&source.0) {
                self.report(job, source, Model::skipped(TOO_LATE.into()));
            }
        }
        Ok(())
    }
}
