//! Where a backend departs from the oracle, as data. `report/wording.rs` puts it into English.

use std::time::Duration;

use offcheck_protocol::{
    Bytes, Container, DType, Device, DeviceMap, Operation, Refusal, Role, Status, Target, Value,
    race::{Accesses, Wait},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::exact::Rest;

/// What was checked, what was expected of it, and what was observed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Mismatch {
    pub(crate) subject: Topic,
    pub(crate) expected: Fact,
    pub(crate) observed: Fact,
}

/// What was checked. A path is a dotted name, in which "" is the root.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Topic {
    Tensor(Name),
    /// The copy of an offloaded tensor that an open scope holds.
    LoadedCopy(Name),
    /// The value that a check-out returned.
    CheckedOut,
    Module {
        path: String,
    },
    /// The input of a module, which has no path if it was deleted.
    Input {
        path: Option<String>,
    },
    Output,
    Answer,
    Step {
        operation: Operation,
    },
    /// The arguments that a function of a graph received, when it was given tensors on these devices.
    Function {
        given: Vec<Device>,
    },
    /// The tensors of a function's caller, after the call.
    Caller,
    Models,
    HookedModules,
    UserHook,
    Map,
    MapKey {
        key: String,
    },
    /// Where the map puts a tensor.
    MapTarget {
        path: String,
    },
    /// The bytes that the map puts on a device.
    MapLoad {
        device: Device,
    },
    /// An entry of what `read-state` returned.
    StateKey {
        path: String,
    },
    /// The checkpoint that `save` wrote.
    Checkpoint,
    SavedKey {
        path: String,
    },
    /// A file of a checkpoint that was loaded.
    CheckpointFile {
        file: String,
    },
    /// The offload store, reopened after a kill during a write.
    Store,
    /// An entry of that store, and whether the write has reached any name of its tensor.
    StoreKey {
        path: String,
        written: bool,
    },
    OffloadFolders,
    /// What several processes have left of it, with no model.
    SharedMemory,
    Memory {
        device: Device,
        when: When,
    },
    Worker,
    /// A step on a real model, or the way in which that was offloaded.
    Call {
        name: String,
    },
    /// A tensor in what a real model returned.
    OutputPart {
        path: String,
    },
    /// The bytes that the step did this to.
    Work {
        work: Work,
    },
    /// A tensor that is none of the model's, or whose name is not known.
    Unnamed {
        device: Device,
        shape: Vec<usize>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    MovedToDevices,
    MovedToHost,
    Read,
    Allocated,
}

/// A tensor of the first model (0) or the second (1).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Name {
    pub model: usize,
    pub path: String,
}

/// What is live after the step, the most during it, or what is live once the models are dropped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum When {
    Live,
    Peak,
    End,
}

/// One property of the subject, with its value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Fact {
    /// Whether it is there, and whole.
    Present(bool),
    /// It cannot be read, with the error if there was one.
    Unreadable(Option<String>),
    /// The device of the tensor in its module's slot, or null for a meta placeholder.
    Slot(Option<Device>),
    /// Null if it has no value anywhere.
    Rest(Option<Rest>),
    /// Null if there is no such tensor.
    Role(Option<Role>),
    Type {
        dtype: DType,
        shape: Vec<usize>,
    },
    RequiresGrad(bool),
    /// The tensor whose storage it shares, or null if it has its own.
    Storage(Option<Name>),
    /// A few elements, from the first that differs on, and whether more follow.
    Values {
        dtype: DType,
        from: usize,
        bytes: Bytes,
        more: bool,
    },
    /// Null if there is no such tensor.
    Layout(Option<Layout>),
    /// What the library has added to a module, in the worker's words, or null for nothing.
    Hook(Option<String>),
    Paths(Vec<String>),
    Count(usize),
    Device(Device),
    Devices(Vec<Device>),
    /// Any device that the machine has.
    AnyDevice,
    Flag(bool),
    /// Null for a type that is none of ours.
    Container(Option<Container>),
    Map(DeviceMap),
    /// Null if no key covers the tensor.
    Target(Option<Target>),
    /// It shares the target of another tensor.
    Together {
        target: Target,
        path: String,
    },
    AtMost(u64),
    Bytes(u64),
    /// It is refused for one of these reasons.
    Refusal(Vec<Refusal>),
    /// Null if nothing is raised.
    Error(Option<Thrown>),
    Breakdown(Breakdown),
    /// The very values that the twin has.
    AsTwin,
    /// Other values than the twin's, with the largest difference if that was measured and is finite.
    Unlike {
        by: Option<f64>,
    },
    /// The values that it had before a step changed the twin's.
    Unedited,
    /// Whether it has new values, none of which is NaN.
    Written(bool),
    /// Values whose median difference from those of the source model is this, or as expected at most this.
    NearSource {
        by: f64,
    },
    /// As `type`, with any of torch's dtypes.
    Shape {
        dtype: String,
        shape: Vec<usize>,
    },
    /// The name of a Python class.
    Class(String),
    /// A wait between two accesses.
    Wait(Wait),
    /// Two accesses with no wait between them.
    Race(Box<Accesses>),
    /// Whether a value rests in the same memory as that of the first process.
    Shared(bool),
}

