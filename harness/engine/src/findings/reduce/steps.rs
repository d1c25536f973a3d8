//! Edits of the steps.

use std::{collections::BTreeSet, ops::Range};

use itertools::Itertools;
use offcheck_protocol::{Device, DeviceMap, Kind, Target, Tier};

use super::{Edit, devices, edit, tree::TENSOR_EDITS};
use crate::{
    case::{Case, Op, Step, StoredTies},
    oracle::exact,
    support::path,
};

const TARGETS: [Target; 3] = [Target::CPU, Target::Device(Device::Cuda(0)), Target::Disk];

fn at_step(index: usize, change: impl Fn(&mut Step) + 'static) -> Edit {
    Box::new(move |case| change(&mut case.steps[index]))
}

/// An edit of the fields of a step, if it is of this kind.
macro_rules! set {
    ($index:expr, $pattern:pat => $change:expr) => {
        at_step($index, move |step| {
            if let $pattern = &mut step.op {
                $change;
            }
        })
    };
}

pub fn drop_steps(case: &Case) -> Vec<Edit> {
    let count = case.steps.len();
    let singles = (0..count).rev().map(|index| index..index + 1);
    let pairs = (1..count).rev().map(|index| index - 1..index + 1);
    let dropped = |range: Range<usize>| edit(move |case| drop(case.steps.drain(range.clone())));
    let mut edits = singles.chain(pairs).map(dropped).collect_vec();
    // A step that only makes a map for the next one can go once that has a map of its own.
    for (index, target) in (1..count).flat_map(|index| TARGETS.map(|target| (index, target))) {
        edits.push(Box::new(move |case| {
            if let Op::Dispatch { map: map @ None, .. } | Op::Load { map: map @ None, .. } =
                &mut case.steps[index].op
            {
                *map = Some([(String::new(), target)].into());
                case.steps.remove(index - 1);
            }
        }));
    }
    edits.push(Box::new(|case| {
        case.steps.retain(|step| !matches!(step.op, Op::Copy {} | Op::Build {}) && step.model == 1);
        case.steps.iter_mut().for_each(|step| step.model = 0);
    }));
    edits
}

pub fn simplify(case: &Case) -> Vec<Edit> {
    let mut edits = Vec::new();
    for (index, step) in case.steps.iter().enumerate() {
        edits.push(at_step(index, |step| step.probe = true));
        edits.push(at_step(index, |step| step.model = 0));
        edits.push(at_step(index, |step| (step.fault, step.at) = (None, None)));
        edits.push(at_step(index, |step| step.main = None));
        edits.push(at_step(index, |step| step.again = false));
        edits.push(at_step(index, |step| step.options.clear()));
        edits.extend(
            step.options.keys().cloned().map(|name| at_step(index, move |it| drop(it.options.remove(&name)))),
        );
        edits.extend(simplify_op(index, &step.op));
        if let Some(map) = step.op.map() {
            edits.extend(simplify_map(case, index, map));
        }
    }
    edits.push(Box::new(|case| {
        for step in &mut case.steps {
            if let Op::Checkout { txn, .. }
            | Op::Edit { txn, .. }
            | Op::Commit { txn, .. }
            | Op::Rollback { txn, .. } = &mut step.op
            {
                *txn = 0;
            }
        }
    }));
    edits.extend(retarget(case));
    edits.extend(devices::renumber(case));
    edits
}

