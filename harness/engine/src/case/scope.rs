//! What a known failure's site and witness say about the cases that it covers.

use super::{
    Case, Tag,
    real::{Purpose, RealCase, traits},
};

/// The default is that of a tree's witness.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub place: Option<String>,
    /// None stands for any.
    steps: Option<Vec<Purpose>>,
    own_code: Option<String>,
    /// Whether its witness fails as it is loaded by a planner's map, which no map of a user's stands for.
    in_planning: bool,
}

impl Scope {
    /// Also returns the traits that a generated model's site ends in. It needs those, and its steps are among them.
    pub fn of(witness: &Case, site: Option<&str>, raises: bool) -> (Self, Vec<Tag>) {
        let Some((case, site)) = witness.real.as_ref().zip(site) else { return Default::default() };
        let (place, mut needs) = if case.is_generated() { traits::parts(site) } else { (site, [].into()) };
        // An error's function says which code ran, whichever call led there.
        needs.retain(|need| *need != case.layout.way || !raises);
        let steps = (case.steps.len().min(1)..=case.steps.len()).map(|step| case.purpose(step));
        let scope = Self {
            place: Some(place.into()),
            steps: (!case.is_generated()).then(|| steps.collect()),
            own_code: case.own_code().map(Into::into),
            in_planning: case.steps.is_empty() && case.layout.budgets.is_some(),
        };
        (scope, needs.iter().map(|need| Tag::of_trait(need)).collect())
    }

    /// Whether the case's model comes from the same code of a user's as the witness's does, or neither does.
    pub fn has_code_of(&self, case: &Case) -> bool {
        case.real.as_ref().and_then(RealCase::own_code) == self.own_code.as_deref()
    }

    pub fn has_step(&self, case: &Case, step: usize) -> bool {
        let Some((steps, case)) = self.steps.as_ref().zip(case.real.as_ref()) else { return true };
        (steps.contains(&case.purpose(step)) || case.is_program())
            && (!self.in_planning || case.layout.budgets.is_some())
    }
}
