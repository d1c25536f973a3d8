//! Edits of the tree, and their effect on everything that names a part of it.

use std::collections::BTreeSet;

use itertools::Itertools;
use offcheck_protocol::{AddressReuse, Container, DType, Device, Join, Kind, Role};

use super::{Edit, edit};
use crate::{
    case::{Case, ModuleSpec, Op, Step, TensorSpec},
    oracle::exact::{self, is_layer},
    support::path,
};

/// Gives every name in a case the path that `moved` returns, and drops what it returns none for.
fn relocate(case: &mut Case, moved: &dyn Fn(&str) -> Option<String>) {
    let follow = |at: &mut String| moved(at).map(|new| *at = new).is_some();
    case.modules.retain_mut(|spec| {
        let old = spec.path.clone();
        let kept = follow(&mut spec.path) && spec.same_as.as_mut().is_none_or(follow);
        let follow_relative = |name: &mut String| {
            let new = moved(&path::join(&old, name))
                .and_then(|new| path::relative(&new, &spec.path).map(str::to_owned));
            new.filter(|new| !new.is_empty()).map(|new| *name = new).is_some()
        };
        spec.calls.iter_mut().for_each(|calls| calls.retain_mut(follow_relative));
        spec.reads.retain_mut(follow_relative);
        kept
    });
    case.tensors.retain_mut(|spec| follow(&mut spec.path));
    case.ties.iter_mut().for_each(|tie| tie.retain_mut(follow));
    case.ties.retain(|tie| tie.len() > 1);
    case.steps.retain_mut(|step| {
        if let Some(map) = step.op.map_mut() {
            // In order of keys, so that where two meet, the more specific one wins.
            *map = std::mem::take(map)
                .into_iter()
                .filter_map(|(key, target)| Some((moved(&key)?, target)))
                .collect();
        }
        if let Op::SetCalls { module, calls } = &mut step.op {
            calls.retain_mut(|entry| {
                let name = entry.trim_start_matches(exact::TENSOR_MARK);
                let mark = &entry[..entry.len() - name.len()];
                let new = moved(&path::join(module, name)).zip(moved(module));
                let new =
                    new.and_then(|(new, block)| Some(format!("{mark}{}", path::relative(&new, &block)?)));
                new.map(|new| *entry = new).is_some()
            });
        }
        step.op.path_mut().is_none_or(follow) && step.op.text_mut(&["of"]).is_none_or(follow)
    });
}

pub fn remove(case: &mut Case, gone: &[String]) {
    let mut gone: BTreeSet<_> = gone.iter().cloned().collect();
    let is_gone = |gone: &BTreeSet<String>, at: &str| path::ancestors(at).any(|above| gone.contains(above));
    // Other names of what goes must go too.
    for spec in &case.modules {
        if spec.same_as.as_ref().is_some_and(|original| is_gone(&gone, original)) {
            gone.insert(spec.path.clone());
        }
    }
    relocate(case, &|at| (!is_gone(&gone, at)).then(|| at.to_owned()));
}

pub fn rename_prefix(case: &mut Case, from: &str, to: &str) {
    relocate(case, &|at| {
        Some(path::relative(at, from).map_or_else(|| at.to_owned(), |rest| path::join(to, rest)))
    });
}

/// Every module but the root, parents first, whether it is listed or follows from a path.
fn module_paths(case: &Case) -> Vec<String> {
    let all = case.modules.iter().flat_map(|spec| path::ancestors(&spec.path)).filter(|at| !at.is_empty());
    all.sorted_by_key(|at| (path::depth(at), *at)).dedup().map(str::to_owned).collect()
}

