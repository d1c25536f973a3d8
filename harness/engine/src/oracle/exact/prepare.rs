//! What a user does to a model before the library changes it: moves, views and other graph nodes.

use offcheck_protocol::{Action, Device, Feature, Kind, NodeStyle, Operation};

use super::{
    CellId, Net, Rest, StepPlan, Valid, World,
    devices::{check_device, device_features},
    ensure,
    net::Cell,
};
use crate::{
    case::Op,
    support::{path, values},
};

impl World<'_> {
    /// Whether the library has yet to change or make a model.
    pub fn is_untouched(&self) -> bool {
        !self.touched
    }

    fn check_untouched(&self, operation: Operation) -> Valid<()> {
        ensure!(self.is_untouched(), "`{operation}` comes before the library changes a model");
        Ok(())
    }

    pub(super) fn move_module(&mut self, model: usize, module: &str, &device: &Device) -> Valid<StepPlan> {
        self.check_untouched(Operation::MoveModule)?;
        check_device(device)?;
        let net = &mut self.nets[model];
        ensure!(net.cells.iter().all(|cell| cell.view_of.is_none()), "move modules before `bind-view`");
        let below = net.ids_below(net.module(module)?);
        let own = below.iter().flat_map(|id| net.nodes[*id].tensors());
        let moved: Vec<_> =
            own.filter(|(slot, _)| slot.rest != Rest::Resident(device)).map(|(_, cell)| cell).collect();
        ensure!(!moved.is_empty(), "{} has no tensor to move to {device}", path::shown(module));
        let slots = net.nodes.iter_mut().flat_map(|node| &mut node.slots);
        for slot in slots.filter(|slot| slot.cell.is_some_and(|cell| moved.contains(&cell))) {
            slot.rest = Rest::Resident(device);
        }
        (net.scattered, self.own_map) = (true, None);
        let action = Action::MoveModule { module: module.to_owned(), device };
        Ok(StepPlan { tags: device_features(device), ..StepPlan::new(action) }
            .with(true, Feature::Scattered)
            .with(device != Device::Cpu, Feature::StartOnDevice)
            .with(true, Feature::Accelerator))
    }

    pub(super) fn bind_view(
        &mut self,
        model: usize,
        tensor: &str,
        of: &str,
        &transposed: &bool,
    ) -> Valid<StepPlan> {
        self.check_untouched(Operation::BindView)?;
        let plan = self.reshape(model, |net| {
            let ((node, index, old), (other, other_index, base)) = (net.tensor(tensor)?, net.tensor(of)?);
            ensure!(
                old != base && net.slots_of(old).len() == 1 && !net.has_view(old),
                "`{tensor}` is tied already"
            );
            let source = &net.cells[base];
            ensure!(source.view_of.is_none(), "`{of}` is a view itself: name what it is a view of");
            ensure!(!source.packed && source.bytes() > 0, "`{of}` is packed or empty");
            ensure!(!transposed || source.value.shape.len() == 2, "only a matrix can be transposed");
            let view = Cell {
                value: if transposed { transpose(&source.value) } else { source.value.clone() },
                contiguous: source.contiguous != transposed,
                view_of: Some(base),
                ..source.clone()
            };
            let kind = |cell: &Cell, slot: &super::net::Slot| {
                (values::type_of(cell.value.dtype, &cell.value.shape), cell.cargo, slot.role, slot.rest)
            };
            ensure!(
                kind(&view, &net.nodes[other].slots[other_index])
                    == kind(&net.cells[old], &net.nodes[node].slots[index]),
                "the view of `{of}` needs the role, dtype, shape and device of `{tensor}`"
            );
            net.nodes[node].slots[index].cell = Some(net.cells.len());
            net.cells.push(view);
            Ok(Action::BindView { tensor: tensor.to_owned(), of: of.to_owned(), transposed })
        })?;
        Ok(plan.with(true, Feature::ViewTie))
    }

    pub(super) fn retrace(&mut self, model: usize, module: &str, &style: &NodeStyle) -> Valid<StepPlan> {
        self.check_untouched(Operation::Retrace)?;
        let net = &self.nets[model];
        ensure!(net.nodes[net.module(module)?].kind == Kind::Graph, "{} is no graph", path::shown(module));
        let feature = if style == NodeStyle::Method { Feature::MethodNode } else { Feature::KeywordOnlyNode };
        Ok(StepPlan::new(Action::Retrace { module: module.to_owned(), style }).with(true, feature))
    }
}

impl Net {
    /// The tensor whose storage this one may share.
    pub fn storage_of(&self, cell: CellId) -> CellId {
        self.cells[cell].view_of.unwrap_or(cell)
    }

    /// Whether the tensor is a view, or has one.
    pub fn has_view(&self, cell: CellId) -> bool {
        self.cells[cell].view_of.is_some() || self.cells.iter().any(|other| other.view_of == Some(cell))
    }

    /// Whether some module has tensors of its own on two devices, which no forward could use.
    pub(super) fn has_torn_module(&self) -> bool {
        self.scattered
            && self.has(|node| {
                let mut rests = node.tensors().map(|(slot, _)| slot.rest);
                rests.next().is_some_and(|first| rests.any(|rest| rest != first))
            })
    }

    /// Nothing aligns the parts of a scattered model, and torch itself parts a view from its base whenever
    /// it moves one. So it is open what a forward of the first does, and what a write to the second reaches.
    pub(super) fn check_prepared(&self, op: &Op, plan: &StepPlan) -> Valid<()> {
        use Operation::*;
        let operation = op.operation();
        let whole = matches!(op, Op::Offload { module, .. } if module.is_empty());
        let placing = whole || matches!(operation, Dispatch | Load);
        let asking = matches!(operation, InferMap | Plan | CheckMap | ReadState | Save);
        ensure!(
            !self.scattered || placing || asking || matches!(operation, MoveModule | BindView | Retrace),
            "place the whole model before `{operation}`, since `move-module` has scattered it"
        );
        let touches_view = match op {
            Op::Save { .. } => self.cells.iter().any(|cell| cell.view_of.is_some()),
            Op::Lose { tensor } => self.has_view(self.tensor(tensor)?.2),
            _ => plan.written.is_some_and(|cell| self.has_view(cell)),
        };
        ensure!(!touches_view, "`{operation}` is not defined for a tensor that is a view, or has one");
        Ok(())
    }
}

fn transpose(matrix: &offcheck_protocol::Value) -> offcheck_protocol::Value {
    let (rows, columns) = (matrix.shape[0], matrix.shape[1]);
    let elements: Vec<_> = matrix.bytes.chunks(matrix.dtype.size()).collect();
    let bytes: Vec<_> =
        (0..rows * columns).flat_map(|at| elements[at % rows * columns + at / rows]).copied().collect();
    offcheck_protocol::Value { dtype: matrix.dtype, shape: vec![columns, rows], bytes: bytes.into() }
}
