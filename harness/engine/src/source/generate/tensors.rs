//! Tensors beyond those of the layers, and ties.

use offcheck_protocol::{DType, Feature, Kind, Role, WIDTH};

use super::{
    Swarm,
    tree::{MAX_DEPTH, free_path, insert, kind_at, real_modules},
};
use crate::{
    case::{Case, ModuleSpec, TensorSpec},
    oracle::exact::is_layer,
    support::{dice::Dice, path},
};

/// 16 KiB in f32, which is more than the activations of the deepest forward.
const LARGE: [usize; 2] = [64, 64];

/// A tensor of any role, dtype and shape.
pub fn any_tensor(at: String, swarm: &Swarm<'_>, dice: &mut Dice) -> TensorSpec {
    use Feature::*;
    let mut spec = TensorSpec::new(at);
    spec.role = swarm.vary(
        Role::Parameter,
        65,
        dice,
        [(Buffer, Role::Buffer), (Buffer, Role::Buffer), (NonPersistent, Role::NonPersistent)],
    );
    let floats = [(F16, DType::F16), (Bf16, DType::Bf16), (F64, DType::F64), (Fp8, DType::Fp8)];
    let dtypes = floats.into_iter().chain([(Int64, DType::Int64), (Int8, DType::Int8), (Bool, DType::Bool)]);
    spec.dtype = swarm.vary(None, 45, dice, dtypes.map(|(feature, dtype)| (feature, Some(dtype))));
    let shapes = [
        (Scalar, vec![]),
        (ZeroSize, vec![0, 3]),
        (NonContiguous, vec![2, 3]),
        (LargeTensor, LARGE.to_vec()),
    ];
    spec.shape = swarm.vary(None, 45, dice, shapes.map(|(feature, shape)| (feature, Some(shape))));
    spec.contiguous = spec.shape.as_deref() != Some(&[2, 3]);
    spec.cargo = spec.shape.as_deref() == Some(&LARGE) || swarm.tries(Cargo, 45, dice);
    if spec.role == Role::Parameter {
        spec.frozen = spec.dtype.is_none_or(DType::is_float) && swarm.tries(Frozen, 20, dice);
        spec.packed = swarm.tries(Packed, 25, dice);
    }
    spec
}

fn takes_tensors(case: &Case, at: &str) -> bool {
    !matches!(kind_at(case, at), Kind::Graph | Kind::DataParallel | Kind::Compiled | Kind::ParameterList)
}

/// The modules that may be given a tensor.
fn owners(case: &Case, swarm: &Swarm<'_>) -> Vec<String> {
    let wanted = |at: &String| match is_layer(kind_at(case, at)) {
        true => true,
        false => swarm.wants(if at.is_empty() { Feature::RootTensor } else { Feature::InnerTensor }),
    };
    real_modules(case).into_iter().filter(|at| takes_tensors(case, at) && wanted(at)).collect()
}

/// One of them, and most often one that already has something unusual, so that features meet.
fn any_owner(case: &Case, swarm: &Swarm<'_>, dice: &mut Dice) -> Option<String> {
    let weight = |at: &String| {
        let is_shared =
            case.modules.iter().filter_map(|spec| spec.same_as.as_ref()).any(|it| path::within(at, it));
        let has_extra = case.tensors.iter().any(|spec| path::split(&spec.path).0 == at);
        let is_inner = !at.is_empty() && !is_layer(kind_at(case, at));
        // No map can split a root that has tensors, unless it has keys for them.
        let usual = if at.is_empty() { 1 } else { 2 };
        usual + 6 * usize::from(is_shared) + 2 * usize::from(has_extra) + 4 * usize::from(is_inner)
    };
    dice.weighted(owners(case, swarm).into_iter().map(|at| (weight(&at), at)))
}

/// A new module that is to have nothing but a tensor, as a norm or a rotary embedding does.
fn new_holder(case: &mut Case, swarm: &Swarm<'_>, dice: &mut Dice) -> Option<String> {
    let blocks = real_modules(case).into_iter().filter(|at| kind_at(case, at) == Kind::Block);
    let parent = dice.pick(blocks.filter(|at| path::depth(at) < MAX_DEPTH)).filter(|_| dice.percent(20))?;
    let at = free_path(case, &parent, swarm, dice);
    insert(case, ModuleSpec::new(&at, Kind::Block), dice);
    Some(at)
}

