//! `offcheck merge`.

use std::path::{Path, PathBuf};

use offcheck_protocol::Devices;

use super::console::{conclude, say};
use crate::{
    report::{self, Attempt, Report, text},
    support::error::{Error, Exit, Result},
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
    check_apart(reports, out.as_deref())?;
    let read: Vec<_> = reports.iter().map(|path| Report::read(path)).collect();
    let first = read.iter().flatten().next();
    let (backend, devices) = first.map_or(("unknown", Devices::Sim), |it| (&it.backend, it.devices));
    let merged = Attempt::new(backend, devices, out.as_deref())
        .make(|attempt| report::merge::merge(read.into_iter().collect::<Result<_>>()?, attempt))?;
    say(text::setting_and_seed(&merged));
    let exit = conclude(&merged);
    Ok(if merged.complete || merged.errors.is_empty() { exit } else { Exit::Error })
}

fn check_apart(reports: &[PathBuf], out: Option<&Path>) -> Result<()> {
    let Some(out) = out.and_then(|out| out.canonicalize().ok()) else { return Ok(()) };
    let is_in_out = |path: &&PathBuf| {
        path.canonicalize().is_ok_and(|path| path == out || (path.is_file() && path.parent() == Some(&out)))
    };
    reports.iter().find(is_in_out).map_or(Ok(()), |path| {
        Err(Error::Usage(format!(
            "{}: merging would overwrite it: give --out another folder",
            path.display()
        )))
    })
}
