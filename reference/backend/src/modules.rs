//! Turning the protocol's tree into the library's modules.

use std::rc::Rc;

use offcheck_protocol::{BackendError, Kind, Tree};
use offcheck_reference::{Module, Weight};

use crate::{
    convert,
    program::{self, Recorder, Spec},
};

pub fn build(tree: &Tree, recorder: &Rc<Recorder>) -> Result<Rc<Module>, BackendError> {
    let weights = tree.tensors.iter().map(convert::weight).collect::<Result<_, _>>()?;
    let states = vec![State::Waiting; tree.modules.len()];
    Builder { tree, recorder, weights, states }.module(0)
}

#[derive(Clone)]
enum State {
    Waiting,
    Building,
    Built(Rc<Module>),
}

struct Builder<'a> {
    tree: &'a Tree,
    recorder: &'a Rc<Recorder>,
    weights: Vec<Weight>,
    states: Vec<State>,
}

impl Builder<'_> {
    fn module(&mut self, index: usize) -> Result<Rc<Module>, BackendError> {
        match self.states.get(index) {
            None => return Err(format!("the tree has no module {index}").into()),
            Some(State::Building) => return Err(format!("module {index} contains itself").into()),
            Some(State::Built(module)) => return Ok(module.clone()),
            Some(State::Waiting) => self.states[index] = State::Building,
        }
        let wanted = &self.tree.modules[index];
        let recorder = self.recorder.clone();
        let mut module = match wanted.kind {
            Kind::DataParallel | Kind::Compiled => Module::wrapper(&wanted.class),
            Kind::ModuleList | Kind::ModuleDict | Kind::ParameterList => Module::new(&wanted.class),
            _ => Module::new(&wanted.class).forward(move |call, args| program::run(call, args, &recorder)),
        };
        module = module.config(Spec::of(wanted));
        for slot in &wanted.slots {
            let weight = |index| self.weights.get(index).cloned().ok_or("a slot's tensor is not in the tree");
            module =
                module.tensor(&slot.name, convert::role(slot.role), slot.tensor.map(weight).transpose()?);
        }
        for child in &wanted.children {
            module = match child.module {
                Some(index) => module.child(&child.name, self.module(index)?),
                None => module.no_child(&child.name),
            };
        }
        let module = Rc::new(module);
        self.states[index] = State::Built(module.clone());
        Ok(module)
    }
}