/// Other ways to offload the whole model, in place of a step that does.
pub fn offload_otherwise(case: &Case) -> Vec<Edit> {
    let tops = case.paths().filter(|at| !at.is_empty() && !at.contains('.'));
    let on_disk: DeviceMap = tops.map(|at| (at.clone(), Target::Disk)).collect();
    let mut edits = Vec::new();
    for (index, step) in case.steps.iter().enumerate() {
        let (Op::Dispatch { buffers, preload, .. } | Op::Offload { buffers, preload, .. }) = step.op.clone()
        else {
            continue;
        };
        let offload = |(to, device)| Op::Offload {
            module: String::new(),
            to,
            device,
            buffers,
            preload: preload.clone(),
        };
        let offloads =
            [Device::Cpu, Device::Cuda(0)].map(|device| [(Tier::Cpu, device), (Tier::Disk, device)]);
        let dispatch =
            Op::Dispatch { map: Some(on_disk.clone()), force: false, buffers, preload: preload.clone() };
        for op in offloads.into_iter().flatten().map(offload).chain([dispatch]) {
            edits.push(at_step(index, move |step| (step.op, step.main) = (op.clone(), None)));
        }
    }
    edits
}

/// A budget that any small model fits, which is simpler than one that it overflows.
const AMPLE: u64 = 1_000_000;

pub fn tight_budgets(case: &Case) -> usize {
    let tight = |step: &Step| match &step.op {
        Op::Plan { budgets, .. } => budgets.values().filter(|budget| **budget < AMPLE / 2).count(),
        _ => 0,
    };
    case.steps.iter().map(tight).sum()
}

fn simplify_op(index: usize, op: &Op) -> Vec<Edit> {
    let mut edits = vec![
        set!(index, Op::Dispatch { buffers, .. } | Op::Offload { buffers, .. } | Op::Load { buffers, .. } => *buffers = false),
        set!(index, Op::Dispatch { preload, .. } | Op::Offload { preload, .. } | Op::Load { preload, .. } => preload.clear()),
        set!(index, Op::Dispatch { force: flag, .. } | Op::Commit { edited: flag, .. } | Op::ExitScope { error: flag } | Op::AddHook { before: flag, .. } => *flag = false),
        set!(index, Op::Load { sharded, .. } | Op::Save { sharded } => *sharded = false),
        set!(index, Op::Load { dtype, .. } | Op::Commit { dtype, .. } | Op::Plan { dtype, .. } => *dtype = None),
    ];
    match op {
        Op::Offload { .. } => edits.extend([
            set!(index, Op::Offload { module, .. } => module.clear()),
            set!(index, Op::Offload { to, .. } => *to = if *to == Tier::Cpu { Tier::Disk } else { Tier::Cpu }),
            set!(index, Op::Offload { device, .. } => *device = Device::Cpu),
            set!(index, Op::Offload { device, .. } => *device = Device::Cuda(0)),
        ]),
        Op::Load { .. } => edits.extend([
            set!(index, Op::Load { saved, .. } => *saved = false),
            set!(index, Op::Load { stored, .. } => *stored = None),
            set!(index, Op::Load { extra_key, .. } => *extra_key = false),
            set!(index, Op::Load { ties, .. } => *ties = StoredTies::All),
            set!(index, Op::Load { ties, .. } => *ties = StoredTies::First),
            at_step(index, |step| {
                if let Op::Load { map, buffers, preload, .. } = step.op.clone() {
                    step.op = Op::Dispatch { map, force: false, buffers, preload };
                }
            }),
        ]),
        Op::Plan { budgets, .. } => {
            edits.push(set!(index, Op::Plan { no_split, .. } => no_split.clear()));
            if budgets.is_empty() {
                edits.push(set!(index, Op::Plan { budgets, .. } => budgets.insert(Device::Cpu, AMPLE)));
            }
            for device in budgets.keys().copied() {
                edits.push(set!(index, Op::Plan { budgets, .. } => budgets.insert(device, AMPLE)));
                edits.push(set!(index, Op::Plan { budgets, .. } => budgets.remove(&device)));
                edits.push(set!(index, Op::Plan { budgets, .. } => budgets.insert(device, 0)));
            }
            // The last accelerator goes, and those after one budget move up into its place.
            edits.push(set!(index, Op::Plan { budgets, .. } => {
                let sizes: Vec<_> = budgets.values().copied().collect();
                let last = budgets.keys().copied().rfind(|device| *device != Device::Cpu);
                budgets.retain(|device, _| Some(*device) != last);
                budgets.values_mut().zip(sizes).for_each(|(budget, size)| *budget = size)
            }));
        }
        Op::BindView { .. } => edits.push(set!(index, Op::BindView { transposed, .. } => *transposed = false)),
        Op::SetCalls { calls, .. } => edits.extend(
            (0..calls.len()).map(|at| set!(index, Op::SetCalls { calls, .. } => drop(calls.remove(at)))),
        ),
        Op::Commit { .. } => edits.push(set!(index, Op::Commit { shape, .. } => *shape = None)),
        Op::Wrap { .. } => edits.push(set!(index, Op::Wrap { module, .. } => module.clear())),
        Op::AddModule { .. } => edits.extend([
            set!(index, Op::AddModule { kind, .. } => *kind = Kind::Linear),
            set!(index, Op::AddModule { module, .. } => *module = path::split(module).0.to_owned()),
        ]),
        Op::AddTensor { .. } => edits.extend(TENSOR_EDITS.map(|edit| set!(index, Op::AddTensor { tensor } => edit(tensor)))),
        _ => {}
    }
    edits
}

