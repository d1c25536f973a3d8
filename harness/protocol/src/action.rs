//! What a backend can be asked to do.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{DType, Device, DeviceMap, Role, Tensor, Tree, Value};

/// One thing to do to a model. Modules and tensors are named by dotted path, `""` being the root.
///
/// An action that is refused or fails must leave the model as it was.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "op", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Action {
    /// Build a plain model, dropping any earlier one of this number with its transactions.
    Build {
        /// What to build.
        tree: Tree,
        /// Where its tensors go.
        device: Device,
    },
    /// Make this model an independent copy of another, placed as that one is.
    Copy {
        /// The number of the original.
        from: usize,
    },
    /// Place the model as a map says, whether it is plain or already offloaded.
    ///
    /// An accelerator means resident there. `disk` means offloaded, and so does `cpu` unless `main`
    /// is the CPU. A module runs on the first accelerator among the targets of its own tensors, or
    /// else on `main`; one without tensors goes by its own target. Buffers that stay resident in an
    /// offloaded module rest where it runs, as do non-persistent ones that the map leaves out. A map
    /// with a single target other than `disk` only moves the model, unless `force` is set.
    Dispatch {
        /// The map.
        map: DeviceMap,
        /// Where offloaded modules run: the map's lowest accelerator, or else the CPU.
        main: Device,
        /// Whether to attach hooks even for a map with one device.
        force: bool,
        /// How to hook what is offloaded.
        layout: Layout,
    },
    /// Offload a plain module and all below it, whatever fits where.
    Offload {
        /// The module. If it is not the root, the rest of the model is on `device`, or offloaded
        /// and runs there.
        module: String,
        /// Where the values go.
        to: Tier,
        /// Where the modules run, and their resident buffers rest.
        device: Device,
        /// How to hook them.
        layout: Layout,
    },
    /// Remove all offloading and leave a plain model on the CPU, with ties and other hooks.
    Remove,
    /// Switch to the backend's other offloading scheme, or back. Nothing moves.
    Convert,
    /// Call the model, with the input packed as the root's program asks. Answers `output`.
    Forward {
        /// The input, of shape `[rows, 8]`.
        input: Value,
        /// Where the input is. A hooked model is given it on the CPU.
        device: Device,
    },
    /// Infer a device map from where the tensors rest. Answers `map`.
    InferMap,
    /// Plan a device map for a plain model, and change nothing. Answers `map`.
    Plan {
        /// Bytes per device. Accelerators fill in order, then the CPU, then the disk. If there are
        /// none, the backend chooses.
        budgets: BTreeMap<Device, u64>,
        /// Classes whose modules must each get one target.
        no_split: Vec<String>,
        /// The dtype that floating-point tensors will be loaded in, and so may be counted in.
        dtype: Option<DType>,
    },
    /// Refuse a map that is incomplete, has an unknown name or names an absent device.
    CheckMap {
        /// The map.
        map: DeviceMap,
    },
    /// Start a transaction on a parameter. Answers `value`, the detached value checked out.
    Checkout {
        /// A number for the transaction, unique within the case.
        txn: usize,
        /// The parameter.
        tensor: String,
    },
    /// Overwrite the checked-out value in place, as the caller would. The model must not notice,
    /// before a commit or after one.
    Edit {
        /// The transaction.
        txn: usize,
        /// The new contents, of the same dtype and shape.
        value: Value,
    },
    /// Write a result to every alias of the parameter, cast to its dtype.
    Commit {
        /// The transaction.
        txn: usize,
        /// The result, built on the CPU. If absent, the checked-out tensor itself.
        value: Option<Value>,
    },
    /// Restore what this transaction's commit overwrote. Does nothing without a commit, or a second
    /// time. Refused after a later write to any alias, or once the name was replaced or deleted.
    Rollback {
        /// The transaction.
        txn: usize,
    },
    /// Refuse if an offloaded parameter has no backing value, or is in a read-only store.
    Validate,
    /// Ask where a module runs, even while it is meta. Answers `device`.
    UsableDevice {
        /// The module, which has tensors of its own.
        module: String,
    },
    /// Ask whether a tensor of the module itself is offloaded. Answers `flag`.
    IsOffloaded {
        /// The module.
        module: String,
    },
    /// Make every store that the model has read-only.
    Protect,
    /// Drop an offloaded, untied parameter's value from its store, as an accident would.
    Lose {
        /// The parameter.
        tensor: String,
    },
    /// Overwrite a parameter or buffer, and all its aliases.
    Update {
        /// The tensor.
        tensor: String,
        /// The new contents, of the same dtype and shape, built on the CPU.
        value: Value,
    },
    /// Bind one name to a new parameter, which rests as the old did. Its aliases keep the old one.
    Replace {
        /// The name.
        tensor: String,
        /// The new parameter, built on the CPU.
        new: Tensor,
    },
    /// Register a tensor, which is placed as the module's own target says.
    AddTensor {
        /// Its path.
        tensor: String,
        /// How to register it.
        role: Role,
        /// Whether forward adds it to `x`, after the module's other tensors.
        folded: bool,
        /// The tensor, built on the CPU.
        new: Tensor,
    },
    /// Delete one name. Its aliases stay whole.
    DeleteTensor {
        /// The name.
        tensor: String,
    },
    /// Set one name to `None`. Its aliases stay whole.
    SetNone {
        /// The name.
        tensor: String,
    },
    /// Register a submodule as its parent's last child. It takes on the parent's placement.
    AddModule {
        /// Its path.
        module: String,
        /// The submodule, built on the CPU.
        tree: Tree,
    },
    /// Delete one name of a submodule. Tensors that have other names stay whole.
    DeleteModule {
        /// The name.
        module: String,
    },
    /// Open a scope in which a module's own tensors are loaded where it runs.
    LoadModule {
        /// The module.
        module: String,
    },
    /// Open a scope in which whatever gets loaded may stay loaded.
    KeepLoaded,
    /// Close the innermost scope.
    ExitScope {
        /// Whether the caller leaves it by an error of its own, which is not the action's failure.
        error: bool,
    },
    /// Add a hook of the user's, which turns the input `x` into `(x + shift) mod 13`.
    AddHook {
        /// A layer or block.
        module: String,
        /// A number for the hook, unique within the case.
        hook: usize,
        /// What it adds.
        shift: i64,
        /// Whether it goes before the hooks that are there, or after.
        before: bool,
    },
    /// Remove one hook of the user's.
    RemoveHook {
        /// Its module.
        module: String,
        /// Its number.
        hook: usize,
    },
    /// Load a checkpoint into a freshly built meta skeleton, and place it as `dispatch` would.
    ///
    /// Parameters are meta. Buffers are real, and persistent ones are overwritten. Unknown keys are
    /// skipped, a tie may be stored under any of its names, and the files must never change.
    Load {
        /// A `.safetensors` file, or the `.safetensors.index.json` of several.
        checkpoint: PathBuf,
        /// The map.
        map: DeviceMap,
        /// As for `dispatch`.
        main: Device,
        /// What to cast loaded floats to. If absent, each takes the skeleton's dtype.
        dtype: Option<DType>,
        /// As for `dispatch`.
        layout: Layout,
    },
    /// Read every name of every parameter and persistent buffer. Answers `state`.
    ReadState,
    /// Save the parameters and persistent buffers as safetensors, each tie under one name.
    Save {
        /// An empty folder, for `model.safetensors`, or for shards and their index.
        folder: PathBuf,
        /// The size at which to start another shard.
        shard_bytes: Option<u64>,
    },
    /// Put a new wrapper in the place of a module, as its user would.
    Wrap {
        /// The module, which may be the root.
        module: String,
        /// The kind of wrapper.
        style: WrapperStyle,
        /// The wrapper's module id.
        id: usize,
    },
    /// Take out every wrapper, at any depth, and keep the hooks, ties and values of what is inside.
    Unwrap,
}

