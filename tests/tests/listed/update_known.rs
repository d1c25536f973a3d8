//! For any mutant and seed: if `--update-known` exits with 0, the same run passes with the file it wrote.

use std::{env, process::Command};

use libtest_mimic::Trial;
use offcheck_tests::Mutant;

use crate::{AS_COMMAND, support, trial};

/// Without `OFFCHECK_SEEDS`, one mutant in so many is tried, each with a seed of its own.
const SAMPLE: usize = 32;

fn the_run_passes_with_what_it_wrote(mutant: &Mutant, seed: usize) {
    let folder = tempfile::tempdir().unwrap();
    let run = |flag: &str| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(AS_COMMAND, "1").current_dir(&folder).args(["run", &support::mutant(mutant.name)]);
        command.args([flag, "known.toml", "--cases=100", "--jobs=1", "--no-scripts", "--verbose"]);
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

pub fn trials() -> Vec<Trial> {
    let seeds: Option<usize> = env::var("OFFCHECK_SEEDS").ok().map(|seeds| seeds.parse().unwrap());
    let mutants = Mutant::all().enumerate().step_by(if seeds.is_some() { 1 } else { SAMPLE });
    mutants
        .flat_map(|(index, mutant)| {
            (0..seeds.unwrap_or(1)).map(move |round| 1000 * round + index).map(move |seed| {
                trial(format!("update_known::{}::{seed}", mutant.name), move || {
                    the_run_passes_with_what_it_wrote(mutant, seed)
                })
            })
        })
        .collect()
}
