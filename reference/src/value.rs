//! A logical tensor, and the replicas that hold its bytes.
//!
//! Tied names share one [`Value`]. It owns no bytes: it only knows which [`Replica`]s are alive, and
//! hands out the existing one for a place before it makes another. So a tie is never in one place
//! twice, and memory and files are freed when their last holder lets go.

use std::{
    cell::{Cell, RefCell},
    rc::{Rc, Weak},
};

use tch::{Device, Kind, Tensor};

use crate::store::{Store, StoredFile};
use crate::{ErrorKind, Result};

/// What is known of a tensor without its value: the placeholder of an offloaded one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Meta {
    /// The element type.
    pub kind: Kind,
    /// The size of each dimension.
    pub shape: Vec<i64>,
    /// Whether the tensor is trainable. The flag is kept, but no gradients are computed.
    pub requires_grad: bool,
    /// Whether it is quantized or packed, so that its elements are not its weights.
    pub packed: bool,
}

impl Meta {
    /// The size of the value in bytes.
    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<i64>() as u64 * self.kind.elt_size_in_bytes() as u64
    }

    pub(crate) fn require_shape(&self, found: Vec<i64>) -> Result<()> {
        if found != self.shape {
            return Err(ErrorKind::WrongShape { expected: self.shape.clone(), found }.into());
        }
        Ok(())
    }
}

pub(crate) fn is_float(kind: Kind) -> bool {
    use Kind::*;
    matches!(kind, Half | BFloat16 | Float | Double)
        || matches!(kind, Float8e4m3fn | Float8e5m2 | Float8e4m3fnuz | Float8e5m2fnuz)
}

/// One copy of a value's bytes.
pub(crate) enum Replica {
    Memory(RefCell<Tensor>),
    File(StoredFile),
    /// Bytes that belong to a checkpoint or another model, and are read once to place the value.
    /// Those that need no cast come raw too, so that misaligned ones reach a store without a copy.
    Source(Box<dyn Fn() -> Result<Tensor>>, Option<Tensor>),
}

impl Replica {
    /// The bytes where they are, without a copy.
    pub fn tensor(&self) -> Result<Tensor> {
        match self {
            Self::Memory(tensor) => Ok(tensor.borrow().shallow_clone()),
            Self::File(file) => file.read(),
            Self::Source(read, _) => read(),
        }
    }

    pub fn file(&self) -> Option<&StoredFile> {
        if let Self::File(file) = self { Some(file) } else { None }
    }

    fn is_on(&self, device: Device) -> bool {
        matches!(self, Self::Memory(tensor) if tensor.borrow().device() == device)
    }
}

/// One logical tensor, however many names it has.
pub(crate) struct Value {
    pub meta: Meta,
    /// Counts writes, so that a rollback can tell whether it would undo another's.
    pub version: Cell<u64>,
    replicas: RefCell<Vec<Weak<Replica>>>,
}

impl Value {
    pub fn new(meta: Meta) -> Rc<Self> {
        Rc::new(Self { meta, version: Cell::new(0), replicas: RefCell::default() })
    }

    pub fn adopt(&self, replica: Replica) -> Rc<Replica> {
        let replica = Rc::new(replica);
        let mut replicas = self.replicas.borrow_mut();
        replicas.retain(|each| each.strong_count() > 0);
        replicas.push(Rc::downgrade(&replica));
        replica
    }

    fn find(&self, wanted: impl Fn(&Replica) -> bool) -> Option<Rc<Replica>> {
        self.replicas.borrow().iter().filter_map(Weak::upgrade).find(|replica| wanted(replica))
    }

    /// The bytes from any replica, without a copy. Host memory is the cheapest to read.
    pub fn read(&self) -> Result<Tensor> {
        let replica = self.find(|replica| replica.is_on(Device::Cpu)).or_else(|| self.find(|_| true));
        replica.ok_or(ErrorKind::NoBacking)?.tensor()
    }

    /// A copy of `tensor` in this value's dtype, which shares nothing with it.
    pub fn copy_of(&self, tensor: &Tensor, device: Device) -> Result<Tensor> {
        Ok(tensor.f_detach()?.f_to_device_(device, self.meta.kind, false, true)?)
    }

    pub fn detached(&self) -> Result<Tensor> {
        self.copy_of(&self.read()?, Device::Cpu)
    }

    /// The replica in the memory of `device`.
    pub fn on(&self, device: Device) -> Result<Rc<Replica>> {
        match self.find(|replica| replica.is_on(device)) {
            Some(replica) => Ok(replica),
            None => Ok(self.adopt(Replica::Memory(self.copy_of(&self.read()?, device)?.into()))),
        }
    }

    /// The replica in `store`.
    pub fn in_store(&self, store: &Rc<Store>) -> Result<Rc<Replica>> {
        if let Some(replica) = self.find(|replica| replica.file().is_some_and(|file| file.is_in(store))) {
            return Ok(replica);
        }
        let bytes = match self.find(|_| true).as_deref() {
            Some(Replica::Source(_, Some(raw))) => raw.shallow_clone(),
            _ => self.read()?,
        };
        Ok(self.adopt(Replica::File(store.add(&self.meta, &bytes)?)))
    }

    /// A replica that `device` can compute with. The CPU can use a mapped file as it is.
    pub fn load(&self, device: Device) -> Result<Rc<Replica>> {
        let mapped = || self.find(|replica| device == Device::Cpu && replica.file().is_some());
        self.find(|replica| replica.is_on(device)).or_else(mapped).map_or_else(|| self.on(device), Ok)
    }

    /// Overwrites every replica, or none.
    pub fn write(&self, new: &Tensor) -> Result<()> {
        self.meta.require_shape(new.size())?;
        let replicas: Vec<_> = self.replicas.borrow().iter().filter_map(Weak::upgrade).collect();
        if replicas.is_empty() {
            return Err(ErrorKind::NoBacking.into());
        }
        let new = self.copy_of(new, Device::Cpu)?;
        let mut staged = Vec::new();
        for replica in &replicas {
            if let Replica::Memory(tensor) = &**replica {
                staged.push((tensor, new.f_to_device(tensor.borrow().device())?));
            }
        }
        // A value has at most one file, and replacing it is the last step that can fail.
        if let Some(file) = replicas.iter().find_map(|replica| replica.file()) {
            file.replace(&self.meta, &new)?;
        }
        for (tensor, new) in staged {
            *tensor.borrow_mut() = new;
        }
        self.version.set(self.version.get() + 1);
        Ok(())
    }
}
