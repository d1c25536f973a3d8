//! What one model should hold: its modules, its logical tensors, and where each rests.

use std::collections::BTreeMap;

use offcheck_protocol::{self as wire, DType, Device, Kind, Program, Role, Tier, Value};
use rustc_hash::{FxBuildHasher, FxHashSet};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use strum::Display;

use super::{Invalid, Valid};
use crate::support::{path, suggest::suggest};

type IndexMap<K, V> = indexmap::IndexMap<K, V, FxBuildHasher>;

/// Room for so many spares most walks from growing their collections.
const USUAL_MODULES: usize = 48;

pub type NodeId = usize;
pub type CellId = usize;

#[derive(Clone, Debug, Default)]
pub struct Net {
    /// Deleted modules and tensors stay in these arenas, unreachable, so that ids never shift.
    pub nodes: Vec<Node>,
    pub cells: Vec<Cell>,
    pub root: NodeId,
    /// The dtype of layers and activations.
    pub dtype: DType,
    /// Whether no parameter needs a gradient.
    pub frozen: bool,
    pub hooks: Hooks,
    pub scopes: Vec<OpenScope>,
    pub read_only: bool,
    pub converted: bool,
    /// Whether the backend's own map placed it.
    pub self_placed: bool,
    /// Whether that map had tensor keys, left a buffer out or split a shared module. Libraries
    /// promise no more of such a map than that it runs.
    pub loosely_placed: bool,
    /// Whether its user has moved parts of it, and nothing has placed it since.
    pub scattered: bool,
    /// The number of the last step that removed its offloading.
    pub restored: Option<usize>,
    /// Counts the changes of names and dtypes, each of which outdates maps and checkpoints.
    pub edition: usize,
}

/// How much of a model the library has hooked.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Eq)]
pub enum Hooks {
    /// Nothing, and all of it is on this device unless it is `scattered`.
    #[default]
    None(Device),
    /// Some subtrees, and the rest is on this device.
    Partial(Device),
    Whole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenScope {
    Load(NodeId),
    Keep,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub kind: Kind,
    pub class: String,
    pub slots: Vec<Slot>,
    pub children: IndexMap<String, Option<NodeId>>,
    pub program: Program,
    /// The user's hooks, by number.
    pub hooks: Vec<usize>,
    /// Whether it has had a hook of the user's at any time.
    pub ever_hooked: bool,
    pub runs_on: Device,
    /// Where a new tensor would go, if the placement says.
    pub policy: Option<Policy>,
    /// The module, this one or an ancestor, whose hook loads its whole subtree.
    pub loader: Option<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub tier: Option<Tier>,
    pub buffers: bool,
}

impl Policy {
    pub const RESIDENT: Self = Self { tier: None, buffers: false };

