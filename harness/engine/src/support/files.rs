//! Writing files safely.

use std::{fs, io::Write, os::unix::fs::PermissionsExt, path::Path};

use super::error::{Error, Result};

/// Writes a file whole or not at all, so that a kill or a full disk leaves the old one.
pub fn write_whole(file: &Path, contents: &str) -> Result<()> {
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let write = || {
        fs::create_dir_all(folder)?;
        let mut draft =
            tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)?;
        draft.write_all(contents.as_bytes())?;
        draft.persist(file).map(drop).map_err(|error| error.error)
    };
    write().map_err(Error::io("write", file))
}
