//! What a backend can be asked to do.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{DType, Device, DeviceMap, Role, Tensor, Tree, Value};

macro_rules! actions {
    ($(
        $(#[doc = $doc:literal])+
        $name:ident $method:ident [$group:ident $(-> $answer:literal)? $(, $property:expr)*]
        $(step $step:tt)?
        $(action { $($field:ident: $type:ty => $about:literal,)* })?
    )*) => {
        /// One thing to do to a model. Modules and tensors are named by dotted path, `""` being the root.
        ///
        /// An action that is refused or fails must leave the model as it was.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(tag = "op", rename_all = "kebab-case")]
        #[non_exhaustive]
        pub enum Action {$(
            $(#[doc = $doc])+
            $(#[doc = concat!("Answers `", $answer, "`.")])?
            $name $({ $(#[doc = $about] $field: $type,)* })?,
        )*}

        /// The name of an action, as backends declare it and reports count it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[derive(strum::Display, strum::EnumString, strum::VariantArray)]
        #[serde(rename_all = "kebab-case")]
        #[strum(serialize_all = "kebab-case")]
        #[non_exhaustive]
        #[expect(missing_docs, reason = "each is documented as an Action")]
        pub enum Operation { $($name,)* }

        #[doc(hidden)]
        impl Operation {
            /// The tag of the [`Answer`](crate::Answer) that it gives.
            pub fn answer(self) -> Option<&'static str> {
                match self { $($(Self::$name => Some($answer),)?)* _ => None }
            }

            pub fn properties(self) -> &'static [Property] {
                use {Operation::*, Property::*};
                match self { $($name => &[$($property),*],)* }
            }

            pub fn is(self, property: Property) -> bool {
                self.properties().contains(&property)
            }
        }
    };
}

with_operations!(actions);

/// What the table says of an operation. One with no property is a method of the adapter that changes the
/// model in place, can take a fault, and is defined in none of the special states.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Property {
    /// The Python worker does it itself, so an adapter has no method for it.
    NoMethod,
    /// The adapter's method may return a new root module.
    Places,
    /// An adapter that offers it gets this other operation from the worker.
    Brings(Operation),
    /// An adapter that offers it must offer this other operation too.
    Requires(Operation),
    /// It hands the model to no function of the library.
    Untouched,
    /// The library reads the model, and changes nothing.
    OnlyAsks,
    /// Nearly every case has it, so it says nothing about the cause of a failure.
    Usual,
    /// No fault can be injected into it.
    NoFault,
    /// It is defined inside an open scope.
    InScope,
    /// It is defined after `protect`.
    WhileReadOnly,
    /// It is defined after `lose`.
    WhileLost,
    /// It is defined between a `convert` and the one that converts back.
    WhileConverted,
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

/// A way for a graph to join two tensors, beside those of [`Join`](crate::Join).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum NodeStyle {
    /// `f(x=x, other=y)`
    #[default]
    Keywords,
    /// `x.add(y)`, a method node. Both tensors count as received on the device of the sum.
    Method,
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
