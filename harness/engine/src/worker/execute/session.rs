//! One pass over a case: each step is sent, looked at and judged before the next.

use std::{collections::BTreeMap, rc::Rc};

use offcheck_protocol::{
    Action, Answer, Clause, Feature, Operation, Outcome, Reply, Request, Status, Unpromised, Value,
    race::Order,
};
use strum::VariantArray;

use super::{
    Decline, Failure, Raised, Trial,
    contact::{self, Contact},
    cost,
    files::{self, Files},
    scratch,
};
use crate::{
    case::{Case, FaultKind, Step, Tags},
    oracle::{
        evidence::{Breakdown, Fact, Mismatch, Topic},
        exact::{Expectation, Net, StepPlan, World, map_features, placement_features},
        invariants::{self, Ending, Observation, StateDiff, StepRecord, Verdicts},
    },
    support::error::Error,
    worker::{Tally, Worker},
};

/// The most points of one step that are failed in turn. Beyond it they are sampled evenly.
const SWEPT_POINTS: u64 = 64;

/// Why a case went no further.
enum Stop {
    /// It has its verdict.
    Judged,
    Broke(Breakdown),
    Error(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

type Flow<T> = Result<T, Stop>;

pub fn run(worker: &mut Worker, case: &Case) -> Result<Trial, Error> {
    let files = Files::new(worker.case_folder());
    let folder = files.folder.clone();
    let world = World::new(case, &folder).map_err(|(_, invalid)| Error::Usage(invalid.0))?;
    let mut session = Session {
        worker,
        case,
        files,
        tags: world.initial_tags(),
        world,
        observation: Observation::default(),
        trial: Trial::default(),
        index: 0,
        contact: Contact::None,
        nominal: Contact::None,
        used_device: false,
    };
    match session.play() {
        Ok(()) | Err(Stop::Judged) => {}
        Err(Stop::Error(error)) => return Err(error),
        Err(Stop::Broke(breakdown)) => session.judge_breakdown(breakdown)?,
    }
    // A case may have a checkpoint, a store, a saved model and a draft of one, each in a wider dtype.
    let needed = |failure: &Failure| 8 * failure.net.as_ref().map_or(0, Net::bytes_per_name);
    scratch::check_room(folder.parent().unwrap_or(&folder), &session.trial, needed)?;
    Ok(session.trial)
}

struct Session<'a> {
    worker: &'a mut Worker,
    case: &'a Case,
    files: Files,
    world: World<'a>,
    tags: Tags,
    observation: Observation,
    trial: Trial,
    /// The step under way.
    index: usize,
    contact: Contact,
    /// The same, with a fault taken for a change, and a step that had nothing to change for a move.
    nominal: Contact,
    used_device: bool,
}

impl<'a> Session<'a> {
    fn play(&mut self) -> Flow<()> {
        self.set_up(&Request::Begin { reuse: self.case.reuse })?;
        let net = &self.world.nets[0];
        self.build(0, Action::Build { tree: net.to_wire(net.root, false), device: self.case.device })?;
        // Reading the fresh model costs time, and the smoke check has shown that it is built right.
        self.observation.values = true;
        for (index, step) in self.case.steps.iter().enumerate() {
            self.index = index;
            self.step(step)?;
        }
        self.index = self.case.steps.len();
        match self.ask(&Request::End {})? {
            Reply::Ended { memory: Some(memory) } => {
                self.record(invariants::judge_end(&memory, self.used_device), None)
            }
            Reply::Ended { memory: None } => Ok(()),
            _ => Err(self.unexpected("ended")),
        }
    }

    fn judge_breakdown(&mut self, stop: Breakdown) -> Result<(), Error> {
        let verdicts = super::breakdown(self.worker, self.index, stop)?;
        let _ = self.record(verdicts, None);
        Ok(())
    }

    fn ask(&mut self, request: &Request) -> Flow<Reply> {
        self.worker.ask(request)?.map_err(Stop::Broke)
    }

    fn unexpected(&mut self, wanted: &str) -> Stop {
        self.worker.broken(&format!("at step {} it owes the reply `{wanted}`", self.index + 1)).into()
    }

    /// Asks for something that is no work of the library's, so that any failure is an error.
    fn set_up(&mut self, request: &Request) -> Flow<Outcome> {
        let problem = match self.worker.ask(request)? {
            Ok(Reply::Ready {}) => return Ok(Outcome::default()),
            Ok(Reply::Acted(outcome)) => match outcome.status {
                Status::Done => return Ok(outcome),
                Status::Declined { reason } => return Err(self.decline(reason)),
                Status::Raised { error, message, .. } => format!("{error}: {message}"),
            },
            Ok(_) => "a reply of the wrong kind".to_owned(),
            Err(breakdown) => breakdown.to_string(),
        };
        Err(self.worker.broken(&format!("it cannot set up the model of a case: {problem}")).into())
    }

