//! The steps of a case.

use std::collections::BTreeMap;

use offcheck_protocol::{DType, Device, DeviceMap, Feature, Kind, Operation, Tier, WrapperStyle};
use serde::{Deserialize, Serialize};

use super::{TensorSpec, is_default, is_yes, yes};

/// One operation on one model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    #[serde(flatten)]
    pub op: Op,
    #[serde(default, skip_serializing_if = "is_default")]
    pub model: usize,
    #[serde(default = "yes", skip_serializing_if = "is_yes")]
    pub probe: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub bad_map: bool,
    pub fault: Option<FaultKind>,
    pub at: Option<u64>,
}

impl From<Op> for Step {
    fn from(op: Op) -> Self {
        Self { op, model: 0, probe: true, bad_map: false, fault: None, at: None }
    }
}

/// What a step does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "kebab-case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Op {
    Dispatch {
        map: Option<DeviceMap>,
        #[serde(default, skip_serializing_if = "is_default")]
        force: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        buffers: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        preload: Vec<String>,
    },
    Offload {
        #[serde(default, skip_serializing_if = "is_default")]
        module: String,
        #[serde(default)]
        to: Tier,
        #[serde(default, skip_serializing_if = "is_default")]
        device: Device,
        #[serde(default, skip_serializing_if = "is_default")]
        buffers: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        preload: Vec<String>,
    },
    Remove {},
    Convert {},
    Forward {},
    InferMap {},
    Plan {
        #[serde(default, skip_serializing_if = "is_default")]
        budgets: BTreeMap<Device, u64>,
        #[serde(default, skip_serializing_if = "is_default")]
        no_split: Vec<String>,
        dtype: Option<DType>,
    },
    CheckMap {
        map: DeviceMap,
    },
    Checkout {
        tensor: String,
        #[serde(default, skip_serializing_if = "is_default")]
        txn: usize,
    },
    Edit {
        tensor: String,
        #[serde(default, skip_serializing_if = "is_default")]
        txn: usize,
    },
    Commit {
        tensor: String,
        #[serde(default, skip_serializing_if = "is_default")]
        txn: usize,
        #[serde(default, skip_serializing_if = "is_default")]
        edited: bool,
        dtype: Option<DType>,
        shape: Option<Vec<usize>>,
    },
    Rollback {
        tensor: String,
        #[serde(default, skip_serializing_if = "is_default")]
        txn: usize,
    },
    Validate {},
    UsableDevice {
        module: String,
    },
    IsOffloaded {
        module: String,
    },
    Protect {},
    Lose {
        tensor: String,
    },
    Update {
        tensor: String,
    },
    Replace {
        tensor: String,
    },
    AddTensor {
        tensor: TensorSpec,
    },
    DeleteTensor {
        tensor: String,
    },
    SetNone {
        tensor: String,
    },
    AddModule {
        module: String,
        kind: Kind,
    },
    DeleteModule {
        module: String,
    },
    LoadModule {
        module: String,
    },
    KeepLoaded {},
    ExitScope {
        #[serde(default, skip_serializing_if = "is_default")]
        error: bool,
    },
    AddHook {
        module: String,
        #[serde(default, skip_serializing_if = "is_default")]
        before: bool,
    },
    RemoveHook {
        module: String,
    },
    Load {
        map: Option<DeviceMap>,
        #[serde(default, skip_serializing_if = "is_default")]
        buffers: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        preload: Vec<String>,
        dtype: Option<DType>,
        #[serde(default, skip_serializing_if = "is_default")]
        saved: bool,
        stored: Option<DType>,
        #[serde(default, skip_serializing_if = "is_default")]
        sharded: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        ties: StoredTies,
        #[serde(default, skip_serializing_if = "is_default")]
        extra_key: bool,
    },
    ReadState {},
    Save {
        #[serde(default, skip_serializing_if = "is_default")]
        sharded: bool,
    },
    Wrap {
        #[serde(default, skip_serializing_if = "is_default")]
        module: String,
        #[serde(default)]
        style: WrapperStyle,
    },
    Unwrap {},
    Copy {},
    Build {},
}

