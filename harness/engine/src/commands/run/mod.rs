//! `offcheck run`.

mod aim;
mod baselines;
mod campaign;
mod investigate;
mod job;
mod luck;
mod models;
pub mod search;
mod settings;
#[cfg(test)]
mod tests;
mod trees;
mod weigh;
mod witnesses;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{ArgGroup, Args, builder::RangedU64ValueParser};
use offcheck_protocol::{Devices, Feature, real::Program};
use search::Extras;

use super::{
    console::{Console, conclude, say},
    update_known,
};
use crate::{
    case::MOST_RANKS,
    report::{Attempt, Report, text},
    source::Shard,
    support::error::{Error, Exit, Result},
    worker::{
        Subject, Worker,
        subject::{defaults, seconds},
    },
};

/// Searches for one `--update-known`. With `--fail-fast` each adds only one entry.
const MOST_ROUNDS: usize = 12;

/// A search for failures.
#[derive(Clone, Debug, Args)]
#[command(group = ArgGroup::new("real").args(["model", "program"]).multiple(true))]
#[non_exhaustive]
pub struct Search {
    /// The backend.
    #[command(flatten)]
    pub subject: Subject,
    /// Stop after this many cases [default: 2000, unless --time is given]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub cases: Option<u64>,
    /// Start no new case after this long, not counting start-up
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub time: Option<Duration>,
    /// Decides the cases [default: random]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Workers to run at once [default: the number of cores, up to 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub jobs: Option<u16>,
    /// Where the report and the findings go [default: a folder in offcheck-out]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Fail only on what this older code passes: NAME==VERSION, a folder that holds the package, git:REF or
    /// cmd:PROGRAM. No known failures are loaded, unless --known asks
    #[arg(long, value_name = "BASE")]
    pub baseline: Option<String>,
    /// Excuse nothing, and steer away from nothing
    #[arg(long)]
    pub no_known: bool,
    /// Your own known failures, in place of those that come with offcheck
    #[arg(long, value_name = "FILE", conflicts_with = "no_known")]
    pub known: Option<PathBuf>,
    /// Keep the tree of this case, and vary only the maps and steps
    #[arg(long, value_name = "CASE")]
    pub from: Option<PathBuf>,
    /// Test a real model with and without offloading, in place of generated trees: a hub id, a folder, a config,
    /// FILE.py:FUNCTION, type:llama or type:all. Repeat it for several. --cases then counts the layouts of each
    #[arg(long, value_name = "SOURCE", conflicts_with = "from", help_heading = "Real models")]
    pub model: Vec<String>,
    /// Load the real weights, and do not shrink the model
    #[arg(long, requires = "model", help_heading = "Real models")]
    pub full_size: bool,
    /// Try only this device map: JSON, as Python prints hf_device_map, a file that holds one, or a planner's
    /// name such as auto. It is shrunk with the model
    #[arg(long, value_name = "MAP_OR_FILE", requires = "real", help_heading = "Real models")]
    pub map: Option<String>,
    /// The planner's budgets for the model at its full size, such as 0=20GiB,cpu=30GiB
    #[arg(long, value_name = "DEVICE=SIZE,...", requires = "real", help_heading = "Real models")]
    pub max_memory: Option<String>,
    /// Take only these steps, such as forward,generate
    #[arg(
        long,
        value_name = "STEP,...",
        value_delimiter = ',',
        requires = "real",
        help_heading = "Real models"
    )]
    pub steps: Vec<String>,
    /// Set this option in every case, such as num_beams=3, dtype=bfloat16 or use_stream=true. Repeat it for several
    #[arg(long, value_name = "NAME=VALUE", requires = "real", help_heading = "Real models")]
    pub option: Vec<String>,
    /// Run this edit on the model with and without offloading, in every layout
    #[arg(long, value_name = "FILE.py:FUNCTION", requires = "model", help_heading = "Real models")]
    pub surgery: Option<String>,
    /// Run this script, module or `pytest` as it is, with the models that it loads offloaded in every layout
    #[arg(long, value_name = "FILE_OR_MODULE", conflicts_with_all = ["from", "surgery", "steps"], help_heading = "Real models")]
    pub program: Option<String>,
    /// After `--`, the program's arguments. {model} is a private copy of --model, and {out} an empty folder
    #[arg(value_name = "ARGS", requires = "program")]
    pub args: Vec<String>,
    /// Run every case in this many processes over torch.distributed, from 1 to 8 [default: 2 in a few cases of a
    /// backend that can]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_RANKS as u64), conflicts_with = "program")]
    pub ranks: Option<usize>,
    /// Report which statements, branches and parameters of the library's offloading code ran
    #[arg(long)]
    pub coverage: bool,
    /// Run only the Kth of N equal shares of the cases, counting from 1
    #[arg(long, value_name = "K/N", requires = "seed")]
    pub shard: Option<Shard>,
    /// Write no plain script for each finding, which saves a start of Python for each
    #[arg(long)]
    pub no_scripts: bool,
    /// Leave out the corpora, which a search with a baseline runs too. It is for measuring the search alone
    #[arg(long, hide = true, requires = "baseline")]
    pub(crate) no_corpus: bool,
    /// Stop at the first new finding
    #[arg(long)]
    pub fail_fast: bool,
}

