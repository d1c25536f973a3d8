//! What ends a command early, and the exit status of each ending.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    process::ExitCode,
};

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// 0: nothing new is violated.
    Clean = 0,
    /// 1: something is violated, or a known failure is stale.
    Violated = 1,
    /// 2: bad usage or input.
    Usage = 2,
    /// 3: a broken adapter or machine, an interrupted run, or one that exercised nothing.
    Error = 3,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

/// Why a command could not give a verdict.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or an input file is wrong.
    #[error("{0}")]
    Usage(String),
    /// A case file is wrong.
    #[error(transparent)]
    Case(#[from] CaseError),
    /// The backend or its adapter is broken. This is never a finding.
    #[error("{0}")]
    Backend(String),
    /// The machine failed us.
    #[error("cannot {action}: {source}")]
    Io {
        /// What was being done, and to which file.
        action: String,
        /// The cause.
        source: io::Error,
    },
    /// A signal asked us to stop.
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    /// The exit status that goes with it.
    pub fn exit(&self) -> Exit {
        match self {
            Self::Usage(_) | Self::Case(_) => Exit::Usage,
            Self::Backend(_) | Self::Io { .. } | Self::Interrupted => Exit::Error,
        }
    }

    /// For `map_err`: an error while doing `verb` to `path`.
    pub(crate) fn io<'a>(verb: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Self + 'a {
        move |source| Self::Io { action: format!("{verb} {}", path.display()), source }
    }
}

/// Why a text is not a case.
#[derive(Debug, thiserror::Error)]
pub struct CaseError {
    pub(crate) file: Option<PathBuf>,
    pub(crate) line: Option<usize>,
    pub(crate) message: String,
}

impl fmt::Display for CaseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{}:{line}: ", file.display())?,
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.message)
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Nothing if the backend broke, for work that the run can do without.
pub(crate) fn unless_broken<T>(ending: Result<T>) -> Result<Option<T>> {
    if matches!(ending, Err(Error::Backend(_))) { Ok(None) } else { ending.map(Some) }
}
