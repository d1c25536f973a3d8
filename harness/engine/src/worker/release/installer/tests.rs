use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use tempfile::TempDir;

use super::*;
use crate::{support::error::Exit, worker::find_python};

/// Builds a wheel, and needs nothing from a registry.
const BUILD_BACKEND: &str = "
import zipfile

def build_wheel(folder, *_, **__):
    with zipfile.ZipFile(f'{folder}/mine-1-py3-none-any.whl', 'w') as wheel:
        wheel.writestr('mine.py', '')
        wheel.writestr('mine-1.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: mine\\nVersion: 1\\n')
        wheel.writestr('mine-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n')
        wheel.writestr('mine-1.dist-info/RECORD', '')
    return 'mine-1-py3-none-any.whl'
";
/// Answers in the words of uv 0.14.
const UV: &str = r#"#!/bin/sh
echo "$*" >> "$0.log"
case "$*" in
  *--dry-run*) printf 'Would install 2 packages\n - idna==3.1\n + idna==3.22\n + mine==1\n' >&2 ;;
  *mine==9*) echo 'cause: Because there is no version of mine==9 and you require mine==9' >&2; exit 1 ;;
  *mine==8*) echo 'error: Failed to fetch' >&2; exit 2 ;;
esac
"#;

/// A folder, and the Python of an environment in it that has no pip and one package.
fn without_pip() -> (TempDir, PathBuf) {
    let desk = tempfile::tempdir().unwrap();
    let environment = desk.path().join("env");
    let mut venv = Command::new(find_python());
    assert!(venv.args(["-m", "venv", "--without-pip"]).arg(&environment).status().unwrap().success());
    let version = fs::read_dir(environment.join("lib")).unwrap().next().unwrap().unwrap().path();
    let package = version.join("site-packages/theirs-2.dist-info");
    fs::create_dir(&package).unwrap();
    fs::write(package.join("METADATA"), "Metadata-Version: 2.1\nName: theirs\nVersion: 2\n").unwrap();
    (desk, environment.join("bin/python"))
}

#[test]
fn without_pip_or_uv_a_project_is_built_and_the_environment_stays_as_it_was() {
    let (desk, python) = without_pip();
    let installer = Installer { python: &python, uv: desk.path().join("no-uv").into() };
    let (project, target) = (desk.path().join("project"), desk.path().join("target"));
    fs::create_dir(&project).unwrap();
    fs::write(project.join("backend.py"), BUILD_BACKEND).unwrap();
    let system = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']";
    fs::write(project.join("pyproject.toml"), system).unwrap();

    installer.install(&[project], &target, "mine").unwrap();
    assert!(target.join("mine.py").is_file());
    assert_eq!(installer.installed().unwrap(), "theirs==2");
}

#[test]
fn without_pip_uv_does_the_work_for_that_python() {
    let (desk, python) = without_pip();
    let uv = desk.path().join("uv");
    fs::write(&uv, UV).unwrap();
    fs::set_permissions(&uv, fs::Permissions::from_mode(0o755)).unwrap();
    let installer = Installer { python: &python, uv: uv.into() };
    let install = |release| installer.install(&[release], Path::new("there"), "mine").map_err(|it| it.exit());

    assert_eq!(install("mine==1"), Ok(()));
    assert_eq!(
        fs::read_to_string(desk.path().join("uv.log")).unwrap(),
        format!("pip install --quiet --no-deps --target there mine==1 --python {}\n", python.display())
    );
    assert_eq!((install("mine==9"), install("mine==8")), (Err(Exit::Usage), Err(Exit::Error)));
    assert_eq!(installer.plan(&["mine==1"], "mine").unwrap(), ["idna==3.22", "mine==1"]);
}
