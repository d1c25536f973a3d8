//! Steers the injector that `diskfault.c` puts in a worker.

use std::{
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::FileExt},
    },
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

/// The injector's `struct Control`: mode, point to fail, points counted, whether it fired and whether it
/// has seen any call, as native 64-bit integers, and then the folder to watch. After that come whether to
/// note the files that are read, their number, and the inode and size of each.
const FIELDS: usize = 5;
const PATH_MAX: usize = 4096;
const READS_AT: usize = 8 * FIELDS + PATH_MAX;
const READS: usize = 2 + 2 * 256;

pub struct DiskFaults {
    control: File,
    path: PathBuf,
    /// The injector's library, held open for workers to load.
    library: File,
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
        contents.resize(READS_AT + 8 * READS, 0);
        let opened =
            fs::write(&path, contents).and_then(|()| File::options().read(true).write(true).open(&path));
        let injector = assets::disk_fault_library()?;
        let library = File::open(&injector).map_err(Error::io("read", &injector))?;
        Ok(Self { control: opened.map_err(Error::io("write", &path))?, path, library })
    }

    pub fn load_into(&self, worker: &mut Command) -> Result<()> {
        // LD_PRELOAD cannot quote a space or a colon, and the library's own path may have either.
        let this_process =
            fs::canonicalize("/proc/self").map_err(Error::io("read", Path::new("/proc/self")))?;
        let mut preload = this_process.join(format!("fd/{}", self.library.as_raw_fd())).into_os_string();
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
        self.set(0, [mode, at.unwrap_or(u64::MAX), 0, 0]).map(|()| true)
    }

    pub fn disarm(&self) -> Result<Tally> {
        let [_, _, points, fired, heard] = self.get::<FIELDS>(0)?;
        if heard == 0 {
            let source = std::io::Error::other(
                "the worker's calls do not reach the library in LD_PRELOAD. Link it dynamically and pass its \
                 environment on, or take `write-fault` and `kill` out of what it accepts",
            );
            return Err(Error::Io { action: "inject disk faults".into(), source });
        }
        self.set(0, [0; FIELDS - 1])?;
        Ok(Tally { points, fired: fired != 0 })
    }

    pub fn watch_reads(&self) -> Result<()> {
        self.set(READS_AT, [1, 0])
    }

    /// The sizes of the files that were opened since, unless the worker's calls do not reach the injector.
    pub fn files_read(&self) -> Result<Option<Vec<u64>>> {
        let ([.., heard], [_, count, files @ ..]) = (self.get::<FIELDS>(0)?, self.get::<READS>(READS_AT)?);
        self.set(READS_AT, [0])?;
        Ok((heard != 0).then(|| files.chunks(2).take(count as usize).map(|file| file[1]).collect()))
    }

    fn get<const N: usize>(&self, at: usize) -> Result<[u64; N]> {
        let mut bytes = [[0; 8]; N];
        self.control
            .read_exact_at(bytes.as_flattened_mut(), at as u64)
            .map_err(Error::io("read", &self.path))?;
        Ok(bytes.map(u64::from_ne_bytes))
    }

    fn set<const N: usize>(&self, at: usize, fields: [u64; N]) -> Result<()> {
        self.control
            .write_all_at(fields.map(u64::to_ne_bytes).as_flattened(), at as u64)
            .map_err(Error::io("write", &self.path))
    }
}
