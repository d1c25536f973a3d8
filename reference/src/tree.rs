//! A model's modules and slots, and where each is placed. Cloning a tree copies no tensor.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::{Index, IndexMut},
    path::PathBuf,
    rc::{Rc, Weak},
};

use indexmap::IndexMap;
use tch::{Device, Tensor};

use crate::module::Body;
use crate::store::Store;
use crate::{AtPath, ErrorKind, Module, Replica, Result, Role, Value, Weight};

/// Where offloaded values are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// Host memory.
    Memory,
    /// The offload folder.
    Disk,
}

/// Where a tensor rests between forwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In its slot, on this device.
    Resident(Device),
    /// In a store, with a placeholder in its slot.
    Offloaded(Tier),
}

/// What the library does when a module is called, after moving its arguments to where it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// It loads the module's own offloaded tensors, if there are any.
    Own,
    /// It loads those of the module and of all below it.
    Subtree,
}

#[derive(Clone, Copy)]
pub(crate) struct Placement {
    /// The module's own target, which tensors and children that are added later take on.
    pub place: Place,
    /// Where the module runs.
    pub device: Device,
    pub hook: Option<Hook>,
    pub offloads_buffers: bool,
}

impl Placement {
    pub fn plain(device: Device) -> Self {
        Self { place: Place::Resident(device), device, hook: None, offloads_buffers: false }
    }

    pub fn place_for(self, role: Role) -> Place {
        let may_leave = role == Role::Parameter || (role == Role::Buffer && self.offloads_buffers);
        match self.place {
            Place::Offloaded(_) if !may_leave => Place::Resident(self.device),
            place => place,
        }
    }

    /// The placement of a module that joins this one, as its child or its wrapper.
    pub fn inherited(self) -> Self {
        let device = if let Place::Resident(device) = self.place { device } else { self.device };
        Self { device, hook: self.hook.and(Some(Hook::Own)), ..self }
    }
}

#[derive(Clone)]
pub(crate) struct Slot {
    pub role: Role,
    pub value: Rc<Value>,
    pub place: Place,
    /// The replica in that place. Absent in a skeleton, or if the value was lost.
    pub home: Option<Rc<Replica>>,
}

impl Slot {
    pub fn new(role: Role, weight: &Weight, place: Place) -> Self {
        let value = Value::new(weight.meta.clone());
        let tensor = Option::as_ref(&weight.value).map(Tensor::shallow_clone);
        Self { role, place, home: tensor.map(|tensor| value.adopt(Replica::Memory(tensor.into()))), value }
    }

    pub fn is_offloaded(&self) -> bool {
        matches!(self.place, Place::Offloaded(_))
    }

    pub fn home(&self) -> Result<&Rc<Replica>> {
        Ok(self.home.as_ref().ok_or(ErrorKind::NoBacking)?)
    }
}

#[derive(Clone)]
pub(crate) struct Node {
    pub body: Body,
    pub placement: Placement,
    pub slots: IndexMap<String, Option<Slot>>,
    pub children: IndexMap<String, Option<Id>>,
}

impl Node {
    pub fn slots(&self) -> impl Iterator<Item = (&str, &Slot)> {
        self.slots.iter().filter_map(|(name, slot)| Some((name.as_str(), slot.as_ref()?)))
    }

    pub fn slots_mut(&mut self) -> impl Iterator<Item = (&str, &mut Slot)> {
        self.slots.iter_mut().filter_map(|(name, slot)| Some((name.as_str(), slot.as_mut()?)))
    }

    pub fn children(&self) -> impl DoubleEndedIterator<Item = (&str, Id)> {
        self.children.iter().filter_map(|(name, child)| Some((name.as_str(), (*child)?)))
    }

    pub fn place_as(&mut self, placement: Placement) {
        self.placement = placement;
        self.slots_mut().for_each(|(_, slot)| slot.place = placement.place_for(slot.role));
    }

    /// Refuses a name that cannot be part of a path, or is taken. A `None` may be filled in.
    pub fn require_free(&self, name: &str) -> Result<()> {
        if name.is_empty() || name.contains('.') {
            return Err(ErrorKind::Usage("a name cannot be empty or contain a dot").into());
        }
        if matches!(self.slots.get(name), Some(Some(_))) || matches!(self.children.get(name), Some(Some(_))) {
            return Err(ErrorKind::Usage("the name is taken").into());
        }
        Ok(())
    }
}

/// Identifies a module for as long as it is in its tree, under any name.
pub(crate) type Id = usize;

#[derive(Clone, Default)]
pub(crate) struct Tree {
    pub nodes: BTreeMap<Id, Node>,
    pub root: Id,
    next: Id,
    /// Whether any module is hooked, so that arguments have to follow the modules across devices.
    pub hooked: bool,
    pub folder: Option<PathBuf>,
    pub store: Weak<Store>,
}

