//! Reducing the case of a real model: to the fewest steps, and to the one part whose offloading breaks it.

mod generated;

use std::time::Instant;

use offcheck_protocol::{
    Device, Invariant, Target,
    real::{Layout, Model, Outline, Takes, UnitKind},
};

use crate::{
    case::real::{RealCase, target_of, traits},
    source::layouts::{map_of, shortened},
    support::{
        error::{Error, Result},
        path,
    },
    worker::{
        Worker,
        execute::{self, Failure, real::open},
    },
};

/// Returns the smallest failure with the same cause that is `wanted`, and whether there was time to finish.
pub fn reduce(
    worker: &mut Worker,
    failure: Failure,
    wanted: &dyn Fn(&Failure) -> Result<bool>,
) -> Result<(Failure, bool)> {
    let deadline = Instant::now() + super::TIME;
    let mut reducer = Reducer { worker, best: failure, deadline, wanted };
    let step = reducer.best.step;
    reducer.edit(|case| case.steps.truncate(step))?;
    if reducer.case().is_generated() {
        reducer.generated()?;
        return Ok((reducer.best, Instant::now() < deadline));
    }
    // The state is looked at after the last step, whichever step harmed it.
    while reducer.case().steps.len() > 1
        && reducer.best.breaches[0].0.is_general()
        && reducer.best.breaches[0].0.invariant() != Invariant::SameOutput
        && reducer.edit(|case| drop(case.steps.pop()))?
    {}
    let last = reducer.case().steps.len().saturating_sub(1);
    if !reducer.edit(|case| drop(case.steps.drain(..last)))? {
        for index in (0..last).rev() {
            reducer.edit(|case| {
                case.steps = [&case.steps[..index], case.steps.get(index + 1..).unwrap_or(&[])].concat()
            })?;
        }
    }
    reducer.edit(|case| case.layout.relative = false)?;
    if reducer.case().model.retie {
        reducer.edit(|case| case.model = Model { retie: false, recipe: None, ..case.model.clone() })?;
    }
    if let Ok(outline) = open::open(reducer.worker, &reducer.case().model)? {
        reducer.edit(|case| case.layout.dtype = outline.dtype)?;
        reducer.map(&outline)?;
    }
    Ok((reducer.best, Instant::now() < deadline))
}

struct Reducer<'a> {
    worker: &'a mut Worker,
    best: Failure,
    deadline: Instant,
    wanted: &'a dyn Fn(&Failure) -> Result<bool>,
}

impl Reducer<'_> {
    fn case(&self) -> RealCase {
        self.best.case.real.clone().unwrap_or_default()
    }

    /// Keeps an edit if the case still fails for the same reason.
    fn edit(&mut self, edit: impl FnOnce(&mut RealCase)) -> Result<bool> {
        let mut case = self.case();
        edit(&mut case);
        if case == self.case() || Instant::now() > self.deadline {
            return Ok(case == self.case());
        }
        // Its key changes with its traits.
        let generated = case.is_generated();
        let cause =
            |it: &Failure| it.key().map(|key| if generated { traits::parts(key).0 } else { key }.to_owned());
        let trial = match execute::run(self.worker, &case.into()) {
            Err(Error::Backend(_)) => return Ok(false),
            trial => trial?,
        };
        let alike =
            |other: &Failure| cause(other) == cause(&self.best) && other.unpromised == self.best.unpromised;
        match trial.failure.into_iter().chain(trial.advisories).find(alike) {
            Some(failure) if (self.wanted)(&failure)? => self.best = failure,
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn map(&mut self, outline: &Outline) -> Result<()> {
        let (layout, site) = (self.case().layout, self.best.site.clone().unwrap_or_default());
        let takes_map = |way: &&_| outline.ways.iter().any(|it| it.name == *way && it.takes == Takes::Map);
        let promised = outline.ways.iter().filter(|way| way.promised).map(|way| way.name.as_str());
        let Some(way) = [layout.way.as_str()].into_iter().chain(promised).find(takes_map) else {
            return Ok(());
        };
        let offload = |reducer: &mut Self, groups: &[usize], device: Device| {
            let away = if device == Device::Cpu || layout.to == Some(offcheck_protocol::Tier::Disk) {
                Target::Disk
            } else {
                Target::CPU
            };
            let map = map_of(&outline.units, device, |unit| {
                let given = layout.map.as_ref().and_then(|map| target_of(map, &unit.path));
                match groups.contains(&unit.group) {
                    true if given == Some(Target::Disk) => Target::Disk,
                    true => away,
                    false => Target::Device(device),
                }
            });
            let map = Some(shortened(&map, device));
            reducer.edit(|case| {
                let Layout { dtype, relative, .. } = case.layout;
                case.layout =
                    Layout { way: way.to_owned(), device, dtype, relative, map, ..Layout::default() }
            })
        };
        let is_away = |unit: &&offcheck_protocol::real::Unit| {
            let overlaps = |key: &String| path::within(&unit.path, key) || path::within(key, &unit.path);
            unit.kind != UnitKind::Tensor
                && (site.offloaded.is_empty() || site.offloaded.iter().any(overlaps))
        };
        let away: Vec<_> = outline.units.iter().filter(is_away).collect();
        let holder =
            away.iter().find(|unit| site.tensor.as_ref().is_some_and(|it| path::within(it, &unit.path)));
        let mut groups: Vec<_> = away.iter().map(|unit| unit.group).collect();
        groups.sort_unstable();
        groups.dedup();
        if let Some(unit) = holder
            && offload(self, &[unit.group], layout.device)?
        {
            groups = vec![unit.group];
        } else if !offload(self, &groups, layout.device)? {
            return Ok(());
        }
        let mut length = groups.len() / 2;
        while length > 0 {
            let mut start = 0;
            while start < groups.len() && groups.len() > length {
                let rest = [&groups[..start], groups.get(start + length..).unwrap_or(&[])].concat();
                if offload(self, &rest, layout.device)? { groups = rest } else { start += length }
            }
            length = (length / 2).min(groups.len() / 2).max(usize::from(length > 1 && groups.len() > 1));
        }
        offload(self, &groups, Device::Cpu).map(drop)
    }
}
