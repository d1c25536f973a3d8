//! A command's work, which leaves a report even if it ends in an error.

use std::path::{Path, PathBuf};

use offcheck_protocol::Devices;

use super::{OutFolder, Report};
use crate::support::error::{Error, Result};

pub struct Attempt {
    /// What is known before the backend starts.
    pub unstarted: Report,
    given: Option<PathBuf>,
    taken: Option<PathBuf>,
}

impl Attempt {
    /// `out` is the folder that the user gave.
    pub fn new(backend: &str, devices: Devices, out: Option<&Path>) -> Self {
        Self { unstarted: Report::unstarted(backend, devices), given: out.map(Path::to_owned), taken: None }
    }

    /// The folder to write to. `suffix` ends its name, unless the user gave one.
    pub fn folder(&mut self, suffix: &str) -> Result<OutFolder> {
        let out = OutFolder::create(self.given.as_deref(), &self.unstarted.backend, suffix)?;
        self.taken = Some(out.path.clone());
        Ok(out)
    }

    pub fn make<T>(mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // If the folder cannot be written either, the first error is still the one to tell.
        work(&mut self).inspect_err(|error| drop(self.record(error)))
    }

    fn record(mut self, error: &Error) -> Result<()> {
        let out = match (&self.taken, &self.given) {
            (Some(folder), _) => OutFolder::open(folder)?,
            (None, Some(_)) => self.folder("")?,
            // Nothing is waiting to read it, and a typo should not leave a folder behind.
            (None, None) => return Ok(()),
        };
        // Any earlier run's report has been set aside, so one that is there is this run's own.
        let mut report = Report::read(&out.path).unwrap_or(self.unstarted);
        report.complete = false;
        report.errors.extend((!matches!(error, Error::Interrupted)).then(|| error.to_string()));
        out.save(&report)
    }
}
