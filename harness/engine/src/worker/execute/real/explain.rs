//! From what a step of a real model broke to a failure: where it lies, and whether it was promised.

use offcheck_protocol::{
    Clause, Status,
    real::{Ask, Look, Outline, Seen, Spot, Summary, Told},
};

use super::{
    Breaches, Run,
    open::{self, Fallible},
};
use crate::{
    case::real::{Purpose, RealCase, SURGERY, traits},
    oracle::{
        evidence::{Fact, Mismatch, Topic},
        twin::{self, Sides, Site},
    },
    source::layouts,
    support::path,
    worker::execute::{Failure, Raised},
};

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
        let excused = breaches.iter().find_map(|(clause, _)| excuse(outline, sides, *clause));
        breaches.retain(|(clause, _)| excuse(outline, sides, *clause) == excused);
        let lost = twin::lost_value(close).filter(|_| values && self.claims(Clause::StateValues));
        let is_lost = lost.as_ref().is_some_and(|it| it.observed == Fact::Unedited);
        let touch = close.now().1.touch.as_ref();
        let unpromised = excused.or_else(|| unpromised(outline, sides, &breaches, touch, is_lost));
        let advisory = unpromised.is_some() || !breaches.iter().any(|(clause, _)| self.claims(*clause));
        breaches.retain(|(clause, _)| advisory || self.claims(*clause));
        let site = Site::of(&outline.architecture, &breaches[0], sides, close);
        let mut failure = Failure { unpromised, ..self.failure(step, breaches, site) };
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

    /// Adds to a mismatch of outputs how large it is.
    pub(super) fn measure(&mut self, plain: &Seen, seen: &Seen, mismatch: &mut Mismatch) -> Fallible<()> {
        let digest = |side: &Seen| {
            let is_it = |it: &&Summary| mismatch.subject == Topic::OutputPart { path: it.name.clone() };
            side.output.iter().find(is_it)?.digest.clone()
        };
        if let Some((twin, offloaded)) = digest(plain).zip(digest(seen)) {
            let Told::Gap(by) = or_stop!(open::ask(self.worker, Ask::Gap { twin, offloaded })) else {
                return Err(open::owes(self.worker));
            };
            mismatch.observed = Fact::Unlike { by };
        }
        Ok(Ok(()))
    }
}

/// Why the library does not promise what broke, if it does not. An edit comes only in a layout that holds
/// without it, so no flaw of the layout excuses a user's edit, or one that is `lost`.
fn unpromised(
    outline: &Outline,
    sides: Sides<'_>,
    breaches: &Breaches,
    touch: Option<&Spot>,
    lost: bool,
) -> Option<String> {
    let (case, edit) = (sides.case, sides.case.last_edit(sides.step()));
    let is_users = edit.is_some_and(|edit| case.name(edit) == SURGERY);
    let blames_edit = is_users || (edit.is_some() && lost);
    let covers = |names: &[String], clause| {
        names.is_empty() || names.iter().any(|it| Clause::named(it).any(|it| it == clause))
    };
    let steps = sides.offloaded.iter().enumerate().skip(usize::from(is_users));
    let steps = steps.filter(|(step, _)| !(lost && case.purpose(*step) == Purpose::Save));
    let mut marks = steps.flat_map(|(_, seen)| &seen.unpromised);
    let mark = marks.find(|mark| breaches.iter().all(|(clause, _)| covers(&mark.clauses, *clause)));
    let reason = match (mark, touch) {
        (Some(mark), _) => &mark.reason,
        _ if blames_edit => return None,
        _ if case.layout.map.as_ref().is_some_and(|map| layouts::splits_a_block(map, outline)) => SPLIT_BLOCK,
        (_, Some(Spot { module, tensor: Some(tensor), .. }))
            if !outline.preloads && path::split(tensor).0 != module =>
        {
            CHILD_READ
        }
        _ => return None,
    };
    Some(reason.to_owned())
}
