//! Serves a mutant to offcheck: `offcheck run 'cmd:offcheck-mutant NAME'`.

use std::process::ExitCode;

use offcheck_protocol::serve;
use offcheck_reference_backend::ReferenceBackend;
use offcheck_tests::{Mutant, Mutated};

const USAGE: &str = "usage: offcheck-mutant NAME[+NAME...] [--hidden] | reference | --list
--hidden does not accept the features that the mutants need.
--list prints each mutant's name, clause, devices, `real` or `doctored`, and bug, with tabs between.";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--list"] => {
            for Mutant { name, clause, devices, doctored, description, .. } in Mutant::all() {
                let how = if *doctored { "doctored" } else { "real" };
                println!("{name}\t{clause}\t{devices}\t{how}\t{description}");
            }
            ExitCode::SUCCESS
        }
        ["reference"] => serve(ReferenceBackend::default()),
        [name] | [name, "--hidden"] if !name.starts_with('-') => {
            match name.split('+').map(Mutant::named).collect::<Option<Vec<_>>>() {
                Some(mutants) if arguments.len() > 1 => serve(Mutated::new(&mutants).hidden()),
                Some(mutants) => serve(Mutated::new(&mutants)),
                None => refuse(&format!("there is no mutant `{name}`: see --list")),
            }
        }
        _ => refuse(USAGE),
    }
}

fn refuse(message: &str) -> ExitCode {
    eprintln!("{message}");
    ExitCode::from(2)
}
