//! Surgery on a logical tensor, wherever it rests and however many names it has.

use std::rc::Rc;

use tch::Tensor;

use crate::value::is_float;
use crate::{AtPath, ErrorKind, Model, Result, Role, Tree, Value};

/// An edit of one parameter, from check-out to commit and perhaps rollback. It takes no lock: of
/// two commits, the later wins. It stays valid for as long as its name is bound to that parameter.
pub struct Transaction {
    path: String,
    value: Rc<Value>,
    /// What the commit overwrote, and the version that it made.
    undo: Option<(Tensor, u64)>,
}

impl Transaction {
    fn require_bound(&self, tree: &Tree) -> Result<()> {
        match tree.slot_below(tree.root, &self.path) {
            Some((_, slot)) if Rc::ptr_eq(&slot.value, &self.value) => Ok(()),
            _ => Err(ErrorKind::Replaced.at(&self.path)),
        }
    }
}

impl Model {
    /// Starts a transaction on a floating-point parameter, and gives a copy of its value on the CPU.
    pub fn checkout(&self, path: &str) -> Result<(Transaction, Tensor)> {
        let (_, slot) = self.tree.slot(path)?;
        if slot.role != Role::Parameter {
            return Err(ErrorKind::Usage("a buffer cannot be checked out: update it instead").at(path));
        }
        if slot.value.meta.packed || !is_float(slot.value.meta.kind) {
            return Err(ErrorKind::Packed.at(path));
        }
        let transaction = Transaction { path: path.to_owned(), value: slot.value.clone(), undo: None };
        Ok((transaction, slot.value.detached().at(path)?))
    }

    /// Writes a copy of `result` to every name of the parameter, cast to its dtype.
    pub fn commit(&mut self, transaction: &mut Transaction, result: &Tensor) -> Result<()> {
        transaction.require_bound(&self.tree)?;
        let Transaction { path, value, undo } = transaction;
        let kind = result.f_kind().at(path)?;
        if !is_float(kind) {
            return Err(ErrorKind::NotFloat(kind).at(path));
        }
        let before = value.detached().at(path)?;
        self.write(value, result).at(path)?;
        *undo = Some((before, value.version.get()));
        Ok(())
    }

    /// Restores what the transaction's last commit overwrote. Does nothing without a commit, or a
    /// second time. Refused after any later write to the parameter.
    pub fn rollback(&mut self, transaction: &mut Transaction) -> Result<()> {
        let Some((before, version)) = &transaction.undo else { return Ok(()) };
        transaction.require_bound(&self.tree)?;
        if transaction.value.version.get() != *version {
            return Err(ErrorKind::Superseded.at(&transaction.path));
        }
        self.write(&transaction.value, before).at(&transaction.path)?;
        transaction.undo = None;
        Ok(())
    }

    /// Overwrites a parameter or buffer of any dtype under all its names, with no way back.
    pub fn update(&mut self, path: &str, new: &Tensor) -> Result<()> {
        self.write(&self.tree.slot(path)?.1.value, new).at(path)
    }

    fn write(&self, value: &Rc<Value>, new: &Tensor) -> Result<()> {
        if self.protected.contains(&Rc::as_ptr(value)) {
            Err(ErrorKind::ReadOnly.into())
        } else {
            value.write(new)
        }
    }

    /// Checks, before a pass of surgery, that every parameter has a value and a store that takes writes.
    pub fn validate(&self) -> Result<()> {
        let parameters = || self.tree.all_slots().filter(|(_, _, slot)| slot.role == Role::Parameter);
        for (path, _, slot) in parameters() {
            if slot.home().at(&path)?.file().is_some_and(|file| !file.exists()) {
                return Err(ErrorKind::NoBacking.at(&path));
            }
        }
        match parameters().find(|(_, _, slot)| self.protected.contains(&Rc::as_ptr(&slot.value))) {
            Some((path, ..)) => Err(ErrorKind::ReadOnly.at(&path)),
            None => Ok(()),
        }
    }

    /// Makes the stores read-only, and so fixes the model's structure, until it is next dispatched.
    pub fn protect(&mut self) {
        let stored = self.tree.all_slots().filter(|(_, _, slot)| slot.is_offloaded());
        self.protected = stored.map(|(_, _, slot)| Rc::as_ptr(&slot.value)).collect();
    }

    /// Drops a tensor's value under all its names, and leaves placeholders with nothing behind them.
    pub fn discard(&mut self, path: &str) -> Result<()> {
        let value = self.tree.slot(path)?.1.value.clone();
        self.edit(path, |tree| {
            let aliases = tree.all_slots_mut().filter(|slot| Rc::ptr_eq(&slot.value, &value));
            aliases.for_each(|slot| slot.home = None);
            Ok(())
        })
    }
}
