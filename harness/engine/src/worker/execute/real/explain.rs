//! From what a step of a real model broke to a failure: where it lies, and whether it was promised.

use offcheck_protocol::{
    Clause, Feature, Status,
    real::{Ask, Look, Seen, Spot, Summary, Told},
};

use super::{
    Run,
    open::{self, Fallible},
};
use crate::{
    case::{
        Stance, Tag,
        real::{Purpose, RealCase, SURGERY, traits, words},
    },
    oracle::{
        evidence::{Breakdown, Fact, Mismatch, Topic},
        invariants,
        twin::{self, Sides, Site, Verdicts},
    },
    source::layouts,
    support::{error::Result, path},
    worker::execute::{Decline, Failure, Raised, Rank, breakdown, trial::Breaches},
};

const SPLIT_BLOCK: &str = "the map splits a module of the model's `_no_split_modules`";
const CHILD_READ: &str = "a module reads a child's tensor, and the adapter does not accept `ancestor-hook`";
const INPUTS_ELSEWHERE: &str =
    "the inputs start on another device, and without `ancestor-hook` only layers move them";

impl Run<'_> {
    /// Returns whether the verdicts end the case. If any is a breach, it first makes sure that the twin agrees
    /// with itself, and runs both sides again to see where they part.
    pub(super) fn record(&mut self, sides: Sides<'_>, mut verdicts: Verdicts) -> Fallible<bool> {
        let (step, (plain, seen)) = (sides.step(), sides.now());
        let (case, raised) = (sides.case.up_to(step), seen.status != Status::Done);
        let matters = |clause| self.trial.stance(&self.worker.capabilities, clause) != Stance::NotClaimed;
        let is_news = |(clause, it): &(Clause, Option<Mismatch>)| {
            it.is_some() && matters(*clause) && !self.trial.advises(*clause)
        };
        // A fault's verdicts owe nothing to the twin, and a second look would not meet the fault.
        let looks = verdicts.iter().any(is_news) && !seen.fired && case.at.is_none();
        // The place of a generated model's failure comes from reducing it, which runs this many times.
        // A step that saves a checkpoint leaves no model to look at.
        let has_model = !case.is_generated() && plain.flaws.is_none();
        let values = looks && has_model && (!raised || case.last_edit(step).is_some() || case.is_program());
        let is_users = |each: usize| (each > 0 && case.name(each) == SURGERY) || case.is_program();
        let look = |each: usize| Look { slots: values, values, closely: each == step || is_users(each) };
        let (mut twin, mut offloaded) = (Vec::new(), Vec::new());
        // A program may raise by chance.
        if looks && (!raised || case.is_program()) {
            let edits = case.last_edit(step).is_some();
            let again = |each| Look { slots: edits && each == step, values: true, closely: false };
            let again = or_stop!(open::walk(self.worker, &case, true, again));
            if again
                .last()
                .is_none_or(|it| it.results() != plain.results() || (edits && it.slots != plain.slots))
            {
                self.trial.decline(step, Decline::Unsteady, unsteady(case.name(step)));
                return Ok(Ok(true));
            }
        }
        if values {
            twin = or_stop!(open::walk(self.worker, &case, true, look));
        }
        if values || (looks && case.purpose(step) == Purpose::Run && !case.is_generated()) {
            offloaded = or_stop!(open::walk(self.worker, &case, false, look));
        }
        let twin = if twin.is_empty() { sides.twin } else { &twin };
        let offloaded = if offloaded.is_empty() { sides.offloaded } else { &offloaded };
        let close = Sides { case: &case, twin, offloaded: &offloaded[..offloaded.len().min(twin.len())] };
        for (_, mismatch) in verdicts.iter_mut().filter(|(clause, _)| *clause == Clause::OutputValues) {
            if let Some(mismatch) = mismatch.as_mut().filter(|_| seen.flaws.is_none()) {
                or_stop!(self.measure(&case, plain, seen, mismatch));
            }
        }
        let of_values = verdicts.iter().any(|(clause, it)| it.is_some() && twin::is_of_values(*clause));
        let lost = twin::lost_value(close).filter(|_| values && of_values);
        if looks {
            self.release_unpromised(close, sides, &verdicts, lost.as_ref());
        }
        let mut sorted = invariants::Verdicts::default();
        let alive = [Clause::ValidNoCrash, Clause::ValidNoHang].map(|clause| (clause, None));
        verdicts.iter().cloned().chain(alive).for_each(|(clause, it)| sorted.check(clause, it));
        let mut trial = std::mem::take(&mut self.trial);
        let failure = |mut breaches: Breaches| {
            // The first in the order of judging, which is that of cause and effect.
            let first =
                verdicts.iter().find_map(|(clause, _)| breaches.iter().find(|(its, _)| its == clause));
            let site = Site::of(&self.outline.architecture, first.unwrap_or(&breaches[0]), sides, close);
            if let Some(lost) = lost
                .clone()
                .filter(|_| self.worker.capabilities.stance(Clause::StateValues) == Stance::Claimed)
            {
                breaches.retain(|(clause, _)| *clause != Clause::StateValues);
                breaches.push((Clause::StateValues, lost));
            }
            let mut case = sides.case.clone();
            (case.context.planned, case.context.culprit) = (sides.planned().cloned(), site.tensor.clone());
            self.failure(case, step, breaches, site, Raised::by(&seen.status).filter(|_| !seen.fired))
        };
        let ends = trial.record(&self.worker.capabilities, step, sorted, |_| (true, true), failure);
        self.trial = trial;
        // The second look has replaced the model that the next step would need.
        if looks && !ends && step < sides.case.steps.len() {
            or_stop!(open::walk(self.worker, &case, false, |_| Look::default()));
        }
        Ok(Ok(ends))
    }

    pub(super) fn broke_down(&mut self, case: &RealCase, step: usize, how: Breakdown) -> Result<()> {
        let what = if how.is_hang() { "a hang" } else { "a crash" };
        let (verdicts, stderr) = (breakdown(self.worker, step, how)?, self.worker.take_stderr());
        let architecture = &self.outline.architecture;
        let key = match case.is_generated() {
            true => what.to_owned(),
            false => format!("{what} in {} of {architecture}", case.name(step)),
        };
        let site = Site { key, ..Site::bare(architecture, case, step, None) };
        let mut trial = std::mem::take(&mut self.trial);
        let failure = |breaches| Failure {
            stderr: stderr.clone(),
            ..self.failure(case.clone(), step, breaches, site.clone(), None)
        };
        trial.record(&self.worker.capabilities, step, verdicts, |_| (true, true), failure);
        self.trial = trial;
        Ok(())
    }

    fn failure(
        &self,
        case: RealCase,
        step: usize,
        breaches: Breaches,
        site: Site,
        raised: Option<Raised>,
    ) -> Failure {
        let mut tags = case.up_to(step).tags();
        // Nearly every case has it, so a failure only has it once it is seen to need it.
        tags.remove(Feature::AddressReuse);
        // An error's function says which code ran, whichever call led there.
        if raised.is_some() {
            tags.remove(Tag::of_trait(&case.layout.way));
        }
        let is_named = breaches.iter().any(|(_, it)| matches!(it.observed, Fact::Breakdown(_)));
        let rank = case.ranks.filter(|_| !is_named).map(|_| Rank { number: case.context.rank, early: false });
        Failure { site: Some(site), raised, rank, ..Failure::new(&self.whole(case), step, tags, breaches) }
    }

    /// What the library does not promise shows in how a step has gone wrong.
    fn release_unpromised(
        &mut self,
        close: Sides<'_>,
        sides: Sides<'_>,
        verdicts: &Verdicts,
        lost: Option<&Mismatch>,
    ) {
        let (case, step, backend) = (close.case, sides.step(), &self.worker.capabilities);
        let broken =
            Vec::from_iter(verdicts.iter().filter(|(_, it)| it.is_some()).map(|(clause, _)| *clause));
        let mut has = case.traits(step);
        has.extend(Raised::by(&sides.now().1.status).map(|raised| raised.error));
        for clause in &broken {
            let has = &has | &[clause.to_string()].into();
            if let Some((why, _)) = self.outline.unpromised.iter().find(|(_, it)| traits::meets(it, &has)) {
                self.trial.release(backend, step, why, &[*clause]);
            }
        }
        // An edit comes only in a layout that holds without it.
        let is_lost = lost.is_some_and(|it| it.observed == Fact::Unedited);
        let is_users = case.follows_surgery(step) || case.is_program();
        let reads_child = |Spot { module, tensor, .. }: &Spot| {
            !self.outline.preloads && tensor.as_ref().is_some_and(|it| path::split(it).0 != module)
        };
        if is_users && is_lost {
            self.trial.released.clear();
        }
        if is_users || (is_lost && case.last_edit(step).is_some()) {
            return;
        }
        if case.layout.map.as_ref().is_some_and(|map| layouts::splits_a_block(map, &self.outline)) {
            self.trial.release(backend, step, SPLIT_BLOCK, &broken);
        } else if close.now().1.touch.as_ref().is_some_and(reads_child) {
            self.trial.release(backend, step, CHILD_READ, &broken);
        } else if !self.outline.preloads
            && words::options(case.written(step)).any(|it| words::key(it) == "inputs")
        {
            self.trial.release(backend, step, INPUTS_ELSEWHERE, &broken);
        }
    }

    /// Adds to a mismatch of outputs how large it is.
    fn measure(
        &mut self,
        case: &RealCase,
        plain: &Seen,
        seen: &Seen,
        mismatch: &mut Mismatch,
    ) -> Fallible<()> {
        let digest = |side: &Seen| {
            let is_it = |it: &&Summary| mismatch.subject == Topic::OutputPart { path: it.name.clone() };
            side.output.iter().find(is_it)?.digest.clone()
        };
        if let Some((twin, offloaded)) = digest(plain).zip(digest(seen)) {
            let each =
                or_stop!(open::ask_all(self.worker, case.ranks.unwrap_or(1), Ask::Gap { twin, offloaded }));
            let Some((_, Told::Gap(by))) = each.get(case.context.rank).or(each.first()) else {
                return Err(open::owes(self.worker));
            };
            mismatch.observed = Fact::Unlike { by: *by };
        }
        Ok(Ok(()))
    }
}

pub fn unsteady(step: &str) -> String {
    format!("{step} differs from itself even without offloading, so it cannot be judged exactly")
}
