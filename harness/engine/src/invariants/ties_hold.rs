//! Resident aliases share storage, and a write shows through all aliases and no other name.

use offcheck_protocol::Clause;

use super::{Moment, Verdicts};

pub fn judge(moment: &Moment<'_>, verdicts: &mut Verdicts) {
    let drift = &moment.drift;
    drift.ties.parameters.report(Clause::TiesStorage, verdicts);
    drift.ties.buffers.report(Clause::TiesBuffers, verdicts);
    drift.separate.report(Clause::TiesSeparate, verdicts);

    let Some(cell) = moment.script.written.filter(|_| moment.accountable()) else { return };
    let (net, written) = (moment.net(), (moment.script.model, cell));
    let (missed, others): (Vec<_>, Vec<_>) =
        drift.values.iter().partition(|wrong| (wrong.model, wrong.cell) == written);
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
