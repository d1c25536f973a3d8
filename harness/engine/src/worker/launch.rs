//! From the name of a backend to the command that starts its worker.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::support::{
    assets,
    error::{Error, Result},
    suggest::suggest,
};

pub const BUILT_IN: [&str; 3] = ["accelerate", "compressed-tensors", "diffusers"];
const REFERENCE_WORKER: &str = "offcheck-reference-worker";

/// How to start a backend's worker.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The backend as the user named it.
    pub name: String,
    /// The interpreter, for a backend whose observations are made by our own Python code.
    pub python: Option<PathBuf>,
    program: PathBuf,
    arguments: Vec<OsString>,
    environment: Vec<(&'static str, OsString)>,
}

impl Launch {
    /// Resolves a backend's name, installing the release that it asks for if need be.
    pub fn resolve(name: &str, python: Option<&Path>) -> Result<Self> {
        let program = |program: PathBuf, arguments| Self {
            name: name.to_owned(),
            python: None,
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
        let mut search_path = vec![assets::path("harness/python")?];
        let adapter = match name.split_once("==") {
            _ if name.ends_with(".py") && Path::new(name).is_file() => name.to_owned(),
            _ if name.ends_with(".py") => {
                return Err(Error::Usage(format!("there is no adapter file {name}")));
            }
            None => built_in(name)?,
            Some((library, version)) => {
                let library = built_in(library)?;
                search_path.push(install_release(&python, &library, version.trim())?);
                library
            }
        };
        search_path.extend(
            env::var_os("PYTHONPATH").iter().flat_map(env::split_paths).filter(|path| path != Path::new("")),
        );
        let search_path = env::join_paths(search_path)
            .map_err(|error| Error::Usage(format!("cannot build PYTHONPATH: {error}")))?;
        // -P keeps the current folder from shadowing the library, and a fixed hash seed makes the
        // order of sets repeat.
        let arguments = ["-P", "-m", "offcheck.worker", &adapter].map(OsString::from).to_vec();
        let environment = vec![("PYTHONPATH", search_path), ("PYTHONHASHSEED", "0".into())];
        Ok(Self { python: Some(python.clone()), environment, ..program(python, arguments) })
    }

    pub fn command(&self) -> Command {
        let mut command = self.bare_command();
        command.args(&self.arguments);
        command
    }

    /// The program and its environment, without the arguments that make it a worker.
    pub fn bare_command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.envs(self.environment.iter().cloned());
        command
    }
}

fn built_in(name: &str) -> Result<String> {
    let tidy = name.trim().to_ascii_lowercase().replace('_', "-");
    if BUILT_IN.contains(&tidy.as_str()) {
        return Ok(tidy);
    }
    Err(Error::Usage(format!(
        "there is no backend `{name}`{}\nA backend is reference, {}, one of those three as NAME==VERSION, a path to an adapter.py, or cmd:PROGRAM.",
        suggest(&tidy, BUILT_IN.into_iter().chain(["reference"])),
        BUILT_IN.join(", "),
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
    let on_path = || {
        env::split_paths(&env::var_os("PATH")?)
            .map(|folder| folder.join(REFERENCE_WORKER))
            .find(|file| file.is_file())
    };
    beside_us(REFERENCE_WORKER).or_else(on_path).ok_or_else(|| {
        Error::Backend(format!(
            "the reference is not installed: it links libtorch, so it does not come with the command.\n\
             In a checkout of offcheck, `ci/offcheck run reference` builds and runs it. After that, putting\n\
             target/release/{REFERENCE_WORKER} on the PATH makes it available here too."
        ))
    })
}

/// Installs one release into the cache, without its dependencies: those are the user's own.
fn install_release(python: &Path, library: &str, version: &str) -> Result<PathBuf> {
    let plausible = version.starts_with(|c: char| c.is_ascii_digit())
        && version.chars().all(|c| c.is_ascii_alphanumeric() || c == '.');
    if !plausible {
        return Err(Error::Usage(format!("`{version}` is not a version: write {library}==1.2.3")));
    }
    assets::cached(&format!("{library}-{version}"), |folder| {
        eprintln!("Installing {library} {version} into the cache");
        let mut pip = Command::new(python);
        pip.args(["-m", "pip", "install", "--quiet", "--no-deps", "--target"])
            .arg(folder)
            .arg(format!("{library}=={version}"));
        // These import pkg_resources, which later releases of setuptools lack.
        if library == "accelerate" && (16..=20).any(|minor| version.starts_with(&format!("0.{minor}."))) {
            pip.arg("setuptools==80.9.0");
        }
        let output = pip.stdin(Stdio::null()).output().map_err(Error::io("run", python))?;
        crate::support::interrupt::check()?;
        let said = String::from_utf8_lossy(&output.stderr);
        let message = format!("cannot install {library} {version}. pip said:\n{}", said.trim());
        match output.status.success() {
            true => Ok(()),
            false if said.contains("(from versions: 0") => Err(Error::Usage(message)),
            false => Err(Error::Backend(message)),
        }
    })
}
