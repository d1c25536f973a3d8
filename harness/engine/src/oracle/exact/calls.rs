//! Changing what a block calls between forwards.

use offcheck_protocol::{Action, Feature, Kind};

use super::{CellId, Net, Node, NodeId, StepPlan, Valid, World, ensure, features::program_features};
use crate::support::path;

/// In `calls`, this comes before the name of a tensor.
pub const TENSOR_MARK: char = '+';
/// Generated trees have no more than three like blocks in a row, unless they are made as towers.
const TOWER: usize = 4;

impl World<'_> {
    pub(super) fn set_calls(&mut self, model: usize, module: &str, calls: &[String]) -> Valid<StepPlan> {
        let net = &mut self.nets[model];
        let id = net.module(module)?;
        let node = &net.nodes[id];
        ensure!(node.kind == Kind::Block, "{} is no block", path::shown(module));
        let (tensors, children): (Vec<_>, Vec<_>) = calls.iter().partition(|it| it.starts_with(TENSOR_MARK));
        for name in &tensors {
            ensure!(node.added_at(name).is_some(), "`{name}` is no tensor that the block adds to `x`");
        }
        for name in &children {
            ensure!(net.call_position(id, name).is_some(), "the block has no child or member `{name}`");
        }
        let before = net.callees(id);
        net.nodes[id].program.calls = Some(calls.to_vec());
        let (changed, late) = (net.callees(id) != before, !tensors.is_empty());
        ensure!(changed || late, "the block makes these calls already");
        let mut plan = StepPlan::new(Action::SetCalls { module: module.to_owned(), calls: calls.to_vec() })
            .with(changed, Feature::ChangedCalls)
            .with(late, Feature::LateTensor);
        program_features(net, id, &mut plan.tags);
        Ok(plan)
    }
}

impl Node {
    /// The tensor that an entry of `calls` stands for, if it does for one.
    pub(super) fn added_at(&self, entry: &str) -> Option<CellId> {
        self.slot(entry.strip_prefix(TENSOR_MARK)?).filter(|slot| slot.folded)?.cell
    }

    fn is_list(&self) -> bool {
        matches!(self.kind, Kind::ModuleList | Kind::Sequential)
    }
}

impl Net {
    /// The modules that a block, list or dict calls, in turn.
    pub(super) fn callees(&self, caller: NodeId) -> Vec<NodeId> {
        let node = &self.nodes[caller];
        let named: Vec<_> = match &node.program.calls {
            Some(names) => names.iter().filter_map(|name| self.descend(caller, name)).collect(),
            None => node.child_ids().collect(),
        };
        named.into_iter().flat_map(|id| self.called_as(id)).collect()
    }

    /// A list or dict stands for its members.
    pub(super) fn called_as(&self, id: NodeId) -> Vec<NodeId> {
        if self.nodes[id].is_callable() { vec![id] } else { self.callees(id) }
    }

    pub(super) fn has_tower(&self) -> bool {
        let lists = self.nodes[self.root].child_ids().map(|id| &self.nodes[id]).filter(|it| it.is_list());
        lists.into_iter().any(|list| {
            let members: Vec<_> = list.child_ids().map(|id| &self.nodes[id]).collect();
            // Layers and plain blocks come four in a row by chance.
            let like =
                |it: &Node| it.kind == Kind::Block && it.class != "Block" && it.class == members[0].class;
            members.iter().filter(|it| like(it)).count() >= TOWER
        })
    }

    pub(super) fn has_only_lists(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let mut children = node.child_ids().peekable();
        !node.has_tensors() && children.peek().is_some() && children.all(|child| self.nodes[child].is_list())
    }
}
