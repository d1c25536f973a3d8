//! One pass over a case: each step is sent, looked at and judged before the next.

mod asking;

use std::collections::BTreeMap;

use offcheck_protocol::{
    Action, Answer, Clause, Feature, Operation, Outcome, Reply, Request, Snapshot, Status, ranks::Ask,
};

use super::{
    Decline, Failure, Raised, Trial,
    contact::{self, Contact},
    cost,
    files::{self, Files},
    ranks::{Rank, Replies},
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
    worker::Worker,
};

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
        ahead: None,
        observations: Vec::new(),
        rank: None,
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
    /// What the next step should do, if that has been worked out already.
    ahead: Option<(World<'a>, StepPlan)>,
    tags: Tags,
    /// The last look at each process.
    observations: Vec<Observation>,
    /// The one of several that is being judged.
    rank: Option<Rank>,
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
        self.set_up(self.to_all(&Request::Begin { reuse: self.case.reuse }))?;
        let builds = (0..self.case.processes()).map(|rank| building(0, self.world.first_build(rank)));
        self.build(Ask { requests: builds.collect(), sliced: self.case.sliced, ..Ask::default() })?;
        // Reading the fresh model costs time, and the smoke check has shown that it is built right.
        self.observations.iter_mut().for_each(|it| it.values = true);
        for (index, step) in self.case.steps.iter().enumerate() {
            self.index = index;
            self.step(step)?;
        }
        self.index = self.case.steps.len();
        let Replies { each, shared, .. } = self.ask(self.to_all(&Request::End {}))?;
        for (rank, reply) in each {
            let Reply::Ended { memory } = reply else { return Err(self.unexpected("ended")) };
            let mut verdicts =
                memory.map(|memory| invariants::judge_end(&memory, self.used_device)).unwrap_or_default();
            if self.case.processes() > 1 {
                invariants::judge_shared_left(shared, &mut verdicts);
            }
            self.turn_to(rank, false);
            self.record(verdicts, None)?;
        }
        Ok(())
    }

    fn judge_breakdown(&mut self, stop: Breakdown) -> Result<(), Error> {
        let verdicts = super::breakdown(self.worker, self.index, stop)?;
        let _ = self.record(verdicts, None);
        Ok(())
    }

    fn turn_to(&mut self, number: usize, early: bool) {
        self.rank = self.case.ranks.map(|_| Rank { number, early });
    }

    fn decline(&mut self, reason: String) -> Stop {
        self.trial.decline(self.index, Decline::Adapter, reason);
        Stop::Judged
    }

    fn step(&mut self, step: &Step) -> Flow<()> {
        // A valid case can still lose a step here: the backend may have refused a check-out, or
        // planned a map under which the step means nothing.
        let planned = (self.ahead.take().or_else(|| self.world.after(step).ok()))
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
            self.ahead = None;
        }
        Ok(())
    }

    /// Makes the folders, files and skeleton that an action needs.
    fn prepare(&mut self, plan: &mut StepPlan) -> Flow<()> {
        if let (Some((skeleton, contents)), Action::Load { checkpoint, .. }) =
            (plan.load.take(), &mut plan.action)
        {
            *checkpoint = self.files.provide(&contents)?;
            self.build(self.to_all(&building(plan.model, skeleton)))?;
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
        // The work of several processes is not counted.
        let is_alone = self.case.ranks.is_none();
        is_alone.then(|| cost::start(self.worker)).transpose()?;
        let mut outcomes = self.act(step, plan, next, retry)?;
        let cost = is_alone.then(|| cost::finish(self.worker)).transpose()?.unwrap_or_default();
        // All of them have ended alike.
        let outcome = &outcomes[0].1;
        if let Status::Declined { reason } = &outcome.status {
            return Err(self.decline(reason.clone()));
        }
        let ending = Ending::of(plan, outcome);
        // A library that plans again may leave out the device on which an allocation has failed.
        let may_replan = plan.tags.has(Feature::PlannedMap) && step.fault == Some(FaultKind::OutOfMemory);
        if may_replan && outcome.fired && ending == Ending::Taken {
            self.trial.note_caveat(self.index, "got past its fault, perhaps with another map");
            self.trial.cut_at = Some(self.index);
            return Err(Stop::Judged);
        }
        outcomes
            .iter()
            .try_for_each(|(_, outcome)| self.check_answer(step.op.operation(), outcome, ending))?;
        let each = outcomes.iter().map(|(_, outcome)| outcome);
        let seen = match ending {
            // The state is undefined after these, and looking at it could only fail in new ways.
            Ending::Raised | Ending::Unrefused => vec![Observation::default()],
            Ending::Taken => {
                self.ahead = self.case.steps.get(self.index + 1).and_then(|it| next.after(it).ok());
                self.look(each, self.wants_values(step), next.nets.len())?
            }
            Ending::Refused | Ending::Faulted => self.look(each, true, self.world.nets.len())?,
        };
        for ((rank, outcome), mut now) in outcomes.iter_mut().zip(seen) {
            (now.cost, now.order) =
                (cost.clone(), outcome.order.take().filter(|_| is_alone).unwrap_or_default());
            if let (Ending::Taken, Action::Save { folder, .. }) = (ending, &plan.action) {
                now.saved = Some(files::read_saved(folder));
            }
            self.judge(*rank, (plan, next), (outcome, ending, retry), now)?;
        }
        match ending {
            Ending::Raised | Ending::Unrefused => Err(Stop::Judged),
            _ => Ok((ending, outcomes.swap_remove(0).1.answer)),
        }
    }

    /// Judges what one process has made of the step under way.
    fn judge(
        &mut self,
        rank: usize,
        (plan, next): (&StepPlan, &World<'a>),
        (outcome, ending, retry): (&Outcome, Ending, bool),
        now: Observation,
    ) -> Flow<()> {
        let (before, after) = (&self.world, if ending == Ending::Taken { next } else { &self.world });
        let operation = self.case.steps[self.index].op.operation();
        // What a load starts from is a skeleton, whose values the oracle does not describe.
        let diff = if operation == Operation::Load && ending != Ending::Taken {
            StateDiff::default()
        } else {
            StateDiff::between(after, &now)
        };
        let record = StepRecord {
            operation,
            plan,
            outcome,
            ending,
            retry,
            before,
            after,
            earlier: &self.observations[rank],
            now: &now,
            diff,
        };
        let mut verdicts = invariants::judge(&record);
        if rank > 0 {
            invariants::judge_sharing(&record, &self.observations[0], &mut verdicts);
        }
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
        let diff = record.diff;
        self.observations[rank] = Observation { damaged: !diff.values.is_empty(), ..now };
        self.turn_to(rank, false);
        let flow = self.record(verdicts, Some(outcome));
        if let Some(failure) = &mut self.trial.failure {
            failure.damaged = failure.breaches.iter().flat_map(|(_, it)| diff.wrong_like(it)).collect();
        }
        flow
    }

    /// A rank that has yet to come to a step still has the model as it was, whatever the others have done.
    fn judge_early(&mut self, rank: usize, models: Vec<Snapshot>) -> Flow<()> {
        let seen = Observation { models: models.into(), values: true, ..Observation::default() };
        let mut verdicts = Verdicts::default();
        verdicts.check(Clause::StateValues, StateDiff::between(&self.world, &seen).first_value());
        self.turn_to(rank, true);
        self.record(verdicts, Some(&Outcome::default()))
    }

    /// Values are always read last, and before a step that must be shown to change none.
    fn wants_values(&self, step: &Step) -> bool {
        let must_change_nothing = |step: &Step| {
            step.fault.is_some()
                || step.late.is_some()
                || self.ahead.as_ref().is_some_and(|(_, plan)| plan.expectation != Expectation::Accept)
        };
        step.probe || self.case.steps.get(self.index + 1).is_none_or(must_change_nothing)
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
            match self.ask(self.to_all(&Request::Reopen { folder })).map(|mut it| it.each.pop()) {
                Ok(Some((_, Reply::Reopened(more)))) => {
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
        let (before, left) = (self.observations[0].disk, files::bytes_below(&self.world.stores()));
        verdicts.check(Clause::RecoversMemory, Topic::Store.exceeds(before, left));
        self.record(verdicts, None).err().unwrap_or(Stop::Judged)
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
        Failure { raised, net: Some(self.goal()), rank: self.rank, ..failure }
    }
}

fn building(model: usize, action: Action) -> Request {
    Request::Act { model, action, fault: None, options: Default::default() }
}
