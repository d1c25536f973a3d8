//! Recognising the features of a tree, a map and a placement.

use std::collections::{BTreeMap, BTreeSet};

use offcheck_protocol::{
    Container, DType, Device, DeviceMap, Feature, Kind, Operation, Role, Target, Tier, WIDTH,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Net, Node, NodeId, Rest, accelerators_of,
    devices::{device_features, has_gap},
    net::{Cell, Slot},
    only_device, target_of,
};
use crate::{
    case::{MOST_ACCELERATORS, Tags},
    support::path,
};

const BASE_MODEL: &str = "base_model";
/// Words that libraries look for in names, or use as prefixes.
pub const SPECIAL_NAMES: [&str; 8] =
    ["module", "model", "weight_scale", "weights", BASE_MODEL, "lm_head", "index", "disk"];
/// Beyond this many siblings, looking for one name inside another would take quadratic time.
const COMPARED_SIBLINGS: usize = 64;

pub fn tree_features(net: &Net) -> Tags {
    let mut tags = Tags::default();
    let modules = net.modules();
    let (mut seen, mut depths, mut classes) =
        (FxHashSet::default(), FxHashMap::default(), FxHashSet::default());
    for (at, id) in &modules {
        let (node, depth) = (&net.nodes[*id], path::depth(at));
        tags.add_if(depth >= 4, Feature::Deep);
        tags.add_if(*depths.entry(path::split(at).1).or_insert(depth) != depth, Feature::RepeatedName);
        if !seen.insert(*id) {
            tags.add(Feature::SharedModule);
            continue;
        }
        let named_class = node.kind == Kind::Block && node.class != "Block";
        tags.add_if(named_class && !classes.insert(&node.class), Feature::RepeatedBlocks);
        module_features(net, *id, &mut tags);
        name_features(node, &mut tags);
        program_features(net, *id, &mut tags);
        for slot in node.slots.iter().filter(|slot| !slot.deleted) {
            match slot.cell {
                Some(cell) => tensor_features(node, slot, &net.cells[cell], &mut tags),
                None => tags.add_if(!(node.is_layer() && slot.name == "bias"), Feature::NoneTensor),
            }
        }
    }
    tie_features(net, &modules, &mut tags);
    whole_tree_features(net, &modules, &mut tags);
    tags
}

fn whole_tree_features(net: &Net, modules: &[(String, NodeId)], tags: &mut Tags) {
    let root = &net.nodes[net.root];
    tags.add_if(
        root.children.contains_key(BASE_MODEL) || root.slot(BASE_MODEL).is_some(),
        Feature::BaseModelName,
    );
    let mut uses = vec![0; net.cells.len()];
    net.slots().for_each(|(_, _, cell)| uses[cell] += 1);
    let is_free = |node: &Node| node.kind == Kind::Linear && node.tensors().all(|(_, cell)| uses[cell] == 1);
    tags.add_if(
        !modules.iter().any(|(at, id)| !at.is_empty() && is_free(&net.nodes[*id])),
        Feature::NoFreeLinear,
    );
    // Of two tensors of different kinds, one is a buffer. Few trees have any.
    if tags.has(Feature::Buffer) || tags.has(Feature::NonPersistent) {
        for (at, id) in modules {
            let above = || path::ancestors(at).skip(1).filter_map(|above| net.descend(net.root, above));
            for (slot, _) in net.nodes[*id].tensors() {
                let differs = |other: &Slot| other.cell.is_some() && other.role != slot.role;
                tags.add_if(
                    above().any(|id| net.nodes[id].slot(&slot.name).is_some_and(differs)),
                    Feature::ShadowedName,
                );
            }
        }
    }
}

