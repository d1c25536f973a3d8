//! Scopes, which keep offloaded tensors loaded for longer than one call.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use crate::{AtPath, ErrorKind, Id, Model, Replica, Result, Tree, join};

/// What a scope holds. Scopes nest, and writes inside one reach both the store and the loaded copy.
#[derive(Clone, Copy, Debug)]
pub enum Scope<'a> {
    /// The module's own tensors, where it runs.
    Load(&'a str),
    /// Whatever forwards load, until the scope closes or the model's layout changes.
    KeepLoaded,
}

#[derive(Default)]
pub(crate) struct OpenScope {
    /// The module of a `Load` scope, and the path that it was opened by.
    module: Option<(Id, String)>,
    held: RefCell<HashMap<*const Replica, Rc<Replica>>>,
}

impl OpenScope {
    pub fn keep(&self, replicas: impl IntoIterator<Item = Rc<Replica>>) {
        self.held.borrow_mut().extend(replicas.into_iter().map(|replica| (Rc::as_ptr(&replica), replica)));
    }

    /// This scope as it is in `tree`, where its module may have other tensors, or be gone.
    pub fn restage(&self, tree: &Tree) -> Result<Self> {
        let scope = Self { module: self.module.clone(), ..Self::default() };
        if let Some((id, path)) = &self.module
            && let Some(node) = tree.nodes.get(id)
        {
            for (name, slot) in node.slots().filter(|(_, slot)| slot.is_offloaded() && slot.home.is_some()) {
                scope.keep([slot.value.load(node.placement.device).at(&join(path, name))?]);
            }
        }
        Ok(scope)
    }
}

impl Model {
    /// Runs `body` inside a scope, and closes it whether or not `body` returns an error.
    pub fn scoped<T>(&mut self, scope: Scope, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let depth = self.scopes.len();
        self.open_scope(scope)?;
        let result = body(self);
        self.scopes.truncate(depth);
        result
    }

    /// Opens a scope that lasts until [`close_scope`](Self::close_scope).
    pub fn open_scope(&mut self, scope: Scope) -> Result<()> {
        let mut open = OpenScope::default();
        if let Scope::Load(path) = scope {
            let id = self.tree.find(path)?;
            self.tree[id].slots().try_for_each(|(name, slot)| slot.home().map(drop).at(&join(path, name)))?;
            open.module = Some((id, path.to_owned()));
        }
        self.scopes.push(open.restage(&self.tree)?);
        Ok(())
    }

    /// Closes the innermost scope.
    pub fn close_scope(&mut self) -> Result<()> {
        Ok(self.scopes.pop().map(drop).ok_or(ErrorKind::Usage("no scope is open"))?)
    }

    /// The outermost scope that keeps what forwards load.
    pub(crate) fn keeper(&self) -> Option<&OpenScope> {
        self.scopes.iter().find(|scope| scope.module.is_none())
    }

    pub(crate) fn is_loaded(&self, id: Id) -> bool {
        self.scopes.iter().any(|scope| matches!(scope.module, Some((module, _)) if module == id))
    }
}
