//! A search from start to end: its workers, known failures and baselines, its cases, and its report.

use std::{
    hash::{BuildHasher, RandomState},
    panic::resume_unwind,
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::Instant,
};

pub use super::campaign::Extras;
use super::{
    Search,
    baselines::{self, Baselines},
    campaign::Campaign,
    job::Job,
    models::{self, Plan, Survey},
    settings,
};
use crate::{
    case::{Case, Stance},
    commands::{
        console::Watcher,
        ledger::Ledger,
        start::{side_by_side, start_workers},
    },
    findings::{
        Cause,
        baseline::Baseline,
        known::{Known, KnownFile},
    },
    oracle::exact,
    report::{self, Attempt, Report},
    support::error::{Error, Result},
    worker::{Worker, coverage, execute, watch::Watch},
};

pub const DEFAULT_CASES: u64 = 2000;
/// Each worker has a torch of its own, so more would cost more in memory than they gain.
const MOST_DEFAULT_JOBS: usize = 8;

/// Searches a backend for failures, and writes the report and each finding's case.
///
/// An interruption or an error during the search gives a report that is not `complete`. Only what
/// keeps the search from starting, or the report from being written, is an `Err`. The report then has
/// that error too, if there is a folder for it.
pub fn run(search: &Search) -> Result<Report> {
    run_watched(search, &Extras::default(), &())
}

pub fn random_seed() -> u64 {
    // Short enough to type, and to survive any JSON parser.
    RandomState::new().hash_one(0) % 1_000_000_000
}

pub fn run_watched(search: &Search, extras: &Extras<'_>, watcher: &dyn Watcher) -> Result<Report> {
    search.attempt().make(|attempt| run_in(attempt, search, extras, watcher))
}

fn run_in(
    attempt: &mut Attempt,
    search: &Search,
    extras: &Extras<'_>,
    watcher: &dyn Watcher,
) -> Result<Report> {
    let seed = search.seed.unwrap_or_else(random_seed);
    // Everything that the user gave is read before anything slow starts.
    let tree = search.from.as_deref().map(Case::read).transpose()?;
    search.known.as_deref().map(KnownFile::read).transpose()?;
    if tree.as_ref().is_some_and(|tree| tree.real.is_some()) {
        return Err(Error::Usage(
            "--from takes a tree, and this is the case of a real model: use --model".into(),
        ));
    }
    let of_models = !search.model.is_empty();
    let launch = search.subject.launch()?;
    search.baseline.iter().try_for_each(|name| crate::worker::base::check(name, &launch))?;
    let launch = if of_models { launch.for_real_models(&search.model)? } else { launch };
    let shard = search.shard.map_or(String::new(), |shard| format!("-shard-{}", shard.index));
    let out = attempt.folder(&format!("{seed}{shard}"))?;
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let jobs = search.jobs.map_or(cores.min(MOST_DEFAULT_JOBS), usize::from);
    let jobs = if of_models { jobs.min(models::most_jobs(&search.model)) } else { jobs };
    if search.coverage && launch.python.is_none() {
        return Err(Error::Usage(format!("--coverage needs a Python adapter, and {} is none", launch.name)));
    }
    let mut tested = launch.clone();
    tested.coverage = search.coverage.then(Default::default);
    let (workers, chosen) = thread::scope(|threads| {
        let chosen = threads.spawn(|| baselines::start_chosen(search, &launch, jobs));
        (
            start_workers(&search.subject, &tested, jobs),
            chosen.join().unwrap_or_else(|panic| resume_unwind(panic)),
        )
    });
    let mut workers = workers?;
    let chosen = chosen?.map(|(source, older)| Baseline::new(source, older, &workers[0].capabilities));

    let mut ledger = Ledger::new(&search.subject, &workers[0], out);
    (ledger.base.seed, ledger.base.shard) = (Some(seed), search.shard);
    ledger.base.cases_asked = search.cases_asked();
    ledger.base.from_digest = tree.as_ref().map(|tree| format!("{:016x}", tree.fingerprint()));
    ledger.base.baseline = chosen.as_ref().map(|chosen| report::Baseline {
        name: chosen.name.clone(),
        version: chosen.version.clone(),
        fixed: Vec::new(),
    });
    let watch_change = |older: Option<&Arc<Baseline>>, workers: &mut [Worker]| {
        let watch = Watch::new(&mut workers[0], older.map_or(&[], |older| &older.source.folders))?;
        workers.iter_mut().for_each(|worker| worker.watch.clone_from(&watch));
        Ok::<_, Error>(watch)
    };
    ledger.watch = watch_change(chosen.as_ref(), &mut workers)?;
    let plan = Plan::new(search, &mut workers[0])?;
    if of_models {
        ledger.base.from_digest = plan.as_ref().map(|plan| plan.digest(search));
    }
    let known = read_known(search, &workers[0])?;
    ledger.base.settings = settings::of(search, &known, chosen.as_deref(), plan.as_ref());
    watcher.started(&ledger.save()?);
    let (in_models, in_trees): (Vec<_>, Vec<_>) =
        known.into_iter().partition(|known| known.entry.site.is_some());
    if !of_models {
        check_witnesses(&mut workers[0], in_trees, &mut ledger)?;
    }
    let baselines = match chosen {
        Some(chosen) => Baselines::chosen(chosen),
        None => {
            let can_show = |known: &&Known| plan.as_ref().is_some_and(|plan| plan.concerns(known));
            let in_models = in_models.iter().filter(can_show).map(|known| &known.entry);
            let entries: Vec<_> =
                ledger.causes.iter().filter_map(|it| it.known.as_ref()).chain(in_models).collect();
            let (baselines, notes) = Baselines::for_known(search, &workers[0], &entries)?;
            ledger.base.unchecked_excuses = notes;
            baselines
        }
    };
    // A certificate is about the code itself, whatever it was changed from.
    let older = baselines.sole(&ledger.causes).filter(|_| extras.enough.is_none());
    if baselines.chosen.is_none() {
        ledger.watch = watch_change(older.as_ref(), &mut workers)?;
    }
    // Trees leave generated models their time. A search that ends when it has seen enough needs no reserve.
    let share = plan.as_ref().and_then(|plan| plan.generated);
    let reserve = share.and_then(|share| share.time).filter(|_| extras.enough.is_none()).unwrap_or_default();
    let of_trees = &Search { time: search.time.map(|time| time - reserve), ..search.clone() };
    let campaign = match of_models {
        true => None,
        false => Some(Campaign::new(
            of_trees,
            extras,
            (seed, tree),
            &workers[0],
            &mut ledger,
            (&baselines, older),
        )?),
    };

    ledger.started = Instant::now();
    let ledger = Mutex::new(ledger);
    let mut workers = Ok(workers);
    if let Some(campaign) = campaign {
        let work = |worker| {
            let mut job = Job::new(worker, &ledger, watcher, &baselines);
            campaign.work(&mut job).map(|()| job.worker)
        };
        workers = workers.and_then(|workers| side_by_side(workers, work));
    }
    if let Some(plan) = &plan {
        let survey =
            Survey { search, seed, plan, ledger: &ledger, watcher, baselines: &baselines, known: &in_models };
        workers = workers.and_then(|workers| survey.run(workers));
        if let Some(share) = share {
            let cases = ledger.lock().unwrap_or_else(PoisonError::into_inner).base.cases;
            let share = if extras.enough.is_some() { share.after(cases) } else { share };
            workers = workers.and_then(|workers| survey.generate(workers, share));
        }
    }
    let mut ledger = ledger.into_inner().unwrap_or_else(PoisonError::into_inner);
    ledger.stopped = Some(Instant::now());
    if let Some(reached) = &tested.coverage {
        workers = workers.and_then(|mut workers| {
            ledger.base.coverage = Some(report::Coverage::of(coverage::functions(&mut workers, reached)?));
            Ok(workers)
        });
    }
    let ending = match workers {
        // A source is only read when its turn comes.
        Err(Error::Usage(problem)) if of_models => return ledger.save().and(Err(Error::Usage(problem))),
        Ok(workers) if !search.no_scripts => ledger.add_scripts(&workers[0], search.no_known),
        workers => workers.map(drop),
    };
    ledger.finish(ending)
}

