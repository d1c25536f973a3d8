//! The numbered cases of a seed.

use offcheck_protocol::Feature;
use parking_lot::Mutex;

use super::{Combinations, generate::Choices};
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
const UNPROMISED: usize = 8;
/// A case that the backend would decline is drawn again, up to so many times. The tree of `--from` may leave no other.
const DRAWS: u64 = 20;
/// A small case is the best of so many. Each takes a fifth as long to make as to run, so more cost as much as they gain.
const CANDIDATES: usize = 2;
/// What a candidate scores for each tag, pair and triple that no earlier case of its lane has.
const SCORES: [u64; 3] = [300, 30, 1];
/// The cases are dealt to lanes, and each is chosen in view of the earlier ones of its own. So one of 2, 3, 4, 6 or
/// 12 shards has to make no case of another.
const LANES: u64 = 12;

/// The percentage of small cases. They have no faults and few modules, so they are quick, and their features meet.
#[derive(Clone, Copy)]
pub enum Small {
    None = 0,
    /// For a search that ends after so many cases.
    Half = 50,
    /// For one that ends after so much time.
    Most = 80,
}

/// A case depends on the seed, its number, the backend's declaration and its known failures. It
/// never depends on what a run has found, so jobs and shards cannot change it.
pub struct Source {
    seed: u64,
    capabilities: Capabilities,
    tree: Option<Case>,
    /// What each known failure needs.
    known: Vec<Vec<Tag>>,
    pub small: Small,
    /// Whether there is a change to aim at.
    pub aims: bool,
    /// How many processes every case has, if the user has said.
    pub ranks: Option<usize>,
    lanes: Vec<Mutex<Lane>>,
}

struct Lane {
    met: Combinations,
    /// Which candidate each of its cases so far was.
    chosen: Vec<u64>,
}

