//! For any mutant and seed: if `--update-known` exits with 0, the same run passes with the file it wrote.

mod support;

use std::{
    env,
    process::{Command, ExitCode},
};

use offcheck_tests::Mutant;
use support::trial;

/// Has this binary act as the `offcheck` command, which cargo does not build for this package.
const AS_COMMAND: &str = "OFFCHECK_TEST_AS_COMMAND";
/// Without `OFFCHECK_SEEDS`, one mutant in so many is tried, each with a seed of its own.
const SAMPLE: usize = 32;

fn the_run_passes_with_what_it_wrote(mutant: &Mutant, seed: usize) {
    let folder = tempfile::tempdir().unwrap();
    let run = |flag: &str| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(AS_COMMAND, "1").current_dir(&folder).args(["run", &support::mutant(mutant.name)]);
        command.args([flag, "known.toml", "--cases=100", "--jobs=1", "--no-scripts"]);
        let output = command.arg(format!("--seed={seed}")).output().unwrap();
        (output.status.code(), String::from_utf8(output.stdout).unwrap())
    };
    let (first, said) = run("--update-known");
    if first == Some(0) {
        let (second, then) = run("--known");
        assert_eq!(second, Some(0), "{said}\n{then}");
        assert_eq!(said.contains("  added  "), then.contains("known to fail"), "{said}\n{then}");
    } else {
        assert!(first == Some(1) && said.contains("LEFT OUT"), "{said}");
    }
}

fn main() -> ExitCode {
    if env::var_os(AS_COMMAND).is_some() {
        return offcheck::main();
    }
    let seeds: Option<usize> = env::var("OFFCHECK_SEEDS").ok().map(|seeds| seeds.parse().unwrap());
    let mutants = Mutant::all().enumerate().step_by(if seeds.is_some() { 1 } else { SAMPLE });
    support::main(mutants.flat_map(|(index, mutant)| {
        (0..seeds.unwrap_or(1)).map(move |round| 1000 * round + index).map(move |seed| {
            trial(format!("{}::{seed}", mutant.name), move || the_run_passes_with_what_it_wrote(mutant, seed))
        })
    }))
}
