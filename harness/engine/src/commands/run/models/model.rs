//! One real model's turn: its layouts, and the steps in each.

use std::collections::BTreeSet;

use offcheck_protocol::{Clause, DType, Device, real::Layout};

use super::{Models, TOO_LATE, choice};
use crate::{
    case::{
        Case,
        real::{FORWARD, Purpose, RealCase, SURGERY},
    },
    commands::run::{
        campaign::Source,
        job::{Job, Tally},
    },
    oracle::evidence::Fact,
    report::{Model, ModelStatus, Outcome},
    support::{
        error::{Error, Result},
        interrupt,
    },
    worker::execute::{Decline, Trial, real::open},
};

/// Tests a model in a process of its own. What keeps it from a verdict is its reason, unless that is bad input.
pub fn examine(models: &Models<'_>, job: &mut Job<'_>, source: &str, named: bool) -> Result<Model> {
    job.start_afresh()?;
    let (result, impossible) = Default::default();
    let mut visit =
        Visit { models, job, source, named, result, impossible, judged: false, dtype: DType::F32 };
    let ending = match visit.layouts() {
        Err(Error::Usage(problem)) if !named => visit.unbuilt(problem),
        ending => ending,
    };
    let Visit { mut result, judged, .. } = visit;
    let stop = match ending {
        // That is an error by itself.
        Err(Error::Backend(problem)) if named => Some(problem),
        Err(Error::Backend(problem)) => {
            job.outlive::<()>(Err(Error::Backend(format!("{source}: {problem}"))), None)?;
            problem.lines().next().map(str::to_owned)
        }
        stop => stop?,
    };
    let why = result.untested.values().next().map_or("no layout fell to it", String::as_str);
    let lead = if models.plan.only_edits { "in no layout could an edit be judged: " } else { "" };
    result.reason = stop.or_else(|| (!judged).then(|| format!("{lead}{why}")));
    // The report marks it as violated if a finding lists it.
    result.status = if result.reason.is_none() { ModelStatus::Held } else { ModelStatus::Skipped };
    Ok(result)
}

pub struct Visit<'a, 'j> {
    pub models: &'a Models<'a>,
    pub job: &'a mut Job<'j>,
    source: &'a str,
    pub named: bool,
    result: Model,
    /// The steps that the twin cannot take, each on a device and in a dtype.
    impossible: BTreeSet<(String, Device, String)>,
    /// Whether any case has answered the user's question.
    judged: bool,
    /// The model's own.
    pub dtype: DType,
}

/// Why a model is left before its last layout.
pub type Stop = Option<String>;

impl Visit<'_, '_> {
    fn layouts(&mut self) -> Result<Stop> {
        let (models, backend) = (self.models, choice::backend_of(self.job));
        let model = choice::model_of(models, self.source);
        let outline = match open::open(&mut self.job.worker, &model)? {
            Ok(outline) => outline,
            Err(stop) => return self.unbuilt(stop.to_string()),
        };
        (self.dtype, self.result.architecture) = (outline.dtype, Some(outline.architecture.clone()));
        let mut chosen = Vec::from_iter(
            choice::cases_for(models, (&model, self.named), &outline, &backend)?.into_iter().enumerate(),
        );
        let Some((_, (_, first))) = chosen.first() else {
            return Ok(Some("the backend loads only what a checkpoint keeps whole, or cannot offload this kind of model: try accelerate".into()));
        };
        if let Some(stop) = self.check_surgery(first)? {
            return Ok(Some(stop));
        }
        let first_plain = chosen.iter().position(|(_, (it, _))| !it.layout.relative).unwrap_or(0);
        // With every architecture, or real weights, there is time for the adapter's own steps in one layout.
        let is_quick = self.named && !model.full_size;
        let is_thorough =
            is_quick && !models.plan.only_edits && models.search.cases.is_none_or(|it| it >= 10);
        let is_mine = |index: usize| models.is_shared_out() || models.has(index);
        let mut stressed = BTreeSet::new();
        // A shard must have a verdict, so it goes on to the layouts of others until it has one.
        chosen.sort_by_key(|(index, _)| !is_mine(*index));
        for (index, (named, mut case)) in chosen {
            interrupt::check()?;
            if !is_mine(index) && self.judged {
                break;
            } else if self.job.is_over() {
                self.result.untested.insert(named.name, TOO_LATE.into());
                continue;
            }
            if named.retie {
                // Its ties, and so its maps, are not those of the other form.
                let model = offcheck_protocol::real::Model { retie: true, ..model.clone() };
                let Ok(other) = open::open(&mut self.job.worker, &model)? else { continue };
                let cases = choice::cases_for(models, (&model, self.named), &other, &backend)?;
                let Some((_, again)) = cases.into_iter().find(|(it, _)| it.retie) else { continue };
                case = again;
            }
            let edits = models.search.surgery.is_some()
                || index == first_plain
                || named.layout.relative
                || (is_quick && (named.core || models.plan.only_edits));
            if models.plan.only_edits && !edits {
                continue;
            }
            let mut held = match self.unedited(case)? {
                Ok(held) => held,
                Err(None) => continue,
                Err(stop) => return Ok(stop),
            };
            let on_best_device = held.layout.device != Device::Cpu || backend.accelerators == 0;
            let stresses = is_thorough && on_best_device && stressed.insert(held.layout.way.clone());
            for case in stresses.then(|| choice::stresses(&held, &backend)).into_iter().flatten() {
                let (ran, trial) = self.run(case)?;
                self.note(&ran, &trial)?;
            }
            held.steps.retain(|step| matches!(Purpose::of(step), Purpose::Run | Purpose::Save));
            if let Some(stop) = edits.then(|| self.edit(&held)).transpose()?.flatten() {
                return Ok(Some(stop));
            }
        }
        if is_mine(0) {
            self.job.check_witnesses_of(self.source)?;
        }
        Ok(None)
    }

