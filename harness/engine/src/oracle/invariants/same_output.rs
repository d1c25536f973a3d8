//! Forward equals the oracle's, in values, dtype and container types.

use offcheck_protocol::{Answer, Clause, Container};

use super::{Mismatch, StepRecord, Verdicts};
use crate::support::values::{decode, type_of};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    let (Some(pass), Some(Answer::Output { value, container })) = (&record.plan.pass, record.answer()) else {
        return;
    };
    let expected = &pass.output;
    let (wanted, got) = (type_of(expected.dtype, &expected.shape), type_of(value.dtype, &value.shape));
    verdicts.check(Clause::OutputDtype, (wanted != got).then(|| Mismatch::new("the output", wanted, got)));
    // By number and not by bytes, since a remainder may be a negative zero.
    let same = decode(expected).eq(decode(value));
    verdicts.check(
        Clause::OutputValues,
        (!same).then(|| Mismatch::of_values("the output", expected, value)).flatten(),
    );

    let differs = |subject: String, expected: Container, observed: Option<Container>| {
        let shown = observed.map_or("another type".to_owned(), |container| format!("a {container}"));
        (observed != Some(expected)).then(|| Mismatch::new(subject, format!("a {expected}"), shown))
    };
    let calls =
        pass.calls.iter().zip(&record.outcome.trace.calls).filter(|((id, _), call)| *id == call.module);
    let input = calls.into_iter().find(|((_, expected), call)| call.container != Some(*expected)).and_then(
        |((id, expected), call)| {
            differs(format!("the input of {}", record.net().name_of(*id)), *expected, call.container)
        },
    );
    let mismatch = input.or_else(|| differs("the output".into(), pass.container, *container));
    if mismatch.is_some() || pass.calls.iter().any(|(_, container)| *container != Container::Tensor) {
        verdicts.check(Clause::OutputContainers, mismatch);
    }
}
