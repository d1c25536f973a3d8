//! `offcheck reduce`.

use std::path::PathBuf;

use super::{console::hand_over, start::start_worker};
use crate::{
    case::Case,
    findings::{Cause, reduce::module_count, triage},
    oracle::tags_of,
    report::text::count,
    support::error::{Error, Exit, Result},
    worker::{Subject, execute},
};

#[derive(clap::Args)]
pub struct Reduce {
    #[command(flatten)]
    subject: Subject,
    /// A case that fails on the backend
    case: PathBuf,
    /// Write the reduced case here, and not to standard output
    #[arg(long, value_name = "FILE", value_parser = super::case_destination)]
    out: Option<PathBuf>,
}

pub fn command(Reduce { subject, case: file, out }: &Reduce) -> Result<Exit> {
    let case = Case::read(file)?;
    let passes = || {
        Error::Usage(format!(
            "{} does not fail on {}, so there is nothing to reduce",
            file.display(),
            subject.backend
        ))
    };
    let mut worker = start_worker(subject, &subject.launch()?)?;
    if let Some(reason) = worker.capabilities.obstacle(&tags_of(&case)) {
        return Err(Error::Backend(format!("the case cannot run: {reason}")));
    }
    let failure = execute::run(&mut worker, &case)?.failure.ok_or_else(passes)?;
    let clause = failure.breaches[0].0;
    let failure = triage::shrink(&mut worker, Cause::new(failure), clause)?.failure;
    let size = |case: &Case| {
        format!("{} and {}", count(module_count(case), "module"), count(case.steps.len(), "step"))
    };
    eprintln!("{}: reduced from {} to {}", failure.breaches[0].0, size(&case), size(&failure.case));
    hand_over(&Case { about: case.about, ..failure.case }.to_string(), out.as_deref())
}
