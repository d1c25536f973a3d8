//! Forward equals the oracle's, in values, dtype and container types.

use offcheck_protocol::{Answer, Clause, Container};

use super::{StepRecord, Verdicts};
use crate::{
    oracle::evidence::{Fact, Topic},
    support::values::decode,
};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    let (Some(pass), Some(Answer::Output { value, container })) = (&record.plan.pass, record.answer()) else {
        return;
    };
    let expected = &pass.output;
    verdicts.check(Clause::OutputDtype, Topic::Output.differs(Fact::type_of(expected), Fact::type_of(value)));
    // By number and not by bytes, since a remainder may be a negative zero.
    let same = decode(expected).eq(decode(value));
    verdicts.check(Clause::OutputValues, (!same).then(|| Topic::Output.contrast(expected, value)).flatten());

    let differs = |topic: Topic, expected, observed| {
        topic.differs(Fact::Container(Some(expected)), Fact::Container(observed))
    };
    let calls =
        pass.calls.iter().zip(&record.outcome.trace.calls).filter(|((id, _), call)| *id == call.module);
    let input = calls.into_iter().find(|((_, expected), call)| call.container != Some(*expected)).and_then(
        |((id, expected), call)| {
            differs(Topic::Input { path: record.net().path_of(*id) }, *expected, call.container)
        },
    );
    let mismatch = input.or_else(|| differs(Topic::Output, pass.container, *container));
    if mismatch.is_some() || pass.calls.iter().any(|(_, container)| *container != Container::Tensor) {
        verdicts.check(Clause::OutputContainers, mismatch);
    }
}
