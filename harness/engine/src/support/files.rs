//! Writing files safely.

use std::{
    fs,
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use super::error::{Error, Result};

/// Writes a file whole or not at all, so that a kill or a full disk leaves the old one. That one's mode
/// stays, and so does a link to it.
pub fn write_whole(file: &Path, contents: &str) -> Result<()> {
    let target = file.canonicalize().unwrap_or_else(|_| file.to_owned());
    let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let write = || {
        fs::create_dir_all(folder)?;
        let mut draft =
            tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)?;
        draft.write_all(contents.as_bytes())?;
        if let Ok(old) = target.metadata() {
            draft.as_file().set_permissions(old.permissions())?;
        }
        draft.persist(&target).map(drop).map_err(|error| error.error)
    };
    write().map_err(Error::io("write", file))
}

/// Writes a file that may be a user's. Other contents that it had are kept in a copy, which is returned.
pub fn write_and_keep(file: &Path, contents: &str) -> Result<Option<PathBuf>> {
    let differs = file.exists() && fs::read(file).map_err(Error::io("read", file))? != contents.as_bytes();
    let beside = |ending: &str| PathBuf::from([file.as_os_str(), ending.as_ref()].join(".".as_ref()));
    let copy =
        differs.then(|| beside(&unused("previous", |ending| beside(ending).symlink_metadata().is_ok())));
    if let Some(copy) = &copy {
        fs::copy(file, copy).map_err(Error::io("set aside", file))?;
    }
    write_whole(file, contents).map(|()| copy)
}

/// `name`, `name-2`, `name-3` and so on.
pub fn numbered(name: &str) -> impl Iterator<Item = String> {
    [name.to_owned()].into_iter().chain((2..).map(move |number: u64| format!("{name}-{number}")))
}

/// The first of those that is free.
pub fn unused(name: &str, taken: impl Fn(&str) -> bool) -> String {
    numbered(name).find(|name| !taken(name)).expect("the numbers do not run out")
}
