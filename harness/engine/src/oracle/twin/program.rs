//! What a program computed and saved, against what it did with everything on one device.

use offcheck_protocol::{
    Clause,
    real::{Seen, Summary},
};

use super::{Verdicts, outputs, tensor_at, types, values};
use crate::oracle::evidence::Topic;

/// They are about the user's program, whatever the library claims for itself.
pub const CLAUSES: [Clause; 6] = [
    Clause::ValidNoError,
    Clause::OutputValues,
    Clause::OutputDtype,
    Clause::OutputContainers,
    Clause::TripSaved,
    Clause::StateValues,
];

pub(super) fn judge(twin: &Seen, seen: &Seen) -> Verdicts {
    let mut verdicts = Verdicts::new();
    if !twin.output.is_empty() || !seen.output.is_empty() {
        verdicts.extend(outputs(twin, seen));
    }
    let find = |all: &[Summary], like: &Summary| all.iter().find(|it| it.name == like.name).cloned();
    let key = |it: &Summary| Topic::SavedKey { path: it.name.clone() };
    if !twin.saved.is_empty() {
        let wrong = twin.saved.iter().find_map(|wanted| match find(&seen.saved, wanted) {
            Some(got) => types(key(wanted), wanted, &got).or_else(|| values(key(wanted), wanted, &got)),
            None => Some(key(wanted).missing()),
        });
        // A folder that only one side has is the library's store.
        let is_shared =
            |got: &&Summary| twin.saved.iter().any(|it| place_of(&it.name) == place_of(&got.name));
        let extra = seen.saved.iter().filter(is_shared).find(|got| find(&twin.saved, got).is_none());
        verdicts.push((Clause::TripSaved, wrong.or(extra.map(|it| key(it).unwanted()))));
    }
    let readable = seen.held.iter().filter(|it| it.digest.is_some());
    let pairs = Vec::from_iter(readable.filter_map(|got| Some((find(&twin.held, got)?, got))));
    if !pairs.is_empty() {
        let wrong = pairs.iter().find_map(|(wanted, got)| values(tensor_at(&got.name), wanted, got));
        verdicts.push((Clause::StateValues, wrong));
    }
    verdicts
}

/// A saved tensor is named as `TENSOR in PLACE`.
pub(super) fn without_place(name: &str) -> &str {
    name.split_once(" in ").map_or(name, |(tensor, _)| tensor)
}

fn place_of(name: &str) -> &str {
    &name[without_place(name).len()..]
}
