//! Weight offloading and surgery on [`tch`] and safetensors.
//!
//! Describe a tree of [`Module`]s, make it a [`Model`], and say where its tensors rest: on a device,
//! in host memory or on disk. Offloaded tensors are loaded while their module runs, and can be
//! edited in [`Transaction`]s wherever they are.
//!
//! ```
//! use offcheck_reference::{Layout, Model, Module, Tier, Weight};
//! use tch::{Device, Tensor};
//!
//! # fn main() -> offcheck_reference::Result<()> {
//! let scale = Module::new("Scale")
//!     .parameter("weight", Weight::new(Tensor::from_slice(&[2.0f32])))
//!     .forward(|call, args| Ok(args.tensor()?.f_mul(&call.tensor("weight")?)?.into()));
//! let mut model = Model::new(scale, Device::Cpu)?;
//! model.offload("", Tier::Disk, Device::Cpu, &Layout::in_folder(std::env::temp_dir()))?;
//!
//! let (mut transaction, weight) = model.checkout("weight")?;
//! model.commit(&mut transaction, &(weight + 1))?;
//! let output = model.forward(Tensor::from_slice(&[5.0f32]))?;
//! assert_eq!(output.tensor()?.double_value(&[0]), 15.0);
//! model.rollback(&mut transaction)?;
//! # Ok(()) }
//! ```
//!
//! Two rules carry the design. A tensor has at most one replica per place, which lives as long as a
//! slot, a scope or a running module holds it (`value.rs`). And a change is staged in full before
//! anything is switched, so a call that fails leaves the model as it was (`model.rs`).
#![deny(missing_docs)]
#![forbid(unsafe_code)]

mod args;
mod checkpoint;
mod dispatch;
mod error;
mod format;
mod forward;
mod inspect;
mod map;
mod model;
mod module;
mod plan;
mod scope;
mod store;
mod structure;
mod transaction;
mod tree;
mod value;

pub use args::{Arg, Args};
pub use dispatch::{Dispatch, Layout};
pub use error::{Error, ErrorKind, Result};
pub use forward::{Call, Order, Scheme};
pub use inspect::{ModuleRef, TensorRef};
pub use map::{DeviceMap, Target};
pub use model::Model;
pub use module::{Module, Role, Weight};
pub use scope::Scope;
pub use store::recover;
pub use transaction::Transaction;
pub use tree::{Hook, Place, Tier};
pub use value::Meta;

use error::AtPath;
use tree::{Id, Node, Placement, Slot, Tree, join, split};
use value::{Replica, Value};
