//! `offcheck run` and `offcheck replay`.

use std::path::{Path, PathBuf};

use super::console::{Console, say};
use crate::{
    error::{Exit, Result},
    known_update,
    options::{Replay, Search},
    report::{Report, text},
    search::{self, Extras},
};

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    search: Search,
    /// Run with these known failures, then add the new findings to the file and drop its stale entries
    #[arg(long, value_name = "FILE", conflicts_with_all = ["known", "no_known"])]
    update_known: Option<PathBuf>,
}

pub fn run(Run { mut search, update_known }: Run) -> Result<Exit> {
    if let Some(file) = &update_known {
        search.known = known_update::existing(file)?;
    }
    say(format_args!("seed {}", search.seed.get_or_insert_with(search::random_seed)));
    let shards = search.shard.map_or(1, |shard| u64::from(shard.count));
    let cases = search
        .cases
        .or(search.time.is_none().then_some(search::DEFAULT_CASES))
        .map(|cases| cases.div_ceil(shards));
    let report = search::run_watched(&search, &Extras::default(), &Console::new(cases, search.time))?;
    let exit = conclude(&report);
    update_known.map_or(Ok(exit), |file| update(&file, report))
}

/// The exit status is the one that the run would have had with the updated file.
fn update(file: &Path, mut report: Report) -> Result<Exit> {
    let changes = known_update::update(file, &report)?;
    say("");
    changes.added.iter().for_each(|id| say(format_args!("  added    {id}")));
    report.stale.iter().for_each(|id| say(format_args!("  removed  {}", text::plain(id))));
    changes.left_out.iter().for_each(|(id, why)| say(format_args!("  LEFT OUT {id}: {why}")));
    say(format_args!("Updated {0}. From now on, run with --known {0}", file.display()));
    report.stale.clear();
    report.findings.retain(|finding| changes.left_out.iter().any(|(id, _)| *id == finding.cause));
    Ok(report.exit())
}

pub fn replay(options: &Replay) -> Result<Exit> {
    let report = search::replay_watched(options, &Console::new(None, None))?;
    for replayed in &report.replays {
        let file = replayed.file.display();
        match (&replayed.skipped, replayed.broken.first()) {
            (_, Some(clause)) => say(format_args!("  FAILED   {file}: {clause}")),
            (Some(reason), _) => say(format_args!("  skipped  {file}: {}", text::plain(reason))),
            _ if replayed.held.is_empty() => {
                say(format_args!("  skipped  {file}: it exercises nothing that the backend claims"))
            }
            _ => match &replayed.caveat {
                Some(caveat) => say(format_args!("  partly   {file}: nothing failed, but {caveat}")),
                None => say(format_args!("  passed   {file}")),
            },
        }
    }
    say("");
    Ok(conclude(&report))
}

pub fn conclude(report: &Report) -> Exit {
    say(format_args!(
        "{}Report: {}, with report.json, junit.xml and summary.md beside it",
        text::Summary(report),
        report.folder.join("report.html").display()
    ));
    report.exit()
}
