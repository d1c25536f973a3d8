//! Refuses a release that the adapter cannot drive, by what `offcheck/worker/ranges.py` reads of both.

use std::process::Command;

use serde::Deserialize;

use super::release::apart;
use crate::support::{
    error::{Error, Result},
    program,
    version::{in_range, rank},
};

#[derive(Deserialize)]
struct Supported {
    library: String,
    range: String,
    /// The version that a worker would import, if that can be told.
    found: Option<String>,
}

/// Checks the libraries that `python` would import.
pub fn check_found(python: Command, adapter: &str) -> Result<()> {
    let all = supported(python, adapter)?;
    all.iter().try_for_each(|each| each.found.as_ref().map_or(Ok(()), |found| each.check(adapter, found)))
}

/// Checks a release that need not be installed.
pub fn check_named(python: Command, adapter: &str, library: &str, version: &str) -> Result<()> {
    let tidy = |name: &str| apart::project(name).to_lowercase().replace('_', "-");
    let all = supported(python, adapter)?;
    let named = all.iter().find(|each| tidy(&each.library) == tidy(library));
    // What is no version at all gets its own message later.
    named.filter(|_| version.starts_with(char::is_numeric)).map_or(Ok(()), |it| it.check(adapter, version))
}

/// Nothing if Python or the adapter's file is unusable, which starting the worker will explain.
fn supported(mut python: Command, adapter: &str) -> Result<Vec<Supported>> {
    match program::run(python.args(["-P", "-m", "offcheck.worker.ranges", adapter])) {
        Err(Error::Io { .. }) => Ok(Vec::new()),
        output => output?.answer().unwrap_or(Ok(Vec::new())).map_err(Error::Backend),
    }
}

impl Supported {
    fn check(&self, adapter: &str, version: &str) -> Result<()> {
        let Self { library, range, .. } = self;
        let wrong = |problem| Error::Backend(format!("SUPPORTED_RELEASES of {adapter}: {problem}"));
        if admits(range, version).map_err(wrong)? {
            return Ok(());
        }
        Err(Error::Usage(format!(
            "the adapter {adapter} cannot drive {library} {version}: use a release in the range {range}"
        )))
    }
}

/// A development version may already have all that its release will.
fn admits(range: &str, version: &str) -> Result<bool, String> {
    let coming = version.split(".dev").next().unwrap_or(version);
    // A checkout without tags calls itself 0.1.dev1 or the like, whatever its age.
    let says_nothing = rank(coming) <= rank(if coming == version { "0" } else { "0.1" });
    Ok(in_range(version, range)? || in_range(coming, range)? || says_nothing)
}

#[cfg(test)]
mod tests {
    #[rstest::rstest]
    #[case("4.50.0", true)]
    #[case("5.0.0rc0", true)]
    #[case("5.28.0.dev0", true)]
    #[case("4.50.0.dev0", true)]
    #[case("0.1.dev1+gabc", true)]
    #[case("0.0.0", true)]
    #[case("unknown", true)]
    #[case("4.49.9", false)]
    #[case("4.49.0.dev0", false)]
    #[case("0.1.0", false)]
    fn only_what_is_surely_too_old_is_refused(#[case] version: &str, #[case] admitted: bool) {
        assert_eq!(super::admits(">=4.50", version), Ok(admitted));
    }
}
