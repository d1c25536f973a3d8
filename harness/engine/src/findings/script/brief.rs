//! What the writer of scripts is told about a failure.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Value as Json, json};

use crate::{
    case::{Op, Step},
    oracle::exact::{Net, StepPlan, World},
    worker::execute::Failure,
};

/// The case as far as its failure, in the protocol's terms. `offcheck/scripts/brief.py` reads it.
pub fn brief(failure: &Failure) -> Option<Json> {
    let case = &failure.case;
    if let Some(real) = &case.real {
        let (clause, mismatch) = &failure.breaches[0];
        let breach = json!({ "clause": clause, "promise": clause.promise(), "evidence": mismatch });
        let Failure { step, raised, site, unpromised, .. } = failure;
        return Some(
            json!({ "real": real, "step": step, "breach": breach, "raised": raised, "site": site, "unpromised": unpromised }),
        );
    }
    let mut world = World::new(case, Path::new("")).ok()?;
    let tree = world.nets[0].to_wire(world.nets[0].root, false);
    let mut steps = Vec::new();
    let mut taken: Vec<_> = case.steps.iter().take(failure.step + 1).cloned().collect();
    // On a GPU a race shows as a wrong output, so its script must end with one.
    let raced = failure.breaches.iter().any(|(_, mismatch)| mismatch.race().is_some());
    if let Some(last) = taken.last().filter(|last| raced && last.op != Op::Forward {}) {
        taken.push(Step { model: last.model, ..Op::Forward {}.into() });
    }
    for step in &taken {
        let (next, plan) = world.after(step).ok()?;
        steps.push(describe(step, &plan, &world.nets[step.model]));
        world = next;
    }
    let breaches = failure.breaches.iter().map(
        |(clause, mismatch)| json!({ "clause": clause, "promise": clause.promise(), "evidence": mismatch }),
    );
    let offloaded = world.nets.iter().map(|net| {
        let names = net.names().into_iter().filter(|named| named.slot.rest.is_offloaded());
        names.map(|named| named.path).collect::<Vec<_>>()
    });
    Some(json!({
        "tree": tree,
        "dtype": case.dtype,
        "device": case.device,
        "reuse": case.reuse,
        "ranks": case.ranks.map(|count| json!({ "count": count, "placeholders": case.placeholders, "sliced": case.sliced, "shown_by": failure.rank })),
        "steps": steps,
        "offloaded": offloaded.collect::<Vec<_>>(),
        "at_end": failure.step == case.steps.len(),
        "breaches": breaches.collect::<Vec<_>>(),
        "raised": failure.raised,
    }))
}

fn describe(step: &Step, plan: &StepPlan, before: &Net) -> Json {
    let shards = plan.load.iter().flat_map(|(_, checkpoint)| &checkpoint.shards);
    let dtypes = shards.map(|shard| shard.iter().map(|(name, value)| (name, value.dtype)).collect());
    json!({
        "model": plan.model,
        "action": plan.action,
        "refused": plan.is_refused(),
        "fault": step.fault,
        "late": step.late,
        "options": step.options,
        "own_map": matches!(step.op, Op::Dispatch { map: None, .. } | Op::Load { map: None, .. }),
        "tree": before.to_wire(before.root, false),
        "writes": plan.written.is_some(),
        "shards": dtypes.collect::<Vec<BTreeMap<_, _>>>(),
    })
}
