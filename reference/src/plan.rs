//! Planning a device map from byte budgets.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
};

use indexmap::IndexMap;
use tch::{Device, Kind};

use crate::map::{require_device, summarise};
use crate::{DeviceMap, Id, Meta, Model, Result, Role, Target, Tree, value::is_float};

impl Model {
    /// Plans a map that fills the devices in the order given, and sends the rest to disk.
    ///
    /// A tie counts once and stays together, as do the tensors of one module, and everything in a
    /// module of a `no_split` class. A model that fits the first device gets `{"": device}`. If
    /// anything is offloaded, the first accelerator in use keeps room for the buffers and for the
    /// largest part. Floats count as if they were `cast`, and activations are not counted.
    pub fn plan(
        &self,
        budgets: &[(Device, u64)],
        no_split: &[String],
        cast: Option<Kind>,
    ) -> Result<DeviceMap> {
        budgets.iter().try_for_each(|(device, _)| require_device(*device))?;
        let mut groups = Groups::of(&self.tree, no_split);
        let (mut sizes, mut counted, mut buffers) = (IndexMap::new(), HashSet::new(), 0);
        let mut group_of = HashMap::new();
        for (_, id, slot) in self.tree.all_slots() {
            let group = *group_of.entry(id).or_insert_with(|| groups.leader(id));
            if counted.insert(Rc::as_ptr(&slot.value)) {
                let meta = slot.value.meta.clone();
                let bytes =
                    Meta { kind: cast.filter(|_| is_float(meta.kind)).unwrap_or(meta.kind), ..meta }.bytes();
                *sizes.entry(group).or_insert(0) += bytes;
                buffers += if slot.role == Role::Parameter { 0 } else { bytes };
            }
        }
        let mut targets = fill(&sizes, budgets, 0);
        if targets.values().any(|target| target.accelerator().is_none()) {
            targets = fill(&sizes, budgets, buffers + sizes.values().max().unwrap_or(&0));
        }
        let first = budgets.first().map_or(Target::Disk, |(device, _)| Target::Device(*device));
        Ok(summarise(&self.tree, first, &|id, _| targets[&group_of[&id]]))
    }
}

/// Never returns to an earlier device, so that a forward crosses few boundaries.
fn fill(sizes: &IndexMap<Id, u64>, budgets: &[(Device, u64)], mut reserve: u64) -> HashMap<Id, Target> {
    let (mut devices, mut used) = (budgets.iter().peekable(), 0);
    let mut targets = HashMap::new();
    for (&group, &size) in sizes {
        let needed = |device| size + if device == Device::Cpu { 0 } else { reserve };
        while devices.next_if(|(device, budget)| used + needed(*device) > *budget).is_some() {
            used = 0;
        }
        let device = devices.peek().map(|(device, _)| *device);
        used += device.map_or(0, needed);
        if device != Some(Device::Cpu) {
            reserve = 0;
        }
        targets.insert(group, device.map_or(Target::Disk, Target::Device));
    }
    targets
}

/// The sets of modules that must share a target, as a union-find forest.
struct Groups(HashMap<Id, Id>);

impl Groups {
    fn of(tree: &Tree, no_split: &[String]) -> Self {
        let (mut groups, mut owners) = (Self(HashMap::new()), HashMap::new());
        for (&id, node) in &tree.nodes {
            for (_, slot) in node.slots() {
                groups.unite(*owners.entry(Rc::as_ptr(&slot.value)).or_insert(id), id);
            }
            if no_split.contains(&node.body.class) {
                tree.walk_from("", id).into_iter().for_each(|(_, below)| groups.unite(id, below));
            }
        }
        groups
    }

    fn leader(&mut self, mut id: Id) -> Id {
        while let Some(&parent) = self.0.get(&id) {
            // Halving the path keeps long chains of ties from making this quadratic.
            let above = self.0.get(&parent).copied().unwrap_or(parent);
            self.0.insert(id, above);
            id = above;
        }
        id
    }

    fn unite(&mut self, a: Id, b: Id) {
        let (a, b) = (self.leader(a), self.leader(b));
        if a != b {
            self.0.insert(b, a);
        }
    }
}
