//! What a case can contain.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Something that a case can contain. Backends accept or reject features, reports count them, and
/// a known failure names those that it needs.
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
pub enum Feature {
    // Trees
    /// A module four or more levels below the root.
    Deep,
    /// The root is itself a layer.
    LoneLeaf,
    /// An embedding.
    Embedding,
    /// A convolution.
    #[strum(serialize = "conv1d")]
    Conv1d,
    /// A `Sequential`.
    Sequential,
    /// A `ModuleList`.
    ModuleList,
    /// A list or dict of modules directly inside another.
    NestedList,
    /// A `ModuleDict`.
    ModuleDict,
    /// A `ParameterList`.
    ParameterList,
    /// A tensor on the root.
    RootTensor,
    /// A tensor on a module that has children, other than the root.
    InnerTensor,
    /// A parameter other than a layer's weight and bias.
    ExtraTensor,
    /// A module with no tensor in or below it.
    EmptyModule,
    /// A child registered as `None`.
    NoneChild,
    /// A tensor registered as `None`, other than a layer's bias.
    NoneTensor,
    /// One module under two names.
    SharedModule,
    /// Two blocks of one named class.
    RepeatedBlocks,
    /// A data-parallel or compiled-style wrapper.
    Wrapper,
    /// A wrapper inside another.
    NestedWrapper,
    /// A traced graph with function nodes.
    Graph,
    /// The model is built on an accelerator.
    StartOnDevice,

    // Names
    /// A numeric name outside a list.
    NumericName,
    /// Siblings of which one name contains the other.
    OverlappingNames,
    /// One module name at several depths.
    RepeatedName,
    /// A name that libraries treat specially, such as `module` or `weight_scale`.
    SpecialName,

    // Tensors
    /// A persistent buffer.
    Buffer,
    /// A non-persistent buffer.
    NonPersistent,
    /// A tensor with no dimensions.
    Scalar,
    /// A tensor with no elements.
    ZeroSize,
    /// A tensor with transposed strides.
    NonContiguous,
    /// A tensor that outweighs all activations.
    LargeTensor,
    /// A tensor of arbitrary bits that forward does not use.
    Cargo,
    /// A parameter that needs a gradient.
    Trainable,
    /// A floating-point parameter that needs no gradient.
    Frozen,
    /// An f16 tensor.
    #[strum(serialize = "f16")]
    F16,
    /// A bf16 tensor.
    #[strum(serialize = "bf16")]
    Bf16,
    /// An f64 tensor.
    #[strum(serialize = "f64")]
    F64,
    /// An fp8 tensor.
    #[strum(serialize = "fp8")]
    Fp8,
    /// An int64 tensor.
    #[strum(serialize = "int64")]
    Int64,
    /// An int8 tensor.
    #[strum(serialize = "int8")]
    Int8,
    /// A bool tensor.
    Bool,
    /// A parameter marked as quantized or packed.
    Packed,

    // Ties
    /// One tensor in several slots.
    Tie,
    /// A tie of three or more.
    TieGroup,
    /// A module tied to two others by different tensors.
    TieChain,
    /// Two ties between one pair of modules.
    DoubleTie,
    /// A tie within one module.
    SameModuleTie,
    /// A tie between a module and one below it.
    ParentChildTie,
    /// A tie of buffers.
    BufferTie,
    /// A tie that is resident on an accelerator.
    DeviceTie,
    /// A tie that is offloaded.
    OffloadedTie,
    /// A tie that is offloaded to disk.
    DiskTie,
    /// A tie in a meta skeleton.
    MetaTie,
    /// A tie whose names rest in different places.
    SplitTie,
    /// An update or commit through one name of a tie.
    TiedWrite,

    // Forwards
    /// Children called in another order than they were declared in.
    ReorderedCalls,
    /// A child called twice.
    RepeatedCall,
    /// A child that is never called.
    UncalledChild,
    /// A layer that calls itself once more before it returns.
    ReentrantCall,
    /// An input passed by keyword.
    KeywordCall,
    /// Input and output in a tuple or list.
    TupleIo,
    /// Input and output in a dict.
    DictIo,
    /// Input and output in a named tuple.
    NamedtupleIo,
    /// Input and output in a `defaultdict`.
    DefaultdictIo,
    /// A residual join.
    Residual,
    /// A parent reads a descendant's tensor, which is resident or loaded by an ancestor's hook.
    ChildRead,

