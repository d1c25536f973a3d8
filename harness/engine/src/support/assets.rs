//! The files that come with the command, and the cache that it keeps between runs.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use include_dir::{Dir, include_dir};
use itertools::Itertools;

use super::error::{Error, Result};

/// What `build.rs` has gathered.
static FILES: Dir<'_> = include_dir!("$OUT_DIR/assets");

fn cache() -> PathBuf {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user =
        || set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache"))).unwrap_or_else(env::temp_dir);
    let cache = set("OFFCHECK_CACHE").unwrap_or_else(|| user().join("offcheck"));
    std::path::absolute(&cache).unwrap_or(cache)
}

/// The cached folder of this name, which `fill` makes the first time. It appears whole or not at
/// all, so runs can share the cache.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let (cache, folder) = (cache(), cache().join(name));
    if !folder.is_dir() {
        let unusable = Error::io("use the cache (set OFFCHECK_CACHE to move it) at", &cache);
        fs::create_dir_all(&cache).map_err(&unusable)?;
        let draft = tempfile::tempdir_in(&cache).map_err(&unusable)?;
        fill(draft.path())?;
        // Losing the race to another run is as good as winning it.
        fs::rename(draft.path(), &folder)
            .or_else(|error| if folder.is_dir() { Ok(()) } else { Err(unusable(error)) })?;
    }
    Ok(folder)
}

fn unpacked() -> Result<PathBuf> {
    let name = concat!("assets-", env!("ASSETS_DIGEST"));
    cached(name, |folder| FILES.extract(folder).map_err(Error::io("write to", folder)))
}

fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap_or(Path::new(""))
}

/// A file or folder of the project, by its path in the checkout. A build without the `bundled`
/// feature uses the checkout itself, so that edits there need no rebuild.
pub fn path(relative: &str) -> Result<PathBuf> {
    Ok(if cfg!(feature = "bundled") { unpacked()?.join(relative) } else { checkout().join(relative) })
}

/// The libraries that have a built-in adapter: one for each package in `offcheck.adapters`.
pub fn built_in_libraries() -> Vec<String> {
    const ADAPTERS: &str = "harness/python/offcheck/adapters";
    let packages: Vec<PathBuf> = if cfg!(feature = "bundled") {
        let folders = FILES.get_dir(ADAPTERS).into_iter().flat_map(Dir::dirs).map(Dir::path);
        folders.filter(|it| FILES.contains(it.join("__init__.py"))).map(Path::to_owned).collect()
    } else {
        // If the build script listed these, each edit or first import of an adapter would cause a rebuild.
        let entries = fs::read_dir(checkout().join(ADAPTERS)).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).filter(|it| it.join("__init__.py").is_file()).collect()
    };
    packages.iter().sorted().filter_map(|it| Some(it.file_name()?.to_str()?.replace('_', "-"))).collect()
}

/// The library that injects disk faults into a worker.
pub fn disk_fault_library() -> Result<PathBuf> {
    Ok(unpacked()?.join("libdiskfault.so"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_built_in_libraries_are_those_that_have_known_failures() {
        let files =
            std::fs::read_dir(super::path("known").unwrap()).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> =
            files.filter_map(|file| Some(file.to_str()?.strip_suffix(".toml")?.to_owned())).collect();
        names.sort();
        assert!(!names.is_empty());
        assert_eq!(super::built_in_libraries(), names);
    }
}