fn ballast(at: String) -> TensorSpec {
    TensorSpec { shape: Some(LARGE.to_vec()), dtype: Some(DType::F32), cargo: true, ..TensorSpec::new(at) }
}

/// Gives two layers a large tensor each. With only one, loading everything at once would peak no
/// higher than loading module by module.
fn add_ballast(case: &mut Case, swarm: &Swarm<'_>, dice: &mut Dice) {
    let layers: Vec<_> = owners(case, swarm).into_iter().filter(|at| is_layer(kind_at(case, at))).collect();
    for layer in layers.iter().take(2) {
        case.tensors.push(ballast(free_path(case, layer, swarm, dice)));
    }
}

/// Gives a module and one above it a tensor each, of one name and of two kinds. Returns whether it could.
fn add_namesakes(case: &mut Case, owner: &str, swarm: &Swarm<'_>, dice: &mut Dice) -> bool {
    let at = free_path(case, owner, swarm, dice);
    let above = path::ancestors(owner).skip(1).filter(|above| takes_tensors(case, above));
    let others = above.map(|above| path::join(above, path::split(&at).1));
    let Some(other) = dice.pick(others.filter(|other| !case.paths().any(|it| path::within(it, other))))
    else {
        return false;
    };
    let roles = [Role::Parameter, Role::Buffer, Role::NonPersistent];
    let first = dice.below(roles.len());
    let second = (first + 1 + dice.below(roles.len() - 1)) % roles.len();
    let spec = |(at, index): (String, usize)| TensorSpec { role: roles[index], ..TensorSpec::new(at) };
    case.tensors.extend([(at, first), (other, second)].map(spec));
    true
}

pub fn add_tensor(case: &mut Case, swarm: &Swarm<'_>, dice: &mut Dice) {
    if swarm.tries(Feature::LargeTensor, 8, dice) {
        return add_ballast(case, swarm, dice);
    }
    let Some(owner) = new_holder(case, swarm, dice).or_else(|| any_owner(case, swarm, dice)) else { return };
    if swarm.tries(Feature::ShadowedName, 15, dice) && add_namesakes(case, &owner, swarm, dice) {
        return;
    }
    let weight = path::join(&owner, "weight");
    if is_layer(kind_at(case, &owner))
        && dice.percent(25)
        && case.tensors.iter().all(|spec| spec.path != weight)
    {
        let plain = TensorSpec::new(weight);
        let (frozen, packed) =
            (swarm.tries(Feature::Frozen, 50, dice), swarm.tries(Feature::Packed, 50, dice));
        let spec = TensorSpec {
            contiguous: !swarm.tries(Feature::NonContiguous, 60, dice),
            frozen,
            packed,
            ..plain.clone()
        };
        return case.tensors.extend((spec != plain).then_some(spec));
    }
    let at = free_path(case, &owner, swarm, dice);
    let spec = match swarm.tries(Feature::NoneTensor, 10, dice) {
        true => TensorSpec {
            none: true,
            role: dice.one_of([Role::Parameter, Role::Buffer]),
            ..TensorSpec::new(at)
        },
        false => any_tensor(at, swarm, dice),
    };
    if spec.role != Role::Parameter || swarm.wants(Feature::ExtraTensor) || !is_layer(kind_at(case, &owner)) {
        case.tensors.push(spec);
    }
}

/// Every tensor, with what a twin of it would have to be.
fn tensors(case: &Case) -> Vec<TensorSpec> {
    let mut all = Vec::new();
    for layer in case.modules.iter().filter(|spec| is_layer(spec.kind)) {
        let shape = if layer.kind == Kind::Conv1d { vec![WIDTH, WIDTH, 1] } else { vec![WIDTH, WIDTH] };
        all.push(TensorSpec { shape: Some(shape), ..TensorSpec::new(path::join(&layer.path, "weight")) });
        all.extend(
            (layer.bias && layer.kind != Kind::Embedding)
                .then(|| TensorSpec::new(path::join(&layer.path, "bias"))),
        );
    }
    all.extend(
        case.tensors.iter().filter(|spec| !spec.none && path::split(&spec.path).1 != "weight").cloned(),
    );
    all
}

/// How the two ends of a new tie relate.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Pair,
    Group,
    Chain,
    Double,
    SameModule,
    ParentChild,
    Buffers,
    Large,
}

