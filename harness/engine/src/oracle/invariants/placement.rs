//! Tensors rest where the map says, and modules run on their execution device.

use offcheck_protocol::{Answer, Clause, Device, FunctionCall, Role};

use super::{StepRecord, Verdicts};
use crate::oracle::{
    evidence::{Fact, Mismatch, Topic},
    exact::{Hooks, Node},
};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    let (diff, net) = (&record.diff, record.net());
    diff.rest.parameters.report(Clause::PlacementParameters, verdicts);
    diff.rest.buffers.report(Clause::PlacementBuffers, verdicts);
    diff.in_scope.report(Clause::PlacementScope, verdicts);
    if net.loosely_placed {
        return;
    }
    for call in &record.outcome.trace.calls {
        // A module whose only tensors are non-persistent is invisible to a map.
        let placed = |node: &&Node| node.tensors().any(|(slot, _)| slot.role != Role::NonPersistent);
        if let Some(node) = net.nodes.get(call.module).filter(placed) {
            let mismatch = || {
                let input = Topic::Input { path: net.path_of(call.module) };
                input.mismatch(Fact::Device(node.runs_on), Fact::Device(call.device))
            };
            verdicts.check(Clause::PlacementExecution, (call.device != node.runs_on).then(mismatch));
        }
    }
    if net.hooks == Hooks::Whole {
        for call in &record.outcome.trace.functions {
            verdicts.check(Clause::PlacementFunctions, misaligned(call));
        }
    }
    let (expected, observed) = match (&record.plan.answer, record.answer()) {
        (Some(Answer::Device(a)), Some(Answer::Device(b))) => (Fact::Device(*a), Fact::Device(*b)),
        (Some(Answer::Flag(a)), Some(Answer::Flag(b))) => (Fact::Flag(*a), Fact::Flag(*b)),
        _ => return,
    };
    verdicts.check(Clause::PlacementAnswers, Topic::Answer.differs(expected, observed));
}

fn misaligned(call: &FunctionCall) -> Option<Mismatch> {
    let target = call.given.iter().copied().find(|device| *device != Device::Cpu).unwrap_or(Device::Cpu);
    if call.received.iter().any(|device| *device != target) {
        let function = Topic::Function { given: call.given.clone() };
        return Some(function.mismatch(Fact::Device(target), Fact::Devices(call.received.clone())));
    }
    Topic::Caller.differs(Fact::Devices(call.given.clone()), Fact::Devices(call.after.clone()))
}