    fn decline(&mut self, reason: String) -> Stop {
        self.trial.decline(self.index, Decline::Adapter, reason);
        Stop::Judged
    }

    fn build(&mut self, model: usize, action: Action) -> Flow<()> {
        let outcome =
            self.set_up(&Request::Act { model, action, fault: None, options: Default::default() })?;
        self.observation = self.look(&outcome, false, self.world.nets.len())?;
        Ok(())
    }

    fn step(&mut self, step: &Step) -> Flow<()> {
        // A valid case can still lose a step here: the backend may have refused a check-out, or
        // planned a map under which the step means nothing.
        let planned = self
            .world
            .after(step)
            .ok()
            .filter(|(_, plan)| self.worker.capabilities.objection(&plan.tags).is_none());
        let Some((next, mut plan)) = planned else {
            self.trial.note_caveat(
                self.index,
                "was left out, as an earlier answer of the backend took its meaning away",
            );
            self.world = self.world.unmoved();
            return Ok(());
        };
        self.tags.extend(&plan.tags);
        if let (true, Action::Dispatch { map, .. } | Action::Load { map, .. }) =
            (plan.tags.has(Feature::PlannedMap), &plan.action)
        {
            let net = &next.nets[plan.model];
            self.tags.extend(&map_features(net, map));
            self.tags.extend(&placement_features(net));
        }
        self.prepare(&mut plan)?;
        *self.trial.operations.entry(step.op.operation()).or_default() += 1;
        let mut ending = self.attempt(step, &plan, &next, false)?;
        if ending.0 == Ending::Faulted {
            // Whatever a failed save left behind is not held against the next.
            if let Action::Save { folder, .. } = &plan.action {
                let _ = std::fs::remove_dir_all(folder);
                files::create(folder)?;
            }
            ending = self.attempt(step, &plan, &next, true)?;
        }
        self.world = if ending.0 == Ending::Taken { next } else { self.world.unmoved() };
        if let (Ending::Taken, Some(Answer::Map(map))) = ending {
            self.world.adopt_map(plan.model, map);
        }
        Ok(())
    }

    /// Makes the folders, files and skeleton that an action needs.
    fn prepare(&mut self, plan: &mut StepPlan) -> Flow<()> {
        if let (Some((skeleton, contents)), Action::Load { checkpoint, .. }) =
            (plan.load.take(), &mut plan.action)
        {
            *checkpoint = self.files.provide(&contents)?;
            self.build(plan.model, skeleton)?;
        }
        match &plan.action {
            Action::Dispatch { layout, .. }
            | Action::Offload { layout, .. }
            | Action::Load { layout, .. } => files::create(&layout.folder)?,
            Action::Save { folder, .. } => files::create(folder)?,
            _ => {}
        }
        Ok(())
    }

