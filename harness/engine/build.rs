//! Compiles the disk fault injector, and gathers the files that are built into the command.

use std::{
    env,
    error::Error,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
};

use walkdir::WalkDir;

/// With the `bundled` feature: what the command needs where there is no checkout.
const BUNDLED: [&str; 3] = ["harness/python/offcheck", "corpora", "known"];
const NATIVE: &str = "harness/python/offcheck/simcuda/native";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let injector = out.join("libdiskfault.so");
    println!("cargo::rerun-if-changed=src/worker/diskfault.c");
    let mut compile = cc::Build::new().opt_level(2).debug(false).try_get_compiler()?.to_command();
    compile
        .args(["-shared", "-U_FORTIFY_SOURCE", "-Wall", "src/worker/diskfault.c", "-ldl", "-o"])
        .arg(&injector);
    if !compile.status()?.success() {
        return Err("cannot compile the disk fault injector".into());
    }

    let mut files = vec![("libdiskfault.so".to_owned(), injector)];
    if env::var_os("CARGO_FEATURE_BUNDLED").is_some() {
        let checkout = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..");
        for folder in BUNDLED {
            println!("cargo::rerun-if-changed={}", checkout.join(folder).display());
            let entries = WalkDir::new(checkout.join(folder)).follow_links(true).into_iter();
            for entry in entries.filter_entry(|entry| entry.file_name() != "__pycache__") {
                let path = entry?.into_path();
                if path.is_file() {
                    files.push((path.strip_prefix(&checkout)?.display().to_string(), path));
                }
            }
        }
        files.extend(prebuild_simulator(&checkout, &out.join("prebuilt"))?);
    }
    files.sort();
    let (assets, mut digest) = (out.join("assets"), DefaultHasher::new());
    let _ = fs::remove_dir_all(&assets);
    for (name, file) in &files {
        (name, fs::read(file)?).hash(&mut digest);
        let copy = assets.join(name);
        fs::create_dir_all(copy.parent().unwrap_or(&assets))?;
        fs::copy(file, copy)?;
    }
    println!("cargo::rustc-env=ASSETS_DIGEST={:016x}", digest.finish());
    Ok(())
}

/// For the torch that `LIBTORCH` names, if there is one. pyproject.toml puts `folder` into the wheel too.
fn prebuild_simulator(checkout: &Path, folder: &Path) -> Result<Option<(String, PathBuf)>, Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=LIBTORCH");
    let _ = fs::remove_dir_all(folder);
    fs::create_dir(folder)?;
    let libtorch = Path::new(&env::var_os("LIBTORCH").unwrap_or_default()).join("lib/libtorch_cpu.so");
    println!("cargo::rerun-if-changed={}", libtorch.display());
    let built =
        Command::new("sh").arg(checkout.join(NATIVE).join("build.sh")).arg(libtorch).arg(folder).output()?;
    let Some(library) = fs::read_dir(folder)?.next().transpose()? else {
        let why = String::from_utf8_lossy(&built.stderr);
        println!("cargo::warning=simulated devices will be compiled on first use: {}", why.trim());
        return Ok(None);
    };
    Ok(Some((format!("{NATIVE}/prebuilt/{}", library.file_name().display()), library.path())))
}
