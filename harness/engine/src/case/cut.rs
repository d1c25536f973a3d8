//! What triage does to the steps of a case, whatever its model.

use super::Case;

impl Case {
    /// Without what follows a step.
    pub(crate) fn up_to(&self, step: usize) -> Self {
        let steps = self.steps.iter().take(step.saturating_add(1)).cloned().collect();
        Self { steps, real: self.real.as_ref().map(|real| real.up_to(step)), ..self.clone() }
    }

    /// With its faults free to strike at any point.
    pub(crate) fn unpinned(mut self) -> Self {
        self.steps.iter_mut().for_each(|step| step.at = None);
        self.real.iter_mut().for_each(|real| real.at = None);
        self
    }

    /// With the fault of a step at one point.
    pub(crate) fn pinned(mut self, step: usize, at: u64) -> Self {
        *self.real.as_mut().map_or_else(|| &mut self.steps[step].at, |real| &mut real.at) = Some(at);
        self
    }

    /// Placing a real model is a step too.
    pub(crate) fn step_count(&self) -> usize {
        self.real.as_ref().map_or(self.steps.len(), |real| real.steps.len() + 1)
    }

    /// Its steps, as a report lists them.
    pub(crate) fn listed(&self) -> Vec<String> {
        self.real
            .as_ref()
            .map_or_else(|| self.steps.iter().map(ToString::to_string).collect(), |it| it.listed())
    }

    /// The real model that it is a case of, and the name of its layout.
    pub(crate) fn origin(&self) -> Option<(&String, Option<&String>)> {
        self.real.as_ref().map(|real| (&real.model.source, real.context.column.as_ref()))
    }
}
