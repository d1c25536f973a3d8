//! Device maps, budgets, and the classes that a layout names.

use std::collections::{BTreeMap, BTreeSet};

use offcheck_protocol::{Device, DeviceMap, Feature, Target};

use super::Swarm;
use crate::{
    oracle::exact::{ABSENT_DEVICE, Net, NodeId, budget_features, largest_whole, target_of},
    support::{dice::Dice, path},
};

/// A small case takes the map with the most targets among so many.
const MAP_DRAWS: usize = 3;

/// The accelerators that a case uses.
pub fn accelerators(swarm: &Swarm<'_>) -> Vec<Device> {
    unusual_accelerators(swarm).unwrap_or_else(|| first_accelerators(swarm))
}

/// More than two, or some with a gap, if this case goes for that.
fn unusual_accelerators(swarm: &Swarm<'_>) -> Option<Vec<Device>> {
    let sets: [&[u8]; 9] =
        [&[0, 1, 2], &[0, 1, 2, 3], &[0, 1, 2, 3], &[1], &[3], &[0, 2], &[1, 3], &[2, 3], &[0, 1, 3]];
    let mut dice = Dice::new(swarm.seed).with("accelerators");
    let devices: Vec<_> = dice.one_of(sets).iter().copied().map(Device::Cuda).collect();
    let allowed = || {
        swarm.capabilities.allows(Feature::Accelerator)
            && swarm.capabilities.invites(&budget_features(&devices))
    };
    (dice.percent(20) && allowed()).then_some(devices)
}

fn first_accelerators(swarm: &Swarm<'_>) -> Vec<Device> {
    let features = [Feature::Accelerator, Feature::SeveralDevices];
    let usable = features.into_iter().take_while(|feature| swarm.capabilities.allows(*feature));
    (0..usable.count() as u8).map(Device::Cuda).collect()
}

pub fn any_device(swarm: &Swarm<'_>, dice: &mut Dice) -> Device {
    let weighted = accelerators(swarm).into_iter().zip([6, 1, 3, 3]).map(|(device, weight)| (weight, device));
    dice.weighted(weighted.chain([(3, Device::Cpu)])).unwrap_or_default()
}

/// The targets that one map draws from.
fn palette(swarm: &Swarm<'_>, dice: &mut Dice) -> Vec<Target> {
    if dice.percent(20) && swarm.wants(Feature::OneDevice) {
        return vec![Target::Device(any_device(swarm, dice))];
    }
    if dice.percent(15) && swarm.wants(Feature::AllDisk) {
        return vec![Target::Disk];
    }
    let accelerators = accelerators(swarm)
        .into_iter()
        .zip(if unusual_accelerators(swarm).is_some() { [80; 4] } else { [75, 35, 0, 0] })
        .map(|(device, chance)| (chance, Target::Device(device)));
    let disk = swarm.capabilities.allows(Feature::Disk).then_some((70, Target::Disk));
    let drawn = accelerators.chain(disk).filter(|(chance, _)| dice.percent(*chance));
    let mut palette: Vec<_> = drawn.map(|(_, target)| target).collect();
    if palette.len() < 2 || dice.percent(50) {
        palette.push(Target::CPU);
    }
    palette.extend(disk.filter(|_| palette.len() < 2).map(|(_, disk)| disk));
    palette
}

/// A map that covers every tensor.
pub fn valid_map(net: &Net, swarm: &Swarm<'_>, dice: &mut Dice) -> DeviceMap {
    let palette = palette(swarm, dice);
    // A small tree has few keys, and its ties join those. Most of its maps would have one target.
    let maps = (0..if swarm.small { MAP_DRAWS } else { 1 }).map(|_| map_from(&palette, net, swarm, dice));
    maps.max_by_key(|map| BTreeSet::from_iter(map.values()).len()).unwrap_or_default()
}

