//! `offcheck merge`.

use std::path::PathBuf;

use super::console::{conclude, say};
use crate::{
    report::{self, Report, by_cause, text},
    support::error::{Exit, Result},
};

#[derive(clap::Args)]
pub struct Merge {
    /// The folder of each shard, or its report.json
    #[arg(value_name = "REPORT", required = true)]
    reports: Vec<PathBuf>,
    /// Where the joined report goes [default: a folder in offcheck-out]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn command(Merge { reports, out }: &Merge) -> Result<Exit> {
    let reports = reports.iter().map(|path| Report::read(path)).collect::<Result<_>>()?;
    let merged = report::merge::merge(reports, out.as_deref())?;
    say(format_args!("{}\n", text::setting(&merged.library, merged.devices)));
    by_cause(&merged.findings).filter(|group| !group[0].known).for_each(|group| say(text::Cause(group)));
    let exit = conclude(&merged);
    Ok(if merged.complete || merged.errors.is_empty() { exit } else { Exit::Error })
}