fn simplify_map(case: &Case, index: usize, map: &DeviceMap) -> Vec<Edit> {
    let (mut maps, net) = (Vec::<DeviceMap>::new(), exact::build(case, 0).ok());
    let entries = || map.clone().into_iter();
    for (from, to) in map.values().sorted().dedup().cartesian_product(TARGETS) {
        maps.push(entries().map(|(key, target)| (key, if target == *from { to } else { target })).collect());
    }
    for (key, &target) in map {
        // This key in place of its siblings, and of everything.
        for above in [path::split(key).0, ""] {
            let outside = entries().filter(|(other, _)| !path::within(other, above));
            maps.push(outside.chain([(above.to_owned(), target)]).collect());
        }
        let others = || entries().filter(|(other, _)| other != key);
        maps.push(others().collect());
        maps.extend(TARGETS.map(|to| others().chain([(key.clone(), to)]).collect()));
        // Its children in place of this key.
        let node = net.as_ref().and_then(|net| Some(&net.nodes[net.descend(net.root, key)?]));
        if let Some(node) = node.filter(|node| !node.children.is_empty()) {
            let children = node.children.iter().filter(|(_, child)| child.is_some());
            maps.push(children.map(|(name, _)| (path::join(key, name), target)).chain(others()).collect());
        }
    }
    let edit = |new: DeviceMap| -> Edit {
        let old = map.clone();
        Box::new(move |case| {
            // A step that places the model `again` in the same way must go on doing so.
            let steps = case.steps.iter_mut().enumerate().filter(|(at, step)| *at == index || step.again);
            let maps = steps.filter_map(|(_, step)| step.op.map_mut()).filter(|map| **map == old);
            maps.for_each(|map| map.clone_from(&new));
        })
    };
    maps.into_iter().map(edit).collect()
}

/// Points all steps that name one tensor or module at the first one instead, which may free it.
fn retarget(case: &Case) -> Vec<Edit> {
    let Ok(net) = exact::build(case, 0) else { return Vec::new() };
    let Some(first) = net.names().into_iter().next().map(|named| named.path) else { return Vec::new() };
    let named: BTreeSet<_> =
        case.steps.iter().filter_map(|step| step.op.clone().path_mut().cloned()).collect();
    let point = |(from, to): (String, String)| {
        edit(move |case| {
            let paths = case.steps.iter_mut().filter_map(|step| step.op.path_mut());
            paths.filter(|at| **at == from).for_each(|at| at.clone_from(&to))
        })
    };
    let firsts = [first.clone(), path::split(&first).0.to_owned()];
    named.into_iter().cartesian_product(firsts).map(point).collect()
}
