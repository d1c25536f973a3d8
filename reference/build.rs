//! Links a package's binaries, tests and examples to the libtorch in `LIBTORCH`.
//!
//! Cargo does not pass link arguments on to dependents, so each package that links tch names this
//! file as its `build` script.

use std::{env, fs, path::Path};

fn main() {
    println!("cargo::rerun-if-env-changed=LIBTORCH");
    let Some(torch) = env::var_os("LIBTORCH") else { return };
    let torch = Path::new(&torch);

    // A RUNPATH, unlike an RPATH, yields to LD_LIBRARY_PATH, so a binary can move to another machine.
    println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{}", torch.join("lib").display());
    // No symbol of libtorch.so is used, but it is what pulls in libtorch_cuda where the build has one.
    // Loading that slows every start, so the binaries that use no GPU themselves go without.
    let targets = match env::var("CARGO_PKG_NAME").as_deref() {
        Ok("offcheck-reference") => "-examples=",
        Ok("offcheck-tests") => "-bin=offcheck-mutant=",
        _ => "=",
    };
    println!("cargo::rustc-link-arg{targets}-Wl,--push-state,--no-as-needed,-ltorch,--pop-state");

    if let Some(version) = version(torch) {
        println!("cargo::rustc-env=LIBTORCH_VERSION={version}");
    }
}

fn version(torch: &Path) -> Option<String> {
    let header = fs::read_to_string(torch.join("include/torch/headeronly/version.h")).ok()?;
    let part = |name| {
        let definition = format!("#define TORCH_VERSION_{name} ");
        header.lines().find_map(|line| line.strip_prefix(&definition))
    };
    Some(format!("{}.{}.{}", part("MAJOR")?, part("MINOR")?, part("PATCH")?))
}
