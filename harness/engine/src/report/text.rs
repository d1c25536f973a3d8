//! The sentences that every format says of a report.

use itertools::Itertools;
use offcheck_protocol::Devices;

pub use super::phrases::{count, indented, plain};
use super::{Baseline, Library, Report, by_cause};
use crate::support::error::Exit;

/// Such as "accelerate 1.16.0 on 2 simulated CUDA devices".
pub fn setting(library: &Library, devices: Devices) -> String {
    let torch = library.torch.as_ref().map_or(String::new(), |torch| format!(" with torch {}", plain(torch)));
    format!("{}{torch} on {}", title(library), hardware(library, devices))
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

const UNCHECKED: &str =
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

pub fn verdict(report: &Report) -> String {
    let causes = |known| by_cause(&report.findings).filter(|group| group[0].known == known).count();
    let explained = by_cause(&report.findings).filter(|it| !it[0].known && it[0].reason.is_some()).count();
    let mut parts = vec![match (report.exit(), causes(false)) {
        (Exit::Error, _) if !report.errors.is_empty() => {
            format!("no verdict, after {}", count(report.errors.len(), "error"))
        }
        (Exit::Error, _) if report.is_mostly_declined() => {
            "no verdict, as the adapter declined most cases".to_owned()
        }
        (Exit::Error, _) if report.complete => "no verdict, as nothing was exercised".to_owned(),
        (Exit::Error, _) => "no verdict".to_owned(),
        (_, 0) => "no new findings".to_owned(),
        (_, new) if explained == 0 => count(new, "new finding"),
        (_, all) => format!("{}, {explained} of them known", count(all, "finding")),
    }];
    let broken = report.new_findings().filter(|it| it.site.is_some()).flat_map(|it| &it.models);
    let is_named = |name: &&String| report.models.get(*name).is_some_and(|it| it.generated.is_none());
    match broken.filter(is_named).unique().collect_vec()[..] {
        [] => {}
        [only] => parts[0] = format!("{} fails when offloaded, with {}", plain(only), parts[0]),
        ref all => parts[0] = format!("{} models fail when offloaded, with {}", all.len(), parts[0]),
    }
    let old = by_cause(&report.findings).filter(|group| group[0].known && group[0].reason.is_none()).count();
    parts.extend((causes(true) > old).then(|| count(causes(true) - old, "known failure")));
    if let Some(Baseline { name, fixed, .. }) = &report.baseline {
        parts.push(format!("{old} old and {} fixed since {}", fixed.len(), plain(name)));
    }
    parts.extend((!report.stale.is_empty()).then(|| format!("{} stale", report.stale.len())));
    parts.extend((!report.complete).then(|| "incomplete".to_owned()));
    parts.join(", ")
}
