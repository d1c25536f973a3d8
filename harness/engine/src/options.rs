//! What a run or a replay is asked to do, whether by the command line or by a program.

use std::{path::PathBuf, str::FromStr, time::Duration};

use clap::{
    Args, FromArgMatches,
    builder::{PossibleValuesParser, TypedValueParser},
};
use offcheck_protocol::Devices;
use serde::{Deserialize, Serialize};

use crate::worker::Limits;

/// A backend, and how to start it.
#[derive(Clone, Debug, Args)]
#[non_exhaustive]
pub struct Subject {
    /// reference, accelerate, compressed-tensors, diffusers, one of those three as NAME==VERSION, a
    /// path to an adapter.py, or cmd:PROGRAM ARGS
    pub backend: String,
    /// cpu alone, two simulated CUDA devices, or the machine's real GPUs
    #[arg(long, default_value = "sim", ignore_case = true,
          value_parser = PossibleValuesParser::new(["cpu", "sim", "cuda"]).try_map(|name| name.to_lowercase().parse::<Devices>()))]
    pub devices: Devices,
    /// The Python that has torch and the library [default: the one that offcheck is installed in]
    #[arg(long, value_name = "PATH")]
    pub python: Option<PathBuf>,
    /// How long a worker may take to start
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds, help_heading = "Limits")]
    pub start_timeout: Duration,
    /// How long one step may take before it counts as a hang
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds, help_heading = "Limits")]
    pub step_timeout: Duration,
    /// How much memory a worker may use before it counts as crashed
    #[arg(long, value_name = "MIB", default_value = "8192", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Limits")]
    pub memory_limit: u32,
}

impl Subject {
    /// A backend with every default.
    pub fn new(backend: &str) -> Self {
        defaults(backend)
    }

    pub(crate) fn limits(&self) -> Limits {
        Limits {
            start: self.start_timeout,
            step: self.step_timeout,
            memory: u64::from(self.memory_limit) << 20,
        }
    }
}

/// A search for failures.
#[derive(Clone, Debug, Args)]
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
    /// Excuse nothing, and steer away from nothing
    #[arg(long)]
    pub no_known: bool,
    /// Your own known failures, in place of those that come with offcheck
    #[arg(long, value_name = "FILE", conflicts_with = "no_known")]
    pub known: Option<PathBuf>,
    /// Keep the tree of this case, and vary only the maps and steps
    #[arg(long, value_name = "CASE")]
    pub from: Option<PathBuf>,
    /// Run only the Kth of N equal shares of the cases, counting from 1
    #[arg(long, value_name = "K/N", requires = "seed")]
    pub shard: Option<Shard>,
    /// Write no plain script for each finding, which saves a start of Python for each
    #[arg(long)]
    pub no_scripts: bool,
    /// Stop at the first new finding
    #[arg(long)]
    pub fail_fast: bool,
}

impl Search {
    /// A search of a backend with every default.
    pub fn new(backend: &str) -> Self {
        defaults(backend)
    }
}

/// A replay of stored cases.
#[derive(Clone, Debug, Args)]
#[non_exhaustive]
pub struct Replay {
    /// The backend.
    #[command(flatten)]
    pub subject: Subject,
    /// Case files, or folders to search for them
    #[arg(value_name = "CASE_OR_FOLDER", required = true)]
    pub paths: Vec<PathBuf>,
    /// Where the report goes [default: a folder in offcheck-out]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Run all cases in one process, for a finding that needs earlier cases
    #[arg(long)]
    pub same_process: bool,
    /// Write no plain script for each finding, which saves a start of Python for each
    #[arg(long)]
    pub no_scripts: bool,
}

impl Replay {
    /// A replay of files or folders with every default.
    pub fn new(subject: Subject, paths: Vec<PathBuf>) -> Self {
        Self { subject, paths, out: None, same_process: false, no_scripts: false }
    }
}

/// Parses no arguments but the backend, so that defaults are written once.
fn defaults<T: Args + FromArgMatches>(backend: &str) -> T {
    let matches =
        T::augment_args(clap::Command::new("offcheck")).get_matches_from(["offcheck", "--", backend]);
    T::from_arg_matches(&matches).expect("every other argument has a default")
}

/// Where a case may be written: not over a folder, nor over a file of another kind.
pub(crate) fn case_destination(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    if path.is_dir() {
        Err("it is a folder: --out names a file".to_owned())
    } else if path.is_file() && !path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml")) {
        Err("it exists, and is not a case file: give a name that ends in .toml".to_owned())
    } else {
        Ok(path)
    }
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    /// A year, which also keeps deadlines from overflowing.
    const LONGEST: f64 = 365.0 * 86400.0;
    let seconds = text.parse().ok().filter(|seconds| *seconds > 0.0 && *seconds <= LONGEST);
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "expected a positive number of seconds".to_owned())
}

/// The Kth of N shares of a run's cases, written `K/N`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shard {
    /// K, from 1.
    pub index: u32,
    /// N.
    pub count: u32,
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let shard = text
            .split_once('/')
            .and_then(|(k, n)| Some(Self { index: k.trim().parse().ok()?, count: n.trim().parse().ok()? }));
        shard
            .filter(|shard| (1..=shard.count).contains(&shard.index))
            .ok_or_else(|| "expected K/N with K from 1 to N, such as 2/4".to_owned())
    }
}