pub fn add_tie(case: &mut Case, swarm: &Swarm<'_>, dice: &mut Dice) {
    use Feature::*;
    if !swarm.capabilities.allows(Tie) || Dice::new(swarm.seed).with("untied").percent(25) {
        return;
    }
    let further = [(TieGroup, Shape::Group), (TieChain, Shape::Chain), (DoubleTie, Shape::Double)];
    let shapes = [
        (SameModuleTie, Shape::SameModule),
        (ParentChildTie, Shape::ParentChild),
        (BufferTie, Shape::Buffers),
        (LargeTensor, Shape::Large),
    ];
    let shape = swarm.vary(
        Shape::Pair,
        60,
        dice,
        shapes.into_iter().chain(further.into_iter().filter(|_| !case.ties.is_empty())),
    );
    if let Some((first, second)) = choose_ends(case, shape, swarm, dice) {
        match case.ties.iter_mut().find(|tie| tie.contains(&first)) {
            Some(tie) => tie.push(second),
            None => case.ties.push(vec![first, second]),
        }
    }
}

/// The two names to tie. The second is in no tie yet, and is created if no tensor fits.
fn choose_ends(
    case: &mut Case,
    shape: Shape,
    swarm: &Swarm<'_>,
    dice: &mut Dice,
) -> Option<(String, String)> {
    let owner = |name: &str| path::split(name).0.to_owned();
    let (all, tied): (_, Vec<_>) = (tensors(case), case.ties.concat());
    let last_owners: Vec<_> = case.ties.last().into_iter().flatten().map(|name| owner(name)).collect();
    let untied = all.iter().filter(|spec| !tied.contains(&spec.path));
    let nested = shape == Shape::ParentChild
        || (shape == Shape::Large && dice.percent(60) && swarm.capabilities.allows(Feature::ParentChildTie));
    // No map can split a root that has tensors, so a tie with a parent mostly lies further down.
    let is_deep = |at: &str| nested && path::depth(at) > 1;
    let first = match shape {
        Shape::Group => dice.pick(all.iter().filter(|spec| tied.contains(&spec.path)))?.clone(),
        Shape::Chain | Shape::Double => {
            dice.pick(untied.clone().filter(|spec| last_owners.contains(&owner(&spec.path))))?.clone()
        }
        Shape::Buffers | Shape::Large => {
            let deep = dice.pick(owners(case, swarm).into_iter().filter(|at| is_deep(at)));
            let at = free_path(case, &deep.or_else(|| any_owner(case, swarm, dice))?, swarm, dice);
            let spec = match shape {
                Shape::Buffers => TensorSpec { role: Role::Buffer, ..TensorSpec::new(at) },
                _ => ballast(at),
            };
            case.tensors.push(spec.clone());
            spec
        }
        _ => {
            let may_tie =
                |spec: &&TensorSpec| spec.role == Role::Parameter || swarm.wants(Feature::BufferTie);
            let weight = |spec: &TensorSpec| {
                [case.tensors.contains(spec), is_deep(&owner(&spec.path))]
                    .map(|it| if it { 4 } else { 1 })
                    .iter()
                    .product()
            };
            dice.weighted(untied.clone().filter(may_tie).map(|spec| (weight(spec), spec)))?.clone()
        }
    };
    let here = owner(&first.path);
    let fits = |there: &String| match shape {
        Shape::SameModule => *there == here,
        _ if nested => *there != here && path::within(&here, there),
        Shape::Chain => !last_owners.contains(there),
        Shape::Double => *there != here && last_owners.contains(there),
        _ => *there != here,
    };
    let kind =
        |spec: &TensorSpec| (spec.role, spec.dtype.unwrap_or(case.dtype), spec.shape.clone(), spec.cargo);
    if let Some(second) = dice.pick(
        untied
            .filter(|spec| spec.path != first.path && kind(spec) == kind(&first) && fits(&owner(&spec.path))),
    ) {
        return Some((first.path, second.path.clone()));
    }
    let wanted = if nested { real_modules(case) } else { owners(case, swarm) };
    let fitting = wanted.into_iter().filter(|at| takes_tensors(case, at) && fits(at));
    let there = dice.weighted(fitting.map(|at| (if at.is_empty() { 1 } else { 4 }, at)));
    let is_plain = matches!(shape, Shape::Pair | Shape::Group | Shape::Buffers);
    let there = is_plain.then(|| new_holder(case, swarm, dice)).flatten().or(there)?;
    let twin = free_path(case, &there, swarm, dice);
    case.tensors.push(TensorSpec { path: twin.clone(), ..first.clone() });
    Some((first.path, twin))
}
