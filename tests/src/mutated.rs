//! The reference with a mutant between it and the wire.

use std::{collections::BTreeMap, path::Path};

use offcheck_protocol::{
    Action, AddressReuse, Backend, BackendError, Declaration, Devices, Fault, Memory, Outcome, Snapshot,
    Status, Value,
};
use offcheck_reference_backend::ReferenceBackend;

use crate::{
    Mutant,
    turn::{Notes, Turn},
};

/// A backend that has one mutant's bug.
pub struct Mutated {
    mutant: &'static Mutant,
    reference: ReferenceBackend,
    notes: Notes,
}

impl Mutated {
    /// The reference, with this bug.
    pub fn new(mutant: &'static Mutant) -> Self {
        Self { mutant, reference: ReferenceBackend::default(), notes: Notes::default() }
    }

    /// The reference counted memory before the mutant was done, so it is asked again.
    fn recount(&mut self, during: Option<Memory>) -> Result<Option<Memory>, BackendError> {
        let harmless = Action::IsOffloaded { module: String::new() };
        let mut memory = self.reference.act(0, &harmless, None)?.memory;
        if let (Some(now), Some(during)) = (&mut memory, during) {
            let pairs = now.devices.iter_mut().zip(during.devices).chain(now.host.as_mut().zip(during.host));
            pairs.for_each(|(now, during)| now.peak = now.peak.max(during.peak));
        }
        Ok(memory)
    }
}

impl Backend for Mutated {
    fn hello(&mut self, devices: Devices) -> Result<Declaration, BackendError> {
        Ok(Declaration { name: self.mutant.name.to_owned(), ..self.reference.hello(devices)? })
    }

    fn begin(&mut self, reuse: AddressReuse) -> Result<(), BackendError> {
        self.notes = Notes::default();
        self.reference.begin(reuse)
    }

    fn act(&mut self, model: usize, action: &Action, fault: Option<Fault>) -> Result<Outcome, BackendError> {
        let _no_grad = tch::no_grad_guard();
        let mut outcome =
            Turn::new(&mut self.reference, &mut self.notes, model, action, fault).play(self.mutant.act)?;
        outcome.memory = self.recount(outcome.memory.take())?;
        if outcome.status == Status::Done {
            self.notes.history.push((model, action.clone()));
        }
        Ok(outcome)
    }

    fn look(&mut self, values: bool) -> Result<Vec<Snapshot>, BackendError> {
        self.reference.look(values)
    }

    fn end(&mut self) -> Result<Option<Memory>, BackendError> {
        self.notes = Notes::default();
        self.reference.end()
    }

    fn reopen(&mut self, folder: &Path) -> Result<BTreeMap<String, Value>, String> {
        self.reference.reopen(folder)
    }
}
