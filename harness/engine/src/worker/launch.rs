//! From the name of a backend to the command that starts its worker.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use offcheck_protocol::BRIEF;

use super::{
    coverage::Reached,
    python, range,
    release::{apart, install_release, with_dependencies},
};
use crate::support::{
    assets,
    error::{Error, Result},
    suggest::suggest,
};

const REFERENCE_WORKER: &str = "offcheck-reference-worker";
/// Python's arguments, before the adapter. -P keeps the current folder from shadowing the library.
const WORKER: [&str; 3] = ["-P", "-m", "offcheck.worker"];

/// How to start a backend's worker.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The backend as the user named it.
    pub name: String,
    /// The interpreter, for a backend whose observations are made by our own Python code.
    pub python: Option<PathBuf>,
    /// Whether a release gets what its models and pipelines need, and not only what trees need.
    pub(super) real_models: bool,
    /// Where its workers put what they run of the library, if that is asked for.
    pub coverage: Option<Reached>,
    program: PathBuf,
    arguments: Vec<OsString>,
    environment: Vec<(&'static str, OsString)>,
}

impl Launch {
    /// Resolves a backend's name, installing the release that it asks for if need be.
    pub fn resolve(name: &str, python: Option<&Path>) -> Result<Self> {
        Self::resolve_for(name, python, false)
    }

    fn resolve_for(name: &str, python: Option<&Path>, real_models: bool) -> Result<Self> {
        let program = |program: PathBuf, arguments| Self {
            name: name.to_owned(),
            python: None,
            real_models,
            coverage: None,
            program,
            arguments,
            environment: Vec::new(),
        };
        if let Some(line) = name.strip_prefix("cmd:") {
            let mut words = shlex::split(line).unwrap_or_default().into_iter().map(OsString::from);
            let first = words.next().ok_or_else(|| {
                Error::Usage(format!("`{name}` needs a program, and quotes that are closed"))
            })?;
            return Ok(program(first.into(), words.collect()));
        }
        if name == "reference" {
            return Ok(program(find_reference()?, Vec::new()));
        }
        let python = python.map_or_else(find_python, Path::to_owned);
        let (adapter, release) = match name.split_once("==") {
            _ if name.ends_with(".py") && Path::new(name).is_file() => (name.to_owned(), Vec::new()),
            _ if name.ends_with(".py") => {
                return Err(Error::Usage(format!("there is no adapter file {name}")));
            }
            None => (built_in(name)?, apart::folders_for(&python, name.trim(), real_models)?),
            Some((library, version)) => {
                let (library, version) = (built_in(library)?, version.trim());
                range::check_named(python::command(&python, &[])?, &library, &library, version)?;
                let own = install_release(&python, &library, version)?;
                (library.clone(), with_dependencies(&python, &library, version, own, real_models)?)
            }
        };
        let arguments = WORKER.into_iter().chain([&*adapter]).map(OsString::from).collect();
        Ok(Self {
            python: Some(python.clone()),
            environment: python::environment(&release)?,
            ..program(python, arguments)
        })
    }

    /// For a Python backend, the adapter's file or built-in name.
    pub fn adapter(&self) -> Option<&str> {
        self.python.as_ref().and(self.arguments.last())?.to_str()
    }

    pub fn is_built_in(&self) -> bool {
        self.adapter().is_some_and(|adapter| !adapter.ends_with(".py"))
    }

    /// This Python backend under another name, with whatever `folders` hold imported from there.
    pub fn redirected(&self, name: &str, adapter: &Path, folders: &[PathBuf]) -> Result<Self> {
        let mut launch = Self { name: name.to_owned(), coverage: None, ..self.clone() };
        let folders = env::join_paths(folders)
            .map_err(|error| Error::Usage(format!("cannot import from the baseline {name}: {error}")))?;
        // Without the second, Python would write its caches into the baseline's folder.
        launch
            .environment
            .extend([("OFFCHECK_IMPORT_FROM", folders), ("PYTHONDONTWRITEBYTECODE", "1".into())]);
        launch.arguments.pop();
        launch.arguments.push(adapter.into());
        Ok(launch)
    }

