//! What simulated devices say about the order of an action's work. docs/reference/races.md has the rules.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Device, Line};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// Whether any work ran on a side stream.
    pub side_stream: bool,
    /// Whether a copy with pinned memory was left unfinished when its call returned.
    pub non_blocking: bool,
    /// In the order found.
    pub races: Vec<Race>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Race {
    /// The number of a model and a name in it, if the memory is known to hold that tensor.
    pub tensor: Option<(usize, String)>,
    pub device: Device,
    pub shape: Vec<usize>,
    pub accesses: Accesses,
    pub missing: Wait,
}

/// Two accesses to the same bytes, of which neither is ordered before the other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Accesses {
    /// The one that was asked for first.
    pub first: Access,
    pub second: Access,
    /// The library's lines that freed the memory between the two, the innermost first.
    pub freed_at: Vec<Line>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Access {
    pub kind: AccessKind,
    /// Such as `addmm`.
    pub operator: String,
    /// Null for the host.
    pub stream: Option<Stream>,
    /// The library's lines that were running, the innermost first. None if the model itself made the access.
    pub lines: Vec<Line>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AccessKind {
    Read,
    Write,
    /// A write to a new tensor, which may have been given the freed memory.
    Reuse,
    /// A free of host memory that nothing holds back.
    Free,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Stream {
    pub device: Device,
    /// 0 for the default stream. The others count from 1, in the order of their first use.
    pub number: u32,
}

/// What would order the two accesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Wait {
    /// Null for the host.
    pub waiter: Option<Stream>,
    pub awaited: Stream,
    /// Whether `record_stream` before the free would do as well.
    pub or_record_stream: bool,
}
