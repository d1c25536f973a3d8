//! Tensors rest where the map says, and modules run on their execution device.

use offcheck_protocol::{Answer, Clause, Device, FunctionCall};

use super::{Mismatch, StepRecord, Verdicts};
use crate::oracle::exact::Hooks;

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
        let placed = |node: &&crate::oracle::exact::Node| {
            node.tensors().any(|(slot, _)| slot.role != offcheck_protocol::Role::NonPersistent)
        };
        if let Some(node) = net.nodes.get(call.module).filter(placed) {
            let mismatch = || {
                Mismatch::new(format!("the input of {}", net.name_of(call.module)), node.runs_on, call.device)
            };
            verdicts.check(Clause::PlacementExecution, (call.device != node.runs_on).then(mismatch));
        }
    }
    if net.hooks == Hooks::Whole {
        record
            .outcome
            .trace
            .functions
            .iter()
            .for_each(|call| verdicts.check(Clause::PlacementFunctions, misaligned(call)));
    }
    let answers = match (&record.plan.answer, record.answer()) {
        (Some(Answer::Device(expected)), Some(Answer::Device(observed))) => {
            (expected.to_string(), observed.to_string())
        }
        (Some(Answer::Flag(expected)), Some(Answer::Flag(observed))) => {
            (expected.to_string(), observed.to_string())
        }
        _ => return,
    };
    verdicts.check(
        Clause::PlacementAnswers,
        (answers.0 != answers.1).then(|| Mismatch::new("the answer", answers.0, answers.1)),
    );
}

fn misaligned(call: &FunctionCall) -> Option<Mismatch> {
    let list = |devices: &[Device]| devices.iter().map(Device::to_string).collect::<Vec<_>>().join(" and ");
    let target = call.given.iter().copied().find(|device| *device != Device::Cpu).unwrap_or(Device::Cpu);
    if call.received.iter().any(|device| *device != target) {
        return Some(Mismatch::new(
            format!("a function given {}", list(&call.given)),
            format!("all on {target}"),
            list(&call.received),
        ));
    }
    (call.after != call.given)
        .then(|| Mismatch::new("the tensors of a function's caller", list(&call.given), list(&call.after)))
}
