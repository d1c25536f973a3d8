//! Modules, their names, and how they call each other.

use offcheck_protocol::{AddressReuse, Container, DType, Device, Feature, Join, Kind};

use super::Swarm;
use crate::{
    case::{Case, ModuleSpec, TensorSpec},
    oracle::exact::{self, SPECIAL_NAMES, is_layer, wrapped_name},
    support::{dice::Dice, path},
};

pub const MAX_DEPTH: usize = 5;
/// Each is a prefix, a suffix or an inner part of another.
const OVERLAPPING_NAMES: [&str; 6] = ["l1", "l10", "al1", "fc", "fc2", "xfcx"];
const NUMERIC_NAMES: [&str; 4] = ["0", "1", "10", "01"];
const PLAIN_NAMES: [&str; 12] = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "m"];

pub fn resolve(swarm: &Swarm<'_>, choices: &[u64]) -> Case {
    let seed = swarm.seed;
    let bare = Case { frozen: !swarm.capabilities.allows(Feature::Trainable), ..Case::default() };
    let case = swarm.grow(bare, &[seed], plant);
    let case = swarm.grow(case, choices, add_module);
    if case.modules.is_empty() {
        return Case { modules: vec![ModuleSpec::new("a", Kind::Linear)], ..case };
    }
    case
}

/// The root, and what holds for the whole case.
fn plant(case: &mut Case, swarm: &Swarm<'_>, dice: &mut Dice) {
    use Feature::*;
    case.dtype =
        swarm.vary(DType::F32, 35, dice, [(F16, DType::F16), (Bf16, DType::Bf16), (F64, DType::F64)]);
    case.device = swarm.vary(Device::Cpu, 20, dice, [(StartOnDevice, Device::Cuda(0))]);
    // It hides no other bug, so the swarm need not ration it.
    if swarm.capabilities.allows(Feature::AddressReuse) && dice.percent(85) {
        case.reuse = self::AddressReuse::Immediate;
    }
    case.frozen |= swarm.tries(Frozen, 60, dice);
    case.shared_folder = swarm.tries(SharedFolder, 55, dice);
    let roots = [
        (LoneLeaf, Kind::Linear),
        (Sequential, Kind::Sequential),
        (Graph, Kind::Graph),
        (Wrapper, Kind::DataParallel),
    ];
    match swarm.vary(Kind::Block, 25, dice, roots) {
        Kind::Block => add_module(case, swarm, dice),
        kind => push(case, String::new(), kind, swarm, dice),
    }
}

pub fn kind_at(case: &Case, at: &str) -> Kind {
    case.modules.iter().find(|spec| spec.path == at).map_or(Kind::Block, |spec| spec.kind)
}

/// The paths of the modules that are no alias and not `None`, the root among them.
pub fn real_modules(case: &Case) -> Vec<String> {
    let listed =
        case.modules.iter().filter(|spec| !spec.none && spec.same_as.is_none() && !spec.path.is_empty());
    [String::new()].into_iter().chain(listed.map(|spec| spec.path.clone())).collect()
}

fn children<'a>(case: &'a Case, parent: &'a str) -> impl Iterator<Item = &'a str> {
    let below = case.modules.iter().filter(|spec| !spec.path.is_empty()).map(|spec| path::split(&spec.path));
    below.filter(move |(above, _)| *above == parent).map(|(_, name)| name)
}

fn add_module(case: &mut Case, swarm: &Swarm<'_>, dice: &mut Dice) {
    use Feature::*;
    let open = |at: &String| {
        let holds_modules = matches!(
            kind_at(case, at),
            Kind::Block | Kind::Sequential | Kind::ModuleList | Kind::ModuleDict | Kind::Graph
        );
        holds_modules && path::depth(at) < MAX_DEPTH
    };
    let parents: Vec<_> = real_modules(case).into_iter().filter(open).collect();
    // Few modules would otherwise nearly all be children of the root.
    let goes_down = swarm.tries(Deep, 60, dice) || (swarm.small && dice.percent(30));
    let parent = if goes_down { parents.last().cloned() } else { dice.pick(parents) };
    let Some(parent) = parent else { return };
    let (at, calls_all) = (
        free_path(case, &parent, swarm, dice),
        matches!(kind_at(case, &parent), Kind::Sequential | Kind::Graph),
    );
    let room = MAX_DEPTH - path::depth(&at);

    if !calls_all && swarm.tries(NoneChild, 8, dice) {
        return case.modules.push(ModuleSpec { none: true, ..ModuleSpec::new(at, Kind::Block) });
    }
    let shareable = |other: &String| {
        !path::within(&at, other)
            && (is_layer(kind_at(case, other)) || parent.is_empty() && kind_at(case, other) == Kind::Block)
    };
    if let Some(original) = dice
        .pick(real_modules(case).into_iter().filter(shareable))
        .filter(|_| swarm.tries(SharedModule, 30, dice))
    {
        return case.modules.push(ModuleSpec { same_as: Some(original), ..ModuleSpec::new(at, Kind::Block) });
    }
    if room >= 3 && !swarm.small && swarm.tries(RepeatedBlocks, 10, dice) {
        return repeat_blocks(case, at, calls_all, swarm, dice);
    }
    let in_list = matches!(kind_at(case, &parent), Kind::ModuleList | Kind::ModuleDict);
    let collections = [
        (ModuleList, Kind::ModuleList),
        (ModuleDict, Kind::ModuleDict),
        (ParameterList, Kind::ParameterList),
    ];
    let callables = [(Sequential, Kind::Sequential), (Graph, Kind::Graph), (Wrapper, wrapper_kind(dice))];
    let kind = match dice.percent(40) {
        _ if room == 0 => layer_kind(swarm, dice),
        _ if in_list && swarm.tries(NestedList, 50, dice) => Kind::ModuleList,
        true => swarm.vary(
            Kind::Block,
            65,
            dice,
            callables.into_iter().chain(collections.into_iter().filter(|_| !calls_all)),
        ),
        false => layer_kind(swarm, dice),
    };
    push(case, at, kind, swarm, dice);
}