    /// Has the worker import what named architectures need as it starts, and not in the fork of each.
    pub fn for_real_models(self, sources: &[String]) -> Result<Self> {
        if self.python.is_none() {
            return Err(Error::Usage(format!("--model needs a Python adapter, and {} is none", self.name)));
        }
        let mut launch = Self::resolve_for(&self.name, self.python.as_deref(), true)?;
        if sources.iter().any(|source| !source.contains(".py") && source != "generated") {
            launch.environment.push(("OFFCHECK_REAL_MODELS", "1".into()));
        }
        Ok(launch)
    }

    /// This backend without the release that it names, whose dependencies may not suit another release.
    pub fn without_release(&self) -> Result<Self> {
        let mut launch = self.clone();
        // Of two values for a variable, the later counts.
        launch.environment.extend(python::environment(&[])?);
        Ok(launch)
    }

    pub fn command(&self) -> Command {
        let mut command = self.bare_command();
        command.args(&self.arguments).env_remove(BRIEF);
        command.envs((self.python.is_some() || self.name == "reference").then_some((BRIEF, "1")));
        // It forks anew after each injected kill, and libtorch's heap is far quicker to fork in huge pages.
        command.envs((self.name == "reference").then_some(("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")));
        command
    }

    /// The worker's program, with only what Python reads as it starts. Any side of a comparison can be a fork of it.
    pub(super) fn for_parent(&self) -> Command {
        let mut command = Command::new(&self.program);
        let at_start = self.environment.iter().filter(|(name, _)| python::VARIABLES.contains(name));
        command.args(WORKER).envs(at_start.cloned());
        command
    }

    /// The program and its environment, without the arguments that make it a worker.
    pub fn bare_command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.envs(self.environment.iter().cloned());
        command
    }
}

/// The ways to name a backend.
pub fn backend_forms() -> String {
    let libraries = assets::built_in_libraries().join(", ");
    format!(
        "reference, {libraries}, one of those libraries as NAME==VERSION, a path to an adapter.py, or cmd:PROGRAM ARGS"
    )
}

fn built_in(name: &str) -> Result<String> {
    let (tidy, libraries) =
        (apart::library(name.trim()).to_ascii_lowercase().replace('_', "-"), assets::built_in_libraries());
    if libraries.contains(&tidy) {
        return Ok(tidy);
    }
    let hint = suggest(&tidy, libraries.into_iter().chain(["reference".into()]));
    Err(Error::Usage(format!(
        "there is no backend `{name}`{hint}
A backend is {}.",
        backend_forms()
    )))
}

fn beside_us(name: &str) -> Option<PathBuf> {
    let ourselves = env::current_exe().ok()?;
    // Test binaries are one folder below the programs of their build.
    let folders =
        ourselves.ancestors().skip(1).take(if ourselves.parent()?.ends_with("deps") { 2 } else { 1 });
    folders.map(|folder| folder.join(name)).find(|file| file.is_file())
}

/// The Python that was chosen for us, or else the one that we were installed beside.
pub fn find_python() -> PathBuf {
    let chosen = env::var_os("OFFCHECK_PYTHON").filter(|python| !python.is_empty()).map(PathBuf::from);
    chosen.or_else(|| beside_us("python")).unwrap_or_else(|| "python3".into())
}

fn find_reference() -> Result<PathBuf> {
    let folders = env::var_os("PATH").unwrap_or_default();
    let on_path = || env::split_paths(&folders).map(|it| it.join(REFERENCE_WORKER)).find(|it| it.is_file());
    beside_us(REFERENCE_WORKER).or_else(on_path).ok_or_else(|| {
        Error::Backend(format!(
            "the reference is not installed: it links libtorch, so it does not come with the command.\n\
             In a checkout of offcheck, `ci/offcheck run reference` builds and runs it. After that, putting\n\
             target/release/{REFERENCE_WORKER} on the PATH makes it available here too."
        ))
    })
}