fn map_from(palette: &[Target], net: &Net, swarm: &Swarm<'_>, dice: &mut Dice) -> DeviceMap {
    let mut keys = Vec::new();
    choose_keys(net, "", net.root, swarm, dice, &mut keys);
    let (count, first) = (palette.len(), dice.below(palette.len()));
    // The first keys go through the palette, so that a map of several targets really has several.
    let target = |index| palette[if index < count { (first + index) % count } else { dice.below(count) }];
    let mut map: DeviceMap = keys.into_iter().zip((0..).map(target)).collect();
    if swarm.tries(Feature::EmptyDisk, 95, dice) {
        empty_the_disk(net, &mut map);
    }
    keep_together(net, &mut map, swarm.tries(Feature::SplitTie, 80, dice));
    if map.is_empty() {
        map.insert(String::new(), palette[first]);
    }
    map
}

/// A map that sends each layer to some accelerator, so that neighbours often differ.
pub fn spread_map(net: &Net, swarm: &Swarm<'_>, dice: &mut Dice) -> DeviceMap {
    let (devices, mut map) = (accelerators(swarm), DeviceMap::new());
    for (at, id) in net.modules() {
        if net.nodes[id].has_tensors() && target_of(&map, &at).is_none() {
            map.insert(at, dice.pick(&devices).copied().map_or(Target::CPU, Target::Device));
        }
    }
    keep_together(net, &mut map, false);
    map
}

/// Leaves on disk only modules that have no tensors, if the map names or leaves out any.
fn empty_the_disk(net: &Net, map: &mut DeviceMap) {
    let names = net.names();
    let is_bare = |key: &str| !names.iter().any(|named| path::within(&named.path, key));
    let left_out = net.modules().into_iter().find(|(at, _)| target_of(map, at).is_none() && is_bare(at));
    map.extend(left_out.map(|(at, _)| (at, Target::Disk)));
    if map.keys().any(|key| is_bare(key)) {
        for (key, target) in map {
            *target = if is_bare(key) {
                Target::Disk
            } else {
                target.accelerator().map_or(Target::CPU, Target::Device)
            };
        }
    }
}

fn choose_keys(net: &Net, at: &str, id: NodeId, swarm: &Swarm<'_>, dice: &mut Dice, keys: &mut Vec<String>) {
    let node = &net.nodes[id];
    let by_tensor = node.has_tensors()
        && swarm.tries(Feature::TensorKey, if node.children.is_empty() { 10 } else { 80 }, dice);
    let overlaps = !by_tensor && !node.children.is_empty() && swarm.tries(Feature::OverlappingKeys, 30, dice);
    let descends = by_tensor
        || overlaps
        || (!node.has_tensors()
            && !node.children.is_empty()
            && dice.percent(if at.is_empty() { 90 } else { 55 }));
    if overlaps
        || (!descends
            && (dice.percent(50) || net.ids_below(id).iter().any(|id| net.nodes[*id].has_tensors())))
    {
        keys.push(at.to_owned());
    }
    if by_tensor {
        keys.extend(node.tensors().map(|(slot, _)| path::join(at, &slot.name)));
    }
    for (name, child) in node.children.iter().filter(|_| descends) {
        if let Some(child) = child.filter(|_| !overlaps || dice.percent(60)) {
            choose_keys(net, &path::join(at, name), child, swarm, dice, keys);
        }
    }
}

/// Gives one target to the keys of each shared module, and unless they may `split`, of each tie.
fn keep_together(net: &Net, map: &mut DeviceMap, split: bool) {
    let mut groups = BTreeMap::<(bool, usize, String), Vec<String>>::new();
    let key_of = |at: &str| path::ancestors(at).find(|key| map.contains_key(*key)).map(str::to_owned);
    for (at, id) in net.modules() {
        groups.entry((false, id, String::new())).or_default().extend(key_of(&at));
    }
    for named in net.names() {
        let group = if split {
            (false, named.node, named.slot.name.clone())
        } else {
            (true, named.cell, String::new())
        };
        groups.entry(group).or_default().extend(key_of(&named.path));
    }
    // Taking a group's first key's target could go round in circles, but taking its least cannot.
    // Which is least varies with the map, so that ties do not all end up on an accelerator.
    let order: Vec<_> = map.values().copied().collect();
    let rank = |target: &Target| order.iter().position(|each| each == target);
    while let Some(keys) = groups.values().find(|keys| keys.iter().any(|key| map[key] != map[&keys[0]])) {
        let least = keys.iter().map(|key| map[key]).min_by_key(rank).unwrap_or(Target::CPU);
        map.extend(keys.iter().map(|key| (key.clone(), least)));
    }
}

