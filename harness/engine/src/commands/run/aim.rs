//! Aiming a search at a change: finding the steps without which no case runs a changed line.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use offcheck_protocol::Operation;

use crate::{
    findings::{baseline::Baseline, changed::changed_lines},
    source::Source,
    support::{error::Result, interrupt},
    worker::Worker,
};

/// The cases that are traced on both sides. An operation that one case in ten has is nearly sure to be met.
const SAMPLE: u64 = 40;
/// A change that makes cases hang must not hold up the search that would report it.
const PATIENCE: Duration = Duration::from_secs(30);

/// Empty if no case of the sample runs a changed line, or those that do have nothing special in common.
pub fn operations(tested: &mut Worker, older: &Baseline, source: &Source) -> Result<Vec<Operation>> {
    let (started, mut in_all, mut in_changed) = (Instant::now(), None, None);
    let keep = |common: &mut Option<BTreeSet<Operation>>, own: &BTreeSet<Operation>| {
        *common = Some(common.as_ref().map_or_else(|| own.clone(), |common| common & own));
    };
    for index in (0..SAMPLE).take_while(|_| started.elapsed() < PATIENCE) {
        interrupt::check()?;
        let (case, tags) = source.aimed(index, &[]);
        let own = case.steps.iter().map(|step| step.op.operation()).collect();
        keep(&mut in_all, &own);
        let narrows = in_changed.as_ref().is_none_or(|common: &BTreeSet<_>| !common.is_subset(&own));
        if narrows && older.offers(&tags) && !changed_lines(tested, older, &case)?.is_empty() {
            keep(&mut in_changed, &own);
        }
    }
    if tested.declaration.forks {
        tested.refresh()?;
    }
    Ok(in_changed.unwrap_or_default().difference(&in_all.unwrap_or_default()).copied().collect())
}
