//! Reducing the case of a generated model, until each of its traits is one that the bug needs.

use offcheck_protocol::{
    Target,
    real::{Model, Outline},
};

use super::Reducer;
use crate::{
    case::real::{
        RealCase,
        traits::{self, PLAIN},
    },
    source::layouts::generated::{refit, simplest},
    support::error::Result,
    worker::execute::real::open,
};

impl Reducer<'_> {
    /// One change can allow another, as when a bug needs a step only in a pipeline.
    pub(super) fn generated(&mut self) -> Result<()> {
        loop {
            let start = self.case();
            let Ok(outline) = open::open(self.worker, &start.model)? else { return Ok(()) };
            self.drop_each(|case| &mut case.layout.before)?;
            self.drop_each(|case| &mut case.steps)?;
            self.drop_each(|case| &mut case.layout.options)?;
            self.layers()?;
            self.edit(|case| case.layout.preload = false)?;
            self.remodel(|model| model.host = None)?;
            self.layout()?;
            self.simpler_kinds(&outline)?;
            if self.case().traits(usize::MAX) == start.traits(usize::MAX) {
                return self.fewest_offloaded();
            }
        }
    }

    fn drop_each(&mut self, list: fn(&mut RealCase) -> &mut Vec<String>) -> Result<()> {
        for index in (0..list(&mut self.case()).len()).rev() {
            self.edit(|case| list(case).retain(all_but(index)))?;
        }
        Ok(())
    }

    fn layers(&mut self) -> Result<()> {
        self.remodel(|model| model.after.clear())?;
        if !self.remodel(|model| (model.blocks, model.block) = (0, Vec::new()))? {
            self.remodel(|model| model.blocks = 1)?;
        }
        for index in (0..self.case().model.after.len()).rev() {
            self.remodel(|model| model.after.retain(all_but(index)))?;
        }
        for index in (0..self.case().model.block.len()).rev() {
            if self.case().model.block.len() > 1 {
                self.remodel(|model| model.block.retain(all_but(index)))?;
            }
        }
        let model = Model { host: None, ..self.case().model };
        for word in traits::Traits::from_iter(traits::kinds(&model).map(str::to_owned)) {
            self.remodel(|model| {
                traits::replace(model, &word, if word.starts_with('+') { "" } else { PLAIN })
            })?;
        }
        Ok(())
    }

    fn simpler_kinds(&mut self, outline: &Outline) -> Result<()> {
        let start = self.case();
        for (kind, simpler) in &outline.simpler {
            let swap = |names: &mut Vec<String>| {
                names.iter_mut().filter(|name| *name == kind).for_each(|name| name.clone_from(simpler))
            };
            self.edit(|case| [&mut case.steps, &mut case.layout.before].into_iter().for_each(swap))?;
            if start.model.host.as_ref() == Some(kind) {
                self.remodel(|model| model.host = Some(simpler.clone()))?;
            }
            self.remodel(|model| traits::replace(model, kind, simpler))?;
        }
        Ok(())
    }

    /// Changes the model. If that takes away its way of offloading, any other will do.
    fn remodel(&mut self, change: impl FnOnce(&mut Model)) -> Result<bool> {
        let mut case = self.case();
        change(&mut case.model);
        if case == self.case() {
            return Ok(true);
        }
        let Ok(outline) = open::open(self.worker, &case.model)? else { return Ok(false) };
        refit(&mut case.layout, &outline);
        match outline.ways.iter().any(|way| way.name == case.layout.way) {
            true => self.edit(|old| *old = case),
            false => self.first_layout(&case, &outline),
        }
    }

    fn layout(&mut self) -> Result<()> {
        let case = self.case();
        let Ok(outline) = open::open(self.worker, &case.model)? else { return Ok(()) };
        self.first_layout(&case, &outline).map(drop)
    }

    fn first_layout(&mut self, case: &RealCase, outline: &Outline) -> Result<bool> {
        for layout in simplest(outline, &case.layout) {
            if self.edit(|old| *old = RealCase { layout, ..case.clone() })? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn fewest_offloaded(&mut self) -> Result<()> {
        let start = self.case();
        for key in start.layout.map.iter().flat_map(|map| map.keys()) {
            let mut case = self.case();
            case.layout.map.get_or_insert_default().insert(key.clone(), Target::Device(start.layout.device));
            if case.traits(usize::MAX) == start.traits(usize::MAX) {
                self.edit(|old| *old = case)?;
            }
        }
        Ok(())
    }
}

/// For `retain`.
fn all_but<T>(index: usize) -> impl FnMut(&T) -> bool {
    let mut positions = 0..;
    move |_| positions.next() != Some(index)
}
