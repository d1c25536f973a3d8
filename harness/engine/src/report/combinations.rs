//! How many combinations of features, operations and options a search's trees ran.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Combinations {
    pub triples_run: u64,
    pub triples: u64,
    pub pairs_run: u64,
    pub pairs: u64,
}

impl Combinations {
    pub(crate) fn of([(pairs_run, pairs), (triples_run, triples)]: [(u64, u64); 2]) -> Option<Self> {
        (triples > 0).then_some(Self { triples_run, triples, pairs_run, pairs })
    }

    /// Some of the combinations that it counts as left cannot occur, so the true shares are higher.
    pub(crate) fn sentence(&self) -> String {
        let share = |run: u64, all: u64| run.saturating_mul(100) / all.max(1);
        format!(
            "Of the valid combinations of features, operations and options, at least {}% of the pairs and {}% of \
             the triples ran.",
            share(self.pairs_run, self.pairs),
            share(self.triples_run, self.triples)
        )
    }
}
