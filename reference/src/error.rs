//! What can go wrong, and to which tensor or module.

use std::{fmt, io, path::Path, path::PathBuf};

use tch::{Kind, TchError};

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A refusal or a failure. Either way, the call has changed nothing.
#[derive(Debug)]
pub struct Error {
    /// The dotted path of the tensor or module, if the error concerns one.
    pub path: Option<String>,
    /// What went wrong.
    pub kind: ErrorKind,
}

/// Why a call was refused, or how it failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A value does not have the shape of the tensor that it is for.
    #[error("the value has shape {found:?}, but the tensor has {expected:?}")]
    WrongShape {
        /// The tensor's shape.
        expected: Vec<i64>,
        /// The value's shape.
        found: Vec<i64>,
    },
    /// A result to commit is not floating point.
    #[error("the result is {0:?}, which is not floating point")]
    NotFloat(Kind),
    /// The parameter's elements are not its weights.
    #[error("the parameter is packed or quantized")]
    Packed,
    /// The name was rebound, deleted or set to `None` since check-out.
    #[error("the parameter was replaced or deleted since check-out")]
    Replaced,
    /// The change would write to a protected store.
    #[error("the store is read-only")]
    ReadOnly,
    /// A placeholder has no value behind it.
    #[error("the tensor is meta, and no store has its value")]
    NoBacking,
    /// Rolling back would undo a later write.
    #[error("the parameter was written again after this transaction's commit")]
    Superseded,
    /// A device map or a budget does not suit the model or the machine.
    #[error("invalid device map: {0}")]
    InvalidMap(String),
    /// The model has no such tensor, module or hook.
    #[error("no such {0}")]
    NotFound(&'static str),
    /// The call makes no sense as it was made.
    #[error("{0}")]
    Usage(&'static str),
    /// The store with this index has this format version, which a later release wrote.
    #[error("{file}: the store has format {1}, which is newer than this release reads", file = .0.display())]
    NewerFormat(PathBuf, u64),
    /// A file could not be read or written, or is malformed.
    #[error("{file}: {1}", file = .0.display())]
    File(PathBuf, #[source] io::Error),
    /// libtorch failed, as when a device is out of memory.
    #[error(transparent)]
    Torch(#[from] TchError),
    /// A forward or hook of the user's failed.
    #[error(transparent)]
    User(Box<dyn std::error::Error + Send + Sync>),
}

impl ErrorKind {
    pub(crate) fn at(self, path: &str) -> Error {
        Error { path: Some(path.to_owned()), kind: self }
    }
}

impl<K: Into<ErrorKind>> From<K> for Error {
    fn from(kind: K) -> Self {
        Self { path: None, kind: kind.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path.as_deref() {
            None => self.kind.fmt(f),
            Some("") => write!(f, "the root module: {}", self.kind),
            Some(path) => write!(f, "`{path}`: {}", self.kind),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.kind.source()
    }
}

/// Names the tensor or module that an error concerns, unless a deeper call has done so.
pub(crate) trait AtPath<T> {
    fn at(self, path: &str) -> Result<T>;
}

impl<T, E: Into<Error>> AtPath<T> for Result<T, E> {
    fn at(self, path: &str) -> Result<T> {
        self.map_err(Into::into)
            .map_err(|error| if error.path.is_some() { error } else { error.kind.at(path) })
    }
}

/// Names the file that an I/O or parsing error concerns.
pub(crate) trait InFile<T> {
    fn in_file(self, file: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> InFile<T> for Result<T, E> {
    fn in_file(self, file: &Path) -> Result<T> {
        self.map_err(|source| ErrorKind::File(file.to_owned(), source.into()).into())
    }
}

pub(crate) fn malformed(file: &Path, reason: impl fmt::Display) -> Error {
    let source = io::Error::new(io::ErrorKind::InvalidData, reason.to_string());
    ErrorKind::File(file.to_owned(), source).into()
}
