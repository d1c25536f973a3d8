//! A change that the user can make, and under which a real model's failing cases have been seen to pass.

mod changes;

use offcheck_protocol::{
    Clause,
    real::{self, Ask, Clue, Told},
};

use super::{Cause, Cure};
use crate::{
    case::real::RealCase,
    oracle::twin::{Slip, is_of_values},
    support::error::{Result, unless_broken},
    worker::{
        Worker,
        execute::{self, Decline, Failure, real::open},
    },
};

/// Each further failure adds a clue. A model that needs more has no cure that is short enough to read.
const MOST_CLUES: usize = 8;

/// What came of the cases with a change.
enum Outcome {
    /// So many of those that had failed now pass. With more offloaded, another placeholder may still be used.
    Cured(usize, Option<Clue>),
    Fails(Clue),
    Unjudged,
}

struct Search<'a> {
    worker: &'a mut Worker,
    cause: &'a Cause,
    others: &'a [Cause],
    /// The cause's own comes first.
    failing: Vec<RealCase>,
}

/// The first change that cures a cause. Its cases may go on to fail for one of the `others`.
pub fn find(worker: &mut Worker, cause: &Cause, others: &[Cause]) -> Result<Option<Cure>> {
    let failure = &cause.failure;
    // Nearly any change moves an address, and so would seem to cure it.
    if failure.needs_reuse() {
        return Ok(None);
    }
    let is_curable =
        |case: &RealCase| !case.is_generated() && case.fault.is_none() && !failure.is_breakdown();
    let Some(own) = failure.case.up_to(failure.step).real.filter(is_curable) else { return Ok(None) };
    let alike =
        cause.examples.iter().flat_map(|case| &case.real).filter(|it| it.model == own.model && **it != own);
    let failing = [own.clone()].into_iter().chain(alike.cloned()).collect();
    worker.refresh()?;
    // The finding stands without this.
    Ok(unless_broken(Search { worker, cause, others, failing }.first())?.flatten())
}

impl Search<'_> {
    fn first(&mut self) -> Result<Option<Cure>> {
        let (own, failure) = (self.failing[0].clone(), &self.cause.failure);
        // Under the worker's cures, where tensors rest is not judged.
        if failure.clauses().all(|clause| is_of_values(clause) || clause == Clause::MemoryLeak) {
            for cure in self.suggested(&[clue_of(failure)])? {
                if let Some(cure) = self.grown(cure)? {
                    return Ok(Some(cure));
                }
            }
        }
        for (advice, change) in changes::of(&own, &self.cause.needs) {
            if let Outcome::Cured(cases, _) = self.attempt(&*change)? {
                return Ok(Some(Cure { advice, lines: None, cases }));
            }
        }
        Ok(None)
    }

    fn suggested(&mut self, clues: &[Clue]) -> Result<Vec<real::Cure>> {
        let RealCase { model, layout, .. } = &self.failing[0];
        let (way, accelerators) = (layout.way.clone(), layout.accelerators().len());
        let request = Ask::Cures { clues: clues.to_vec(), way, accelerators };
        if open::open(self.worker, model)?.is_err() {
            return Ok(Vec::new());
        }
        Ok(if let Ok(Told::Cures(cures)) = open::ask(self.worker, request)? { cures } else { Vec::new() })
    }

    /// A cure of this kind, with all that the failures which come next add to it.
    fn grown(&mut self, mut cure: real::Cure) -> Result<Option<Cure>> {
        let (mut clues, mut best) = (vec![clue_of(&self.cause.failure)], None);
        while clues.len() <= MOST_CLUES {
            let next = match self.attempt(&with(&cure))? {
                Outcome::Cured(cases, next) => {
                    best = Some((cure.clone(), cases));
                    next
                }
                Outcome::Fails(next) => Some(next),
                Outcome::Unjudged => None,
            };
            let Some(next) = next else { break };
            clues.push(next);
            let wider = self.suggested(&clues)?.into_iter().find(|it| it.kind == cure.kind && *it != cure);
            let Some(wider) = wider else { break };
            cure = wider;
        }
        let Some((cure, cases)) = best else { return Ok(None) };
        let mut advice = cure.advice;
        if let Some(also) = cure.also
            && matches!(self.attempt(&with(&also))?, Outcome::Cured(..))
        {
            advice = format!("{} Or else: {advice}", also.advice);
        }
        Ok(Some(Cure { advice, lines: Some(cure.lines).filter(|it| !it.is_empty()), cases }))
    }

    fn attempt(&mut self, change: &dyn Fn(&mut RealCase)) -> Result<Outcome> {
        let (mut passed, mut further) = (0, None);
        // A reduced case offloads so little that any cure may leave nothing of it.
        let wide = changes::with_all_offloaded(&self.failing[0]);
        for (index, case) in self.failing.iter().chain(&wide).enumerate() {
            let mut case = case.clone();
            change(&mut case);
            let mut trial = execute::run(self.worker, &case.into())?;
            let has_failed = index < self.failing.len();
            let unpromised = trial.advisories.iter().find(|it| it.unpromised.is_some()).cloned();
            match trial.failure.take().or(unpromised) {
                Some(next) if self.cause.describes(&next) || index == 0 => {
                    return Ok(Outcome::Fails(clue_of(&next)));
                }
                Some(next) if has_failed && !self.others.iter().any(|other| other.describes(&next)) => {
                    return Ok(Outcome::Fails(clue_of(&next)));
                }
                Some(next) if next.site.as_ref().is_some_and(|it| it.slip == Some(Slip::UsesPlaceholder)) => {
                    further = Some(clue_of(&next));
                }
                None if trial.is_clean() => passed += usize::from(has_failed),
                None if index == 0 && trial.declined_by != Decline::Idle => return Ok(Outcome::Unjudged),
                _ => {}
            }
        }
        Ok(if passed > 0 { Outcome::Cured(passed, further) } else { Outcome::Unjudged })
    }
}

fn with(cure: &real::Cure) -> impl Fn(&mut RealCase) {
    |case| case.context.cure = Some(cure.clone())
}

fn clue_of(failure: &Failure) -> Clue {
    let site = failure.site.clone().unwrap_or_default();
    // A reduced case offloads only the part that it needs.
    Clue {
        module: site.module.or(site.offloaded.first().cloned()),
        tensor: site.tensor,
        line: site.line.map(|line| line.text),
    }
}
