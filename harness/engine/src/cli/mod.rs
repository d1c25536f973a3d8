//! The `offcheck` command.

mod bisect;
mod certify;
mod compare;
mod console;
mod import;
mod merge;
mod new_adapter;
mod power;
mod reduce;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::{
    error::{Error, Exit, Result},
    interrupt,
    options::Replay,
    report::text::indented,
};

/// Finds bugs in libraries that offload model weights.
///
/// Exit status: 0 nothing new is violated, 1 violations, 2 bad usage or input, 3 an error, or
/// nothing was exercised.
#[derive(Parser)]
#[command(name = "offcheck", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Generate cases, run them on a backend, and reduce those that fail
    Run(run::Run),
    /// Run stored cases as they stand
    Replay(Replay),
    /// Make a failing case as small as it can be
    Reduce(reduce::Reduce),
    /// Replay the corpus, search until every claim is well exercised, and write a certificate
    Certify(certify::Certify),
    /// Find the releases of accelerate, compressed-tensors or diffusers that broke or fixed a case
    Bisect(bisect::Bisect),
    /// Put backends, releases or earlier reports side by side
    Compare(compare::Compare),
    /// Join the reports of the shards of one run
    Merge(merge::Merge),
    /// Write a case with the tree, names and ties of a real model
    Import(import::Import),
    /// Write an adapter that works, to start your own from
    NewAdapter(new_adapter::NewAdapter),
    #[command(hide = true)]
    CasesToKill(power::CasesToKill),
}

/// Runs the command with the arguments of this process.
pub fn main() -> ExitCode {
    execute(Cli::parse().command)
        .unwrap_or_else(|error| {
            eprint!("{}", indented(&format!("error: {error}"), ""));
            error.exit()
        })
        .into()
}

fn execute(command: Command) -> Result<Exit> {
    interrupt::watch().map_err(|source| Error::Io { action: "watch for signals".into(), source })?;
    match command {
        Command::Run(arguments) => run::run(arguments),
        Command::Replay(options) => run::replay(&options),
        Command::Reduce(arguments) => reduce::reduce(&arguments),
        Command::Certify(arguments) => certify::certify(arguments),
        Command::Bisect(arguments) => bisect::bisect(&arguments),
        Command::Compare(arguments) => compare::compare(&arguments),
        Command::Merge(arguments) => merge::merge(&arguments),
        Command::Import(arguments) => import::import(&arguments),
        Command::NewAdapter(arguments) => new_adapter::new_adapter(&arguments),
        Command::CasesToKill(arguments) => power::cases_to_kill(&arguments),
    }
}
