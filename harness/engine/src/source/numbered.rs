//! The numbered cases of a seed.

use offcheck_protocol::Feature;

use super::generate::Choices;
use crate::{
    case::{Capabilities, Case, Tag, Tags},
    oracle::exact,
    support::{
        dice::Dice,
        error::{Error, Result},
    },
};

/// The percentage of cases that may keep the shape of a known failure, so that a new bug which
/// needs that shape too is still met.
const UNSTEERED: usize = 12;
/// The percentage of small cases in a search that has them. They then take about half of its time.
const SMALL: usize = 80;

/// A case depends on the seed, its number, the backend's declaration and its known failures. It
/// never depends on what a run has found, so jobs and shards cannot change it.
pub struct Source {
    seed: u64,
    capabilities: Capabilities,
    tree: Option<Case>,
    /// What each known failure needs.
    known: Vec<Vec<Tag>>,
    /// Whether most cases are small. They find more in a given time, and less in a given number of cases,
    /// since they have no faults and few steps.
    pub mostly_small: bool,
    /// How many processes every case has, if the user has said.
    pub ranks: Option<usize>,
}

impl Source {
    pub fn new(
        seed: u64,
        capabilities: Capabilities,
        tree: Option<Case>,
        known: Vec<Vec<Tag>>,
    ) -> Result<Self> {
        let tree = tree.map(|case| Case { steps: Vec::new(), ..case });
        if let Some(feature) =
            tree.as_ref().and_then(|tree| capabilities.objection(&exact::survey(tree).unwrap_or_default()))
        {
            return Err(Error::Usage(format!(
                "the tree of --from has the feature `{feature}`, which this backend does not accept here"
            )));
        }
        Ok(Self { seed, capabilities, tree, known, mostly_small: false, ranks: None })
    }

    pub fn case(&self, index: u64) -> (Case, Tags) {
        let (choices, mut dice) = self.choices(index);
        let steered = !dice.percent(UNSTEERED);
        let mut capabilities = std::borrow::Cow::Borrowed(&self.capabilities);
        loop {
            let (case, tags) = self.resolve(&choices, &capabilities);
            // Each round forbids one more tag, so this ends.
            let shape = self.known.iter().find(|needs| {
                steered && tags.has_all(needs) && needs.iter().all(|need| capabilities.allows(*need))
            });
            let may_go = |need: &&Tag| self.ranks.is_none() || **need != Feature::Ranks.into();
            match shape.and_then(|needs| dice.pick(needs.iter().filter(may_go))) {
                Some(need) => capabilities.to_mut().forbid(*need),
                None => return (case, tags),
            }
        }
    }

    /// What is random about a case, and dice for varying that.
    pub fn choices(&self, index: u64) -> (Choices, Dice) {
        let (mut choices, dice) =
            (Choices::numbered(self.seed, index), Dice::new(self.seed ^ Dice::new(index).roll()));
        choices.ranks = self.ranks.unwrap_or(choices.ranks);
        let small = self.mostly_small && dice.clone().with("small").percent(SMALL);
        (if small { choices.small() } else { choices }, dice)
    }

    /// A case that is steered away from nothing.
    pub fn unsteered(&self, choices: &Choices) -> (Case, Tags) {
        self.resolve(choices, &self.capabilities)
    }

    fn resolve(&self, choices: &Choices, capabilities: &Capabilities) -> (Case, Tags) {
        let case = match &self.tree {
            Some(tree) => choices.resolve_on(tree, capabilities),
            None => choices.resolve(capabilities),
        };
        let tags = exact::survey(&case).expect("generated cases are valid");
        (case, tags)
    }
}
