//! Devices, the targets of a device map, and their spellings.

use std::{borrow::Cow, collections::BTreeMap, fmt, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Which accelerators a run uses.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Devices {
    /// None.
    Cpu,
    /// Two simulated CUDA devices, or four for a backend that accepts `many-devices`.
    Sim,
    /// The machine's real GPUs.
    Cuda,
}

/// Where a tensor can be computed on. Written `"cpu"` or `"cuda:N"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Device {
    /// An accelerator, by index. These sort first, which is the order that planners fill them in.
    Cuda(u8),
    /// The host.
    #[default]
    Cpu,
}

/// Where a device map sends a module or tensor. Written as a [`Device`] or `"disk"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Target {
    /// A device.
    Device(Device),
    /// The offload folder.
    Disk,
}

/// Dotted module or tensor names to targets. `""` is the root, and the longest matching key wins.
pub type DeviceMap = BTreeMap<String, Target>;

impl Target {
    /// The host.
    pub const CPU: Self = Self::Device(Device::Cpu);

    /// The device, if this is an accelerator.
    pub fn accelerator(self) -> Option<Device> {
        match self {
            Self::Device(device @ Device::Cuda(_)) => Some(device),
            _ => None,
        }
    }
}

/// Text that names no device.
#[derive(Debug, thiserror::Error)]
#[error("`{text}` is not a device: write {expected}")]
pub struct ParseTargetError {
    text: String,
    expected: &'static str,
}

impl FromStr for Device {
    type Err = ParseTargetError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other => other.strip_prefix("cuda:").unwrap_or(other).parse().map(Self::Cuda).map_err(|_| {
                ParseTargetError {
                    text: text.to_owned(),
                    expected: r#""cpu", or an accelerator as 0 or "cuda:0""#,
                }
            }),
        }
    }
}

impl FromStr for Target {
    type Err = ParseTargetError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("disk") {
            return Ok(Self::Disk);
        }
        let expected = r#""cpu", "disk", or an accelerator as 0 or "cuda:0""#;
        text.parse().map(Self::Device).map_err(|error| ParseTargetError { expected, ..error })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disk => f.write_str("disk"),
            Self::Device(device) => device.fmt(f),
        }
    }
}

/// Takes a bare index too, as accelerate's maps write one.
#[derive(Deserialize)]
#[serde(untagged, expecting = r#"expected a device, such as "cpu", 0 or "cuda:0""#)]
enum Spelling {
    // First, since each variant that does not fit costs an error message.
    Text(String),
    Index(i64),
}

macro_rules! spelled_as_text {
    ($type:ident, $pattern:literal) => {
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                match Spelling::deserialize(deserializer)? {
                    Spelling::Index(index) => index.to_string().parse(),
                    Spelling::Text(text) => text.parse(),
                }
                .map_err(de::Error::custom)
            }
        }

        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({ "type": "string", "pattern": $pattern })
            }
        }
    };
}

spelled_as_text!(Device, "^(cpu|cuda:[0-9]+)$");
spelled_as_text!(Target, "^(cpu|disk|cuda:[0-9]+)$");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_accelerator_is_the_same_target() {
        for json in ["1", r#""1""#, r#""cuda:1""#, r#"" CUDA:1""#] {
            assert_eq!(serde_json::from_str::<Target>(json).unwrap(), Target::Device(Device::Cuda(1)));
        }
    }

    #[test]
    fn what_is_no_device_is_refused() {
        for json in ["-1", "256", "0.5", r#""gpu""#, r#""cuda:""#, r#""disk""#] {
            assert!(serde_json::from_str::<Device>(json).is_err(), "{json}");
        }
    }
}
