//! Several processes hold what they offload once, and leave no shared memory.

use offcheck_protocol::{Clause, Operation, Rest};

use super::{Ending, Observation, StepRecord, Verdicts};
use crate::oracle::{
    evidence::{Fact, Name, Topic},
    exact,
};

/// Judges one of the later ranks against the first.
pub fn judge_sharing(record: &StepRecord<'_>, first: &Observation, verdicts: &mut Verdicts) {
    let (Ending::Taken, Some(ours), Some(theirs)) =
        (record.ending, record.now.models.first(), first.models.first())
    else {
        return;
    };
    let on_host = exact::Rest::Offloaded(offcheck_protocol::Tier::Cpu);
    let net = record.net();
    for named in
        net.names().into_iter().filter(|it| it.slot.rest == on_host && net.cells[it.cell].bytes() > 0)
    {
        let both = [ours, theirs].map(|snapshot| snapshot.tensors.get(&named.path));
        // Only reading a value shows where it is.
        if let [Some(ours), Some(theirs)] = both
            && [ours, theirs].iter().all(|seen| seen.rest == Rest::Cpu && seen.value.is_some())
        {
            let is_shared = ours.shared.is_some() && ours.shared == theirs.shared;
            let tensor = Topic::Tensor(Name { model: 0, path: named.path.clone() });
            verdicts.check(Clause::MemoryShared, tensor.differs(Fact::Shared(true), Fact::Shared(is_shared)));
        }
    }
    let (before, now) = (record.earlier.disk, record.now.disk);
    if matches!(record.operation, Operation::Dispatch | Operation::Offload) && now > before {
        let most = before + record.after.disk_allowance();
        verdicts.check(Clause::MemoryShared, Topic::OffloadFolders.exceeds(most, now));
    }
}

/// Judges the bytes that are left once every rank has dropped its model.
pub fn judge_shared_left(bytes: u64, verdicts: &mut Verdicts) {
    verdicts.check(Clause::MemorySharedFreed, Topic::SharedMemory.exceeds(0, bytes));
}
