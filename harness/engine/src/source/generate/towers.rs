//! Cases made for prefetching: a row of like blocks, offloaded whole, and run several times.
//!
//! A library may learn the order of the blocks in one forward and load ahead in the next, so the calls
//! also change between forwards.

use offcheck_protocol::{Feature, Kind, Operation, Role, Tier};

use super::{Swarm, maps, steps::Sequence, tree::layer_kind};
use crate::{
    case::{Case, ModuleSpec, Op, TensorSpec},
    oracle::exact::{Hooks, TENSOR_MARK},
    support::{dice::Dice, path},
};

/// Some libraries take only five or more blocks for a tower.
const TALLEST: usize = 8;
const CLASS: &str = "Layer";

/// Puts a tower in the place of the case's modules, with or without layers and tensors around it.
pub fn raise(case: &mut Case, swarm: &Swarm<'_>, dice: &mut Dice) {
    let allows = |feature| swarm.capabilities.allows(feature);
    (case.modules, case.tensors) = (Vec::new(), Vec::new());
    let (bare, layers) = (dice.percent(25), dice.below(3));
    let own_tensor = |at: &str, dice: &mut Dice| {
        let role = if allows(Feature::Buffer) && dice.percent(30) { Role::Buffer } else { Role::Parameter };
        TensorSpec { role, ..TensorSpec::new(path::join(at, "scale")) }
    };
    if !bare && dice.percent(50) {
        case.modules.push(ModuleSpec::new("stem", layer_kind(swarm, dice)));
    }
    let list =
        if allows(Feature::ModuleList) && dice.percent(70) { Kind::ModuleList } else { Kind::Sequential };
    case.modules.push(ModuleSpec::new("blocks", list));
    let inner = allows(Feature::InnerTensor) && dice.percent(25);
    for index in 0..=dice.below(TALLEST) {
        let at = format!("blocks.{index}");
        if layers == 0 {
            case.modules.push(ModuleSpec::new(at, Kind::Linear));
            continue;
        }
        case.modules.push(ModuleSpec { class: Some(CLASS.into()), ..ModuleSpec::new(&at, Kind::Block) });
        let names = ["up", "down"].into_iter().take(layers);
        case.modules.extend(names.map(|name| ModuleSpec::new(path::join(&at, name), Kind::Linear)));
        case.tensors.extend(inner.then(|| own_tensor(&at, dice)));
    }
    if !bare && dice.percent(50) {
        case.modules.push(ModuleSpec::new("head", Kind::Linear));
    }
    if !bare && allows(Feature::RootTensor) && dice.percent(25) {
        case.tensors.push(own_tensor("", dice));
    }
}

impl Sequence<'_> {
    pub(super) fn run_tower(&mut self, dice: &mut Dice) {
        let allows = |feature| self.swarm.capabilities.allows(feature);
        let (by_block, buffers) = (allows(Feature::AncestorHook), allows(Feature::OffloadedBuffers));
        let (on_disk, changing) = (allows(Feature::Disk), allows(Feature::ChangedCalls) && dice.percent(30));
        if allows(Feature::LateTensor) && dice.percent(60) {
            self.use_tensors_late(dice);
        }
        if changing && dice.percent(60) {
            self.change_calls(dice);
        }
        let to = if on_disk && dice.percent(35) { Tier::Disk } else { Tier::Cpu };
        let net = &self.world.nets[0];
        let member = net.descend(net.root, "blocks.0").map(|id| net.nodes[id].class.clone());
        let preload = Vec::from_iter(member.filter(|_| by_block && dice.percent(40)));
        let devices = maps::accelerators(self.swarm);
        let device = if dice.percent(80) { devices.first() } else { dice.pick(&devices) };
        if let Some(&device) = device {
            let offload = Op::Offload { module: String::new(), to, device, buffers, preload };
            self.push(0, vec![offload], dice);
        }
        if matches!(self.world.nets[0].hooks, Hooks::None(_)) {
            self.add(dice, &[(1, Operation::Dispatch), (1, Operation::Offload)]);
        }
        for turn in 0..2 + dice.below(2) {
            if changing && turn > 0 && dice.percent(70) {
                self.change_calls(dice);
            }
            self.push(0, vec![Op::Forward {}], dice);
        }
    }

    /// Has some blocks use their own tensors after their children too.
    fn use_tensors_late(&mut self, dice: &mut Dice) {
        let net = self.world.nets[0].clone();
        let mut holders = net.modules();
        holders.retain(|(_, id)| net.nodes[*id].kind == Kind::Block && net.nodes[*id].has_tensors());
        holders.sort_by_cached_key(|(at, _)| (!at.is_empty(), dice.roll()));
        for (module, id) in holders.into_iter().take(2) {
            let node = &net.nodes[id];
            let mut calls = node.program.calls.clone().unwrap_or_else(|| net.members(id));
            let added = node.tensors().filter(|(slot, _)| slot.folded);
            calls.extend(added.map(|(slot, _)| format!("{TENSOR_MARK}{}", slot.name)));
            self.push(0, vec![Op::SetCalls { module, calls }], dice);
        }
    }

    /// Has the root call all of its members, or leave some out, or swap two.
    fn change_calls(&mut self, dice: &mut Dice) {
        let net = &self.world.nets[0];
        let mut calls = net.members(net.root);
        let now = net.nodes[net.root].program.calls.clone().unwrap_or_else(|| calls.clone());
        let count = calls.len();
        match dice.below(4) {
            _ if calls.iter().any(|it| !now.contains(it)) && dice.percent(70) => {}
            0 if count > 1 => calls.swap(dice.below(count), dice.below(count)),
            _ => calls.retain(|_| dice.percent(65)),
        }
        calls.extend(now.into_iter().filter(|it| it.starts_with(TENSOR_MARK)));
        self.push(0, vec![Op::SetCalls { module: String::new(), calls }], dice);
    }
}