fn module_features(net: &Net, id: NodeId, tags: &mut Tags) {
    let node = &net.nodes[id];
    match node.kind {
        Kind::Linear | Kind::Block => {}
        Kind::Embedding => tags.add(Feature::Embedding),
        Kind::Conv1d => tags.add(Feature::Conv1d),
        Kind::Graph => tags.add(Feature::Graph),
        Kind::Sequential => tags.add(Feature::Sequential),
        Kind::ModuleList => tags.add(Feature::ModuleList),
        Kind::ModuleDict => tags.add(Feature::ModuleDict),
        Kind::ParameterList => tags.add(Feature::ParameterList),
        Kind::DataParallel | Kind::Compiled => tags.add(Feature::Wrapper),
    }
    let below = || net.ids_below(id).into_iter().skip(1).map(|id| &net.nodes[id]);
    let collection = |node: &Node| matches!(node.kind, Kind::ModuleList | Kind::ModuleDict);
    tags.add_if(id == net.root && node.is_layer(), Feature::LoneLeaf);
    tags.add_if(id == net.root && node.has_tensors(), Feature::RootTensor);
    tags.add_if(
        id != net.root && node.has_tensors() && node.child_ids().next().is_some(),
        Feature::InnerTensor,
    );
    tags.add_if(!node.has_tensors() && !below().any(Node::has_tensors), Feature::EmptyModule);
    tags.add_if(node.kind == Kind::ParameterList && !node.has_tensors(), Feature::EmptyParameterList);
    tags.add_if(node.children.values().any(Option::is_none), Feature::NoneChild);
    tags.add_if(
        collection(node) && node.child_ids().any(|child| collection(&net.nodes[child])),
        Feature::NestedList,
    );
    tags.add_if(node.is_wrapper() && below().any(Node::is_wrapper), Feature::NestedWrapper);
}

fn name_features(node: &Node, tags: &mut Tags) {
    let indexed = matches!(node.kind, Kind::Sequential | Kind::ModuleList | Kind::ParameterList);
    let slots = node.tensors().map(|(slot, _)| &slot.name);
    let names: Vec<_> = node.children.keys().chain(slots).filter(|_| !node.is_wrapper()).collect();
    for name in &names {
        tags.add_if(!indexed && name.parse::<u64>().is_ok(), Feature::NumericName);
        tags.add_if(SPECIAL_NAMES.contains(&name.as_str()), Feature::SpecialName);
        let overlaps =
            names.iter().take(COMPARED_SIBLINGS).any(|other| other != name && name.contains(other.as_str()));
        tags.add_if(overlaps, Feature::OverlappingNames);
    }
}

pub(super) fn program_features(net: &Net, id: NodeId, tags: &mut Tags) {
    let program = &net.nodes[id].program;
    if let Some(calls) = &program.calls {
        let order: Vec<_> = calls.iter().filter_map(|name| net.call_position(id, name)).collect();
        let named: FxHashSet<_> = calls.iter().map(String::as_str).collect();
        let mentions = |member: &String| path::ancestors(member).filter(|at| named.contains(at)).count();
        let mentions: Vec<_> = net.members(id).iter().map(mentions).collect();
        tags.add_if(!order.is_sorted(), Feature::ReorderedCalls);
        tags.add_if(
            named.len() < calls.len() || mentions.iter().any(|count| *count > 1),
            Feature::RepeatedCall,
        );
        tags.add_if(mentions.contains(&0), Feature::UncalledChild);
    }
    tags.add_if(program.reentrant, Feature::ReentrantCall);
    tags.add_if(program.keyword, Feature::KeywordCall);
    tags.add_if(program.residual, Feature::Residual);
    tags.add_if(!program.reads.is_empty(), Feature::ChildRead);
    match program.io {
        Container::Tensor => {}
        Container::Tuple | Container::List => tags.add(Feature::TupleIo),
        Container::Dict => tags.add(Feature::DictIo),
        Container::NamedTuple => tags.add(Feature::NamedtupleIo),
        Container::DefaultDict => tags.add(Feature::DefaultdictIo),
    }
}

