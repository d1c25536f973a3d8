//! One real model's turn: its layouts, and the steps in each.

use std::collections::BTreeSet;

use offcheck_protocol::{DType, Device, real::Outline};

use super::{
    Models, TOO_LATE,
    choice::{self, Chooser},
    parts::{Part, Visited},
};
use crate::{
    case::{
        Case, Tag,
        real::{Purpose, RealCase},
    },
    commands::run::{campaign::Source, job::Job},
    findings::known::Known,
    report::Model,
    source::layouts::{self, Named, RETIED},
    support::{
        error::{Error, Result},
        interrupt,
    },
    worker::execute::real::open,
};

pub const NO_PLACE: &str =
    "no layout on these devices, and no step that it takes, has a place for all of --option";

/// Tests part of a model in a process of its own. Only bad input is an error.
pub fn examine(
    models: &Models<'_>,
    job: &mut Job<'_>,
    source: &str,
    named: bool,
    part: Part,
) -> Result<Visited> {
    job.start_afresh()?;
    let (result, left_out, judged, passed) = Default::default();
    let mut visit =
        Visit { models, job, source, named, part, result, left_out, judged, passed, dtype: DType::F32 };
    let ending = match visit.layouts().and_then(|stop| visit.look_for_fixes().map(|()| stop)) {
        Err(Error::Usage(problem)) if !named => visit.unbuilt(problem),
        ending => ending,
    };
    let Visit { result, judged, .. } = visit;
    let stop = match ending {
        // That is an error by itself.
        Err(Error::Backend(problem)) if named => Some(problem),
        Err(Error::Backend(problem)) => {
            job.outlive::<()>(Err(Error::Backend(format!("{source}: {problem}"))), None)?;
            problem.lines().next().map(str::to_owned)
        }
        stop => stop?,
    };
    Ok(Visited { parts: vec![part], result, judged, stop })
}

pub struct Visit<'a, 'j> {
    pub models: &'a Models<'a>,
    pub job: &'a mut Job<'j>,
    source: &'a str,
    pub named: bool,
    part: Part,
    pub result: Model,
    /// The steps that the twin cannot take, and the options that have failed, each on a device and in a dtype.
    pub left_out: BTreeSet<(String, Device, String)>,
    /// Whether any case has answered the user's question.
    pub judged: bool,
    /// The cases that may fail on a baseline.
    pub passed: Vec<Case>,
    /// The model's own, unless the user has set one.
    pub dtype: DType,
}

/// Why a model is left before its last layout.
pub type Stop = Option<String>;

impl Visit<'_, '_> {
    fn layouts(&mut self) -> Result<Stop> {
        let (models, backend) = (self.models, &choice::backend_of(self.job));
        let model = &choice::model_of(models, self.source);
        let outline = &match open::open(&mut self.job.worker, model)? {
            Ok(outline) => outline,
            Err(stop) => return self.unbuilt(stop.to_string()),
        };
        self.dtype = models.plan.pins.dtype.unwrap_or(outline.dtype);
        self.result.architecture = Some(outline.architecture.clone());
        self.result.untested.extend(outline.left_out.clone());
        if let Some(stop) = outline.obstacle.clone().or_else(|| self.lacks(outline)) {
            return Ok(Some(stop));
        }
        let chooser = Chooser { models, model, outline, backend };
        let steps = &models.plan.own_steps;
        let only_saves = models.plan.only_edits && models.search.surgery.is_none();
        if only_saves && !steps.is_empty() && steps.iter().all(|step| step.saves) {
            let lacked = steps.iter().all(|step| !outline.steps.contains_key(&step.name));
            return if lacked {
                Ok(Some(format!("it has no step {}", steps[0].name)))
            } else {
                self.finish(&chooser)
            };
        }
        let mut chosen =
            Vec::from_iter(chooser.all(&mut self.job.worker, self.named)?.into_iter().enumerate());
        let Some((_, (_, first))) = chosen.first() else {
            return Ok(Some(NO_PLACE.into()));
        };
        if let Some(stop) = self.check_surgery(first)? {
            return Ok(Some(stop));
        }
        let first_plain = chosen.iter().position(|(_, (it, _))| !it.layout.relative).unwrap_or(0);
        // With every architecture, or real weights, there is time for the adapter's own steps in one layout.
        let is_quick = self.named && !model.full_size;
        let is_thorough = chooser.is_thorough(self.named);
        let is_mine = |index: usize| models.is_shared_out() || models.has(index);
        // The fixed layouts of a way are the ones to be stressed.
        let fixed = chosen.iter().filter(|(_, (it, _))| self.part == Part::Others && Part::Fixed.has(it));
        let mut stressed = BTreeSet::from_iter(fixed.map(|(_, (it, _))| it.layout.way.clone()));
        chosen.retain(|(_, (it, _))| self.part.has(it));
        // A shard must have a verdict, so it goes on to the layouts of others until it has one.
        chosen.sort_by_key(|(index, _)| !is_mine(*index));
        let all = chosen.len() as f64;
        for (done, (index, (named, case))) in chosen.into_iter().enumerate() {
            interrupt::check()?;
            models.show_progress(self.job, self.source, done as f64 / all);
            if !is_mine(index) && self.judged {
                break;
            } else if self.job.is_over() {
                self.result.untested.insert(named.name, TOO_LATE.into());
                continue;
            }
            let edits = models.search.surgery.is_some()
                || index == first_plain
                || named.layout.relative
                || (is_quick && (named.core || models.plan.only_edits));
            if models.plan.only_edits && !edits {
                continue;
            }
            let Some(mut case) = self.in_form(&chooser, &named, case)? else { continue };
            case.steps.retain(|step| !models.plan.only_edits || follows_edits(step));
            let mut held = match self.through(case)? {
                Ok(held) => held,
                Err(None) => continue,
                Err(stop) => return Ok(stop),
            };
            let on_best_device =
                held.layout.device != Device::Cpu || backend.accelerators == 0 || outline.cpu_only;
            let is_first = is_thorough && on_best_device && stressed.insert(held.layout.way.clone());
            let more = match named.form.as_deref() {
                _ if !is_thorough || models.plan.only_edits => Vec::new(),
                _ if is_first => chooser.stresses(&held),
                None | Some(RETIED) => Vec::new(),
                Some(_) => chooser.loadings(&held),
            };
            for case in more {
                drop(self.through(case)?);
            }
            held.steps.retain(|step| follows_edits(step));
            if let Some(stop) = edits.then(|| self.edit(&chooser, &held, is_first)).transpose()?.flatten() {
                return Ok(Some(stop));
            }
            if is_thorough && (is_first || held.context.random) {
                self.edit_in_any_order(&chooser, &held, index)?;
            }
        }
        self.finish(&chooser)
    }

