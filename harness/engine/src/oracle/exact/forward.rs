//! The forward pass in integers, and what it should load on the way.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use offcheck_protocol::{Container, Device, Kind, MODULUS, Value, WIDTH};

use super::{
    Invalid, Valid, ensure,
    net::{CellId, Net, Node, NodeId, Rest},
};
use crate::support::{dice::Dice, values};

pub const ROWS: usize = 2;
/// Repeated calls in nested blocks multiply. Nothing real comes near this.
const MAX_CALLS: usize = 4 * super::build::MAX_MODULES;

type Rows = [[i64; WIDTH]; ROWS];

/// What a forward should do.
#[derive(Clone, Debug)]
pub struct Pass {
    pub input: Value,
    pub output: Value,
    pub container: Container,
    /// Each call of a layer or block, with what its input comes in.
    pub calls: Vec<(NodeId, Container)>,
    /// Each call of any module.
    pub entered: Vec<NodeId>,
    pub hooks: Vec<usize>,
    /// The most that is loaded on each device at once.
    pub loaded: BTreeMap<Device, Loaded>,
    pub depth: usize,
    /// Whether it uses a tensor whose value was lost, so that it must fail.
    pub needs_lost: bool,
}

/// Bytes of offloaded tensors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Loaded {
    pub per_name: u64,
    /// Counting a tie once, and not at all if it is also resident there.
    pub per_tensor: u64,
}

/// What a hook of this number adds: never nothing, and different from its neighbours.
pub fn hook_shift(hook: usize) -> i64 {
    1 + hook as i64 % (MODULUS - 1)
}

pub fn forward(net: &Net, dice: &mut Dice) -> Valid<Pass> {
    let x: Rows = std::array::from_fn(|_| std::array::from_fn(|_| dice.below(MODULUS as usize) as i64));
    let encode = |rows: Rows| values::encode(net.dtype, &[ROWS, WIDTH], rows.into_iter().flatten());
    let root = &net.nodes[net.root];
    ensure!(root.is_callable(), "a {} has no forward, so it cannot be the root of one", root.kind);
    let resident = net.slots().filter_map(|(_, slot, cell)| match slot.rest {
        Rest::Resident(device) => Some(((device, cell), 1)),
        Rest::Offloaded(_) => None,
    });
    let pass = Pass {
        input: encode(x),
        output: encode(x),
        container: Container::Tensor,
        calls: Vec::new(),
        entered: Vec::new(),
        hooks: Vec::new(),
        loaded: BTreeMap::new(),
        depth: 0,
        needs_lost: false,
    };
    let (paths, copies) = (net.modules().into_iter().map(|(_, id)| id).counts(), resident.collect());
    let mut run = Run { net, pass, paths, copies, now: BTreeMap::new(), loads_lost: false, reentered: false };
    let (output, container) = run.call(net.root, (x, root.program.io), 1)?;
    ensure!(
        run.pass.needs_lost || !run.loads_lost,
        "this forward may or may not load a lost value that it does not use"
    );
    Ok(Pass { output: encode(output), container, ..run.pass })
}

struct Run<'a> {
    net: &'a Net,
    pass: Pass,
    /// How many names hold each tensor on each device now.
    copies: BTreeMap<(Device, CellId), usize>,
    /// The paths to each module. A library may hook a shared module once for each.
    paths: HashMap<NodeId, usize>,
    now: BTreeMap<Device, Loaded>,
    loads_lost: bool,
    /// Whether a layer has just called itself.
    reentered: bool,
}

