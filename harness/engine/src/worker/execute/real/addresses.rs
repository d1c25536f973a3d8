//! Telling a real model's failures that need a freed address to be used again from all others.

use offcheck_protocol::{Devices, Feature};

use super::run_as_it_is;
use crate::{
    case::{About, real::RealCase},
    support::error::Result,
    worker::{Worker, execute::Trial},
};

/// A case that fails with addresses reused is run without that too. If it still fails, that simpler case stands for it.
pub fn run(worker: &mut Worker, case: &RealCase, about: &About) -> Result<Trial> {
    let mut trial = run_as_it_is(worker, case, about)?;
    let reused = case.reuses() && worker.devices == Devices::Sim;
    let Some(failure) = trial.failure.as_mut().filter(|it| reused && !it.is_breakdown()) else {
        return Ok(trial);
    };
    let without = run_as_it_is(worker, &case.without_reuse(), about)?;
    if without.failure.as_ref().map(|it| it.step).or(without.cut_at).is_some_and(|it| it <= failure.step) {
        return Ok(if without.failure.is_some() { without } else { trial });
    }
    // It may have failed by chance.
    let again = run_as_it_is(worker, case, about)?.failure;
    if again.is_some_and(|again| again.step == failure.step) {
        let has_ties =
            worker.open.iter().flat_map(|open| &open.outline.tensors).any(|(name, first)| name != first);
        failure.tags.add(Feature::AddressReuse);
        failure.site = failure.site.take().map(|site| site.at_reused_address(case, failure.step, has_ties));
    }
    Ok(trial)
}