pub fn layer_kind(swarm: &Swarm<'_>, dice: &mut Dice) -> Kind {
    swarm.vary(
        Kind::Linear,
        30,
        dice,
        [(Feature::Embedding, Kind::Embedding), (Feature::Conv1d, Kind::Conv1d)],
    )
}

fn wrapper_kind(dice: &mut Dice) -> Kind {
    // Most libraries promise little for a compiled model, and keep it out of their cases.
    if dice.percent(25) { Kind::Compiled } else { Kind::DataParallel }
}

/// Adds a module, and the least that it needs inside.
pub fn push(case: &mut Case, at: String, kind: Kind, swarm: &Swarm<'_>, dice: &mut Dice) {
    let mut spec = ModuleSpec::new(&at, kind);
    spec.bias = !is_layer(kind) || kind == Kind::Embedding || dice.percent(65);
    if kind == Kind::Graph {
        spec.join = dice.one_of([Join::Positional, Join::Keyword, Join::Nested]);
    }
    if kind == Kind::Block && dice.percent(50) {
        spec.class = Some(format!("Part{}", case.modules.len()));
    }
    case.modules.push(spec);
    let room = MAX_DEPTH.saturating_sub(path::depth(&at));
    match kind {
        Kind::Linear | Kind::Embedding | Kind::Conv1d => {}
        Kind::ParameterList => {
            case.tensors.extend((0..=dice.below(2)).map(|index| TensorSpec::new(format!("{at}.{index}"))))
        }
        Kind::DataParallel | Kind::Compiled => {
            let inner = match room {
                0 | 1 => Kind::Linear,
                _ if swarm.tries(Feature::NestedWrapper, 50, dice) => wrapper_kind(dice),
                _ => dice.one_of([Kind::Block, Kind::Block, Kind::Linear]),
            };
            push(case, path::join(&at, wrapped_name(kind)), inner, swarm, dice);
        }
        _ if kind != Kind::Graph && swarm.tries(Feature::EmptyModule, 35, dice) => {}
        _ => {
            // Grouping the members of a list, or joining the results of a graph, takes more than one.
            for _ in 0..if matches!(kind, Kind::ModuleList | Kind::Graph) { 1 + dice.below(3) } else { 1 } {
                push(case, free_path(case, &at, swarm, dice), layer_kind(swarm, dice), swarm, dice);
            }
        }
    }
}

/// Lists a module before any of its siblings, or after all. A list keeps its members in order.
pub fn insert(case: &mut Case, spec: ModuleSpec, dice: &mut Dice) {
    let parent = path::split(&spec.path).0;
    let is_sibling = |other: &ModuleSpec| !other.path.is_empty() && path::split(&other.path).0 == parent;
    let siblings = (0..case.modules.len()).filter(|index| is_sibling(&case.modules[*index]));
    let free = kind_at(case, parent) != Kind::ModuleList;
    let before = dice.pick(siblings).filter(|_| free && dice.percent(70));
    case.modules.insert(before.unwrap_or(case.modules.len()), spec);
}

