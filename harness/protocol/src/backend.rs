//! The trait that a Rust backend implements.

use std::{collections::BTreeMap, path::Path};

use crate::{Action, AddressReuse, Chosen, Declaration, Devices, Fault, Memory, Outcome, Snapshot, Value};

/// A fault of the backend's own code or of the machine. It ends the run, and is never a finding.
/// What the library under test gets wrong belongs in an [`Outcome`].
pub type BackendError = Box<dyn std::error::Error + Send + Sync>;

/// A library under test.
///
/// [`hello`](Self::hello) comes first, once. Each case is then a [`begin`](Self::begin), an
/// [`act`](Self::act) that builds model 0, and any number of actions, each followed by a
/// [`look`](Self::look). A case that nothing went wrong in closes with [`end`](Self::end).
/// Only declared operations and accepted features arrive.
pub trait Backend {
    /// Sets up the devices, and says what the backend offers and promises.
    ///
    /// Set [`Declaration::forks`] only if the process may fork afterwards: it has no other threads
    /// that it needs, and has not started real CUDA. [`serve`](crate::serve) then does the forking.
    fn hello(&mut self, devices: Devices) -> Result<Declaration, BackendError>;

    /// Starts a case, dropping whatever is left of an earlier one.
    fn begin(&mut self, reuse: AddressReuse) -> Result<(), BackendError>;

    /// Sets the options of the action that follows. Comes before each action, if the backend declares
    /// [`options`](Declaration::options).
    fn choose(&mut self, _options: &Chosen) -> Result<(), BackendError> {
        Err("a backend that declares options must implement `choose`".into())
    }

    /// Does one action to the model of this number. A panic counts as a crash of the library.
    fn act(&mut self, model: usize, action: &Action, fault: Option<Fault>) -> Result<Outcome, BackendError>;

    /// Describes every model, in order of their numbers.
    fn look(&mut self, values: bool) -> Result<Vec<Snapshot>, BackendError>;

    /// Drops all scopes, transactions and models, and reports what memory is still live.
    fn end(&mut self) -> Result<Option<Memory>, BackendError>;

    /// Opens the store that a killed process left in `folder`, and reads it under every name.
    /// Only called if the backend accepts [`Feature::Kill`](crate::Feature::Kill).
    fn reopen(&mut self, folder: &Path) -> Result<BTreeMap<String, Value>, String> {
        Err(format!("this backend has no durable store to open in {}", folder.display()))
    }
}
