//! What a case says of its processes.

use offcheck_protocol::Feature;
use serde::{Deserialize, Serialize};

use super::{Case, Tags};

/// Each has a torch of its own, and a bug that needs more than three is unheard of.
pub(crate) const MOST_RANKS: usize = 8;

/// What every rank but the first has before the model is placed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Placeholders {
    Meta,
    OtherDtype,
}

impl Case {
    /// How many processes it runs in.
    pub(crate) fn processes(&self) -> usize {
        self.real.as_ref().map_or(self.ranks, |real| real.ranks).unwrap_or(1)
    }

    /// The same case without all that needs several processes.
    pub(crate) fn run_alone(&mut self) {
        (self.ranks, self.placeholders, self.sliced) = (None, None, false);
        self.steps.iter_mut().for_each(|step| step.late = None);
    }

    pub(crate) fn tags_of_ranks(&self) -> Tags {
        let mut tags = Tags::default();
        tags.add_if(self.processes() > 1, Feature::Ranks);
        tags.add_if(self.placeholders.is_some(), Feature::Placeholders);
        tags.add_if(self.placeholders == Some(Placeholders::OtherDtype), Feature::PlaceholderDtype);
        tags.add_if(self.sliced, Feature::Sliced);
        tags
    }
}
