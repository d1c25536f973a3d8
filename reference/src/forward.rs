//! Running a model: hooks, loading, and moving arguments between devices.

use std::{cell::RefCell, rc::Rc};

use tch::{Device, Tensor};

use crate::module::UserHook;
use crate::{Arg, Args, AtPath, ErrorKind, Hook, Id, Model, ModuleRef, Replica, Result, Slot, join};

/// When a forward loads offloaded tensors. Either way, they are let go when the module returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scheme {
    /// Before the module's forward, by its [`Hook`].
    #[default]
    BeforeForward,
    /// When the module's forward reads them.
    OnRead,
}

/// Where a hook of the user's goes in a module's chain, which has the offloading hook in its middle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Before all that are there. It sees the arguments where the caller had them.
    First,
    /// After all that are there. It sees the arguments where the module runs.
    Last,
}

type Held = RefCell<Vec<Rc<Replica>>>;

/// One running module: its forward's way to its tensors and children.
pub struct Call<'a> {
    model: &'a Model,
    id: Id,
    path: String,
    /// What was loaded for this call.
    held: &'a Held,
    /// Whether `held` is shared by the whole forward, as a scope wants it all kept.
    keeps: bool,
}

impl Model {
    /// Calls the root module. A hooked model takes its arguments on any device.
    pub fn forward(&self, args: impl Into<Args>) -> Result<Arg> {
        let (held, keeper) = (Held::default(), self.keeper());
        let (id, keeps) = (self.tree.root, keeper.is_some());
        let call = Call { model: self, id, path: String::new(), held: &held, keeps };
        let output = call.run(args.into()).at("")?;
        if let Some(scope) = keeper {
            scope.keep(held.take());
        }
        Ok(output)
    }

    /// The scheme in use.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// Switches to another scheme. Nothing moves.
    pub fn convert(&mut self, scheme: Scheme) {
        self.scheme = scheme;
    }

    /// Adds a hook that rewrites a module's arguments. It outlasts any change of offloading.
    pub fn add_hook(
        &mut self,
        module: &str,
        name: &str,
        order: Order,
        hook: impl Fn(Args) -> Result<Args> + 'static,
    ) -> Result<()> {
        let id = self.tree.find(module)?;
        let (body, hook): (_, UserHook) = (&mut self.tree[id].body, (name.to_owned(), Rc::new(hook)));
        match order {
            Order::First => body.hooks_before.insert(0, hook),
            Order::Last => body.hooks_after.push(hook),
        }
        Ok(())
    }

    /// Removes the module's first hook of this name.
    pub fn remove_hook(&mut self, module: &str, name: &str) -> Result<()> {
        let id = self.tree.find(module)?;
        let body = &mut self.tree[id].body;
        for hooks in [&mut body.hooks_before, &mut body.hooks_after] {
            if let Some(index) = hooks.iter().position(|(each, _)| each == name) {
                hooks.remove(index);
                return Ok(());
            }
        }
        Err(ErrorKind::NotFound("hook").at(module))
    }
}

impl<'a> Call<'a> {
    /// The module that is running.
    pub fn module(&self) -> ModuleRef<'a> {
        ModuleRef { tree: &self.model.tree, id: self.id }
    }

    /// A tensor of this module, or of one below it, on the device where its owner runs.
    /// Do not write to it in place: that would reach one replica only.
    pub fn tensor(&self, path: &str) -> Result<Tensor> {
        self.optional(path)?.ok_or_else(|| ErrorKind::NotFound("tensor").at(&join(&self.path, path)))
    }

    /// As [`tensor`](Self::tensor), for one that may be missing or `None`.
    pub fn optional(&self, path: &str) -> Result<Option<Tensor>> {
        let Some((owner, slot)) = self.model.tree.slot_below(self.id, path) else { return Ok(None) };
        self.load(owner, slot).and_then(|replica| replica.tensor()).map(Some).at(&join(&self.path, path))
    }

    /// Calls a module below this one, by its relative path.
    pub fn child(&self, path: &str, args: impl Into<Args>) -> Result<Arg> {
        let (id, path) = (self.model.tree.descend(self.id, path), join(&self.path, path));
        let id = id.ok_or_else(|| ErrorKind::NotFound("module").at(&path))?;
        let own = Held::default();
        let call = Call { id, path, held: if self.keeps { self.held } else { &own }, ..*self };
        call.run(args.into()).at(&call.path)
    }

    /// Calls a free function, which has no module to hook. In a hooked model, it gets its arguments
    /// on the first accelerator among them. The caller's tensors stay where they are.
    pub fn function(&self, args: Args, function: impl FnOnce(Args) -> Result<Arg>) -> Result<Arg> {
        match args.tensors().into_iter().map(Tensor::device).find(|device| *device != Device::Cpu) {
            Some(device) if self.model.tree.hooked => function(args.moved_to(device)?),
            _ => function(args),
        }
    }

    fn run(&self, args: Args) -> Result<Arg> {
        let node = &self.model.tree[self.id];
        let forward = node.body.forward.as_ref().ok_or(ErrorKind::Usage("the module has no forward"))?;
        let chain = |hooks: &[UserHook], args| hooks.iter().try_fold(args, |args, (_, hook)| hook(args));
        let mut args = chain(&node.body.hooks_before, args)?;
        if self.model.tree.hooked {
            self.preload()?;
            args = args.moved_to(node.placement.device)?;
        }
        forward(self, chain(&node.body.hooks_after, args)?)
    }

    /// Under an ancestor's hook this finds everything loaded, and costs a look-up.
    fn preload(&self) -> Result<()> {
        let tree = &self.model.tree;
        let modules = match tree[self.id].placement.hook {
            None => Vec::new(),
            Some(Hook::Own) => vec![(self.path.clone(), self.id)],
            Some(Hook::Subtree) => tree.walk_from(&self.path, self.id),
        };
        for (path, id) in modules {
            for (name, slot) in tree[id].slots().filter(|(_, slot)| slot.is_offloaded()) {
                // Both schemes refuse a lost value here, so that converting changes no outcome.
                let ready = match self.model.scheme {
                    Scheme::BeforeForward => self.load(id, slot).map(drop),
                    Scheme::OnRead => slot.home().map(drop),
                };
                ready.at(&join(&path, name))?;
            }
        }
        Ok(())
    }

    fn load(&self, owner: Id, slot: &Slot) -> Result<Rc<Replica>> {
        let replica = slot.value.load(self.model.tree[owner].placement.device)?;
        self.held.borrow_mut().push(replica.clone());
        Ok(replica)
    }
}
