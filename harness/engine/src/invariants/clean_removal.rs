//! Removing offload leaves a plain, working model with its ties, and other hooks in place.

use offcheck_protocol::{Clause, Device, Operation};

use super::{
    Mismatch, Moment, Verdicts,
    drift::{describe, rest_of},
};
use crate::{model::Rest, path};

pub fn judge(moment: &Moment<'_>, verdicts: &mut Verdicts) {
    let drift = &moment.drift;
    if moment.taken(&[Operation::Remove]) {
        let wrong = drift.first_value().filter(|_| moment.accountable());
        verdicts.check(Clause::RemovalPlain, stranded(moment).or(wrong).or_else(|| leftover_hook(moment)));
        drift.ties.parameters.report(Clause::RemovalTies, verdicts);
    }
    if let Some(pass) =
        moment.script.pass.as_ref().filter(|pass| moment.net().restored && !pass.hooks.is_empty())
    {
        let ran = &moment.outcome.trace.hooks;
        let lost = pass.hooks.iter().find(|hook| !ran.contains(hook));
        verdicts.check(
            Clause::RemovalHooks,
            lost.map(|_| Mismatch::new("a hook of the user's", "it still runs", "it is gone")),
        );
    }
}

fn stranded(moment: &Moment<'_>) -> Option<Mismatch> {
    let plain = Some(Rest::Resident(Device::Cpu));
    let (name, seen) = moment
        .now
        .models
        .get(moment.script.model)?
        .tensors
        .iter()
        .find(|(_, seen)| rest_of(seen) != plain)?;
    Some(Mismatch::new(name, describe(plain), describe(rest_of(seen))))
}

/// Some libraries run the user's hooks by their own machinery, so those modules are left out.
pub fn leftover_hook(moment: &Moment<'_>) -> Option<Mismatch> {
    let (net, snapshot) = (moment.net(), moment.now.models.get(moment.script.model)?);
    let never_users = |at: &str| net.descend(net.root, at).is_none_or(|id| !net.nodes[id].ever_hooked);
    let (at, what) = snapshot.hooked.iter().find(|(at, _)| never_users(at))?;
    Some(Mismatch::new(path::shown(at), "no hook or wrapper", what))
}
