//! Removing offload leaves a plain, working model with its ties, and other hooks in place.

use offcheck_protocol::{Clause, Device, Operation};

use super::{StepRecord, Verdicts, state_diff::rest_of};
use crate::oracle::{
    evidence::{Fact, Mismatch, Name, Topic},
    exact::Rest,
};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    let diff = &record.diff;
    if record.taken(&[Operation::Remove]) {
        let wrong = diff.first_value().filter(|_| record.accountable());
        verdicts.check(Clause::RemovalPlain, stranded(record).or(wrong).or_else(|| leftover_hook(record)));
        diff.ties.parameters.report(Clause::RemovalTies, verdicts);
    }
    if let Some(pass) =
        record.plan.pass.as_ref().filter(|pass| record.net().restored && !pass.hooks.is_empty())
    {
        let ran = &record.outcome.trace.hooks;
        let lost = pass.hooks.iter().find(|hook| !ran.contains(hook));
        verdicts.check(Clause::RemovalHooks, lost.map(|_| Topic::UserHook.missing()));
    }
}

fn stranded(record: &StepRecord<'_>) -> Option<Mismatch> {
    let (model, plain) = (record.plan.model, Fact::Rest(Some(Rest::Resident(Device::Cpu))));
    record.now.models.get(model)?.tensors.iter().find_map(|(path, seen)| {
        Topic::Tensor(Name { model, path: path.clone() }).differs(plain.clone(), Fact::Rest(rest_of(seen)))
    })
}

/// Some libraries run the user's hooks by their own machinery, so those modules are left out.
pub fn leftover_hook(record: &StepRecord<'_>) -> Option<Mismatch> {
    let (net, snapshot) = (record.net(), record.now.models.get(record.plan.model)?);
    let never_users = |at: &str| net.descend(net.root, at).is_none_or(|id| !net.nodes[id].ever_hooked);
    let (at, what) = snapshot.hooked.iter().find(|(at, _)| never_users(at))?;
    Some(Topic::Module { path: at.clone() }.mismatch(Fact::Hook(None), Fact::Hook(Some(what.clone()))))
}