/// The edit, and if the case plans, the edit with budgets that shrink as the model does.
fn with_budgets(case: &Case, edit: impl Fn(&mut Case) + Clone + 'static) -> Vec<Edit> {
    let bytes = |case: &Case| exact::build(case, 0).map_or(0, |net| net.bytes());
    let plans = case.steps.iter().any(|step| matches!(step.op, Op::Plan { .. }));
    let shrinks: [fn(u64, u64, u64) -> u64; 3] = [
        |budget, _, _| budget,
        |budget, old, new| budget.saturating_sub(old - new),
        |budget, old, new| (u128::from(budget) * u128::from(new) / u128::from(old.max(1))) as u64,
    ];
    let variant = |shrink: fn(u64, u64, u64) -> u64| -> Edit {
        let edit = edit.clone();
        Box::new(move |case| {
            let old = if plans { bytes(case) } else { 0 };
            edit(case);
            let new = if plans { bytes(case).min(old) } else { 0 };
            for step in &mut case.steps {
                if let Op::Plan { budgets, .. } = &mut step.op {
                    budgets.values_mut().for_each(|budget| *budget = shrink(*budget, old, new));
                }
            }
        })
    };
    shrinks.into_iter().take(if plans { 3 } else { 1 }).map(variant).collect()
}

pub fn drop_modules(case: &Case) -> Vec<Edit> {
    let paths = module_paths(case);
    let layers = case.modules.iter().filter(|spec| is_layer(spec.kind) && !spec.path.is_empty());
    let leaves = layers.map(|spec| spec.path.clone()).collect_vec();
    // Runs of leaves first, so that a large tree comes down in few tries.
    let sizes =
        std::iter::successors(Some(leaves.len() / 2), |size| Some(size / 2)).take_while(|size| *size >= 4);
    let runs = sizes.flat_map(|size| leaves.chunks(size).map(<[_]>::to_vec));
    let (top, rest) = paths.split_at(paths.iter().take_while(|at| path::depth(at) == 1).count().min(8));
    let groups =
        top.iter().map(|at| vec![at.clone()]).chain(runs).chain(rest.iter().map(|at| vec![at.clone()]));
    groups.flat_map(|gone| with_budgets(case, move |case| remove(case, &gone))).collect()
}

pub fn drop_tensors(case: &Case) -> Vec<Edit> {
    let mut edits = Vec::new();
    for spec in &case.tensors {
        let at = spec.path.clone();
        edits.extend(with_budgets(case, move |case| match path::split(&at).1 {
            "weight" => case.tensors.retain(|spec| spec.path != at),
            _ => remove(case, std::slice::from_ref(&at)),
        }));
    }
    for (index, tie) in case.ties.iter().enumerate() {
        edits.push(Box::new(move |case: &mut Case| drop(case.ties.remove(index))));
        let names = 0..if tie.len() > 2 { tie.len() } else { 0 };
        edits.extend(names.map(|name| edit(move |case| drop(case.ties[index].remove(name)))));
    }
    for (index, spec) in case.modules.iter().enumerate().filter(|(_, spec)| is_layer(spec.kind) && spec.bias)
    {
        let bias = path::join(&spec.path, "bias");
        edits.extend(with_budgets(case, move |case| {
            case.modules[index].bias = false;
            remove(case, std::slice::from_ref(&bias));
        }));
    }
    edits
}

/// Puts a module in the place of its parent, or its children in its own place.
pub fn hoist(case: &Case) -> Vec<Edit> {
    let (mut edits, paths) = (Vec::<Edit>::new(), module_paths(case));
    // The other way too: a root with tensors is unusual, so all of it goes down a level.
    edits.push(Box::new(|case| {
        let below = unused_name(case);
        if case.modules.iter().all(|spec| !spec.path.is_empty()) {
            case.modules.insert(0, ModuleSpec::new("", Kind::Block));
        }
        let whole = |step: &Step| matches!(&step.op, Op::Offload { module, .. } if module.is_empty());
        let (steps, root_keys): (Vec<_>, Vec<_>) = case
            .steps
            .iter_mut()
            .map(|step| (whole(step), step.op.map_mut().and_then(|map| map.remove(""))))
            .unzip();
        rename_prefix(case, "", &below);
        for ((step, whole), root_key) in case.steps.iter_mut().zip(steps).zip(root_keys) {
            step.op.path_mut().filter(|_| whole).into_iter().for_each(String::clear);
            step.op
                .map_mut()
                .into_iter()
                .for_each(|map| map.extend(root_key.map(|target| (String::new(), target))));
        }
    }));
    for at in paths.iter().cloned() {
        let parent = path::split(&at).0.to_owned();
        let children: Vec<_> = paths.iter().filter(|other| path::split(other).0 == at).cloned().collect();
        let (inner, outer) = (at.clone(), parent.clone());
        edits.push(Box::new(move |case| {
            case.modules.retain(|spec| spec.path != outer);
            relocate(case, &|other| match path::relative(other, &inner) {
                Some(rest) => Some(path::join(&outer, rest)),
                None => (other == outer || !path::within(other, &outer)).then(|| other.to_owned()),
            });
        }));
        if children.is_empty() {
            // A leaf alone moves up, beside its parent.
            let up = (!parent.is_empty()).then(|| path::join(path::split(&parent).0, &unused_name(case)));
            edits.extend(up.map(|up| edit(move |case| move_out(case, &at, &up))));
            continue;
        }
        edits.push(Box::new(move |case| {
            for child in &children {
                move_out(case, child, &path::join(&parent, &unused_name(case)));
            }
            remove(case, std::slice::from_ref(&at));
        }));
    }
    edits
}

