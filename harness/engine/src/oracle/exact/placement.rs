//! What device maps and forced offloads mean.

use std::collections::BTreeSet;

use offcheck_protocol::{Device, DeviceMap, Feature, Kind, Role, Target, Tier};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Invalid, StepPlan, Valid, ensure,
    net::{Hooks, Net, NodeId, Policy, Rest},
};
use crate::support::{path, suggest::suggest};

/// The target of the longest key that covers `at`.
pub fn target_of(map: &DeviceMap, at: &str) -> Option<Target> {
    path::ancestors(at).find_map(|key| map.get(key).copied())
}

/// The accelerators that a map names, lowest first.
pub fn accelerators_of(map: &DeviceMap) -> BTreeSet<Device> {
    map.values().filter_map(|target| target.accelerator()).collect()
}

/// The device, if the map has no other target.
pub fn only_device(map: &DeviceMap) -> Option<Device> {
    match map.values().next()? {
        first @ Target::Device(device) if map.values().all(|target| target == first) => Some(*device),
        _ => None,
    }
}

/// The index from which an accelerator is absent whatever the machine: workers offer at most four,
/// and hosts have at most sixteen.
pub const ABSENT_DEVICE: u8 = 64;

impl Net {
    /// Why a backend must refuse this map, each reason with the name that it concerns.
    pub fn map_faults(&self, map: &DeviceMap) -> Vec<(Feature, String)> {
        let mut faults = Vec::new();
        for (key, target) in map {
            if self.descend(self.root, key).is_none() && self.find_tensor(self.root, key).is_none() {
                faults.push((Feature::UnknownKey, key.clone()));
            }
            if matches!(target, Target::Device(Device::Cuda(ABSENT_DEVICE..))) {
                faults.push((Feature::AbsentDevice, key.clone()));
            }
        }
        let left_out = self.names().into_iter().filter(|named| named.slot.role != Role::NonPersistent);
        let left_out = left_out.filter(|named| target_of(map, &named.path).is_none());
        faults.extend(left_out.map(|named| (Feature::IncompleteMap, named.path)));
        faults
    }

    /// Makes it a plain model on one device.
    pub fn settle(&mut self, device: Device) {
        for node in &mut self.nodes {
            (node.runs_on, node.policy, node.loader) = (device, Some(Policy::RESIDENT), None);
            node.slots.iter_mut().for_each(|slot| slot.rest = Rest::Resident(device));
        }
        self.hooks = Hooks::None(device);
        (self.read_only, self.converted, self.self_placed, self.loosely_placed, self.scattered) =
            Default::default();
    }

    /// Places it by a map without faults. A map of the backend's own is taken as it comes.
    pub fn dispatch(&mut self, map: &DeviceMap, how: &Hooking<'_>, own_map: bool) -> Valid<()> {
        ensure!(!map.is_empty(), "a map needs at least one entry");
        self.check_has_parameter("", self.root)?;
        let main = how.main_device(map);
        self.settle(main);
        self.self_placed = own_map;
        if only_device(map).is_some() && !how.force {
            return Ok(());
        }
        self.hooks = Hooks::Whole;
        let mut placed = FxHashMap::default();
        for (at, id) in self.modules() {
            let targets = self.place_module(&at, id, map, main, how.buffers)?;
            let first = placed.entry(id).or_insert_with(|| targets.clone());
            ensure!(own_map || *first == targets, "the map gives the shared module `{at}` two targets");
            self.loosely_placed |= *first != targets || targets[1..].contains(&None);
        }
        self.loosely_placed |= own_map && map.keys().any(|key| self.descend(self.root, key).is_none());
        self.hook_ancestors("", self.root, how.preload)
    }

