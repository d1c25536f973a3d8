//! Why simulated devices could not be installed.

use std::io;
use std::path::PathBuf;

/// Simulated devices are unavailable. The message gives the cause and a way to go on without them.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot simulate CUDA devices: {kind}\n\
     To run offcheck without simulated devices, pass `--devices cpu`."
)]
pub struct Error {
    /// What went wrong.
    pub kind: ErrorKind,
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self { kind }
    }
}

/// The stage of installation that failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The program does not link libtorch, or the linker dropped it as unused.
    #[error("this process has not loaded libtorch_cpu.so")]
    NoLibtorch,
    /// The system refused a step on the way to the build.
    #[error("cannot {action}: {source}")]
    Io {
        /// What was attempted.
        action: &'static str,
        /// The system's answer.
        source: io::Error,
    },
    /// The build script failed, with this message.
    #[error("{0}")]
    Build(String),
    /// The native library could not be loaded, or lacks a function.
    #[error("cannot load {}: {reason}", path.display())]
    Load {
        /// The library.
        path: PathBuf,
        /// The dynamic loader's message.
        reason: String,
    },
    /// The native library refused the request or failed its self-test, with this message.
    #[error("{0}")]
    Refused(String),
}
