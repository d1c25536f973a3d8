//! Steers the injector that `diskfault.c` puts in a worker.

use std::{
    fs::{self, File},
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    case::FaultKind,
    support::{
        assets,
        error::{Error, Result},
    },
};

/// The injector's `struct Control`: mode, point to fail, points counted and whether it fired, as
/// native 64-bit integers, and then the folder to watch.
const FIELDS: usize = 4;
const PATH_MAX: usize = 4096;

pub struct DiskFaults {
    control: File,
    path: PathBuf,
}

/// What happened while the injector was armed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub points: u64,
    pub fired: bool,
}

impl DiskFaults {
    /// Keeps its control file in `scratch`, and watches `watched`.
    pub fn new(scratch: &Path, watched: &Path) -> Result<Self> {
        let path = scratch.join("faults");
        let mut contents = [&[0; 8 * FIELDS], watched.as_os_str().as_bytes()].concat();
        contents.resize(8 * FIELDS + PATH_MAX, 0);
        let opened =
            fs::write(&path, contents).and_then(|()| File::options().read(true).write(true).open(&path));
        Ok(Self { control: opened.map_err(Error::io("write", &path))?, path })
    }

    pub fn load_into(&self, worker: &mut Command) -> Result<()> {
        let mut preload = assets::disk_fault_library()?.into_os_string();
        if let Some(others) = std::env::var_os("LD_PRELOAD") {
            preload.push(":");
            preload.push(others);
        }
        worker.env("LD_PRELOAD", preload).env("OFFCHECK_DISK_FAULTS", &self.path);
        Ok(())
    }

    /// Starts counting points, and fails the one at `at`. Returns whether this is a disk fault.
    pub fn arm(&self, kind: FaultKind, at: Option<u64>) -> Result<bool> {
        let mode = match kind {
            FaultKind::DiskFull => 1,
            FaultKind::ShortWrite => 2,
            FaultKind::Kill => 3,
            FaultKind::OutOfMemory | FaultKind::Forward => return Ok(false),
        };
        self.set([mode, at.unwrap_or(u64::MAX), 0, 0]).map(|()| true)
    }

    pub fn disarm(&self) -> Result<Tally> {
        let mut bytes = [0; 8 * FIELDS];
        self.control.read_exact_at(&mut bytes, 0).map_err(Error::io("read", &self.path))?;
        let field = |index: usize| u64::from_ne_bytes(bytes.as_chunks().0[index]);
        self.set([0; FIELDS])?;
        Ok(Tally { points: field(2), fired: field(3) != 0 })
    }

    fn set(&self, fields: [u64; FIELDS]) -> Result<()> {
        self.control
            .write_all_at(fields.map(u64::to_ne_bytes).as_flattened(), 0)
            .map_err(Error::io("write", &self.path))
    }
}