    fn attempt(
        &mut self,
        step: &Step,
        plan: &StepPlan,
        next: &World<'a>,
        retry: bool,
    ) -> Flow<(Ending, Option<Answer>)> {
        cost::start(self.worker)?;
        let (outcome, order) = self.act(step, plan, next, retry)?;
        let cost = cost::finish(self.worker)?;
        if let Status::Declined { reason } = &outcome.status {
            return Err(self.decline(reason.clone()));
        }
        let ending = Ending::of(plan, &outcome);
        // A library that plans again may leave out the device on which an allocation has failed.
        let may_replan = plan.tags.has(Feature::PlannedMap) && step.fault == Some(FaultKind::OutOfMemory);
        if may_replan && outcome.fired && ending == Ending::Taken {
            self.trial.note_caveat(self.index, "got past its fault, perhaps with another map");
            self.trial.cut_at = Some(self.index);
            return Err(Stop::Judged);
        }
        self.check_answer(step.op.operation(), &outcome, ending)?;
        let mut now = match ending {
            // The state is undefined after these, and looking at it could only fail in new ways.
            Ending::Raised | Ending::Unrefused => Observation::default(),
            Ending::Taken => self.look(&outcome, self.wants_values(step, next), next.nets.len())?,
            Ending::Refused | Ending::Faulted => self.look(&outcome, true, self.world.nets.len())?,
        };
        (now.cost, now.order) = (cost, order);
        if let (Ending::Taken, Action::Save { folder, .. }) = (ending, &plan.action) {
            now.saved = Some(files::read_saved(folder));
        }
        let (before, after) = (&self.world, if ending == Ending::Taken { next } else { &self.world });
        let operation = step.op.operation();
        // What a load starts from is a skeleton, whose values the oracle does not describe.
        let diff = if operation == Operation::Load && ending != Ending::Taken {
            StateDiff::default()
        } else {
            StateDiff::between(after, &now)
        };
        let record = StepRecord {
            operation,
            plan,
            outcome: &outcome,
            ending,
            retry,
            before,
            after,
            earlier: &self.observation,
            now: &now,
            diff,
        };
        let verdicts = invariants::judge(&record);
        let accelerators = self.worker.capabilities.allows(Feature::Accelerator);
        let (due, seen) =
            (Contact::due(&record, next), Contact::seen(&record, self.case.device, accelerators));
        let spared = due == Contact::None && ending == Ending::Taken && contact::is_work(operation);
        self.contact = self.contact.max(seen);
        let struck = if ending == Ending::Faulted { Contact::Changed } else { Contact::None };
        self.nominal = self.nominal.max(struck).max(if spared { Contact::Moved } else { seen });
        if due.max(seen) == Contact::Moved {
            self.trial.moved = Some(self.contact == Contact::Moved);
        }
        self.observation = Observation { damaged: !record.diff.values.is_empty(), ..now };
        self.record(verdicts, Some(&outcome))?;
        match ending {
            Ending::Raised | Ending::Unrefused => Err(Stop::Judged),
            _ => Ok((ending, outcome.answer)),
        }
    }

    /// Values are always read last, and before a step that must be shown to change none.
    fn wants_values(&self, step: &Step, next: &World<'_>) -> bool {
        let must_change_nothing = |step: &Step| {
            step.fault.is_some()
                || next.after(step).is_ok_and(|(_, plan)| plan.expectation != Expectation::Accept)
        };
        step.probe || self.case.steps.get(self.index + 1).is_none_or(must_change_nothing)
    }

    /// Sends the action with its fault, unless this is the retry after that fault.
    fn act(&mut self, step: &Step, plan: &StepPlan, next: &World<'a>, retry: bool) -> Flow<(Outcome, Order)> {
        let kind = step.fault.filter(|_| !retry);
        let fault = kind.zip(step.at).and_then(|(kind, at)| kind.in_worker(at));
        let on_disk = kind.map_or(Ok(false), |kind| self.worker.disk_faults.arm(kind, step.at))?;
        let (action, options) = (plan.action.clone(), step.options.clone());
        let reply = self.ask(&Request::Act { model: plan.model, action, fault, options });
        let tally = if on_disk { self.worker.disk_faults.disarm()? } else { Tally::default() };
        let mut outcome = match reply {
            Err(Stop::Broke(Breakdown::Crashed(_))) if tally.fired && kind == Some(FaultKind::Kill) => {
                return Err(self.reopen(next));
            }
            Ok(Reply::Acted(outcome)) => outcome,
            Ok(_) => return Err(self.unexpected("acted")),
            Err(stop) => return Err(stop),
        };
        if let Some((reason, status)) = outcome.unusual.take() {
            self.note_unusual(step.op.operation(), reason, status);
        }
        for Unpromised { reason, clauses } in &outcome.unpromised {
            let clauses = if clauses.is_empty() { Clause::VARIANTS } else { clauses };
            self.trial.release(&self.worker.capabilities, self.index, reason, clauses);
        }
        let order = outcome.order.take().unwrap_or_default();
        outcome.fired = tally.fired || (outcome.fired && fault.is_some());
        if let Some(kind) = kind {
            let points = kind.points(&outcome.points).unwrap_or(tally.points);
            self.trial.note_fault(self.index, (kind, step.at), outcome.fired, points, SWEPT_POINTS);
        }
        Ok((outcome, order))
    }

    /// Makes an advisory of a habit that the library has left. The case goes on.
    fn note_unusual(&mut self, operation: Operation, reason: String, status: Status) {
        let mismatch = Topic::Step { operation }.mismatch(Fact::Error(None), Fact::error_of(&status));
        let mut outcome = Outcome::default();
        outcome.status = status;
        let failure = self.failure(vec![(Clause::ValidNoError, mismatch)], Some(&outcome));
        self.trial.advise(Failure { unpromised: Some(reason), ..failure });
    }

