//! The model, and the one way in which its layout changes: draft, stage, then switch.

use std::{
    collections::{HashMap, HashSet},
    rc::{Rc, Weak},
};

use tch::Device;

use crate::scope::OpenScope;
use crate::store::Store;
use crate::{
    AtPath, ErrorKind, Module, Place, Placement, Replica, Result, Scheme, Slot, Tier, Tree, Value, join,
};

/// A module tree whose tensors rest on devices, in host memory or on disk.
///
/// Modules and tensors are named by dotted path, `""` being the root. A call that returns an error
/// has changed nothing and leaked nothing. Dropping the model deletes its files.
pub struct Model {
    pub(crate) tree: Tree,
    pub(crate) scopes: Vec<OpenScope>,
    pub(crate) scheme: Scheme,
    /// The values in stores that were made read-only.
    pub(crate) protected: HashSet<*const Value>,
}

impl Model {
    /// Builds a plain model, with no hooks and every tensor on `device`.
    pub fn new(root: impl Into<Rc<Module>>, device: Device) -> Result<Self> {
        let mut tree = Tree::default();
        tree.root = tree.import("", &root.into(), Placement::plain(device))?;
        Self::from_draft(tree)
    }

    fn from_draft(draft: Tree) -> Result<Self> {
        let (tree, scopes, scheme, protected) = Default::default();
        let mut model = Self { tree, scopes, scheme, protected };
        model.switch_to(draft)?;
        Ok(model)
    }

    /// An independent model with the same ties, hooks and placement, its own files and no open scope.
    pub fn deep_copy(&self) -> Result<Self> {
        let mut draft = self.tree.clone();
        draft.store = Weak::new();
        let mut copies = HashMap::new();
        for slot in draft.all_slots_mut() {
            let copy = copies.entry(Rc::as_ptr(&slot.value)).or_insert_with(|| {
                let value = Value::new(slot.value.meta.clone());
                let source = |home: Rc<Replica>| Replica::Source(Box::new(move || home.tensor()), None);
                (slot.home.clone().map(|home| value.adopt(source(home))), value)
            });
            (slot.home, slot.value) = copy.clone();
        }
        let mut copy = Self::from_draft(draft)?;
        copy.scheme = self.scheme;
        if !self.protected.is_empty() {
            copy.protect();
        }
        Ok(copy)
    }

    /// Lets `change` say what the tree should be, and then makes it so, or else leaves all as it was.
    pub(crate) fn edit(&mut self, path: &str, change: impl FnOnce(&mut Tree) -> Result<()>) -> Result<()> {
        if !self.protected.is_empty() {
            return Err(ErrorKind::ReadOnly.at(path));
        }
        let mut draft = self.tree.clone();
        change(&mut draft).and_then(|()| self.switch_to(draft)).at(path)
    }

    pub(crate) fn switch_to(&mut self, mut draft: Tree) -> Result<()> {
        // Whatever is staged belongs to the draft, so an early return frees it.
        stage(&mut draft)?;
        let scopes = self.scopes.iter().map(|scope| scope.restage(&draft)).collect::<Result<_>>()?;
        publish(&draft)?;

        // Nothing below can fail.
        if !Weak::ptr_eq(&self.tree.store, &draft.store) {
            self.retire_store();
        }
        (self.tree, self.scopes, self.protected) = (draft, scopes, HashSet::new());
        Ok(())
    }

    fn retire_store(&self) {
        if let Some(store) = self.tree.store.upgrade() {
            store.retire();
        }
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.retire_store();
    }
}

/// Drops the modules that no name leads to, and gives each slot a replica in its place.
fn stage(draft: &mut Tree) -> Result<()> {
    let modules = draft.distinct();
    let reachable: HashSet<_> = modules.iter().map(|(_, id)| *id).collect();
    draft.nodes.retain(|id, _| reachable.contains(id));

    let folder = draft.folder.clone();
    let existing = draft.store.upgrade().filter(|store| Some(&store.parent) == folder.as_ref());
    let create = || Store::create(folder.as_ref().ok_or(ErrorKind::Usage("the layout has no folder"))?);
    let open = || existing.clone().map_or_else(create, Ok);
    let mut store = None;
    for (path, id) in modules {
        for (name, slot) in draft[id].slots_mut().filter(|(_, slot)| slot.home.is_some()) {
            let home = match (slot.place, &store) {
                (Place::Resident(device), _) => slot.value.on(device),
                (Place::Offloaded(Tier::Memory), _) => slot.value.on(Device::Cpu),
                (Place::Offloaded(Tier::Disk), Some(store)) => slot.value.in_store(store),
                (Place::Offloaded(Tier::Disk), None) => {
                    open().and_then(|new| slot.value.in_store(store.insert(new)))
                }
            };
            slot.home = Some(home.at(&join(&path, name))?);
        }
    }
    draft.store = store.as_ref().map_or_else(Weak::new, Rc::downgrade);
    Ok(())
}

/// Records the draft's names on disk. This is the point of no return.
fn publish(draft: &Tree) -> Result<()> {
    let Some(store) = draft.store.upgrade() else { return Ok(()) };
    let file_of = |slot: &Slot| Some(slot.home.as_ref()?.file()?.name.clone());
    let files = draft.all_slots().filter_map(|(path, _, slot)| Some((path, file_of(slot)?)));
    store.publish(files.collect())
}
