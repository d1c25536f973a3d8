//! The tensors of a model, listed so that a mutant can change the model while it goes through them.

use offcheck_reference::{Meta, Model, Place, Result, Role, Tier, Weight};
use tch::{Device, Tensor};

/// One slot that has a value. A module with two names is listed under its first.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub role: Role,
    pub place: Place,
    pub meta: Meta,
    /// Where its module runs.
    pub runs_on: Device,
    /// Equal for the slots of a tie.
    pub tie: *const Meta,
    /// Whether an earlier slot has the same tensor.
    pub is_alias: bool,
    slot: Slot,
}

/// The library has no ids, but each module owns its class name, so that name's address will do.
type Slot = (*const u8, String);

fn slot(model: &Model, name: &str) -> Option<Slot> {
    let (module, leaf) = split(name);
    Some((model.module(module).ok()?.class().as_ptr(), leaf.to_owned()))
}

/// A tensor's module, and its name there.
pub fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

/// Whether `name` is `module`, or below it.
pub fn within(name: &str, module: &str) -> bool {
    module.is_empty()
        || name.strip_prefix(module).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

pub fn entries(model: &Model) -> Vec<Entry> {
    let mut entries: Vec<Entry> = Vec::new();
    for tensor in model.tensors() {
        let (name, tie) = (tensor.path(), std::ptr::from_ref(tensor.meta()));
        if let (Some(place), Some(slot), Ok(module)) =
            (tensor.place(), slot(model, name), model.module(split(name).0))
            && entries.iter().all(|other| other.slot != slot)
        {
            entries.push(Entry {
                name: name.to_owned(),
                role: tensor.role(),
                place,
                meta: tensor.meta().clone(),
                runs_on: module.usable_device(),
                tie,
                is_alias: entries.iter().any(|other| other.tie == tie),
                slot,
            });
        }
    }
    entries
}

/// The entry for any name of a slot.
pub fn find(model: &Model, name: &str) -> Option<Entry> {
    let slot = slot(model, name)?;
    entries(model).into_iter().find(|entry| entry.slot == slot)
}

impl Entry {
    pub fn module(&self) -> &str {
        split(&self.name).0
    }

    pub fn is_parameter(&self) -> bool {
        self.role == Role::Parameter
    }

    pub fn is_offloaded(&self) -> bool {
        matches!(self.place, Place::Offloaded(_))
    }

    pub fn on_disk(&self) -> bool {
        self.place == Place::Offloaded(Tier::Disk)
    }

    pub fn on_accelerator(&self) -> bool {
        matches!(self.place, Place::Resident(Device::Cuda(_)))
    }

    /// Whether running its module copies it to an accelerator.
    pub fn is_streamed(&self) -> bool {
        self.is_offloaded() && self.runs_on != Device::Cpu
    }

    /// The other slots of its tie.
    pub fn aliases(&self, model: &Model) -> Vec<Self> {
        entries(model).into_iter().filter(|other| other.tie == self.tie && other.slot != self.slot).collect()
    }

    /// A copy of its value, on the CPU.
    pub fn read(&self, model: &Model) -> Result<Tensor> {
        model.tensor(&self.name)?.read()
    }

    /// Gives the slot a tensor of its own, with the flags of the old one.
    pub fn rebind(&self, model: &mut Model, value: Tensor) -> Result<()> {
        let weight = Weight::new(value).requires_grad(self.meta.requires_grad).packed(self.meta.packed);
        model.replace_tensor(&self.name, weight)
    }

    pub fn untie(&self, model: &mut Model) -> Result<()> {
        self.rebind(model, self.read(model)?)
    }
}
