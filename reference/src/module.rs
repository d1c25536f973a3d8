//! The description of a module tree, from which a model is built.

use std::{any::Any, rc::Rc};

use tch::{Kind, Tensor};

use crate::{Arg, Args, Call, ErrorKind, Meta, Result};

/// How a tensor is registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A parameter.
    Parameter,
    /// A buffer that checkpoints hold.
    Buffer,
    /// A buffer that checkpoints leave out. It is never offloaded.
    NonPersistent,
}

/// A tensor to register. Registering clones of one weight in a tree ties them.
#[derive(Clone, Debug)]
pub struct Weight {
    pub(crate) meta: Meta,
    /// Its address is the weight's identity, with or without a value.
    pub(crate) value: Rc<Option<Tensor>>,
}

impl Weight {
    /// A weight with this value, which is not copied unless it has to move.
    pub fn new(tensor: Tensor) -> Self {
        let weight = Self::meta(tensor.kind(), &tensor.size()).requires_grad(tensor.requires_grad());
        Self { value: Rc::new(Some(tensor.detach())), ..weight }
    }

    /// A placeholder with no value, for a skeleton that a checkpoint will fill.
    pub fn meta(kind: Kind, shape: &[i64]) -> Self {
        let meta = Meta { kind, shape: shape.to_vec(), requires_grad: false, packed: false };
        Self { meta, value: Rc::new(None) }
    }

    /// Sets the `requires_grad` that the model reports for it.
    pub fn requires_grad(mut self, requires_grad: bool) -> Self {
        self.meta.requires_grad = requires_grad;
        self
    }

    /// Marks it as quantized or packed, so that it cannot be checked out.
    pub fn packed(mut self, packed: bool) -> Self {
        self.meta.packed = packed;
        self
    }
}

type Forward = Rc<dyn Fn(&Call, Args) -> Result<Arg>>;
pub(crate) type UserHook = (String, Rc<dyn Fn(Args) -> Result<Args>>);

/// All of a module but its tensors, its children and their placement.
#[derive(Clone, Default)]
pub(crate) struct Body {
    pub class: String,
    pub forward: Option<Forward>,
    pub config: Option<Rc<dyn Any>>,
    pub is_wrapper: bool,
    pub hooks_before: Vec<UserHook>,
    pub hooks_after: Vec<UserHook>,
}

/// A module to build. Adding one `Rc<Module>` twice gives one module two names.
pub struct Module {
    pub(crate) body: Body,
    pub(crate) tensors: Vec<(String, Role, Option<Weight>)>,
    pub(crate) children: Vec<(String, Option<Rc<Module>>)>,
}

impl Module {
    /// An empty module. Layouts and plans select modules by their class.
    pub fn new(class: &str) -> Self {
        let body = Body { class: class.to_owned(), ..Body::default() };
        Self { body, tensors: Vec::new(), children: Vec::new() }
    }

    /// A module that hands its arguments to its first child, and that unwrapping takes out.
    pub fn wrapper(class: &str) -> Self {
        let mut module = Self::new(class).forward(|call, args| {
            let (inner, _) = call.module().children().next().ok_or(ErrorKind::NotFound("wrapped module"))?;
            call.child(inner, args)
        });
        module.body.is_wrapper = true;
        module
    }

    /// Adds a parameter.
    pub fn parameter(self, name: &str, weight: Weight) -> Self {
        self.tensor(name, Role::Parameter, Some(weight))
    }

    /// Adds a tensor in any role, or a slot that is `None`.
    pub fn tensor(mut self, name: &str, role: Role, weight: Option<Weight>) -> Self {
        self.tensors.push((name.to_owned(), role, weight));
        self
    }

    /// Adds a child.
    pub fn child(mut self, name: &str, module: impl Into<Rc<Self>>) -> Self {
        self.children.push((name.to_owned(), Some(module.into())));
        self
    }

    /// Adds a child that is `None`.
    pub fn no_child(mut self, name: &str) -> Self {
        self.children.push((name.to_owned(), None));
        self
    }

    /// Sets what calling the module does. Without one, it is a container that cannot be called.
    pub fn forward(mut self, forward: impl Fn(&Call, Args) -> Result<Arg> + 'static) -> Self {
        self.body.forward = Some(Rc::new(forward));
        self
    }

    /// Attaches a value of the user's, to be read with [`ModuleRef::config`](crate::ModuleRef::config).
    pub fn config(mut self, config: impl Any) -> Self {
        self.body.config = Some(Rc::new(config));
        self
    }
}
