//! After an injected fault, the state is as before and the next step works.

use offcheck_protocol::{Clause, Operation};

use super::{Ending, Mismatch, StepRecord, Verdicts};
use crate::oracle::exact::OpenScope;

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

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    if record.retry {
        verdicts.check(Clause::RecoversNextStep, record.error());
    }
    if record.ending != Ending::Faulted {
        return;
    }
    verdicts.check(clause_for(record.operation), record.trace());
    let (earlier, now) = (record.earlier, record.now);
    let grown = |subject: String, before: u64, after: u64| {
        (after > before).then(|| {
            Mismatch::new(subject, format!("at most {before} bytes, as before"), format!("{after} bytes"))
        })
    };
    verdicts.check(Clause::RecoversMemory, grown("the offload folders".into(), earlier.disk, now.disk));
    if let (Some(earlier), Some(now), false) =
        (&earlier.memory, &now.memory, record.net().scopes.contains(&OpenScope::Keep))
    {
        for (index, (earlier, now)) in earlier.devices.iter().zip(&now.devices).enumerate() {
            verdicts.check(Clause::RecoversMemory, grown(format!("cuda:{index}"), earlier.live, now.live));
        }
    }
}
