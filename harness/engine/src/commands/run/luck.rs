//! Recognising, on real GPUs, the known failures that show there only by luck.
//!
//! A race or a reused address gives wrong values, as many other bugs do. Simulated devices tell them apart.

use offcheck_protocol::{AddressReuse, Devices};

use super::{job::Job, witnesses::is_left_to_luck};
use crate::{
    case::{Case, real::RealCase},
    findings::triage,
    support::error::{Result, unless_broken},
    worker::{Worker, execute::Failure},
};

impl Job<'_> {
    /// Counts a failure with the known one that its case shows on simulated devices, and returns that one's index.
    pub(super) fn count_as_luck(&mut self, failure: &Failure) -> Result<Option<usize>> {
        let has_any = self.untried.iter().any(|known| is_left_to_luck(&self.worker, known));
        if !has_any || !self.excuses || self.pursuit.is_advisory() {
            return Ok(None);
        }
        let mut other = match self.simulated.take() {
            Some(started) => started,
            None => {
                let mut launch = self.worker.launch.clone();
                launch.coverage = None;
                unless_broken(Worker::start(&launch, Devices::Sim, self.worker.limits))?
            }
        };
        let counted = other.as_mut().map_or(Ok(None), |other| {
            std::mem::swap(&mut self.worker, other);
            let counted = self.count_simulated(failure);
            std::mem::swap(&mut self.worker, other);
            counted
        });
        self.simulated = Some(other);
        counted
    }

    fn count_simulated(&mut self, failure: &Failure) -> Result<Option<usize>> {
        let case = failure.case.up_to(failure.step);
        let shown = match triage::attempt(&mut self.worker, &reusing(&case, AddressReuse::Never))? {
            // It takes no luck.
            Some(shown) if shown.symptom().race.is_none() => None,
            None if case.processes() == 1 => {
                triage::attempt(&mut self.worker, &reusing(&case, AddressReuse::Immediate))?
            }
            shown => shown,
        };
        shown.map_or(Ok(None), |shown| Ok(self.count(shown, |cause| cause.known.is_some())?.ok()))
    }
}

/// With this rule for all addresses, as a GPU holds none back for a case that asks it to.
fn reusing(case: &Case, reuse: AddressReuse) -> Case {
    match &case.real {
        Some(real) => Case { real: Some(RealCase { reuse, ..real.without_reuse() }), ..case.clone() },
        None => Case { reuse, ..case.clone() },
    }
}
