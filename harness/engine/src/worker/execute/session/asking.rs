//! What a session asks of its processes, and whether their replies are of the right kind.

use std::rc::Rc;

use offcheck_protocol::{Answer, Operation, Outcome, Reply, Request, Status, Unpromised, Value, ranks::Ask};

use super::{Flow, Session, Stop};
use crate::{
    case::{FaultKind, Step},
    oracle::{
        evidence::Breakdown,
        exact::{StepPlan, World},
        invariants::{Ending, Observation},
    },
    worker::{
        Tally, Worker,
        execute::{
            files,
            ranks::{self, Replies},
        },
    },
};

/// The most points of one step that are failed in turn. Beyond it they are sampled evenly.
const SWEPT_POINTS: u64 = 64;

impl<'a> Session<'a> {
    pub(super) fn to_all(&self, request: &Request) -> Ask {
        ranks::to_all(self.case.processes(), request)
    }

    pub(super) fn ask(&mut self, ask: Ask) -> Flow<Replies> {
        self.rank = None;
        ranks::ask(self.worker, ask)?.map_err(Stop::Broke)
    }

    pub(super) fn unexpected(&mut self, wanted: &str) -> Stop {
        self.worker.broken(&format!("at step {} it owes the reply `{wanted}`", self.index + 1)).into()
    }

    /// Asks for something that is no work of the library's, so that any failure is an error.
    pub(super) fn set_up(&mut self, ask: Ask) -> Flow<Vec<Outcome>> {
        let broken = |worker: &mut Worker, problem: &str| {
            Stop::from(worker.broken(&format!("it cannot set up the model of a case: {problem}")))
        };
        let replies = ranks::ask(self.worker, ask)?.map_err(|how| broken(self.worker, &how.to_string()))?;
        let outcome = |(_, reply)| match reply {
            Reply::Ready {} => Ok(Outcome::default()),
            Reply::Acted(outcome) => match outcome.status {
                Status::Done => Ok(outcome),
                Status::Declined { reason } => Err(self.decline(reason)),
                Status::Raised { error, message, .. } => {
                    Err(broken(self.worker, &format!("{error}: {message}")))
                }
            },
            _ => Err(broken(self.worker, "a reply of the wrong kind")),
        };
        replies.each.into_iter().map(outcome).collect()
    }

    pub(super) fn build(&mut self, ask: Ask) -> Flow<()> {
        let outcomes = self.set_up(ask)?;
        self.observations = self.look(outcomes.iter(), false, self.world.nets.len())?;
        Ok(())
    }

    /// Sends the action with its fault, unless this is the retry after that fault.
    pub(super) fn act(
        &mut self,
        step: &Step,
        plan: &StepPlan,
        next: &World<'a>,
        retry: bool,
    ) -> Flow<Vec<(usize, Outcome)>> {
        let kind = step.fault.filter(|_| !retry);
        let fault = kind.zip(step.at).and_then(|(kind, at)| kind.in_worker(at));
        let on_disk = kind.map_or(Ok(false), |kind| self.worker.disk_faults.arm(kind, step.at))?;
        let (action, options) = (plan.action.clone(), step.options.clone());
        let is_sound = |rank: usize| self.observations[rank].values && !self.observations[rank].damaged;
        let has_values = !self.world.has_placeholders() && step.op.operation() != Operation::Load;
        let ask = Ask {
            late: step.late,
            looks_first: has_values && step.late.is_some_and(is_sound),
            ..self.to_all(&Request::Act { model: plan.model, action, fault, options })
        };
        let replies = self.ask(ask);
        let tally = if on_disk { self.worker.disk_faults.disarm()? } else { Tally::default() };
        let Replies { each, early, .. } = match replies {
            Err(Stop::Broke(Breakdown::Crashed(_))) if tally.fired && kind == Some(FaultKind::Kill) => {
                return Err(self.reopen(next));
            }
            replies => replies?,
        };
        step.late.zip(early).into_iter().try_for_each(|(rank, models)| self.judge_early(rank, models))?;
        let outcome_of = |(rank, reply)| {
            let Reply::Acted(mut outcome) = reply else { return Err(self.unexpected("acted")) };
            self.turn_to(rank, false);
            if let Some((reason, status)) = outcome.unusual.take() {
                self.note_unusual(step.op.operation(), reason, status);
            }
            for Unpromised { reason, clauses } in &outcome.unpromised {
                let clauses = self.worker.released_by(clauses);
                self.trial.release(&self.worker.capabilities, self.index, reason, &clauses);
            }
            outcome.fired = tally.fired || (outcome.fired && fault.is_some());
            if let Some(kind) = kind {
                let points = kind.points(&outcome.points).unwrap_or(tally.points);
                self.trial.note_fault(self.index, (kind, step.at), outcome.fired, points, SWEPT_POINTS);
            }
            Ok((rank, outcome))
        };
        each.into_iter().map(outcome_of).collect()
    }

    /// An answer of the wrong kind is the adapter's fault, and must not pass for a right one.
    pub(super) fn check_answer(
        &mut self,
        operation: Operation,
        outcome: &Outcome,
        ending: Ending,
    ) -> Flow<()> {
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

    /// Looks at each process, after its outcome.
    pub(super) fn look<'o>(
        &mut self,
        outcomes: impl Iterator<Item = &'o Outcome>,
        values: bool,
        expected: usize,
    ) -> Flow<Vec<Observation>> {
        let replies = self.ask(self.to_all(&Request::Look { values }))?.each;
        let (disk, tampered) = (files::bytes_below(&self.world.stores()), self.files.tampered());
        let observation = |((rank, reply), outcome): ((usize, Reply), &Outcome)| {
            let models = match (reply, self.observations.get(rank)) {
                (Reply::Looked(models), _) => Rc::new(models),
                (Reply::Unchanged {}, Some(earlier)) => earlier.models.clone(),
                _ => return Err(self.unexpected("looked")),
            };
            if models.len() < expected {
                return Err(self.unexpected(&format!("looked, with {expected} model(s)")));
            }
            let (memory, tampered) = (outcome.memory.clone(), tampered.clone());
            self.used_device |= memory.iter().flat_map(|memory| &memory.devices).any(|usage| usage.peak > 0);
            Ok(Observation { models, values, memory, disk, tampered, ..Observation::default() })
        };
        replies.into_iter().zip(outcomes).map(observation).collect()
    }
}