impl Op {
    /// The operation that a backend must offer for this.
    pub fn operation(&self) -> Operation {
        match self {
            Self::Dispatch { .. } => Operation::Dispatch,
            Self::Offload { .. } => Operation::Offload,
            Self::Remove {} => Operation::Remove,
            Self::Convert {} => Operation::Convert,
            Self::Forward {} => Operation::Forward,
            Self::InferMap {} => Operation::InferMap,
            Self::Plan { .. } => Operation::Plan,
            Self::CheckMap { .. } => Operation::CheckMap,
            Self::Checkout { .. } => Operation::Checkout,
            Self::Edit { .. } => Operation::Edit,
            Self::Commit { .. } => Operation::Commit,
            Self::Rollback { .. } => Operation::Rollback,
            Self::Validate {} => Operation::Validate,
            Self::UsableDevice { .. } => Operation::UsableDevice,
            Self::IsOffloaded { .. } => Operation::IsOffloaded,
            Self::Protect {} => Operation::Protect,
            Self::Lose { .. } => Operation::Lose,
            Self::Update { .. } => Operation::Update,
            Self::Replace { .. } => Operation::Replace,
            Self::AddTensor { .. } => Operation::AddTensor,
            Self::DeleteTensor { .. } => Operation::DeleteTensor,
            Self::SetNone { .. } => Operation::SetNone,
            Self::AddModule { .. } => Operation::AddModule,
            Self::DeleteModule { .. } => Operation::DeleteModule,
            Self::LoadModule { .. } => Operation::LoadModule,
            Self::KeepLoaded {} => Operation::KeepLoaded,
            Self::ExitScope { .. } => Operation::ExitScope,
            Self::AddHook { .. } => Operation::AddHook,
            Self::RemoveHook { .. } => Operation::RemoveHook,
            Self::Load { .. } => Operation::Load,
            Self::ReadState {} => Operation::ReadState,
            Self::Save { .. } => Operation::Save,
            Self::Wrap { .. } => Operation::Wrap,
            Self::Unwrap {} => Operation::Unwrap,
            Self::Copy {} => Operation::Copy,
            Self::Build {} => Operation::Build,
        }
    }

    /// The module or tensor that it acts on.
    pub(crate) fn path_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::Checkout { tensor, .. }
            | Self::Edit { tensor, .. }
            | Self::Commit { tensor, .. }
            | Self::Rollback { tensor, .. }
            | Self::Lose { tensor }
            | Self::Update { tensor }
            | Self::Replace { tensor }
            | Self::DeleteTensor { tensor }
            | Self::SetNone { tensor } => Some(tensor),
            Self::AddTensor { tensor } => Some(&mut tensor.path),
            Self::Offload { module, .. }
            | Self::UsableDevice { module }
            | Self::IsOffloaded { module }
            | Self::AddModule { module, .. }
            | Self::DeleteModule { module }
            | Self::LoadModule { module }
            | Self::AddHook { module, .. }
            | Self::RemoveHook { module }
            | Self::Wrap { module, .. } => Some(module),
            _ => None,
        }
    }

    /// The device map that it gives.
    pub(crate) fn map(&self) -> Option<&DeviceMap> {
        match self {
            Self::Dispatch { map, .. } | Self::Load { map, .. } => map.as_ref(),
            Self::CheckMap { map } => Some(map),
            _ => None,
        }
    }

    pub(crate) fn map_mut(&mut self) -> Option<&mut DeviceMap> {
        match self {
            Self::Dispatch { map, .. } | Self::Load { map, .. } => map.as_mut(),
            Self::CheckMap { map } => Some(map),
            _ => None,
        }
    }
}

/// The names of a tie that a checkpoint has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum StoredTies {
    #[default]
    All,
    First,
    Last,
}

/// What goes wrong during a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum FaultKind {
    OutOfMemory,
    Forward,
    DiskFull,
    ShortWrite,
    Kill,
}

impl FaultKind {
    pub(crate) fn feature(self) -> Feature {
        match self {
            Self::OutOfMemory => Feature::OutOfMemory,
            Self::Forward => Feature::ForwardFault,
            Self::DiskFull | Self::ShortWrite => Feature::WriteFault,
            Self::Kill => Feature::Kill,
        }
    }
}
