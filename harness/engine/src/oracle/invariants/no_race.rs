//! `no-race`: work that can overlap is ordered wherever it shares memory. The simulator finds the races.

use offcheck_protocol::{
    Clause,
    race::{AccessKind, Order, Race},
};

use super::{StepRecord, Verdicts};
use crate::oracle::evidence::{Fact, Mismatch, Name, Topic};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    judge_order(&record.now.order, verdicts);
}

pub fn judge_order(Order { side_stream, non_blocking, races }: &Order, verdicts: &mut Verdicts) {
    // Later races often follow from the first, and a failure has one cause.
    if let Some(race) = races.first() {
        verdicts.check(clause_of(race), Some(mismatch(race)));
        return;
    }
    let possible = [
        (Clause::RaceStreams, side_stream),
        (Clause::RaceReuse, side_stream),
        (Clause::RaceHost, non_blocking),
    ];
    possible.into_iter().filter(|(_, could)| **could).for_each(|(clause, _)| verdicts.check(clause, None));
}

fn clause_of(race: &Race) -> Clause {
    match &race.accesses.second {
        second if second.stream.is_none() => Clause::RaceHost,
        second if second.kind == AccessKind::Reuse => Clause::RaceReuse,
        _ => Clause::RaceStreams,
    }
}

fn mismatch(race: &Race) -> Mismatch {
    let topic = match race.tensor.clone() {
        Some((model, path)) => Topic::Tensor(Name { model, path }),
        None => Topic::Unnamed { device: race.device, shape: race.shape.clone() },
    };
    topic.mismatch(Fact::Wait(race.missing), Fact::Race(Box::new(race.accesses.clone())))
}
