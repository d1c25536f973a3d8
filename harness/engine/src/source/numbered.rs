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
/// The same for the shapes with a step that is not promised, whose flaws are only advisories.
const UNPROMISED: usize = 20;
/// A case that the backend would decline is drawn again, up to so many times. The tree of `--from` may leave no other.
const DRAWS: u64 = 20;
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
        self.draw(index, true).1
    }

    /// The choices of a case, and that case. Unless it is `steered`, it may have any shape that would be judged.
    pub fn draw(&self, index: u64, steered: bool) -> (Choices, (Case, Tags)) {
        let mut dice = self.dice(index);
        let small = self.mostly_small && dice.clone().with("small").percent(SMALL);
        let known = (!dice.percent(UNSTEERED) && steered).then_some(&self.known);
        let seldom = (!dice.percent(UNPROMISED) && steered).then_some(&self.capabilities.seldom);
        let avoided = Vec::from_iter([known, seldom].into_iter().flatten().flatten());
        let candidate = |nth| {
            let mut choices = Choices::candidate(self.seed, index, nth);
            choices.ranks = self.ranks.unwrap_or(choices.ranks);
            let choices = if small { choices.small() } else { choices };
            let drawn = self.avoiding(&choices, &avoided, dice.clone());
            (choices, drawn)
        };
        let judged = (0..DRAWS).map(candidate).find(|(_, (_, tags))| !self.is_declined(tags));
        judged.unwrap_or_else(|| candidate(0))
    }

    pub fn dice(&self, index: u64) -> Dice {
        Dice::new(self.seed ^ Dice::new(index).roll())
    }

    pub fn is_declined(&self, tags: &Tags) -> bool {
        self.capabilities.declines.iter().any(|shape| tags.has_all(shape))
    }

    /// The case of some choices, without one tag of each of these shapes.
    pub fn avoiding(&self, choices: &Choices, shapes: &[&Vec<Tag>], mut dice: Dice) -> (Case, Tags) {
        let mut capabilities = std::borrow::Cow::Borrowed(&self.capabilities);
        loop {
            let (case, tags) = self.resolve(choices, &capabilities);
            // Each round forbids one more tag, so this ends.
            let is_met =
                |needs: &&&Vec<Tag>| tags.has_all(needs) && needs.iter().all(|it| capabilities.allows(*it));
            let may_go = |need: &&Tag| self.ranks.is_none() || **need != Feature::Ranks.into();
            match shapes.iter().find(is_met).and_then(|needs| dice.pick(needs.iter().filter(may_go))) {
                Some(need) => capabilities.to_mut().forbid(*need),
                None => return (case, tags),
            }
        }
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