/// Moves a module elsewhere, where each map still gives it the target that it had.
fn move_out(case: &mut Case, from: &str, to: &str) {
    for map in case.steps.iter_mut().filter_map(|step| step.op.map_mut()) {
        if let Some(target) =
            exact::target_of(map, from).filter(|_| exact::target_of(map, path::split(to).0).is_none())
        {
            map.insert(from.to_owned(), target);
        }
    }
    case.modules.iter_mut().filter(|spec| path::within(from, &spec.path)).for_each(|spec| spec.calls = None);
    rename_prefix(case, from, to);
}

/// The first letter that nothing in the case is called.
pub fn unused_name(case: &Case) -> String {
    first_unused(case, 'a')
}

/// The same from a letter on that is no part of `weight` or `bias`, with which a tensor's name would overlap.
pub fn unused_tensor_name(case: &Case) -> String {
    first_unused(case, 'j')
}

fn first_unused(case: &Case, first: char) -> String {
    let used: BTreeSet<_> = case.paths().flat_map(|at| at.split('.')).collect();
    let names = (first..='z').map(String::from).chain((0..).map(|index| format!("n{index}")));
    names.into_iter().find(|name| !used.contains(name.as_str())).unwrap_or_default()
}

pub const TENSOR_EDITS: [fn(&mut TensorSpec); 9] = [
    |spec| *spec = TensorSpec::new(&spec.path),
    |spec| spec.dtype = None,
    |spec| (spec.shape, spec.contiguous) = (None, true),
    |spec| spec.role = Role::Parameter,
    |spec| spec.role = if spec.role == Role::NonPersistent { Role::Buffer } else { spec.role },
    |spec| spec.cargo = false,
    |spec| spec.contiguous = true,
    |spec| spec.frozen = false,
    |spec| spec.packed = false,
];

