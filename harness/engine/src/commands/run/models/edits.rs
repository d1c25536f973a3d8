//! The edits that a model takes in a layout: the user's surgery, or else the adapter's own steps.

use std::collections::BTreeMap;

use offcheck_protocol::real::{self, Layout, Look, OwnStep};

use super::{
    Survey,
    model::{Stop, Visit},
};
use crate::{
    case::real::{FORWARD, Purpose, RealCase, SURGERY},
    support::error::Result,
    worker::execute::{self, Failure, real::open},
};

impl Visit<'_> {
    /// An edit that fails on the twin, or changes nothing there, gets no verdict.
    pub fn check_surgery(&mut self, model: &real::Model, way: &str) -> Result<Stop> {
        let Some(surgery) = self.causes.survey.search.surgery.clone() else { return Ok(None) };
        let layout = Layout { way: way.to_owned(), dtype: self.dtype, ..Layout::default() };
        let mut sights = Vec::new();
        for steps in [&[FORWARD][..], &[SURGERY, FORWARD]] {
            let steps = steps.iter().map(ToString::to_string).collect();
            let case = RealCase {
                model: model.clone(),
                layout: layout.clone(),
                surgery: Some(surgery.clone()),
                steps,
            };
            let look = |_| Look { slots: true, values: true, closely: false };
            let mut seen = match open::walk(self.causes.worker, &case, true, look)? {
                Ok(seen) => seen,
                Err(stop) => return Ok(Some(stop.to_string())),
            };
            if let Some(why) = execute::real::twin_failure(&case, &seen) {
                return Ok(Some(why));
            }
            sights.extend(seen.pop().map(|last| (last.output, last.slots)));
        }
        Ok((sights[0] == sights[1]).then(|| "the edit changes nothing on the twin".to_owned()))
    }

    /// Puts each edit, after those that it needs, before the steps of a case that has held.
    pub fn edit(&mut self, layout: &str, held: &RealCase) -> Result<Stop> {
        let Survey { search, plan, .. } = self.causes.survey;
        let surgery = [OwnStep { name: SURGERY.into(), after: None, promised: true }];
        let edits = if search.surgery.is_some() { &surgery[..] } else { &plan.own_steps };
        // For each edit that another can follow: the edits up to it, and how its save failed if it did.
        let mut taken = BTreeMap::<&str, (Vec<String>, Option<Failure>)>::new();
        let named = self.causes.named;
        for edit in edits.iter().filter(|edit| edit.promised || named) {
            let before =
                edit.after.as_deref().map_or(Some(Default::default()), |name| taken.get(name).cloned());
            let Some((mut chain, earlier)) = before else { continue };
            chain.push(edit.name.clone());
            let steps = [&chain[..], &held.steps].concat();
            let (mut ran, mut trial) =
                self.run(RealCase { steps, surgery: search.surgery.clone(), ..held.clone() })?;
            let broken = trial.failure.clone().or(trial.advisories.first().cloned());
            let in_save = broken.as_ref().filter(|it| ran.purpose(it.step) == Purpose::Save);
            // That is the doing of the edit before.
            if let Some((now, _)) = in_save
                .zip(earlier)
                .filter(|(now, earlier)| now.raised.is_some() && now.raised == earlier.raised)
            {
                ran.steps.truncate(now.step - 1);
                (ran, trial) = self.run(ran)?;
            }
            if let Some(stop) = self.note(layout, &ran, &trial, true)? {
                return Ok(Some(stop));
            }
            self.judged_edit |= trial.declined.is_none();
            if trial.declined.is_none() && (broken.is_none() || in_save.is_some()) {
                taken.insert(&edit.name, (chain, broken));
            }
        }
        Ok(None)
    }
}
