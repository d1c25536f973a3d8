//! Counting the work of one action, for a backend that has taken on a clause about it.

use offcheck_protocol::{
    Clause, Reply, Request,
    adapter::{Ask, Told},
};

use crate::{case::Stance, oracle::invariants::Cost, support::error::Result, worker::Worker};

fn wants(worker: &Worker, clause: Clause) -> bool {
    worker.capabilities.stance(clause) != Stance::NotClaimed
}

pub fn start(worker: &Worker) -> Result<()> {
    if wants(worker, Clause::MemoryRead) { worker.disk_faults.watch_reads() } else { Ok(()) }
}

/// Comes right after the action, since looking at the model reads and copies too.
pub fn finish(worker: &mut Worker) -> Result<Cost> {
    let mut cost = Cost::default();
    if wants(worker, Clause::MemoryRead) {
        cost.opened = worker.disk_faults.files_read()?;
    }
    let counted = wants(worker, Clause::MemoryMoved) || wants(worker, Clause::MemoryAllocated);
    if counted && worker.launch.python.is_some() {
        match worker.ask(&Request::Adapter(Ask::Traffic {}))? {
            Ok(Reply::Adapter(Told::Traffic(traffic))) => cost.traffic = traffic,
            _ => return Err(worker.broken("it does not say what the action has moved")),
        }
    }
    Ok(cost)
}
