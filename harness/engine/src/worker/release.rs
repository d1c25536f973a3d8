//! Installs a release of a library into the cache, with what it needs and the user's Python lacks.

pub mod apart;
mod installer;

use std::{
    collections::BTreeSet,
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::{Path, PathBuf},
};

use itertools::Itertools;
use parking_lot::Mutex;

pub use installer::{Installer, pip};

use super::python;
use crate::support::{
    assets,
    error::{Error, Result},
    program,
    version::{in_range, is_plain},
};

/// The libraries that may get dependencies, each with the names that a default search needs of it, and those that
/// real models need. A release that gives them with the user's packages is tested with those packages,
/// whatever its metadata says.
const TRIALS: [(&str, &str, &str); 3] = [
    ("transformers", "PreTrainedModel", "PreTrainedModel"),
    ("peft", "PeftModel", "PeftModel"),
    ("diffusers", "ModelMixin, DiffusionPipeline", "StableDiffusionPipeline"),
];

/// What releases need beyond what their metadata requires: the library, its versions, a package that it
/// imports if that is installed, and the requirement that then holds.
const UNSTATED: [(&str, &str, &str, &str); 4] = [
    ("peft", "<0.18", "transformers", "transformers<5"),
    ("diffusers", "<0.37", "transformers", "transformers<5"),
    // Its models cannot be imported beside a torchao that has dropped the old tensor classes.
    ("diffusers", "<0.37", "torchao", "torchao<0.15"),
    // Both have to accept the same huggingface_hub.
    ("diffusers", "*", "transformers", "transformers"),
];

/// The list of packages that `offcheck/worker/hiding.py` hides from a release, in a folder of that release.
const HIDDEN: &str = "offcheck-hidden.txt";

/// Installs one release into the cache, without its dependencies.
pub fn install_release(python: &Path, library: &str, version: &str) -> Result<PathBuf> {
    if !library.starts_with(|c: char| c.is_ascii_alphanumeric()) || library.contains(['/', ' ', '@']) {
        return Err(Error::Usage(format!("`{library}` is not the name of a package")));
    }
    if !is_plain(version) {
        return Err(Error::Usage(format!("`{version}` is not a version: write {library}==1.2.3")));
    }
    let library = apart::project(library);
    assets::cached(&format!("{library}-{version}"), |folder| {
        eprintln!("Installing {library} {version} into the cache");
        let mut releases = vec![format!("{library}=={version}")];
        // These import pkg_resources, which later releases of setuptools lack.
        if library == "accelerate" && (16..=20).any(|minor| version.starts_with(&format!("0.{minor}."))) {
            releases.push("setuptools==80.9.0".into());
        }
        Installer::of(python).install(&releases, folder, &format!("{library} {version}"))
    })
}

