//! The numbered cases of a seed.

use crate::{
    case::Case,
    dice::Dice,
    error::{Error, Result},
    generate::Choices,
    model,
    traits::{Scope, Trait, Traits},
};

/// The percentage of cases that may keep the shape of a known failure, so that a new bug which
/// needs that shape too is still met.
const UNSTEERED: usize = 12;

/// A case depends on the seed, its number, the backend's declaration and its known failures. It
/// never depends on what a run has found, so jobs and shards cannot change it.
pub struct Source {
    seed: u64,
    scope: Scope,
    tree: Option<Case>,
    /// What each known failure needs.
    known: Vec<Vec<Trait>>,
}

impl Source {
    pub fn new(seed: u64, scope: Scope, tree: Option<Case>, known: Vec<Vec<Trait>>) -> Result<Self> {
        let tree = tree.map(|case| Case { steps: Vec::new(), ..case });
        if let Some(feature) =
            tree.as_ref().and_then(|tree| scope.objection(&model::survey(tree).unwrap_or_default()))
        {
            return Err(Error::Usage(format!(
                "the tree of --from has the feature `{feature}`, which this backend does not accept here"
            )));
        }
        Ok(Self { seed, scope, tree, known })
    }

    pub fn case(&self, index: u64) -> (Case, Traits) {
        let (choices, mut dice) =
            (Choices::numbered(self.seed, index), Dice::new(self.seed ^ Dice::new(index).roll()));
        let steered = !dice.percent(UNSTEERED);
        let mut scope = std::borrow::Cow::Borrowed(&self.scope);
        loop {
            let case = self
                .tree
                .as_ref()
                .map_or_else(|| choices.resolve(&scope), |tree| choices.resolve_on(tree, &scope));
            let traits = model::survey(&case).expect("generated cases are valid");
            // Each round forbids one more trait, so this ends.
            let shape = self.known.iter().find(|needs| {
                steered && traits.has_all(needs) && needs.iter().all(|need| scope.allows(*need))
            });
            match shape.and_then(|needs| dice.pick(needs)) {
                Some(need) => scope.to_mut().forbid(*need),
                None => return (case, traits),
            }
        }
    }
}
