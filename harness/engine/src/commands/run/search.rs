//! A search from start to end: its workers, known failures and baselines, its cases, and its report.

use std::{
    hash::{BuildHasher, RandomState},
    panic::resume_unwind,
    sync::Arc,
    thread,
    time::Instant,
};

use offcheck_protocol::Operation;
use parking_lot::Mutex;

pub use super::trees::Extras;
use super::{
    Search,
    baselines::Baselines,
    campaign::{self, Source},
    job::{Job, Shared},
    models::{self, Generated, Models, Plan},
    settings,
    trees::Trees,
    witnesses,
};
use crate::{
    case::{Case, Tag},
    commands::{
        console::Console,
        ledger::Ledger,
        remedies,
        start::{start_baseline, start_workers},
    },
    findings::{
        baseline::Baseline,
        known::{Known, KnownFile},
    },
    report::{self, Attempt, Report},
    support::error::{Error, Result},
    worker::{Worker, coverage, watch::Watch},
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
    run_watched(search, &Extras::default(), &Console::default())
}

pub fn random_seed() -> u64 {
    // Short enough to type, and to survive any JSON parser.
    RandomState::new().hash_one(0) % 1_000_000_000
}

pub fn run_watched(search: &Search, extras: &Extras<'_>, console: &Console) -> Result<Report> {
    search.attempt().make(|attempt| run_in(attempt, search, extras, console))
}

fn run_in(attempt: &mut Attempt, search: &Search, extras: &Extras<'_>, console: &Console) -> Result<Report> {
    let seed = search.seed.unwrap_or_else(random_seed);
    // Everything that the user gave is read before anything slow starts.
    search.check_arguments()?;
    let tree = search.from.as_deref().map(Case::read).transpose()?;
    search.known.as_deref().map(KnownFile::read).transpose()?;
    if tree.as_ref().is_some_and(|tree| tree.real.is_some()) {
        return Err(Error::Usage(
            "--from takes a tree, and this is the case of a real model: use --model".into(),
        ));
    }
    let of_models = search.is_of_models();
    let launch = search.subject.launch()?;
    search.baseline.iter().try_for_each(|name| crate::worker::base::check(name, &launch))?;
    let launch = if of_models { launch.for_real_models(search.sources())? } else { launch };
    let shard = search.shard.map_or(String::new(), |shard| format!("-shard-{}", shard.index));
    let out = attempt.folder(&format!("{seed}{shard}"))?;
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let jobs = search.jobs.map_or(cores.min(MOST_DEFAULT_JOBS), usize::from);
    let jobs = if of_models { jobs.min(models::most_jobs(search)) } else { jobs };
    if search.coverage && launch.python.is_none() {
        return Err(Error::Usage(format!("--coverage needs a Python adapter, and {} is none", launch.name)));
    }
    let mut tested = launch.clone();
    tested.coverage = search.coverage.then(Default::default);
    let (workers, chosen) = thread::scope(|threads| {
        let chosen =
            threads.spawn(|| start_baseline(&search.subject, search.baseline.as_ref(), &launch, jobs));
        (
            start_workers(&search.subject, &tested, jobs),
            chosen.join().unwrap_or_else(|panic| resume_unwind(panic)),
        )
    });
    let mut workers = workers?;
    search.check_ranks(&workers[0])?;
    let chosen = chosen?.map(|(source, older)| Baseline::new(source, older, &workers[0].capabilities));

    let mut ledger = Ledger::new(&search.subject, &workers[0], out);
    (ledger.base.seed, ledger.base.shard) = (Some(seed), search.shard);
    ledger.base.cases_asked = search.cases_asked();
    ledger.base.from_digest = tree.as_ref().map(|tree| format!("{:016x}", tree.fingerprint()));
    ledger.base.baseline = chosen.as_deref().map(report::Baseline::of);
    let watch_change = |older: Option<&Arc<Baseline>>, workers: &mut [Worker]| {
        let watch = Watch::new(&mut workers[0], older.map_or(&[], |older| &older.source.folders))?;
        workers.iter_mut().for_each(|worker| worker.watch.clone_from(&watch));
        Ok::<_, Error>(watch)
    };
    ledger.watch = watch_change(chosen.as_ref(), &mut workers)?;
    let plan = Plan::new(search, seed, &mut workers[0], chosen.as_deref())?;
    if of_models {
        ledger.base.from_digest = plan.as_ref().map(|plan| plan.digest(search));
    }
    let known = read_known(search, &workers[0])?;
    ledger.base.settings = settings::of(search, &known, chosen.as_deref(), plan.as_ref());
    console.started(&ledger.save()?);
    let (mut untried, in_trees): (Vec<_>, Vec<_>) = known.into_iter().partition(|it| it.entry.site.is_some());
    let needs = in_trees.iter().flat_map(|known| &known.entry.needs);
    let avoided = needs.copied().filter(|need| matches!(need, Tag::Option(_))).collect();
    untried.retain(|known| plan.as_ref().is_some_and(|plan| plan.concerns(known)));
    let mut steering = Vec::new();
    if !of_models {
        steering = witnesses::check_all(&mut workers[0], &in_trees, &mut ledger)?;
        untried.extend(in_trees.into_iter().filter(|known| witnesses::is_left_to_luck(&workers[0], known)));
    }
    let baselines = match chosen {
        Some(chosen) => Baselines::chosen(chosen),
        None => {
            let in_models = untried.iter().map(|known| &known.entry);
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
    let generated =
        plan.as_ref().and_then(|plan| Some(Generated::new(seed, plan.generated?, extras.enough.is_some())));
    // A library that only has real models can do nothing with a tree.
    let acts = workers[0]
        .declaration
        .operations
        .iter()
        .any(|it| !matches!(it, Operation::Build | Operation::Forward));
    let mut trees = (!of_models && (acts || plan.is_none()))
        .then(|| {
            Trees::new(search, extras, (seed, tree, steering), older.is_some(), &workers[0], &mut ledger)
        })
        .transpose()?;
    // Trees leave generated models their time. A search that ends when it has seen enough needs no reserve.
    if let Some((trees, generated)) =
        trees.as_mut().zip(generated.as_ref()).filter(|_| extras.enough.is_none())
    {
        trees.time = trees.time.map(|time| time - generated.time().unwrap_or_default());
    }
    let models = plan.as_ref().map(|plan| Models::new(search, plan));
    let sources: [Option<&dyn Source>; 4] = [
        Some(extras),
        trees.as_ref().map(|it| it as _),
        models.as_ref().map(|it| it as _),
        generated.as_ref().map(|it| it as _),
    ];

    ledger.started = Instant::now();
    let (ledger, writer) = (Mutex::new(ledger), Mutex::default());
    let shared = Shared { search, ledger, writer, console, baselines, older, untried, avoided };
    let mut workers = sources.into_iter().flatten().try_fold(workers, |workers, source| {
        campaign::run(source, search.shard, workers, |worker| Job::new(worker, &shared))
    });
    let mut ledger = shared.ledger.into_inner();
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
        workers => workers.and_then(|mut workers| {
            console.searched();
            remedies::add(&mut ledger, &mut workers, !search.no_scripts, shared.writer.into_inner())
        }),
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
