//! `offcheck certify`.

mod certificate;
mod level;
mod quota;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, time::Duration};

use certificate::Certificate;
use level::Level;
use quota::Quota;

use super::{
    console::{Console, conclude, say},
    run::{
        Search,
        search::{self, Extras},
    },
};
use crate::{
    report::{OutFolder, READABLE_CERTIFICATE, Report, text},
    source::stored,
    support::error::{Exit, Result},
    worker::{Subject, subject::seconds},
};

#[derive(clap::Args)]
pub struct Certify {
    #[command(flatten)]
    subject: Subject,
    /// In how many cases each claimed invariant must be exercised
    #[arg(long, value_name = "N", default_value = "200", value_parser = clap::value_parser!(u64).range(1..))]
    exercises: u64,
    /// Give up after this long, and issue no certificate
    #[arg(long, value_name = "SECONDS", default_value = "1800", value_parser = seconds)]
    time: Duration,
    /// Exit with 1 unless this level is reached
    #[arg(long)]
    level: Option<Level>,
    /// Decides the cases [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Workers to run at once [default: the number of cores, up to 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: Option<u16>,
    /// Where the certificate and the report go [default: a folder in offcheck-out]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Excuse nothing, and steer away from nothing
    #[arg(long)]
    no_known: bool,
    /// Your own known failures, in place of those that come with offcheck
    #[arg(long, value_name = "FILE", conflicts_with = "no_known")]
    known: Option<PathBuf>,
}

pub fn command(arguments: Certify) -> Result<Exit> {
    let Certify { subject, exercises, time, level, seed, jobs, out, no_known, known } = arguments;
    let (quota, seed) = (Quota(exercises), seed.unwrap_or_else(search::random_seed));
    let defaults = Search::new(&subject.backend);
    let search =
        Search { subject, time: Some(time), seed: Some(seed), jobs, out, no_known, known, ..defaults };
    let extras = Extras { corpus: stored::corpus()?, enough: Some(&|report| quota.is_settled(report)) };
    let mut report = search::run_watched(&search, &extras, &Console::new(None, None))?;
    if let Some(shortfall) = shortfall(&report, quota).filter(|_| report.complete) {
        // In the report, so that no format shows a certification that failed as a run that passed.
        report.errors.push(shortfall);
        OutFolder::open(&report.folder)?.save(&report)?;
    }
    let exit = conclude(&report);
    if exit != Exit::Clean {
        say("No certificate is issued.");
        return Ok(exit);
    }
    let certificate = Certificate::new(&report, quota);
    certificate.save()?;
    say(format_args!(
        "\nCertified {}: {}.",
        text::setting(&report.library, report.devices),
        certificate.headline()
    ));
    certificate
        .levels()
        .iter()
        .for_each(|(level, outcome)| say(format_args!("  {:16}{outcome}", level.to_string())));
    say(format_args!("Certificate: {}", report.folder.join(READABLE_CERTIFICATE).display()));
    match level.filter(|level| certificate.level < Some(*level)) {
        Some(level) => {
            say(format_args!("The level {level} was asked for, and is not reached."));
            Ok(Exit::Violated)
        }
        None => Ok(Exit::Clean),
    }
}

fn shortfall(report: &Report, quota: Quota) -> Option<String> {
    let short = quota.shortfall(report);
    let counts: Vec<_> = short.iter().map(|(invariant, count)| format!("{invariant} ({count})")).collect();
    let advice = if short.iter().any(|(_, count)| *count == 0) {
        "One that is never exercised may need other --devices, or an operation that the backend lacks or declines."
    } else {
        "Give it more --time."
    };
    if !short.is_empty() {
        let counts = counts.join(", ");
        return Some(format!("claimed, but exercised in fewer than {} cases: {counts}\n{advice}", quota.0));
    }
    let untested: Vec<_> = quota::untested(report).map(|clause| clause.to_string()).collect();
    (!untested.is_empty()).then(|| {
        format!(
            "claimed, but held only where a constant answer would have too: {}\n\
             Offer an operation that spreads a model over devices, such as `dispatch`, or drop the claim.",
            untested.join(", ")
        )
    })
}