    /// It is a regression if a baseline can build and judge the model.
    fn unbuilt(&mut self, why: String) -> Result<Stop> {
        let Some(baseline) = self.job.baselines.chosen.clone() else { return Ok(Some(why)) };
        let model = choice::model_of(self.models, self.source);
        let theirs = open::open(&mut *baseline.worker()?, &model);
        if let Ok(Ok(outline)) = theirs {
            let cases =
                choice::cases_for(self.models, (&model, false), &outline, &self.job.worker.capabilities)?;
            for (_, case) in cases.into_iter().take(2) {
                baseline.check_decline(&case.up_to(1).into(), &why)?;
            }
        }
        Ok(Some(why))
    }

    /// Returns the case with the steps that hold, so that what breaks with more is due to that.
    fn unedited(&mut self, mut case: RealCase) -> Result<std::result::Result<RealCase, Stop>> {
        let only_edits = self.models.plan.only_edits;
        case.steps.retain(|step| !only_edits || matches!(Purpose::of(step), Purpose::Run | Purpose::Save));
        loop {
            let (ran, trial) = self.run(case)?;
            let stop =
                if only_edits { self.note_preparation(&ran, &trial) } else { self.note(&ran, &trial) }?;
            case = ran;
            match trial.failure.as_ref().map(|failure| failure.step).or(trial.cut_at) {
                _ if stop.is_some() => return Ok(Err(stop)),
                // It holds only with its blocks loaded whole, under which nothing more is promised to work.
                None if trial
                    .advisories
                    .iter()
                    .any(|it| it.unpromised.is_some() && case.name(it.step) == FORWARD) =>
                {
                    return Ok(Err(None));
                }
                None => return Ok(Ok(case)),
                // One step that fails must not hide those after it.
                Some(step) if step > 0 && case.name(step) != FORWARD => {
                    case.steps.remove(step - 1);
                    if step > case.steps.len() {
                        return Ok(Ok(case));
                    }
                }
                Some(_) => return Ok(Err(None)),
            }
        }
    }

