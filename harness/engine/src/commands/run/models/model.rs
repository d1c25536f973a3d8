//! One real model's share of a run: its layouts, and the steps in each.

use std::collections::BTreeSet;

use offcheck_protocol::{
    Clause, DType, Device,
    real::{self, Layout, Outline},
};

use super::{Survey, causes::Causes, choice::layouts_for};
use crate::{
    case::{
        Case, Tags,
        real::{FORWARD, Purpose, RealCase, SURGERY},
    },
    oracle::evidence::Fact,
    report::{Model, ModelStatus, Outcome},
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

/// Tests a model in a process of its own. What keeps it from a verdict is its reason, unless that is bad input.
pub fn examine(
    survey: &Survey<'_>,
    worker: &mut Worker,
    source: &str,
    named: bool,
    is_over: &dyn Fn() -> bool,
) -> Result<Model> {
    if worker.declaration.forks {
        worker.refresh()?;
    }
    let causes = survey.causes(worker, source, named);
    let mut visit = Visit {
        causes,
        result: Model::default(),
        impossible: BTreeSet::new(),
        judged_edit: false,
        dtype: DType::F32,
    };
    let stop = match visit.layouts(is_over) {
        Err(Error::Usage(problem)) if !named => Some(problem),
        Err(Error::Backend(problem)) => {
            survey.ledger().base.errors.push(format!("{source}: {problem}"));
            Some("the adapter is not working".into())
        }
        stop => stop?,
    };
    let Visit { mut result, judged_edit, .. } = visit;
    let unedited = survey.plan.only_edits && !judged_edit;
    let why = result.untested.values().next().map_or(String::new(), |why| format!(": {why}"));
    let stop = stop.or_else(|| unedited.then(|| format!("in no layout could an edit be judged{why}")));
    let worst = result.layouts.values().copied().max();
    result.status = match worst {
        Some(Outcome::Raises | Outcome::Wrong | Outcome::Lost) if !unedited => ModelStatus::Violated,
        Some(_) if stop.is_none() && result.layouts.values().any(|it| *it != Outcome::Unjudged) => {
            ModelStatus::Held
        }
        _ => ModelStatus::Skipped,
    };
    result.reason = match result.status {
        ModelStatus::Skipped => {
            stop.or_else(|| result.untested.values().next().cloned()).or(Some("no layout fell to it".into()))
        }
        _ => result.reason.or(stop),
    };
    Ok(result)
}

pub struct Visit<'a> {
    pub causes: Causes<'a>,
    result: Model,
    /// The steps that the twin cannot take, each on a device and in a dtype.
    impossible: BTreeSet<(String, Device, String)>,
    pub judged_edit: bool,
    /// The model's own.
    pub dtype: DType,
}

/// Why a model is left before its last layout.
pub type Stop = Option<String>;

