//! What a backend has not opted in to, and could.

use offcheck_protocol::{Clause, Feature};
use strum::VariantArray;

use super::generate::Choices;
use crate::{
    case::{Capabilities, Stance, Tag},
    oracle::exact,
};

/// Enough to meet most of what a backend's operations allow, in a moment.
const SAMPLE: u64 = 150;

/// The opt-in features that would come up in its cases, and then the opt-in clauses and inherited options.
pub fn untaken(capabilities: &Capabilities) -> Vec<String> {
    let widened = capabilities.with_every_opt_in();
    let tags =
        (0..SAMPLE).filter_map(|index| exact::survey(&Choices::numbered(0, index).resolve(&widened)).ok());
    let met: std::collections::BTreeSet<Tag> = tags.flat_map(|tags| Vec::from_iter(tags.iter())).collect();
    let features = met
        .into_iter()
        .filter(|tag| matches!(tag, Tag::Feature(it) if !it.is_of_ranks()) && !capabilities.allows(*tag))
        .map(String::from);
    let clauses = Clause::VARIANTS
        .iter()
        .filter(|it| {
            capabilities.allows(Feature::Ranks)
                || !matches!(it, Clause::MemoryShared | Clause::MemorySharedFreed)
        })
        .filter(|it| it.is_opt_in() && capabilities.stance(**it) == Stance::NotClaimed);
    let inherited = capabilities.options.iter().filter(|option| option.stored_only);
    let options = inherited.map(|option| format!("the option {} of {}", option.name, option.operation));
    features.chain(clauses.map(Clause::to_string)).chain(options).collect()
}
