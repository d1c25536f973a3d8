//! Installs a release of a library into the cache, with what it needs and the user's Python lacks.

mod installer;

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

pub use installer::{Installer, pip};

use crate::support::{
    assets,
    error::{Error, Result},
    interrupt,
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
const UNSTATED: [(&str, &str, &str, &str); 5] = [
    ("peft", "<0.18", "transformers", "transformers<5"),
    ("diffusers", "<0.37", "transformers", "transformers<5"),
    // Its models cannot be imported beside a torchao that has dropped the old tensor classes.
    ("diffusers", "<0.37", "torchao", "torchao<0.15"),
    // Both have to accept the same huggingface_hub.
    ("diffusers", "*", "transformers", "transformers"),
    // The extra that bounds it has had two names.
    ("transformers", ">=5", "kernels", "transformers[kernels,hub-kernels]==VERSION"),
];

/// Installs one release into the cache, without its dependencies.
pub fn install_release(python: &Path, library: &str, version: &str) -> Result<PathBuf> {
    if !library.starts_with(|c: char| c.is_ascii_alphanumeric()) || library.contains(['/', ' ', '@']) {
        return Err(Error::Usage(format!("`{library}` is not the name of a package")));
    }
    if !is_plain(version) {
        return Err(Error::Usage(format!("`{version}` is not a version: write {library}==1.2.3")));
    }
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

/// The folders to import a release from: its own, and then one with its dependencies if it needs any.
pub fn with_dependencies(
    python: &Path,
    library: &str,
    version: &str,
    own: PathBuf,
    real_models: bool,
) -> Result<Vec<PathBuf>> {
    let Some((package, for_trees, for_models)) =
        TRIALS.iter().find(|(name, ..)| name.eq_ignore_ascii_case(library))
    else {
        return Ok(vec![own]);
    };
    let trial = &format!("from {package} import {}", if real_models { for_models } else { for_trees });
    let installed = Installer::of(python).installed()?;
    // Without torch no worker starts, and the worker says so.
    let Some(torch) = installed.lines().find(|line| line.starts_with("torch==")) else {
        return Ok(vec![own]);
    };
    let wanted = requirements(library, version, &installed);
    // What is missing depends on the environment, and several may share the cache.
    let mut digest = DefaultHasher::new();
    (python, &installed, &own, trial, &wanted).hash(&mut digest);
    let folder = assets::cached(&format!("{library}-{version}-needs-{:016x}", digest.finish()), |folder| {
        if succeeds(python, trial, &own)? {
            return Ok(());
        }
        let what = format!("the dependencies of {library} {version}");
        let missing = unsatisfied(python, library, &wanted, torch, &what)?;
        if missing.is_empty() {
            return Ok(());
        }
        eprintln!("Installing {what} into the cache: {}", missing.join(", "));
        Installer::of(python).install(&missing, folder, &what)
    })?;
    let holds_any = fs::read_dir(&folder).map_err(Error::io("read", &folder))?.next().is_some();
    Ok([own].into_iter().chain(holds_any.then_some(folder)).collect())
}

/// `installed` has a line `NAME==VERSION` for each package.
fn requirements(library: &str, version: &str, installed: &str) -> Vec<String> {
    let mut wanted = vec![format!("{library}=={version}")];
    for (name, range, imported, requirement) in UNSTATED {
        let is_installed = installed.lines().any(|line| line.split("==").next() == Some(imported));
        if name.eq_ignore_ascii_case(library) && in_range(version, range) == Ok(true) && is_installed {
            wanted.push(requirement.replace("VERSION", version));
        }
    }
    wanted
}

fn succeeds(python: &Path, statement: &str, release: &Path) -> Result<bool> {
    let mut command = Command::new(python);
    let inherited = env::var_os("PYTHONPATH").unwrap_or_default();
    let search_path = env::join_paths(
        [release.to_owned()]
            .into_iter()
            .chain(env::split_paths(&inherited).filter(|path| path != Path::new(""))),
    )
    .map_err(|error| Error::Usage(format!("cannot build PYTHONPATH: {error}")))?;
    command.args(["-P", "-c", statement]).env("PYTHONPATH", search_path);
    let output = command.stdin(Stdio::null()).output();
    interrupt::check()?;
    Ok(output.map_err(Error::io("run", python))?.status.success())
}

/// What the environment lacks for `wanted`, besides the library. It may not change `torch`.
fn unsatisfied(
    python: &Path,
    library: &str,
    wanted: &[String],
    torch: &str,
    what: &str,
) -> Result<Vec<String>> {
    let wanted = Vec::from_iter([torch].into_iter().chain(wanted.iter().map(String::as_str)));
    let mut plan = Installer::of(python).plan(&wanted, what)?;
    plan.retain(|line| line.split_once("==").is_none_or(|(name, _)| !name.eq_ignore_ascii_case(library)));
    Ok(plan)
}

#[cfg(test)]
mod tests {
    use super::requirements;

    #[test]
    fn an_unstated_requirement_holds_for_its_releases_and_only_beside_its_package() {
        let installed = "kernels==0.20.0\ntransformers==5.27.1\n";
        assert_eq!(requirements("peft", "0.17.1", installed), ["peft==0.17.1", "transformers<5"]);
        assert_eq!(requirements("peft", "0.18.0", installed), ["peft==0.18.0"]);
        assert_eq!(
            requirements("transformers", "5.0.0", installed)[1],
            "transformers[kernels,hub-kernels]==5.0.0"
        );
        assert_eq!(requirements("transformers", "5.0.0", "kernels-data==1\n"), ["transformers==5.0.0"]);
    }
}
