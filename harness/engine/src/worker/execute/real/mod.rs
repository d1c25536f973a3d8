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

mod addresses;
mod explain;
pub mod open;

use std::sync::Arc;

pub use explain::unsteady;
use offcheck_protocol::{
    Clause, Device, Status, Target,
    real::{Layout, Look, Outline, Seen},
};
use open::{Fallible, Stop};

use super::{Decline, Failure, Trial, scratch};
use crate::{
    case::{
        About, Case,
        real::{Context, FORWARD, LOADING, Purpose, RealCase, SURGERY},
    },
    oracle::twin::{Sides, Verdicts, program},
    source::layouts,
    support::error::Result,
    worker::Worker,
};

const NO_PRELOAD: &str = "it holds if the model's `_no_split_modules` are loaded whole";
/// A forward has hundreds of points, most of them in layers that are alike.
const SWEPT_POINTS: u64 = 12;

/// A model may need its blocks loaded whole. If it does not run without that, it is tried so too, and
/// what breaks only without it is an advisory.
pub fn run(worker: &mut Worker, case: &RealCase, about: &About) -> Result<Trial> {
    let mut trial = addresses::run(worker, case, about)?;
    let way = worker.open.as_ref().and_then(|open| open.outline.way(&case.layout));
    // For a generated model that is one of the choices.
    let can_preload = !case.layout.preload
        && !case.is_generated()
        && case.at.is_none()
        && case.context.cure.is_none()
        && way.is_some_and(|way| way.preloads);
    let in_a_run = |it: &mut Failure| {
        case.purpose(it.step) == Purpose::Run
            && case.last_edit(it.step).is_none()
            && !it.breaks(Clause::ValidNoHang)
            && !it.needs_reuse()
    };
    let Some(failure) = trial.failure.take_if(|failure| can_preload && in_a_run(failure)) else {
        return Ok(trial);
    };
    let layout = Layout { preload: true, ..case.layout.clone() };
    let whole = addresses::run(worker, &RealCase { layout, ..case.clone() }, about)?;
    // Preloading is no cure if it cannot be had.
    if whole.cut_at.or(whole.failure.as_ref().map(|it| it.step)) == Some(0) {
        return Ok(Trial { failure: Some(failure), ..trial });
    }
    let advisories = vec![Failure { unpromised: Some(NO_PRELOAD.into()), ..failure }];
    Ok(if whole.is_clean() { Trial { advisories, points: Vec::new(), ..whole } } else { whole })
}

fn run_as_it_is(worker: &mut Worker, case: &RealCase, about: &About) -> Result<Trial> {
    // A library need not load checkpoints to know where a real model's is, and none may write to it.
    let mut trial = Trial { imposed: vec![Clause::TripUntouched], ..Trial::default() };
    trial.imposed.extend(program::CLAUSES.iter().filter(|_| case.is_program()));
    if worker.launch.python.is_none() {
        trial.decline(0, Decline::Adapter, "a real model needs a Python adapter".into());
        return Ok(trial);
    }
    let outline = match open::open(worker, &case.model)? {
        Ok(outline) => outline,
        Err(stop) => {
            trial.decline(0, Decline::Model, stop.to_string());
            return Ok(trial);
        }
    };
    let (case, folder) = (layouts::fitted(case, &outline), open::parent_folder(worker, &case.model));
    let mut run = Run { worker, about, outline, trial };
    if let Err(stop) = run.all(&case)? {
        run.trial.decline(0, Decline::Model, stop.to_string());
    }
    scratch::check_room(&folder, &run.trial, |_| run.outline.size(run.outline.dtype))?;
    Ok(run.trial)
}

struct Run<'a> {
    worker: &'a mut Worker,
    about: &'a About,
    outline: Arc<Outline>,
    trial: Trial,
}

