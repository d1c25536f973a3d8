//! The lines on the wire.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Action, Chosen, Clause, Devices, Fault, Feature, Memory, Offered, Operation, Outcome, Snapshot, Value,
};

/// The version of the protocol that this crate speaks.
pub const PROTOCOL: u32 = 1;
/// The variable that allows [`Reply::Unchanged`]. It is set only for offcheck's own workers, since a
/// `cmd:` program may stand between the two ends and read what passes.
#[doc(hidden)]
pub const BRIEF: &str = "OFFCHECK_BRIEF";

/// A line from offcheck. Each gets exactly one [`Reply`]. A worker exits when its input ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Request {
    /// The first request: set up the devices and the library. Answered by `hello`.
    Hello {
        /// The version of the protocol.
        protocol: u32,
        /// The devices to use.
        devices: Devices,
    },
    /// Start a case, dropping whatever is left of an earlier one. Answered by `ready`.
    Begin {
        /// What to do with freed addresses, where the worker controls that.
        reuse: AddressReuse,
    },
    /// Do one action. Answered by `acted` or `unpromised`.
    Act {
        /// The number of the model: 0 or 1.
        model: usize,
        /// What to do.
        action: Action,
        /// A fault to inject.
        fault: Option<Fault>,
        /// What the step has chosen of the worker's `options`. Absent if nothing.
        #[serde(default, skip_serializing_if = "Chosen::is_empty")]
        options: Chosen,
    },
    /// Describe every model, and keep no reference to anything in it. Answered by `looked`.
    Look {
        /// Whether to read the values too.
        values: bool,
    },
    /// Close all scopes, and drop all transactions and models. Answered by `ended`.
    End {},
    /// Open the durable store that a killed process left. Answered by `reopened`.
    Reopen {
        /// The offload folder.
        folder: PathBuf,
    },
    /// Go on in a fresh fork. Only sent if the worker `forks`. Answered by `ready`.
    Refresh {},
    /// Start or stop noting which lines of the library run. Only sent to offcheck's own Python worker.
    /// Answered by `traced`.
    Trace {
        /// Whether to note them from here on.
        on: bool,
    },
    /// About a real model. Only sent to offcheck's own Python worker. Answered by `real`.
    #[doc(hidden)]
    #[schemars(skip)]
    Real(Box<crate::real::Ask>),
    /// About a Python adapter. Only sent to offcheck's own Python worker.
    #[doc(hidden)]
    #[schemars(skip)]
    Adapter(crate::adapter::Ask),
    /// For several processes. Only sent to offcheck's own Python worker. Answered by `ranks`.
    #[doc(hidden)]
    #[schemars(skip)]
    Ranks(crate::ranks::Ask),
}

/// A line from a worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Reply {
    /// What the backend is, offers and promises.
    Hello(Declaration),
    /// The request was carried out.
    Ready {},
    /// What came of the action.
    Acted(Outcome),
    /// The models, in order of their numbers.
    Looked(Vec<Snapshot>),
    /// What is still live.
    Ended {
        /// Memory, where the worker can count it.
        memory: Option<Memory>,
    },
    /// The values in the store, under every name that it has for them, or why it does not open.
    Reopened(Result<BTreeMap<String, Value>, String>),
    /// The lines that ran since tracing started, each once, in the order in which they first ran.
    Traced(Vec<Line>),
    /// The fork that had this request died. A fresh one serves the next.
    Died {
        /// Its exit status or signal.
        how: String,
    },
    /// The adapter or the machine is broken. This is never a finding.
    Error {
        /// What is wrong, and what to do about it.
        message: String,
    },
    /// The same as `acted`, with one more entry in the outcome's `unpromised`.
    Unpromised {
        /// Why.
        reason: String,
        /// The clauses that are not promised. If there are none, no clause is.
        #[serde(default)]
        clauses: Vec<Clause>,
        /// What came of the action.
        outcome: Outcome,
    },
    /// About a real model.
    #[doc(hidden)]
    #[schemars(skip)]
    Real(Box<crate::real::Told>),
    /// About a Python adapter.
    #[doc(hidden)]
    #[schemars(skip)]
    Adapter(crate::adapter::Told),
    /// From several processes.
    #[doc(hidden)]
    #[schemars(skip)]
    Ranks(crate::ranks::Told),
    /// Stands for a `looked` that equals the one before it in its case. Only under [`BRIEF`].
    #[doc(hidden)]
    #[schemars(skip)]
    Unchanged {},
}

/// A line of the source of the library under test.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Line {
    /// Its file, from the folder that holds the package, such as `accelerate/hooks.py`.
    pub file: String,
    /// The qualified name of its function, such as `AlignDevicesHook.init_hook`.
    pub function: String,
    /// Its number, counting from 1.
    pub line: u32,
    /// Its text, without the indentation.
    pub text: String,
}

/// What an allocator does with a freed address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AddressReuse {
    /// It is not handed out again during the case.
    #[default]
    Never,
    /// It goes to the next allocation of that size.
    Immediate,
}

/// What a backend is, offers and promises. Cases stay within it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Declaration {
    /// The version of the protocol that the worker speaks.
    pub protocol: u32,
    /// The name of the library.
    pub name: String,
    /// Its version.
    pub version: String,
    /// The version of torch.
    pub torch: Option<String>,
    /// How many accelerators the worker has.
    #[serde(default)]
    pub accelerators: u8,
    /// The actions that it offers. Every backend offers `build`.
    pub operations: Vec<Operation>,
    /// Those of its operations that the adapter adds to the library.
    #[serde(default)]
    pub added: Vec<Operation>,
    /// The opt-in features that cases may have.
    #[serde(default)]
    pub accepts: Vec<Feature>,
    /// The standard features that cases may not have.
    #[serde(default)]
    pub rejects: Vec<Feature>,
    /// The shapes of case that it would decline, which are not generated. A shape is the features, operations and
    /// `option:NAME` that a case has all of.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub declines: Vec<Vec<String>>,
    /// The shapes of case with a step that it does not promise. Few are generated, unless there is a baseline.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub seldom: Vec<Vec<String>>,
    /// What it promises: clauses such as `fails-closed.refused`, or whole invariants.
    pub claims: Vec<String>,
    /// What it does not promise, but should be told about. These override `claims`.
    #[serde(default)]
    pub advisories: Vec<String>,
    /// The options of its operations, for cases to choose among.
    #[serde(default)]
    pub options: Vec<Offered>,
    /// Whether the worker serves from a fork, and so answers `refresh` and survives a crash.
    #[serde(default)]
    pub forks: bool,
}
