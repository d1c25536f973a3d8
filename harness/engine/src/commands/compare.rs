//! `offcheck compare`.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use offcheck_protocol::Devices;

use super::{
    console::{say, write_for_user},
    run::{Search, search},
};
use crate::{
    report::{Report, comparison::Comparison, text},
    support::{
        error::{Error, Exit, Result},
        interrupt,
    },
    worker::{Launch, subject::seconds},
};

const RUNS: &str = "For backends that it runs";

#[derive(clap::Args)]
pub struct Compare {
    /// A report's folder or file, or a backend to run
    #[arg(value_name = "REPORT_OR_BACKEND", required = true)]
    items: Vec<String>,
    /// Print the table as Markdown
    #[arg(long)]
    markdown: bool,
    /// Give each clause a row, rather than each invariant
    #[arg(long)]
    clauses: bool,
    /// Where compare.md and the report of each run go [default: a folder in offcheck-out, if any runs]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// cpu, sim or cuda
    #[arg(long, default_value = "sim", help_heading = RUNS,
          value_parser = |name: &str| name.to_lowercase().parse::<Devices>().map_err(|_| "expected cpu, sim or cuda"))]
    devices: Devices,
    /// The Python that has torch and the libraries
    #[arg(long, value_name = "PATH", help_heading = RUNS)]
    python: Option<PathBuf>,
    /// Cases for each [default: 2000, unless --time is given]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..), help_heading = RUNS)]
    cases: Option<u64>,
    /// Seconds for each
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = RUNS)]
    time: Option<Duration>,
    /// One seed for all [default: random]
    #[arg(long, value_name = "N", help_heading = RUNS)]
    seed: Option<u64>,
    /// Workers to run at once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256), help_heading = RUNS)]
    jobs: Option<u16>,
    /// Excuse nothing, and steer away from nothing
    #[arg(long, help_heading = RUNS)]
    no_known: bool,
}

pub fn command(arguments: &Compare) -> Result<Exit> {
    // A typo in the last item must not wait for the runs before it.
    let stored = arguments.items.iter().map(|item| arguments.stored(item)).collect::<Result<Vec<_>>>()?;
    let seed = arguments.seed.unwrap_or_else(search::random_seed);
    let out = arguments.out.clone().unwrap_or_else(|| format!("offcheck-out/compare-{seed}").into());
    let writes = arguments.out.is_some() || stored.contains(&None);
    let mut reports = Vec::new();
    for (index, (item, stored)) in arguments.items.iter().zip(stored).enumerate() {
        reports
            .push(stored.map_or_else(|| arguments.run(item, seed, out.join((index + 1).to_string())), Ok)?);
        interrupt::check()?;
    }
    let comparison = Comparison { reports: &reports, by_clause: arguments.clauses };
    say(if arguments.markdown { comparison.markdown() } else { comparison.terminal() }.trim_end());
    if writes {
        write_for_user(&out.join("compare.md"), &comparison.markdown())?;
    }
    Ok(reports.iter().map(Report::exit).max_by_key(|exit| *exit as u8).unwrap_or(Exit::Clean))
}

impl Compare {
    /// The report that an item names, or nothing if it names a backend.
    fn stored(&self, item: &str) -> Result<Option<Report>> {
        let path = Path::new(item);
        let looks_like_report = item.ends_with(".json") || (item.contains('/') && !item.ends_with(".py"));
        if path.join("report.json").is_file() || (looks_like_report && !item.starts_with("cmd:")) {
            let report = Report::read(path)?;
            let problem = || format!("{item} is of a run that did not start:\n{}", report.errors.join("\n"));
            if report.started { Ok(Some(report)) } else { Err(Error::Usage(problem())) }
        } else {
            Launch::resolve(item, self.python.as_deref()).map(|_| None)
        }
    }

    fn run(&self, backend: &str, seed: u64, out: PathBuf) -> Result<Report> {
        let Self { cases, time, jobs, no_known, .. } = *self;
        eprintln!("Running {backend} with seed {seed}, into {}", out.display());
        let mut search =
            Search { cases, time, jobs, no_known, seed: Some(seed), out: Some(out), ..Search::new(backend) };
        (search.subject.devices, search.subject.python) = (self.devices, self.python.clone());
        search::run(&search)
            .inspect(|report| eprintln!("  {}: {}", text::effort(report), text::verdict(report)))
    }
}
