//! Rollback restores bytes, ties and storage tier, once, and never over a later write.

use offcheck_protocol::{Clause, Operation, Refusal};

use super::{Ending, StepRecord, Verdicts, state_diff::tie_or_tier_change};
use crate::oracle::{evidence::Fact, exact::Expectation};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    if record.operation != Operation::Rollback {
        return;
    }
    if let Expectation::Refuse(reasons) = &record.plan.expectation
        && reasons != &[Refusal::ReadOnly]
    {
        let mismatch = || record.step().mismatch(Fact::Refusal(reasons.clone()), Fact::Error(None));
        verdicts.check(Clause::RollbackStale, (record.ending == Ending::Unrefused).then(mismatch));
    }
    if !record.accountable() {
        return;
    }
    let loaded = || record.diff.loaded.mismatch.clone();
    match (record.ending, record.plan.written) {
        (Ending::Taken, Some(written)) => {
            let model = record.plan.model;
            let wrong = record.diff.first_value_of(model, |cell| cell == written);
            verdicts.check(Clause::RollbackBytes, wrong.or_else(loaded));
            verdicts.check(Clause::RollbackLayout, tie_or_tier_change(model, record.earlier, record.now));
        }
        (Ending::Taken, None) => verdicts.check(Clause::RollbackIdempotent, record.trace()),
        (Ending::Refused | Ending::Faulted, _) => {
            verdicts.check(Clause::RollbackNoTrace, record.trace().or_else(loaded))
        }
        _ => {}
    }
}
