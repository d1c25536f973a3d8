//! The files that come with the command, and the cache that it keeps between runs.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use super::error::{Error, Result};

// Defines `FILES`, the paths and contents of what is built in, and `DIGEST`, their hash.
include!(concat!(env!("OUT_DIR"), "/assets.rs"));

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
    cached(&format!("assets-{DIGEST}"), |folder| {
        FILES.iter().try_for_each(|(name, contents)| {
            let file = folder.join(name);
            fs::create_dir_all(file.parent().unwrap_or(folder))
                .and_then(|()| fs::write(&file, contents))
                .map_err(Error::io("write", &file))
        })
    })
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
    const ADAPTERS: &str = "harness/python/offcheck/adapters/";
    let mut folders: Vec<String> = if cfg!(feature = "bundled") {
        let folder = |file: &str| Some(file.strip_prefix(ADAPTERS)?.strip_suffix("/__init__.py")?.to_owned());
        FILES.iter().filter_map(|(file, _)| folder(file)).filter(|name| !name.contains('/')).collect()
    } else {
        // If the build script listed these, each edit or first import of an adapter would cause a rebuild.
        let entries = fs::read_dir(checkout().join(ADAPTERS)).into_iter().flatten().flatten();
        let packages = entries.filter(|entry| entry.path().join("__init__.py").is_file());
        packages.map(|entry| entry.file_name().display().to_string()).collect()
    };
    folders.sort();
    folders.iter().map(|name| name.replace('_', "-")).collect()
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