impl Visit<'_> {
    fn layouts(&mut self, is_over: &dyn Fn() -> bool) -> Result<Stop> {
        let (survey, source) = (self.causes.survey, self.causes.source.to_owned());
        let mut model = real::Model { source, full_size: survey.search.full_size, ..Default::default() };
        let outline = match open::open(self.causes.worker, &model)? {
            Ok(outline) => outline,
            Err(stop) => return Ok(Some(stop.to_string())),
        };
        model.recipe.clone_from(&outline.recipe);
        self.dtype = outline.dtype;
        self.result.architecture = Some(outline.architecture.clone());
        let chosen = layouts_for(&self.causes, &outline)?;
        let Some(first) = chosen.first() else {
            return Ok(Some("the backend loads only what a checkpoint keeps whole, or cannot offload this kind of model: try accelerate".into()));
        };
        if let Some(stop) = self.check_surgery(&model, &first.layout.way)? {
            return Ok(Some(stop));
        }
        let first_plain = chosen.iter().position(|it| !it.layout.relative).unwrap_or(0);
        for (index, named) in
            chosen.iter().enumerate().filter(|(index, _)| survey.has_layout(*index, chosen.len()))
        {
            interrupt::check()?;
            if is_over() {
                self.result.untested.insert(named.name.clone(), "the run ended before its turn".into());
                continue;
            }
            let mut case =
                RealCase { model: model.clone(), layout: named.layout.clone(), ..RealCase::default() };
            if named.retie {
                case.model = real::Model { retie: true, recipe: None, ..model.clone() };
                // Its ties, and so its maps, are not those of the other form.
                let Ok(other) = open::open(self.causes.worker, &case.model)? else { continue };
                let Some(again) = layouts_for(&self.causes, &other)?.into_iter().find(|it| it.retie) else {
                    continue;
                };
                case.layout = again.layout;
            }
            // With every architecture, or real weights, there is time for the adapter's own steps in one layout.
            let is_quick = self.causes.named && !model.full_size;
            let edits = survey.search.surgery.is_some()
                || index == first_plain
                || named.layout.relative
                || (is_quick && (named.core || survey.plan.only_edits));
            if survey.plan.only_edits && !edits {
                continue;
            }
            if let Some(stop) = self.layout(&named.name, case, &outline, edits)? {
                return Ok(Some(stop));
            }
        }
        self.causes.check_witnesses().map(|()| None)
    }

    /// Edits come last, and without the steps that fail unedited, so that what breaks then is their doing.
    fn layout(&mut self, name: &str, case: RealCase, outline: &Outline, edits: bool) -> Result<Stop> {
        let survey = self.causes.survey;
        let way = outline.ways.iter().find(|way| way.name == case.layout.way);
        let own = way.map_or(&[][..], |way| &way.steps).iter().map(String::as_str);
        let decoding = ["decode", "generate"].into_iter().filter(|_| outline.decodes);
        let judged = !survey.plan.only_edits;
        let steps = [FORWARD, FORWARD].into_iter().chain(decoding).chain(own);
        let steps = steps.filter(|step| judged || *step == FORWARD || Purpose::of(step) == Purpose::Save);
        let mut steps: Vec<_> = steps.map(str::to_owned).collect();
        let mut runs = false;
        while !runs {
            let (ran, trial) = self.run(RealCase { steps, ..case.clone() })?;
            if let Some(stop) = self.note(name, &ran, &trial, judged)? {
                return Ok(Some(stop));
            }
            let broken = trial.failure.as_ref().map(|failure| failure.step).or(trial.cut_at);
            steps = ran.steps.clone();
            match broken {
                // It holds only with its blocks loaded whole, under which no edit is promised to work.
                None if trial.advisories.iter().any(|it| ran.name(it.step) == FORWARD) => return Ok(None),
                None => runs = true,
                // One step that fails must not hide those after it.
                Some(step) if step > 0 && ran.name(step) != FORWARD => {
                    steps.remove(step - 1);
                    runs = step > steps.len();
                }
                Some(_) => {
                    self.result.note(name, Outcome::Unjudged);
                    return Ok(None);
                }
            }
        }
        steps.retain(|step| step == FORWARD || Purpose::of(step) == Purpose::Save);
        if edits { self.edit(name, &RealCase { steps, ..case }) } else { Ok(None) }
    }

    /// Runs a case without the steps that the twin cannot take, and returns it as it ran.
    pub fn run(&mut self, mut case: RealCase) -> Result<(RealCase, Trial)> {
        let setting =
            |step: &str, layout: &Layout| (step.to_owned(), layout.device, layout.dtype.to_string());
        let edited = case.last_edit(case.steps.len()).is_some();
        loop {
            let layout = &case.layout;
            case.steps.retain(|step| !self.impossible.contains(&setting(step, layout)));
            let trial = watch::run(self.causes.worker, &Case::from(case.clone()))?;
            let optional = |step: &usize| {
                *step > 0 && case.name(*step) != FORWARD && case.purpose(*step) != Purpose::Edit
            };
            let Some((step, why)) = trial.cut_at.filter(optional).zip(trial.declined.clone()) else {
                return Ok((case, trial));
            };
            let name = case.steps.remove(step - 1);
            self.result
                .untested
                .entry(if edited { format!("{name} after an edit") } else { name.clone() })
                .or_insert(why);
            if !edited {
                self.impossible.insert(setting(&name, &case.layout));
            }
        }
    }

    /// A case that is not `shown` only prepares for an edit: it has no cell in the table, and is no finding.
    pub fn note(&mut self, layout: &str, case: &RealCase, trial: &Trial, shown: bool) -> Result<Stop> {
        let edit = case.last_edit(case.steps.len()).map(|step| case.name(step));
        let column = edit.filter(|edit| *edit != SURGERY).map_or(layout.to_owned(), column_of);
        if let Some(why) = &trial.declined {
            let plainest =
                edit.is_none() && (case.layout.device, case.layout.dtype) == (Device::Cpu, self.dtype);
            if trial.stopped || (plainest && trial.twin_failed && !case.model.retie) {
                return Ok(Some(why.clone()));
            }
            let what = edit.filter(|_| trial.twin_failed).unwrap_or(layout);
            self.result.untested.entry(what.to_owned()).or_insert(why.clone());
            self.result.note(&column, Outcome::Unjudged);
            return Ok(None);
        }
        let broken = trial.failure.as_ref().or(trial.advisories.first());
        if let Some(broken) = broken.filter(|_| !shown) {
            let why = format!("it fails without any edit too: {}", broken.key().unwrap_or_default());
            let what = if broken.step == 0 {
                layout.to_owned()
            } else {
                format!("{} in {layout}", case.name(broken.step))
            };
            self.result.untested.insert(what, why);
            return Ok(None);
        }
        self.causes.survey.ledger().count(&Case::from(case.clone()), &Tags::default(), trial);
        if let Some(edit) = edit.filter(|edit| trial.idle_edit && *edit != SURGERY) {
            let why = "it changes no tensor of the twin, so it was only seen to do no harm";
            self.result.untested.insert(edit.to_owned(), why.into());
        }
        if !shown {
            return Ok(None);
        }
        case.steps
            .iter()
            .take(trial.failure.as_ref().map(|it| it.step).or(trial.cut_at).unwrap_or(usize::MAX))
            .for_each(|step| self.result.took(step));
        let outcome = match &trial.failure {
            _ if !trial.advisories.is_empty() => Outcome::Advisory,
            None => Outcome::Held,
            Some(failure) if failure.raised.is_some() || failure.breaks(Clause::ValidNoCrash) => {
                Outcome::Raises
            }
            Some(failure)
                if edit.is_some() && failure.breaches.iter().any(|(_, it)| it.observed == Fact::Unedited) =>
            {
                Outcome::Lost
            }
            Some(_) => Outcome::Wrong,
        };
        let Some(cause) = self.causes.weigh(layout, case, trial)? else {
            if outcome == Outcome::Held || outcome == Outcome::Advisory {
                self.result.note(&column, outcome);
            } else {
                self.result.note(&column, Outcome::Unjudged);
                self.result
                    .untested
                    .insert(layout.to_owned(), "it failed once, and not in a fresh process".into());
            }
            return Ok(None);
        };
        self.result.note(&column, outcome);
        self.result.reason.get_or_insert(cause);
        Ok(None)
    }
}

/// Each of the adapter's own steps has a column, for all the layouts that it was taken in.
pub fn column_of(step: &str) -> String {
    format!("then {step}")
}
