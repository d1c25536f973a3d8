//! The edits that a model takes in a layout: the user's surgery, or else the adapter's own steps.

use std::collections::BTreeMap;

use offcheck_protocol::real::{Layout, Look, OwnStep};

use super::{
    Models,
    model::{Stop, Visit},
};
use crate::{
    case::real::{FORWARD, Purpose, RealCase, SURGERY},
    support::error::Result,
    worker::execute::{
        Failure,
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
        Ok((sights[0] == sights[1]).then(|| "the edit changes nothing on the twin".to_owned()))
    }

    /// Puts each edit, after those that it needs, before the steps of a case that has held.
    pub fn edit(&mut self, held: &RealCase) -> Result<Stop> {
        let Models { search, plan } = self.models;
        let surgery = [OwnStep { name: SURGERY.into(), after: None, promised: true }];
        let edits = if search.surgery.is_some() { &surgery[..] } else { &plan.own_steps };
        // For each edit that another can follow: the edits up to it, and how its save failed if it did.
        let mut taken = BTreeMap::<&str, (Vec<String>, Option<Failure>)>::new();
        let named = self.named;
        for edit in edits.iter().filter(|edit| edit.promised || named) {
            let before =
                edit.after.as_deref().map_or(Some(Default::default()), |name| taken.get(name).cloned());
            let Some((mut chain, earlier)) = before else { continue };
            chain.push(edit.name.clone());
            let steps = [&chain[..], &held.steps].concat();
            let (mut ran, mut trial) =
                self.run(RealCase { steps, surgery: search.surgery.clone(), ..held.clone() })?;
            let broken = trial.broken().cloned();
            let in_save = broken.as_ref().filter(|it| ran.purpose(it.step) == Purpose::Save);
            // That is the doing of the edit before.
            if let Some((now, _)) = in_save
                .zip(earlier)
                .filter(|(now, earlier)| now.raised.is_some() && now.raised == earlier.raised)
            {
                ran.steps.truncate(now.step - 1);
                (ran, trial) = self.run(ran)?;
            }
            if let Some(stop) = self.note(&ran, &trial)? {
                return Ok(Some(stop));
            }
            if trial.declined.is_none() && (broken.is_none() || in_save.is_some()) {
                taken.insert(&edit.name, (chain, broken));
            }
        }
        Ok(None)
    }
}
