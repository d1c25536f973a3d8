//! Finds the native library for the loaded libtorch, by way of `native/build.sh`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use crate::ErrorKind;

macro_rules! embed {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../native/", $name)))),*]
    };
}

/// The `native` folder, so that a program needs no source tree beside it.
const SOURCES: &[(&str, &str)] = embed![
    "address_range.cpp",
    "address_range.h",
    "allocators.cpp",
    "allocators.h",
    "build.sh",
    "c_interface.cpp",
    "cpu_fallback.cpp",
    "cpu_fallback.h",
    "gaps.cpp",
    "gaps.h",
    "host_aliases.cpp",
    "host_aliases.h",
    "kernels.cpp",
    "kernels.h",
    "memory.cpp",
    "memory.h",
    "pool.cpp",
    "pool.h",
    "runtime.cpp",
    "runtime.h",
    "self_test.cpp",
    "self_test.h",
    "substitutes.cpp",
    "substitutes.h",
    "traffic.h",
];

/// The library that `OFFCHECK_SIMCUDA_LIB` names, or else the cached one, built if need be.
pub(crate) fn locate() -> Result<PathBuf, ErrorKind> {
    let maps = fs::read("/proc/self/maps").map_err(cannot("read /proc/self/maps"))?;
    let maps = String::from_utf8_lossy(&maps);
    let libtorch = mapped_libtorch(&maps).ok_or(ErrorKind::NoLibtorch)?;
    match env::var_os("OFFCHECK_SIMCUDA_LIB").filter(|path| !path.is_empty()) {
        // Given a bare file name, the dynamic loader would search its own folders.
        Some(prebuilt) => path::absolute(prebuilt).map_err(cannot("find OFFCHECK_SIMCUDA_LIB")),
        None => run_build_script(libtorch),
    }
}

fn mapped_libtorch(maps: &str) -> Option<&Path> {
    // The path is the last column. It may hold spaces, and no other column holds a slash.
    let line = maps.lines().find(|line| line.ends_with("/libtorch_cpu.so"))?;
    Some(Path::new(&line[line.find('/')?..]))
}

fn run_build_script(libtorch: &Path) -> Result<PathBuf, ErrorKind> {
    let folder = tempfile::tempdir().map_err(cannot("make a temporary folder"))?;
    for (name, text) in SOURCES {
        fs::write(folder.path().join(name), text).map_err(cannot("unpack the C++ sources"))?;
    }
    let mut output = Command::new("sh")
        .arg(folder.path().join("build.sh"))
        .arg(libtorch)
        .output()
        .map_err(cannot("run sh"))?;
    if !output.status.success() {
        let message = match String::from_utf8_lossy(&output.stderr).trim() {
            "" => format!("the build ended with {}", output.status),
            message => message.to_owned(),
        };
        return Err(ErrorKind::Build(message));
    }
    output.stdout.pop_if(|last| *last == b'\n');
    Ok(OsString::from_vec(output.stdout).into())
}

fn cannot(action: &'static str) -> impl FnOnce(io::Error) -> ErrorKind {
    move |source| ErrorKind::Io { action, source }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_native_file_is_embedded() {
        let mut on_disk: Vec<_> = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("native"))
            .unwrap()
            .map(|entry| entry.unwrap().file_name())
            .collect();
        on_disk.sort();
        let embedded: Vec<_> = SOURCES.iter().map(|(name, _)| *name).collect();
        assert_eq!(on_disk, embedded);
    }

    #[test]
    fn libtorch_is_found_under_a_path_with_spaces() {
        let maps = "7f00-7f01 r--p 00000000 08:01 11   /my env/lib/libtorch_cuda.so\n\
                    7f02-7f03 r--p 00000000 08:01 12   /my env/lib/libtorch_cpu.so\n";
        let expected = Path::new("/my env/lib/libtorch_cpu.so");
        assert_eq!(mapped_libtorch(maps), Some(expected));
    }

    #[test]
    fn a_process_without_libtorch_is_told_what_to_do() {
        let error = crate::install(2).unwrap_err();
        assert!(matches!(error.kind, ErrorKind::NoLibtorch), "{error}");
        assert!(error.to_string().contains("--devices cpu"), "{error}");
    }
}