/// A map that is mostly valid, and sometimes one that must be refused.
pub fn any_map(net: &Net, swarm: &Swarm<'_>, faulty: usize, dice: &mut Dice) -> DeviceMap {
    let mut map = valid_map(net, swarm, dice);
    let key = dice.pick(map.keys().cloned()).unwrap_or_default();
    let faults = [Feature::IncompleteMap, Feature::UnknownKey, Feature::AbsentDevice]
        .map(|fault| (fault, Some(fault)));
    match swarm.vary(None, faulty, dice, faults) {
        Some(Feature::IncompleteMap) if map.len() > 1 => drop(map.remove(&key)),
        Some(Feature::UnknownKey) => drop(map.insert(format!("{key}_typo"), map[&key])),
        Some(Feature::AbsentDevice) => drop(map.insert(key, Target::Device(Device::Cuda(ABSENT_DEVICE)))),
        _ => {}
    }
    map
}

/// Budgets from nothing to ample, and often exactly what some of the tensors take.
pub fn budgets(net: &Net, swarm: &Swarm<'_>, dice: &mut Dice) -> BTreeMap<Device, u64> {
    let sizes: Vec<_> = net.aliases().keys().map(|cell| net.cells[*cell].bytes()).collect();
    let (total, per_name) = (net.bytes(), net.bytes_per_name());
    let usual = first_accelerators(swarm).into_iter().take(dice.one_of([0, 1, 1, 2])).collect();
    let devices = unusual_accelerators(swarm).unwrap_or(usual);
    // Each of three or four devices gets a share, or the last would seldom be needed.
    let shares = devices.len().saturating_sub(1).max(1) as u64;
    let mut budget = || match dice.below(10) {
        0 | 1 => 4 * per_name,
        2 => total,
        3 | 4 => sizes.iter().take(dice.below(sizes.len())).sum(),
        5 | 6 => total / 2 + dice.below(total as usize) as u64,
        _ => dice.below(total as usize * 3 / 2) as u64,
    };
    devices.into_iter().chain([Device::Cpu]).map(|device| (device, budget() / shares)).collect()
}

/// Budgets in which that of the first device goes from little to all that the model could need, in even strides.
/// They are fewer for a model with few tensors, which has few maps.
pub fn sweep(net: &Net, swarm: &Swarm<'_>, most: usize, dice: &mut Dice) -> Vec<BTreeMap<Device, u64>> {
    let count = most.min(net.aliases().len());
    // A planner keeps room for the largest layer besides.
    let stride = (net.bytes() + largest_whole(net, &[])) as usize / count.max(1) + 1;
    let one = |nth: usize| {
        let mut budgets = budgets(net, swarm, dice);
        budgets.values_mut().take(1).for_each(|first| *first = (nth * stride + dice.below(stride)) as u64);
        budgets
    };
    (0..count).map(one).collect()
}

/// The class of some module that has children, if the feature that needs one is tried.
pub fn classes(net: &Net, feature: Feature, swarm: &Swarm<'_>, dice: &mut Dice) -> Vec<String> {
    let reader = net.live().find(|(_, node)| !node.program.reads.is_empty());
    if let (Some((_, reader)), Feature::AncestorHook, true) =
        (reader, feature, swarm.capabilities.allows(feature))
    {
        return vec![reader.class.clone()];
    }
    let eligible = net.live().filter(|(id, node)| {
        !node.children.is_empty() && (feature == Feature::AncestorHook || *id != net.root)
    });
    let classes: BTreeSet<_> = eligible.map(|(_, node)| node.class.clone()).collect();
    // A plan with no-split classes hides no other bug, so the swarm need not ration it.
    let rationed = feature != Feature::NoSplit;
    let class = dice.pick(classes);
    let used = if rationed {
        swarm.tries(feature, 60, dice)
    } else {
        swarm.capabilities.allows(feature) && dice.percent(50)
    };
    class.filter(|_| used).into_iter().collect()
}
