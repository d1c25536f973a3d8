//! The table of operations.

/// Hands the table of operations to another macro, which makes its own part of it: `Action` and
/// `Operation` here, a case's steps in the engine, and docs/reference/steps.md. An entry reads:
///
/// ```text
/// /// What it does.
/// Name method [Group -> "answer", Property, ...]
///     step { key: Type = default => "A key in a case file. A default or an Option makes it optional.", }
///     action { field: Type => "A field on the wire.", }
/// ```
///
/// `method` names the method of the exact oracle that predicts the step, and that of a Python adapter.
/// The group is its heading in the docs. The answer, the properties and both blocks may be left out.
///
/// After a change, run `ci/generate`.
#[doc(hidden)]
#[macro_export]
macro_rules! with_operations {
    ($make:ident) => { $make! {
    /// Build a plain model, dropping any earlier one of this number with its transactions. As a step of a
    /// case, this makes model 1: the case's tree with other values.
    Build build [Models, NoMethod, Untouched, NoFault]
        action {
            tree: Tree => "What to build.",
            device: Device => "Where its tensors go.",
        }

    /// Make an independent copy of a model, placed as the original is. As a step of a case, this makes
    /// model 1 from model 0.
    Copy copy [Models]
        action { from: usize => "The number of the original.", }

    /// Place the model as a device map says, whether it is plain or already offloaded.
    ///
    /// In a map, an accelerator means resident there, and `disk` means offloaded. `cpu` means offloaded
    /// too, unless the map has no accelerator. The longest key that matches a name wins.
    ///
    /// A module runs on the first accelerator among the targets of its own tensors, or else on the main
    /// device: the step's `main`, or else the map's lowest accelerator, or the CPU if it has none. A module
    /// without tensors goes by its own target. Buffers that stay resident in an offloaded module rest where
    /// it runs, as do non-persistent ones that the map leaves out. A map with a single target other than
    /// `disk` only moves the model, unless `force` is set.
    Dispatch dispatch [Placing, Places, Usual, WhileLost]
        step {
            map: Option<DeviceMap> => "The map. Without it, the last one that was planned or inferred.",
            force: bool = default => "Whether to attach hooks even for a map with one device.",
            buffers: bool = default => "Whether persistent buffers are offloaded too.",
            preload: Vec<String> = default => "Classes whose modules get one hook for their whole subtree.",
        }
        action {
            map: DeviceMap => "The map.",
            main: Device => "The main device, where offloaded modules run.",
            force: bool => "Whether to attach hooks even for a map with one device.",
            layout: Layout => "How to hook what is offloaded.",
        }

    /// Offload a module and all below it, without a map. The root may already be offloaded. Any other
    /// module must be plain, with the rest of the model on `device`, or offloaded and running there. Only with
    /// the feature `part-elsewhere` is the rest on another device.
    Offload offload [Placing, Places, Usual]
        step {
            module: String = default => "The module. The default is the root.",
            to: Tier = default => "Where the values go: `cpu` or `disk`.",
            device: Device = default => "Where the modules run.",
            buffers: bool = default => "As for `dispatch`.",
            preload: Vec<String> = default => "As for `dispatch`.",
        }
        action {
            module: String => "The module.",
            to: Tier => "Where the values go.",
            device: Device => "Where the modules run, and their resident buffers rest.",
            layout: Layout => "How to hook them.",
        }

    /// Remove all offloading, and leave a plain model on the CPU that still has its ties and user hooks.
    Remove remove [Placing, Places, WhileReadOnly, WhileLost]

    /// Switch to the backend's other offloading scheme, or back. Nothing moves.
    Convert convert [Placing, Places, WhileConverted]

    /// Run the model on an input, which comes in the container that the root module asks for.
    Forward forward
        [Models -> "output", NoMethod, Untouched, Usual, InScope, WhileReadOnly, WhileLost, WhileConverted]
        action {
            input: Value => "The input, of shape `[rows, 8]`.",
            device: Device => "Where the input is. A hooked model is given it on the CPU.",
        }

    /// Infer a device map from where the tensors rest.
    InferMap infer_map [Questions -> "map", OnlyAsks, WhileReadOnly]

    /// Plan a device map for a plain model, and change nothing. Accelerators fill in order, then the CPU,
    /// then the disk, which has no budget. Without budgets, the backend goes by what the machine has.
    Plan plan [Questions -> "map", OnlyAsks]
        step {
            budgets: BTreeMap<Device, u64> = default
                => "Bytes per device, such as `{ 0 = 600, cpu = 300 }`. If given, they include `cpu`.",
            no_split: Vec<String> = default => "Classes whose modules must each get one target.",
            dtype: Option<DType> => "Plan for a load that casts floating-point tensors to this dtype.",
        }
        action {
            budgets: BTreeMap<Device, u64> => "Bytes per device. There may be none.",
            no_split: Vec<String> => "Classes whose modules must each get one target.",
            dtype: Option<DType> => "The dtype that floats will be loaded in, and so may be counted in.",
        }

    /// Validate a device map: refuse one that is incomplete, has an unknown name or names an absent device.
    CheckMap check_map [Questions, OnlyAsks]
        step { map: DeviceMap => "The map.", }
        action { map: DeviceMap => "The map.", }

    /// Start a transaction on a parameter, and hand the caller a detached copy of its value.
    Checkout checkout [Transactions -> "value", Brings(Edit), InScope, WhileReadOnly, WhileLost]
        step {
            tensor: String => "The parameter.",
            txn: usize = default => "A number that tells two transactions on one name apart.",
        }
        action {
            txn: usize => "A number for the transaction, unique within the case.",
            tensor: String => "The parameter.",
        }

    /// Overwrite the checked-out value in place, as the caller would. The model must not change, whether
    /// this happens before a commit or after one.
    Edit edit [Transactions, NoMethod, NoFault, InScope, WhileReadOnly, WhileLost]
        step {
            tensor: String => "The parameter that was checked out.",
            txn: usize = default => "As for `checkout`.",
        }
        action {
            txn: usize => "The transaction.",
            value: Value => "The new contents, of the same dtype and shape.",
        }

    /// Write a new value to a checked-out parameter and to every name tied to it, cast to its dtype.
    Commit commit [Transactions, Requires(Checkout), InScope, WhileReadOnly, WhileLost]
        step {
            tensor: String => "The parameter that was checked out.",
            txn: usize = default => "As for `checkout`.",
            edited: bool = default => "Commit the checked-out value as `edit` left it, and no new one.",
            dtype: Option<DType> => "The dtype of the new value, if not the parameter's.",
            shape: Option<Vec<usize>> => "The shape of the new value, if not the parameter's.",
        }
        action {
            txn: usize => "The transaction.",
            value: Option<Value> => "The result, built on the CPU. If absent, the checked-out tensor itself.",
        }

    /// Restore what a transaction's commit overwrote. Without a commit, or a second time, this does nothing.
    /// It is refused after a later write to the parameter under any of its names, and once the name was
    /// replaced or deleted.
    Rollback rollback [Transactions, Requires(Commit), InScope, WhileReadOnly, WhileLost]
        step {
            tensor: String => "The parameter that was checked out.",
            txn: usize = default => "As for `checkout`.",
        }
        action { txn: usize => "The transaction.", }

    /// Check that the weights can be edited: refuse if an offloaded parameter has no stored value, or is in
    /// a read-only store.
    Validate validate [Transactions, OnlyAsks, InScope, WhileReadOnly, WhileLost]

    /// Ask where a module runs, even while its tensors are meta placeholders.
    UsableDevice usable_device [Questions -> "device", OnlyAsks, InScope, WhileReadOnly, WhileLost]
        step { module: String => "A module that has tensors of its own.", }
        action { module: String => "A module that has tensors of its own.", }

    /// Ask whether any of a module's own tensors is offloaded.
    IsOffloaded is_offloaded [Questions -> "flag", OnlyAsks, InScope, WhileReadOnly, WhileLost]
        step { module: String => "A module that has tensors of its own.", }
        action { module: String => "A module that has tensors of its own.", }

    /// Make every store that the model has read-only.
    Protect protect [Transactions, NoFault]

    /// Drop a value from its store, as an accident would.
    Lose lose [Transactions, NoFault]
        step { tensor: String => "An offloaded parameter that is not tied.", }
        action { tensor: String => "An offloaded parameter that is not tied.", }

    /// Overwrite a parameter or buffer, and so every name tied to it.
    Update update [Structure, InScope, WhileReadOnly, WhileLost]
        step { tensor: String => "The tensor.", }
        action {
            tensor: String => "The tensor.",
            value: Value => "The new contents, of the same dtype and shape, built on the CPU.",
        }

    /// Bind one name to a new parameter, which rests where the old one did. Names that were tied to it keep
    /// the old one.
    Replace replace [Structure]
        step { tensor: String => "The name.", }
        action {
            tensor: String => "The name.",
            new: Tensor => "The new parameter, built on the CPU.",
        }

    /// Register a new tensor on a module. It is placed as that module is.
    AddTensor add_tensor [Structure]
        step { tensor: TensorSpec => r#"The tensor, given as in `tensors`: `{ path = "a.scale" }`."#, }
        action {
            tensor: String => "Its path.",
            role: Role => "How to register it.",
            folded: bool => "Whether forward adds it to `x`, after the module's other tensors.",
            new: Tensor => "The tensor, built on the CPU.",
        }

    /// Delete one name of a tensor. Names that were tied to it keep the tensor.
    DeleteTensor delete_tensor [Structure]
        step { tensor: String => "The name.", }
        action { tensor: String => "The name.", }

    /// Set one name of a tensor to `None`. Names that were tied to it keep the tensor.
    SetNone set_none [Structure]
        step { tensor: String => "The name.", }
        action { tensor: String => "The name.", }

    /// Register a new submodule as its parent's last child. It is placed as the parent is.
    AddModule add_module [Structure]
        step {
            module: String => "The path of a new layer. Parents that do not exist are added as blocks.",
            kind: Kind => "`linear`, `embedding` or `conv1d`.",
        }
        action {
            module: String => "Its path.",
            tree: Tree => "The submodule, built on the CPU.",
        }

    /// Delete one name of a submodule. Those of its tensors that have other names stay under them.
    DeleteModule delete_module [Structure]
        step { module: String => "The name.", }
        action { module: String => "The name.", }

    /// Open a scope in which a module's own tensors are loaded on the device where it runs.
    LoadModule load_module [Scopes, Brings(ExitScope), InScope, WhileReadOnly]
        step { module: String => "The module.", }
        action { module: String => "The module.", }

    /// Open a scope in which whatever gets loaded may stay loaded.
    KeepLoaded keep_loaded [Scopes, Brings(ExitScope), InScope, WhileReadOnly]

    /// Close the innermost scope.
    ExitScope exit_scope [Scopes, NoMethod, NoFault, InScope, WhileReadOnly]
        step { error: bool = default => "Whether the caller leaves it by raising an error.", }
        action { error: bool => "Whether the caller leaves it by raising, which does not fail the action.", }

    /// Add a user hook, which stands for a hook that is not the library's. It turns the module's input `x`
    /// into `(x + shift) mod 13`.
    AddHook add_hook [Hooks]
        step {
            module: String => "A layer or block.",
            before: bool = default => "Whether it goes before the hooks that are there, or after.",
        }
        action {
            module: String => "A layer or block.",
            hook: usize => "A number for the hook, unique within the case.",
            shift: i64 => "What it adds.",
            before: bool => "Whether it goes before the hooks that are there, or after.",
        }

    /// Remove one user hook.
    RemoveHook remove_hook [Hooks, Requires(AddHook)]
        step { module: String => "The module, which loses its oldest user hook.", }
        action {
            module: String => "Its module.",
            hook: usize => "Its number.",
        }

    /// Load a checkpoint into a freshly built skeleton, and place it as `dispatch` would.
    ///
    /// The skeleton's parameters are meta placeholders. Its buffers are real, and the persistent ones are
    /// overwritten. Unknown keys are skipped, a tie may be stored under any of its names, and the files
    /// must never change.
    Load load [Placing, Places]
        step {
            map: Option<DeviceMap> => "As for `dispatch`.",
            buffers: bool = default => "As for `dispatch`.",
            preload: Vec<String> = default => "As for `dispatch`.",
            dtype: Option<DType> => "What to cast floating-point tensors to.",
            saved: bool = default => "Load the checkpoint that the backend last saved, and no new one.",
            stored: Option<DType> => "The dtype of the checkpoint's floating-point tensors.",
            sharded: bool = default => "Whether the checkpoint is in several files.",
            ties: StoredTies = default => "Which names of a tie it has: `all`, the `first` or the `last`.",
            extra_key: bool = default => "Whether it has a key that the model lacks.",
        }
        action {
            checkpoint: PathBuf => "A `.safetensors` file, or the `.safetensors.index.json` of several.",
            map: DeviceMap => "The map.",
            main: Device => "As for `dispatch`.",
            dtype: Option<DType> => "What to cast floats to. If absent, each takes the skeleton's dtype.",
            layout: Layout => "As for `dispatch`.",
        }

    /// Read every parameter and persistent buffer, under each of its names.
    ReadState read_state [Questions -> "state", OnlyAsks, WhileReadOnly, WhileLost]

    /// Save the parameters and persistent buffers as safetensors, each tie under one name.
    Save save [Questions, OnlyAsks, WhileLost]
        step { sharded: bool = default => "Whether to save several files.", }
        action {
            folder: PathBuf => "An empty folder, for `model.safetensors`, or for shards and their index.",
            shard_bytes: Option<u64> => "The size at which to start another shard.",
        }

    /// Put a module inside a new wrapper, which takes its place, as the model's user would.
    Wrap wrap [Structure, NoMethod, Untouched, NoFault]
        step {
            module: String = default => "The module. The default is the root.",
            style: WrapperStyle = default => "`data-parallel` or `compiled`.",
        }
        action {
            module: String => "The module, which may be the root.",
            style: WrapperStyle => "The kind of wrapper.",
            id: usize => "The wrapper's module id.",
        }

    /// Take out every wrapper, at any depth, and keep the hooks, ties and values of what is inside.
    Unwrap unwrap [Placing, Places, Brings(Wrap)]

    /// Move the tensors in and below a module to a device, as the model's user would. Ties hold, so a tensor
    /// moves under all its names. It comes with the feature `scattered`.
    ///
    /// Until the whole model is placed, it can only be asked for a map or its state, checked against a map, or
    /// saved. An inferred map must then say where the persistent buffers rest too.
    MoveModule move_module [Preparing, NoMethod, Untouched, NoFault]
        step {
            module: String = default => "The module. The default is the root.",
            device: Device => "Where its tensors go.",
        }
        action {
            module: String => "The module.",
            device: Device => "Where its tensors go.",
        }

    /// Bind a name to a new tensor object on the storage of another tensor, as the model's user would. It
    /// comes with the feature `view-tie`.
    ///
    /// A plan must keep the two together, and may count them once. Once the library has changed the model they
    /// need not share storage, since torch's own `to` parts them. So neither is written or saved.
    BindView bind_view [Preparing, NoMethod, Untouched, NoFault]
        step {
            tensor: String => "The name, which is not tied.",
            of: String => "A tensor whose view has the same role, dtype, shape and device.",
            transposed: bool = default => "Whether the view is `of.t()`, or just `of.data`.",
        }
        action {
            tensor: String => "The name.",
            of: String => "The tensor to view. The view takes its `requires_grad`.",
            transposed: bool => "Whether the view is the transpose of that matrix.",
        }

    /// Give a graph other nodes that compute the same, as the model's user would. It comes with the features
    /// `keyword-only-node` and `method-node`.
    Retrace retrace [Preparing, NoMethod, Untouched, NoFault]
        step {
            module: String = default => "The graph. The default is the root.",
            style: NodeStyle => "`keywords` for `f(x=x, other=y)`, or `method` for `x.add(y)`.",
        }
        action {
            module: String => "The graph.",
            style: NodeStyle => "How it joins each child's result to `x`.",
        }

    /// Change what a block calls, as its inputs or a setting of the user's would. Unlike the other steps here, it
    /// may come after the library has changed the model. It comes with the features `changed-calls` and `late-tensor`.
    SetCalls set_calls [Preparing, NoMethod, Untouched, NoFault]
        step {
            module: String = default => "The block. The default is the root.",
            calls: Vec<String> => "As a block's `calls`. At an entry `+name`, it adds its own tensor of that name to `x` once more.",
        }
        action {
            module: String => "The block.",
            calls: Vec<String> => "Its program's new `calls`. At an entry `+name`, it adds that slot as it does its `reads`, if the slot is `folded`.",
        }
    } };
}