type Drawn = (Choices, (Case, Tags));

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
        let lane = |_| Mutex::new(Lane { met: Combinations::new(&capabilities), chosen: Vec::new() });
        let (lanes, small) =
            ((0..LANES).map(lane).collect(), if tree.is_some() { Small::None } else { Small::Half });
        Ok(Self { seed, capabilities, tree, known, small, aims: false, ranks: None, lanes })
    }

    pub fn case(&self, index: u64) -> (Case, Tags) {
        self.draw(index).1
    }

    /// Where there is a change, every second case may have any shape that would be judged.
    pub fn is_aimed(&self, index: u64) -> bool {
        self.aims && index % 2 == 1
    }

    /// The same choices as those of a case that has been drawn, without these tags, unless that would be declined.
    pub fn without(&self, index: u64, gone: &[Tag]) -> Option<(Case, Tags)> {
        let nth = *self.lanes[(index % LANES) as usize].lock().chosen.get((index / LANES) as usize)?;
        Some(self.candidate(index, nth, gone).1).filter(|(_, tags)| !self.is_declined(tags))
    }

    /// The choices of a case, and that case.
    pub fn draw(&self, index: u64) -> Drawn {
        let mut lane = self.lanes[(index % LANES) as usize].lock();
        if let Some(nth) = lane.chosen.get((index / LANES) as usize) {
            return self.candidate(index, *nth, &[]);
        }
        loop {
            let next = lane.chosen.len() as u64 * LANES + index % LANES;
            let candidates = (0..DRAWS).map(|nth| (nth, self.candidate(next, nth, &[])));
            let judged = candidates.filter(|(_, (_, (_, tags)))| !self.is_declined(tags));
            let score =
                |tags: &Tags| -> u64 { lane.met.unmet(tags).iter().zip(SCORES).map(|(a, b)| a * b).sum() };
            let (nth, drawn) = judged
                .take(if self.is_small(next) { CANDIDATES } else { 1 })
                .max_by_key(|(_, (_, (_, tags)))| score(tags))
                .unwrap_or_else(|| (0, self.candidate(next, 0, &[])));
            lane.met.note(&drawn.1.1);
            lane.chosen.push(nth);
            if next == index {
                return drawn;
            }
        }
    }

    fn is_small(&self, index: u64) -> bool {
        self.dice(index).with("small").percent(self.small as usize)
    }

    fn candidate(&self, index: u64, nth: u64, gone: &[Tag]) -> Drawn {
        let (mut dice, steered) = (self.dice(index), !self.is_aimed(index));
        let known = (!dice.percent(UNSTEERED) && steered).then_some(&self.known);
        let seldom = (!dice.percent(UNPROMISED) && steered).then_some(&self.capabilities.seldom);
        let avoided = Vec::from_iter([known, seldom].into_iter().flatten().flatten());
        let choices = Choices::candidate(self.seed, index, nth);
        let mut choices = if self.is_small(index) { choices.small() } else { choices };
        choices.ranks = self.ranks.unwrap_or(choices.ranks);
        let drawn = self.avoiding(&choices, &avoided, gone, dice);
        (choices, drawn)
    }

    pub fn dice(&self, index: u64) -> Dice {
        Dice::new(self.seed ^ Dice::new(index).roll())
    }

    pub fn is_declined(&self, tags: &Tags) -> bool {
        self.capabilities.declines.iter().any(|shape| tags.has_all(shape))
    }

    /// The case of some choices, without one tag of each of these shapes, and without all that is `gone`.
    pub fn avoiding(
        &self,
        choices: &Choices,
        shapes: &[&Vec<Tag>],
        gone: &[Tag],
        mut dice: Dice,
    ) -> (Case, Tags) {
        let mut capabilities = std::borrow::Cow::Borrowed(&self.capabilities);
        let may_go = |need: &&Tag| self.ranks.is_none() || **need != Feature::Ranks.into();
        gone.iter().filter(may_go).for_each(|tag| capabilities.to_mut().forbid(*tag));
        loop {
            let (case, tags) = self.resolve(choices, &capabilities);
            let mut is_clear = true;
            for needs in shapes.iter().filter(|needs| tags.has_all(needs)) {
                let is_left = needs.iter().all(|it| capabilities.allows(*it));
                // Much else goes with a tie or a tier, so it is mostly the narrower need that goes.
                let weight =
                    |need: &Tag| if need.is_unusual() && *need != Feature::Tie.into() { 4 } else { 1 };
                let need = dice.weighted(needs.iter().filter(may_go).map(|need| (weight(need), need)));
                if let Some(need) = need.filter(|_| is_left) {
                    capabilities.to_mut().forbid(*need);
                    is_clear = false;
                }
            }
            // Each round forbids more tags, so this ends.
            if is_clear {
                return (case, tags);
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

#[cfg(test)]
mod tests {
    use super::*;

    fn source() -> Source {
        Source {
            small: Small::Most,
            ..Source::new(1, Capabilities::everything(2), None, Vec::new()).unwrap()
        }
    }

    #[test]
    fn a_case_is_the_same_whichever_others_were_asked_for() {
        let (whole, shard) = (source(), source());
        let all = Vec::from_iter((0..80).map(|index| whole.case(index).0));
        assert!((0..16).rev().map(|nth| 5 * nth).all(|index| shard.case(index).0 == all[index as usize]));
    }

    #[test]
    fn choosing_among_candidates_meets_more_triples_than_taking_the_first() {
        let source = source();
        let triples = |draw: &dyn Fn(u64) -> Drawn| {
            let mut met = Combinations::new(&source.capabilities);
            (0..240).for_each(|index| met.note(&draw(index).1.1));
            met.tally()[1].0
        };
        let (chosen, first) =
            (triples(&|index| source.draw(index)), triples(&|index| source.candidate(index, 0, &[])));
        assert!(10 * chosen > 11 * first, "{chosen} and {first}");
    }
}
