//! Running the case of a real model: first on its twin, and then offloaded.

/// Passes on why a model stopped, as `?` does for an error.
macro_rules! or_stop {
    ($fallible:expr) => {
        match $fallible? {
            Ok(value) => value,
            Err(stop) => return Ok(Err(stop)),
        }
    };
}

mod explain;
pub mod open;

use std::path::Path;

use offcheck_protocol::{
    Clause, Device, DeviceMap, Status, Target,
    real::{Layout, Look, Outline, Seen, Takes},
};
use open::{Fallible, Stop};

use super::{Failure, Trial};
use crate::{
    case::{
        Case, Stance, Tags,
        real::{FORWARD, Purpose, RealCase, traits},
    },
    oracle::{
        evidence::{Fact, Mismatch, Topic},
        exact::World,
        twin::{Sides, Site},
    },
    source::layouts,
    support::error::Result,
    worker::Worker,
};

const NO_PRELOAD: &str = "it holds if the model's `_no_split_modules` are loaded whole";

type Breaches = Vec<(Clause, Mismatch)>;

/// A case that its twin fails is declined, with `cut_at` at that step.
///
/// A model may need its blocks loaded whole. If it does not run without that, it is tried so too, and
/// what breaks only without it is an advisory.
pub fn run(worker: &mut Worker, case: &RealCase) -> Result<Trial> {
    let mut trial = run_as_it_is(worker, case)?;
    let mut ways = worker.open.iter().flat_map(|open| &open.outline.ways);
    // For a generated model that is one of the choices.
    let can_preload = !case.layout.preload
        && !case.is_generated()
        && ways.any(|way| way.name == case.layout.way && way.preloads);
    let in_a_run =
        |it: &mut Failure| case.purpose(it.step) == Purpose::Run && case.last_edit(it.step).is_none();
    let Some(failure) = trial.failure.take_if(|failure| can_preload && in_a_run(failure)) else {
        return Ok(trial);
    };
    let layout = Layout { preload: true, ..case.layout.clone() };
    let whole = run_as_it_is(worker, &RealCase { layout, ..case.clone() })?;
    // Preloading is no cure if it cannot be had.
    if whole.cut_at.or(whole.failure.as_ref().map(|it| it.step)) == Some(0) {
        return Ok(Trial { failure: Some(failure), ..trial });
    }
    let advisories = vec![Failure { unpromised: Some(NO_PRELOAD.into()), ..failure }];
    Ok(if whole.is_clean() { Trial { advisories, ..whole } } else { whole })
}

fn run_as_it_is(worker: &mut Worker, case: &RealCase) -> Result<Trial> {
    let mut run = Run { worker, case: case.clone(), trial: Trial::default() };
    Ok(match run.all()? {
        Ok(()) => run.trial,
        Err(stop) => Trial { cut_at: Some(0), declined: Some(stop.to_string()), stopped: true, ..run.trial },
    })
}

struct Run<'a> {
    worker: &'a mut Worker,
    case: RealCase,
    trial: Trial,
}

