//! Judges the checkpoint that a step has saved: against the twin's, and then by itself, since a library may
//! offload the twin too as it works on it. The only margin of the oracle is here.

use offcheck_protocol::{
    Clause,
    real::{Drift, Flaws, Seen, Summary},
};

use super::{Verdicts, types, values};
use crate::{
    oracle::evidence::{Fact, Mismatch, Name, Topic},
    support::path,
};

/// How the names of a checkpoint's settings start.
const SETTINGS: &str = "config.json.";

pub(super) fn judge<'a>(twin: &'a Seen, seen: &'a Seen, flaws: &Flaws) -> Verdicts {
    let key = |name: &str| Topic::SavedKey { path: name.to_owned() };
    let named = |side: &'a Seen, name: &str| side.output.iter().find(|it| it.name == name);
    let unequal = twin.output.iter().find_map(|wanted| match named(seen, &wanted.name) {
        Some(found) => {
            types(key(&wanted.name), wanted, found).or_else(|| values(key(&wanted.name), wanted, found))
        }
        None => double_in(seen, wanted).is_none().then(|| key(&wanted.name).missing()),
    });
    // Any flaw may follow from that.
    if unequal.is_some() {
        return vec![(Clause::TripSaved, unequal)];
    }
    let Flaws { unwritten, unloaded, missing, unexpected, untied, drift } = flaws;
    let unwritten =
        unwritten.as_deref().map(|name| key(name).mismatch(Fact::Written(true), Fact::Written(false)));
    let apart = |name: &str, other: &str| {
        key(name).mismatch(Fact::Storage(Some(Name { model: 0, path: other.into() })), Fact::Storage(None))
    };
    let untied = untied.as_ref().map(|(name, other)| apart(name, other));
    let misfit = missing.as_deref().map(|name| key(name).missing());
    let misfit = misfit.or(unexpected.as_deref().map(|name| key(name).unwanted())).or(untied);
    let drifted = |Drift { name, by, margin }: &Drift| {
        let (wanted, found) = (Fact::NearSource { by: *margin }, Fact::NearSource { by: *by });
        (by > margin).then(|| Topic::OutputPart { path: name.clone() }.mismatch(wanted, found))
    };
    let mut verdicts = vec![(Clause::StateValues, unwritten)];
    verdicts.extend(unloaded.is_none().then_some((Clause::TripLoaded, misfit)));
    verdicts.extend(drift.as_ref().map(|drift| (Clause::OutputValues, drifted(drift))));
    // A spare tensor is the least of faults, and must hide no other.
    let is_sound = verdicts.iter().all(|(_, it)| it.is_none());
    let spare = || seen.output.iter().filter(|it| named(twin, &it.name).is_none());
    let unwanted = spare().find(|it| double_in(twin, it).is_none()).map(|it| key(&it.name).unwanted());
    let first = |it| double_in(twin, it).filter(|first| named(seen, &first.name).is_some());
    let again = spare().find_map(|it| Some(apart(&it.name, &first(it)?.name))).filter(|_| unwanted.is_none());
    if is_sound {
        verdicts.extend([(Clause::TripSaved, unwanted), (Clause::TripTiesOnce, again)]);
    }
    verdicts
}

/// The same weight under any name. A checkpoint needs only one name of a tie, and loading shows if it needs more.
fn double_in<'a>(side: &'a Seen, tensor: &Summary) -> Option<&'a Summary> {
    let is_weight = tensor.shape.len() > 1 && tensor.name.ends_with(".weight");
    side.output.iter().find(|it| is_weight && (&it.digest, &it.shape) == (&tensor.digest, &tensor.shape))
}