    /// Runs a case without the steps that the twin cannot take, and returns it as it ran.
    pub fn run(&mut self, mut case: RealCase) -> Result<(RealCase, Trial)> {
        let setting =
            |step: &str, layout: &Layout| (step.to_owned(), layout.device, layout.dtype.to_string());
        let is_plain = case.last_edit(case.steps.len()).is_none() && case.options.is_empty();
        loop {
            let layout = &case.layout;
            case.steps.retain(|step| !self.impossible.contains(&setting(step, layout)));
            let trial = self.job.run(&Case::from(case.clone()))?;
            let optional = |step: &usize| {
                *step > 0 && case.name(*step) != FORWARD && case.purpose(*step) != Purpose::Edit
            };
            let Some((step, why)) = trial.cut_at.filter(optional).zip(trial.declined.clone()) else {
                return Ok((case, trial));
            };
            if let Some(baseline) =
                self.job.baselines.chosen.as_ref().filter(|_| trial.declined_by == Decline::Adapter)
            {
                baseline.check_decline(&case.up_to(step).into(), &why)?;
            }
            let name = case.steps.remove(step - 1);
            let what = if case.last_edit(step - 1).is_some() {
                format!("{name} after an edit")
            } else {
                name.clone()
            };
            self.result.untested.entry(what).or_insert(why);
            if is_plain {
                self.impossible.insert(setting(&name, &case.layout));
            }
        }
    }

    /// A case that only prepares for an edit is in no tally, and is no finding.
    fn note_preparation(&mut self, case: &RealCase, trial: &Trial) -> Result<Stop> {
        let layout = case.context.column.as_deref().unwrap_or_default();
        if let Some(broken) = trial.broken() {
            let why = format!("it fails without any edit too: {}", broken.place().unwrap_or_default());
            let step =
                if broken.step == 0 { String::new() } else { format!("{} in ", case.name(broken.step)) };
            self.result.untested.insert(format!("{step}{layout}"), why);
            if broken.step == 0 || case.name(broken.step) == FORWARD {
                self.result.note(layout, Outcome::Unjudged);
            }
        }
        if trial.declined.is_some() { self.note(case, trial) } else { Ok(None) }
    }

    /// Hands a case that has run to the job, and enters it in the model's row of the table.
    pub fn note(&mut self, case: &RealCase, trial: &Trial) -> Result<Stop> {
        let (whole, layout) = (Case::from(case.clone()), case.context.column.as_deref().unwrap_or_default());
        let edit = case.last_edit(case.steps.len()).map(|step| case.name(step));
        let column = edit.filter(|edit| *edit != SURGERY).map_or(layout.to_owned(), column_of);
        self.job.judge(&whole, trial, Tally::Case(&case.tags()))?;
        if let Some(why) = &trial.declined {
            let plainest =
                edit.is_none() && (case.layout.device, case.layout.dtype) == (Device::Cpu, self.dtype);
            let stops = match trial.declined_by {
                Decline::Twin => plainest && !case.model.retie,
                Decline::Unsteady => edit.is_none_or(|edit| edit == SURGERY),
                by => by == Decline::Model,
            };
            let what = edit.filter(|_| matches!(trial.declined_by, Decline::Twin | Decline::Unsteady));
            if !stops {
                self.result.untested.entry(what.unwrap_or(layout).to_owned()).or_insert(why.clone());
                self.result.note(&column, Outcome::Unjudged);
            }
            return Ok(stops.then(|| why.clone()));
        }
        // With every architecture, running all that passes on the baseline too would double the time.
        if self.named {
            self.job.look_for_fix(&whole, trial, None)?;
        }
        self.result.untested.extend(trial.untested.clone());
        let taken = trial.failure.as_ref().map(|it| it.step).or(trial.cut_at).unwrap_or(usize::MAX);
        case.steps.iter().take(taken).for_each(|step| self.result.took(step));
        let outcome = match &trial.failure {
            None if trial.advisories.is_empty() => Outcome::Held,
            None => Outcome::Advisory,
            Some(_) if self.job.was_fluke => {
                self.result
                    .untested
                    .insert(layout.to_owned(), "it failed once, and not in a fresh process".into());
                Outcome::Unjudged
            }
            Some(it)
                if it.raised.is_some()
                    || it.breaks(Clause::ValidNoCrash)
                    || it.breaks(Clause::ValidNoHang) =>
            {
                Outcome::Raises
            }
            Some(it) if edit.is_some() && it.breaches.iter().any(|(_, it)| it.observed == Fact::Unedited) => {
                Outcome::Lost
            }
            Some(_) => Outcome::Wrong,
        };
        self.judged |= outcome != Outcome::Unjudged;
        self.result.note(&column, outcome);
        Ok(None)
    }
}

/// Each of the adapter's own steps has a column, for all the layouts that it was taken in.
pub fn column_of(step: &str) -> String {
    format!("then {step}")
}
