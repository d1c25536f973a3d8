//! The options of a library's calls, which cases choose among.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Operation;

/// The options of one step. Those left out keep the library's default.
pub type Chosen = BTreeMap<String, Setting>;

/// The value of an option, as a case file has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "an option is true, false, a whole number or text")]
pub enum Setting {
    /// True or false.
    Flag(bool),
    /// A whole number.
    Number(i64),
    /// Anything else, by its name.
    Text(String),
}

/// An option of one operation. No value may change what the step means.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Offered {
    /// The operation that takes it.
    pub operation: Operation,
    /// Its name in a case file.
    pub name: String,
    /// The values to try besides the library's default.
    pub values: Vec<Setting>,
    /// Whether only stored cases may use it.
    #[serde(default)]
    pub stored_only: bool,
    /// Whether it starts or tunes work on streams, so that a case with a tower should often set it.
    #[serde(default)]
    pub for_streams: bool,
    /// Whether only cases with several processes set it.
    #[doc(hidden)]
    #[schemars(skip)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub for_ranks: bool,
}

impl Offered {
    /// An option that generated cases choose.
    pub fn new(operation: Operation, name: &str, values: Vec<Setting>) -> Self {
        Self {
            operation,
            name: name.to_owned(),
            values,
            stored_only: false,
            for_streams: false,
            for_ranks: false,
        }
    }
}
