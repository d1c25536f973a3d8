//! A valid step does not raise. Crashes and hangs leave no outcome, so the executor reports them.

use offcheck_protocol::Clause;

use super::{Ending, StepRecord, Verdicts, map_valid::runs_own_map};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    verdicts.check(Clause::ValidNoCrash, None);
    verdicts.check(Clause::ValidNoHang, None);
    // These two cases have clauses of their own, which a library may leave unclaimed.
    if matches!(record.ending, Ending::Taken | Ending::Raised) && !record.retry && !runs_own_map(record) {
        verdicts.check(Clause::ValidNoError, record.error());
    }
}
