//! An invalid step is refused, with an error that says why and the state unchanged.

use offcheck_protocol::{Clause, Status};

use super::{Ending, Mismatch, Moment, Verdicts};
use crate::model::Duty;

pub fn judge(moment: &Moment<'_>, verdicts: &mut Verdicts) {
    let (Duty::Refuse(reasons) | Duty::Either(reasons)) = &moment.script.duty else { return };
    let expected = || {
        format!("a refusal ({})", reasons.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or "))
    };
    if moment.ending == Ending::Unrefused {
        verdicts.check(Clause::ClosedRefused, Some(Mismatch::new(moment.operation, expected(), "no error")));
    }
    let Status::Raised { error, message, refusal, .. } = &moment.outcome.status else { return };
    verdicts.check(Clause::ClosedRefused, None);
    verdicts.check(Clause::ClosedUnchanged, moment.trace());
    let kind = refusal.map_or("untyped".to_owned(), |refusal| refusal.to_string());
    let typed = refusal.is_some_and(|refusal| reasons.contains(&refusal));
    verdicts.check(
        Clause::ClosedTyped,
        (!typed).then(|| Mismatch::new(moment.operation, expected(), format!("{error} ({kind}): {message}"))),
    );
}
