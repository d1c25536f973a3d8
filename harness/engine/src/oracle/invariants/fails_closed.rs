//! An invalid step is refused, with an error that says why and the state unchanged.

use offcheck_protocol::{Clause, Status};

use super::{Ending, StepRecord, Verdicts};
use crate::oracle::{evidence::Fact, exact::Expectation};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    let (Expectation::Refuse(reasons) | Expectation::Either(reasons)) = &record.plan.expectation else {
        return;
    };
    let mismatch =
        || record.step().mismatch(Fact::Refusal(reasons.clone()), Fact::error_of(&record.outcome.status));
    if record.ending == Ending::Unrefused {
        verdicts.check(Clause::ClosedRefused, Some(mismatch()));
    }
    let Status::Raised { refusal, .. } = &record.outcome.status else { return };
    verdicts.check(Clause::ClosedRefused, None);
    verdicts.check(Clause::ClosedUnchanged, record.trace());
    let typed = refusal.is_some_and(|refusal| reasons.contains(&refusal));
    verdicts.check(Clause::ClosedTyped, (!typed).then(mismatch));
}
