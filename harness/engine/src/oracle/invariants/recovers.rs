//! After an injected fault, the state is as before and the next step works.

use offcheck_protocol::{Clause, Device, Operation};

use super::{Ending, StepRecord, Verdicts};
use crate::oracle::{
    evidence::{Topic, When},
    exact::OpenScope,
};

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
    verdicts.check(Clause::RecoversMemory, Topic::OffloadFolders.exceeds(earlier.disk, now.disk));
    if let (Some(earlier), Some(now), false) =
        (&earlier.memory, &now.memory, record.net().scopes.contains(&OpenScope::Keep))
    {
        for (index, (earlier, now)) in (0..=u8::MAX).zip(earlier.devices.iter().zip(&now.devices)) {
            let live = Topic::Memory { device: Device::Cuda(index), when: When::Live };
            verdicts.check(Clause::RecoversMemory, live.exceeds(earlier.live, now.live));
        }
    }
}