/// The folders to import a release from: its own, and then one with its dependencies and the list of what to hide
/// from it, if it needs either.
pub fn with_dependencies(
    python: &Path,
    library: &str,
    version: &str,
    own: PathBuf,
    real_models: bool,
) -> Result<Vec<PathBuf>> {
    let (library, apart) = (apart::library(library), apart::find(library));
    let (trial, may_get_more) = &trial(library, real_models);
    let installed = Installer::of(python).installed()?;
    // Without torch no worker starts, and the worker says so.
    let Some(torch) = installed.lines().find(|line| line.starts_with("torch==")) else {
        return Ok(vec![own]);
    };
    let wanted =
        apart.map_or_else(|| Ok(requirements(library, version, &installed)), |it| it.requirements(&own))?;
    // What is missing depends on the environment, and several may share the cache.
    let digest =
        BuildHasherDefault::<DefaultHasher>::new().hash_one((python, &installed, &own, trial, &wanted));
    let folder = assets::cached(&format!("{library}-{version}-needs-{digest:016x}"), |folder| {
        let folders = [own.clone(), folder.to_owned()];
        // What these import is compiled once, for all later runs.
        let run = |arguments: &[&str]| {
            program::run(
                python::command(python, &folders)?
                    .env_remove("PYTHONDONTWRITEBYTECODE")
                    .arg("-P")
                    .args(arguments),
            )
        };
        if apart.is_none() && run(&["-c", trial])?.status.success() {
            return Ok(());
        }
        // What it gets may not change torch.
        let plan = Vec::from_iter([torch].into_iter().chain(wanted.iter().map(String::as_str)));
        let what = format!("the dependencies of {library} {version}");
        let mut missing =
            if *may_get_more || apart.is_some() { Installer::of(python).plan(&plan, &what)? } else { vec![] };
        let is_library = |(name, _): (&str, &str)| name.eq_ignore_ascii_case(library);
        missing.retain(|line| !line.split_once("==").is_some_and(is_library));
        if !missing.is_empty() {
            eprintln!("Installing {what} into the cache: {}", missing.join(", "));
            match apart {
                Some(_) => Installer::of(python).unpack(&missing, folder, &what)?,
                None => Installer::of(python).install(&missing, folder, &what)?,
            }
        }
        let hidden = run(&["-m", "offcheck.worker.hiding", apart::project(library), trial])?.stdout;
        let file = folder.join(HIDDEN);
        if hidden.is_empty() { Ok(()) } else { fs::write(&file, hidden).map_err(Error::io("write", &file)) }
    })?;
    if let Ok(hidden) = fs::read_to_string(folder.join(HIDDEN)) {
        let hidden = hidden.lines().join(" and ");
        say_once(format!(
            "{library} {version} does not import beside your {hidden}, so it is tested without"
        ));
    }
    let holds_any = fs::read_dir(&folder).map_err(Error::io("read", &folder))?.next().is_some();
    Ok([own].into_iter().chain(holds_any.then_some(folder)).collect())
}

/// `installed` has a line `NAME==VERSION` for each package.
fn requirements(library: &str, version: &str, installed: &str) -> Vec<String> {
    let mut wanted = vec![format!("{library}=={version}")];
    for (name, range, imported, requirement) in UNSTATED {
        let is_installed = installed.lines().any(|line| line.split("==").next() == Some(imported));
        if name.eq_ignore_ascii_case(library) && in_range(version, range) == Ok(true) && is_installed {
            wanted.push(requirement.to_owned());
        }
    }
    wanted
}

/// The Python that works if a release can start, and whether the library may get dependencies.
fn trial(library: &str, real_models: bool) -> (String, bool) {
    let library = library.to_lowercase().replace('_', "-");
    let is_built_in = assets::built_in_libraries().contains(&library);
    let package = if is_built_in { "offcheck.adapters." } else { "" };
    let mut code = format!("import {package}{}", library.replace('-', "_"));
    let listed = TRIALS.iter().find(|(name, ..)| *name == library);
    if let Some((_, for_trees, for_models)) = listed {
        code += &format!("; from {library} import {}", if real_models { for_models } else { for_trees });
    }
    (code, listed.is_some())
}

/// A run can ask for the same release several times.
fn say_once(note: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(note.clone()) {
        eprintln!("{note}");
    }
}

#[cfg(test)]
mod tests {
    use super::requirements;

    #[test]
    fn an_unstated_requirement_holds_for_its_releases_and_only_beside_its_package() {
        let installed = "torchao==0.17.0\ntransformers==5.27.1\n";
        assert_eq!(requirements("peft", "0.17.1", installed), ["peft==0.17.1", "transformers<5"]);
        assert_eq!(requirements("peft", "0.18.0", installed), ["peft==0.18.0"]);
        assert_eq!(requirements("diffusers", "0.36.0", "torchao==0.17.0\n")[1], "torchao<0.15");
        assert_eq!(requirements("diffusers", "0.36.0", "torchao-data==1\n"), ["diffusers==0.36.0"]);
    }
}
