//! What decides a search's verdict and has no other place in its report. Shards must agree in all of it.

use std::collections::BTreeMap;

use super::{Search, models::Plan};
use crate::{
    findings::{baseline::Baseline, known::Known},
    support::dice::Dice,
};

pub fn of(
    search: &Search,
    known: &[Known],
    baseline: Option<&Baseline>,
    plan: Option<&Plan>,
) -> BTreeMap<String, String> {
    let commit = baseline.and_then(|baseline| baseline.source.commit.clone());
    // A short `--time` leaves them out.
    let generates = plan.is_some_and(|plan| plan.generated.is_some());
    let settings = [
        ("known failures", describe(known, search.known.is_some())),
        ("baseline commit", commit.unwrap_or("none".into())),
        ("generated models", if generates { "on" } else { "off" }.into()),
        ("--step-timeout", search.subject.step_timeout.as_secs_f64().to_string()),
        ("--memory-limit", search.subject.memory_limit.to_string()),
    ];
    let ranks = search.ranks.map(|ranks| ("--ranks", ranks.to_string()));
    settings.into_iter().chain(ranks).map(|(name, value)| (name.to_owned(), value)).collect()
}

/// By their contents, since each machine may have the file in another place.
fn describe(known: &[Known], own: bool) -> String {
    if known.is_empty() {
        return "none".into();
    }
    let contents = Vec::from_iter(known.iter().map(|it| (&it.entry, it.witness.fingerprint())));
    let digest = Dice::new(0).with(&serde_json::json!(contents).to_string()).roll();
    format!("{} {digest:016x}", if own { "own" } else { "shipped" })
}