    pub fn rest(self, role: Role, runs_on: Device) -> Rest {
        match (self.tier, role) {
            (Some(tier), Role::Parameter) => Rest::Offloaded(tier),
            (Some(tier), Role::Buffer) if self.buffers => Rest::Offloaded(tier),
            _ => Rest::Resident(runs_on),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Slot {
    pub name: String,
    pub role: Role,
    pub cell: Option<CellId>,
    pub folded: bool,
    pub rest: Rest,
    /// A deleted slot keeps its name, so that a forward or an addition that needs it can be told.
    pub deleted: bool,
}

/// Where a tensor's value is kept between steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, Display)]
#[serde(rename_all = "kebab-case")]
pub enum Rest {
    #[strum(to_string = "resident on {0}")]
    Resident(Device),
    #[strum(to_string = "offloaded to {0}")]
    Offloaded(Tier),
}

impl Rest {
    pub fn is_offloaded(self) -> bool {
        matches!(self, Self::Offloaded(_))
    }
}

/// A logical tensor.
#[derive(Clone, Debug)]
pub struct Cell {
    pub value: Value,
    pub requires_grad: bool,
    pub contiguous: bool,
    pub packed: bool,
    pub cargo: bool,
    pub lost: bool,
    pub writes: usize,
    /// The tensor on whose storage it was made.
    pub view_of: Option<CellId>,
}

impl Cell {
    pub fn bytes(&self) -> u64 {
        self.value.bytes.len() as u64
    }

    /// The least that a planner may count it as, for a load in `dtype`. Only floats are cast.
    pub fn planned_bytes(&self, dtype: Option<DType>) -> u64 {
        let own = self.value.dtype;
        let size = dtype.filter(|_| own.is_float()).map_or(own.size(), |cast| cast.size().min(own.size()));
        self.bytes() / own.size() as u64 * size as u64
    }

    pub fn to_wire(&self) -> wire::Tensor {
        let Self { requires_grad, contiguous, packed, .. } = *self;
        wire::Tensor { value: self.value.clone(), requires_grad, contiguous, packed, meta: false }
    }
}

/// One name of a tensor.
#[derive(Clone, Debug)]
pub struct Named<'a> {
    pub path: String,
    pub node: NodeId,
    pub slot: &'a Slot,
    pub cell: CellId,
}

impl Node {
    pub fn is_layer(&self) -> bool {
        is_layer(self.kind)
    }

    /// Whether its forward is ours, and so can use tensors, containers and hooks.
    pub fn computes(&self) -> bool {
        self.is_layer() || self.kind == Kind::Block
    }

    pub fn is_wrapper(&self) -> bool {
        matches!(self.kind, Kind::DataParallel | Kind::Compiled)
    }

    pub fn is_callable(&self) -> bool {
        !matches!(self.kind, Kind::ModuleList | Kind::ModuleDict | Kind::ParameterList)
    }

    /// The slots that hold a tensor.
    pub fn tensors(&self) -> impl Iterator<Item = (&Slot, CellId)> {
        self.slots.iter().filter_map(|slot| Some((slot, slot.cell?)))
    }

    /// Where a new parameter would be offloaded to.
    pub fn tier(&self) -> Option<Tier> {
        self.policy?.tier
    }

    pub fn has_tensors(&self) -> bool {
        self.tensors().next().is_some()
    }

    pub fn has_offloaded(&self) -> bool {
        self.tensors().any(|(slot, _)| slot.rest.is_offloaded())
    }

    pub fn slot(&self, name: &str) -> Option<&Slot> {
        self.slots.iter().find(|slot| slot.name == name)
    }

    pub fn child_ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + '_ {
        self.children.values().flatten().copied()
    }
}

pub fn is_layer(kind: Kind) -> bool {
    matches!(kind, Kind::Linear | Kind::Embedding | Kind::Conv1d)
}

impl Net {
    /// Every path to every module at or below `top`, parents first.
    pub fn modules_below(&self, top: &str, id: NodeId) -> Vec<(String, NodeId)> {
        let (mut found, mut pending) = (Vec::new(), vec![(top.to_owned(), id)]);
        while let Some((at, id)) = pending.pop() {
            let children = self.nodes[id].children.iter().rev();
            pending.extend(children.filter_map(|(name, child)| Some((path::join(&at, name), (*child)?))));
            found.push((at, id));
        }
        found
    }

    pub fn modules(&self) -> Vec<(String, NodeId)> {
        self.modules_below("", self.root)
    }

    /// Each module at or below `top` once, parents first.
    pub fn ids_below(&self, top: NodeId) -> Vec<NodeId> {
        let room = self.nodes.len().min(USUAL_MODULES);
        let (mut found, mut pending) = (Vec::with_capacity(room), vec![top]);
        let mut seen = FxHashSet::with_capacity_and_hasher(room, FxBuildHasher);
        while let Some(id) = pending.pop() {
            if seen.insert(id) {
                found.push(id);
                pending.extend(self.nodes[id].child_ids().rev());
            }
        }
        found
    }

    /// Each module once.
    pub fn live(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.ids_below(self.root).into_iter().map(|id| (id, &self.nodes[id]))
    }

    /// Each slot that holds a tensor once, however many paths lead to its module.
    pub fn slots(&self) -> impl Iterator<Item = (NodeId, &Slot, CellId)> {
        self.live().flat_map(|(id, node)| node.tensors().map(move |(slot, cell)| (id, slot, cell)))
    }

    /// Every name of every tensor.
    pub fn names(&self) -> Vec<Named<'_>> {
        let mut names = Vec::new();
        for (at, node) in self.modules() {
            let own = self.nodes[node].tensors();
            names.extend(own.map(|(slot, cell)| Named {
                path: path::join(&at, &slot.name),
                node,
                slot,
                cell,
            }));
        }
        names
    }

