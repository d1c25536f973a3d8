//! The steps of a case.

use std::{any::Any, collections::BTreeMap};

use offcheck_protocol::{
    Chosen, DType, Device, DeviceMap, Fault, FaultPoints, Feature, Kind, NodeStyle, Operation, Tier,
    WrapperStyle, with_operations,
};
use serde::{Deserialize, Serialize};

use super::{TensorSpec, is_default, is_yes, yes};

/// One operation on one model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    #[serde(flatten)]
    pub op: Op,
    #[serde(default, skip_serializing_if = "is_default")]
    pub model: usize,
    #[serde(default = "yes", skip_serializing_if = "is_yes")]
    pub probe: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub bad_map: bool,
    // Left out of JSON too, from which a case gets its fingerprint.
    #[serde(default, skip_serializing_if = "is_default")]
    pub main: Option<Device>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub again: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub late: Option<usize>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) options: Chosen,
    pub fault: Option<FaultKind>,
    pub at: Option<u64>,
}

impl From<Op> for Step {
    fn from(op: Op) -> Self {
        Self {
            op,
            model: 0,
            probe: true,
            bad_map: false,
            main: None,
            again: false,
            late: None,
            options: Chosen::new(),
            fault: None,
            at: None,
        }
    }
}

macro_rules! ops {
    ($(
        $(#[$doc:meta])+ $name:ident $method:ident $properties:tt
        $(step { $($key:ident: $type:ty $(= $default:ident)? => $about:literal,)* })? $(action $action:tt)?
    )*) => {
        /// What a step does.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "op", rename_all = "kebab-case", deny_unknown_fields)]
        #[non_exhaustive]
        pub enum Op {$(
            $(#[$doc])+
            $name {$($(
                #[doc = $about]
                $(#[serde($default, skip_serializing_if = "goes_unwritten")])?
                $key: $type,
            )*)?},
        )*}

        impl Op {
            /// The operation that a backend must offer for this.
            pub fn operation(&self) -> Operation {
                match self { $(Self::$name { .. } => Operation::$name,)* }
            }

            /// A step of this operation with every key empty.
            pub(crate) fn blank(operation: Operation) -> Self {
                match operation {
                    $(Operation::$name => Self::$name { $($($key: Default::default(),)*)? },)*
                    _ => unreachable!("both enums are made from one table"),
                }
            }

            /// The first of these keys that it has, if that holds text.
            pub(crate) fn text_mut(&mut self, keys: &[&str]) -> Option<&mut String> {
                let value: Option<&mut dyn Any> = match self {$(
                    Self::$name { $($($key,)*)? } =>
                        None $($(.or(keys.contains(&stringify!($key)).then_some($key as &mut dyn Any)))*)?,
                )*};
                value?.downcast_mut()
            }
        }
    };
}

with_operations!(ops);

/// A default is left out of a file, except a tier or a style, without which a step would be hard to read.
fn goes_unwritten<T: Any + Default + PartialEq>(value: &T) -> bool {
    let any: &dyn Any = value;
    is_default(value) && !any.is::<Tier>() && !any.is::<WrapperStyle>()
}

impl Op {
    /// The module or tensor that it acts on.
    pub(crate) fn path_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::AddTensor { tensor } => Some(&mut tensor.path),
            _ => self.text_mut(&["tensor", "module"]),
        }
    }

    /// The device map that it gives.
    pub(crate) fn map(&self) -> Option<&DeviceMap> {
        match self {
            Self::Dispatch { map, .. } | Self::Load { map, .. } => map.as_ref(),
            Self::CheckMap { map } => Some(map),
            _ => None,
        }
    }

    pub(crate) fn map_mut(&mut self) -> Option<&mut DeviceMap> {
        match self {
            Self::Dispatch { map, .. } | Self::Load { map, .. } => map.as_mut(),
            Self::CheckMap { map } => Some(map),
            _ => None,
        }
    }
}

/// The names of a tie that a checkpoint has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum StoredTies {
    #[default]
    All,
    First,
    Last,
}

/// What goes wrong during a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum FaultKind {
    OutOfMemory,
    Forward,
    DiskFull,
    ShortWrite,
    Kill,
}

impl FaultKind {
    /// What a worker is told, unless the engine injects it on the disk.
    pub(crate) fn in_worker(self, at: u64) -> Option<Fault> {
        match self {
            Self::OutOfMemory => Some(Fault::OutOfMemory(at)),
            Self::Forward => Some(Fault::Forward(at)),
            _ => None,
        }
    }

    /// Its share of the points that a worker counts.
    pub(crate) fn points(self, counted: &FaultPoints) -> Option<u64> {
        self.in_worker(0).map(|_| if self == Self::Forward { counted.forwards } else { counted.allocations })
    }

    pub(crate) fn feature(self) -> Feature {
        match self {
            Self::OutOfMemory => Feature::OutOfMemory,
            Self::Forward => Feature::ForwardFault,
            Self::DiskFull | Self::ShortWrite => Feature::WriteFault,
            Self::Kill => Feature::Kill,
        }
    }
}
