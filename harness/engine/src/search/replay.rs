//! Running stored cases as they stand.

use std::{
    fs,
    path::{Path, PathBuf},
};

use offcheck_protocol::Clause;

use super::{Watcher, add_scripts, cause::Cause, finish, job::Job, ledger::Ledger, start_workers, triage};
use crate::{
    case::Case,
    error::{Error, Result},
    execute::{self, Trial},
    interrupt, model,
    options::{Replay, Subject},
    report::{OutFolder, Replayed, Report},
    traits::{Scope, Stance, Trait, Traits},
    worker::{Launch, Worker},
};

/// The given files, and the `.toml` files below the given folders in order of their names.
pub fn case_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    fn below(folder: &Path, found: &mut Vec<PathBuf>) -> std::io::Result<()> {
        let mut entries = fs::read_dir(folder)?.collect::<std::io::Result<Vec<_>>>()?;
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            if entry.file_type()?.is_dir() {
                below(&entry.path(), found)?;
            } else if entry.path().extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
            {
                found.push(entry.path());
            }
        }
        Ok(())
    }
    let mut files = Vec::new();
    for path in paths {
        let before = files.len();
        if path.is_dir() {
            below(path, &mut files).map_err(|error| Error::Usage(format!("{}: {error}", path.display())))?;
        } else {
            files.push(path.clone());
        }
        if files.len() == before {
            return Err(Error::Usage(format!("{} holds no .toml case", path.display())));
        }
    }
    Ok(files)
}

/// Runs stored cases, each in a fresh process, and writes the report. No known failure excuses one.
pub fn replay(options: &Replay) -> Result<Report> {
    replay_watched(options, &())
}

pub fn replay_watched(options: &Replay, watcher: &dyn Watcher) -> Result<Report> {
    let Replay { subject, paths, out, same_process, no_scripts } = options;
    let cases = case_files(paths)?
        .into_iter()
        .map(|file| Ok((Case::read(&file)?, file)))
        .collect::<Result<Vec<_>>>()?;
    let launch = Launch::resolve(&subject.backend, subject.python.as_deref())?;
    let out = OutFolder::create(out.as_deref(), &subject.backend, "replay")?;
    let mut worker = start_workers(subject, &launch, 1)?.remove(0);
    let mut ledger = Ledger::new(subject, &worker, out);
    watcher.started(&ledger.save()?);
    let ending = cases.iter().try_for_each(|(case, file)| {
        interrupt::check()?;
        if !same_process {
            worker.refresh()?;
        }
        match replay_one(&mut worker, case, file, !same_process, &mut ledger, watcher) {
            Err(Error::Backend(message)) => ledger.base.errors.push(format!("{}: {message}", file.display())),
            other => other?,
        }
        Ok(())
    });
    let ending = ending.and_then(|()| if *no_scripts { Ok(()) } else { add_scripts(&worker, &mut ledger) });
    finish(ledger, ending)
}

fn replay_one(
    worker: &mut Worker,
    case: &Case,
    file: &Path,
    fresh: bool,
    ledger: &mut Ledger,
    watcher: &dyn Watcher,
) -> Result<()> {
    let traits = model::survey(case).unwrap_or_default();
    if let Some(reason) = obstacle(&worker.scope, &traits) {
        ledger.base.replays.push(skipped(file, reason));
        return Ok(());
    }
    let mut trial = execute::run(worker, case)?;
    // A busy machine can kill or starve a worker, and then it does not happen again.
    let silent = |failure: &&execute::Failure| {
        failure.breaks(Clause::ValidNoHang) || failure.breaks(Clause::ValidNoCrash)
    };
    if let Some(failure) = trial.failure.as_ref().filter(silent).filter(|_| fresh)
        && triage::confirm(worker, failure.clone(), &[])?.is_none()
    {
        worker.refresh()?;
        trial = triage::patiently(worker, |worker| execute::run(worker, case))?;
    }
    ledger.count(case, &traits, &trial);
    ledger.base.replays.push(replayed(file, &trial, &worker.scope));
    trial.advisory.iter().try_for_each(|advisory| ledger.note_advisory(advisory))?;
    if let Some(failure) = trial.failure {
        let cause = Cause { source: Some(file.to_owned()), ..Cause::new(failure) };
        ledger.store(&cause)?;
        watcher.found(&ledger.findings(&cause));
        ledger.causes.push(cause);
    }
    Ok(())
}

/// Runs a stored case as part of a search, where known failures do excuse it.
pub fn examine_stored(job: &mut Job<'_>, (file, case): &(PathBuf, Case)) -> Result<()> {
    let traits = model::survey(case).unwrap_or_default();
    let result = match obstacle(&job.worker.scope, &traits) {
        Some(reason) => Some(skipped(file, reason)),
        None => job
            .examine(Case { about: Default::default(), ..case.clone() }, &traits)?
            .map(|trial| replayed(file, &trial, &job.worker.scope)),
    };
    job.ledger().base.replays.extend(result);
    Ok(())
}

/// Why a backend cannot run a case.
fn obstacle(scope: &Scope, traits: &Traits) -> Option<String> {
    let everywhere = Scope::everything(scope.accelerators);
    Some(match scope.objection(traits)? {
        item if !everywhere.allows(item) => {
            format!("it needs more accelerators than there are, for `{item}`: try --devices sim")
        }
        Trait::Operation(operation) => format!("the backend does not offer `{operation}`"),
        Trait::Feature(feature) => format!("the backend does not accept `{feature}`"),
    })
}

fn skipped(file: &Path, reason: String) -> Replayed {
    Replayed {
        file: file.to_owned(),
        skipped: Some(reason),
        caveat: None,
        held: Vec::new(),
        broken: Vec::new(),
    }
}

fn replayed(file: &Path, trial: &Trial, scope: &Scope) -> Replayed {
    let broken: Vec<_> = trial.failure.iter().flat_map(execute::Failure::clauses).collect();
    let held = trial
        .exercised
        .iter()
        .copied()
        .filter(|clause| scope.stance(*clause) == Stance::Claimed && !broken.contains(clause));
    let skipped = trial.declined.as_ref().map(|reason| format!("the adapter declined a step: {reason}"));
    Replayed { file: file.to_owned(), skipped, caveat: trial.caveat.clone(), held: held.collect(), broken }
}

/// Reduces a stored case on a backend. Returns nothing if the case does not fail there.
pub fn reduce_stored(subject: &Subject, case: &Case) -> Result<Option<execute::Failure>> {
    let launch = Launch::resolve(&subject.backend, subject.python.as_deref())?;
    let mut worker = start_workers(subject, &launch, 1)?.remove(0);
    if let Some(reason) = obstacle(&worker.scope, &model::survey(case).unwrap_or_default()) {
        return Err(Error::Backend(format!("the case cannot run: {reason}")));
    }
    let Some(failure) = execute::run(&mut worker, case)?.failure else { return Ok(None) };
    let clause = failure.breaches[0].0;
    triage::shrink(&mut worker, Cause::new(failure), clause).map(|cause| Some(cause.failure))
}
