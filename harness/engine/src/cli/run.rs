//! `offcheck run` and `offcheck replay`.

use super::console::{Console, say};
use crate::{
    error::{Exit, Result},
    options::{Replay, Search},
    report::{Report, text},
    search::{self, Extras},
};

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    search: Search,
}

pub fn run(Run { mut search }: Run) -> Result<Exit> {
    say(format_args!("seed {}", search.seed.get_or_insert_with(search::random_seed)));
    let shards = search.shard.map_or(1, |shard| u64::from(shard.count));
    let cases = search
        .cases
        .or(search.time.is_none().then_some(search::DEFAULT_CASES))
        .map(|cases| cases.div_ceil(shards));
    let report = search::run_watched(&search, &Extras::default(), &Console::new(cases, search.time))?;
    Ok(conclude(&report))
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
            _ => say(format_args!("  passed   {file}")),
        }
    }
    say("");
    Ok(conclude(&report))
}

pub fn conclude(report: &Report) -> Exit {
    say(format_args!("{}Report: {}", text::Summary(report), report.folder.join("report.json").display()));
    report.exit()
}
