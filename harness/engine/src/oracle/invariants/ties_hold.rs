//! Resident aliases share storage, and a write shows through all aliases and no other name.

use offcheck_protocol::Clause;

use super::{StepRecord, Verdicts};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    let diff = &record.diff;
    diff.ties.parameters.report(Clause::TiesStorage, verdicts);
    diff.ties.buffers.report(Clause::TiesBuffers, verdicts);
    diff.separate.report(Clause::TiesSeparate, verdicts);

    let Some(cell) = record.plan.written.filter(|_| record.accountable()) else { return };
    let (net, written) = (record.net(), (record.plan.model, cell));
    let (missed, others): (Vec<_>, Vec<_>) =
        diff.values.iter().partition(|wrong| (wrong.model, wrong.cell) == written);
    if net.slots_of(cell).len() > 1 {
        // A write that reached no name at all says nothing about the tie.
        let names = net.names().iter().filter(|named| named.cell == cell).count();
        verdicts.check(
            Clause::TiesWrite,
            missed.first().filter(|_| missed.len() < names).map(|wrong| wrong.mismatch.clone()),
        );
    }
    let leaked = others.iter().find(|wrong| wrong.observed.as_ref() == Some(&net.cells[cell].value));
    verdicts.check(Clause::TiesSeparate, leaked.map(|wrong| wrong.mismatch.clone()));
}
