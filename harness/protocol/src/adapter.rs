//! What offcheck asks of a Python adapter beyond the protocol: its work, and the code that it reaches.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ask {
    /// Makes sense of the lines that workers have written to their coverage logs.
    Coverage(Vec<String>),
    /// About the last action.
    Traffic {},
    /// Compares the library with the older source in these folders. Answered by `edits`.
    Compare(Vec<PathBuf>),
    /// Starts noting which statements of the `Edits` in this file run, and perhaps what their functions do.
    /// Answered by `ready`.
    Watch { file: PathBuf, effects: bool },
    /// Stops that.
    Watched {},
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Told {
    Coverage(Vec<Function>),
    Edits(Edits),
    /// The indices of the statements that ran, and for each function that did, a digest of what it returned and altered.
    Watched {
        ran: BTreeSet<usize>,
        effects: BTreeMap<usize, String>,
    },
    /// Only simulated devices count it.
    Traffic(Option<Traffic>),
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub allocated: u64,
    pub to_devices: u64,
    pub to_host: u64,
}

/// How the library differs from older source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edits {
    pub files: Vec<String>,
    /// All those of the functions that have changed.
    pub statements: Vec<Statement>,
    /// The file and name of those that the older source has too, unless they are too many to compare.
    pub functions: Vec<(String, String)>,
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

/// A function of the library's, and what of it did not run. docs/reference/reports.md describes the fields.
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
