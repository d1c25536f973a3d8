//! An invalid step is refused, with an error that says why and the state unchanged.

use offcheck_protocol::{Clause, Status};

use super::{Ending, Mismatch, StepRecord, Verdicts};
use crate::oracle::exact::Expectation;

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    let (Expectation::Refuse(reasons) | Expectation::Either(reasons)) = &record.plan.expectation else {
        return;
    };
    let expected = || {
        format!("a refusal ({})", reasons.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or "))
    };
    if record.ending == Ending::Unrefused {
        verdicts.check(Clause::ClosedRefused, Some(Mismatch::new(record.operation, expected(), "no error")));
    }
    let Status::Raised { error, message, refusal, .. } = &record.outcome.status else { return };
    verdicts.check(Clause::ClosedRefused, None);
    verdicts.check(Clause::ClosedUnchanged, record.trace());
    let kind = refusal.map_or("untyped".to_owned(), |refusal| refusal.to_string());
    let typed = refusal.is_some_and(|refusal| reasons.contains(&refusal));
    verdicts.check(
        Clause::ClosedTyped,
        (!typed).then(|| Mismatch::new(record.operation, expected(), format!("{error} ({kind}): {message}"))),
    );
}
