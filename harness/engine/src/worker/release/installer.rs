//! Installing packages for the user's Python, whether or not that has pip. Its environment is never changed.

use std::{
    env,
    ffi::{OsStr, OsString},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::Path,
    process::Command,
};

use serde::Deserialize;

use crate::support::{
    assets,
    error::{Error, Result},
    program::{self, Ended},
};

/// The Python's own pip. Failing that uv, which has the user's settings, and failing that a pip in the cache.
pub struct Installer<'a> {
    python: &'a Path,
    uv: OsString,
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Tool {
    Pip,
    Uv,
}

/// Runs pip, for a question that uv has no command for.
pub fn pip(python: &Path, arguments: &[&str]) -> Result<Ended> {
    let ran = Installer::of(python)
        .run(arguments, |uv| uv.args(["tool", "run", "--python"]).arg(python).arg("pip").args(arguments));
    ran.map(|(_, output)| output)
}

impl<'a> Installer<'a> {
    pub fn of(python: &'a Path) -> Self {
        // `uv run` says where uv is, which need not be on the PATH.
        Self { python, uv: env::var_os("UV").unwrap_or("uv".into()) }
    }

    /// A line `NAME==VERSION` for each package of the environment.
    pub fn installed(&self) -> Result<String> {
        let list = ["list", "--format=freeze", "--disable-pip-version-check"];
        let (_, output) = self.succeed("list the installed packages", &list, &list[..2])?;
        Ok(output.stdout)
    }

    /// Installs releases or project folders into `folder`, without their dependencies.
    pub fn install(&self, packages: &[impl AsRef<OsStr>], folder: &Path, what: &str) -> Result<()> {
        let mut install = Vec::from(["install", "--quiet", "--no-deps", "--target"].map(OsStr::new));
        install.extend([folder.as_os_str()].into_iter().chain(packages.iter().map(AsRef::as_ref)));
        self.succeed(&format!("install {what}"), &install, &install).map(drop)
    }

    /// The same without compiling them, as uv does anyway. That takes long, and most of them is never imported.
    pub fn unpack(&self, releases: &[String], folder: &Path, what: &str) -> Result<()> {
        self.install(&[releases, &["--no-compile".into()]].concat(), folder, what)
    }

    /// What the environment would gain in order to meet `wanted`, each as `NAME==VERSION`.
    pub fn plan(&self, wanted: &[&str], what: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Plan {
            install: Vec<Item>,
        }
        #[derive(Deserialize)]
        struct Item {
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        struct Metadata {
            name: String,
            version: String,
        }
        let for_pip = [&["install", "--dry-run", "--quiet", "--report", "-"], wanted].concat();
        let for_uv = [&["install", "--dry-run"], wanted].concat();
        let (tool, output) = self.succeed(&format!("install {what}"), &for_pip, &for_uv)?;
        if tool == Tool::Uv {
            let said = &output.stderr;
            return Ok(said
                .lines()
                .filter_map(|line| line.trim().strip_prefix("+ "))
                .map(str::to_owned)
                .collect());
        }
        let plan: Plan = serde_json::from_str(&output.stdout)
            .map_err(|error| Error::Backend(format!("cannot read pip's plan for {what}: {error}")))?;
        Ok(plan.install.iter().map(|it| format!("{}=={}", it.metadata.name, it.metadata.version)).collect())
    }

    fn succeed<A: AsRef<OsStr>>(&self, action: &str, for_pip: &[A], for_uv: &[A]) -> Result<(Tool, Ended)> {
        let (tool, output) =
            self.run(for_pip, |uv| uv.arg("pip").args(for_uv).arg("--python").arg(self.python))?;
        let said = &output.stderr;
        // The index knows the package, so the user asked for a release that there is not.
        let no_such_release = match tool {
            Tool::Pip => said.contains("(from versions: ") && !said.contains("(from versions: none"),
            Tool::Uv => said.contains("there is no version of"),
        };
        let message = format!("cannot {action}. {tool} said:\n{said}");
        match output.status.success() {
            true => Ok((tool, output)),
            false if no_such_release => Err(Error::Usage(message)),
            false => Err(Error::Backend(message)),
        }
    }

    fn run(
        &self,
        for_pip: &[impl AsRef<OsStr>],
        for_uv: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<(Tool, Ended)> {
        let own = program::run(Command::new(self.python).args(["-m", "pip"]).args(for_pip))?;
        // A build that lacks pip says the same, but further down and with the name in quotes.
        if !own.stderr.ends_with(": No module named pip") {
            return Ok((Tool::Pip, own));
        }
        // What it prints is read, even where CI forces colours.
        let plainly = [("NO_COLOR", "1"), ("UV_NO_WRAP", "1")];
        match program::run(for_uv(Command::new(&self.uv).envs(plainly))) {
            Err(Error::Io { .. }) => Ok((Tool::Pip, program::run(self.spare_pip()?.args(for_pip))?)),
            ran => Ok((Tool::Uv, ran?)),
        }
    }

    /// The pip that comes with Python, in an environment of its own, and told to work for the user's.
    fn spare_pip(&self) -> Result<Command> {
        let whoami = "import sys; print(sys.base_prefix, sys.version); print(sys.executable, end='')";
        let answer = program::run(Command::new(self.python).args(["-c", whoami]))?.stdout;
        let (base, executable) = answer.rsplit_once('\n').unwrap_or_default();
        let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(base);
        let folder = assets::cached(&format!("pip-{digest:016x}"), |folder| {
            let made = program::run(Command::new(self.python).args(["-m", "venv"]).arg(folder))?;
            made.status.success().then_some(()).ok_or_else(|| {
                Error::Backend(format!(
                    "{} has no pip, and uv is not on the PATH: install one of them. Python cannot supply pip either:\n{}",
                    self.python.display(),
                    [made.stdout, made.stderr].join("\n").trim()
                ))
            })
        })?;
        let mut pip = Command::new(folder.join("bin/python"));
        pip.args(["-m", "pip", "--python", executable]);
        Ok(pip)
    }
}

#[cfg(test)]
mod tests;
