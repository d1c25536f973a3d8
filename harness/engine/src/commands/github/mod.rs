//! `offcheck github`: what action.yml does once offcheck is installed.

mod annotations;
mod baseline;

use std::{env, fs::OpenOptions, io::Write, path::Path};

use clap::{Args, FromArgMatches};

use super::{
    console::{conclude, say},
    run::{Search, search::random_seed},
};
use crate::{
    report::{Report, View},
    support::error::{Error, Exit, Result},
};

/// GitHub drops a summary of more than 1 MiB.
const MOST_SUMMARY_BYTES: usize = 1_000_000;

#[derive(Args)]
pub struct Github {
    /// The backend, as for `run`
    backend: String,
    /// More options of `run`, quoted as in a shell. Nothing in them is expanded
    #[arg(long, value_name = "TEXT", default_value = "", allow_hyphen_values = true)]
    args: String,
    /// `auto` for the commit that the change started from, `none`, or a baseline as for `run`
    #[arg(long, value_name = "BASE", default_value = "auto")]
    baseline: String,
    /// Where the report goes
    #[arg(long, value_name = "DIR", default_value = "offcheck-out")]
    out: String,
}

pub fn command(github: &Github) -> Result<Exit> {
    // Until this word comes again, the runner takes no line of a library's for a command.
    let word = format!("offcheck-{}{}", random_seed(), random_seed());
    say(format_args!("::stop-commands::{word}"));
    let ending = search_of(github).and_then(|search| search.watched()).inspect(|report| _ = conclude(report));
    say(format_args!("::{word}::"));
    match ending {
        Ok(report) => {
            annotations::of(&report).iter().for_each(say);
            summarize(&report).map(|()| report.exit())
        }
        // The log shows an annotation too.
        Err(error) => {
            say(annotations::error(&error.to_string()));
            Ok(error.exit())
        }
    }
}

fn search_of(Github { backend, args, baseline, out }: &Github) -> Result<Search> {
    let words =
        shlex::split(args).ok_or_else(|| Error::Usage("`args` has a quote that is not closed".into()))?;
    let line = ["offcheck run".to_owned(), format!("--out={out}"), backend.trim().to_owned()]
        .into_iter()
        .chain(words);
    let mut search = Search::augment_args(clap::Command::new("offcheck run"))
        .try_get_matches_from(line)
        .and_then(|matches| Search::from_arg_matches(&matches))
        .map_err(|error| {
            Error::Usage(format!("in `args`: {}", error.to_string().trim_start_matches("error: ")))
        })?;
    search.baseline = match baseline.trim() {
        _ if search.baseline.is_some() => search.baseline,
        "none" => None,
        // These ask whether the user's own code works, and the library is the same on both sides.
        "auto" | "" if search.is_about_users_code() => None,
        "auto" | "" => baseline::of_event()?.map(|commit| format!("git:{commit}")),
        named => Some(named.to_owned()),
    };
    Ok(search)
}

fn summarize(report: &Report) -> Result<()> {
    let Some(file) = env::var_os("GITHUB_STEP_SUMMARY") else { return Ok(()) };
    let mut summary = View::of(report).markdown();
    while summary.len() > MOST_SUMMARY_BYTES {
        summary.truncate(summary.rfind("\n### ").unwrap_or(0));
    }
    let appended = OpenOptions::new().create(true).append(true).open(&file);
    appended
        .and_then(|mut it| it.write_all(summary.as_bytes()))
        .map_err(Error::io("write to", Path::new(&file)))
}