pub fn simplify(case: &Case) -> Vec<Edit> {
    let mut edits: Vec<Edit> = vec![
        Box::new(|case| case.device = Device::Cpu),
        Box::new(|case| case.reuse = AddressReuse::Never),
        Box::new(|case| case.shared_folder = false),
        Box::new(|case| case.frozen = !case.frozen),
        Box::new(|case| {
            case.modules.retain(|spec| !spec.path.is_empty() || *spec != ModuleSpec::new("", Kind::Block))
        }),
        Box::new(|case| make_linear(case, is_layer)),
    ];
    edits.push(Box::new(|case| {
        make_linear(case, |kind| kind == Kind::Conv1d);
        case.tensors.iter_mut().filter_map(|spec| spec.shape.as_mut()).for_each(|shape| shape.truncate(2));
    }));
    edits.extend(with_budgets(case, |case| case.dtype = DType::F32));
    let module_edits: [fn(&mut ModuleSpec); 11] = [
        |spec| {
            (spec.kind, spec.join) =
                (if is_layer(spec.kind) { Kind::Linear } else { Kind::Block }, Join::Positional)
        },
        |spec| {
            (spec.kind, spec.bias) =
                if spec.kind == Kind::Embedding { (Kind::Linear, false) } else { (spec.kind, spec.bias) }
        },
        |spec| spec.kind = spec.same_as.take().map_or(spec.kind, |_| Kind::Linear),
        |spec| spec.class = None,
        |spec| spec.calls = None,
        |spec| spec.reads.clear(),
        |spec| spec.residual = false,
        |spec| spec.join = Join::Positional,
        |spec| spec.io = Container::Tensor,
        |spec| spec.keyword = false,
        |spec| spec.reentrant = false,
    ];
    for index in 0..case.modules.len() {
        edits.extend(module_edits.map(|change| edit(move |case| change(&mut case.modules[index]))));
    }
    for spec in
        case.modules.iter().filter(|spec| !is_layer(spec.kind) && !spec.none && spec.same_as.is_none())
    {
        let at = spec.path.clone();
        edits.push(Box::new(move |case| make_plain(case, &at)));
    }
    for (spec, edit) in case.tensors.iter().cartesian_product(TENSOR_EDITS) {
        // Tied tensors must change together.
        let tie = case.ties.iter().find(|tie| tie.contains(&spec.path));
        let group = tie.cloned().unwrap_or_else(|| vec![spec.path.clone()]);
        edits.push(Box::new(move |case| {
            case.tensors.iter_mut().filter(|spec| group.contains(&spec.path)).for_each(edit)
        }));
    }
    // A plain block need not be listed, since it follows from the paths below it.
    edits.push(Box::new(|case| {
        let children = case.modules.iter().filter(|spec| !spec.path.is_empty());
        let parents: BTreeSet<_> = children.map(|spec| path::split(&spec.path).0.to_owned()).collect();
        case.modules.retain(|spec| {
            !parents.contains(&spec.path) || *spec != ModuleSpec::new(&spec.path, Kind::Block)
        });
    }));
    edits
}

fn make_linear(case: &mut Case, fits: fn(Kind) -> bool) {
    case.modules.iter_mut().filter(|spec| fits(spec.kind)).for_each(|spec| spec.kind = Kind::Linear);
}

/// Turns a container into a block with lettered children, or if it has none, into a linear layer.
fn make_plain(case: &mut Case, at: &str) {
    let children: Vec<_> =
        module_paths(case).into_iter().filter(|other| path::split(other).0 == at).collect();
    let plain = match children.is_empty() {
        true => ModuleSpec { bias: false, ..ModuleSpec::new(at, Kind::Linear) },
        false => ModuleSpec::new(at, Kind::Block),
    };
    case.modules.iter_mut().filter(|spec| spec.path == at).for_each(|spec| *spec = plain.clone());
    for child in &children {
        rename_prefix(case, child, &path::join(at, &unused_name(case)));
    }
    let own = case.tensors.iter().position(|spec| path::split(&spec.path).0 == at);
    if let (Some(index), true) = (own, children.is_empty()) {
        let first = case.tensors.remove(index).path;
        rename_prefix(case, &first, &path::join(at, "weight"));
    }
}

pub fn rename(case: &Case) -> Vec<Edit> {
    let tensors =
        case.tensors.iter().map(|spec| spec.path.clone()).filter(|at| path::split(at).1 != "weight");
    let rename = |at: String, name: fn(&Case) -> String| {
        edit(move |case| rename_prefix(case, &at, &path::join(path::split(&at).0, &name(case))))
    };
    let modules = module_paths(case).into_iter().map(|at| rename(at, unused_name));
    // A bug may need two tensors to have one name, whichever it is.
    let namesakes = tensors.clone().into_group_map_by(|at| path::split(at).1.to_owned());
    let together = namesakes.into_values().filter(|all| all.len() > 1).sorted().map(|all| {
        edit(move |case| {
            let name = unused_tensor_name(case);
            all.iter().for_each(|at| rename_prefix(case, at, &path::join(path::split(at).0, &name)));
        })
    });
    modules.chain(tensors.map(|at| rename(at, unused_tensor_name))).chain(together).collect()
}
