//! What a report says of the baseline that its run was compared with.

use std::path::PathBuf;

use offcheck_protocol::Clause;
use serde::{Deserialize, Serialize};

use super::wording::words;
use crate::{findings, worker::execute::Failure};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Baseline {
    pub name: String,
    pub version: String,
    pub fixed: Vec<Fixed>,
}

impl Baseline {
    pub(crate) fn of(older: &findings::baseline::Baseline) -> Self {
        Self { name: older.name.clone(), version: older.version.clone(), fixed: Vec::new() }
    }
}

/// A case that fails on the baseline, and passes now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fixed {
    pub id: String,
    pub clause: Clause,
    pub message: String,
    pub case: PathBuf,
}

impl Fixed {
    /// A case of the corpora has an id and a title. A generated one is named after its clause.
    pub(crate) fn new(id: Option<String>, title: Option<String>, old: &Failure) -> Self {
        let (clause, mismatch) = &old.breaches[0];
        let [what, expected, observed] = words(*clause, mismatch);
        let id = id.unwrap_or_else(|| clause.to_string());
        let message = title.unwrap_or_else(|| format!("{what}: expected {expected}, observed {observed}"));
        Self { case: format!("fixed/{id}.toml").into(), id, clause: *clause, message }
    }
}
