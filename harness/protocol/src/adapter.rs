//! What offcheck asks of a Python adapter beyond the protocol: its options, its work, and the code that it reaches.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use crate::{Operation, Reply, Status, race::Order};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ask {
    Options {},
    /// Sets the options of the next action. Answered by `ready`.
    Choose(Chosen),
    /// Makes sense of the lines that workers have written to their coverage logs.
    Coverage(Vec<String>),
    /// About the last action.
    Traffic {},
    /// Compares the library with the older source in these folders. Answered by `edits`.
    Compare(Vec<PathBuf>),
    /// Starts noting which of the statements in this file run. Answered by `ready`.
    Watch(PathBuf),
    /// Stops that.
    Watched {},
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Told {
    Options(Vec<Offered>),
    Coverage(Vec<Function>),
    Edits(Edits),
    /// The indices of the statements that ran.
    Watched(BTreeSet<usize>),
    /// Only simulated devices count it.
    Traffic(Option<Traffic>),
    /// Stands for the reply to an action whose work could have raced, which saves asking after each.
    Overlapped {
        order: Order,
        reply: Box<Reply>,
    },
    /// Stands for the reply to an action in which the library left a habit that it does not document.
    Unusual {
        reason: String,
        /// What it would have raised, had that been a promise.
        status: Status,
        reply: Box<Reply>,
    },
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub allocated: u64,
    pub to_devices: u64,
    pub to_host: u64,
}

/// The options of one step. Those left out keep the library's default.
pub type Chosen = BTreeMap<String, Setting>;

/// The value of an option, as a case file has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "an option is true, false, a whole number or text")]
pub enum Setting {
    Flag(bool),
    Number(i64),
    Text(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offered {
    pub operation: Operation,
    pub name: String,
    pub values: Vec<Setting>,
    /// False for one that the adapter only inherits, in an operation that it has made its own. A stored
    /// case may still use that.
    pub generated: bool,
    /// Whether it starts or tunes work on streams, so that a case with a tower should often set it.
    #[serde(default)]
    pub for_streams: bool,
}

/// How the library differs from older source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edits {
    pub files: Vec<String>,
    /// All those of the functions that have changed.
    pub statements: Vec<Statement>,
    pub not_followed: u64,
    pub unread_files: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statement {
    /// From the folder that holds the package.
    pub file: String,
    pub path: PathBuf,
    pub function: String,
    pub line: u32,
    pub last_line: u32,
    pub text: String,
    pub changed: bool,
}

/// A function of the library's, and what of it did not run. docs/coverage.md describes the fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Function {
    pub file: String,
    pub name: String,
    pub statements: u64,
    pub missed: Vec<u32>,
    pub branches: u64,
    pub missed_branches: Vec<(u32, bool)>,
    pub always_default: Vec<String>,
    pub never_default: Vec<String>,
}
