//! Requests for several processes, which stand behind offcheck's own Python worker.

use serde::{Deserialize, Serialize};

use crate::{Reply, Request, Snapshot};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    /// One for each rank. None at all ends the ranks.
    pub requests: Vec<Request>,
    /// The rank that goes on only when all the others wait for it, or have answered.
    pub late: Option<usize>,
    /// Whether that rank looks at its models before it takes its request.
    pub looks_first: bool,
    /// Whether each tensor that is built becomes a slice of a larger one.
    pub sliced: bool,
    /// How long they may take.
    pub seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Told {
    /// By rank. One is absent only if some rank has `halted`.
    pub replies: Vec<Option<Reply>>,
    /// What the late rank saw before it took its request.
    pub early: Option<Vec<Snapshot>>,
    pub halted: Option<Halted>,
    /// At the end of a case, the bytes of shared memory that it has left.
    pub shared: u64,
}

/// A rank that will not answer. All of them have been ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Halted {
    /// If not, it hangs.
    pub died: bool,
    /// This names it.
    pub how: String,
}
