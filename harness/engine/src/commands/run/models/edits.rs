//! The edits that a model takes in a layout: the user's surgery, or else the adapter's own steps.

use std::collections::BTreeMap;

use offcheck_protocol::real::{Layout, Look, OwnStep};

use super::{
    Models,
    choice::Chooser,
    model::{Stop, Visit},
};
use crate::{
    case::real::{Context, FORWARD, RealCase, SURGERY, words},
    source::layouts::RANDOM,
    support::error::Result,
    worker::execute::{
        Failure, Trial,
        real::{open, twin_failure, unsteady},
    },
};

/// How often an edit must do the same to the twin. One that picks among a few things may repeat by chance.
const REPEATS: usize = 8;

impl Visit<'_, '_> {
    /// An edit that fails on the twin, changes nothing there, or differs from itself, gets no verdict.
    pub fn check_surgery(&mut self, like: &RealCase) -> Result<Stop> {
        let Some(surgery) = self.models.search.surgery.clone() else { return Ok(None) };
        let layout = Layout { way: like.layout.way.clone(), dtype: self.dtype, ..Layout::default() };
        let edited =
            std::iter::repeat_n(&[SURGERY, FORWARD][..], if like.model.full_size { 2 } else { REPEATS });
        let mut sights = Vec::new();
        for steps in [&[FORWARD][..]].into_iter().chain(edited) {
            let steps = steps.iter().map(ToString::to_string).collect();
            let case =
                RealCase { layout: layout.clone(), surgery: Some(surgery.clone()), steps, ..like.clone() };
            let look = |step| Look { slots: step == case.steps.len(), values: true, closely: false };
            let mut seen = match open::walk(&mut self.job.worker, &case, true, look)? {
                Ok(seen) => seen,
                Err(stop) => return Ok(Some(stop.to_string())),
            };
            if let Some(why) = twin_failure(&case, &seen) {
                return Ok(Some(why));
            }
            sights.extend(seen.pop().map(|last| (last.output, last.slots)));
        }
        if sights[1..].iter().any(|it| *it != sights[1]) {
            return Ok(Some(unsteady(SURGERY)));
        }
        Ok((sights[0] == sights[1]).then(|| "the edit changes nothing even without offloading".to_owned()))
    }

    /// Puts each edit, after those that it needs, before the steps of a case that has held. With `options`,
    /// each of its options gets a case too.
    pub fn edit(&mut self, chooser: &Chooser<'_>, held: &RealCase, options: bool) -> Result<Stop> {
        let Models { search, plan, .. } = self.models;
        let surgery = [OwnStep { name: SURGERY.into(), promised: true, ..OwnStep::default() }];
        let edits = if search.surgery.is_some() { &surgery[..] } else { &plan.own_steps };
        let (steps, named) = (chooser.steps(&held.layout), self.named);
        let plain = Vec::from_iter(
            held.steps.iter().filter(|step| **step == words::name(step) || !plan.pins.is_empty()).cloned(),
        );
        // For each edit that another can follow, the edits up to it.
        let mut taken = BTreeMap::<&str, Vec<String>>::new();
        let applies =
            |edit: &&OwnStep| edit.name == SURGERY || chooser.outline.steps.contains_key(&edit.name);
        for edit in edits.iter().filter(applies).filter(|edit| !edit.saves && (edit.promised || named)) {
            let before = edit.after.as_deref().map_or(Some(Vec::new()), |name| taken.get(name).cloned());
            let Some(before) = before else { continue };
            let varied = steps.options(&edit.name).filter(|_| options).map(|it| words::with(&edit.name, it));
            for step in [edit.name.clone()].into_iter().chain(varied) {
                let chain = [&before[..], &[step]].concat();
                let case = RealCase {
                    steps: [&chain[..], &plain].concat(),
                    surgery: search.surgery.clone(),
                    ..held.clone()
                };
                match chooser.as_asked(case).map(|case| self.through(case)).transpose()? {
                    Some(Ok(_)) => drop(taken.entry(&edit.name).or_insert(chain)),
                    Some(Err(Some(stop))) => return Ok(Some(stop)),
                    _ => {}
                }
            }
        }
        Ok(None)
    }

    /// A sequence of the edits that the library promises, as the seed chooses.
    pub fn edit_in_any_order(&mut self, chooser: &Chooser<'_>, held: &RealCase, index: usize) -> Result<()> {
        let applies =
            |edit: &&OwnStep| edit.promised && !edit.saves && chooser.outline.steps.contains_key(&edit.name);
        let edits = Vec::from_iter(self.models.plan.own_steps.iter().filter(applies));
        if edits.len() < 2
            || edits.iter().all(|edit| edit.after.is_some())
            || self.models.search.surgery.is_some()
        {
            return Ok(());
        }
        let steps = chooser.steps(&held.layout).with_edits(
            &edits,
            &held.steps,
            &mut chooser.dice(&index.to_string()),
        );
        let context = Context { column: Some(RANDOM.into()), random: true, ..held.context.clone() };
        let case = chooser.as_asked(RealCase { steps, context, ..held.clone() });
        case.map(|case| self.through(case)).transpose().map(drop)
    }

    /// A failure is laid at the last edit before it, so the last edits are left out while it stays the same.
    pub fn with_fewer_edits(&mut self, case: &RealCase, trial: &Trial) -> Result<Option<(RealCase, Trial)>> {
        let (Some(broken), mut best) = (trial.broken(), None) else { return Ok(None) };
        let (mut case, mut step) = (case.up_to(broken.step), broken.step);
        while let Some(fewer) = case
            .last_edit(step)
            .filter(|it| *it < step && case.last_edit(it - 1).is_some())
            .and_then(|it| case.without(it))
        {
            let again = self.job.run(&fewer.clone().into())?;
            let is_alike = |it: &Failure| {
                it.step == step - 1
                    && (&it.raised, it.breaches[0].0) == (&broken.raised, broken.breaches[0].0)
            };
            if !again.broken().is_some_and(is_alike) {
                break;
            }
            (case, step, best) = (fewer.clone(), step - 1, Some((fewer, again)));
        }
        Ok(best)
    }
}
