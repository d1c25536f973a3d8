//! A correct offloader that needs no torch, since a worker that dies is started again many times.

use std::collections::BTreeMap;

use offcheck_protocol::{
    Action, BackendError, Declaration, Device, Feature, Operation, PROTOCOL, Rest, Role, Seen, Snapshot,
    Tier, Tree,
};

/// Keeps the tensors of one model as the bytes that it was given.
#[derive(Default)]
pub struct Shelf(BTreeMap<String, Seen>);

impl Shelf {
    pub fn declaration() -> Declaration {
        let mut declaration = Declaration::default();
        (declaration.protocol, declaration.name, declaration.version) =
            (PROTOCOL, "unruly".into(), "1".into());
        declaration.operations = vec![Operation::Build, Operation::Offload];
        declaration.rejects = vec![Feature::TwoModels];
        declaration.claims =
            ["same-state", "stays-meta.parameters", "accepts-valid"].map(String::from).into();
        declaration
    }

    pub fn act(&mut self, action: &Action) -> Result<(), BackendError> {
        match action {
            Action::Build { tree, .. } => {
                self.0.clear();
                self.store(tree, 0, "");
            }
            Action::Offload { to, .. } => {
                for seen in self.0.values_mut().filter(|seen| seen.role == Role::Parameter) {
                    (seen.device, seen.rest) = (None, if *to == Tier::Disk { Rest::Disk } else { Rest::Cpu });
                }
            }
            other => return Err(format!("{other:?} was not declared").into()),
        }
        Ok(())
    }

    pub fn look(&self) -> Snapshot {
        let mut snapshot = Snapshot::default();
        snapshot.tensors = self.0.clone();
        snapshot
    }

    fn store(&mut self, tree: &Tree, module: usize, prefix: &str) {
        for slot in &tree.modules[module].slots {
            let Some(tensor) = slot.tensor.map(|index| &tree.tensors[index]) else { continue };
            let mut seen = Seen::default();
            (seen.role, seen.device, seen.requires_grad) =
                (slot.role, Some(Device::Cpu), tensor.requires_grad);
            (seen.dtype, seen.shape) = (tensor.value.dtype, tensor.value.shape.clone());
            seen.value = Some(tensor.value.clone());
            self.0.insert(format!("{prefix}{}", slot.name), seen);
        }
        for child in &tree.modules[module].children {
            if let Some(index) = child.module {
                self.store(tree, index, &format!("{prefix}{}.", child.name));
            }
        }
    }
}