impl Run<'_> {
    fn call(&mut self, id: NodeId, input: (Rows, Container), depth: usize) -> Valid<(Rows, Container)> {
        ensure!(self.pass.entered.len() < MAX_CALLS, "a forward may make at most {MAX_CALLS} calls");
        self.pass.depth = self.pass.depth.max(depth);
        let node = &self.net.nodes[id];
        self.pass.entered.push(id);
        let loads = self.loads(id);
        loads.iter().for_each(|load| self.account(*load, true));
        let output = match node.kind {
            _ if node.computes() => (self.compute(id, input, depth)?, node.program.io),
            Kind::Graph => (self.graph(node, input, depth)?, Container::Tensor),
            _ => node.child_ids().try_fold(input, |value, child| self.call(child, value, depth + 1))?,
        };
        loads.iter().for_each(|load| self.account(*load, false));
        Ok(output)
    }

    /// What the hook of this module loads.
    fn loads(&self, id: NodeId) -> Vec<(Device, CellId)> {
        let hooked = match self.net.nodes[id].loader {
            None => vec![id],
            Some(loader) if loader == id => self.net.ids_below(id),
            Some(_) => Vec::new(),
        };
        let own = |id: NodeId| {
            let node = &self.net.nodes[id];
            node.tensors().filter(|(slot, _)| slot.rest.is_offloaded()).map(|(_, cell)| (node.runs_on, cell))
        };
        hooked.into_iter().flat_map(|id| std::iter::repeat_n(id, self.paths[&id])).flat_map(own).collect()
    }

    fn account(&mut self, (device, cell): (Device, CellId), loading: bool) {
        let (bytes, now) = (self.net.cells[cell].bytes(), self.now.entry(device).or_default());
        let copies = self.copies.entry((device, cell)).or_default();
        if loading {
            self.loads_lost |= self.net.cells[cell].lost;
            *copies += 1;
            now.per_name += bytes;
            now.per_tensor += if *copies == 1 { bytes } else { 0 };
            let most = self.pass.loaded.entry(device).or_default();
            (most.per_name, most.per_tensor) =
                (most.per_name.max(now.per_name), most.per_tensor.max(now.per_tensor));
        } else {
            *copies -= 1;
            now.per_name -= bytes;
            now.per_tensor -= if *copies == 0 { bytes } else { 0 };
        }
    }

    fn compute(&mut self, id: NodeId, (x, container): (Rows, Container), depth: usize) -> Valid<Rows> {
        let node = &self.net.nodes[id];
        self.pass.calls.push((id, container));
        self.pass.hooks.extend(&node.hooks);
        let mut shift: i64 = node.hooks.iter().copied().map(hook_shift).sum();
        shift += node.tensors().filter(|(slot, _)| slot.folded).map(|(_, cell)| self.fold(cell)).sum::<i64>();
        for name in &node.program.reads {
            shift += self.read(id, name)?;
        }
        let mut x = x.map(|row| row.map(|n| (n + shift).rem_euclid(MODULUS)));
        if node.is_layer() {
            let y = self.layer(node, x)?;
            self.reentered = node.program.reentrant && !self.reentered;
            return if self.reentered {
                Ok(self.call(id, (y, node.program.io), depth + 1)?.0)
            } else {
                Ok(y)
            };
        }
        let net = self.net;
        let turns: Vec<_> = match &node.program.calls {
            Some(names) => names.iter().map(|name| (node.added_at(name), net.descend(id, name))).collect(),
            None => node.child_ids().map(|child| (None, Some(child))).collect(),
        };
        for (tensor, child) in turns {
            let shift = tensor.map_or(0, |cell| self.fold(cell));
            x = x.map(|row| row.map(|n| (n + shift).rem_euclid(MODULUS)));
            for callee in child.into_iter().flat_map(|child| net.called_as(child)) {
                let (y, _) = self.call(callee, (x, net.nodes[callee].program.io), depth + 1)?;
                x = if node.program.residual { add(x, y) } else { y };
            }
        }
        Ok(x)
    }

    fn graph(&mut self, node: &Node, (mut x, container): (Rows, Container), depth: usize) -> Valid<Rows> {
        ensure!(container == Container::Tensor, "a graph takes a plain tensor");
        for child in node.child_ids() {
            let program = &self.net.nodes[child].program;
            let (y, container) = self.call(child, (x, Container::Tensor), depth + 1)?;
            ensure!(
                container == Container::Tensor && !program.keyword,
                "the children of a graph take and return plain tensors"
            );
            x = add(x, y);
        }
        Ok(x)
    }

    fn read(&mut self, reader: NodeId, name: &str) -> Valid<i64> {
        let (owner, slot, cell) = self
            .net
            .find_tensor(reader, name)
            .ok_or_else(|| Invalid(format!("forward reads `{name}`, which is gone")))?;
        let (owner, loader) = (&self.net.nodes[owner], self.net.nodes[reader].loader);
        let loaded = loader.is_some() && owner.loader == loader && !self.net.converted;
        let resident = !owner.slots[slot].rest.is_offloaded() && !self.net.self_placed;
        ensure!(
            loaded || resident,
            "forward reads `{name}` without calling its module, so it must be resident or preloaded"
        );
        Ok(self.fold(cell))
    }

    fn layer(&mut self, node: &Node, x: Rows) -> Valid<Rows> {
        let weight = node.slot("weight").and_then(|slot| slot.cell);
        let (Some(weight), false) = (weight, node.slot("bias").is_some_and(|slot| slot.deleted)) else {
            return Err(Invalid(format!("forward calls a {} whose weight or bias is gone", node.kind)));
        };
        let weight = self.elements(weight);
        let bias =
            node.slot("bias").and_then(|slot| slot.cell).map_or(vec![0; WIDTH], |cell| self.elements(cell));
        let sum = |row: &[i64; WIDTH], out: usize| -> i64 {
            match node.kind {
                Kind::Embedding => row.iter().map(|n| weight[*n as usize % WIDTH * WIDTH + out]).sum(),
                _ => row.iter().zip(&weight[out * WIDTH..][..WIDTH]).map(|(n, weight)| n * weight).sum(),
            }
        };
        Ok(x.map(|row| std::array::from_fn(|out| (bias[out] + sum(&row, out)).rem_euclid(MODULUS))))
    }

    fn fold(&mut self, cell: CellId) -> i64 {
        self.elements(cell).into_iter().zip([1, 2, 3].into_iter().cycle()).map(|(n, weight)| n * weight).sum()
    }

    fn elements(&mut self, cell: CellId) -> Vec<i64> {
        self.pass.needs_lost |= self.net.cells[cell].lost;
        values::integers_of(&self.net.cells[cell].value)
    }
}

fn add(x: Rows, y: Rows) -> Rows {
    std::array::from_fn(|row| std::array::from_fn(|i| (x[row][i] + y[row][i]) % MODULUS))
}
