//! Which layouts, options and faults a model gets.

use std::{path::Path, sync::Arc};

use offcheck_protocol::{
    AddressReuse, Chosen, Device, Feature, Offered,
    real::{Layout, Model, Outline, Way},
};

use super::{Models, budgets, parts::Part};
use crate::{
    case::{
        Capabilities, FaultKind, Tag,
        real::{Context, FORWARD, RealCase, words},
    },
    commands::run::{campaign::Variations, job::Job},
    report::ModelStatus,
    source::{
        layouts::{self, Named, Origin, RETIED, given},
        sequences::Steps,
    },
    support::{
        dice::Dice,
        error::{Error, Result},
    },
    worker::{Worker, execute::real::open},
};

/// The layouts that the seed chooses for a model that the user named, unless `--cases` says otherwise.
const RANDOM_LAYOUTS: usize = 6;
/// The percentage of the adapter's options that such a layout sets.
const RANDOM_OPTIONS: usize = 25;
/// The percentage of the steps' options that each of a planner's maps over two accelerators gets.
const SHARE_OF_OPTIONS: usize = 25;
/// With fewer `--cases`, a model gets only its layouts, and the usual steps in each.
const THOROUGH_FROM: usize = 10;
/// About as many as it has layouts.
const MOST_VARIATIONS: u64 = 16;
const WITH_OPTIONS: &str = "with options";

/// What the cases of real models may have.
pub fn backend_of(job: &Job<'_>) -> Capabilities {
    let mut backend = job.worker.capabilities.clone();
    for option in &mut backend.options {
        option
            .values
            .retain(|value| Tag::of_option(&option.name, value).all(|it| !job.avoided.contains(&it)));
    }
    backend.options.retain(|option| !option.values.is_empty());
    backend
}

/// The model as the user asked for it.
pub fn model_of(models: &Models<'_>, source: &str) -> Model {
    let (full_size, options) = (models.search.full_size, models.plan.pins.forms.clone());
    Model {
        source: source.to_owned(),
        full_size,
        options,
        program: models.search.program(),
        ..Model::default()
    }
}

/// The same model in one of its other forms.
pub fn in_form(model: &Model, form: &str, outline: &Outline) -> Model {
    let mut options = model.options.clone();
    options.extend((form != RETIED).then(|| form.to_owned()));
    let recipe = outline.recipe.clone().filter(|_| form != RETIED);
    Model { retie: form == RETIED, options, recipe, ..model.clone() }
}

/// Makes the cases of one model.
pub struct Chooser<'a> {
    pub models: &'a Models<'a>,
    pub model: &'a Model,
    pub outline: &'a Arc<Outline>,
    pub backend: &'a Capabilities,
}