fn read_known(search: &Search, worker: &Worker) -> Result<Vec<Known>> {
    let file = match &search.known {
        _ if search.no_known => None,
        None if search.baseline.is_some() => None,
        None => KnownFile::shipped(&worker.declaration.name)?,
        own => own.clone(),
    };
    file.map_or(Ok(Vec::new()), |file| {
        KnownFile::read(&file)?.for_version(&file, &worker.declaration.version)
    })
}

/// Admits each entry whose witness still fails as it says, and marks the others stale. One whose
/// witness needs what this backend or machine lacks is neither.
fn check_witnesses(worker: &mut Worker, known: Vec<Known>, ledger: &mut Ledger) -> Result<()> {
    for Known { entry, witness } in known {
        let claimed =
            entry.clauses.iter().any(|clause| worker.capabilities.stance(*clause) == Stance::Claimed);
        let obstacle = worker.capabilities.obstacle(&exact::survey(&witness).unwrap_or_default());
        if let Some(why) = obstacle.or((!claimed).then(|| "the backend claims none of its clauses".into())) {
            ledger.base.skipped_known.insert(entry.name(), why);
            continue;
        }
        let mut trial = execute::run(worker, &witness)?;
        if !trial.failure.as_ref().is_some_and(|failure| entry.describes(failure)) {
            worker.refresh()?;
            trial = execute::run(worker, &witness)?;
        }
        let advised = entry.clauses.iter().any(|clause| trial.advises(*clause));
        match trial.failure {
            Some(failure) if entry.describes(&failure) && failure.tags.has_all(&entry.needs) => {
                let cause = Cause {
                    needs: entry.needs.clone(),
                    known: Some(entry),
                    count: 0,
                    reduced: true,
                    ..Cause::new(failure)
                };
                ledger.store(&cause)?;
                ledger.causes.push(cause);
            }
            // What the backend no longer promises has not been fixed.
            None if trial.declined.is_some() || advised => {
                let why = trial.declined.or(trial.unpromised).unwrap_or("it breaks only an advisory".into());
                ledger.base.skipped_known.insert(entry.name(), why);
            }
            otherwise => {
                ledger.base.stale.push(entry.name());
                // A witness that fails in another way has found something new.
                if let Some(cause) = otherwise.map(Cause::new) {
                    ledger.store(&cause)?;
                    ledger.causes.push(cause);
                }
            }
        }
    }
    if worker.declaration.forks { worker.refresh() } else { Ok(()) }
}