    // Hook layouts
    /// A module offloaded by a hook of its own.
    LeafHook,
    /// A hook that loads a whole subtree.
    AncestorHook,
    /// A store seen through the prefix of a nested module.
    PrefixedStore,
    /// A buffer that is offloaded.
    OffloadedBuffers,
    /// A forced offload of less than the whole tree.
    PartialOffload,
    /// Hooks forced on a map with one device.
    ForcedHooks,
    /// A hook of the user's that runs before the offloading one.
    HookBefore,
    /// A hook of the user's that runs after the offloading one.
    HookAfter,
    /// Offloading a module that already has a hook of the user's.
    HookThenOffload,
    /// A change of structure below a hook that loads a whole subtree.
    EditUnderAncestor,
    /// A step other than a forward on a model whose ties have been through a removal.
    TieAfterRemoval,
    /// Dispatching or offloading a model that is already hooked.
    Redispatch,

    // Placement and device maps
    /// Something rests or runs on an accelerator.
    Accelerator,
    /// Something is offloaded to host memory.
    HostOffload,
    /// Something is offloaded to disk.
    Disk,
    /// A map with the key `""`.
    RootKey,
    /// A map key that names a module with children.
    BlockKey,
    /// A map key that names a module without children.
    LeafKey,
    /// A given map with a key that names a tensor.
    TensorKey,
    /// A given map with a key below another.
    OverlappingKeys,
    /// A map with one target, which is not the disk.
    OneDevice,
    /// A map that sends everything to disk.
    AllDisk,
    /// A map that names the disk, but sends no tensor there.
    EmptyDisk,
    /// A map with two accelerators.
    SeveralDevices,
    /// A map that the backend planned or inferred is used.
    PlannedMap,
    /// A plan with no-split classes.
    NoSplit,
    /// A plan with no budgets, for which the backend goes by the machine.
    DefaultBudgets,
    /// A plan for a load with a dtype.
    PlannedCast,
    /// A map that leaves out a parameter or persistent buffer, and must be refused.
    IncompleteMap,
    /// A map with a name that the model lacks, which must be refused.
    UnknownKey,
    /// A map with an accelerator that the machine lacks, which must be refused.
    AbsentDevice,

    // Checkpoints
    /// A checkpoint in one file.
    SingleFile,
    /// A checkpoint in several files.
    Sharded,
    /// A checkpoint that has a tie under one of its names.
    TieStoredOnce,
    /// That name is not the tie's first.
    TieStoredLate,
    /// A checkpoint with a key that the model lacks.
    ExtraKey,
    /// A load with a dtype.
    Cast,
    /// A load without a dtype, from a checkpoint in another dtype than the skeleton.
    ForeignDtype,
    /// Loading what the backend saved.
    Reload,

    // Scopes and models
    /// A scope inside another.
    NestedScope,
    /// A forward inside a scope.
    ForwardInScope,
    /// An update, commit or rollback inside a scope.
    WriteInScope,
    /// A scope left by an error.
    ErrorInScope,
    /// Two models alive at once.
    TwoModels,
    /// Two models with one offload folder.
    SharedFolder,

    // Faults
    /// Freed addresses are handed out again at once.
    AddressReuse,
    /// A failed allocation on an accelerator.
    OutOfMemory,
    /// An error from a module's forward.
    ForwardFault,
    /// A full disk or a short write.
    WriteFault,
    /// The process is killed during a write, and its store is reopened.
    Kill,
}

impl Feature {
    /// Whether cases have this only if the backend asks for it, as not every library promises it.
    pub fn is_opt_in(self) -> bool {
        matches!(
            self,
            Self::Graph
                | Self::Packed
                | Self::ReentrantCall
                | Self::DefaultBudgets
                | Self::PlannedCast
                | Self::SplitTie
                | Self::TiedWrite
                | Self::AncestorHook
                | Self::OffloadedBuffers
                | Self::PartialOffload
                | Self::ForcedHooks
                | Self::HookBefore
                | Self::HookThenOffload
                | Self::EditUnderAncestor
                | Self::TieAfterRemoval
                | Self::Redispatch
                | Self::TensorKey
                | Self::OverlappingKeys
                | Self::IncompleteMap
                | Self::UnknownKey
                | Self::AbsentDevice
                | Self::ForeignDtype
                | Self::NestedScope
                | Self::ForwardInScope
                | Self::WriteInScope
                | Self::SharedFolder
                | Self::OutOfMemory
                | Self::ForwardFault
                | Self::WriteFault
                | Self::Kill
        )
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn a_feature_has_one_name_on_the_wire_and_in_reports() {
        for feature in Feature::VARIANTS {
            assert_eq!(serde_json::to_value(feature).unwrap(), feature.to_string());
        }
    }
}