/// All about a tensor that a step without effect leaves as it was, but for its values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Layout {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub requires_grad: bool,
    pub rest: Option<Rest>,
    pub loaded_on: Option<Device>,
    pub tied_to: Option<String>,
}

/// An error that a step raised, and the refusal that its type stands for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Thrown {
    pub r#type: String,
    pub message: String,
    pub refusal: Option<Refusal>,
}

/// A worker that gave no reply because of what it was asked to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[serde(rename_all = "kebab-case")]
pub enum Breakdown {
    #[error("the process ended ({0})")]
    Crashed(String),
    #[error("no reply within {0:?}")]
    Hung(Duration),
    /// One of several processes hangs.
    #[error("none, since {0}")]
    Stuck(String),
}

impl Breakdown {
    pub fn is_hang(&self) -> bool {
        !matches!(self, Self::Crashed(_))
    }
}

impl Mismatch {
    pub(crate) fn race(&self) -> Option<&Accesses> {
        if let Fact::Race(accesses) = &self.observed { Some(accesses) } else { None }
    }
}

impl Topic {
    pub fn mismatch(self, expected: Fact, observed: Fact) -> Mismatch {
        Mismatch { subject: self, expected, observed }
    }

    pub fn differs(self, expected: Fact, observed: Fact) -> Option<Mismatch> {
        (expected != observed).then(|| self.mismatch(expected, observed))
    }

    pub fn missing(self) -> Mismatch {
        self.mismatch(Fact::Present(true), Fact::Present(false))
    }

    pub fn unwanted(self) -> Mismatch {
        self.mismatch(Fact::Present(false), Fact::Present(true))
    }

    pub fn unreadable(self, error: Option<&String>) -> Mismatch {
        self.mismatch(Fact::Present(true), Fact::Unreadable(error.cloned()))
    }

    pub fn exceeds(self, bound: u64, bytes: u64) -> Option<Mismatch> {
        (bytes > bound).then(|| self.mismatch(Fact::AtMost(bound), Fact::Bytes(bytes)))
    }

    /// The types of two values if those differ, or else their elements from where they first do.
    pub fn contrast(self, expected: &Value, observed: &Value) -> Option<Mismatch> {
        const SHOWN: usize = 6;
        if expected == observed {
            return None;
        } else if (expected.dtype, &expected.shape) != (observed.dtype, &observed.shape) {
            return Some(self.mismatch(Fact::type_of(expected), Fact::type_of(observed)));
        }
        let (dtype, size) = (expected.dtype, expected.dtype.size());
        let from =
            expected.bytes.iter().zip(observed.bytes.iter()).position(|(a, b)| a != b).unwrap_or(0) / size;
        let excerpt = |value: &Value| {
            let bytes: Vec<_> = value.bytes[from * size..].iter().copied().take(SHOWN * size).collect();
            Fact::Values { dtype, from, bytes: bytes.into(), more: value.bytes.len() / size > from + SHOWN }
        };
        Some(self.mismatch(excerpt(expected), excerpt(observed)))
    }
}

impl Fact {
    pub fn type_of(value: &Value) -> Self {
        Self::Type { dtype: value.dtype, shape: value.shape.clone() }
    }

    pub fn error_of(status: &Status) -> Self {
        let Status::Raised { error, message, refusal, .. } = status else { return Self::Error(None) };
        Self::Error(Some(Thrown { r#type: error.clone(), message: message.clone(), refusal: *refusal }))
    }

    /// The part of it that is in the backend's own words.
    pub fn free_text(&mut self) -> Option<&mut String> {
        match self {
            Self::Unreadable(text) | Self::Hook(text) => text.as_mut(),
            Self::Error(Some(Thrown { message: text, .. })) | Self::Breakdown(Breakdown::Crashed(text)) => {
                Some(text)
            }
            _ => None,
        }
    }
}
