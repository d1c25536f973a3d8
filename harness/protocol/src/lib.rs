//! What offcheck and a backend say to each other.
//!
//! A backend runs in a worker process. offcheck writes one [`Request`] per line of JSON to its
//! standard input, and reads one [`Reply`] per line from its standard output. A Rust backend
//! implements [`Backend`] and hands it to [`serve`], which does the rest.
//!
//! A worker is told what to do and reports what it saw. It never receives an expected value.
#![deny(missing_docs)]

#[macro_use]
mod operations;

mod action;
#[doc(hidden)]
pub mod adapter;
mod backend;
mod clause;
mod device;
mod feature;
mod message;
mod observation;
mod options;
#[doc(hidden)]
pub mod race;
#[doc(hidden)]
pub mod ranks;
#[doc(hidden)]
pub mod real;
mod serve;
mod tree;
mod value;

#[doc(hidden)]
pub use action::Property;
pub use action::{Action, Fault, Layout, NodeStyle, Operation, Tier, WrapperStyle};
pub use backend::{Backend, BackendError};
pub use clause::{Clause, Invariant};
pub use device::{Device, DeviceMap, Devices, ParseTargetError, Target};
pub use feature::Feature;
pub use message::{AddressReuse, BRIEF, Declaration, Line, PROTOCOL, Reply, Request};
pub use observation::{
    Answer, Call, FaultPoints, FunctionCall, Memory, Outcome, Refusal, Rest, Seen, Snapshot, Status, Trace,
    Unpromised, Usage,
};
pub use options::{Chosen, Offered, Setting};
pub use serve::serve;
pub use tree::{Child, Container, Join, Kind, MODULUS, Module, Program, Role, Slot, Tensor, Tree, WIDTH};
pub use value::{Bytes, DType, Value};
