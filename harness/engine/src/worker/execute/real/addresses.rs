//! Telling a real model's failures that need a freed address to be used again from all others.

use offcheck_protocol::{Devices, Feature};

use super::run_as_it_is;
use crate::{
    case::{About, real::RealCase},
    support::error::Result,
    worker::{Worker, execute::Trial},
};

/// A case that fails with addresses reused is run without that too. If it still fails, that simpler case stands for it.
/// So does one that fails with only the addresses that an edit or a program frees.
pub fn run(worker: &mut Worker, case: &RealCase, about: &About) -> Result<Trial> {
    let trial = run_as_it_is(worker, case, about)?;
    let reused = case.reuses() && worker.devices == Devices::Sim;
    let Some(failure) = trial.failure.as_ref().filter(|it| reused && !it.is_breakdown()) else {
        return Ok(trial);
    };
    let without = run_as_it_is(worker, &case.without_reuse(), about)?;
    if without.failure.as_ref().map(|it| it.step).or(without.cut_at).is_some_and(|it| it <= failure.step) {
        return Ok(if without.failure.is_some() { without } else { trial });
    }
    let step = failure.step;
    let fails_alike = |trial: &Trial| trial.failure.as_ref().is_some_and(|it| it.step == step);
    let narrower = RealCase { reuse_only_in_edits: true, ..case.clone() };
    let differs = !case.reuse_only_in_edits && (case.is_program() || case.last_edit(step).is_some());
    let its = differs.then(|| run_as_it_is(worker, &narrower, about)).transpose()?;
    let (case, mut trial) = its.filter(fails_alike).map_or((case, trial), |its| (&narrower, its));
    // It may have failed by chance.
    let fails_again = fails_alike(&run_as_it_is(worker, case, about)?);
    if let Some(failure) = trial.failure.as_mut().filter(|_| fails_again) {
        let has_ties =
            worker.open.iter().flat_map(|open| &open.outline.tensors).any(|(name, first)| name != first);
        failure.tags.add(Feature::AddressReuse);
        failure.site = failure.site.take().map(|site| site.at_reused_address(case, step, has_ties));
    }
    Ok(trial)
}