/// How offloaded modules are hooked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Layout {
    /// Whether persistent buffers are offloaded with the parameters. Others never are.
    pub buffers: bool,
    /// Classes whose modules, if offloaded, get one hook that loads their whole subtree. The topmost
    /// wins. Every other module with offloaded tensors gets a hook of its own.
    pub preload: Vec<String>,
    /// An existing folder for what goes to disk. Another model may be using it.
    pub folder: PathBuf,
}

/// Where offloaded values are kept.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Tier {
    /// Host memory.
    #[default]
    Cpu,
    /// The offload folder.
    Disk,
}

/// A kind of wrapper.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum WrapperStyle {
    /// Prefixes names with `module.`.
    #[default]
    DataParallel,
    /// Prefixes names with `_orig_mod.`.
    Compiled,
}

/// A fault that the worker injects into one action, once. Faults of the disk come from outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", content = "at", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Fault {
    /// The nth allocation on any accelerator fails, counting from 0.
    OutOfMemory(u64),
    /// The forward of the nth layer or block to be called raises, inside whatever hooks it has.
    Forward(u64),
}

/// The name of an action, as backends declare it and reports count it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is documented as an Action")]
pub enum Operation {
    Build,
    Copy,
    Dispatch,
    Offload,
    Remove,
    Convert,
    Forward,
    InferMap,
    Plan,
    CheckMap,
    Checkout,
    Edit,
    Commit,
    Rollback,
    Validate,
    UsableDevice,
    IsOffloaded,
    Protect,
    Lose,
    Update,
    Replace,
    AddTensor,
    DeleteTensor,
    SetNone,
    AddModule,
    DeleteModule,
    LoadModule,
    KeepLoaded,
    ExitScope,
    AddHook,
    RemoveHook,
    Load,
    ReadState,
    Save,
    Wrap,
    Unwrap,
}
