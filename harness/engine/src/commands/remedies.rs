//! The last part of a run: a cure and a plain script for each new finding. So they take no time from the search.

use std::{panic::resume_unwind, thread};

use itertools::Itertools;

use super::{ledger::Ledger, start::side_by_side};
use crate::{
    findings::{Cause, cure, script::Writer},
    report::title,
    support::error::Result,
    worker::Worker,
};

/// The scripts are written while the workers try cures, by `writer` if that has been started ahead.
pub fn add(ledger: &mut Ledger, workers: &mut [Worker], scripts: bool, writer: Option<Writer>) -> Result<()> {
    ledger.save()?;
    let all = &ledger.causes;
    let new = all.iter().positions(|cause| cause.is_new() && cause.face_of.is_none()).collect_vec();
    let scripted = new.iter().copied().filter(|index| scripts && needs_script(&all[*index])).collect_vec();
    let titled = scripted.iter().map(|index| (&all[*index].failure, title(&all[*index]))).collect_vec();
    let writer = match writer {
        _ if titled.is_empty() => None,
        None => Writer::beside(&workers[0], titled.iter().all(|(it, _)| it.case.real.is_some()))?,
        started => started,
    };
    let shares = new.chunks(new.len().div_ceil(workers.len()).max(1));
    let (cures, scripts) = thread::scope(|threads| {
        let writing = writer.map(|writer| threads.spawn(|| writer.write_and_check(&titled)));
        let cures = side_by_side(workers.iter_mut().zip(shares), |(worker, some)| {
            some.iter().map(|index| cure::find(worker, &all[*index], all)).collect::<Result<Vec<_>>>()
        });
        (cures, writing.map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))))
    });
    new.iter().zip(cures?.concat()).for_each(|(index, cure)| ledger.causes[*index].cure = cure);
    for (index, script) in scripted.iter().zip(scripts.transpose()?.unwrap_or_default()) {
        ledger.causes[*index].script = script;
        ledger.store(&ledger.causes[*index])?;
    }
    Ok(())
}

/// A program is its own script.
pub fn needs_script(cause: &Cause) -> bool {
    cause.is_new() && !cause.failure.case.real.as_ref().is_some_and(|it| it.is_program())
}