impl Search {
    /// A search of a backend with every default.
    pub fn new(backend: &str) -> Self {
        defaults(backend)
    }

    /// Puts an error in the search's folder, with what `merge` needs to tell whose it is.
    pub(super) fn attempt(&self) -> Attempt {
        let mut attempt = Attempt::new(&self.subject.backend, self.subject.devices, self.out.as_deref());
        let report = &mut attempt.unstarted;
        (report.seed, report.shard, report.cases_asked) = (self.seed, self.shard, self.cases_asked());
        attempt
    }

    /// Runs it, and shows how far it is.
    pub(super) fn watched(&self) -> Result<Report> {
        let shards = self.shard.map_or(1, |shard| u64::from(shard.count));
        let cases = self.cases_asked().map(|cases| cases.div_ceil(shards));
        let console =
            if self.is_of_models() { Console::for_models() } else { Console::new(cases, self.time) };
        search::run_watched(self, &Extras::default(), &console)
    }

    pub(super) fn is_about_users_code(&self) -> bool {
        self.surgery.is_some() || self.program.is_some()
    }

    /// Whether the user has named what takes the place of generated trees.
    fn is_of_models(&self) -> bool {
        !self.sources().is_empty()
    }

    /// A program that is given no model brings its own.
    fn sources(&self) -> &[String] {
        if self.model.is_empty() { self.program.as_slice() } else { &self.model }
    }

    fn check_arguments(&self) -> Result<()> {
        let problem = match (self.args.iter().any(|it| it.contains("{model}")), self.model.is_empty()) {
            (true, true) => "{model} needs a --model, such as --model type:llama",
            (false, false) if self.program.is_some() => {
                "the program is not told of --model: put {model} among its arguments, after `--`"
            }
            _ => return Ok(()),
        };
        Err(Error::Usage(problem.into()))
    }

    /// The processes of every case, if the user has asked for more than one.
    fn several_ranks(&self) -> Option<usize> {
        self.ranks.filter(|ranks| *ranks > 1)
    }

    fn check_ranks(&self, worker: &Worker) -> Result<()> {
        let problem = match worker.launch.python {
            _ if self.several_ranks().is_none() || worker.capabilities.allows(Feature::Ranks) => {
                return Ok(());
            }
            None => "it takes a Python adapter",
            _ if worker.devices == Devices::Cuda => {
                "ranks are forked, which real GPUs do not allow: use --devices sim"
            }
            _ => "its adapter does not say `ranks = True`",
        };
        Err(Error::Usage(format!(
            "--ranks: {} cannot run in several processes: {problem}",
            worker.launch.name
        )))
    }

    fn program(&self) -> Option<Program> {
        self.program.clone().map(|run| Program { run, args: self.args.clone() })
    }

    fn cases_asked(&self) -> Option<u64> {
        self.cases.or(self.time.is_none().then_some(search::DEFAULT_CASES)).filter(|_| !self.is_of_models())
    }
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    search: Search,
    /// Run with these known failures, then add the new findings to the file and drop its stale entries
    #[arg(long, value_name = "FILE", conflicts_with_all = ["known", "no_known", "baseline"])]
    update_known: Option<PathBuf>,
}

pub fn command(Run { mut search, update_known }: Run) -> Result<Exit> {
    if let Some(file) = &update_known {
        search.known = search.attempt().make(|_| update_known::existing(file))?;
    }
    search.seed.get_or_insert_with(search::random_seed);
    let report = search.watched()?;
    let exit = conclude(&report);
    update_known.map_or(Ok(exit), |file| update(&file, &search, report))
}

/// With the updated file the same search meets other failures, which were steered past or counted with an
/// earlier one. It is run again until it adds nothing, and the exit status is that of the last.
fn update(file: &Path, search: &Search, mut report: Report) -> Result<Exit> {
    let out = report.folder.clone();
    say("");
    for round in 1.. {
        let changes = update_known::update(file, &report)?;
        changes.added.iter().for_each(|id| say(format_args!("  added    {id}")));
        report.stale.iter().for_each(|id| say(format_args!("  removed  {}", text::plain(id))));
        changes.left_out.iter().for_each(|(id, why)| say(format_args!("  LEFT OUT {id}: {why}")));
        // A shipped entry that explains a finding need not excuse it.
        let explained = report.new_findings().any(|finding| finding.reason.is_some());
        let changed = explained || !changes.added.is_empty() || !report.stale.is_empty();
        if !changed || !changes.left_out.is_empty() || !report.complete || !report.errors.is_empty() {
            report.stale.clear();
            report.findings.retain(|finding| changes.left_out.iter().any(|(id, _)| *id == finding.cause));
            break;
        } else if round == MOST_ROUNDS {
            say("New findings are still turning up: run the same command again.");
            break;
        }
        let out = Some(out.join(format!("again-{round}")));
        let again = Search { known: Some(file.to_owned()), out, no_scripts: true, ..search.clone() };
        report = search::run(&again)?;
        say(format_args!("  With the updated file, {}: {}", text::effort(&report), text::verdict(&report)));
    }
    say(format_args!("Updated {0}. From now on, run with --known {0}", file.display()));
    Ok(report.exit())
}
