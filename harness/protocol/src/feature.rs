//! The table of features: what a case can contain.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

macro_rules! features {
    ($($group:literal { $($feature:ident $(as $name:literal)? $([$($mark:ident),*])?: $doc:literal)* })*) => {
        /// Something that a case can contain. Backends accept or reject features, reports count them, and
        /// a known failure names those that it needs.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[derive(strum::Display, strum::EnumString, strum::VariantArray)]
        #[serde(rename_all = "kebab-case")]
        #[strum(serialize_all = "kebab-case")]
        #[non_exhaustive]
        pub enum Feature {
            $($(#[doc = $doc] $(#[strum(serialize = $name)])? $feature,)*)*
        }

        impl Feature {
            /// Its heading in the docs, and what it is.
            #[doc(hidden)]
            pub fn description(self) -> (&'static str, &'static str) {
                match self { $($(Self::$feature => ($group, $doc),)*)* }
            }

            fn marks(self) -> &'static [Mark] {
                match self { $($(Self::$feature => &[$($(Mark::$mark),*)?],)*)* }
            }
        }
    };
}

/// Each is explained at the method that asks for it.
#[derive(PartialEq)]
enum Mark {
    OptIn,
    Usual,
    Placement,
    Avoidable,
}

impl Feature {
    /// Whether cases have this only if the backend asks for it, as not every library promises it.
    pub fn is_opt_in(self) -> bool {
        self.marks().contains(&Mark::OptIn)
    }

    /// Whether only a case with several processes can have it.
    #[doc(hidden)]
    pub fn is_of_ranks(self) -> bool {
        self.description().0 == Self::Ranks.description().0
    }

    /// Whether even a reduced case is likely to have it, so that it says nothing about a cause.
    #[doc(hidden)]
    pub fn is_usual(self) -> bool {
        self.marks().contains(&Mark::Usual) || self.is_placement()
    }

    /// Whether rejecting it only keeps it out of generated cases. A stored case that has it still runs,
    /// so that the backend can say what it does not promise there.
    #[doc(hidden)]
    pub fn is_avoidable(self) -> bool {
        self.marks().contains(&Mark::Avoidable)
    }

    /// Whether it says where a model was put, which tells causes apart when nothing unusual does.
    #[doc(hidden)]
    pub fn is_placement(self) -> bool {
        self.marks().contains(&Mark::Placement)
    }
}

// After a change, run `ci/generate`.
features! {
    "Trees" {
        Deep: "A module four or more levels below the root."
        LoneLeaf: "The root module is itself a layer."
        NoFreeLinear [Usual]: "No linear layer below the root whose tensors are all untied."
        Embedding: "An embedding layer."
        Conv1d as "conv1d": "A convolution layer."
        Sequential: "A `Sequential`."
        ModuleList: "A `ModuleList`."
        NestedList: "A list or dict of modules directly inside another."
        ModuleDict: "A `ModuleDict`."
        ParameterList: "A `ParameterList`."
        RootTensor: "A tensor on the root module."
        InnerTensor: "A tensor on a module that has children, other than the root."
        ExtraTensor [Usual]: "A parameter other than a layer's weight and bias."
        EmptyModule: "A module with no tensor in or below it."
        NoneChild: "A child registered as `None`."
        NoneTensor: "A tensor registered as `None`, other than a layer's bias."
        SharedModule: "One module registered under two names."
        RepeatedBlocks: "Two blocks with the same class name, other than the default one."
        Wrapper: "A module inside a wrapper like that of `DataParallel` or `torch.compile`."
        NestedWrapper: "A wrapper inside another."
        Graph [OptIn]: "A traced graph, which calls plain functions between its modules."
        StartOnDevice: "The model is built on an accelerator, or its user moves a part of it to one."
        WorkOnCompiled [Usual, Avoidable]:
            "A compiled wrapper in the tree as built, or at a step other than `forward`, `wrap`, `unwrap` or `copy`."
        EmptyParameterList [Usual, Avoidable]: "A `ParameterList` without parameters."
        KeywordOnlyNode [OptIn]: "A graph whose functions get all their tensors as keyword arguments."
        MethodNode [OptIn]: "A graph that joins tensors with a method, and not with a function."
        GraphTwice [OptIn]: "A model with a graph is placed a second time, so the graph is aligned twice."
        Tower [OptIn, Usual, Avoidable]:
            "Four or more blocks of one named class in a list or `Sequential` directly below the root. A backend that accepts this gets many cases made for prefetching."
    }
    "Names" {
        NumericName: "A name that is a number, outside a list."
        OverlappingNames: "Two siblings, where the name of one contains the name of the other."
        RepeatedName: "One module name at several depths."
        SpecialName: "A name that libraries treat specially, such as `module` or `weight_scale`."
        BaseModelName [Usual]: "A child or tensor of the root that is named `base_model`, as a property of many model classes is."
        ShadowedName: "A tensor with the name of one of another kind in a module above it."
    }
    "Tensors" {
        Buffer: "A persistent buffer."
        NonPersistent: "A non-persistent buffer."
        Scalar: "A tensor with no dimensions."
        ZeroSize: "A tensor with no elements."
        NonContiguous: "A tensor with transposed strides."
        LargeTensor: "A tensor larger than all activations, by which a wrong memory peak shows."
        Cargo: "A tensor of arbitrary bits that forward does not use, compared byte for byte."
        Trainable [Usual]: "A parameter that needs a gradient."
        Frozen: "A floating-point parameter that needs no gradient."
        F16 as "f16": "An f16 tensor."
        Bf16 as "bf16": "A bf16 tensor."
        F64 as "f64": "An f64 tensor."
        Fp8 as "fp8": "An fp8 tensor."
        Int64 as "int64": "An int64 tensor."
        Int8 as "int8": "An int8 tensor."
        Bool: "A bool tensor."
        Packed [OptIn]: "A parameter marked as quantized or packed."
    }
    "Ties" {
        Tie: "One tensor registered in several places."
        TieGroup: "One tensor registered in three or more places."
        TieChain: "A module tied to two others by different tensors."
        DoubleTie: "Two ties between one pair of modules."
        SameModuleTie: "A tie within one module."
        ParentChildTie: "A tie between a module and one below it."
        BufferTie: "A tie of buffers."
        DeviceTie [Usual]: "A tie that is resident on an accelerator."
        OffloadedTie [Usual]: "A tie that is offloaded."
        DiskTie [Usual]: "A tie that is offloaded to disk."
        MetaTie [Usual]: "A tie in the skeleton that a checkpoint is loaded into."
        SplitTie [OptIn]: "A tie whose names are sent to different places."
        TiedWrite [OptIn]: "An update or commit through one name of a tie."
        ViewTie [OptIn]: "Two tensor objects on one storage, such as a weight and its transpose."
    }
    "Forwards" {
        ReorderedCalls: "Children called in another order than they were declared in."
        RepeatedCall: "A child called twice."
        UncalledChild: "A child that is never called."
        ReentrantCall [OptIn]: "A layer that calls itself once more before it returns."
        KeywordCall: "An input passed by keyword."
        TupleIo: "Input and output in a tuple or list."
        DictIo: "Input and output in a dict."
        NamedtupleIo: "Input and output in a named tuple."
        DefaultdictIo: "Input and output in a `defaultdict`."
        Residual: "A block that adds each child's input to its output."
        ChildRead: "A block uses a descendant's tensor, which is resident or loaded by an ancestor's hook."
        ForwardWhileConverted [Usual, Avoidable]: "A forward between a `convert` and the one that converts back."
        ChangedCalls [OptIn]: "A block calls other children than it did before, or calls them in another order."
        LateTensor [OptIn]: "A block uses a tensor of its own again after calling a child."
    }
    "Hook layouts" {
        LeafHook [Usual]: "A module offloaded by a hook of its own."
        AncestorHook [OptIn]: "A hook that loads a whole subtree."
        Preload [Usual, Avoidable]: "A step that names classes to load whole, whether or not their modules are offloaded."
        PrefixedStore [Usual]: "An offloaded module two or more levels down, so its store keys have a prefix."
        OffloadedBuffers [OptIn]: "A buffer that is offloaded."
        PartialOffload [OptIn]: "An `offload` of a module other than the root."
        ForcedHooks [OptIn]: "A `dispatch` with `force`, which hooks even a map with one device."
        HookBefore [OptIn]: "A user hook that runs before the offloading hook."
        HookAfter: "A user hook that runs after the offloading hook."
        HookThenOffload [OptIn]: "Offloading a model that already has a user hook."
        EditUnderAncestor [OptIn]: "A change of structure below a hook that loads a whole subtree."
        TieAfterRemoval [OptIn]: "Any step but a forward on a model with ties, after a `remove`."
        Redispatch [OptIn]: "Dispatching or offloading a model that is already hooked."
        OffloadedTop [Usual]: "An `offload` of a module that has tensors of its own, or loads its whole subtree."
        PartElsewhere: "An `offload` of a part that runs on another device than the rest of the model."
        TopOfLists [Usual]: "An `offload` of a module that has no tensors of its own, and only lists or `Sequential`s as children."
    }
    "Placement and device maps" {
        Accelerator [Placement]: "Something rests or runs on an accelerator."
        HostOffload [Placement]: "Something is offloaded to host memory."
        Disk [Placement]: "Something is offloaded to disk."
        RootKey [Placement]: r#"A map with the key `""`."#
        BlockKey [Usual]: "A map key that names a module with children."
        LeafKey [Usual]: "A map key that names a module without children."
        TensorKey [OptIn]: "A map in the case with a key that names a tensor."
        OverlappingKeys [OptIn]: "A map in the case with one key below another."
        OneDevice [Usual]: "A map with one target, which is not the disk."
        AllDisk [Usual]: "A map that sends everything to disk."
        EmptyDisk: "A map that names the disk, but sends no tensor there."
        SeveralDevices [Placement]: "An accelerator other than the first is used."
        PlannedMap: "The model is placed by a map that the backend planned or inferred."
        NoSplit: "A `plan` with classes whose modules must not be split."
        DefaultBudgets [OptIn]: "A `plan` without budgets, so the backend goes by the machine."
        PlannedCast [OptIn]: "A `plan` for a load that casts to another dtype."
        IncompleteMap [OptIn]: "A map that leaves out a parameter or persistent buffer, and must be refused."
        UnknownKey [OptIn]: "A map with a name that the model lacks, which must be refused."
        AbsentDevice [OptIn]: "A map with an accelerator that the machine lacks, which must be refused."
        DiskReadBack [Usual, Avoidable]: "A `read-state`, `save` or `remove` while something is offloaded to disk."
        TightBudget [Usual, Avoidable]:
            "A `plan` whose first budget is too small for some module that has tensors or a no-split class, with all below it."
        NoFirstAccelerator [Usual, Avoidable]: "A `plan` with budgets, but none for accelerator 0."
        LaterMain [OptIn]: "A map whose main device is not its lowest accelerator."
        ManyDevices [OptIn]: "The third or fourth accelerator is used. A backend that accepts this gets four simulated devices."
        DeviceGap: "A map that leaves out an accelerator between two others, or budgets that leave out one below another."
        AbsentKey: "A valid map with a key that names a child or tensor registered as `None`."
        Scattered [OptIn]: "A plain model whose user has moved parts of it to other devices."
    }
    "Checkpoints" {
        SingleFile [Usual]: "A checkpoint in one file."
        Sharded: "A checkpoint in several files."
        TieStoredOnce: "A checkpoint that has a tie under only one of its names."
        TieStoredLate: "A checkpoint that has a tie only under a name other than its first."
        ExtraKey: "A checkpoint with a key that the model lacks."
        Cast: "A `load` that casts to a given dtype."
        ForeignDtype [OptIn]: "A `load` with no dtype, of a checkpoint in another dtype than the model."
        Reload: "Loading what the backend saved."
    }
    "Scopes and models" {
        NestedScope [OptIn]: "A scope inside another."
        ForwardInScope [OptIn]: "A forward inside a scope."
        WriteInScope [OptIn]: "An update, commit or rollback inside a scope."
        ErrorInScope: "A scope that the caller leaves by raising an error."
        TwoModels: "Two models alive at once."
        SharedFolder [OptIn]: "Two models with one offload folder."
    }
    "Several processes" {
        Ranks [OptIn]: "Several processes, which take each step together. A Python adapter accepts this with `ranks = True`."
        Placeholders: "Meta placeholders on all ranks but the first, which alone has the values until the model is placed."
        PlaceholderDtype: "Placeholders of another dtype than the values."
        Sliced: "Tensors that are slices of larger ones, such as those of a fused checkpoint."
        LateRank: "A rank that lags behind the others in a step."
    }
    "Faults" {
        AddressReuse: "Freed addresses are handed out again at once."
        OutOfMemory [OptIn]: "A failed allocation on an accelerator."
        ForwardFault [OptIn]: "An error from a module's forward."
        WriteFault [OptIn]: "A full disk or a short write."
        Kill [OptIn]: "The process is killed during a write, and its store is reopened."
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
