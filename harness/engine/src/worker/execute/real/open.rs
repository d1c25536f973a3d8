//! The real model that a worker has open, and the requests that take it through a case.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use offcheck_protocol::{
    Fault, Reply, Request, Status,
    real::{Ask, Kind, Layout, Look, Model, Outline, Planned, Seen, Told},
};

use crate::{
    case::real::RealCase,
    oracle::evidence::Breakdown,
    support::error::{Error, Result},
    worker::{Scratch, Worker, execute::ranks},
};

/// The worker keeps the time of each test itself, so this is only a last resort.
const LONGEST_SUITE: Duration = Duration::from_secs(6 * 3600);

/// An answer, or why there is none although neither the user nor the adapter is at fault.
pub type Fallible<T> = Result<std::result::Result<T, Stop>>;

#[derive(Debug, thiserror::Error)]
pub enum Stop {
    #[error("{0}")]
    Unbuilt(String),
    #[error("{0}{hint}", hint = if matches!(.0, Breakdown::Hung(_)) { ": see --step-timeout" } else { "" })]
    Broke(Breakdown),
}

pub struct Open {
    /// With its recipe.
    pub model: Model,
    pub outline: Arc<Outline>,
    folder: Scratch,
    /// Its checkpoint, as it was made.
    files: Files,
    /// What the twin did in the cases so far. Most layouts have the same twin.
    twins: Vec<(RealCase, Arc<[Seen]>)>,
}

/// The name of each file, with when it was last written.
type Files = BTreeSet<(String, Option<SystemTime>)>;

impl Open {
    /// Each run of a program has a fresh process anyway, so all that is kept is what its twin did.
    pub fn refresh(&mut self) -> bool {
        self.twins.clear();
        self.model.program.is_some()
    }

    fn written(&self) -> Option<Vec<String>> {
        let now = checkpoint(self.folder.path());
        let names: BTreeSet<_> =
            self.files.symmetric_difference(&now).map(|(name, _)| name.clone()).collect();
        (!self.files.is_empty()).then(|| Vec::from_iter(names))
    }
}

/// Bad input is an error.
pub fn ask(worker: &mut Worker, request: Ask) -> Fallible<Told> {
    Ok(ask_all(worker, 1, request)?.map(|mut each| each.swap_remove(0).1))
}

/// Each answer comes with its rank.
pub fn ask_all(worker: &mut Worker, processes: usize, request: Ask) -> Fallible<Vec<(usize, Told)>> {
    let mut ask = ranks::to_all(processes, &Request::Real(Box::new(request)));
    // The last rank always lags, so that work which they race for is done in the same order in every run.
    ask.late = Some(processes - 1);
    let replies = match ranks::ask(worker, ask)? {
        Ok(replies) => replies.each,
        Err(breakdown) => {
            worker.open = None;
            return Ok(Err(Stop::Broke(breakdown)));
        }
    };
    let mut each = Vec::new();
    for (rank, reply) in replies {
        let Reply::Real(told) = reply else { return Err(owes(worker)) };
        match *told {
            Told::BadInput(problem) => return Err(Error::Usage(problem)),
            Told::Unbuilt(reason) => return Ok(Err(Stop::Unbuilt(reason))),
            told => each.push((rank, told)),
        }
    }
    Ok(Ok(each))
}

pub fn owes(worker: &mut Worker) -> Error {
    worker.broken("its reply is not to the request about a real model")
}

/// Has the worker import what generated models need, in a process that has served no case.
pub fn warm(worker: &mut Worker) -> Result<Arc<[Kind]>> {
    if worker.warm.is_none() {
        if worker.declaration.forks {
            worker.refresh()?;
        }
        worker.warm = match worker.with_time_to_start(|worker| ask(worker, Ask::Warm {}))? {
            Ok(Told::Warm(kinds)) => Some(kinds.into()),
            Ok(_) => return Err(owes(worker)),
            Err(stop) => {
                return Err(worker.broken(&format!("it cannot import what generated models need: {stop}")));
            }
        };
    }
    Ok(worker.warm.clone().unwrap_or_default())
}

/// The worker's own folder may be in memory, where real weights would not fit.
pub fn parent_folder(worker: &Worker, model: &Model) -> PathBuf {
    if model.full_size || model.program.is_some() {
        std::env::temp_dir()
    } else {
        worker.scratch().to_owned()
    }
}

/// Builds a model, unless the worker has it open.
pub fn open(worker: &mut Worker, model: &Model) -> Fallible<Arc<Outline>> {
    let is_it = |open: &&Open| match model.recipe {
        Some(_) => open.model == *model,
        None => Model { recipe: None, ..open.model.clone() } == *model,
    };
    if let Some(open) = worker.open.as_ref().filter(is_it) {
        return Ok(Ok(open.outline.clone()));
    }
    // A program leaves its imports and its caches in the process.
    if worker.open.take().is_some_and(|open| open.model.program.is_some()) {
        worker.refresh()?;
    }
    let (folder, seconds) =
        (Scratch::below(&parent_folder(worker, model))?, worker.limits.step.as_secs_f64());
    let build = |worker: &mut Worker| {
        ask(worker, Ask::Open { model: model.clone(), folder: folder.path().to_owned(), seconds })
    };
    let told = match &model.program {
        Some(_) => worker.with_step_limit(LONGEST_SUITE, build),
        None if model.source.starts_with("type:") => build(worker),
        // It may mean a download.
        None => worker.with_time_to_start(build),
    };
    let outline = match told? {
        Ok(Told::Opened(outline)) => Arc::new(outline),
        Ok(_) => return Err(owes(worker)),
        Err(stop) => return Ok(Err(stop)),
    };
    let model = Model { recipe: outline.recipe.clone(), ..model.clone() };
    let files = checkpoint(folder.path());
    worker.open = Some(Open { model, outline: outline.clone(), folder, files, twins: Vec::new() });
    Ok(Ok(outline))
}

