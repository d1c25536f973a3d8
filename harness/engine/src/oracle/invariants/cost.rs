//! The part of `bounded-memory` about work: a step moves, reads and allocates only what it has reason to.

use offcheck_protocol::{Clause, Operation, adapter::Traffic};

use super::{StepRecord, Verdicts};
use crate::oracle::{
    evidence::{Topic, Work},
    exact::cost::{budget, least_read},
};

/// What a step was seen to do. Each part is absent if it was not counted.
#[derive(Clone, Debug, Default)]
pub struct Cost {
    pub traffic: Option<Traffic>,
    /// The size of each file of the case that it opened for reading.
    pub opened: Option<Vec<u64>>,
}

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    let Cost { traffic, opened } = &record.now.cost;
    // To absorb a fault, a library may do its work twice.
    let unusual = record.outcome.fired || record.after.nets.iter().any(|net| net.loosely_placed);
    if unusual || (traffic.is_none() && opened.is_none()) {
        return;
    }
    let Some(allowed) = budget(record.operation, record.plan, record.before, record.after) else { return };
    let mut check =
        |clause, work, bound, bytes| verdicts.check(clause, Topic::Work { work }.exceeds(bound, bytes));
    if let Some(traffic) = traffic {
        check(Clause::MemoryMoved, Work::MovedToDevices, allowed.to_devices, traffic.to_devices);
        check(Clause::MemoryMoved, Work::MovedToHost, allowed.to_host, traffic.to_host);
        check(Clause::MemoryAllocated, Work::Allocated, allowed.allocated, traffic.allocated);
    }
    // A load reads its whole checkpoint, wherever the tensors go.
    if let Some(sizes) =
        opened.as_ref().filter(|_| record.before.bytes_on_disk() > 0 && record.operation != Operation::Load)
    {
        check(Clause::MemoryRead, Work::Read, allowed.read, least_read(record.net(), sizes));
    }
}