impl Run<'_> {
    fn decline(&mut self, step: usize, reason: String) -> Fallible<()> {
        (self.trial.cut_at, self.trial.declined) = (Some(step), Some(reason));
        Ok(Ok(()))
    }

    /// A library need not load checkpoints to know where a real model's is, and none may write to it.
    fn stance(&self, clause: Clause) -> Stance {
        match self.worker.capabilities.stance(clause) {
            Stance::NotClaimed if clause == Clause::TripUntouched => Stance::Claimed,
            stance => stance,
        }
    }

    fn claims(&self, clause: Clause) -> bool {
        self.stance(clause) == Stance::Claimed
    }

    fn all(&mut self) -> Fallible<()> {
        if self.worker.launch.python.is_none() {
            return self.decline(0, "a real model needs a Python adapter".into());
        }
        let outline = or_stop!(open::open(self.worker, &self.case.model));
        self.case.model.recipe.clone_from(&outline.recipe);
        if let Some(reason) = self.obstacle(&outline) {
            return self.decline(0, reason);
        }
        let case = self.case.clone();
        let (last, edit) = (case.steps.len(), case.last_edit(case.steps.len()));
        let is_removal = |step: usize| case.purpose(step) == Purpose::Remove;
        let at_twin = |step| Look { slots: true, values: edit.is_some() || is_removal(step), closely: false };
        // A save shows the values as users get them. Without one, the adapter's word on its store must do.
        let unsaved = edit.is_some() && (0..=last).all(|step| case.purpose(step) != Purpose::Save);
        let look = |step: usize| Look {
            slots: step == last
                || matches!(case.purpose(step), Purpose::Place | Purpose::Remove | Purpose::Edit),
            values: is_removal(step) || (unsaved && step == last),
            closely: false,
        };
        let plain = or_stop!(open::twin(self.worker, &case, at_twin));
        let plain = &plain[..plain.len().min(case.steps.len() + 1)];
        if let Some(why) = twin_failure(&case, plain) {
            self.trial.twin_failed = true;
            let failed = plain.iter().position(|seen| seen.status != Status::Done);
            return self.decline(failed.unwrap_or(0), why);
        }
        self.trial.idle_edit = edit.is_some_and(|edit| plain[edit].slots == plain[edit - 1].slots);
        let mut seen = Vec::new();
        for step in 0..=case.steps.len() {
            match open::take(self.worker, &case, step, false, look(step))? {
                Ok(next) => seen.push(next),
                Err(Stop::Died(how)) if self.claims(Clause::ValidNoCrash) => {
                    self.crashed(&outline, step, Fact::Breakdown(how));
                    break;
                }
                Err(stop) => return Ok(Err(stop)),
            }
            let sides = Sides { case: &case, twin: plain, offloaded: &seen };
            if let Some(reason) = unjudged(sides) {
                return self.decline(step, reason);
            }
            let mut verdicts = sides.judge();
            verdicts.retain(|(clause, _)| self.stance(*clause) != Stance::NotClaimed);
            // A model that passes a limit is skipped, so `no-hang` cannot fail here.
            self.trial
                .checked
                .extend(verdicts.iter().map(|(clause, _)| *clause).chain([Clause::ValidNoCrash]));
            self.trial.exercised.clone_from(&self.trial.checked);
            let mut breaches: Breaches =
                verdicts.into_iter().filter_map(|(clause, it)| Some((clause, it?))).collect();
            if let Some((_, mismatch)) =
                breaches.iter_mut().find(|(clause, _)| *clause == Clause::OutputValues)
            {
                or_stop!(self.measure(sides.now().0, sides.now().1, mismatch));
            }
            if !breaches.is_empty() {
                return self.explain(&outline, sides, breaches);
            } else if sides.now().1.status != Status::Done {
                return self
                    .decline(step, "a step raised, and the adapter does not claim that none does".into());
            }
        }
        Ok(Ok(()))
    }

    fn obstacle(&self, outline: &Outline) -> Option<String> {
        let layout = &self.case.layout;
        let Some(way) = outline.ways.iter().find(|way| way.name == layout.way) else {
            return Some(format!("the backend has no way `{}` for this model", layout.way));
        };
        if let Some(problem) = layout.map.as_ref().and_then(|map| layouts::misfit(map, outline)) {
            return Some(format!("the map does not fit the model: {problem}"));
        }
        let mapped = layout.map.iter().flat_map(|map| map.values()).filter_map(|target| target.accelerator());
        if let Some(option) = layout.options.iter().find(|option| !way.options.contains(option)) {
            return Some(format!("the way `{}` has no option `{option}`", way.name));
        }
        let absent =
            |device| matches!(device, Device::Cuda(index) if index >= self.worker.capabilities.accelerators);
        match way.takes {
            Takes::Map if layout.map.is_none() => Some(format!("the way `{}` needs a `map`", way.name)),
            Takes::Budgets if layout.budgets.is_none() => {
                Some(format!("the way `{}` needs `budgets`", way.name))
            }
            _ => mapped.chain([layout.device]).find(|device| absent(*device)).map(|device| {
                format!("it needs {}, which is not there: try --devices sim", Target::Device(device))
            }),
        }
    }

    /// The twin has taken this step, so it is offloading that ended the process.
    fn crashed(&mut self, outline: &Outline, step: usize, how: Fact) {
        let architecture = outline.architecture.clone();
        let key = match self.case.is_generated() {
            true => traits::key("a crash", &self.case.traits(step)),
            false => format!("a crash in {} of {architecture}", self.case.name(step)),
        };
        let breach = (Clause::ValidNoCrash, Topic::Worker.mismatch(Fact::Present(true), how));
        let failure = self.failure(step, vec![breach], Site { key, architecture, ..Site::default() });
        self.trial.failure = Some(Failure { stderr: self.worker.take_stderr(), ..failure });
    }

    fn failure(&self, step: usize, breaches: Breaches, site: Site) -> Failure {
        let case = Case::from(self.case.clone());
        let net = World::new(&case, Path::new("")).expect("an empty tree is valid").nets.swap_remove(0);
        Failure { site: Some(site), ..Failure::new(&case, step, net, Tags::default(), breaches) }
    }
}

/// Why the twin got no further in a case, if it did not reach the end.
pub fn twin_failure(case: &RealCase, plain: &[Seen]) -> Option<String> {
    let step = plain.len() - 1;
    let name = if step == 0 { "loading" } else { case.name(step) };
    match &plain[step].status {
        Status::Done => (1..=step)
            .any(|step| case.name(step) == FORWARD && plain[step].output.is_empty())
            .then(|| "its forward returns nothing that can be compared".into()),
        Status::Raised { error, message, .. } => {
            Some(format!("the twin fails in {name}: {error}: {message}"))
        }
        Status::Declined { reason } => Some(reason.clone()),
    }
}

/// Why the last step says nothing about offloading.
fn unjudged(sides: Sides<'_>) -> Option<String> {
    let (_, seen) = sides.now();
    let on_device = |map: &DeviceMap| map.values().any(|to| to.accelerator().is_some());
    match &seen.status {
        Status::Declined { reason } => Some(reason.clone()),
        Status::Done if sides.step() == 0 && !sides.offloaded_something() => {
            Some("nothing was offloaded".into())
        }
        // The twin ran on the accelerator.
        _ if sides.case.offloads(Target::CPU) && seen.map.as_ref().is_some_and(|map| !on_device(map)) => {
            Some("the planner put nothing on the accelerator".into())
        }
        _ => None,
    }
}
