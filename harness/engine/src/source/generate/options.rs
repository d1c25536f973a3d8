//! The options of steps, from among those that a backend declares.

use offcheck_protocol::Feature;

use super::Swarm;
use crate::{
    case::{Step, Tag},
    support::dice::Dice,
};

/// The percentage of the options for streams that are switched on in a case made for prefetching.
const FOR_TOWERS: usize = 80;
/// The same of those for several processes, in a case that has them.
const FOR_RANKS: usize = 60;

/// The most that a number of values raises that percentage to.
const MOST_OFTEN: usize = 70;

/// This has dice of its own, so that declaring an option changes nothing else in a case.
pub fn choose(steps: &mut [Step], swarm: &Swarm<'_>, salt: u64, has_ranks: bool) {
    let seed = Dice::new(swarm.seed ^ salt).with("options");
    // The percentage of options that are switched on. Defaults are what most users get.
    let breadth = seed.clone().one_of([0, 20, 40, 60]);
    for (index, step) in steps.iter_mut().enumerate() {
        let operation = step.op.operation();
        let offered = swarm.capabilities.options.iter().filter(|it| has_ranks || !it.for_ranks);
        for option in offered.filter(|it| !it.stored_only && it.operation == operation) {
            let mut for_case = seed.clone().with(&option.name);
            let mut dice = Dice::new(for_case.roll() ^ index as u64);
            let allowed =
                |value: &&_| Tag::of_option(&option.name, value).all(|it| swarm.capabilities.allows(it));
            let favoured = option.for_streams && swarm.aims_at(Feature::Tower);
            let usual = if option.for_ranks { FOR_RANKS } else { breadth };
            // Each of its values should be about as common as a switch.
            let usual = (usual * option.values.len().min(3)).min(usual.max(MOST_OFTEN));
            if for_case.percent(if favoured { FOR_TOWERS } else { usual }) && dice.percent(80) {
                let value = dice.pick(option.values.iter().filter(allowed));
                step.options.extend(value.map(|value| (option.name.clone(), value.clone())));
            }
        }
    }
}
