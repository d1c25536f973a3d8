//! Finding stored cases: those that a user names, and the corpus.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{
    case::Case,
    support::{
        assets,
        error::{Error, Result},
    },
};

/// The given files, and the `.toml` files below the given folders in order of their names.
fn case_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    fn below(folder: &Path, found: &mut Vec<PathBuf>) -> std::io::Result<()> {
        let mut entries = fs::read_dir(folder)?.collect::<std::io::Result<Vec<_>>>()?;
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            if entry.file_type()?.is_dir() {
                below(&entry.path(), found)?;
            } else if entry.path().extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
            {
                found.push(entry.path());
            }
        }
        Ok(())
    }
    let mut files = Vec::new();
    for path in paths {
        let before = files.len();
        if path.is_dir() {
            below(path, &mut files).map_err(|error| Error::Usage(format!("{}: {error}", path.display())))?;
        } else {
            files.push(path.clone());
        }
        if files.len() == before {
            return Err(Error::Usage(format!("{} holds no .toml case", path.display())));
        }
    }
    Ok(files)
}

/// Reads the given files, and those below the given folders.
pub fn read_all(paths: &[PathBuf]) -> Result<Vec<(PathBuf, Case)>> {
    case_files(paths)?.into_iter().map(|file| Ok(Case::read(&file).map(|case| (file, case))?)).collect()
}

/// The cases that come with offcheck.
pub fn corpus() -> Result<Vec<(PathBuf, Case)>> {
    let folder = assets::path("corpora")?;
    if fs::read_dir(&folder).ok().and_then(|mut entries| entries.next()).is_none() {
        return Ok(Vec::new());
    }
    read_all(&[folder])
}
