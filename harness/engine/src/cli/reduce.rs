//! `offcheck reduce`.

use std::path::PathBuf;

use super::console::say;
use crate::{
    case::Case,
    error::{Error, Exit, Result},
    options::Subject,
    reduce::module_count,
    report::{text::count, write_whole},
    search::reduce_stored,
};

#[derive(clap::Args)]
pub struct Reduce {
    #[command(flatten)]
    subject: Subject,
    /// A case that fails on the backend
    case: PathBuf,
    /// Write the reduced case here, and not to standard output
    #[arg(long, value_name = "FILE", value_parser = crate::options::case_destination)]
    out: Option<PathBuf>,
}

pub fn reduce(Reduce { subject, case: file, out }: &Reduce) -> Result<Exit> {
    let case = Case::read(file)?;
    let passes = || {
        Error::Usage(format!(
            "{} does not fail on {}, so there is nothing to reduce",
            file.display(),
            subject.backend
        ))
    };
    let failure = reduce_stored(subject, &case)?.ok_or_else(passes)?;
    let size = |case: &Case| {
        format!("{} and {}", count(module_count(case), "module"), count(case.steps.len(), "step"))
    };
    eprintln!("{}: reduced from {} to {}", failure.breaches[0].0, size(&case), size(&failure.case));
    let reduced = Case { about: case.about, ..failure.case }.to_string();
    match out {
        Some(out) => write_whole(out, &reduced)?,
        None => say(reduced.trim_end()),
    }
    Ok(Exit::Clean)
}
