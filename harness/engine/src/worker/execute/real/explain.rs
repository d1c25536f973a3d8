//! From what a step of a real model broke to a failure: where it lies, and whether it was promised.

use offcheck_protocol::{
    Clause, Status,
    real::{Ask, Look, Outline, Seen, Spot, Told},
};

use super::{
    Breaches, Run,
    open::{self, Fallible},
};
use crate::{
    case::real::{Purpose, RealCase, traits},
    oracle::{
        evidence::{Fact, Mismatch, Topic},
        twin::{self, Sides, Site},
    },
    source::layouts,
    support::path,
    worker::execute::{Failure, Raised},
};

const AFTER_ROUNDING: &str = "rounding in an earlier step may have changed which token or expert is chosen";
const SPLIT_BLOCK: &str = "the map splits a module of the model's `_no_split_modules`";
const CHILD_READ: &str = "a module reads a child's tensor, and the adapter does not accept `ancestor-hook`";

/// Why the adapter does not promise a clause for this generated model, if one of its conditions says so.
fn excuse(outline: &Outline, sides: Sides<'_>, clause: Clause) -> Option<String> {
    let mut has = sides.case.traits(sides.step());
    has.insert(clause.to_string());
    if let Status::Raised { error, .. } = &sides.now().1.status {
        has.insert(error.clone());
    }
    outline
        .unpromised
        .iter()
        .find(|(_, condition)| traits::meets(condition, &has))
        .map(|(why, _)| why.clone())
}

impl Run<'_> {
    /// Makes sure that the twin agrees with itself, and then runs both sides again to see where they part.
    pub(super) fn explain(
        &mut self,
        outline: &Outline,
        sides: Sides<'_>,
        mut breaches: Breaches,
    ) -> Fallible<()> {
        let (step, (plain, seen)) = (sides.step(), sides.now());
        let case = RealCase { steps: sides.case.steps[..step].to_vec(), ..sides.case.clone() };
        let raised = seen.status != Status::Done;
        if !raised {
            let again = or_stop!(open::walk(self.worker, &case, true, |_| Look::default()));
            if again.last().is_none_or(|again| again.output != plain.output) {
                self.trial.twin_failed = true;
                let name = case.name(step);
                return self.decline(
                    step,
                    format!("the twin differs from itself in {name}, so it cannot be judged exactly"),
                );
            }
        }
        // The site of a generated model comes from reducing it, which runs this many times.
        let values = !case.is_generated() && (!raised || case.last_edit(step).is_some());
        let look = |each: usize| Look { slots: values, values, closely: each == step };
        let (mut twin, mut offloaded) = (sides.twin.to_vec(), sides.offloaded.to_vec());
        if values {
            twin = or_stop!(open::walk(self.worker, &case, true, look));
        }
        if values || (case.purpose(step) == Purpose::Run && !case.is_generated()) {
            offloaded = or_stop!(open::walk(self.worker, &case, false, look));
        }
        offloaded.truncate(twin.len());
        let close = Sides { case: &case, twin: &twin, offloaded: &offloaded };
        // What a condition excuses must not stand for what it does not.
        let is_promised = |clause: Clause| self.claims(clause) && excuse(outline, sides, clause).is_none();
        if breaches.iter().any(|(clause, _)| is_promised(*clause)) {
            breaches.retain(|(clause, _)| is_promised(*clause));
        }
        let unpromised = breaches.iter().find_map(|(clause, _)| excuse(outline, sides, *clause));
        breaches.retain(|(clause, _)| excuse(outline, sides, *clause) == unpromised);
        let unpromised =
            unpromised.or_else(|| self.unpromised(outline, sides, &breaches, close.now().1.touch.as_ref()));
        let advisory = unpromised.is_some() || !breaches.iter().any(|(clause, _)| self.claims(*clause));
        breaches.retain(|(clause, _)| advisory || self.claims(*clause));
        let site = Site::of(&outline.architecture, &breaches[0], sides, close);
        let mut failure = Failure { unpromised, ..self.failure(step, breaches, site) };
        let lost = twin::lost_value(close).filter(|_| values && self.claims(Clause::StateValues));
        if let Some(lost) = lost {
            failure.breaches.retain(|(clause, _)| *clause != Clause::StateValues);
            failure.breaches.push((Clause::StateValues, lost));
        }
        if let Status::Raised { error, origin, .. } = &seen.status {
            failure.raised = Some(Raised { error: error.clone(), origin: origin.clone() });
        }
        if advisory {
            (self.trial.cut_at, self.trial.advisories) = (Some(step), vec![failure]);
        } else {
            self.trial.failure = Some(failure);
        }
        Ok(Ok(()))
    }

    fn unpromised(
        &self,
        outline: &Outline,
        sides: Sides<'_>,
        breaches: &Breaches,
        touch: Option<&Spot>,
    ) -> Option<String> {
        let covers = |names: &[String], clause| {
            names.is_empty() || names.iter().any(|it| Clause::named(it).any(|it| it == clause))
        };
        let mut marks = sides.offloaded.iter().flat_map(|seen| &seen.unpromised);
        let mark = marks.find(|mark| breaches.iter().all(|(clause, _)| covers(&mark.clauses, *clause)));
        let reason = match (mark, touch) {
            (Some(mark), _) => &mark.reason,
            _ if sides.case.layout.map.as_ref().is_some_and(|map| layouts::splits_a_block(map, outline)) => {
                SPLIT_BLOCK
            }
            (_, Some(Spot { module, tensor: Some(tensor), .. }))
                if !outline.preloads && path::split(tensor).0 != module =>
            {
                CHILD_READ
            }
            (_, None) if self.trial.caveat.is_some() && breaches[0].0 == Clause::OutputValues => {
                AFTER_ROUNDING
            }
            _ => return None,
        };
        Some(reason.to_owned())
    }

    /// Adds to a mismatch of outputs how large it is. Returns whether every difference is rounding.
    pub(super) fn measure(&mut self, plain: &Seen, seen: &Seen, mismatch: &mut Mismatch) -> Fallible<bool> {
        for wanted in &plain.output {
            let found = seen.output.iter().find(|it| it.name == wanted.name && it.digest != wanted.digest);
            let Some(found) = found else { continue };
            let Some((twin, offloaded)) = wanted.digest.clone().zip(found.digest.clone()) else {
                return Ok(Ok(false));
            };
            let Told::Gap(gap) = or_stop!(open::ask(self.worker, Ask::Gap { twin, offloaded })) else {
                return Err(open::owes(self.worker));
            };
            let part = Topic::OutputPart { path: wanted.name.clone() };
            *mismatch = part.mismatch(Fact::AsTwin, Fact::Unlike { by: gap.largest });
            if !twin::is_rounding(gap, self.case.layout.dtype) {
                return Ok(Ok(false));
            }
        }
        Ok(Ok(true))
    }
}