    /// The steps that save a checkpoint have cases of their own. The witnesses come last.
    fn finish(&mut self, chooser: &Chooser<'_>) -> Result<Stop> {
        if self.part == Part::Others {
            return Ok(None);
        }
        let stop = self.save_in_all_ways(chooser)?;
        if stop.is_none() && (self.models.is_shared_out() || self.models.has(0)) {
            self.job.check_witnesses_of(self.source, chooser.model.program.as_ref())?;
        }
        Ok(stop)
    }

    /// What a change has broken matters more, so this gets the time that is left.
    fn look_for_fixes(&mut self) -> Result<()> {
        for case in std::mem::take(&mut self.passed) {
            interrupt::check()?;
            if !self.job.is_over() {
                self.job.look_for_fix(&case, None)?;
            }
        }
        Ok(())
    }

    /// Notes the steps of `--steps` that the model cannot take. It stops if that is all of them.
    fn lacks(&mut self, outline: &Outline) -> Stop {
        let asked = &self.models.plan.pins.steps;
        let lacking = Vec::from_iter(asked.iter().filter(|step| !outline.steps.contains_key(*step)).cloned());
        self.result.untested.extend(lacking.iter().map(|step| (step.clone(), "it has no such step".into())));
        (!asked.is_empty() && lacking.len() == asked.len())
            .then(|| format!("it has no step {}", lacking.join(" or ")))
    }

    /// A model in another form has other tensors, and so other maps.
    fn in_form(&mut self, chooser: &Chooser<'_>, named: &Named, case: RealCase) -> Result<Option<RealCase>> {
        let Some(form) = &named.form else { return Ok(Some(case)) };
        // It is not the model that the user named, so that is not failed for a bug which any model has in this form.
        let needs_it =
            |known: &&Known| Tag::of_word(form).last().is_some_and(|it| known.entry.needs.contains(&it));
        if let Some(known) = self.job.untried.iter().find(needs_it) {
            let why = format!("it has the known bug {}: try it with --option {form}", known.entry.id);
            self.result.untested.insert(named.name.clone(), why);
            return Ok(None);
        }
        let model = &choice::in_form(chooser.model, form, chooser.outline);
        let outline = &match open::open(&mut self.job.worker, model)? {
            Ok(outline) => outline,
            Err(stop) => {
                self.result.untested.extend((form != RETIED).then(|| (named.name.clone(), stop.to_string())));
                return Ok(None);
            }
        };
        let chooser = Chooser { model, outline, ..*chooser };
        let named = layouts::in_form(&layouts::fixed(outline, chooser.accelerators()), form);
        Ok(named.and_then(|named| chooser.case_of(&named, chooser.steps(&named.layout).usual())))
    }

    /// It is a regression if a baseline can build and judge the model.
    fn unbuilt(&mut self, why: String) -> Result<Stop> {
        let baseline = self.job.baselines.chosen.clone().filter(|_| self.part != Part::Others);
        let Some(baseline) = baseline else { return Ok(Some(why)) };
        let (model, backend) = (&choice::model_of(self.models, self.source), &self.job.worker.capabilities);
        let mut theirs = baseline.worker()?;
        if let Ok(Ok(outline)) = &open::open(&mut theirs, model) {
            let cases = Chooser { models: self.models, model, outline, backend }.all(&mut theirs, false)?;
            drop(theirs);
            for (_, case) in cases.into_iter().take(2) {
                baseline.check_decline(&case.up_to(1).into(), &why)?;
            }
        }
        Ok(Some(why))
    }
}

fn follows_edits(step: &str) -> bool {
    matches!(Purpose::of(step), Purpose::Run | Purpose::Save)
}

/// Each of the adapter's own steps has a column, for all the layouts that it was taken in.
pub fn column_of(step: &str) -> String {
    format!("then {step}")
}
