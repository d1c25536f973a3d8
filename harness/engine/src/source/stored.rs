//! Finding stored cases: those that a user names, and the corpus.

use std::{
    fs,
    path::{Path, PathBuf},
};

use walkdir::{DirEntry, WalkDir};

use crate::{
    case::{Case, Tags},
    support::{
        assets,
        error::{Error, Result},
    },
};

pub struct Stored {
    pub file: PathBuf,
    pub case: Case,
    pub tags: Tags,
}

/// Reads the given files, and the `.toml` files below the given folders in order of their names.
pub fn read_all(paths: &[PathBuf]) -> Result<Vec<Stored>> {
    let mut files = Vec::new();
    for path in paths {
        files.extend(if path.is_dir() { cases_below(path)? } else { vec![path.clone()] });
    }
    files
        .into_iter()
        .map(|file| Ok(Case::read_with_tags(&file).map(|(case, tags)| Stored { file, case, tags })?))
        .collect()
}

fn cases_below(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = WalkDir::new(folder).sort_by_file_name().into_iter().collect::<Result<Vec<_>, _>>();
    let entries = entries.map_err(|error| Error::Usage(error.to_string()))?;
    let is_case = |path: &PathBuf| {
        !path.is_dir() && path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml"))
    };
    let files: Vec<_> = entries.into_iter().map(DirEntry::into_path).filter(is_case).collect();
    if files.is_empty() {
        Err(Error::Usage(format!("{} holds no .toml case", folder.display())))
    } else {
        Ok(files)
    }
}

/// The cases that come with offcheck, but for those of real models, which most backends cannot run.
pub fn corpus() -> Result<Vec<Stored>> {
    let folder = assets::path("corpora")?;
    if fs::read_dir(&folder).ok().and_then(|mut entries| entries.next()).is_none() {
        return Ok(Vec::new());
    }
    Ok(read_all(&[folder])?.into_iter().filter(|it| it.case.real.is_none()).collect())
}