/// What tells a wrong checkpoint from others. The layers of a model are alike, so only a module's last name counts.
pub(super) fn symptom(architecture: &str, clause: Clause, mismatch: &Mismatch) -> Option<String> {
    let Topic::SavedKey { path: name } = &mismatch.subject else {
        return (clause == Clause::OutputValues)
            .then(|| format!("other outputs than the source's, of {architecture}"));
    };
    if let Some(setting) = name.strip_prefix(SETTINGS) {
        return Some(format!("another {} than the twin's", setting.split('.').next().unwrap_or(setting)));
    }
    let what = match (clause, &mismatch.observed) {
        (Clause::TripTiesOnce, _) => return Some("a tie is saved twice".into()),
        (Clause::TripSaved, Fact::Present(false)) => "a tensor of the twin's is not saved",
        (Clause::TripSaved, Fact::Present(true)) => "a tensor is saved that the twin lacks",
        (Clause::TripSaved, Fact::Shape { .. }) => "another dtype or shape than the twin's",
        (Clause::TripSaved, _) => "other values than the twin's",
        (Clause::StateValues, _) => "a tensor is never written",
        _ => "the checkpoint does not load whole",
    };
    let place = if name.contains('*') { name } else { path::split(path::split(name).0).1 };
    Some(format!("{what}, in {place}"))
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    const TWIN: &str = "a.weight:1 a.scale:2 config.json.tied:3";

    /// From `NAME:DIGEST` for each tensor.
    fn saved(tensors: &str) -> Seen {
        let summary = |(name, digest): (&str, &str)| Summary {
            name: name.into(),
            shape: vec![2, 2],
            digest: Some(digest.into()),
            ..Summary::default()
        };
        let output = tensors.split(' ').filter_map(|it| it.split_once(':')).map(summary).collect();
        Seen { output, ..Seen::default() }
    }

    fn drifting(by: f64) -> Flaws {
        Flaws { drift: Some(Drift { name: "logits".into(), by, margin: 1.0 }), ..Flaws::default() }
    }

    fn lacking(name: &str) -> Flaws {
        Flaws { missing: Some(name.into()), ..Flaws::default() }
    }

    #[rstest]
    #[case(TWIN, drifting(1.0), "")]
    #[case("b.weight:1 a.scale:2 config.json.tied:3", Flaws::default(), "")]
    #[case(
        "a.weight:9 a.scale:2 config.json.tied:3",
        drifting(9.0),
        "round-trip.saved: other values than the twin's, in a"
    )]
    #[case(
        "a.weight:1 config.json.tied:3",
        Flaws::default(),
        "round-trip.saved: a tensor of the twin's is not saved, in a"
    )]
    #[case(
        "a.weight:1 a.scale:2 config.json.tied:4",
        Flaws::default(),
        "round-trip.saved: another tied than the twin's"
    )]
    #[case(&format!("{TWIN} b.weight:5"), Flaws::default(), "round-trip.saved: a tensor is saved that the twin lacks, in b")]
    #[case(&format!("{TWIN} b.weight:1"), Flaws::default(), "round-trip.ties-once: a tie is saved twice")]
    #[case(&format!("{TWIN} b.weight:1"), lacking("c.bias"), "round-trip.loaded: the checkpoint does not load whole, in c")]
    #[case(TWIN, drifting(1.1), "same-output.values: other outputs than the source's, of Net")]
    #[case(TWIN, Flaws { unwritten: Some("*.scale".into()), ..Flaws::default() }, "same-state.values: a tensor is never written, in *.scale")]
    fn a_checkpoint_breaks_one_clause_with_one_symptom(
        #[case] found: &str,
        #[case] flaws: Flaws,
        #[case] said: &str,
    ) {
        let broken =
            judge(&saved(TWIN), &saved(found), &flaws).into_iter().filter_map(|(clause, mismatch)| {
                Some(format!("{clause}: {}", symptom("Net", clause, &mismatch?).unwrap()))
            });
        assert_eq!(Vec::from_iter(broken).join("; "), said);
    }

    #[test]
    fn what_was_not_looked_at_is_not_held() {
        let flaws = Flaws { unloaded: Some("no loader reads it".into()), ..Flaws::default() };
        let judged = Vec::from_iter(judge(&saved(TWIN), &saved(TWIN), &flaws).into_iter().map(|it| it.0));
        assert_eq!(judged, [Clause::StateValues, Clause::TripSaved, Clause::TripTiesOnce]);
    }
}
