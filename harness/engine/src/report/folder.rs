//! The folder that a run writes to.

use std::{
    cell::RefCell,
    collections::HashSet,
    fs::{self, File},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{FlockOperation, flock},
    io::Errno,
};

use super::{FORMAT, Report, View, by_cause, junit};
use crate::support::{
    error::{Error, Result},
    files::{numbered, write_and_keep, write_whole},
};

const REPORT: &str = "report.json";
const JUNIT: &str = "junit.xml";
const SUMMARY: &str = "summary.md";
const PAGE: &str = "report.html";
pub const CERTIFICATE: &str = "certificate.json";
pub const READABLE_CERTIFICATE: &str = "certificate.md";

const REPORTS: [&str; 6] = [REPORT, JUNIT, SUMMARY, PAGE, CERTIFICATE, READABLE_CERTIFICATE];

/// No other run can have the folder while this lives.
pub struct OutFolder {
    pub path: PathBuf,
    lock: File,
    /// The files that are this run's own to replace.
    own: RefCell<HashSet<PathBuf>>,
}

impl OutFolder {
    /// The given folder, or by default one that another backend or seed does not share.
    pub fn create(given: Option<&Path>, backend: &str, suffix: &str) -> Result<Self> {
        let program = backend.trim_start_matches("cmd:").split(' ').next().unwrap_or_default();
        let last = program.rsplit('/').next().unwrap_or_default();
        let name = last.replace("==", "-").replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let out = given.map_or_else(|| Self::first_free(&format!("{name}-{suffix}")), Self::open)?;
        let folder = &out.path;
        let earlier = fs::read(folder.join(REPORT)).unwrap_or_default();
        let earlier: serde_json::Value = serde_json::from_slice(&earlier).unwrap_or_default();
        if let Some(name) = REPORTS.iter().find(|name| folder.join(name).exists())
            && !earlier["offcheck"].is_string()
        {
            return Err(Error::Usage(format!(
                "{} is not from a run of offcheck, which would replace it: give --out another folder",
                folder.join(name).display()
            )));
        }
        // If this run cannot even start, the report of an earlier one must not pass for its own.
        for name in REPORTS {
            // CI systems collect every `.xml`, so the old one must not keep that ending.
            let previous = format!("previous-{name}{}", if name == JUNIT { ".txt" } else { "" });
            let file = folder.join(name);
            if file.exists() && earlier["started"] == false {
                // It holds only an error, and must not push out the last report that has results.
                fs::remove_file(&file).map_err(Error::io("remove", &file))?;
            } else if file.exists() {
                fs::rename(&file, folder.join(previous)).map_err(Error::io("set aside", &file))?;
            }
        }
        Ok(out)
    }

    /// Takes a folder as it is, to add to a run that has ended.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::lock(folder)?.ok_or_else(|| {
            Error::Usage(format!("another run is writing to {}: give --out another folder", folder.display()))
        })
    }

    fn first_free(name: &str) -> Result<Self> {
        let mut locked =
            numbered(name).filter_map(|name| Self::lock(&Path::new("offcheck-out").join(name)).transpose());
        locked.next().expect("the numbers do not run out")
    }

    /// None if another run has it. A file system without locks cannot say.
    fn lock(folder: &Path) -> Result<Option<Self>> {
        let lock = fs::create_dir_all(folder).and_then(|()| File::open(folder)).map_err(|error| {
            Error::Usage(format!("cannot create the folder {}: {error}", folder.display()))
        })?;
        let taken = flock(&lock, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK);
        let own = RefCell::new(REPORTS.iter().map(PathBuf::from).collect());
        Ok((!taken).then(|| Self { path: folder.to_owned(), lock, own }))
    }

    /// A case or script that was there before this run may be a user's, or edited by one, so it is kept.
    pub fn write(&self, relative: &Path, contents: &str) -> Result<()> {
        let (file, first) = (self.path.join(relative), self.own.borrow_mut().insert(relative.to_owned()));
        if first { write_and_keep(&file, contents).map(drop) } else { write_whole(&file, contents) }
    }

    /// Writes the report in every format, so that they agree however the run ends.
    pub fn save(&self, report: &Report) -> Result<()> {
        let json = serde_json::to_string_pretty(report)
            .map_err(|error| Error::Usage(format!("cannot write the report: {error}")))?;
        self.write(Path::new(REPORT), &(json + "\n"))?;
        self.write(Path::new(JUNIT), &junit::render(report))?;
        let view = View::of(report);
        // Until then a finding may be one that is still being reduced.
        for group in by_cause(&report.findings).filter(|_| report.complete) {
            group[0]
                .bug_report()
                .into_iter()
                .try_for_each(|file| self.write(&file, &view.bug_report(group)))?;
        }
        self.write(Path::new(SUMMARY), &view.markdown())?;
        self.write(Path::new(PAGE), &view.page())
    }
}

impl Drop for OutFolder {
    fn drop(&mut self) {
        // Closing is not enough while another thread's child process is starting, with a copy of the file.
        let _ = flock(&self.lock, FlockOperation::Unlock);
    }
}

impl Report {
    /// Reads a `report.json`, or the one in a folder.
    pub fn read(path: &Path) -> Result<Self> {
        let file = if path.is_dir() { path.join(REPORT) } else { path.to_owned() };
        let wrong = |problem: String| Error::Usage(format!("{}: {problem}", file.display()));
        let text = fs::read(&file).map_err(|error| wrong(error.to_string()))?;
        let json: serde_json::Value =
            serde_json::from_slice(&text).map_err(|error| wrong(format!("not a report: {error}")))?;
        if let Some(format) = json["format"].as_u64().filter(|format| *format > u64::from(FORMAT)) {
            return Err(wrong(format!("format {format} is newer than this offcheck: upgrade offcheck")));
        }
        let report = serde_json::from_value(json).map_err(|error| wrong(format!("not a report: {error}")))?;
        Ok(Self { folder: file.parent().unwrap_or(Path::new("")).to_owned(), ..report })
    }
}
