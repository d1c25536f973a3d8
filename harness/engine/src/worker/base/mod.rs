//! From the name of a baseline to the command that starts its worker.

pub mod cargo;
pub mod git;
mod origin;
#[cfg(test)]
mod tests;

use std::{
    fs,
    path::{Path, PathBuf},
};

use git::Commit;
use offcheck_protocol::Devices;
pub use origin::Origin;

use super::{
    Launch,
    release::{Installer, apart, install_release, with_dependencies},
};
use crate::support::{
    assets,
    error::{Error, Result},
    version::is_plain,
};

/// A baseline's code.
pub struct Source {
    pub launch: Launch,
    /// The folders that hold its packages, and those of the code under test.
    pub folders: Vec<PathBuf>,
    pub tested: Vec<PathBuf>,
    /// The commit that `git:REF` stood for.
    pub commit: Option<String>,
}

impl Source {
    pub fn new(
        launch: &Launch,
        name: &str,
        adapter: &Path,
        folders: Vec<PathBuf>,
        origin: &Origin,
    ) -> Result<Self> {
        let tested = origin.code.iter().filter_map(|code| code.parent()).map(Path::to_owned).collect();
        Ok(Self { launch: launch.redirected(name, adapter, &folders)?, folders, tested, commit: None })
    }
}

/// The backend of `launch`, as it is in `base`.
pub fn resolve(base: &str, launch: &Launch, devices: Devices) -> Result<Source> {
    if base.starts_with("cmd:") {
        let launch = Launch::resolve(base, None)?;
        return Ok(Source { launch, folders: Vec::new(), tested: Vec::new(), commit: None });
    }
    let (Some(python), Some(adapter)) = (&launch.python, launch.adapter()) else {
        let advice = "build the older program, and name it with --baseline cmd:PROGRAM";
        return Err(Error::Usage(format!("offcheck cannot build {} from source: {advice}", launch.name)));
    };
    let release = release_in(base, adapter)?;
    let origin = Origin::of(launch, adapter, devices)?;
    let tracked = origin.built_from.as_ref().or(origin.code.first());
    let commit =
        tracked.zip(base.strip_prefix("git:")).map(|(code, name)| Commit::copy(code, name)).transpose()?;
    let folders = match (release, tracked.zip(commit.as_ref())) {
        (Some((library, version)), _) => release_folders(python, &origin, library, version, launch)?,
        (_, Some((tracked, commit))) => folders_at(commit, tracked, base, python, &origin)?,
        _ if base.starts_with("git:") => Vec::new(),
        _ => folders_in(Path::new(base), &origin)?,
    };
    // If the baseline lacked it, the code under test would run on both sides, and nothing would be new.
    let older = |code: &Path| {
        let name = code.file_name()?;
        let holds = |place: &PathBuf| place.is_file() || place.join("__init__.py").is_file();
        folders.iter().map(|folder| folder.join(name)).find(holds)
    };
    let missing = |code: &Path| {
        let name = code.file_name().unwrap_or_default().display();
        Error::Usage(format!("the baseline {base} does not hold `{name}`, the code under test"))
    };
    let mut adapter = PathBuf::from(adapter);
    match origin.code.first() {
        None => return Err(Error::Backend(format!("{} cannot import {}", python.display(), launch.name))),
        Some(package) if origin.is_package => drop(older(package).ok_or_else(|| missing(package))?),
        Some(_) if origin.code.iter().all(|code| older(code).is_none()) => return Err(missing(&adapter)),
        Some(_) => adapter = older(&adapter).unwrap_or(adapter),
    }
    let launch = if release.is_some() { &launch.without_release()? } else { launch };
    Ok(Source {
        commit: commit.map(|commit| commit.id),
        ..Source::new(launch, base, &adapter, folders, &origin)?
    })
}

