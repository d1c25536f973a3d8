//! One real model's share of a run: its layouts, and the steps in each.

use std::collections::BTreeSet;

use offcheck_protocol::{
    Clause, DType, Device,
    real::{self, Layout, Look, Outline},
};

use super::{Survey, causes::Causes, choice::layouts_for};
use crate::{
    case::{
        Case, Tags,
        real::{FORWARD, Purpose, REMOVE, RealCase, SURGERY},
    },
    oracle::evidence::Fact,
    report::{Model, ModelStatus, Outcome},
    support::{
        error::{Error, Result},
        interrupt,
    },
    worker::{
        Worker,
        execute::{self, Trial, real::open},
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
    let mut visit =
        Visit { causes, result: Model::default(), impossible: BTreeSet::new(), judged_edit: false };
    let stop = match visit.layouts(is_over) {
        Err(Error::Usage(problem)) if !named => Some(problem),
        Err(Error::Backend(problem)) => {
            survey.ledger().base.errors.push(format!("{source}: {problem}"));
            Some("the adapter is not working".into())
        }
        stop => stop?,
    };
    let Visit { mut result, judged_edit, .. } = visit;
    let unedited = survey.search.surgery.is_some() && !judged_edit;
    let stop = stop.or_else(|| unedited.then(|| "in no layout could the edit be judged".to_owned()));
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

struct Visit<'a> {
    causes: Causes<'a>,
    result: Model,
    /// The steps that the twin cannot take, each on a device and in a dtype.
    impossible: BTreeSet<(String, Device, String)>,
    judged_edit: bool,
}

/// Why a model is left before its last layout.
type Stop = Option<String>;

impl Visit<'_> {
    fn layouts(&mut self, is_over: &dyn Fn() -> bool) -> Result<Stop> {
        let (survey, source) = (self.causes.survey, self.causes.source.to_owned());
        let mut model = real::Model { source, full_size: survey.search.full_size, ..Default::default() };
        let outline = match open::open(self.causes.worker, &model)? {
            Ok(outline) => outline,
            Err(stop) => return Ok(Some(stop.to_string())),
        };
        model.recipe = Some(outline.recipe.clone());
        self.result.architecture = Some(outline.architecture.clone());
        let chosen = layouts_for(&self.causes, &outline)?;
        let Some(first) = chosen.first() else {
            return Ok(Some("the backend has no way to offload a model of its kind: try accelerate".into()));
        };
        if let Some(stop) = self.check_surgery(&model, &first.layout.way)? {
            return Ok(Some(stop));
        }
        for (index, named) in chosen.iter().enumerate().filter(|(index, _)| survey.has_layout(*index)) {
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
            let edits = survey.search.surgery.is_some()
                || if self.causes.named && !model.full_size { named.core } else { index == 0 };
            if let Some(stop) = self.layout(&named.name, case, &outline, edits)? {
                return Ok(Some(stop));
            }
        }
        self.causes.check_witnesses().map(|()| None)
    }

    /// An edit that fails on the twin, or changes nothing there, gets no verdict.
    fn check_surgery(&mut self, model: &real::Model, way: &str) -> Result<Stop> {
        let Some(surgery) = self.causes.survey.search.surgery.clone() else { return Ok(None) };
        let layout = Layout { way: way.to_owned(), ..Layout::default() };
        let mut sights = Vec::new();
        for steps in [&[FORWARD][..], &[SURGERY, FORWARD]] {
            let steps = steps.iter().map(ToString::to_string).collect();
            let case = RealCase {
                model: model.clone(),
                layout: layout.clone(),
                surgery: Some(surgery.clone()),
                steps,
            };
            let look = |_| Look { slots: true, values: true, closely: false };
            let mut seen = match open::walk(self.causes.worker, &case, true, look)? {
                Ok(seen) => seen,
                Err(stop) => return Ok(Some(stop.to_string())),
            };
            if let Some(why) = execute::real::twin_failure(&case, &seen) {
                return Ok(Some(why));
            }
            sights.extend(seen.pop().map(|last| (last.output, last.slots)));
        }
        Ok((sights[0] == sights[1]).then(|| "the edit changes nothing on the twin".to_owned()))
    }

    /// Edits come last, and without the steps that fail unedited, so that what breaks then is their doing.
    fn layout(&mut self, name: &str, case: RealCase, outline: &Outline, edits: bool) -> Result<Stop> {
        let survey = self.causes.survey;
        let way = outline.ways.iter().find(|way| way.name == case.layout.way);
        let own = way.map_or(&[][..], |way| &way.steps).iter().map(String::as_str);
        let decoding = ["decode", "generate"].into_iter().filter(|_| outline.decodes);
        let steps: Vec<_> = match &survey.search.surgery {
            Some(_) => [FORWARD, FORWARD].into_iter().chain(own.filter(|step| *step != REMOVE)).collect(),
            None => [FORWARD, FORWARD].into_iter().chain(decoding).chain(own).collect(),
        };
        let mut steps: Vec<_> = steps.into_iter().map(str::to_owned).collect();
        let judged = survey.search.surgery.is_none();
        let mut runs = false;
        while !runs {
            let (ran, trial) = self.run(RealCase { steps, ..case.clone() })?;
            if let Some(stop) = self.note(name, &ran, &trial, judged)? {
                return Ok(Some(stop));
            }
            let broken = trial.failure.as_ref().map(|failure| failure.step).or(trial.cut_at);
            steps = ran.steps.clone();
            match broken {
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
        for chain in self.edits().into_iter().filter(|_| edits) {
            let surgery = survey.search.surgery.clone();
            let (ran, trial) =
                self.run(RealCase { steps: [chain, steps.clone()].concat(), surgery, ..case.clone() })?;
            if let Some(stop) = self.note(name, &ran, &trial, true)? {
                return Ok(Some(stop));
            }
            self.judged_edit |= trial.declined.is_none();
        }
        Ok(None)
    }

    /// The user's edit, or else each of the adapter's own steps after those that it needs.
    fn edits(&self) -> Vec<Vec<String>> {
        let Survey { search, plan, .. } = self.causes.survey;
        if search.surgery.is_some() {
            return vec![vec![SURGERY.to_owned()]];
        }
        let before = |name: &String| plan.own_steps.iter().find(|step| step.name == *name)?.after.clone();
        let chain = |name: &String| {
            Vec::from_iter(std::iter::successors(Some(name.clone()), before)).into_iter().rev().collect()
        };
        let wanted = plan.own_steps.iter().filter(|step| step.promised || self.causes.named);
        wanted.map(|step| chain(&step.name)).collect()
    }

    /// Runs a case without the steps that the twin cannot take, and returns it as it ran.
    fn run(&mut self, mut case: RealCase) -> Result<(RealCase, Trial)> {
        let setting =
            |step: &str, layout: &Layout| (step.to_owned(), layout.device, layout.dtype.to_string());
        let edited = case.last_edit(case.steps.len()).is_some();
        loop {
            let layout = &case.layout;
            case.steps.retain(|step| !self.impossible.contains(&setting(step, layout)));
            let trial = execute::run(self.causes.worker, &Case::from(case.clone()))?;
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

    /// With `shown`, the case has its cell in the table. One that only prepares for an edit has none.
    fn note(&mut self, layout: &str, case: &RealCase, trial: &Trial, shown: bool) -> Result<Stop> {
        let edit = case.last_edit(case.steps.len()).map(|step| case.name(step));
        let column = edit.filter(|edit| *edit != SURGERY).map_or(layout.to_owned(), column_of);
        if let Some(why) = &trial.declined {
            let plainest =
                edit.is_none() && (case.layout.device, case.layout.dtype) == (Device::Cpu, DType::F32);
            if trial.stopped || (plainest && trial.twin_failed && !case.model.retie) {
                return Ok(Some(why.clone()));
            }
            let what = edit.filter(|_| trial.twin_failed).unwrap_or(layout);
            self.result.untested.entry(what.to_owned()).or_insert(why.clone());
            self.result.note(&column, Outcome::Unjudged);
            return Ok(None);
        }
        self.causes.survey.ledger().count(&Case::from(case.clone()), &Tags::default(), trial);
        self.result.untested.extend(trial.caveat.clone().map(|caveat| ("bit for bit".to_owned(), caveat)));
        let broken = trial.failure.as_ref().or(trial.advisories.first());
        case.steps
            .iter()
            .take(broken.map_or(usize::MAX, |it| it.step))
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
                shown.then(|| self.result.note(&column, outcome));
            } else {
                self.result.note(&column, Outcome::Unjudged);
                self.result
                    .untested
                    .insert(layout.to_owned(), "it failed once, and not in a fresh process".into());
            }
            return Ok(None);
        };
        if shown {
            self.result.note(&column, outcome);
            self.result.reason.get_or_insert(cause);
        } else if broken.is_some_and(|it| it.step == 0 || case.name(it.step) == FORWARD) {
            self.result.untested.insert(layout.to_owned(), format!("it fails without the edit too: {cause}"));
        }
        Ok(None)
    }
}

/// Each of the adapter's own steps has a column, for all the layouts that it was taken in.
pub fn column_of(step: &str) -> String {
    format!("then {step}")
}