impl Run<'_> {
    fn decline(&mut self, step: usize, by: Decline, reason: String) -> Fallible<()> {
        self.trial.decline(step, by, reason);
        Ok(Ok(()))
    }

    fn all(&mut self, case: &RealCase) -> Fallible<()> {
        if let Some(reason) = layouts::obstacle(case, &self.outline, &self.worker.capabilities) {
            return self.decline(0, Decline::Adapter, reason);
        }
        let (last, edit) = (case.steps.len(), case.last_edit(case.steps.len()));
        let is_removal = |step: usize| case.purpose(step) == Purpose::Remove;
        let is_run = |step: usize| step <= last && case.purpose(step) == Purpose::Run;
        let at_twin = |step| Look { slots: true, values: edit.is_some() || is_removal(step), closely: false };
        // A save shows the values as users get them. Without one, the adapter's word on its store must do.
        let unsaved = edit.is_some() && (0..=last).all(|step| case.purpose(step) != Purpose::Save);
        let look = |step: usize| Look {
            slots: edit.is_some() || case.fault.is_some() || !(is_run(step) && is_run(step + 1)),
            values: is_removal(step) || (unsaved && step == last),
            closely: false,
        };
        let plain = open::twin(self.worker, case, at_twin)?;
        let raises = |seen: &Seen| matches!(seen.status, Status::Raised { .. });
        let fails = plain.as_ref().map_or(true, |plain| plain.iter().take(last + 1).any(raises));
        if case.ranks.is_some() && fails && or_stop!(self.fails_for_its_ranks(case, &at_twin)) {
            return Ok(Ok(()));
        }
        let plain = match plain {
            // That says nothing of the model's other cases.
            Err(Stop::Broke(how)) if case.ranks.is_some() => {
                return self.decline(
                    last,
                    Decline::Twin,
                    format!("even without offloading, its ranks owe a reply: {how}"),
                );
            }
            Err(stop) => return Ok(Err(stop)),
            Ok(plain) => plain,
        };
        if !case.context.row_by_row && plain.iter().take(last + 1).any(|seen| seen.odd_strides) {
            let context = Context { row_by_row: true, ..case.context.clone() };
            return self.all(&RealCase { context, ..case.clone() });
        }
        let plain = &plain[..plain.len().min(last + 1)];
        if let Some(why) = twin_failure(case, plain) {
            let failed = plain.iter().position(|seen| seen.status != Status::Done);
            return self.decline(failed.unwrap_or(0), Decline::Twin, why);
        }
        if let Some(edit) =
            edit.filter(|it| plain[*it].slots == plain[it - 1].slots && case.name(*it) != SURGERY)
        {
            let why = "it changes no tensor even without offloading, so it was only seen to do no harm";
            self.trial.untested.insert(case.name(edit).to_owned(), why.into());
        }
        // Such a step may offload the model itself, and its checkpoint is judged without the twin too.
        let saves = plain[last].flaws.is_some();
        let (mut seen, mut retry, mut case) = (Vec::new(), false, case.clone());
        while seen.len() <= last {
            let (step, fault) = (seen.len(), case.fault.filter(|_| seen.len() == last && !retry));
            let injected = fault.and_then(|kind| kind.in_worker(case.at.unwrap_or(u64::MAX)));
            match open::take(self.worker, &case, step, false, injected, look(step))? {
                Ok(each) => keep_worst(&mut case, plain, &mut seen, each),
                // The twin has taken this step, so it is offloading that ended the process.
                Err(Stop::Broke(how)) => return self.broke_down(&case, step, how).map(Ok),
                Err(stop) => return Ok(Err(stop)),
            }
            let sides = Sides { case: &case, twin: plain, offloaded: &seen };
            let Seen { status, fired, points, .. } = sides.now().1;
            if let Some(kind) = fault {
                let points = kind.points(points).unwrap_or(0);
                self.trial.note_fault(step, (kind, case.at), *fired, points, SWEPT_POINTS);
            }
            if let Some((by, reason)) = unjudged(sides) {
                return self.decline(step, by, reason);
            }
            self.note_promises(sides);
            if let Some(why) = sides.now().1.flaws.as_ref().and_then(|it| it.unloaded.clone()) {
                self.trial.untested.insert(format!("loading after {}", case.written(step)), why);
            }
            self.trial.planned = sides.planned().cloned();
            let faulted = *fired && *status != Status::Done;
            let verdicts = if faulted { sides.judge_fault() } else { as_retry(sides.judge(), retry) };
            if or_stop!(self.record(sides, verdicts)) {
                break;
            } else if step == 0 && sides.is_idle() && !saves {
                (self.trial.exercised, self.trial.checked) = Default::default();
                return self.decline(0, Decline::Idle, "nothing was offloaded".into());
            } else if faulted {
                retry = seen.pop().is_some();
            }
        }
        Ok(Ok(()))
    }

    /// For a case whose twin fails in several processes: whether it works in one, and fails offloaded in several. That
    /// is then recorded. Values are not judged, since a library may divide its work among the ranks.
    fn fails_for_its_ranks(&mut self, case: &RealCase, look: &dyn Fn(usize) -> Look) -> Fallible<bool> {
        let last = case.steps.len();
        let alone = open::twin(self.worker, &RealCase { ranks: None, ..case.clone() }, look)?;
        let works = |it: &Arc<[Seen]>| it.iter().take_while(|it| it.status == Status::Done).count() > last;
        let Some(alone) = alone.ok().filter(works) else { return Ok(Ok(false)) };
        let (mut case, mut seen) = (case.clone(), Vec::new());
        for step in 0..=last {
            match open::take(self.worker, &case, step, false, None, look(step))? {
                Ok(each) => keep_worst(&mut case, &alone, &mut seen, each),
                Err(Stop::Broke(how)) => return self.broke_down(&case, step, how).map(|()| Ok(true)),
                Err(stop) => return Ok(Err(stop)),
            }
            let sides = Sides { case: &case, twin: &alone[..=last], offloaded: &seen };
            self.note_promises(sides);
            if matches!(seen[step].status, Status::Raised { .. }) {
                return Ok(self.record(sides, sides.judge())?.map(|_| true));
            } else if seen[step].status != Status::Done {
                break;
            }
        }
        Ok(Ok(false))
    }

    /// An edit of the user's comes only in a layout that holds without it, so no flaw of the layout excuses it.
    fn note_promises(&mut self, sides: Sides<'_>) {
        let (step, (twin, seen)) = (sides.step(), sides.now());
        if step > 0 && sides.case.name(step) == SURGERY {
            self.trial.released.clear();
            self.trial.imposed.push(Clause::MemoryPeak);
            if let Some(rise) = seen.rise.filter(|_| twin.rise > sides.room_to_load()) {
                let size = self.outline.size(self.outline.dtype);
                let why = format!(
                    "the edit takes {rise} bytes of the accelerator for a model of {size}, but much of that \
                     without offloading too"
                );
                self.trial.untested.insert("peak memory".into(), why);
            }
        }
        for mark in &seen.unpromised {
            let named = Vec::from_iter(mark.clauses.iter().flat_map(|name| Clause::named(name)));
            let clauses = self.worker.released_by(&named);
            self.trial.release(&self.worker.capabilities, step, &mark.reason, &clauses);
        }
    }

    fn whole(&self, case: RealCase) -> Case {
        Case { about: self.about.clone(), ..case.into() }
    }
}

