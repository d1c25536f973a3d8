//! Which layouts, options and faults a model gets.

use std::{path::Path, sync::Arc};

use offcheck_protocol::{
    Chosen, Device, Offered,
    real::{Model, Outline},
};

use super::Models;
use crate::{
    case::{
        Capabilities, FaultKind, Tag,
        real::{Context, FORWARD, RealCase},
    },
    commands::run::{campaign::Variations, job::Job},
    report::ModelStatus,
    source::layouts::{self, Named},
    support::{
        dice::Dice,
        error::{Error, Result},
    },
    worker::execute::real::open,
};

/// The layouts that the seed chooses for a model that the user named, unless `--cases` says otherwise.
const RANDOM_LAYOUTS: usize = 4;
/// The percentage of the adapter's options that such a layout sets.
const RANDOM_OPTIONS: usize = 25;
/// About as many as it has layouts.
const MOST_VARIATIONS: u64 = 16;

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
    Model { source: source.to_owned(), full_size: models.search.full_size, ..Model::default() }
}

/// Each with the steps that its way has.
pub fn cases_for(
    models: &Models<'_>,
    (model, named): (&Model, bool),
    outline: &Arc<Outline>,
    backend: &Capabilities,
) -> Result<Vec<(Named, RealCase)>> {
    let Models { search, plan } = models;
    let with_case = |named: Named| (named.clone(), case_of(model, &named, outline));
    if let Some(map) = &plan.map {
        return match layouts::misfit(map, outline) {
            Some(problem) => Err(Error::Usage(format!("--map does not fit {}: {problem}", model.source))),
            None => Ok(layouts::given(outline, map).into_iter().map(with_case).collect()),
        };
    }
    let mut all = layouts::fixed(outline, backend.accelerators > 0);
    let few = !named || search.full_size || (plan.only_edits && search.surgery.is_none());
    // Without --model, the model is the sample, and --cases counts trees.
    let cases = search.cases.filter(|_| !search.model.is_empty());
    all.retain(|it| it.core || !few || cases.is_some() || (named && it.layout.relative));
    // The user's own way comes first.
    let is_relative = Path::new(&model.source).is_relative() && Path::new(&model.source).is_dir();
    all.sort_by_key(|it| !(is_relative && it.layout.relative));
    let usual = all.len() + if few { 0 } else { RANDOM_LAYOUTS };
    let wanted = cases.map_or(usual, |cases| cases.min(10_000) as usize);
    let mut dice = Dice::new(plan.seed).with(&model.source);
    let random = std::iter::from_fn(|| random(model, outline, backend, &mut dice));
    Ok(all.into_iter().map(with_case).chain(random).take(wanted).collect())
}

fn case_of(model: &Model, named: &Named, outline: &Arc<Outline>) -> RealCase {
    let way = outline.ways.iter().find(|way| way.name == named.layout.way);
    let decoding = ["decode", "generate"].into_iter().filter(|_| outline.decodes);
    let own = way.into_iter().flat_map(|way| &way.steps).map(String::as_str);
    RealCase {
        model: Model { recipe: outline.recipe.clone(), ..model.clone() },
        layout: named.layout.clone(),
        steps: [FORWARD, FORWARD].into_iter().chain(decoding).chain(own).map(str::to_owned).collect(),
        context: Context {
            outline: Some(outline.clone()),
            column: Some(named.name.clone()),
            ..Context::default()
        },
        ..RealCase::default()
    }
}

fn random(
    model: &Model,
    outline: &Arc<Outline>,
    backend: &Capabilities,
    dice: &mut Dice,
) -> Option<(Named, RealCase)> {
    let named = layouts::random(outline, backend.accelerators > 0, dice)?;
    let mut case = case_of(model, &named, outline);
    for option in options_of(&case, backend) {
        let value = dice.pick(&option.values).filter(|_| dice.percent(RANDOM_OPTIONS));
        case.options.extend(value.map(|value| (option.name.clone(), value.clone())));
    }
    Some((named, case))
}

/// The adapter's options for the calls of a case's way.
fn options_of<'a>(case: &RealCase, backend: &'a Capabilities) -> Vec<&'a Offered> {
    let ways = case.context.outline.iter().flat_map(|outline| &outline.ways);
    let calls =
        Vec::from_iter(ways.filter(|way| way.name == case.layout.way).flat_map(|way| &way.operations));
    backend
        .options
        .iter()
        .filter(|option| !option.stored_only && calls.contains(&&option.operation))
        .collect()
}

/// A case that has held, with each value of each option, with all the options for streams, and with each fault.
pub fn stresses(held: &RealCase, backend: &Capabilities) -> Vec<RealCase> {
    let in_column = |column: String| RealCase {
        context: Context { column: Some(column), ..held.context.clone() },
        ..held.clone()
    };
    let offered = options_of(held, backend);
    let each = offered
        .iter()
        .flat_map(|it| it.values.iter().map(|value| Chosen::from([(it.name.clone(), value.clone())])));
    let streams = Chosen::from_iter(
        offered.iter().filter(|it| it.for_streams).map(|it| (it.name.clone(), it.values[0].clone())),
    );
    let mut chosen = Vec::new();
    for options in each.chain([streams]).filter(|it| !it.is_empty()) {
        chosen.extend((!chosen.contains(&options)).then_some(options));
    }
    let with_options =
        chosen.into_iter().map(|options| RealCase { options, ..in_column("with options".into()) });
    let can_strike = |kind: &FaultKind| {
        backend.allows(kind.feature()) && (*kind == FaultKind::Forward || held.layout.device != Device::Cpu)
    };
    // The first forward may change a model for good.
    let with_fault = |kind| RealCase {
        fault: Some(kind),
        steps: vec![FORWARD.into(); 2],
        ..in_column("with faults".into())
    };
    with_options
        .chain([FaultKind::Forward, FaultKind::OutOfMemory].into_iter().filter(can_strike).map(with_fault))
        .collect()
}

/// More random layouts, where those are quick and what was asked for.
pub fn variations(models: &Models<'_>, job: &mut Job<'_>, source: &str) -> Result<Variations<'static>> {
    let (model, backend) = (model_of(models, source), backend_of(job));
    let was_judged = job.ledger().base.models.get(source).is_some_and(|it| it.status != ModelStatus::Skipped);
    let is_free = was_judged && !model.full_size && models.plan.map.is_none() && !models.plan.only_edits;
    let outline = is_free.then(|| open::open(&mut job.worker, &model)).transpose()?.and_then(|it| it.ok());
    let mut dice = Dice::new(models.plan.seed).with(source).with("variations");
    let mut left = 0..models.search.cases.unwrap_or(MOST_VARIATIONS);
    Ok(Box::new(move |_| {
        Some(random(&model, left.next().and(outline.as_ref())?, &backend, &mut dice)?.1.into())
    }))
}
