//! The plain script that shows a finding without offcheck.

use super::cause::Cause;
use crate::{error::Result, worker::Worker};

/// For each cause, the text of a script that has been run and has shown it, if one can be made.
pub fn write_and_check(_worker: &Worker, causes: &[&Cause]) -> Result<Vec<Option<String>>> {
    Ok(vec![None; causes.len()])
}
