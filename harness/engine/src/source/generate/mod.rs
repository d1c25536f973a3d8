//! proptest strategies for cases and their parts.
//!
//! proptest draws flat, independent choices, and a total function resolves them into a valid
//! [`Case`] within a backend's [`Capabilities`]. Each case switches many features off, so that shallow bugs do not
//! hide deep ones. Use [`reduce`](crate::reduce) on a failing case: shrinking the choices drifts to
//! other bugs.
//!
//! ```
//! use offcheck::{Capabilities, generate};
//! use proptest::{strategy::{Strategy, ValueTree}, test_runner::TestRunner};
//!
//! let cases = generate::cases(&Capabilities::everything(2));
//! let case = cases.new_tree(&mut TestRunner::deterministic()).unwrap().current();
//! assert_eq!(case.to_string().parse::<offcheck::Case>().unwrap(), case);
//! ```

mod maps;
mod options;
mod propose;
mod ranks;
mod shapes;
mod steps;
mod tensors;
#[cfg(test)]
mod tests;
mod towers;
mod tree;

use offcheck_protocol::{DeviceMap, Feature};
use proptest::{
    collection::vec,
    prelude::*,
    strategy::ValueTree,
    test_runner::{Config, RngAlgorithm, TestRng, TestRunner},
};

use crate::{
    case::{Capabilities, Case, Step, Tag},
    oracle::exact,
    support::dice::Dice,
};

/// The percentage of cases that have two processes. Each takes about as long as four others.
const WITH_RANKS: usize = 6;
const SMALL_WITH_RANKS: usize = 10;

/// The part of the capabilities that one case goes looking for.
struct Swarm<'a> {
    capabilities: &'a Capabilities,
    seed: u64,
    /// The percentage of features that are switched on.
    breadth: usize,
    /// A small case has few places for a feature, so it tries harder at each.
    small: bool,
    ranks: usize,
}

impl<'a> Swarm<'a> {
    fn new(capabilities: &'a Capabilities, seed: u64) -> Self {
        Self { capabilities, seed, breadth: Dice::new(seed).one_of([15, 35, 55, 75]), small: false, ranks: 1 }
    }

    fn rolls(&self, chance: usize, dice: &mut Dice) -> bool {
        dice.percent(chance) || (self.small && dice.percent(chance))
    }

    fn wants(&self, tag: impl Into<Tag>) -> bool {
        let tag = tag.into();
        let index = match tag {
            Tag::Operation(_) | Tag::Feature(Feature::ExtraTensor) if self.small => {
                return self.capabilities.allows(tag);
            }
            Tag::Operation(operation) => 1000 + operation as u64,
            Tag::Feature(feature) => feature as u64,
            Tag::Option(_) | Tag::Trait(_) => return false,
        };
        self.capabilities.allows(tag) && Dice::new(self.seed ^ Dice::new(index).roll()).percent(self.breadth)
    }

    /// Whether to use a feature here: it is switched on, and the dice agree.
    fn tries(&self, feature: Feature, chance: usize, dice: &mut Dice) -> bool {
        self.rolls(chance, dice) && self.wants(feature)
    }

    /// One of the options whose feature is switched on, or else the plain one.
    fn vary<T>(
        &self,
        plain: T,
        chance: usize,
        dice: &mut Dice,
        options: impl IntoIterator<Item = (Feature, T)>,
    ) -> T {
        if !self.rolls(chance, dice) {
            return plain;
        }
        let wanted = options.into_iter().filter(|(feature, _)| self.wants(*feature));
        // Many bugs take two of a kind, such as two empty tensors, so a small case mostly keeps to one option.
        let picked = match self.small && dice.percent(75) {
            true => {
                wanted.max_by_key(|(feature, _)| Dice::new(self.seed ^ *feature as u64).with("theme").roll())
            }
            false => dice.pick(wanted),
        };
        picked.map_or(plain, |(_, option)| option)
    }

    fn admits(&self, case: &Case) -> bool {
        exact::survey(case).is_ok_and(|tags| self.capabilities.invites(&tags))
    }

