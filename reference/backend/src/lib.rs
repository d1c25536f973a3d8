//! The reference library as an offcheck backend, through its public API alone.
//!
//! A backend that is wrong on purpose wraps [`ReferenceBackend`], and reaches the library with
//! [`model_mut`](ReferenceBackend::model_mut) and the functions in [`convert`].
#![deny(missing_docs)]
#![forbid(unsafe_code)]

mod act;
pub mod convert;
mod machine;
mod modules;
mod observe;
mod program;

use std::{collections::BTreeMap, path::Path, rc::Rc};

use offcheck_protocol::{
    Action, AddressReuse, Backend, BackendError, Declaration, Devices, Fault, FaultPoints, Feature,
    Invariant, Memory, Operation, Outcome, Snapshot, Status, Value,
};
use offcheck_reference::{Model, Transaction};
use strum::VariantArray;

use crate::{act::Failure, machine::Machine, program::Recorder};

/// Its models come from a tree alone, and their user cannot move a part, make a view, trace a graph or
/// change calls. Towers are for prefetching, which it does not do.
const NOT_ACCEPTED: [Feature; 7] = [
    Feature::Scattered,
    Feature::ViewTie,
    Feature::KeywordOnlyNode,
    Feature::MethodNode,
    Feature::Tower,
    Feature::ChangedCalls,
    Feature::LateTensor,
];
/// The steps that make those shapes.
const NOT_OFFERED: [Operation; 4] =
    [Operation::MoveModule, Operation::BindView, Operation::Retrace, Operation::SetCalls];

/// The reference. It offers every operation of a library, accepts nearly every feature and claims every invariant.
#[derive(Default)]
pub struct ReferenceBackend {
    machine: Machine,
    recorder: Rc<Recorder>,
    models: BTreeMap<usize, Model>,
    checkouts: BTreeMap<usize, Checkout>,
}

/// An open transaction, and the tensor that its caller was given.
struct Checkout {
    model: usize,
    transaction: Transaction,
    tensor: tch::Tensor,
}

impl ReferenceBackend {
    /// The model of this number, once it is built.
    pub fn model(&self, number: usize) -> Option<&Model> {
        self.models.get(&number)
    }

    /// The model of this number, to change behind the protocol's back.
    pub fn model_mut(&mut self, number: usize) -> Option<&mut Model> {
        self.models.get_mut(&number)
    }

    fn clear(&mut self) {
        self.checkouts.clear();
        self.models.clear();
    }
}

impl Backend for ReferenceBackend {
    fn hello(&mut self, devices: Devices) -> Result<Declaration, BackendError> {
        tch::set_num_threads(1);
        self.machine = Machine::start(devices)?;
        let mut declaration = Declaration::default();
        declaration.name = "reference".to_owned();
        declaration.version = env!("CARGO_PKG_VERSION").to_owned();
        declaration.torch = option_env!("LIBTORCH_VERSION").map(str::to_owned);
        declaration.accelerators = self.machine.accelerators;
        declaration.operations.extend(Operation::VARIANTS.iter().filter(|it| !NOT_OFFERED.contains(it)));
        let accepted = |it: &&Feature| it.is_opt_in() && !NOT_ACCEPTED.contains(it);
        declaration.accepts.extend(Feature::VARIANTS.iter().filter(accepted));
        declaration.claims = Invariant::VARIANTS.iter().map(Invariant::to_string).collect();
        declaration.forks = devices != Devices::Cuda;
        Ok(declaration)
    }

    fn begin(&mut self, reuse: AddressReuse) -> Result<(), BackendError> {
        self.clear();
        self.machine.begin_case(reuse);
        Ok(())
    }

    fn act(&mut self, model: usize, action: &Action, fault: Option<Fault>) -> Result<Outcome, BackendError> {
        let _no_grad = tch::no_grad_guard();
        self.machine.reset_peaks();
        // The only argument that can be on an accelerator, and so must not count as a fault point.
        let input = match action {
            Action::Forward { input, device } => {
                Some(convert::tensor(input)?.f_to_device(convert::device(*device))?)
            }
            _ => None,
        };
        let allocations_before = self.machine.arm(fault);
        self.recorder.arm(fault);
        let result = self.perform(model, action, input);
        let (allocations, out_of_memory) = self.machine.disarm();
        let (trace, forward_failed) = self.recorder.finish();

        let (status, answer) = match result {
            Ok(answer) => (Status::Done, answer),
            Err(Failure::Library(error)) => (observe::raised(&error), None),
            Err(Failure::Backend(error)) => return Err(error),
        };
        let mut outcome = Outcome::default();
        outcome.points =
            FaultPoints { allocations: allocations - allocations_before, forwards: trace.calls.len() as u64 };
        (outcome.status, outcome.answer, outcome.trace) = (status, answer, trace);
        (outcome.memory, outcome.fired) = (self.machine.memory(), out_of_memory || forward_failed);
        Ok(outcome)
    }

    fn look(&mut self, values: bool) -> Result<Vec<Snapshot>, BackendError> {
        self.models.values().map(|model| observe::snapshot(model, values)).collect()
    }

    fn end(&mut self) -> Result<Option<Memory>, BackendError> {
        self.clear();
        self.machine.reset_peaks();
        Ok(self.machine.memory())
    }

    fn reopen(&mut self, folder: &Path) -> Result<BTreeMap<String, Value>, String> {
        let stores = offcheck_reference::recover(folder).map_err(|error| error.to_string())?;
        let value = |(name, tensor)| Ok((name, convert::value(&tensor).map_err(|error| error.to_string())?));
        stores.into_iter().flatten().map(value).collect()
    }
}