    /// The names of each tensor.
    pub fn aliases(&self) -> BTreeMap<CellId, Vec<Named<'_>>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for named in self.names() {
            groups.entry(named.cell).or_default().push(named);
        }
        groups
    }

    /// The slots of each tensor that is in several.
    pub fn ties(&self) -> Vec<Vec<(NodeId, &Slot)>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (node, slot, cell) in self.slots() {
            groups.entry(cell).or_default().push((node, slot));
        }
        groups.into_values().filter(|group| group.len() > 1).collect()
    }

    pub fn slots_of(&self, cell: CellId) -> Vec<&Slot> {
        self.slots().filter(|(_, _, each)| *each == cell).map(|(_, slot, _)| slot).collect()
    }

    /// Whether any module is like this.
    pub fn has(&self, fits: impl Fn(&Node) -> bool) -> bool {
        self.live().any(|(_, node)| fits(node))
    }

    pub fn has_on_disk(&self) -> bool {
        self.slots().any(|(_, slot, _)| slot.rest == Rest::Offloaded(Tier::Disk))
    }

    /// Its size, with a tie counted once.
    pub fn bytes(&self) -> u64 {
        self.aliases().keys().map(|cell| self.cells[*cell].bytes()).sum()
    }

    pub fn bytes_per_name(&self) -> u64 {
        self.names().iter().map(|named| self.cells[named.cell].bytes()).sum()
    }

    pub fn any_lost(&self) -> bool {
        self.cells.iter().any(|cell| cell.lost)
    }

    pub fn descend(&self, from: NodeId, relative: &str) -> Option<NodeId> {
        if relative.is_empty() {
            return Some(from);
        }
        relative.split('.').try_fold(from, |id, name| *self.nodes[id].children.get(name)?)
    }

    /// Where an entry of a block's `calls` is declared: its index in the block, and in each list or
    /// dict that its path goes through.
    pub fn call_position(&self, block: NodeId, name: &str) -> Option<Vec<usize>> {
        let (mut holder, mut position) = (Some(block), Vec::new());
        for part in name.split('.') {
            let (index, _, child) = self.nodes[holder?].children.get_full(part)?;
            holder = child.filter(|child| !self.nodes[*child].is_callable());
            position.push(index);
        }
        Some(position)
    }

    /// The children of a block, with the members of each list or dict in its place.
    pub fn members(&self, block: NodeId) -> Vec<String> {
        let expand = |(name, child): (&String, &Option<NodeId>)| {
            let collection = child.filter(|child| !self.nodes[*child].is_callable());
            match collection.map(|child| self.members(child)).filter(|members| !members.is_empty()) {
                Some(members) => members.iter().map(|member| path::join(name, member)).collect(),
                None => vec![name.clone()],
            }
        };
        self.nodes[block].children.iter().flat_map(expand).collect()
    }

    /// The first path to a module, unless it has been deleted.
    pub fn path_of(&self, id: NodeId) -> Option<String> {
        self.modules().into_iter().find(|(_, each)| *each == id).map(|(at, _)| at)
    }

    pub fn module(&self, at: &str) -> Valid<NodeId> {
        let hint = || suggest(at, self.modules().into_iter().map(|(at, _)| at));
        self.descend(self.root, at).ok_or_else(|| Invalid(format!("there is no module `{at}`{}", hint())))
    }

    /// The module, the index of the slot, and the tensor in it.
    pub fn find_tensor(&self, from: NodeId, at: &str) -> Option<(NodeId, usize, CellId)> {
        let (parent, name) = path::split(at);
        let node = self.descend(from, parent).filter(|_| !at.starts_with('.'))?;
        let index = self.nodes[node].slots.iter().position(|slot| slot.name == name)?;
        Some((node, index, self.nodes[node].slots[index].cell?))
    }

    pub fn tensor(&self, at: &str) -> Valid<(NodeId, usize, CellId)> {
        let hint = || suggest(at, self.names().into_iter().map(|named| named.path));
        self.find_tensor(self.root, at).ok_or_else(|| Invalid(format!("there is no tensor `{at}`{}", hint())))
    }

    /// Whether an open scope lets this module's offloaded tensor be loaded. A scope on a module
    /// may load all that shares its hook, and every alias of that.
    pub fn may_be_loaded(&self, node: NodeId, cell: CellId) -> bool {
        self.scopes.iter().any(|scope| match *scope {
            OpenScope::Keep => true,
            OpenScope::Load(open) => {
                let hooked = self.nodes[open].loader.map_or(vec![open], |loader| self.ids_below(loader));
                hooked.iter().any(|id| *id == node || self.nodes[*id].tensors().any(|(_, each)| each == cell))
            }
        })
    }

    /// The subtree at `top` as a worker builds it. With `skeleton`, its parameters are meta.
    pub fn to_wire(&self, top: NodeId, skeleton: bool) -> wire::Tree {
        let ids: IndexMap<NodeId, ()> = self.ids_below(top).into_iter().map(|id| (id, ())).collect();
        let mut tensors = IndexMap::<CellId, wire::Tensor>::default();
        let mut slot_to_wire = |slot: &Slot| {
            let meta = skeleton && slot.role == Role::Parameter;
            let tensor = slot
                .cell
                .map(|cell| tensors.insert_full(cell, wire::Tensor { meta, ..self.cells[cell].to_wire() }).0);
            wire::Slot { name: slot.name.clone(), role: slot.role, tensor, folded: slot.folded }
        };
        let child_to_wire = |(name, child): (&String, &Option<NodeId>)| wire::Child {
            name: name.clone(),
            module: child.and_then(|id| ids.get_index_of(&id)),
        };
        let modules = ids.keys().map(|&id| {
            let node = &self.nodes[id];
            wire::Module {
                id,
                kind: node.kind,
                class: node.class.clone(),
                slots: node.slots.iter().filter(|slot| !slot.deleted).map(&mut slot_to_wire).collect(),
                children: node.children.iter().map(child_to_wire).collect(),
                program: node.program.clone(),
            }
        });
        wire::Tree { modules: modules.collect(), tensors: tensors.into_values().collect() }
    }
}
