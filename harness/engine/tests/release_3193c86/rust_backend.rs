//! A user's Rust backend, which keeps each tensor as the bytes that it was given.

use std::collections::BTreeMap;

use offcheck::protocol::{
    Action, AddressReuse, Backend, BackendError, Declaration, Device, Devices, Fault, FaultPoints, Feature,
    Memory, Operation, Outcome, PROTOCOL, Rest, Role, Seen, Snapshot, Status, Trace, Tree,
};

#[derive(Default)]
struct Mine {
    tree: Option<Tree>,
    offloaded: bool,
}

impl Mine {
    fn describe(&self, tree: &Tree, index: usize, prefix: &str, into: &mut BTreeMap<String, Seen>) {
        for slot in &tree.modules[index].slots {
            let Some(tensor) = slot.tensor.map(|index| &tree.tensors[index]) else { continue };
            let away = self.offloaded && slot.role == Role::Parameter;
            let mut seen = Seen::default();
            seen.role = slot.role;
            seen.device = (!away).then_some(Device::Cpu);
            seen.dtype = tensor.value.dtype;
            seen.shape = tensor.value.shape.clone();
            seen.requires_grad = tensor.requires_grad;
            seen.rest = if away { Rest::Cpu } else { Rest::Resident };
            seen.value = Some(tensor.value.clone());
            into.insert(format!("{prefix}{}", slot.name), seen);
        }
        for child in &tree.modules[index].children {
            if let Some(index) = child.module {
                self.describe(tree, index, &format!("{prefix}{}.", child.name), into);
            }
        }
    }
}

impl Backend for Mine {
    fn hello(&mut self, _: Devices) -> Result<Declaration, BackendError> {
        let mut declaration = Declaration::default();
        declaration.protocol = PROTOCOL;
        declaration.name = "frozen-rust".into();
        declaration.version = "1".into();
        declaration.operations = vec![Operation::Build, Operation::Offload, Operation::Remove];
        declaration.rejects = vec![Feature::Disk, Feature::TwoModels];
        declaration.claims =
            ["same-state", "stays-meta.parameters", "accepts-valid"].map(String::from).into();
        Ok(declaration)
    }

    fn begin(&mut self, _: AddressReuse) -> Result<(), BackendError> {
        Ok(())
    }

    fn act(&mut self, _: usize, action: &Action, _: Option<Fault>) -> Result<Outcome, BackendError> {
        match action {
            Action::Build { tree, device: _ } => *self = Self { tree: Some(tree.clone()), offloaded: false },
            Action::Offload { module: _, to: _, device: _, layout: _ } => self.offloaded = true,
            Action::Remove => self.offloaded = false,
            other => return Err(format!("{other:?} was not declared").into()),
        }
        let mut outcome = Outcome::default();
        (outcome.status, outcome.trace) = (Status::Done, Trace::default());
        outcome.points = FaultPoints { allocations: 0, forwards: 0 };
        Ok(outcome)
    }

    fn look(&mut self, _: bool) -> Result<Vec<Snapshot>, BackendError> {
        let mut snapshot = Snapshot::default();
        self.describe(self.tree.as_ref().ok_or("nothing is built")?, 0, "", &mut snapshot.tensors);
        Ok(vec![snapshot])
    }

    fn end(&mut self) -> Result<Option<Memory>, BackendError> {
        Ok(None)
    }
}

offcheck::conformance!(Mine::default(), devices = [Cpu], search = |search| search.cases = Some(100));