impl Chooser<'_> {
    pub fn accelerators(&self) -> u8 {
        let most = if self.backend.allows(Feature::SeveralDevices) { u8::MAX } else { 1 };
        if self.outline.cpu_only { 0 } else { self.backend.accelerators.min(most) }
    }

    pub fn steps<'a>(&'a self, layout: &'a Layout) -> Steps<'a> {
        Steps { outline: self.outline, layout, accelerators: self.accelerators() }
    }

    /// Whoever gives a map, steps or a program asks about their own way.
    fn varies_steps(&self) -> bool {
        let plan = self.models.plan;
        plan.map.is_none()
            && plan.budgets.is_none()
            && plan.pins.steps.is_empty()
            && self.model.program.is_none()
    }

    /// Whether it gets options, faults and sequences. With every architecture, or real weights, there is no time.
    pub fn is_thorough(&self, named: bool) -> bool {
        let has_cases = self.models.search.cases.is_none_or(|cases| cases >= THOROUGH_FROM as u64);
        named && !self.model.full_size && has_cases && self.model.program.is_none()
    }

    pub fn dice(&self, purpose: &str) -> Dice {
        Dice::new(self.models.plan.seed).with(&self.model.source).with(purpose)
    }

    /// All of its layouts, each with its steps. `worker` has the model open.
    pub fn all(&self, worker: &mut Worker, named: bool) -> Result<Vec<(Named, RealCase)>> {
        let Models { search, plan, .. } = self.models;
        // Without --model, the model is the sample, and --cases counts trees.
        let cases = search.cases.filter(|_| search.is_of_models()).map(|cases| cases.min(10_000) as usize);
        let few = !named || search.full_size || (plan.only_edits && search.surgery.is_none());
        let is_thorough = self.is_thorough(named) && !plan.only_edits;
        let with_case = |named: Named| {
            let steps = self.steps(&named.layout);
            let varies = is_thorough && self.varies_steps() && named.layout.accelerators().len() > 1;
            let (mut steps, mut dice) =
                (if varies { steps.thorough() } else { steps.usual() }, self.dice(&format!("{named:?}")));
            // There are many of the planner's maps, so they share the options out.
            steps.retain(|step| {
                named.origin != Origin::Swept || step == words::name(step) || dice.percent(SHARE_OF_OPTIONS)
            });
            self.case_of(&named, steps).map(|case| (named, case))
        };
        if let Some(given) = self.given(worker)? {
            return Ok(given.into_iter().filter_map(with_case).collect());
        }
        let mut all = layouts::fixed(self.outline, self.accelerators());
        all.retain(|it| it.core || !few || cases.is_some() || (named && it.layout.relative));
        all.retain(|it| {
            it.form.is_none()
                || (plan.pins.forms.is_empty() && (!plan.only_edits || it.form.as_deref() == Some(RETIED)))
        });
        // The user's own way comes first.
        let is_relative =
            Path::new(&self.model.source).is_relative() && Path::new(&self.model.source).is_dir();
        all.sort_by_key(|it| !(is_relative && it.layout.relative));
        for way in budgets::planners(self.outline).filter(|_| is_thorough) {
            all.extend(budgets::sweep(
                worker,
                self.outline,
                &self.pinned(way),
                self.accelerators(),
                &mut self.dice("budgets"),
            )?);
        }
        let is_asked = |(it, _): &(Named, RealCase)| !plan.planned || it.layout.budgets.is_some();
        let mut all = Vec::from_iter(all.into_iter().filter_map(with_case).filter(is_asked));
        let wanted = cases.unwrap_or(all.len() + if few { 0 } else { RANDOM_LAYOUTS });
        let mut dice = self.dice("random");
        let random = (0..wanted * 8).filter_map(|_| self.random(&mut dice)).filter(is_asked);
        all = all.into_iter().chain(random).take(wanted).collect();
        // Each other form has to be built.
        all.sort_by_key(|(it, _)| it.form.is_some());
        Ok(all)
    }

    /// The layouts that `--map` or `--max-memory` come to, if either was given.
    pub fn given(&self, worker: &mut Worker) -> Result<Option<Vec<Named>>> {
        let (plan, outline, source) = (self.models.plan, self.outline, &self.model.source);
        if let Some(map) = &plan.map {
            let is_shrunk = !self.model.full_size && RealCase::own_code_of(self.model).is_none();
            let maps = if is_shrunk { given::shrunk(map, outline) } else { vec![map.clone()] };
            return match maps.iter().find_map(|map| given::misfit(map, outline)) {
                Some(problem) => Err(Error::Usage(format!("--map does not fit {source}: {problem}"))),
                None => Ok(Some(maps.iter().flat_map(|map| given::layouts(outline, map)).collect())),
            };
        }
        let planner = budgets::planners(outline).next();
        if plan.planned && planner.is_none() {
            return Err(Error::Usage(format!(
                "the backend has no planner for {source}: give --map the map itself"
            )));
        }
        let Some((budgets, way)) = plan.budgets.clone().zip(planner) else { return Ok(None) };
        let unplanned = || {
            let why =
                "its planner gives no map for it at full size, so --max-memory cannot be shrunk with it";
            Error::Usage(format!("{source}: {why}. Give the map itself"))
        };
        budgets::of_user(worker, outline, &budgets::layout_of(&self.pinned(way), budgets))?
            .ok_or_else(unplanned)
            .map(Some)
    }

    /// A layout of a way with what the user has fixed, and nothing else.
    fn pinned(&self, way: &Way) -> Layout {
        let layout = Layout { way: way.name.clone(), dtype: self.outline.dtype, ..Layout::default() };
        self.case_of(&Named::new(String::new(), layout.clone()), Vec::new())
            .map_or(layout, |case| case.layout)
    }

    pub fn case_of(&self, named: &Named, steps: Vec<String>) -> Option<RealCase> {
        let (outline, column) = (Some(self.outline.clone()), Some(named.name.clone()));
        let ranks = self.models.search.several_ranks();
        let reuse = if ranks.is_none() { self.backend.reuse() } else { AddressReuse::Never };
        self.as_asked(RealCase {
            model: Model { recipe: self.outline.recipe.clone(), ..self.model.clone() },
            ranks,
            reuse,
            // Any edit moves addresses, and would be blamed for what the library beneath it makes of them.
            reuse_only_in_edits: reuse == AddressReuse::Immediate && self.models.plan.only_edits,
            layout: named.layout.clone(),
            steps,
            context: Context {
                outline,
                column,
                random: named.origin == Origin::Random,
                ..Context::default()
            },
            ..RealCase::default()
        })
    }

    pub fn as_asked(&self, case: RealCase) -> Option<RealCase> {
        self.models.plan.pins.apply(case, self.accelerators())
    }

    fn random(&self, dice: &mut Dice) -> Option<(Named, RealCase)> {
        let named = layouts::random(self.outline, self.accelerators(), dice)?;
        let steps = self.steps(&named.layout);
        let mut case =
            self.case_of(&named, if self.varies_steps() { steps.random(dice) } else { steps.usual() })?;
        for option in options_of(&case, self.backend) {
            let value = dice.pick(&option.values).filter(|_| dice.percent(RANDOM_OPTIONS));
            case.options.extend(value.map(|value| (option.name.clone(), value.clone())));
        }
        Some((named, self.as_asked(case)?))
    }

    /// A case that has held: with its steps in every form, with each value of each option, with all the
    /// switches or all the options for streams, and with each fault.
    pub fn stresses(&self, held: &RealCase) -> Vec<RealCase> {
        let varied = in_column(held, WITH_OPTIONS);
        let is_held = |step: &String| held.steps.iter().any(|it| words::name(it) == words::name(step));
        let thorough = || self.steps(&held.layout).thorough().into_iter().filter(is_held).collect();
        let steps = if self.varies_steps() { thorough() } else { held.steps.clone() };
        let offered = options_of(held, self.backend);
        let each = offered
            .iter()
            .flat_map(|it| it.values.iter().map(|value| Chosen::from([(it.name.clone(), value.clone())])));
        let streams =
            offered.iter().filter(|it| it.for_streams).map(|it| (it.name.clone(), it.values[0].clone()));
        let of_methods =
            each.chain([streams.collect()]).map(|options| RealCase { options, ..varied.clone() });
        let can_strike = |kind: &FaultKind| {
            let has_points = *kind == FaultKind::Forward || held.layout.device != Device::Cpu;
            self.backend.allows(kind.feature())
                && has_points
                && held.ranks.is_none()
                && self.models.plan.pins.takes(FORWARD)
        };
        // The first forward may change a model for good.
        let with_fault = |kind| RealCase {
            fault: Some(kind),
            steps: vec![FORWARD.into(); 2],
            ..in_column(held, "with faults")
        };
        let faults =
            [FaultKind::Forward, FaultKind::OutOfMemory].into_iter().filter(can_strike).map(with_fault);
        let all = [RealCase { steps, ..varied.clone() }].into_iter().chain(of_methods);
        self.other_than(held, all.chain(self.with_options_of_way(held)).chain(faults))
    }

    /// A case that has held in another form of the checkpoint, with the options of the way that loads it.
    pub fn loadings(&self, held: &RealCase) -> Vec<RealCase> {
        if !self.outline.way(&held.layout).is_some_and(|way| way.loads) {
            return Vec::new();
        }
        let steps = Vec::from_iter(held.steps.iter().find(|step| *step == FORWARD).cloned());
        let short = RealCase { steps, ..held.clone() };
        self.other_than(&short, self.with_options_of_way(&short))
    }

    /// With each of them, and with all the switches.
    fn with_options_of_way(&self, held: &RealCase) -> impl Iterator<Item = RealCase> {
        let words = self.outline.way(&held.layout).map_or(&[][..], |way| &way.options);
        let switches = words.iter().filter(|it| !it.contains('=')).cloned().collect();
        let with = |options| RealCase {
            layout: Layout { options, ..held.layout.clone() },
            ..in_column(held, WITH_OPTIONS)
        };
        words.iter().map(|it| vec![it.clone()]).chain([switches]).map(with)
    }

    fn other_than(&self, held: &RealCase, all: impl Iterator<Item = RealCase>) -> Vec<RealCase> {
        let mut distinct = Vec::new();
        for case in all.filter_map(|case| self.as_asked(case)).filter(|case| case != held) {
            distinct.extend((!distinct.contains(&case)).then_some(case));
        }
        distinct
    }
}