    /// Returns the targets that decided the module's placement: its own, then those of its tensors.
    fn place_module(
        &mut self,
        at: &str,
        id: NodeId,
        map: &DeviceMap,
        main: Device,
        buffers: bool,
    ) -> Valid<Vec<Option<Target>>> {
        let policy = |target| match target {
            Target::Disk => Policy { tier: Some(Tier::Disk), buffers },
            Target::CPU if main != Device::Cpu => Policy { tier: Some(Tier::Cpu), buffers },
            Target::Device(_) => Policy::RESIDENT,
        };
        let (own_map, node, own) = (self.self_placed, &mut self.nodes[id], target_of(map, at));
        let targets: Vec<_> =
            node.tensors().map(|(slot, _)| target_of(map, &path::join(at, &slot.name))).collect();
        let deciding = if targets.is_empty() { std::slice::from_ref(&own) } else { &targets };
        let accelerators: BTreeSet<_> =
            deciding.iter().filter_map(|target| (*target)?.accelerator()).collect();
        ensure!(own_map || accelerators.len() < 2, "the map puts the tensors of `{at}` on two accelerators");
        ensure!(own_map || !targets.contains(&None), "the map leaves out a non-persistent buffer of `{at}`");
        node.runs_on = accelerators.first().copied().unwrap_or(main);
        node.policy = own.filter(|_| targets.iter().all(|target| *target == own)).map(policy);
        for (slot, target) in node.slots.iter_mut().filter(|slot| slot.cell.is_some()).zip(&targets) {
            slot.rest = target.map_or(Policy::RESIDENT, policy).rest(slot.role, node.runs_on);
        }
        Ok([own].into_iter().chain(targets).collect())
    }

    /// Offloads the module at `at` and all below it.
    pub fn offload(&mut self, at: &str, tier: Tier, device: Device, how: &Hooking<'_>) -> Valid<()> {
        let top = self.module(at)?;
        ensure!(
            self.nodes[top].is_callable(),
            "a {} is never called, so it cannot be hooked",
            self.nodes[top].kind
        );
        self.check_has_parameter(at, top)?;
        if top == self.root {
            self.settle(device);
            self.hooks = Hooks::Whole;
        } else {
            self.hooks = Hooks::Partial(self.check_part(at, top, device)?);
        }
        let policy = Policy { tier: Some(tier), buffers: how.buffers };
        for id in self.ids_below(top) {
            let node = &mut self.nodes[id];
            (node.policy, node.runs_on) = (Some(policy), device);
            node.slots.iter_mut().for_each(|slot| slot.rest = policy.rest(slot.role, device));
        }
        self.hook_ancestors(at, top, how.preload)
    }

    /// A class that no module has would leave untested what the step was written for.
    pub(super) fn check_classes(&self, classes: &[String]) -> Valid<()> {
        let present = || self.live().map(|(_, node)| &node.class);
        for class in classes {
            ensure!(
                present().any(|each| each == class),
                "no module has the class `{class}`{}",
                suggest(class, present())
            );
        }
        Ok(())
    }

    /// Libraries find a model's device by its first parameter, and offload nothing else by default.
    pub fn check_has_parameter(&self, at: &str, top: NodeId) -> Valid<()> {
        let is_parameter =
            |id: &NodeId| self.nodes[*id].tensors().any(|(slot, _)| slot.role == Role::Parameter);
        ensure!(
            self.ids_below(top).iter().any(is_parameter),
            "{} has no parameter in or below it, so there is nothing to place",
            path::shown(at)
        );
        Ok(())
    }

    /// Returns the device of the rest of the model.
    fn check_part(&self, at: &str, top: NodeId, device: Device) -> Valid<Device> {
        let (Hooks::None(home) | Hooks::Partial(home)) = self.hooks else {
            return Err(Invalid("a part cannot be offloaded once the whole model is placed".into()));
        };
        let inside = self.ids_below(top);
        ensure!(
            inside.iter().all(|id| self.nodes[*id].policy == Some(Policy::RESIDENT)),
            "`{at}` is already offloaded, or a part of it is"
        );
        self.check_sealed(at, top)?;
        let reaches_a_store = |tie: &Vec<(NodeId, &super::net::Slot)>| {
            tie.iter().any(|(id, _)| inside.contains(id))
                && tie.iter().any(|(_, slot)| slot.rest.is_offloaded())
        };
        ensure!(!self.ties().iter().any(reaches_a_store), "`{at}` is tied to a tensor in another store");
        let crosses = |tie: &Vec<(NodeId, &super::net::Slot)>| {
            (1..tie.len()).contains(&tie.iter().filter(|(id, _)| inside.contains(id)).count())
        };
        ensure!(
            device == home || !self.ties().iter().any(crosses),
            "`{at}` is tied to the rest of the model, so it must run where that does"
        );
        Ok(home)
    }

