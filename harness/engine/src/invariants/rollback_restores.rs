//! Rollback restores bytes, ties and storage tier, once, and never over a later write.

use offcheck_protocol::{Clause, Operation, Refusal};

use super::{Ending, Mismatch, Moment, Verdicts, drift::layout_change};
use crate::model::Duty;

pub fn judge(moment: &Moment<'_>, verdicts: &mut Verdicts) {
    if moment.operation != Operation::Rollback {
        return;
    }
    if matches!(&moment.script.duty, Duty::Refuse(reasons) if reasons != &[Refusal::ReadOnly]) {
        let unrefused = moment.ending == Ending::Unrefused;
        verdicts.check(
            Clause::RollbackStale,
            unrefused.then(|| Mismatch::new("a stale rollback", "a refusal", "no error")),
        );
    }
    if !moment.accountable() {
        return;
    }
    let loaded = || moment.drift.loaded.mismatch.clone();
    match (moment.ending, moment.script.written) {
        (Ending::Taken, Some(_)) => {
            verdicts.check(Clause::RollbackBytes, moment.drift.first_value().or_else(loaded));
            verdicts.check(Clause::RollbackLayout, layout_change(moment.after, moment.earlier, moment.now));
        }
        (Ending::Taken, None) => verdicts.check(Clause::RollbackIdempotent, moment.trace()),
        (Ending::Refused | Ending::Faulted, _) => {
            verdicts.check(Clause::RollbackNoTrace, moment.trace().or_else(loaded))
        }
        _ => {}
    }
}