/// What one import has met so far, by address, which is how it finds ties and shared modules.
#[derive(Default)]
struct Imported {
    modules: HashMap<*const Module, Id>,
    weights: HashMap<*const Option<Tensor>, Slot>,
}

impl Tree {
    /// Adds the nodes of `module`, to be linked in at `path`.
    pub fn import(&mut self, path: &str, module: &Module, placement: Placement) -> Result<Id> {
        self.import_once(path, module, placement, &mut Imported::default())
    }

    fn import_once(&mut self, path: &str, module: &Module, at: Placement, met: &mut Imported) -> Result<Id> {
        if let Some(&id) = met.modules.get(&std::ptr::from_ref(module)) {
            return Ok(id);
        }
        let (slots, children) = Default::default();
        let mut node = Node { body: module.body.clone(), placement: at, slots, children };
        for (name, role, weight) in &module.tensors {
            node.require_free(name).at(&join(path, name))?;
            let slot = weight.as_ref().map(|weight| {
                let first = met.weights.entry(Rc::as_ptr(&weight.value));
                Slot { role: *role, ..first.or_insert_with(|| Slot::new(*role, weight, at.place)).clone() }
            });
            node.slots.insert(name.clone(), slot);
        }
        for (name, child) in &module.children {
            let path = join(path, name);
            node.require_free(name).at(&path)?;
            let child = child.as_ref().map(|child| self.import_once(&path, child, at, met)).transpose()?;
            node.children.insert(name.clone(), child);
        }
        node.place_as(at);
        self.next += 1;
        self.nodes.insert(self.next, node);
        met.modules.insert(module, self.next);
        Ok(self.next)
    }

    pub fn descend(&self, from: Id, path: &str) -> Option<Id> {
        if path.is_empty() {
            return Some(from);
        }
        path.split('.').try_fold(from, |id, name| *self[id].children.get(name)?)
    }

    pub fn find(&self, path: &str) -> Result<Id> {
        self.descend(self.root, path).ok_or_else(|| ErrorKind::NotFound("module").at(path))
    }

    /// The slot at a path below `from`, and the module that has it.
    pub fn slot_below(&self, from: Id, path: &str) -> Option<(Id, &Slot)> {
        let (module, name) = split(path);
        let id = self.descend(from, module)?;
        Some((id, self[id].slots.get(name)?.as_ref()?))
    }

    pub fn slot(&self, path: &str) -> Result<(Id, &Slot)> {
        self.slot_below(self.root, path).ok_or_else(|| ErrorKind::NotFound("tensor").at(path))
    }

    /// Each path to each module from `from` down, parents first and in declaration order.
    pub fn walk_from(&self, path: &str, from: Id) -> Vec<(String, Id)> {
        let (mut found, mut pending) = (Vec::new(), vec![(path.to_owned(), from)]);
        while let Some((path, id)) = pending.pop() {
            pending.extend(self[id].children().rev().map(|(name, child)| (join(&path, name), child)));
            found.push((path, id));
        }
        found
    }

    /// Each module once, under its first name.
    pub fn distinct(&self) -> Vec<(String, Id)> {
        let mut seen = HashSet::new();
        self.walk_from("", self.root).into_iter().filter(|(_, id)| seen.insert(*id)).collect()
    }

    /// Each name of each tensor from `from` down, with the module that has it.
    pub fn slots_from(&self, path: &str, from: Id) -> impl Iterator<Item = (String, Id, &Slot)> + use<'_> {
        self.walk_from(path, from)
            .into_iter()
            .flat_map(|(path, id)| self[id].slots().map(move |(name, slot)| (join(&path, name), id, slot)))
    }

    pub fn all_slots(&self) -> impl Iterator<Item = (String, Id, &Slot)> {
        self.slots_from("", self.root)
    }

    /// Each slot once, in no particular order.
    pub fn all_slots_mut(&mut self) -> impl Iterator<Item = &mut Slot> {
        self.nodes.values_mut().flat_map(|node| node.slots.values_mut().flatten())
    }
}

impl Index<Id> for Tree {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[&id]
    }
}

impl IndexMut<Id> for Tree {
    fn index_mut(&mut self, id: Id) -> &mut Node {
        self.nodes.get_mut(&id).expect("ids come from this tree")
    }
}

pub(crate) fn join(path: &str, name: &str) -> String {
    if path.is_empty() || name.is_empty() { [path, name].concat() } else { [path, name].join(".") }
}

/// The path of the parent, and the last name.
pub(crate) fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('.').unwrap_or(("", path))
}
