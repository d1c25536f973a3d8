//! Steps that change what a model consists of.

use offcheck_protocol::{Action, Feature, Kind, Role, WrapperStyle};

use super::{
    CellId, Invalid, Net, Node, NodeId, StepPlan, Valid, World,
    build::build,
    ensure,
    features::{placement_features, tree_features},
    forward::hook_shift,
    grow::{MAX_DEPTH, wrapped_name},
    is_layer,
    net::Cell,
};
use crate::{
    case::{Tags, TensorSpec},
    support::path,
};

impl World<'_> {
    /// Applies a change of names, and gives the plan the features that the change brought.
    pub(super) fn reshape(
        &mut self,
        model: usize,
        change: impl FnOnce(&mut Net) -> Valid<Action>,
    ) -> Valid<StepPlan> {
        let features = |net: &Net| {
            let mut tags = tree_features(net);
            if !net.self_placed {
                tags.extend(&placement_features(net));
            }
            tags
        };
        let net = &mut self.nets[model];
        let (before, preloaded_before) = (features(net), preloaded(net));
        let plan = StepPlan::new(change(net)?);
        net.edition += 1;
        let (after, mut tags) = (features(net), Tags::default());
        // Emptying a slot or a module is the operation itself, and no feature beside it.
        let emptied = [Feature::NoneTensor, Feature::EmptyModule, Feature::NoFreeLinear].map(Into::into);
        after
            .iter()
            .filter(|tag| after.count(*tag) > before.count(*tag) && !emptied.contains(tag))
            .for_each(|tag| tags.add(tag));
        Ok(StepPlan { tags, ..plan }.with(preloaded(net) != preloaded_before, Feature::EditUnderAncestor))
    }

    pub(super) fn replace(&mut self, model: usize, tensor: &str) -> Valid<StepPlan> {
        let (node, slot, old) = self.nets[model].tensor(tensor)?;
        let old = &self.nets[model].cells[old];
        let new = Cell { value: self.fresh(old, tensor), writes: 0, view_of: None, ..old.clone() };
        self.reshape(model, |net| {
            let slot = &mut net.nodes[node].slots[slot];
            ensure!(
                slot.role == Role::Parameter,
                "`{tensor}` is a buffer, and only a parameter can be replaced"
            );
            slot.cell = Some(net.cells.len());
            let action = Action::Replace { tensor: tensor.to_owned(), new: new.to_wire() };
            net.cells.push(new);
            Ok(action)
        })
    }

    pub(super) fn add_tensor(&mut self, model: usize, spec: &TensorSpec) -> Valid<StepPlan> {
        let mut dice = self.dice();
        self.reshape(model, |net| {
            let id = net.module(path::split(&spec.path).0)?;
            check_can_grow(net, id)?;
            let cell = net
                .add_slot(id, spec, &mut dice)?
                .ok_or_else(|| Invalid("an added tensor cannot be `none`".into()))?;
            let folded = net.nodes[id].slots.last().is_some_and(|slot| slot.folded);
            Ok(Action::AddTensor {
                tensor: spec.path.clone(),
                role: spec.role,
                folded,
                new: net.cells[cell].to_wire(),
            })
        })
    }

    pub(super) fn delete_tensor(&mut self, model: usize, tensor: &str) -> Valid<StepPlan> {
        self.clear_slot(model, tensor, true)
    }

    pub(super) fn set_none(&mut self, model: usize, tensor: &str) -> Valid<StepPlan> {
        self.clear_slot(model, tensor, false)
    }

    fn clear_slot(&mut self, model: usize, tensor: &str, delete: bool) -> Valid<StepPlan> {
        self.reshape(model, |net| {
            let (id, slot, _) = net.tensor(tensor)?;
            let node = &mut net.nodes[id];
            ensure!(node.kind != Kind::ParameterList, "a parameter-list keeps its entries");
            (node.slots[slot].cell, node.slots[slot].deleted) = (None, delete);
            let tensor = tensor.to_owned();
            Ok(if delete { Action::DeleteTensor { tensor } } else { Action::SetNone { tensor } })
        })
    }

    /// Adds a layer, inside new blocks as far as its parents are missing.
    pub(super) fn add_module(&mut self, model: usize, module: &str, &kind: &Kind) -> Valid<StepPlan> {
        ensure!(
            is_layer(kind),
            "`add-module` adds a linear, embedding or conv1d, with whatever parents it lacks"
        );
        let dice = self.dice();
        self.reshape(model, |net| {
            let top = path::ancestors(module).take_while(|at| net.descend(net.root, at).is_none()).last();
            let top = top.ok_or_else(|| Invalid(format!("`{module}` exists already")))?;
            check_can_grow(net, net.module(path::split(top).0)?)?;
            let (parent, name) = path::split(module);
            let parent = net.ensure_module(parent)?;
            let layer = net.add_child(parent, name, kind)?;
            net.fill_layer(layer, true, &dice);
            Ok(Action::AddModule { module: top.to_owned(), tree: net.to_wire(net.module(top)?, false) })
        })
    }

    pub(super) fn delete_module(&mut self, model: usize, module: &str) -> Valid<StepPlan> {
        self.close_transactions(model);
        self.reshape(model, |net| {
            ensure!(net.module(module)? != net.root, "the root cannot be deleted");
            let (parent, name) = path::split(module);
            let parent = net.module(parent)?;
            let parent = &mut net.nodes[parent];
            ensure!(
                !parent.is_wrapper() && parent.kind != Kind::Graph,
                "a {} keeps its children",
                parent.kind
            );
            parent.children.shift_remove(name);
            Ok(Action::DeleteModule { module: module.to_owned() })
        })
    }

    pub(super) fn add_hook(&mut self, model: usize, module: &str, &before: &bool) -> Valid<StepPlan> {
        let (id, hook) = (self.nets[model].module(module)?, self.clock);
        let node = &mut self.nets[model].nodes[id];
        ensure!(node.computes(), "only a layer or block takes a hook of the user's");
        node.hooks.push(hook);
        node.ever_hooked = true;
        let action = Action::AddHook { module: module.to_owned(), hook, shift: hook_shift(hook), before };
        Ok(StepPlan::new(action).with(true, if before { Feature::HookBefore } else { Feature::HookAfter }))
    }

    /// Removes the oldest hook of a module, which is the harder one to get at.
    pub(super) fn remove_hook(&mut self, model: usize, module: &str) -> Valid<StepPlan> {
        let id = self.nets[model].module(module)?;
        let hooks = &mut self.nets[model].nodes[id].hooks;
        ensure!(!hooks.is_empty(), "{} has no hook of the user's", path::shown(module));
        Ok(StepPlan::new(Action::RemoveHook { module: module.to_owned(), hook: hooks.remove(0) }))
    }

    pub(super) fn wrap(&mut self, model: usize, module: &str, &style: &WrapperStyle) -> Valid<StepPlan> {
        self.close_transactions(model);
        self.reshape(model, |net| {
            let (inner, id) = (net.module(module)?, net.nodes.len());
            let Node { runs_on, policy, loader, .. } = net.nodes[inner];
            ensure!(net.nodes[inner].is_callable(), "a {} cannot be wrapped", net.nodes[inner].kind);
            ensure!(
                net.modules().iter().all(|(at, _)| path::depth(at) < MAX_DEPTH),
                "modules may be at most {MAX_DEPTH} deep"
            );
            let kind = if style == WrapperStyle::Compiled { Kind::Compiled } else { Kind::DataParallel };
            net.nodes.push(Node {
                policy,
                loader: loader.filter(|loader| *loader != inner),
                ..Node::new(kind, runs_on)
            });
            net.attach(id, wrapped_name(kind), Some(inner))?;
            if module.is_empty() {
                net.root = id;
            } else {
                let (parent, name) = path::split(module);
                let parent = net.module(parent)?;
                net.nodes[parent].children[name] = Some(id);
            }
            Ok(Action::Wrap { module: module.to_owned(), style, id })
        })
    }

    pub(super) fn unwrap(&mut self, model: usize) -> Valid<StepPlan> {
        self.close_transactions(model);
        self.reshape(model, |net| {
            ensure!(net.has(Node::is_wrapper), "the model has no wrapper");
            let innermost = |id: NodeId| {
                let inward =
                    |id: &NodeId| net.nodes[*id].child_ids().next().filter(|_| net.nodes[*id].is_wrapper());
                std::iter::successors(Some(id), inward).last().unwrap_or(id)
            };
            let unwrapped: Vec<_> = (0..net.nodes.len()).map(innermost).collect();
            net.root = unwrapped[net.root];
            for child in net.nodes.iter_mut().flat_map(|node| node.children.values_mut().flatten()) {
                *child = unwrapped[*child];
            }
            Ok(Action::Unwrap)
        })
    }

    pub(super) fn copy(&mut self, _: usize) -> Valid<StepPlan> {
        self.second_model(self.nets[0].clone(), Action::Copy { from: 0 })
    }

    pub(super) fn build(&mut self, _: usize) -> Valid<StepPlan> {
        let net = build(self.case, 1).map_err(|(_, invalid)| invalid)?;
        let action = Action::Build { tree: net.to_wire(net.root, false), device: self.case.device };
        self.second_model(net, action)
    }

    fn second_model(&mut self, net: Net, action: Action) -> Valid<StepPlan> {
        ensure!(self.nets.len() == 1, "a case has at most two models");
        self.nets.push(net);
        Ok(StepPlan::new(action).with(true, Feature::TwoModels))
    }
}

fn check_can_grow(net: &Net, id: NodeId) -> Valid<()> {
    let node = &net.nodes[id];
    ensure!(
        !net.has_part_elsewhere() || node.tier().is_some(),
        "with parts on several devices, only an offloaded module says where something new goes"
    );
    ensure!(
        !matches!(node.kind, Kind::ParameterList | Kind::Graph),
        "nothing can be added to a {}",
        node.kind
    );
    ensure!(node.policy.is_some(), "the map gives this module no one target for something new to take");
    Ok(())
}

/// What the hooks on ancestors load, by the names under which they know it.
fn preloaded(net: &Net) -> Vec<(String, CellId)> {
    let loaders = net.live().filter(|(id, node)| node.loader == Some(*id));
    let modules = loaders.flat_map(|(id, _)| net.modules_below("", id));
    let own = |(at, id): (String, NodeId)| {
        net.nodes[id].tensors().map(move |(slot, cell)| (path::join(&at, &slot.name), cell))
    };
    modules.flat_map(own).collect()
}
