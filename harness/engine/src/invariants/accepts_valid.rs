//! A valid step does not raise. Crashes and hangs leave no outcome, so the executor reports them.

use offcheck_protocol::Clause;

use super::{Ending, Moment, Verdicts, map_valid::runs_own_map};

pub fn judge(moment: &Moment<'_>, verdicts: &mut Verdicts) {
    verdicts.check(Clause::ValidNoCrash, None);
    verdicts.check(Clause::ValidNoHang, None);
    // These two cases have clauses of their own, which a library may leave unclaimed.
    if matches!(moment.ending, Ending::Taken | Ending::Raised) && !moment.retry && !runs_own_map(moment) {
        verdicts.check(Clause::ValidNoError, moment.error());
    }
}