    /// A part that runs elsewhere may hand on its output there, and only a hook would move it back.
    pub(super) fn check_hand_overs(&self, entered: &[NodeId]) -> Valid<()> {
        let Hooks::Partial(home) = self.hooks else { return Ok(()) };
        // A container that has tensors gets a hook, which moves its input although it computes nothing.
        let called = entered.iter().map(|id| &self.nodes[*id]).filter(|it| it.computes() || it.has_tensors());
        let mut later = called.skip_while(|node| node.runs_on == home).filter(|node| node.computes());
        ensure!(
            later.all(|node| !node.has_tensors() || node.policy != Some(Policy::RESIDENT))
                && !(self.has_part_elsewhere() && self.has_graph()),
            "after a part that runs on another device, forward may call only offloaded parts, and no graph"
        );
        Ok(())
    }

    pub(super) fn has_part_elsewhere(&self) -> bool {
        matches!(self.hooks, Hooks::Partial(home) if self.has(|node| node.runs_on != home))
    }

    fn has_graph(&self) -> bool {
        self.has(|node| node.kind == Kind::Graph)
    }

    /// Marks a step that aligns a graph for the second time. One that changes nothing is no `redispatch`.
    pub(super) fn mark_again(&self, next: &Self, plan: &mut StepPlan) -> Valid<()> {
        ensure!(
            plan.tags.has(Feature::Redispatch) && self.has_graph() && !self.self_placed,
            "`again` is for a `dispatch` or `offload` of a model that has a graph, and was placed before"
        );
        let layout = |net: &Self| -> Vec<_> {
            let rests = |node: &super::Node| Vec::from_iter(node.tensors().map(|(slot, _)| slot.rest));
            net.live().map(|(_, node)| (node.runs_on, node.policy, node.loader, rests(node))).collect()
        };
        if self.hooks == next.hooks && layout(self) == layout(next) && !plan.is_refused() {
            plan.tags.remove(Feature::Redispatch);
        }
        plan.tags.add(Feature::GraphTwice);
        Ok(())
    }

    fn check_sealed(&self, at: &str, top: NodeId) -> Valid<()> {
        let inside: FxHashSet<_> = self.ids_below(top).into_iter().collect();
        let sealed = self.modules().iter().all(|(other, id)| !inside.contains(id) || path::within(other, at));
        ensure!(sealed, "`{at}` shares a module with the rest of the model");
        Ok(())
    }

    /// Gives the topmost offloaded modules of these classes a hook for their whole subtree.
    fn hook_ancestors(&mut self, at: &str, top: NodeId, classes: &[String]) -> Valid<()> {
        if classes.is_empty() {
            return Ok(());
        }
        self.check_classes(classes)?;
        for (at, id) in self.modules_below(at, top) {
            let node = &self.nodes[id];
            if node.loader.is_some() || !classes.contains(&node.class) {
                continue;
            }
            let below = self.ids_below(id);
            let resident = |id: &NodeId| !self.nodes[*id].has_offloaded() && self.nodes[*id].tier().is_none();
            if below.iter().all(resident) {
                continue;
            }
            let uniform =
                node.policy.is_some() && below.iter().all(|each| self.nodes[*each].policy == node.policy);
            ensure!(uniform, "`{}` is preloaded, so it and all below it need one target", path::shown(&at));
            ensure!(node.is_callable() && !node.is_wrapper(), "a {} cannot be preloaded", node.kind);
            self.check_sealed(&at, id)?;
            below.into_iter().for_each(|each| self.nodes[each].loader = Some(id));
        }
        Ok(())
    }
}

/// The choices that dispatch, offload and load have in common.
#[derive(Clone, Copy)]
pub struct Hooking<'a> {
    pub force: bool,
    pub buffers: bool,
    pub preload: &'a [String],
    /// The main device, if the step names one.
    pub main: Option<Device>,
}

impl Hooking<'_> {
    /// Where a map's offloaded modules run.
    pub fn main_device(&self, map: &DeviceMap) -> Device {
        self.main.or_else(|| accelerators_of(map).pop_first()).unwrap_or(Device::Cpu)
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use crate::case::Case;

    #[rstest]
    #[case::elsewhere("cuda:0", false)]
    #[case::at_home("cpu", true)]
    fn a_container_with_a_tensor_hands_its_input_on_where_it_runs(#[case] device: &str, #[case] valid: bool) {
        let text = format!(
            r#"
            format = 1
            modules = [{{ path = "s", kind = "sequential" }}, {{ path = "b", kind = "linear" }}]
            tensors = [{{ path = "s.j" }}]
            steps = [{{ op = "offload", module = "s", to = "cpu", device = "{device}" }}, {{ op = "forward" }}]
            "#
        );
        assert_eq!(text.parse::<Case>().is_ok(), valid);
    }
}