fn tensor_features(node: &Node, slot: &Slot, cell: &Cell, tags: &mut Tags) {
    let (dtype, shape) = (cell.value.dtype, &cell.value.shape);
    let core = node.is_layer() && matches!(slot.name.as_str(), "weight" | "bias");
    match slot.role {
        Role::Parameter => tags.add_if(!core, Feature::ExtraTensor),
        Role::Buffer => tags.add(Feature::Buffer),
        Role::NonPersistent => tags.add(Feature::NonPersistent),
    }
    match dtype {
        DType::F32 => {}
        DType::F16 => tags.add(Feature::F16),
        DType::Bf16 => tags.add(Feature::Bf16),
        DType::F64 => tags.add(Feature::F64),
        DType::Fp8 => tags.add(Feature::Fp8),
        DType::Int64 => tags.add(Feature::Int64),
        DType::Int8 => tags.add(Feature::Int8),
        DType::Bool => tags.add(Feature::Bool),
    }
    tags.add_if(shape.is_empty(), Feature::Scalar);
    tags.add_if(shape.contains(&0), Feature::ZeroSize);
    tags.add_if(
        !cell.contiguous && shape.iter().filter(|size| **size > 1).count() > 1,
        Feature::NonContiguous,
    );
    tags.add_if(shape.iter().product::<usize>() > WIDTH * WIDTH, Feature::LargeTensor);
    tags.add_if(cell.requires_grad, Feature::Trainable);
    tags.add_if(cell.cargo, Feature::Cargo);
    tags.add_if(slot.role == Role::Parameter && dtype.is_float() && !cell.requires_grad, Feature::Frozen);
    tags.add_if(cell.packed, Feature::Packed);
}

fn tie_features(net: &Net, modules: &[(String, NodeId)], tags: &mut Tags) {
    let paths: FxHashMap<NodeId, &str> = modules.iter().map(|(at, id)| (*id, at.as_str())).collect();
    let mut ties_of = BTreeMap::<NodeId, Vec<BTreeSet<NodeId>>>::new();
    for tie in net.ties() {
        let owners: BTreeSet<_> = tie.iter().map(|(id, _)| *id).collect();
        let places: FxHashSet<_> = owners.iter().map(|id| paths[id]).collect();
        (1..tie.len()).for_each(|_| tags.add(Feature::Tie));
        (2..tie.len()).for_each(|_| tags.add(Feature::TieGroup));
        (owners.len()..tie.len()).for_each(|_| tags.add(Feature::SameModuleTie));
        tags.add_if(tie[0].1.role != Role::Parameter, Feature::BufferTie);
        let nested = places.iter().any(|at| path::ancestors(at).skip(1).any(|above| places.contains(above)));
        tags.add_if(nested, Feature::ParentChildTie);
        for owner in owners.iter().filter(|_| owners.len() > 1) {
            let partners = owners.iter().copied().filter(|other| other != owner).take(8).collect();
            ties_of.entry(*owner).or_default().push(partners);
        }
    }
    for partners in ties_of.values() {
        for pair in partners.windows(2) {
            tags.add(if pair[0].is_disjoint(&pair[1]) { Feature::TieChain } else { Feature::DoubleTie });
        }
    }
}

pub fn map_features(net: &Net, map: &DeviceMap) -> Tags {
    let mut tags = Tags::default();
    let faults = net.map_faults(map);
    faults.iter().for_each(|(fault, _)| tags.add(*fault));
    for (key, target) in map {
        match net.descend(net.root, key) {
            _ if key.is_empty() => tags.add(Feature::RootKey),
            Some(id) if net.nodes[id].child_ids().next().is_some() => tags.add(Feature::BlockKey),
            Some(_) => tags.add(Feature::LeafKey),
            None => tags.add_if(net.find_tensor(net.root, key).is_some(), Feature::TensorKey),
        }
        tags.add_if(
            path::ancestors(key).skip(1).any(|above| map.contains_key(above)),
            Feature::OverlappingKeys,
        );
        tags.add_if(
            matches!(target, Target::Device(Device::Cuda(..MOST_ACCELERATORS))),
            Feature::Accelerator,
        );
        tags.extend(&target.accelerator().map(device_features).unwrap_or_default());
        tags.add_if(*target == Target::Disk, Feature::Disk);
    }
    let on_disk = |named: &super::Named<'_>| {
        named.slot.role != Role::NonPersistent && target_of(map, &named.path) == Some(Target::Disk)
    };
    tags.add_if(tags.has(Feature::Disk) && !net.names().iter().any(on_disk), Feature::EmptyDisk);
    tags.add_if(has_gap(accelerators_of(map)), Feature::DeviceGap);
    tags.add_if(only_device(map).is_some(), Feature::OneDevice);
    tags.add_if(!map.is_empty() && map.values().all(|target| *target == Target::Disk), Feature::AllDisk);
    tags
}

