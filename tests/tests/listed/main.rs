//! The suites that list their tests as they start, from the mutants and the devices.

mod corpora;
mod cuda;
mod deep_searches;
mod mutants;
#[path = "../support/mod.rs"]
mod support;
mod update_known;

use std::{env, process::ExitCode};

use libtest_mimic::{Arguments, Trial};

/// Has this binary act as the `offcheck` command, which cargo does not build for this package.
const AS_COMMAND: &str = "OFFCHECK_TEST_AS_COMMAND";

/// A test that fails by panicking, as the usual ones do.
fn trial(name: impl Into<String>, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, move || {
        test();
        Ok(())
    })
}

fn main() -> ExitCode {
    if env::var_os(AS_COMMAND).is_some() {
        return offcheck::main();
    }
    let suites =
        [corpora::trials, cuda::trials, deep_searches::trials, mutants::trials, update_known::trials];
    libtest_mimic::run(&Arguments::from_args(), suites.iter().flat_map(|trials| trials()).collect())
        .exit_code()
}