    /// Judges what a kill left on disk, which ends the case.
    fn reopen(&mut self, next: &World<'a>) -> Stop {
        *self.trial.faults.entry(FaultKind::Kill).or_default() += 1;
        let mut store = Ok(BTreeMap::new());
        for folder in files::folders_in_use(&self.world.stores()) {
            match self.ask(&Request::Reopen { folder }) {
                Ok(Reply::Reopened(more)) => {
                    store = store.and_then(|all| Ok(all.into_iter().chain(more?).collect()))
                }
                Ok(_) => return self.unexpected("reopened"),
                Err(stop) => return stop,
            }
        }
        let mut verdicts = Verdicts::default();
        verdicts.check(
            Clause::CommitDurable,
            invariants::judge_reopened(&self.world.nets[0], &next.nets[0], &store),
        );
        let (before, left) = (self.observation.disk, files::bytes_below(&self.world.stores()));
        verdicts.check(Clause::RecoversMemory, Topic::Store.exceeds(before, left));
        self.record(verdicts, None).err().unwrap_or(Stop::Judged)
    }

    /// An answer of the wrong kind is the adapter's fault, and must not pass for a right one.
    fn check_answer(&mut self, operation: Operation, outcome: &Outcome, ending: Ending) -> Flow<()> {
        let whole = |value: &Value| {
            value.shape.iter().try_fold(value.dtype.size(), |n, size| n.checked_mul(*size))
                == Some(value.bytes.len())
        };
        let fits = match (operation.answer(), &outcome.answer) {
            _ if ending != Ending::Taken => true,
            (Some(_), Some(Answer::Output { value, .. })) if !whole(value) => false,
            (Some(tag), answer) => answer.as_ref().map(<&str>::from) == Some(tag),
            (None, _) => true,
        };
        if fits { Ok(()) } else { Err(self.unexpected("acted, with the answer that the action has")) }
    }

    fn look(&mut self, outcome: &Outcome, values: bool, expected: usize) -> Flow<Observation> {
        let models = match self.ask(&Request::Look { values })? {
            Reply::Looked(models) => Rc::new(models),
            Reply::Unchanged {} => self.observation.models.clone(),
            _ => return Err(self.unexpected("looked")),
        };
        if models.len() < expected {
            return Err(self.unexpected(&format!("looked, with {expected} model(s)")));
        }
        self.used_device |=
            outcome.memory.iter().flat_map(|memory| &memory.devices).any(|usage| usage.peak > 0);
        let disk = files::bytes_below(&self.world.stores());
        Ok(Observation {
            models,
            values,
            memory: outcome.memory.clone(),
            disk,
            tampered: self.files.tampered(),
            ..Observation::default()
        })
    }

    /// Stops the case if the verdicts end it.
    fn record(&mut self, verdicts: Verdicts, outcome: Option<&Outcome>) -> Flow<()> {
        let step = self.case.steps.get(self.index).map(|step| step.op.operation());
        let mut trial = std::mem::take(&mut self.trial);
        let credit = |clause| (self.contact.earns(clause, step), self.nominal.earns(clause, step));
        let failure = |breaches| self.failure(breaches, outcome);
        let ends = trial.record(&self.worker.capabilities, self.index, verdicts, credit, failure);
        // With an outcome to go by, what the library printed is only noise.
        if let Some(failure) = trial.failure.as_mut().filter(|_| outcome.is_none()) {
            failure.stderr = self.worker.take_stderr();
        }
        self.trial = trial;
        if ends { Err(Stop::Judged) } else { Ok(()) }
    }

    /// The model of the current step, as it would be had the step gone well.
    fn goal(&self) -> Net {
        match self.case.steps.get(self.index).map(|step| self.world.after(step)) {
            Some(Ok((next, plan))) => next.nets.get(plan.model).unwrap_or(&next.nets[0]).clone(),
            _ => self.world.nets[0].clone(),
        }
    }

    fn failure(&self, mut breaches: Vec<(Clause, Mismatch)>, outcome: Option<&Outcome>) -> Failure {
        // The folder differs from run to run, and means nothing once the case is over.
        let [folder, scratch] =
            [&self.files.folder, self.worker.scratch()].map(|it| it.display().to_string());
        for text in breaches.iter_mut().filter_map(|(_, mismatch)| mismatch.observed.free_text()) {
            *text = text.replace(&folder, "<folder>").replace(&scratch, "<folder>");
        }
        let raised = outcome.filter(|outcome| !outcome.fired).and_then(|outcome| Raised::by(&outcome.status));
        let failure = Failure::new(self.case, self.index, self.tags.clone(), breaches);
        Failure { raised, net: Some(self.goal()), ..failure }
    }
}