/// The features that a step has for the state in which it finds its model.
pub fn state_features(net: &Net, operation: Operation) -> Tags {
    use Operation::*;
    let mut tags = Tags::default();
    let relies_on_ties = net.restored.is_some() && operation != Forward && !net.ties().is_empty();
    tags.add_if(relies_on_ties, Feature::TieAfterRemoval);
    let works_on_it = !matches!(operation, Forward | Wrap | Unwrap | Copy | Build);
    tags.add_if(works_on_it && has_compiled(net), Feature::WorkOnCompiled);
    tags.add_if(matches!(operation, ReadState | Save | Remove) && net.has_on_disk(), Feature::DiskReadBack);
    tags
}

pub fn has_compiled(net: &Net) -> bool {
    let compiled = |node: &Node| node.kind == Kind::Compiled;
    // The arena, which also has what was unwrapped, is much quicker to go through than the tree.
    net.nodes.iter().any(compiled) && net.has(compiled)
}

/// The bytes of the largest subtree whose top has tensors of its own, or a no-split class.
pub fn largest_whole(net: &Net, no_split: &[String]) -> u64 {
    let own = |id: NodeId| net.nodes[id].tensors().map(|(_, cell)| net.cells[cell].bytes()).sum::<u64>();
    let tops = net.live().filter(|(_, node)| node.has_tensors() || no_split.contains(&node.class));
    tops.map(|(id, _)| net.ids_below(id).into_iter().map(own).sum()).max().unwrap_or(0)
}

pub fn placement_features(net: &Net) -> Tags {
    let mut tags = Tags::default();
    for (at, id) in net.modules() {
        let node = &net.nodes[id];
        let tier = node.tier();
        let rests_in = |wanted| {
            tier == Some(wanted) || node.tensors().any(|(slot, _)| slot.rest == Rest::Offloaded(wanted))
        };
        tags.add_if(node.runs_on != Device::Cpu, Feature::Accelerator);
        tags.add_if(rests_in(Tier::Cpu), Feature::HostOffload);
        tags.add_if(rests_in(Tier::Disk), Feature::Disk);
        tags.add_if(node.loader == Some(id), Feature::AncestorHook);
        tags.add_if(node.has_offloaded() && node.loader.is_none(), Feature::LeafHook);
        tags.add_if(node.has_offloaded() && path::depth(&at) > 1, Feature::PrefixedStore);
        let buffer = |(slot, _): (&Slot, _)| {
            slot.role != Role::Parameter && node.policy.is_some_and(|policy| policy.buffers)
                || slot.role == Role::Buffer && slot.rest.is_offloaded()
        };
        tags.add_if(node.tensors().any(buffer), Feature::OffloadedBuffers);
    }
    for tie in net.ties() {
        let rests: BTreeSet<_> = tie.iter().map(|(_, slot)| slot.rest).collect();
        // A resident buffer of an offloaded module is still split from one of a resident module.
        let tiers: FxHashSet<_> = tie.iter().map(|(id, _)| net.nodes[*id].tier()).collect();
        tags.add_if(rests.len() > 1 || tiers.len() > 1, Feature::SplitTie);
        tags.add_if(
            rests.iter().any(|rest| matches!(rest, Rest::Resident(Device::Cuda(_)))),
            Feature::DeviceTie,
        );
        tags.add_if(rests.iter().any(|rest| rest.is_offloaded()), Feature::OffloadedTie);
        tags.add_if(rests.contains(&Rest::Offloaded(Tier::Disk)), Feature::DiskTie);
    }
    tags
}
