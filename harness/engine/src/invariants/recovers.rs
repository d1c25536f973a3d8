//! After an injected fault, the state is as before and the next step works.

use offcheck_protocol::{Clause, Operation};

use super::{Ending, Mismatch, Moment, Verdicts};
use crate::model::OpenScope;

/// The clause that promises recovery from a fault in this operation.
pub fn clause_for(operation: Operation) -> Clause {
    match operation {
        Operation::Forward => Clause::RecoversForward,
        Operation::Checkout | Operation::Commit | Operation::Rollback | Operation::Update => {
            Clause::RecoversSurgery
        }
        _ => Clause::RecoversLayout,
    }
}

pub fn judge(moment: &Moment<'_>, verdicts: &mut Verdicts) {
    if moment.retry {
        verdicts.check(Clause::RecoversNextStep, moment.error());
    }
    if moment.ending != Ending::Faulted {
        return;
    }
    verdicts.check(clause_for(moment.operation), moment.trace());
    let (earlier, now) = (moment.earlier, moment.now);
    let grown = |subject: String, before: u64, after: u64| {
        (after > before).then(|| {
            Mismatch::new(subject, format!("at most {before} bytes, as before"), format!("{after} bytes"))
        })
    };
    verdicts.check(Clause::RecoversMemory, grown("the offload folders".into(), earlier.disk, now.disk));
    if let (Some(earlier), Some(now), false) =
        (&earlier.memory, &now.memory, moment.net().scopes.contains(&OpenScope::Keep))
    {
        for (index, (earlier, now)) in earlier.devices.iter().zip(&now.devices).enumerate() {
            verdicts.check(Clause::RecoversMemory, grown(format!("cuda:{index}"), earlier.live, now.live));
        }
    }
}
