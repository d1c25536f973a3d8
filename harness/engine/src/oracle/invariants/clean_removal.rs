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
        let wrong = diff.first_value_of(record.plan.model, |_| true).filter(|_| record.accountable());
        let hook = || library_hook(record, |_| true);
        verdicts.check(Clause::RemovalPlain, stranded(record).or(wrong).or_else(hook));
        diff.ties.parameters.of_model(record.plan.model).report(Clause::RemovalTies, verdicts);
    }
    let due = record.plan.pass.iter().flat_map(|pass| &pass.hooks);
    // A hook has the number of the step that added it.
    for hook in due.filter(|hook| record.net().restored.is_some_and(|step| **hook < step)) {
        let lost = !record.outcome.trace.hooks.contains(hook);
        verdicts.check(Clause::RemovalHooks, lost.then(|| Topic::UserHook.missing()));
    }
}

fn stranded(record: &StepRecord<'_>) -> Option<Mismatch> {
    let (model, plain) = (record.plan.model, Fact::Rest(Some(Rest::Resident(Device::Cpu))));
    record.now.models.get(model)?.tensors.iter().find_map(|(path, seen)| {
        Topic::Tensor(Name { model, path: path.clone() }).differs(plain.clone(), Fact::Rest(rest_of(seen)))
    })
}

/// Some libraries run the user's hooks by their own machinery, so those modules are left out.
pub fn library_hook(record: &StepRecord<'_>, counts: impl Fn(&str) -> bool) -> Option<Mismatch> {
    let (net, snapshot) = (record.net(), record.now.models.get(record.plan.model)?);
    let never_users = |at: &str| net.descend(net.root, at).is_none_or(|id| !net.nodes[id].ever_hooked);
    let (at, what) = snapshot.hooked.iter().find(|(at, _)| never_users(at) && counts(at))?;
    Some(Topic::Module { path: at.clone() }.mismatch(Fact::Hook(None), Fact::Hook(Some(what.clone()))))
}
