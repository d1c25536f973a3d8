//! Edits that give a tensor another owner. Each adds a module, and is kept only if less is unusual then: a tensor on
//! the root or on a parent, a tie within one module, or a root that is a layer.

use offcheck_protocol::Kind;

use super::{
    Edit, edit,
    tree::{rename_prefix, unused_name, unused_tensor_name},
};
use crate::{
    case::{Case, ModuleSpec, TensorSpec},
    oracle::exact::{self, is_layer},
    support::path,
};

pub fn all(case: &Case) -> Vec<Edit> {
    let extras = case.tensors.iter().filter(|spec| !matches!(path::split(&spec.path).1, "weight" | "bias"));
    let moves = extras.map(|spec| spec.path.clone()).map(|at| edit(move |case| set_apart(case, &at)));
    moves.chain([edit(split_root_layer)]).collect()
}

/// Moves a tensor to a new child of the root, which each map sends where the tensor went.
fn set_apart(case: &mut Case, at: &str) {
    let owner = unused_name(case);
    for map in case.steps.iter_mut().filter_map(|step| step.op.map_mut()) {
        let target = exact::target_of(map, at).filter(|it| exact::target_of(map, &owner) != Some(*it));
        map.remove(at);
        map.extend(target.map(|target| (owner.clone(), target)));
    }
    case.modules.push(ModuleSpec::new(&owner, Kind::Block));
    case.modules.iter_mut().filter(|spec| spec.path.is_empty()).for_each(|root| root.calls = None);
    rename_prefix(case, at, &path::join(&owner, &unused_tensor_name(case)));
}

/// Makes a child of a root that is a layer, and leaves the root a tensor.
fn split_root_layer(case: &mut Case) {
    let (layer, own) = (unused_name(case), unused_tensor_name(case));
    let is_lone = |spec: &&mut ModuleSpec| spec.path.is_empty() && is_layer(spec.kind);
    let Some(root) = case.modules.iter_mut().find(is_lone) else { return };
    root.path.clone_from(&layer);
    ["weight", "bias"].into_iter().for_each(|name| rename_prefix(case, name, &path::join(&layer, name)));
    if case.tensors.iter().all(|spec| spec.path.contains('.')) {
        case.tensors.push(TensorSpec::new(own));
    }
}
