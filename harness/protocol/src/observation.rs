//! What a worker reports.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Clause, Container, DType, Device, DeviceMap, Role, Value, race::Order};

/// What came of an action.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Outcome {
    /// How it ended.
    pub status: Status,
    /// What it returned, for the actions that answer.
    pub answer: Option<Answer>,
    /// What a forward ran.
    #[serde(default)]
    pub trace: Trace,
    /// Memory, where the worker can count it.
    pub memory: Option<Memory>,
    /// The points at which a fault could have been injected.
    #[serde(default)]
    pub points: FaultPoints,
    /// Whether the fault that came with the action fired.
    #[serde(default)]
    pub fired: bool,
    /// What the library does not promise to get right, from this action to the end of the case.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unpromised: Vec<Unpromised>,
    /// A habit that the library has left: why that is no finding, and what it would have raised as one.
    #[doc(hidden)]
    #[schemars(skip)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unusual: Option<(String, Status)>,
    /// Only for an action whose work could have raced.
    #[doc(hidden)]
    #[schemars(skip)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
}

/// Clauses whose breaches are only advisories.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Unpromised {
    /// Why.
    pub reason: String,
    /// The clauses that are not promised. If there are none, no clause is.
    #[serde(default)]
    pub clauses: Vec<Clause>,
}

/// How an action ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "is", rename_all = "kebab-case")]
pub enum Status {
    /// It returned.
    #[default]
    Done,
    /// The library raised an error.
    Raised {
        /// The error's type, such as `ValueError`.
        error: String,
        /// Its message.
        message: String,
        /// The library function that raised it, which tells causes apart.
        origin: Option<String>,
        /// What the error's type says was wrong, if it is a typed refusal.
        refusal: Option<Refusal>,
    },
    /// The library promises nothing here, so the adapter did not try. The case ends unjudged.
    Declined {
        /// Why.
        reason: String,
    },
}

/// Why an action was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Refusal {
    /// The result has another shape than the parameter.
    WrongShape,
    /// The result is not floating point.
    NotFloat,
    /// The parameter is marked as packed, or has a dtype that is not floating point.
    Packed,
    /// The name was replaced, deleted or set to `None` since check-out.
    Replaced,
    /// The store is read-only.
    ReadOnly,
    /// A meta parameter has no value behind it.
    NoBacking,
    /// There was a later write to the parameter.
    Superseded,
    /// The map is incomplete, has an unknown name or names an absent device.
    InvalidMap,
}

/// What an action returned.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Answer {
    /// The result of a forward.
    Output {
        /// The tensor.
        value: Value,
        /// What it came in, if that is exactly one of the known types.
        container: Option<Container>,
    },
    /// A device map.
    Map(DeviceMap),
    /// A checked-out value.
    Value(Value),
    /// A device.
    Device(Device),
    /// Yes or no.
    Flag(bool),
    /// Values by name. A meta tensor has none.
    State(BTreeMap<String, Option<Value>>),
}

/// What ran during a forward.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Trace {
    /// Each call of a layer or block, in the order they began.
    pub calls: Vec<Call>,
    /// Each call of a graph's free function.
    pub functions: Vec<FunctionCall>,
    /// The number of each hook of the user's that ran.
    pub hooks: Vec<usize>,
}

/// What the forward of a layer or block saw, inside all of its hooks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Call {
    /// The module's id.
    pub module: usize,
    /// The device of `x`.
    pub device: Device,
    /// What `x` came in, if that is exactly one of the known types.
    pub container: Option<Container>,
}

/// The devices of the two tensors of a function node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FunctionCall {
    /// As the graph passed them.
    pub given: Vec<Device>,
    /// As the function received them.
    pub received: Vec<Device>,
    /// As the graph holds them after the call.
    pub after: Vec<Device>,
}

/// Tensor bytes, as requested and not as rounded by an allocator.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Memory {
    /// Per accelerator.
    pub devices: Vec<Usage>,
    /// On the host, if counted.
    pub host: Option<Usage>,
}

/// Bytes above those that were live when the case began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    /// After the action, once its arguments, results and garbage are dropped.
    pub live: u64,
    /// The most at any time during the action.
    pub peak: u64,
}

/// How many faults of each kind an action had room for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct FaultPoints {
    /// Allocations on accelerators, not counting those that prepared the arguments.
    pub allocations: u64,
    /// Calls of layers and blocks.
    pub forwards: u64,
}

/// One model, between actions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Snapshot {
    /// Every name of every tensor, including each path to a shared module.
    pub tensors: BTreeMap<String, Seen>,
    /// The modules that carry any hook or wrapper of the library's, with a word on what it is.
    #[serde(default)]
    pub hooked: BTreeMap<String, String>,
}

/// One name of a tensor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Seen {
    /// How it is registered.
    pub role: Role,
    /// The device of what is in the slot. Absent for a meta placeholder.
    pub device: Option<Device>,
    /// The dtype of what is in the slot.
    pub dtype: DType,
    /// The shape of what is in the slot.
    pub shape: Vec<usize>,
    /// Its `requires_grad`.
    pub requires_grad: bool,
    /// The address of what is in the slot, unless it is meta or empty.
    pub storage: Option<u64>,
    /// Where its logical value is kept.
    pub rest: Rest,
    /// The logical value, from the store if it is offloaded. Only when values were asked for.
    pub value: Option<Value>,
    /// The loaded copy of an offloaded tensor, if there is one. Only when values were asked for.
    pub loaded: Option<Value>,
    /// Why the value could not be read.
    pub error: Option<String>,
    /// In one of several processes: where in shared memory its value rests, if it does.
    #[doc(hidden)]
    #[schemars(skip)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<String>,
}

/// Where a logical value is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Rest {
    /// In the slot itself.
    #[default]
    Resident,
    /// In a store in host memory.
    Cpu,
    /// In a store on disk.
    Disk,
    /// The slot is meta, and no store has its value.
    Nowhere,
}
