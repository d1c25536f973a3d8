//! Looking at a model without changing it.

use std::any::Any;

use tch::{Device, Tensor};

use crate::{AtPath, Hook, Id, Meta, Model, Place, Result, Role, Slot, Tree};

/// A module of a model.
#[derive(Clone, Copy)]
pub struct ModuleRef<'a> {
    pub(crate) tree: &'a Tree,
    pub(crate) id: Id,
}

/// One name of a tensor of a model.
pub struct TensorRef<'a> {
    model: &'a Model,
    path: String,
    owner: Id,
    slot: &'a Slot,
}

impl Model {
    /// The module at a path.
    pub fn module(&self, path: &str) -> Result<ModuleRef<'_>> {
        Ok(ModuleRef { tree: &self.tree, id: self.tree.find(path)? })
    }

    /// Every module under each of its paths, parents first.
    pub fn modules(&self) -> impl Iterator<Item = (String, ModuleRef<'_>)> {
        let tree = &self.tree;
        tree.walk_from("", tree.root).into_iter().map(move |(path, id)| (path, ModuleRef { tree, id }))
    }

    /// The tensor at a path.
    pub fn tensor(&self, path: &str) -> Result<TensorRef<'_>> {
        let (owner, slot) = self.tree.slot(path)?;
        Ok(TensorRef { model: self, path: path.to_owned(), owner, slot })
    }

    /// Every name of every tensor.
    pub fn tensors(&self) -> impl Iterator<Item = TensorRef<'_>> {
        self.tree.all_slots().map(|(path, owner, slot)| TensorRef { model: self, path, owner, slot })
    }
}

impl<'a> ModuleRef<'a> {
    /// Its class.
    pub fn class(self) -> &'a str {
        &self.tree[self.id].body.class
    }

    /// The value that the user attached, if it is a `T`.
    pub fn config<T: Any>(self) -> Option<&'a T> {
        self.tree[self.id].body.config.as_deref()?.downcast_ref()
    }

    /// Its children that are not `None`, in order.
    pub fn children(self) -> impl Iterator<Item = (&'a str, Self)> {
        self.tree[self.id].children().map(move |(name, id)| (name, Self { id, ..self }))
    }

    /// The module at a path below it.
    pub fn get(self, path: &str) -> Option<Self> {
        Some(Self { id: self.tree.descend(self.id, path)?, ..self })
    }

    /// Where it runs, which is known even while its tensors are placeholders.
    pub fn usable_device(self) -> Device {
        self.tree[self.id].placement.device
    }

    /// Whether any tensor of its own is offloaded.
    pub fn is_offloaded(self) -> bool {
        self.tree[self.id].slots().any(|(_, slot)| slot.is_offloaded())
    }

    /// The library's hook on it, if it has one.
    pub fn hook(self) -> Option<Hook> {
        self.tree[self.id].placement.hook
    }
}

impl TensorRef<'_> {
    /// Its dotted path.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// How it is registered.
    pub fn role(&self) -> Role {
        self.slot.role
    }

    /// Its dtype, shape and flags.
    pub fn meta(&self) -> &Meta {
        &self.slot.value.meta
    }

    /// Where its value rests, unless it has none.
    pub fn place(&self) -> Option<Place> {
        self.slot.home.as_ref().map(|_| self.slot.place)
    }

    /// What is in the slot, not a copy: the resident tensor, or the one that a
    /// [`Scope::Load`](crate::Scope::Load) has loaded. Nothing for a placeholder.
    pub fn in_slot(&self) -> Result<Option<Tensor>> {
        let replica = match &self.slot.home {
            Some(home) if !self.slot.is_offloaded() => home.clone(),
            Some(_) if self.model.is_loaded(self.owner) => {
                self.slot.value.load(self.model.tree[self.owner].placement.device).at(&self.path)?
            }
            _ => return Ok(None),
        };
        replica.tensor().map(Some).at(&self.path)
    }

    /// Its value where this name rests, which is a copy only if it must be cast. Do not write to it.
    pub fn peek(&self) -> Result<Tensor> {
        let tensor = self.slot.home().and_then(|home| home.tensor());
        tensor.and_then(|tensor| Ok(tensor.f_to_kind(self.meta().kind)?)).at(&self.path)
    }

    /// A copy on the CPU of its value, read from where this name rests.
    pub fn read(&self) -> Result<Tensor> {
        let tensor = self.slot.home().and_then(|home| home.tensor());
        tensor.and_then(|tensor| self.slot.value.copy_of(&tensor, Device::Cpu)).at(&self.path)
    }
}