/// Takes one step of a case on the open model, and returns what each process saw. Step 0 places it.
///
/// The twin has as many, since a library may divide its work among them. If some have not done the step, there
/// is only the first of those.
pub fn take(
    worker: &mut Worker,
    case: &RealCase,
    step: usize,
    plain: bool,
    fault: Option<Fault>,
    look: Look,
) -> Fallible<Vec<(usize, Seen)>> {
    let request = if step == 0 {
        or_stop!(restore(worker));
        let files = opened(worker).folder.path().join("case");
        let _ = fs::remove_dir_all(&files);
        fs::create_dir_all(&files).map_err(Error::io("create", &files))?;
        let (layout, options) = (case.layout.clone(), case.options.clone());
        let cure = case.context.cure.clone().filter(|_| !plain);
        let (row_by_row, steps) = (case.context.row_by_row, case.steps.clone());
        let reuse = (case.reuse, case.reuse_only_in_edits);
        Ask::Place { layout, options, plain, reuse, row_by_row, cure, steps, look }
    } else {
        let (surgery, edits) = (case.surgery.clone(), case.last_edit(step) == Some(step));
        Ask::Step { step: case.written(step).to_owned(), surgery, edits, fault, look }
    };
    let mut each = Vec::new();
    for (rank, told) in or_stop!(ask_all(worker, case.ranks.unwrap_or(1), request)) {
        let Told::Seen(seen) = told else { return Err(owes(worker)) };
        each.push((rank, Seen { written: opened(worker).written(), ..*seen }));
    }
    Ok(Ok(each))
}

/// What the library's planner would make of a layout's budgets, for the open model or for that at its full size.
pub fn plan(worker: &mut Worker, layout: &Layout, full_size: bool) -> Result<Option<Planned>> {
    match ask(worker, Ask::Plan { layout: layout.clone(), full_size })? {
        Ok(Told::Planned(planned)) => Ok(planned),
        Ok(_) => Err(owes(worker)),
        Err(stop) => Err(worker.broken(&format!("its planner has stopped: {stop}"))),
    }
}

/// No case may meet what an earlier one did to the checkpoint.
fn restore(worker: &mut Worker) -> Fallible<()> {
    if opened(worker).written().is_some_and(|written| !written.is_empty()) {
        or_stop!(worker.with_time_to_start(|worker| ask(worker, Ask::Restore {})));
        let open = opened(worker);
        open.files = checkpoint(open.folder.path());
    }
    Ok(Ok(()))
}

/// Takes one side through a case, up to the first step that is not done.
pub fn walk(
    worker: &mut Worker,
    case: &RealCase,
    plain: bool,
    look: impl Fn(usize) -> Look,
) -> Fallible<Vec<Seen>> {
    let mut seen: Vec<Seen> = Vec::new();
    while seen.len() <= case.steps.len() && seen.last().is_none_or(|last| last.status == Status::Done) {
        let mut each = or_stop!(take(worker, case, seen.len(), plain, None, look(seen.len())));
        seen.push(each.swap_remove(case.context.rank.min(each.len() - 1)).1);
    }
    Ok(Ok(seen))
}

/// What the twin does in a case, and perhaps in further steps.
pub fn twin(worker: &mut Worker, case: &RealCase, look: impl Fn(usize) -> Look) -> Fallible<Arc<[Seen]>> {
    let outline = case.context.outline.as_ref();
    let shapes =
        |it: &RealCase| outline.and_then(|all| all.way(&it.layout)).is_some_and(|way| way.shapes_twin);
    let serves = |(other, _): &&(RealCase, _)| {
        (other.layout.device, other.layout.dtype, &other.surgery, &other.layout.before)
            == (case.layout.device, case.layout.dtype, &case.surgery, &case.layout.before)
            // There a way may decide what the twin goes through.
            && (!(case.is_generated() || shapes(case) || shapes(other)) || other.layout.way == case.layout.way)
            && other.ranks == case.ranks
            && other.context.row_by_row == case.context.row_by_row
            && other.steps.starts_with(&case.steps)
    };
    if let Some((_, seen)) = worker.open.iter().flat_map(|open| &open.twins).find(serves) {
        return Ok(Ok(seen.clone()));
    }
    let seen = walk(worker, case, true, look)?.map(Arc::<[Seen]>::from);
    if let Some((open, seen)) = worker.open.as_mut().zip(seen.as_ref().ok()) {
        // A step that failed says nothing of a case that leaves it out.
        let steps = case.steps[..seen.len() - 1].to_vec();
        open.twins.push((RealCase { steps, ..case.clone() }, seen.clone()));
    }
    Ok(seen)
}

fn checkpoint(folder: &Path) -> Files {
    let root = folder.join("checkpoint");
    let file = |entry: walkdir::DirEntry| {
        let written = entry.metadata().ok().and_then(|it| it.modified().ok());
        let name = entry.path().strip_prefix(&root).ok()?.display().to_string();
        (!entry.file_type().is_dir()).then_some((name, written))
    };
    walkdir::WalkDir::new(&root).into_iter().flatten().filter_map(file).collect()
}

fn opened(worker: &mut Worker) -> &mut Open {
    worker.open.as_mut().expect("a model is open")
}
