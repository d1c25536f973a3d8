//! What a case with several processes has besides.

use offcheck_protocol::{AddressReuse, Device, Feature};

use super::Swarm;
use crate::{
    case::{Case, Placeholders, Step},
    support::dice::Dice,
};

/// Gives a tree its processes. Few cases have them, so these features are not left to the swarm as well.
pub fn spread(case: &mut Case, swarm: &Swarm<'_>) {
    let mut dice = Dice::new(swarm.seed).with("ranks");
    let mut tries = |feature, chance| dice.percent(chance) && swarm.capabilities.allows(feature);
    case.run_alone();
    if swarm.ranks > 1 && swarm.capabilities.allows(Feature::Ranks) {
        (case.ranks, case.reuse, case.shared_folder) = (Some(swarm.ranks), AddressReuse::Never, false);
        let kind =
            if tries(Feature::PlaceholderDtype, 30) { Placeholders::OtherDtype } else { Placeholders::Meta };
        case.placeholders = tries(Feature::Placeholders, 50).then_some(kind);
        case.sliced = tries(Feature::Sliced, 20) && case.device == Device::Cpu;
    }
}

/// Has a rank lag in some of the steps.
pub fn delay(steps: &mut [Step], case: &Case, swarm: &Swarm<'_>) {
    let mut dice = Dice::new(swarm.seed).with("late");
    for step in
        steps.iter_mut().filter(|_| case.ranks.is_some() && swarm.capabilities.allows(Feature::LateRank))
    {
        // The first rank does most of the work, so it is mostly another that has something to lose.
        let rank = if dice.percent(20) { 0 } else { 1 + dice.below(case.processes() - 1) };
        step.late = dice.percent(40).then_some(rank);
    }
}
