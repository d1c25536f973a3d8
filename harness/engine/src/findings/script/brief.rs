//! What the writer of scripts is told about a failure.

use std::{collections::BTreeMap, path::Path};

use offcheck_protocol::Device;
use serde_json::{Value as Json, json};

use crate::{
    case::{Op, Step},
    oracle::exact::{Hooks, Net, StepPlan, World},
    worker::execute::Failure,
};

/// The case as far as its failure, in the protocol's terms. `offcheck/scripts/brief.py` reads it.
pub fn brief(failure: &Failure) -> Option<Json> {
    let case = &failure.case;
    let mut world = World::new(case, Path::new("")).ok()?;
    let tree = world.nets[0].to_wire(world.nets[0].root, false);
    let mut steps = Vec::new();
    for step in case.steps.iter().take(failure.step + 1) {
        let (next, plan) = world.after(step).ok()?;
        steps.push(describe(step, &plan, &world.nets[step.model]));
        world = next;
    }
    let breaches = failure.breaches.iter().map(
        |(clause, mismatch)| json!({ "clause": clause, "promise": clause.promise(), "evidence": mismatch }),
    );
    Some(json!({
        "tree": tree,
        "dtype": case.dtype,
        "device": case.device,
        "reuse": case.reuse,
        "steps": steps,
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
        "own_map": matches!(step.op, Op::Dispatch { map: None, .. } | Op::Load { map: None, .. }),
        "tree": before.to_wire(before.root, false),
        "plain": plain_modules(before),
        "shards": dtypes.collect::<Vec<BTreeMap<_, _>>>(),
    })
}

/// The modules that offload nothing, each with the device that a user would put a new tensor on.
fn plain_modules(net: &Net) -> BTreeMap<String, Device> {
    let is_plain = |id: usize| {
        net.hooks != Hooks::Whole && net.nodes[id].policy.is_some_and(|policy| policy.tier.is_none())
    };
    let plain = net.modules().into_iter().filter(|(_, id)| is_plain(*id));
    plain.map(|(at, id)| (at, net.nodes[id].runs_on)).collect()
}
