//! A case: a module tree and the steps to take on it, as a person would write them down.
#![expect(
    missing_docs,
    reason = "docs/reference/cases.md describes every field, for files and for code alike"
)]

pub(crate) mod capabilities;
mod cut;
mod ranks;
pub(crate) mod real;
mod scope;
mod step;
mod tags;
mod write;

use offcheck_protocol::{AddressReuse, Clause, Container, DType, Device, Join, Kind, Role};
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

pub(crate) use capabilities::{Capabilities, MOST_ACCELERATORS, Stance};
pub(crate) use ranks::MOST_RANKS;
pub use ranks::Placeholders;
pub(crate) use scope::Scope;
pub use step::{FaultKind, Op, Step, StoredTies};
pub(crate) use tags::{Tag, Tags};

pub use crate::support::error::CaseError;

/// The version of the case format that this release writes.
pub const FORMAT: u32 = 1;

/// A module tree and the steps to take on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Case {
    #[serde(skip_serializing_if = "is_default")]
    pub about: About,
    #[serde(skip_serializing_if = "is_default")]
    pub dtype: DType,
    #[serde(skip_serializing_if = "is_default")]
    pub device: Device,
    #[serde(skip_serializing_if = "is_default")]
    pub reuse: AddressReuse,
    #[serde(skip_serializing_if = "is_default")]
    pub shared_folder: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub frozen: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub ranks: Option<usize>,
    #[serde(skip_serializing_if = "is_default")]
    pub placeholders: Option<Placeholders>,
    #[serde(skip_serializing_if = "is_default")]
    pub sliced: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub modules: Vec<ModuleSpec>,
    #[serde(skip_serializing_if = "is_default")]
    pub tensors: Vec<TensorSpec>,
    #[serde(skip_serializing_if = "is_default")]
    pub ties: Vec<Vec<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub steps: Vec<Step>,
    /// A case of a real model has this, in place of a tree and its steps.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) real: Option<real::RealCase>,
}

impl Case {
    /// Those of its listed modules, and then of its listed tensors.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &String> {
        self.modules.iter().map(|spec| &spec.path).chain(self.tensors.iter().map(|spec| &spec.path))
    }
}

/// The bug that a case shows. It has no effect on how the case runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct About {
    pub title: Option<String>,
    pub link: Option<String>,
    pub library: Option<String>,
    pub clause: Option<Clause>,
    pub error: Option<String>,
    pub bad: Option<String>,
    pub good: Option<String>,
    pub devices: Option<offcheck_protocol::Devices>,
}

/// One module. Parents that are not listed are blocks.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ModuleSpec {
    pub path: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: Kind,
    pub class: Option<String>,
    pub same_as: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub none: bool,
    #[serde(default = "yes", skip_serializing_if = "is_yes")]
    #[default(true)]
    pub bias: bool,
    pub calls: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reads: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub residual: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub join: Join,
    #[serde(default, skip_serializing_if = "is_default")]
    pub io: Container,
    #[serde(default, skip_serializing_if = "is_default")]
    pub keyword: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reentrant: bool,
}

impl ModuleSpec {
    /// A module with every default.
    pub fn new(path: impl Into<String>, kind: Kind) -> Self {
        Self { path: path.into(), kind, ..Self::default() }
    }
}

/// One more tensor, or the properties of a layer's weight or bias.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TensorSpec {
    pub path: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Role,
    pub dtype: Option<DType>,
    pub shape: Option<Vec<usize>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cargo: bool,
    #[serde(default = "yes", skip_serializing_if = "is_yes")]
    #[default(true)]
    pub contiguous: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub frozen: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub packed: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub none: bool,
}

impl TensorSpec {
    /// A parameter with every default.
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), ..Self::default() }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn yes() -> bool {
    true
}

fn is_yes(value: &bool) -> bool {
    *value
}
