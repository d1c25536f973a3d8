//! The work that a step has reason to do. docs/reference/invariants.md has the same rules as a table.

use offcheck_protocol::{Action, Device, Operation, Role, Tier};

use super::{Net, NodeId, OpenScope, Pass, Rest, StepPlan, World, memory::DISK_OVERHEAD};

/// A call may move its input, and its caller may move the output or a residual.
const MOVES_PER_CALL: u64 = 2;
const ALLOCATED_PER_CALL: u64 = 8192;
/// A tensor may be read from a file, made dense, cast and moved.
const COPIES: u64 = 4;
/// From f64 to fp8, or back.
const WIDEST_CAST: u64 = 8;

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    pub to_devices: u64,
    pub to_host: u64,
    pub allocated: u64,
    pub read: u64,
}

/// The bytes of some tensors, counted once for each use.
#[derive(Clone, Copy, Default)]
struct Used {
    all: u64,
    /// Those that are on an accelerator, or that a library may keep there, as it may any buffer.
    on_devices: u64,
    on_disk: u64,
}

impl Used {
    fn add(&mut self, net: &Net, id: NodeId, only: Option<&str>) {
        let node = &net.nodes[id];
        // Some libraries offload every buffer with the parameters.
        let on_disk = node.tier() == Some(Tier::Disk);
        for (slot, cell) in node.tensors().filter(|(slot, _)| only.is_none_or(|name| name == slot.name)) {
            let bytes = net.cells[cell].bytes();
            self.all += bytes;
            if matches!(slot.rest, Rest::Resident(Device::Cuda(_))) || slot.role != Role::Parameter {
                self.on_devices += bytes;
            }
            if on_disk || slot.rest == Rest::Offloaded(Tier::Disk) {
                self.on_disk += bytes + DISK_OVERHEAD;
            }
        }
    }

    fn below(net: &Net, top: NodeId) -> Self {
        let mut used = Self::default();
        net.modules_below("", top).into_iter().for_each(|(_, id)| used.add(net, id, None));
        used
    }

    /// Every name of one tensor, if the model has it.
    fn tensor(net: &Net, path: &str) -> Self {
        let mut used = Self::default();
        let cell = net.find_tensor(net.root, path).map(|(.., cell)| cell);
        for named in net.names().iter().filter(|named| Some(named.cell) == cell) {
            used.add(net, named.node, Some(&named.slot.name));
        }
        used
    }

    /// What the hook of one module loads.
    fn loaded_by(net: &Net, id: NodeId) -> Self {
        let mut used = Self::default();
        match net.nodes[id].loader {
            Some(loader) if loader == id => used = Self::below(net, id),
            _ => used.add(net, id, None),
        }
        used
    }

    fn and(self, other: Self, times: u64) -> Self {
        Self {
            all: self.all + times * other.all,
            on_devices: self.on_devices + times * other.on_devices,
            on_disk: self.on_disk + times * other.on_disk,
        }
    }

    /// For a step that may take each of these to a device and back.
    fn there_and_back(self) -> Budget {
        Budget { to_devices: self.all, to_host: self.all, allocated: COPIES * self.all, read: self.on_disk }
    }
}

/// None for a step whose cost is not judged.
pub fn budget(
    operation: Operation,
    plan: &StepPlan,
    before: &World<'_>,
    after: &World<'_>,
) -> Option<Budget> {
    use Operation::*;
    let is = after.nets.get(plan.model)?;
    let was = if operation == Copy { &before.nets[0] } else { before.nets.get(plan.model)? };
    let (old, new) = (Used::below(was, was.root), Used::below(is, is.root));
    Some(match (&plan.action, operation) {
        (_, Forward) => forward(is, plan.pass.as_ref()?),
        (_, InferMap | CheckMap | UsableDevice | IsOffloaded | KeepLoaded | AddHook | RemoveHook) => {
            Budget::default()
        }
        (_, DeleteTensor | SetNone | DeleteModule | Unwrap) => Budget::default(),
        (_, Dispatch | Offload) => {
            // Placing a model again may first undo what was there.
            let undone = if was.has(|node| node.has_offloaded()) { old.all } else { 0 };
            let whole = new.and(old, u64::from(undone > 0)).there_and_back();
            Budget { to_devices: new.on_devices + undone, ..whole }
        }
        (_, Load) => {
            let cast = Used::default().and(new, WIDEST_CAST);
            Budget { to_devices: cast.on_devices, ..cast.and(cast, 1).there_and_back() }
        }
        (_, Remove | Copy | Convert) => old.and(new, u64::from(operation != Remove)).there_and_back(),
        (_, ReadState | Save) => Budget { to_devices: 0, ..old.there_and_back() },
        (Action::LoadModule { module }, _) => Used::loaded_by(is, is.module(module).ok()?).there_and_back(),
        (_, ExitScope) => match was.scopes.last()? {
            OpenScope::Load(id) => Used::loaded_by(was, *id).there_and_back(),
            OpenScope::Keep => Budget { to_devices: 0, ..old.there_and_back() },
        },
        (Action::AddModule { module, .. }, _) => Used::below(is, is.module(module).ok()?).there_and_back(),
        (
            Action::Checkout { tensor, .. }
            | Action::Update { tensor, .. }
            | Action::Replace { tensor, .. }
            | Action::AddTensor { tensor, .. },
            _,
        ) => Used::tensor(was, tensor).and(Used::tensor(is, tensor), 1).there_and_back(),
        (_, Commit | Rollback) => {
            let name = is.names().into_iter().find(|named| Some(named.cell) == plan.written)?.path;
            Used::default().and(Used::tensor(is, &name), WIDEST_CAST).there_and_back()
        }
        _ => return None,
    })
}

fn forward(net: &Net, pass: &Pass) -> Budget {
    let (modules, mut used, mut computed) = (net.modules(), Used::default(), 0);
    for id in pass.entered.iter().copied() {
        let node = &net.nodes[id];
        // A library may hook a shared module once for each of its paths.
        let paths = modules.iter().filter(|(_, each)| *each == id).count() as u64;
        if node.has_offloaded() || node.loader == Some(id) || node.tier().is_some() {
            used = used.and(Used::loaded_by(net, id), paths);
        }
        let read =
            node.program.reads.iter().filter_map(|path| net.find_tensor(id, path)).map(|(.., cell)| cell);
        let folded = node.tensors().filter(|(slot, _)| slot.folded).map(|(_, cell)| cell);
        computed += read.chain(folded).map(|cell| net.cells[cell].bytes()).sum::<u64>();
    }
    let (calls, loads) = (pass.entered.len() as u64, used.there_and_back());
    let reads: usize = pass.entered.iter().map(|id| net.nodes[*id].program.reads.len()).sum();
    let activations = (MOVES_PER_CALL * calls + reads as u64) * pass.input.bytes.len() as u64;
    Budget {
        to_devices: loads.to_devices + activations,
        to_host: loads.to_host + activations,
        allocated: loads.allocated + WIDEST_CAST * computed + ALLOCATED_PER_CALL * calls,
        ..loads
    }
}

/// At least how much was read of files of these sizes. A file that is mapped does not show which parts
/// of it are used, so one that must hold several tensors counts as little.
pub fn least_read(net: &Net, sizes: &[u64]) -> u64 {
    let largest = net.slots().map(|(.., cell)| net.cells[cell].bytes()).max().unwrap_or(0);
    sizes.iter().map(|size| if *size <= largest + DISK_OVERHEAD { *size } else { DISK_OVERHEAD }).sum()
}
