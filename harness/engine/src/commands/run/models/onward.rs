//! Taking one case of a named model as far as it goes, and entering it in the model's row of the table.

use itertools::Itertools;
use offcheck_protocol::{Clause, Device, real::Layout};

use super::model::{Stop, Visit, column_of};
use crate::{
    case::{
        Case,
        real::{FORWARD, LOADING, Purpose, RealCase, SURGERY, words},
    },
    commands::run::job::Tally,
    oracle::evidence::Fact,
    report::Outcome,
    support::error::Result,
    worker::execute::{Decline, Failure, Trial},
};

impl Visit<'_, '_> {
    /// Takes a case to its end, past each step that fails. Returns it with the steps that hold, so that what
    /// breaks with more is due to that.
    pub fn through(&mut self, mut case: RealCase) -> Result<std::result::Result<RealCase, Stop>> {
        loop {
            let is_left = |step: &String| !self.left_out.contains(&setting(step, &case.layout));
            if case.is_program() && !case.steps.iter().any(is_left) {
                return Ok(Err(None));
            }
            let (ran, trial) = self.run(case)?;
            let prepares = self.models.plan.only_edits && ran.last_edit(ran.steps.len()).is_none();
            let stop = match self.with_fewer_edits(&ran, &trial)? {
                Some((fewer, its)) => self.note(&fewer, &its),
                None if prepares => self.note_preparation(&ran, &trial),
                None => self.note(&ran, &trial),
            }?;
            // It holds only with its blocks loaded whole, under which nothing more is promised to work.
            let needs_preload =
                trial.advisories.iter().any(|it| it.unpromised.is_some() && ran.written(it.step) == FORWARD);
            let step = match trial.failure.as_ref().map(|failure| failure.step).or(trial.cut_at) {
                _ if stop.is_some() => return Ok(Err(stop)),
                None => return Ok(if needs_preload { Err(None) } else { Ok(ran) }),
                Some(step) => step,
            };
            if trial.failure.as_ref().is_some_and(Failure::needs_reuse) {
                case = ran.without_reuse();
                continue;
            }
            if words::is_test(ran.written(step)) && trial.failure.is_some() {
                // It would fail in most layouts, and those before it have just held.
                self.left_out.insert(setting(ran.written(step), &ran.layout));
                case = RealCase { steps: ran.steps[step..].to_vec(), ..ran };
                continue;
            }
            let Some(rest) = ran.without(step).filter(|_| ran.purpose(step) != Purpose::Edit) else {
                return Ok(Err(None));
            };
            // An option that has failed once would fail in most layouts, and each failure takes time.
            if ran.written(step) != ran.name(step)
                && trial.failure.is_some()
                && self.models.plan.pins.is_empty()
            {
                self.left_out.insert(setting(ran.written(step), &ran.layout));
            }
            // Unless its failure was laid at an earlier edit, all before that step has just held.
            if step > rest.steps.len() && ran.last_edit(step).is_none() {
                return Ok(Ok(rest));
            }
            case = rest;
        }
    }

