//! Adding and removing tensors, modules and wrappers, on plain and offloaded models alike.

use std::{any::Any, rc::Rc};

use crate::{ErrorKind, Id, Model, Module, Node, Result, Role, Slot, Tree, Weight, split};

impl Model {
    /// Registers a tensor, which is placed as its module's own target says.
    pub fn add_tensor(&mut self, path: &str, role: Role, weight: Weight) -> Result<()> {
        self.edit(path, |tree| {
            let (node, name) = tree.parent_mut(path)?;
            node.require_free(name)?;
            node.children.shift_remove(name);
            let slot = Slot::new(role, &weight, node.placement.place_for(role));
            node.slots.insert(name.to_owned(), Some(slot));
            Ok(())
        })
    }

    /// Binds one name to a new tensor, which rests as the old did. Its aliases keep the old one.
    pub fn replace_tensor(&mut self, path: &str, weight: Weight) -> Result<()> {
        let (_, old) = self.tree.slot(path)?;
        self.rebind(path, Some(Slot::new(old.role, &weight, old.place)))
    }

    /// Sets one name to `None`. Its aliases stay whole.
    pub fn set_none(&mut self, path: &str) -> Result<()> {
        self.rebind(path, None)
    }

    fn rebind(&mut self, path: &str, new: Option<Slot>) -> Result<()> {
        self.edit(path, |tree| {
            let (node, name) = tree.parent_mut(path)?;
            *node.slots.get_mut(name).ok_or(ErrorKind::NotFound("tensor"))? = new;
            Ok(())
        })
    }

    /// Deletes one name. Its aliases stay whole.
    pub fn delete_tensor(&mut self, path: &str) -> Result<()> {
        self.edit(path, |tree| {
            let (node, name) = tree.parent_mut(path)?;
            Ok(node.slots.shift_remove(name).map(drop).ok_or(ErrorKind::NotFound("tensor"))?)
        })
    }

    /// Registers a module as its parent's last child. It takes on the parent's placement.
    pub fn add_module(&mut self, path: &str, module: impl Into<Rc<Module>>) -> Result<()> {
        self.edit(path, |tree| {
            let (parent, name) = tree.parent_mut(path)?;
            parent.require_free(name)?;
            parent.slots.shift_remove(name);
            parent.children.shift_remove(name);
            let placement = parent.placement.inherited();
            let id = tree.import(path, &module.into(), placement)?;
            tree.link(path, id)
        })
    }

    /// Deletes one name of a module. Tensors that have other names stay whole.
    pub fn delete_module(&mut self, path: &str) -> Result<()> {
        self.edit(path, |tree| {
            let (parent, name) = tree.parent_mut(path)?;
            Ok(parent.children.shift_remove(name).map(drop).ok_or(ErrorKind::NotFound("module"))?)
        })
    }

    /// Puts a [wrapper](Module::wrapper) in a module's place, with the module as its child `name`.
    pub fn wrap(&mut self, path: &str, class: &str, name: &str) -> Result<()> {
        self.edit(path, |tree| {
            let inner = tree.find(path)?;
            let placement = tree[inner].placement.inherited();
            let wrapper = tree.import(path, &Module::wrapper(class).no_child(name), placement)?;
            tree[wrapper].children[name] = Some(inner);
            tree.link(path, wrapper)
        })
    }

    /// Takes out every wrapper, at any depth. What is inside keeps its hooks, ties and values.
    pub fn unwrap_all(&mut self) -> Result<()> {
        let wrapped = self.tree.clone();
        self.edit("", |tree| {
            tree.root = wrapped.unwrapped(tree.root);
            let children = tree.nodes.values_mut().flat_map(|node| node.children.values_mut().flatten());
            children.for_each(|child| *child = wrapped.unwrapped(*child));
            Ok(())
        })
    }

    /// Replaces the value that [`Module::config`] attached. Copies of the model keep theirs.
    pub fn set_config(&mut self, module: &str, config: impl Any) -> Result<()> {
        let id = self.tree.find(module)?;
        self.tree[id].body.config = Some(Rc::new(config));
        Ok(())
    }
}

impl Tree {
    /// The module inside any wrappers at `id`.
    fn unwrapped(&self, id: Id) -> Id {
        let inner = self[id].children().next().filter(|_| self[id].body.is_wrapper);
        inner.map_or(id, |(_, inner)| self.unwrapped(inner))
    }

    fn parent_mut<'a>(&mut self, path: &'a str) -> Result<(&mut Node, &'a str)> {
        let (parent, name) = split(path);
        let id = self.find(parent)?;
        Ok((&mut self[id], name))
    }

    fn link(&mut self, path: &str, id: Id) -> Result<()> {
        if path.is_empty() {
            self.root = id;
        } else {
            let (parent, name) = self.parent_mut(path)?;
            parent.children.insert(name.to_owned(), Some(id));
        }
        Ok(())
    }
}
