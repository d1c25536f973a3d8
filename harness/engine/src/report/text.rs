//! The sentences that every format says of a report.

use itertools::Itertools;
use offcheck_protocol::Devices;

pub use super::phrases::{count, indented, plain};
use super::{Baseline, Finding, Library, Party, Report, by_cause};
use crate::support::error::Exit;

/// Such as "accelerate 1.16.0 on 2 simulated CUDA devices".
pub fn setting(library: &Library, devices: Devices) -> String {
    let torch = library.torch.as_ref().map_or(String::new(), |torch| format!(" with torch {}", plain(torch)));
    format!("{}{torch} on {}", title(library), hardware(library, devices))
}

/// The first line that a command prints.
pub fn setting_and_seed(report: &Report) -> String {
    let seed = report.seed.map_or(String::new(), |seed| format!(", seed {seed}"));
    let ranks =
        report.settings.get("--ranks").filter(|it| *it != "1").map(|it| format!(", in {it} processes"));
    setting(&report.library, report.devices) + &plain(&ranks.unwrap_or_default()) + &seed
}

/// Such as "accelerate 1.16.0".
pub fn title(library: &Library) -> String {
    plain(format!("{} {}", library.name, library.version).trim_end())
}

/// Such as "2 simulated CUDA devices".
pub fn hardware(library: &Library, devices: Devices) -> String {
    match (devices, library.accelerators) {
        (Devices::Cpu, _) => "the CPU".to_owned(),
        (Devices::Sim, count) => format!("{count} simulated CUDA devices"),
        (Devices::Cuda, count) => format!("{count} real CUDA device{}", if count == 1 { "" } else { "s" }),
    }
}

/// What a reader must know before trusting the tallies. None of it is the backend's own text.
pub fn caveats(library: &Library) -> Vec<String> {
    let added = library.added_by_adapter.iter().join(", ");
    let observer = match library.self_observed {
        true => "The backend reports its own observations.",
        false => "offcheck's own code made the observations.",
    };
    let adapter = match added.is_empty() {
        true => "The adapter adds no operation to the library.".to_owned(),
        false => format!("The adapter adds these operations to the library: {added}."),
    };
    vec![observer.to_owned(), adapter]
}

pub const UNCHECKED: &str =
    "The excuses of known failures went unchecked, and may hide a regression that --baseline would show. Why";
pub const STALE: &str = "its witness no longer fails that way. Remove the entry, or narrow its versions.";
const UNCLEAR: &str = "The baseline does not pass this case either, so the change may only have uncovered it";

/// What went unjudged, each with a word on why that may be the backend's own text.
pub fn omissions(report: &Report) -> Vec<(String, &str)> {
    let (mut omissions, cases) = (Vec::<(_, &str)>::new(), count(report.cases as usize, "case"));
    if let Some((why, _)) = report.declined.iter().max_by_key(|(_, count)| **count) {
        let times = report.declined_cases.unwrap_or_else(|| report.declined.values().sum());
        omissions.push((format!("The adapter declined a step of {times} of {cases}, most often with"), why));
    }
    if let Some((why, _)) = report.unpromised.iter().max_by_key(|(_, count)| **count) {
        let times: u64 = report.unpromised.values().sum();
        omissions.push((format!("In {times} of {cases} a step was not promised, most often with"), why));
    }
    let skipped = report.replays.iter().filter_map(|replayed| replayed.skipped.as_deref()).collect_vec();
    if let Some(why) = skipped.first() {
        let stored = count(report.replays.len(), "stored case");
        omissions.push((format!("Skipped {} of {stored}, the first because", skipped.len()), why));
    }
    omissions.extend(report.unchecked_excuses.iter().map(|why| (UNCHECKED.to_owned(), why.as_str())));
    let unclear = report.new_findings().filter(|it| report.baseline.is_some() && it.passes_on.is_none());
    omissions.extend(unclear.map(|it| (UNCLEAR.to_owned(), it.cause.as_str())).sorted().dedup());
    omissions
}

/// Such as "2000 cases in 12.1 s, seed 7, shard 1/4".
pub fn effort(report: &Report) -> String {
    let seed = report.seed.map_or(String::new(), |seed| format!(", seed {seed}"));
    let shard =
        report.shard.map_or(String::new(), |shard| format!(", shard {}/{}", shard.index, shard.count));
    format!("{} in {:.1} s{seed}{shard}", count(report.cases as usize, "case"), report.seconds)
}

/// The answer, and then what did not count towards it.
pub fn verdict(report: &Report) -> String {
    [answer(report)].into_iter().chain(excused(report)).join(", ")
}

pub fn answer(report: &Report) -> String {
    let new = by_cause(&report.findings).filter(|group| !group[0].known).map(|group| &group[0]).collect_vec();
    let found = match (report.exit(), new.iter().filter(|it| it.reason.is_some()).count()) {
        (Exit::Error, _) if !report.errors.is_empty() => {
            format!("no verdict, after {}", count(report.errors.len(), "error"))
        }
        (Exit::Error, _) if report.is_mostly_declined() => {
            "no verdict, as the adapter declined most cases".to_owned()
        }
        (Exit::Error, _) if report.complete => "no verdict, as nothing was exercised".to_owned(),
        (Exit::Error, _) => "no verdict".to_owned(),
        _ if new.is_empty() => "no new findings".to_owned(),
        (_, 0) => count(new.len(), "new finding"),
        (_, known) if known == new.len() => count(known, "known bug"),
        (_, known) => format!("{}, {known} of them known", count(new.len(), "finding")),
    };
    let is_named = |name: &&String| report.models.get(*name).is_some_and(|it| it.generated.is_none());
    let is_users = |it: &&Finding| it.site.as_ref().is_some_and(|site| site.at_fault == Some(Party::Edit));
    let lead = match new.iter().flat_map(|it| &it.models).filter(is_named).unique().collect_vec()[..] {
        [] => String::new(),
        _ if new.iter().all(is_users) => "your code goes wrong on offloaded weights, with ".into(),
        [only] => format!("{} fails when offloaded, with ", plain(only)),
        ref all => format!("{} models fail when offloaded, with ", all.len()),
    };
    let stale = (!report.stale.is_empty()).then(|| format!("{} stale", report.stale.len()));
    let incomplete = (!report.complete).then(|| "incomplete".to_owned());
    [lead + &found].into_iter().chain(stale).chain(incomplete).join(", ")
}

/// The counts of the failures that fail no run.
pub fn excused(report: &Report) -> Vec<String> {
    let known = by_cause(&report.findings).filter(|group| group[0].known);
    let (listed, old): (Vec<_>, Vec<_>) = known.partition(|group| group[0].reason.is_some());
    let since = |Baseline { name, fixed, .. }: &Baseline| match report.seed {
        Some(_) => format!("{} old and {} fixed since {}", old.len(), fixed.len(), plain(name)),
        // A replay does not look for fixes.
        None => format!("{} that {} has too", count(old.len(), "failure"), plain(name)),
    };
    let listed = (!listed.is_empty()).then(|| count(listed.len(), "known failure"));
    listed.into_iter().chain(report.baseline.as_ref().map(since)).collect()
}
