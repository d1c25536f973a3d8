//! Device maps: reading, checking and inferring them.

use std::collections::BTreeMap;

use tch::{Cuda, Device};

use crate::{AtPath, ErrorKind, Id, Model, Place, Result, Role, Slot, Tier, Tree, join, split};

/// Where a device map sends a module or tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    pub(crate) fn accelerator(self) -> Option<Device> {
        match self {
            Self::Device(device) if device != Device::Cpu => Some(device),
            _ => None,
        }
    }
}

impl From<Place> for Target {
    fn from(place: Place) -> Self {
        match place {
            Place::Resident(device) => Self::Device(device),
            Place::Offloaded(Tier::Memory) => Self::CPU,
            Place::Offloaded(Tier::Disk) => Self::Disk,
        }
    }
}

pub(crate) fn lookup(map: &DeviceMap, mut path: &str) -> Option<Target> {
    while !path.is_empty() && !map.contains_key(path) {
        path = split(path).0;
    }
    map.get(path).copied()
}

pub(crate) fn require_device(device: Device) -> Result<()> {
    match device {
        Device::Cpu => Ok(()),
        Device::Cuda(index) if index < Cuda::device_count() as usize => Ok(()),
        _ => Err(ErrorKind::InvalidMap(format!("the device {device:?} is not available")).into()),
    }
}

impl Model {
    /// Refuses a map with an unknown name or an absent device, or one that leaves out any name of a
    /// parameter or persistent buffer. A key may name what is `None`.
    pub fn check_map(&self, map: &DeviceMap) -> Result<()> {
        let invalid = |path: &str, reason: &str| Err(ErrorKind::InvalidMap(reason.to_owned()).at(path));
        for (key, target) in map {
            let (parent, name) = split(key);
            let has_it =
                |id: Id| self.tree[id].children.contains_key(name) || self.tree[id].slots.contains_key(name);
            if key.starts_with('.') || !(key.is_empty() || self.tree.find(parent).is_ok_and(has_it)) {
                return invalid(key, "the model has no such name");
            }
            if let Target::Device(device) = target {
                require_device(*device).at(key)?;
            }
        }
        let mut required = self.tree.all_slots().filter(|(_, _, slot)| slot.role != Role::NonPersistent);
        match required.find(|(path, ..)| lookup(map, path).is_none()) {
            Some((path, ..)) => invalid(&path, "no key covers this tensor"),
            None => Ok(()),
        }
    }

    /// A map that says where each parameter rests, with a memory store as the CPU. For a model that
    /// is resident on one device, it is exactly `{"": device}`.
    pub fn infer_map(&self) -> DeviceMap {
        let tree = &self.tree;
        let any_offloaded = tree.all_slots().any(|(_, _, slot)| slot.is_offloaded());
        summarise(tree, Target::Device(tree[tree.root].placement.device), &|id, slot| {
            // A buffer that stayed behind in an offloaded module needs no key of its own.
            let placement = tree[id].placement;
            let follows_module = any_offloaded && slot.place == placement.place_for(slot.role);
            if follows_module { placement.place.into() } else { slot.place.into() }
        })
    }
}

type TargetOf<'a> = &'a dyn Fn(Id, &Slot) -> Target;

/// The shortest map without overlapping keys that gives each slot its target.
pub(crate) fn summarise(tree: &Tree, if_empty: Target, target_of: TargetOf) -> DeviceMap {
    let keys = keys_below(tree, String::new(), tree.root, target_of);
    if keys.is_empty() { [(String::new(), if_empty)].into() } else { keys.into_iter().collect() }
}

fn keys_below(tree: &Tree, path: String, id: Id, target_of: TargetOf) -> Vec<(String, Target)> {
    let own = tree[id].slots().map(|(name, slot)| (join(&path, name), target_of(id, slot)));
    let below =
        tree[id].children().flat_map(|(name, child)| keys_below(tree, join(&path, name), child, target_of));
    let keys: Vec<_> = own.chain(below).collect();
    match keys.first() {
        Some(&(_, first)) if keys.iter().all(|(_, target)| *target == first) => vec![(path, first)],
        _ => keys,
    }
}