/// Refuses, before anything is fetched or started, a release that the adapter cannot drive.
pub fn check(base: &str, launch: &Launch) -> Result<()> {
    let Some(adapter) = launch.adapter().filter(|_| !base.starts_with("cmd:")) else { return Ok(()) };
    let Some((library, version)) = release_in(base, adapter)? else { return Ok(()) };
    super::range::check_named(launch.bare_command(), adapter, library, version)
}

/// The library and the version, if `base` names a release.
fn release_in<'a>(base: &'a str, adapter: &'a str) -> Result<Option<(&'a str, &'a str)>> {
    match base.split_once("==") {
        _ if base.starts_with("git:") || Path::new(base).exists() => Ok(None),
        Some((library, version)) => Ok(Some((library.trim(), version.trim()))),
        None if is_plain(base) && !adapter.ends_with(".py") => Ok(Some((adapter, base))),
        None => {
            let forms =
                "a release such as NAME==1.2.3, a folder that holds the package, git:REF or cmd:PROGRAM";
            Err(Error::Usage(format!("there is no baseline `{base}`. A baseline is {forms}.")))
        }
    }
}

/// The folders of a release and of its dependencies. What is not at hand is installed.
pub fn release_folders(
    python: &Path,
    origin: &Origin,
    library: &str,
    version: &str,
    tested: &Launch,
) -> Result<Vec<PathBuf>> {
    let at_hand = origin.installed(version).filter(|_| {
        origin
            .code
            .iter()
            .any(|code| code.ends_with(apart::project(library).to_lowercase().replace('-', "_")))
    });
    let own =
        at_hand.map_or_else(|| install_release(python, library, version), |folder| Ok(folder.to_owned()))?;
    with_dependencies(python, library, version, own, tested.real_models)
}

/// Users name the folder above the package, its project, or the package itself.
fn folders_in(base: &Path, origin: &Origin) -> Result<Vec<PathBuf>> {
    let base = base.canonicalize().map_err(Error::io("read", base))?;
    let is_itself = base.is_file() || origin.code.iter().any(|code| code.file_name() == base.file_name());
    let above = base.parent().filter(|_| is_itself && (base.is_file() || base.join("__init__.py").is_file()));
    let folders = above.map_or_else(|| vec![base.clone(), base.join("src")], |above| vec![above.to_owned()]);
    if origin.code.iter().all(|code| folders.iter().any(|folder| code.parent() == Some(folder))) {
        let problem =
            "is the code under test, so no failure could be new. Name a copy from before the change";
        return Err(Error::Usage(format!("the baseline {} {problem}", base.display())));
    }
    Ok(folders)
}

/// `tracked` is where the code under test is in the checkout.
fn folders_at(
    commit: &Commit,
    tracked: &Path,
    base: &str,
    python: &Path,
    origin: &Origin,
) -> Result<Vec<PathBuf>> {
    let place = commit.place_of(tracked).unwrap_or_default();
    let mut above = place.ancestors().take_while(|folder| folder.starts_with(&commit.tree));
    let unbuilt = origin.code.iter().filter_map(|code| commit.place_of(code.parent()?));
    let Some(project) = above.find(|folder| origin.is_package && is_project(folder)) else {
        return Ok(unbuilt.collect());
    };
    let name = project.strip_prefix(&commit.tree).unwrap_or(project).to_string_lossy().replace('/', "-");
    let built = assets::cached(&format!("built-{}-{name}", commit.key), |folder| {
        eprintln!("Building {base} into the cache");
        Installer::of(python).install(&[project], folder, base)
    })?;
    // The code under test may be a part of the project that its wheel leaves out.
    Ok([built].into_iter().chain(unbuilt).collect())
}

/// Whether it can be built. A `pyproject.toml` may hold no more than the settings of tools.
fn is_project(folder: &Path) -> bool {
    let text = fs::read_to_string(folder.join("pyproject.toml")).unwrap_or_default();
    let table: toml::Table = text.parse().unwrap_or_default();
    folder.join("setup.py").is_file() || table.contains_key("project") || table.contains_key("build-system")
}
