//! `offcheck bisect`.

mod verdicts;

use std::path::{Path, PathBuf};

use verdicts::Verdict;

use super::{console::say, replay, replay::Replay};
use crate::{
    case::{About, Case},
    report::text::plain,
    support::{
        assets::built_in_libraries,
        error::{Error, Exit, Result},
        interrupt,
        program::Ended,
        version::{self, rank},
    },
    worker::{Launch, Subject, apart, pip},
};

#[derive(clap::Args)]
pub struct Bisect {
    #[command(flatten)]
    subject: Subject,
    /// The case. If it has `about.clause`, only that clause is judged
    case: PathBuf,
    /// The releases to choose from [default: all that pip lists]
    #[arg(long, value_name = "VERSION,...", value_delimiter = ',', value_parser = release)]
    releases: Vec<String>,
    /// The oldest release to try
    #[arg(long, value_name = "VERSION", value_parser = release)]
    from: Option<String>,
    /// The newest release to try
    #[arg(long, value_name = "VERSION", value_parser = release)]
    to: Option<String>,
}

fn release(text: &str) -> Result<String, &'static str> {
    let text = text.trim().trim_start_matches('v');
    version::is_plain(text).then(|| text.to_owned()).ok_or("expected a version such as 1.2.3")
}

pub fn command(arguments: &Bisect) -> Result<Exit> {
    let about = Case::read(&arguments.case)?.about;
    let releases = arguments.releases()?;
    let (oldest, newest) = (&releases[0], &releases[releases.len() - 1]);
    let Subject { backend, devices, .. } = &arguments.subject;
    let devices = match devices {
        offcheck_protocol::Devices::Cpu => "the CPU",
        offcheck_protocol::Devices::Sim => "simulated CUDA devices",
        offcheck_protocol::Devices::Cuda => "real CUDA devices",
    };
    say(format_args!("Bisecting {backend} from {oldest} to {newest} on {devices}"));

    let mut verdicts = vec![None; releases.len()];
    // The case's own word is a good first guess, but is checked like any other.
    let mut hints = [&about.bad, &about.good]
        .into_iter()
        .flatten()
        .filter_map(|hint| releases.iter().position(|release| rank(release) == rank(hint)));
    while let Some(index) = hints.next().or_else(|| verdicts::next(&verdicts)) {
        let (verdict, reason) = arguments.try_release(&releases[index], &about)?;
        say(format!("  {:12}{verdict:12}{}", releases[index], plain(&reason)).trim_end());
        verdicts[index] = Some(verdict);
    }
    let conclusions = verdicts::conclusions(&releases, &verdicts);
    if conclusions.is_empty() {
        return Err(Error::Backend("no release could be tested".into()));
    }
    say(format_args!("\n{}", conclusions.join("\n")));
    Ok(Exit::Clean)
}

impl Bisect {
    /// At least one, oldest first.
    fn releases(&self) -> Result<Vec<String>> {
        let Subject { backend, python, .. } = &self.subject;
        let has_releases = !backend.contains("==") && !backend.ends_with(".py") && backend != "reference";
        let launch = has_releases.then(|| Launch::resolve(backend, python.as_deref())).transpose()?;
        let python = launch.and_then(|launch| launch.python).ok_or_else(|| {
            Error::Usage(format!(
                "`{backend}` has no releases to choose from: name one of {}",
                built_in_libraries().join(", ")
            ))
        })?;
        let mut releases =
            if self.releases.is_empty() { published(&python, backend)? } else { self.releases.clone() };
        releases.retain(|release| {
            self.from.iter().all(|from| rank(release) >= rank(from))
                && self.to.iter().all(|to| rank(release) <= rank(to))
        });
        releases.sort_by_key(|release| rank(release));
        releases.dedup_by_key(|release| rank(release));
        if releases.is_empty() {
            return Err(Error::Usage(format!("no release of {backend} lies between --from and --to")));
        }
        Ok(releases)
    }

    fn try_release(&self, release: &str, about: &About) -> Result<(Verdict, String)> {
        let out = tempfile::tempdir().map_err(Error::io("create a folder in", &std::env::temp_dir()))?;
        let subject =
            Subject { backend: format!("{}=={release}", self.subject.backend), ..self.subject.clone() };
        let mut replay = Replay::new(subject, vec![self.case.clone()]);
        (replay.out, replay.no_scripts) = (Some(out.path().to_owned()), true);
        let report = replay::replay(&replay);
        interrupt::check()?;
        match report {
            Ok(report) => Ok(verdicts::judge(&report, about)),
            Err(Error::Backend(reason) | Error::Usage(reason)) => Ok((Verdict::Untestable, reason)),
            Err(error) => Err(error),
        }
    }
}

/// Asks the user's pip, which knows their index and what their Python can install.
fn published(python: &Path, library: &str) -> Result<Vec<String>> {
    let Ended { stdout, stderr, .. } = pip(python, &["index", "versions", apart::project(library.trim())])?;
    let versions =
        stdout.lines().find_map(|line| line.strip_prefix("Available versions:")).ok_or_else(|| {
            Error::Backend(format!(
                "cannot list the releases of {library}: give --releases. pip said:\n{stderr}"
            ))
        })?;
    Ok(versions.split(',').filter_map(|version| release(version).ok()).collect())
}