/// Adds what one of the processes saw in a step: the first that departs from the twin, or else the last.
fn keep_worst(case: &mut RealCase, twin: &[Seen], seen: &mut Vec<Seen>, each: Vec<(usize, Seen)>) {
    let (step, count) = (seen.len(), each.len());
    for (rank, next) in each {
        seen.truncate(step);
        seen.push(next);
        case.context.rank = rank;
        if count > 1 && (Sides { case, twin, offloaded: seen }).judge().iter().any(|(_, it)| it.is_some()) {
            break;
        }
    }
}

/// After a fault, the same step must work.
fn as_retry(mut verdicts: Verdicts, retry: bool) -> Verdicts {
    for (clause, _) in verdicts.iter_mut().filter(|(clause, _)| retry && *clause == Clause::ValidNoError) {
        *clause = Clause::RecoversNextStep;
    }
    verdicts
}

/// Why the twin got no further in a case, if it did not reach the end.
pub fn twin_failure(case: &RealCase, plain: &[Seen]) -> Option<String> {
    let step = plain.len() - 1;
    let name = if step == 0 { LOADING } else { case.name(step) };
    match &plain[step].status {
        Status::Done => (1..=step)
            .any(|step| case.name(step) == FORWARD && plain[step].output.is_empty())
            .then(|| "its forward returns nothing that can be compared".into()),
        Status::Raised { error, message, .. } => {
            Some(format!("{name} fails even without offloading: {error}: {message}"))
        }
        Status::Declined { reason } => Some(reason.clone()),
    }
}

/// Why the last step says nothing about offloading.
fn unjudged(sides: Sides<'_>) -> Option<(Decline, String)> {
    let (_, seen) = sides.now();
    let device = sides.case.layout.device;
    if let (Status::Declined { reason }, true) = (&seen.status, sides.case.is_program()) {
        return Some((Decline::Idle, reason.clone()));
    }
    let holds_some = match (&seen.map, &seen.slots) {
        (Some(map), _) => map.values().any(|to| *to == Target::Device(device)),
        // A library may keep no map of a model that is all in one place.
        (None, Some(slots)) if sides.step() == 0 && sides.case.layout.budgets.is_some() => {
            slots.iter().any(|slot| slot.parameter && slot.device == Some(device))
        }
        _ => true,
    };
    match &seen.status {
        Status::Declined { reason } => Some((Decline::Adapter, reason.clone())),
        // The twin ran on the accelerator.
        _ if device != Device::Cpu && !holds_some => {
            Some((Decline::Idle, "the planner put nothing on the first accelerator".into()))
        }
        _ => None,
    }
}
