//! Going on past a tree's failure, which ends its case and would hide what the later steps do.

use offcheck_protocol::{Operation, Property};

use super::job::Job;
use crate::{
    case::{Case, Step},
    findings::reduce,
    support::dice::Dice,
    worker::execute::Failure,
};

impl Job<'_> {
    /// The case without what its failure needs, if later steps are left to judge. It does not depend on what the
    /// search has found, so only a known failure can name a feature to take out. Otherwise the step goes, and
    /// one that places the model gives way to a plain one.
    pub(super) fn past(&self, case: &Case, failure: &Failure) -> Option<Case> {
        let (step, later) = case.steps.get(failure.step..)?.split_first()?;
        let (operation, capabilities) = (step.op.operation(), &self.worker.capabilities);
        let is_hidden = |it: Operation| it != operation && it != Operation::Forward;
        if failure.is_breakdown() || !later.iter().any(|it| is_hidden(it.op.operation())) {
            return None;
        }
        let mut dice = Dice::new(case.fingerprint());
        let ledger = self.ledger();
        let mut entries = ledger.causes.iter().filter_map(|cause| cause.known.as_ref());
        let known = entries.find(|it| it.describes(failure) && failure.tags.has_all(&it.needs));
        let need =
            known.and_then(|it| dice.pick(it.needs.iter().copied().filter(|it| it.is_unusual_feature())));
        drop(ledger);
        let rest = match need.and_then(|need| reduce::without(case, need, capabilities)) {
            Some(rest) => rest,
            None if operation.is(Property::Places) => {
                let mut plain = case.clone();
                plain.steps[failure.step].options.clear();
                let is_other = |it: &Case| it.steps[failure.step].op != step.op;
                dice.pick(reduce::offloaded_otherwise(&plain, capabilities).into_iter().filter(is_other))?
            }
            None => {
                let is_kept = |(at, it): &(usize, Step)| *at < failure.step || it.op.operation() != operation;
                let steps =
                    case.steps.iter().cloned().enumerate().filter(is_kept).map(|(_, it)| it).collect();
                reduce::valid(Case { steps, ..case.clone() }, capabilities)?
            }
        };
        rest.steps.iter().skip(failure.step).any(|it| is_hidden(it.op.operation())).then_some(rest)
    }
}