    /// Runs a case without the steps that the twin cannot take, and returns it as it ran.
    pub fn run(&mut self, mut case: RealCase) -> Result<(RealCase, Trial)> {
        let is_random = case.context.random;
        let is_plain = case.last_edit(case.steps.len()).is_none()
            && case.options.is_empty()
            && case.model.options.is_empty();
        loop {
            let layout = &case.layout;
            case.steps.retain(|step| !self.left_out.contains(&setting(step, layout)));
            let trial = self.job.run(&Case::from(case.clone()))?;
            let is_optional = |step: &usize| case.purpose(*step) != Purpose::Edit || is_random;
            let rest = trial.cut_at.filter(is_optional).and_then(|step| Some((step, case.without(step)?)));
            let Some(((step, rest), why)) = rest.zip(trial.declined.clone()) else {
                return Ok((case, trial));
            };
            if trial.declined_by == Decline::Adapter {
                self.job.check_decline(&case.up_to(step).into(), &why)?;
            }
            let after = match case.model.options.last().filter(|_| self.models.plan.pins.forms.is_empty()) {
                Some(form) => format!(" with {form}"),
                None => case.last_edit(step - 1).map_or(String::new(), |_| " after an edit".into()),
            };
            // The seed proposes steps in any order and with any options, and many of those are not valid.
            if !is_random && (!case.is_program() || trial.declined_by == Decline::Unsteady) {
                self.result.untested.entry(format!("{}{after}", case.written(step))).or_insert(why);
            }
            let is_for_good = is_plain && trial.declined_by != Decline::Idle;
            self.left_out.extend(is_for_good.then(|| setting(case.written(step), &case.layout)));
            case = rest;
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
        let ended = trial.broken().map(|it| it.step).or(trial.cut_at).filter(|_| case.context.random);
        let edit = case.last_edit(ended.unwrap_or(case.steps.len())).map(|step| case.name(step));
        let column = edit.filter(|edit| *edit != SURGERY).map_or(layout.to_owned(), column_of);
        self.job.judge(&whole, trial, Tally::Case(&case.tags()))?;
        if let Some(why) = &trial.declined {
            let plainest = edit.is_none()
                && !case.is_program()
                && (case.layout.device, case.layout.dtype) == (Device::Cpu, self.dtype);
            let stops = match trial.declined_by {
                Decline::Twin => {
                    plainest && !case.model.retie && case.model.options == self.models.plan.pins.forms
                }
                Decline::Unsteady => edit.is_none_or(|edit| edit == SURGERY),
                by => by == Decline::Model,
            };
            // With its options, since the step may well have been judged with others.
            let what = case.last_edit(ended.unwrap_or(case.steps.len())).map(|step| case.written(step));
            let what = what.filter(|_| matches!(trial.declined_by, Decline::Twin | Decline::Unsteady));
            if !stops && (!case.context.random || edit.is_none()) {
                self.result.untested.entry(what.unwrap_or(layout).to_owned()).or_insert(why.clone());
                self.result.note(&column, Outcome::Unjudged);
            }
            return Ok(stops.then(|| why.clone()));
        }
        // With every architecture, running all that passes on the baseline too would double the time.
        self.passed.extend((self.named && trial.is_clean()).then_some(whole));
        self.result.untested.extend(trial.untested.clone().into_iter().filter(|_| !case.context.random));
        let taken = trial.failure.as_ref().map(|it| it.step).or(trial.cut_at).unwrap_or(usize::MAX);
        case.steps
            .iter()
            .take(taken)
            .for_each(|step| self.result.took(if case.context.random { words::name(step) } else { step }));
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
            Some(it)
                if (edit.is_some() || case.is_program())
                    && it.breaches.iter().any(|(_, it)| it.observed == Fact::Unedited) =>
            {
                Outcome::Lost
            }
            Some(_) => Outcome::Wrong,
        };
        self.judged |= outcome != Outcome::Unjudged;
        // The tests that are left out may fail here too.
        let has_failed = self.result.layouts.values().any(|it| *it >= Outcome::Raises);
        let is_partial =
            has_failed && case.context.outline.as_ref().is_some_and(|it| it.run.len() > case.steps.len());
        self.result
            .note(&column, if outcome == Outcome::Held && is_partial { Outcome::Unjudged } else { outcome });
        self.note_steps(case, trial, outcome);
        if outcome == Outcome::Held {
            self.result.maps.entry(column).or_insert_with(|| case.in_python(trial.planned.as_ref()));
        }
        Ok(None)
    }

    /// What follows an edit is counted with that.
    fn note_steps(&mut self, case: &RealCase, trial: &Trial, outcome: Outcome) {
        let broken = trial.broken().map(|it| (it.step, case.blamed(it.step)));
        let passed =
            (0..broken.map_or(case.steps.len() + 1, |it| it.0)).map(|step| words::name(case.blamed(step)));
        let is_edited = case.last_edit(case.steps.len()).is_some();
        for step in passed.unique().filter(|it| broken.is_none_or(|(_, step)| step != *it)) {
            let is_own = step != LOADING && matches!(Purpose::of(step), Purpose::Edit | Purpose::Program);
            if is_own || !(is_edited || case.is_program()) {
                self.result.count_step(step, Outcome::Held);
            }
        }
        broken.into_iter().for_each(|(_, step)| self.result.count_step(step, outcome));
    }
}

fn setting(step: &str, layout: &Layout) -> (String, Device, String) {
    (step.to_owned(), layout.device, layout.dtype.to_string())
}
