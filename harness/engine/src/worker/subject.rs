//! The options that choose a backend and its limits, which most commands share.

use std::{path::PathBuf, time::Duration};

use clap::{
    Args, FromArgMatches,
    builder::{PossibleValuesParser, TypedValueParser},
};
use offcheck_protocol::Devices;

use super::{Launch, Limits, launch::backend_forms};
use crate::support::error::Error;

/// A backend, and how to start it.
#[derive(Clone, Debug, Args)]
#[non_exhaustive]
pub struct Subject {
    /// Its name, as on the command line.
    #[arg(help = backend_forms())]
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

    pub(crate) fn launch(&self) -> Result<Launch, Error> {
        Launch::resolve(&self.backend, self.python.as_deref())
    }

    pub(crate) fn limits(&self) -> Limits {
        Limits {
            start: self.start_timeout,
            step: self.step_timeout,
            memory: u64::from(self.memory_limit) << 20,
        }
    }
}

/// Parses no arguments but the backend, so that defaults are written once.
pub(crate) fn defaults<T: Args + FromArgMatches>(backend: &str) -> T {
    let matches =
        T::augment_args(clap::Command::new("offcheck")).get_matches_from(["offcheck", "--", backend]);
    T::from_arg_matches(&matches).expect("every other argument has a default")
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    /// A year, which also keeps deadlines from overflowing.
    const LONGEST: f64 = 365.0 * 86400.0;
    let seconds = text.parse().ok().filter(|seconds| *seconds > 0.0 && *seconds <= LONGEST);
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "expected a positive number of seconds".to_owned())
}