    /// Applies one edit for each choice. If that gives a case beyond the capabilities, does it again
    /// and skips the edits that lead there, which is slower.
    fn grow(&self, case: Case, choices: &[u64], edit: impl Fn(&mut Case, &Self, &mut Dice)) -> Case {
        let apply = |mut case: Case, choice: &u64| {
            edit(&mut case, self, &mut Dice::new(*choice));
            case
        };
        let hopeful = choices.iter().fold(case.clone(), apply);
        if choices.is_empty() || self.admits(&hopeful) {
            return hopeful;
        }
        choices.iter().fold(case, |case, choice| {
            Some(apply(case.clone(), choice)).filter(|next| self.admits(next)).unwrap_or(case)
        })
    }
}

/// Everything that is random about a case.
#[derive(Clone, Debug)]
pub(crate) struct Choices {
    swarm: u64,
    modules: Vec<u64>,
    tensors: Vec<u64>,
    ties: Vec<u64>,
    steps: Vec<u64>,
    /// Other than 0 only in a case that was varied from another.
    options: u64,
    small: bool,
    /// How many processes it has, if the backend can have several.
    pub ranks: usize,
}

fn draws(most: usize) -> impl Strategy<Value = Vec<u64>> {
    vec(any::<u64>(), 0..=most)
}

impl Choices {
    fn strategy() -> impl Strategy<Value = Self> {
        (any::<u64>(), draws(10), draws(5), draws(3), draws(8)).prop_map(
            |(swarm, modules, tensors, ties, steps)| Self {
                swarm,
                modules,
                tensors,
                ties,
                steps,
                options: 0,
                small: false,
                ranks: if Dice::new(swarm).with("share").percent(WITH_RANKS) { 2 } else { 1 },
            },
        )
    }

    /// The choices of one case of a run, which depend on nothing but these two numbers.
    pub(crate) fn numbered(seed: u64, index: u64) -> Self {
        Self::candidate(seed, index, 0)
    }

    /// The `nth` of those that could take its place.
    pub(crate) fn candidate(seed: u64, index: u64, nth: u64) -> Self {
        let key = [seed, index, nth, 0].map(u64::to_le_bytes);
        static CONFIG: std::sync::LazyLock<Config> =
            std::sync::LazyLock::new(|| Config { failure_persistence: None, ..Config::default() });
        let mut runner = TestRunner::new_with_rng(
            CONFIG.clone(),
            TestRng::from_seed(RngAlgorithm::ChaCha, key.as_flattened()),
        );
        Self::strategy().new_tree(&mut runner).expect("these strategies reject nothing").current()
    }

    /// These choices for a few modules and steps. Such a case runs several times as fast, and seldom has
    /// one bug in the way of another.
    pub(crate) fn small(mut self) -> Self {
        let mut dice = Dice::new(self.swarm).with("small");
        // A map of three targets takes three layers, and a planner needs something to split.
        let (least, most, ties) = dice.one_of([(0, 2, 2), (2, 5, 4)]);
        let sizes = [
            (&mut self.modules, least, most),
            (&mut self.tensors, 0, 3),
            (&mut self.ties, 0, ties),
            (&mut self.steps, 1, 4),
        ];
        for (draws, least, most) in sizes {
            draws.resize(least + dice.below(most - least + 1), 0);
            draws.fill_with(|| dice.roll());
        }
        Self { small: true, ranks: if dice.percent(SMALL_WITH_RANKS) { 2 } else { 1 }, ..self }
    }

