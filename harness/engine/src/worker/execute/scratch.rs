//! Telling a full disk from a library's bug.

use std::{io, path::Path};

use rustix::{fs::statvfs, io::Errno};

use super::{Failure, Trial};
use crate::support::error::{Error, Result};

/// Room for what a library writes besides tensors, and for so many files.
const SPARE: (u64, u64) = (1 << 20, 100);

/// Fails if a case broke something while `folder`, which still has its files, lacks the room that is `needed`.
pub fn check_room(folder: &Path, trial: &Trial, needed: impl Fn(&Failure) -> u64) -> Result<()> {
    let Some(failure) = trial.broken() else { return Ok(()) };
    let disk = statvfs(folder).map_err(|errno| Error::io("measure", folder)(errno.into()))?;
    // A file system without a limit gives a total of 0.
    let no_bytes = disk.f_blocks > 0 && disk.f_bavail * disk.f_frsize < needed(failure) + SPARE.0;
    let no_files = disk.f_files > 0 && disk.f_favail < SPARE.1;
    // A quota shows only in the error, and no fault of ours raises that one.
    let over_quota = failure.breaches.iter().any(|(_, mismatch)| {
        mismatch.observed.clone().free_text().is_some_and(|text| text.contains("Disk quota exceeded"))
    });
    let source = match () {
        () if over_quota => Errno::DQUOT,
        () if no_bytes || no_files => Errno::NOSPC,
        () => return Ok(()),
    };
    let action = format!("run cases in {} (free some space there, or set TMPDIR)", folder.display());
    Err(Error::Io { action, source: io::Error::from(source) })
}
