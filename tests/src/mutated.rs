//! The reference with mutants between it and the wire.

use std::{collections::BTreeMap, path::Path};

use offcheck_protocol::{
    Action, AddressReuse, Backend, BackendError, Declaration, Devices, Fault, Feature, Memory, Outcome,
    Snapshot, Value,
};
use offcheck_reference_backend::ReferenceBackend;

use crate::{
    Mutant,
    turn::{self, Act, Notes},
};

/// Features that a mutant accepts only if it needs them, so that no other can be what catches it.
const LATER: [Feature; 6] = [
    Feature::ManyDevices,
    Feature::DeviceGap,
    Feature::AbsentKey,
    Feature::PartElsewhere,
    Feature::EmptyParameterList,
    Feature::GraphTwice,
];

/// A backend that has the bugs of some mutants.
pub struct Mutated {
    name: String,
    reference: ReferenceBackend,
    /// The features of [`LATER`] that it does not accept.
    withheld: Vec<Feature>,
    bugs: Vec<(Act, Notes)>,
}

impl Mutated {
    /// The reference, with these bugs.
    pub fn new(mutants: &[&Mutant]) -> Self {
        Self {
            name: mutants.iter().map(|mutant| mutant.name).collect::<Vec<_>>().join("+"),
            reference: ReferenceBackend::default(),
            withheld: LATER
                .into_iter()
                .filter(|it| mutants.iter().all(|mutant| mutant.needs != Some(*it)))
                .collect(),
            bugs: mutants.iter().map(|mutant| (mutant.act, Notes::default())).collect(),
        }
    }

    /// The same bugs, without the features that they need to show.
    pub fn hidden(self) -> Self {
        Self { withheld: LATER.to_vec(), ..self }
    }

    fn forget(&mut self) {
        self.bugs.iter_mut().for_each(|(_, notes)| *notes = Notes::default());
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
        let mut declaration = self.reference.hello(devices)?;
        declaration.accepts.retain(|feature| !self.withheld.contains(feature));
        declaration.rejects.extend(self.withheld.iter().filter(|feature| !feature.is_opt_in()));
        declaration.name.clone_from(&self.name);
        Ok(declaration)
    }

    fn begin(&mut self, reuse: AddressReuse) -> Result<(), BackendError> {
        self.forget();
        self.reference.begin(reuse)
    }

    fn act(&mut self, model: usize, action: &Action, fault: Option<Fault>) -> Result<Outcome, BackendError> {
        let _no_grad = tch::no_grad_guard();
        let mut outcome = turn::play(&mut self.reference, &mut self.bugs, model, action, fault)?;
        outcome.memory = self.recount(outcome.memory.take())?;
        Ok(outcome)
    }

    fn look(&mut self, values: bool) -> Result<Vec<Snapshot>, BackendError> {
        self.reference.look(values)
    }

    fn end(&mut self) -> Result<Option<Memory>, BackendError> {
        self.forget();
        self.reference.end()
    }

    fn reopen(&mut self, folder: &Path) -> Result<BTreeMap<String, Value>, String> {
        self.reference.reopen(folder)
    }
}
