//! The `offcheck` command. Each subcommand has its options and its work in one module.

mod bisect;
mod certify;
mod compare;
mod console;
mod github;
mod import;
mod ledger;
mod merge;
mod new_adapter;
mod power;
mod reduce;
mod remedies;
pub mod replay;
pub mod run;
mod start;
pub mod suite;
mod update_known;

use std::{path::PathBuf, process::ExitCode, sync::atomic::Ordering::Relaxed};

use clap::{Parser, Subcommand};

use crate::{
    report::text::indented,
    support::{
        error::{Error, Exit, Result},
        interrupt,
    },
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
    /// Print every finding in full, the known failures, the advisories and the table of invariants
    #[arg(long, short, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Generate cases, run them on a backend, and reduce those that fail
    Run(Box<run::Run>),
    /// Run a search in GitHub Actions, with the baseline that the event calls for
    Github(github::Github),
    /// Run stored cases as they stand
    Replay(replay::Replay),
    /// Make a failing case as small as it can be
    Reduce(reduce::Reduce),
    /// Replay the corpus, search until every claim is well exercised, and write a certificate
    Certify(certify::Certify),
    /// Find the releases of a built-in library that broke or fixed a case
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
    #[command(hide = true)]
    TrueNeeds(power::TrueNeeds),
}

/// Runs the command with the arguments of this process.
pub fn main() -> ExitCode {
    let Cli { command, verbose } = Cli::parse();
    console::VERBOSE.store(verbose, Relaxed);
    execute(command)
        .unwrap_or_else(|error| {
            eprint!("{}", indented(&format!("error: {error}"), ""));
            error.exit()
        })
        .into()
}

fn execute(command: Command) -> Result<Exit> {
    interrupt::watch().map_err(|source| Error::Io { action: "watch for signals".into(), source })?;
    match command {
        Command::Run(arguments) => run::command(*arguments),
        Command::Github(arguments) => github::command(&arguments),
        Command::Replay(options) => replay::command(&options),
        Command::Reduce(arguments) => reduce::command(&arguments),
        Command::Certify(arguments) => certify::command(arguments),
        Command::Bisect(arguments) => bisect::command(&arguments),
        Command::Compare(arguments) => compare::command(&arguments),
        Command::Merge(arguments) => merge::command(&arguments),
        Command::Import(arguments) => import::command(&arguments),
        Command::NewAdapter(arguments) => new_adapter::command(&arguments),
        Command::CasesToKill(arguments) => power::cases_to_kill(&arguments),
        Command::TrueNeeds(arguments) => power::true_needs(&arguments),
    }
}

/// Where a case may be written: not over a folder, nor over a file of another kind.
fn case_destination(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    if path.is_dir() {
        Err("it is a folder: --out names a file".to_owned())
    } else if path.is_file() && !path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml")) {
        Err("it exists, and is not a case file: give a name that ends in .toml".to_owned())
    } else {
        Ok(path)
    }
}