    fn swarm<'a>(&self, capabilities: &'a Capabilities) -> Swarm<'a> {
        Swarm { small: self.small, ranks: self.ranks, ..Swarm::new(capabilities, self.swarm) }
    }

    fn tree(&self, swarm: &Swarm<'_>) -> Case {
        let tree = shapes::furnish(tree::resolve(swarm, &self.modules), swarm);
        swarm.grow(tree, &self.tensors, tensors::add_tensor)
    }

    pub(crate) fn resolve(&self, capabilities: &Capabilities) -> Case {
        let swarm = self.swarm(capabilities);
        let tied = swarm.grow(self.tree(&swarm), &self.ties, tensors::add_tie);
        self.with_steps(swarm.grow(tied, &[self.swarm], tree::vary_forwards), &swarm)
    }

    /// The given tree with other steps.
    pub(crate) fn resolve_on(&self, tree: &Case, capabilities: &Capabilities) -> Case {
        self.with_steps(Case { about: Default::default(), ..tree.clone() }, &self.swarm(capabilities))
    }

    fn with_steps(&self, mut tree: Case, swarm: &Swarm<'_>) -> Case {
        ranks::spread(&mut tree, swarm);
        let mut steps = steps::resolve(&tree, swarm, &self.steps);
        options::choose(&mut steps, swarm, self.options, tree.ranks.is_some());
        ranks::delay(&mut steps, &tree, swarm);
        Case { steps, ..tree }
    }

    /// These choices with a few drawn again, added or dropped.
    pub(crate) fn varied(&self, dice: &mut Dice) -> Self {
        let mut next = self.clone();
        // Small changes alone would stay too near, so some keep only the features, and the tree or the steps.
        let fresh = Self::numbered(dice.roll(), 0);
        let fresh = if self.small { fresh.small() } else { fresh };
        match dice.below(6) {
            0 => return Self { steps: fresh.steps, ..next },
            1 | 2 => {
                return Self { modules: fresh.modules, tensors: fresh.tensors, ties: fresh.ties, ..next };
            }
            _ => {}
        }
        for _ in 0..=dice.below(3) {
            let draws = match dice.below(8) {
                0 | 1 => &mut next.modules,
                2 => &mut next.tensors,
                3 => &mut next.ties,
                4 => {
                    next.options = dice.roll();
                    continue;
                }
                _ => &mut next.steps,
            };
            let at = dice.below(draws.len() + 1);
            let (dropped, added) = dice.one_of([(0, 1), (1, 1), (1, 0)]);
            draws.splice(at..draws.len().min(at + dropped), (0..added).map(|_| dice.roll()));
        }
        next
    }
}

/// Whole cases: a tree, its ties, and steps.
pub fn cases(capabilities: &Capabilities) -> impl Strategy<Value = Case> + use<> {
    let capabilities = capabilities.clone();
    Choices::strategy().prop_map(move |choices| choices.resolve(&capabilities))
}

/// Module trees with their tensors, as cases without ties or steps.
pub fn trees(capabilities: &Capabilities) -> impl Strategy<Value = Case> + use<> {
    let capabilities = capabilities.clone();
    Choices::strategy().prop_map(move |choices| choices.tree(&choices.swarm(&capabilities)))
}

/// The given tree with ties added, and any tensors that they need.
pub fn ties(tree: &Case, capabilities: &Capabilities) -> impl Strategy<Value = Case> + use<> {
    for_tree(tree, capabilities, |tree, swarm, choices| {
        swarm.grow(tree.clone(), &choices.ties, tensors::add_tie)
    })
}

/// Device maps that cover the given tree. A tree that is not valid gets an empty map.
pub fn device_maps(tree: &Case, capabilities: &Capabilities) -> impl Strategy<Value = DeviceMap> + use<> {
    for_tree(tree, capabilities, |tree, swarm, choices| {
        exact::build(tree, 0)
            .map(|net| maps::valid_map(&net, swarm, &mut Dice::new(choices.swarm)))
            .unwrap_or_default()
    })
}

/// Steps that hook the given tree: a dispatch or an offload, with hooks of the user's around it.
pub fn hook_layouts(tree: &Case, capabilities: &Capabilities) -> impl Strategy<Value = Vec<Step>> + use<> {
    for_tree(tree, capabilities, |tree, swarm, choices| steps::hook_layout(tree, swarm, choices.swarm))
}

/// Valid sequences of steps for the given tree.
pub fn step_sequences(tree: &Case, capabilities: &Capabilities) -> impl Strategy<Value = Vec<Step>> + use<> {
    for_tree(tree, capabilities, |tree, swarm, choices| steps::resolve(tree, swarm, &choices.steps))
}

fn for_tree<T: std::fmt::Debug>(
    tree: &Case,
    capabilities: &Capabilities,
    resolve: fn(&Case, &Swarm<'_>, &Choices) -> T,
) -> impl Strategy<Value = T> + use<T> {
    let (tree, capabilities) = (tree.clone(), capabilities.clone());
    Choices::strategy().prop_map(move |choices| resolve(&tree, &choices.swarm(&capabilities), &choices))
}