/// Equal blocks in a row, as the layers of a transformer are.
fn repeat_blocks(case: &mut Case, at: String, callable: bool, swarm: &Swarm<'_>, dice: &mut Dice) {
    let kind = if callable || !swarm.capabilities.allows(Feature::ModuleList) {
        Kind::Sequential
    } else {
        Kind::ModuleList
    };
    let (wrapper, layers) =
        (swarm.tries(Feature::Wrapper, 40, dice).then(|| wrapper_kind(dice)), 1 + dice.below(2));
    case.modules.push(ModuleSpec::new(&at, kind));
    for index in 0..2 + dice.below(2) {
        let mut block = format!("{at}.{index}");
        if let Some(wrapper) = wrapper {
            case.modules.push(ModuleSpec::new(&block, wrapper));
            block = path::join(&block, wrapped_name(wrapper));
        }
        case.modules.push(ModuleSpec { class: Some("Layer".into()), ..ModuleSpec::new(&block, Kind::Block) });
        case.modules.extend(
            ["up", "down"][..layers]
                .iter()
                .map(|name| ModuleSpec::new(path::join(&block, name), Kind::Linear)),
        );
    }
}

/// A path for something new in `parent`.
pub fn free_path(case: &Case, parent: &str, swarm: &Swarm<'_>, dice: &mut Dice) -> String {
    let free = |name: &&str| !case.paths().any(|at| path::split(at) == (parent, name));
    let indexed = matches!(kind_at(case, parent), Kind::Sequential | Kind::ModuleList);
    let pools = [
        (Feature::OverlappingNames, &OVERLAPPING_NAMES[..]),
        (Feature::NumericName, &NUMERIC_NAMES),
        (Feature::SpecialName, &SPECIAL_NAMES),
    ];
    let pool = swarm.vary(&[][..], 70, dice, pools);
    let unused = |name: &&str| {
        swarm.wants(Feature::RepeatedName) || !case.paths().any(|at| path::split(at).1 == *name)
    };
    let name = dice
        .pick(pool.iter().copied().filter(free))
        .or_else(|| PLAIN_NAMES.into_iter().filter(free).find(unused));
    let index = (children(case, parent).count()..)
        .map(|index| index.to_string())
        .find(|index| free(&index.as_str()))
        .unwrap_or_default();
    match name {
        _ if indexed => path::join(parent, &index),
        Some(name) => path::join(parent, name),
        None => path::join(parent, &format!("n{}", case.paths().count())),
    }
}

/// Chooses the call order, containers and joins of the blocks and layers.
pub fn vary_forwards(case: &mut Case, swarm: &Swarm<'_>, dice: &mut Dice) {
    use Feature::*;
    let Ok(net) = exact::build(case, 0) else { return };
    let has_graph = case.modules.iter().any(|spec| spec.kind == Kind::Graph);
    for at in real_modules(case) {
        let (Some(id), listed) =
            (net.descend(net.root, &at), case.modules.iter().position(|spec| spec.path == at))
        else {
            continue;
        };
        let mut spec =
            listed.map_or_else(|| ModuleSpec::new("", Kind::Block), |index| case.modules[index].clone());
        let node = &net.nodes[id];
        if node.computes() && !has_graph {
            let sequence = dice.one_of([Container::Tuple, Container::List]);
            let containers = [
                (TupleIo, sequence),
                (DictIo, Container::Dict),
                (NamedtupleIo, Container::NamedTuple),
                (DefaultdictIo, Container::DefaultDict),
            ];
            spec.io = swarm.vary(Container::Tensor, if at.is_empty() { 35 } else { 10 }, dice, containers);
            spec.keyword = swarm.tries(KeywordCall, 20, dice);
        }
        spec.reentrant = node.is_layer() && swarm.tries(ReentrantCall, 10, dice);
        if node.kind == Kind::Block && !node.children.is_empty() {
            spec.residual = swarm.tries(Residual, 40, dice);
            let declared =
                if dice.percent(70) { net.members(id) } else { node.children.keys().cloned().collect() };
            spec.calls = vary_calls(declared, swarm, dice);
            if swarm.tries(ChildRead, 25, dice) {
                let usable =
                    net.names().into_iter().filter(|named| named.node != id && !net.cells[named.cell].cargo);
                spec.reads.extend(
                    dice.pick(usable.filter_map(|named| path::relative(&named.path, &at).map(str::to_owned))),
                );
            }
        }
        match listed {
            Some(index) => case.modules[index] = spec,
            None if spec != ModuleSpec::new("", Kind::Block) => case.modules.insert(0, spec),
            None => {}
        }
    }
}

fn vary_calls(declared: Vec<String>, swarm: &Swarm<'_>, dice: &mut Dice) -> Option<Vec<String>> {
    let mut calls = declared.clone();
    if swarm.tries(Feature::ReorderedCalls, 40, dice) {
        calls.sort_by_cached_key(|_| dice.roll());
    }
    if swarm.tries(Feature::RepeatedCall, 25, dice) {
        let index = dice.below(calls.len());
        calls.insert(
            if swarm.wants(Feature::ReorderedCalls) { calls.len() } else { index },
            calls[index].clone(),
        );
    }
    if swarm.tries(Feature::UncalledChild, 25, dice) {
        calls.remove(dice.below(calls.len()));
    }
    (calls != declared).then_some(calls)
}