fn in_column(case: &RealCase, column: &str) -> RealCase {
    RealCase {
        context: Context { column: Some(column.into()), random: false, ..case.context.clone() },
        ..case.clone()
    }
}

/// The adapter's options for the calls of a case's way.
fn options_of<'a>(case: &RealCase, backend: &'a Capabilities) -> Vec<&'a Offered> {
    let way = case.context.outline.as_ref().and_then(|outline| outline.way(&case.layout));
    let calls = way.map_or(&[][..], |way| &way.operations);
    backend.options.iter().filter(|option| !option.stored_only && calls.contains(&option.operation)).collect()
}

/// More random layouts, where those are quick and what was asked for.
pub fn variations<'a>(
    models: &'a Models<'a>,
    job: &mut Job<'_>,
    source: &str,
    part: Part,
) -> Result<Variations<'a>> {
    let (model, backend, plan) = (model_of(models, source), backend_of(job), models.plan);
    let was_judged = job.ledger().base.models.get(source).is_some_and(|it| it.status != ModelStatus::Skipped);
    let is_free = was_judged && !model.full_size && plan.map.is_none() && !plan.planned && !plan.only_edits;
    let outline = is_free.then(|| open::open(&mut job.worker, &model)).transpose()?.and_then(|it| it.ok());
    let mut dice = Dice::new(plan.seed).with(source).with(&format!("variations of {part:?}"));
    let mut left = 0..models.search.cases.unwrap_or(MOST_VARIATIONS);
    Ok(Box::new(move |_| {
        let chooser = Chooser { models, model: &model, outline: outline.as_ref()?, backend: &backend };
        left.find_map(|_| chooser.random(&mut dice)).map(|(_, case)| case.into())
    }))
}
