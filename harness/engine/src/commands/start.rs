//! Starting workers, with a first look at each, so that a broken adapter gets one clear message and
//! no findings.

use std::thread;

use offcheck_protocol::{
    Action, AddressReuse, Answer, Clause, Device, Devices, Kind, Operation, Reply, Request, Status,
};

use crate::{
    case::{Case, ModuleSpec, Op},
    oracle::{
        exact::World,
        invariants::{Observation, StateDiff},
    },
    report::wording::words,
    support::{
        error::{Error, Result},
        values::decode,
    },
    worker::{Launch, Subject, Worker, base},
};

/// Mostly failing cases run on a baseline, so one of its workers can serve several jobs. Those that are only
/// forks cost so little that no job has to wait for one.
const JOBS_PER_WORKER: usize = 3;

/// Starts workers side by side, and returns them once each has passed its smoke check.
pub fn start_workers(subject: &Subject, launch: &Launch, count: usize) -> Result<Vec<Worker>> {
    side_by_side(0..count, |_| start_worker(subject, launch))
}

pub fn start_worker(subject: &Subject, launch: &Launch) -> Result<Worker> {
    let mut worker = Worker::start(launch, subject.devices, subject.limits())?;
    smoke_check(&mut worker).map(|()| worker)
}

/// The source and the workers of `--baseline`, if it is given.
pub fn start_baseline(
    subject: &Subject,
    name: Option<&String>,
    launch: &Launch,
    jobs: usize,
) -> Result<Option<(base::Source, Vec<Worker>)>> {
    let Some(name) = name else { return Ok(None) };
    let source = base::resolve(name, launch, subject.devices)?;
    let are_forks = source.launch.is_built_in() && subject.devices != Devices::Cuda;
    let count = if are_forks { jobs } else { jobs.div_ceil(JOBS_PER_WORKER) };
    let workers = start_workers(subject, &source.launch, count);
    let unusable = |error| match error {
        Error::Backend(problem) => {
            let hint =
                if name.starts_with("git:") { "\nIts commit lacks any file that git ignores." } else { "" };
            Error::Backend(format!("the baseline does not start: {problem}{hint}"))
        }
        other => other,
    };
    Ok(Some((source, workers.map_err(unusable)?)))
}

/// Gives each item a thread, and waits for all of them.
pub fn side_by_side<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread::scope(|threads| {
        let running: Vec<_> = items.into_iter().map(|item| threads.spawn(|| work(item))).collect();
        let ended = running.into_iter().map(|thread| thread.join());
        ended.map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}

/// Builds a plain model, reads it back and runs it. No offloading is involved, so whatever goes
/// wrong is in the worker's own part.
fn smoke_check(worker: &mut Worker) -> Result<()> {
    let case = Case {
        modules: vec![ModuleSpec::new("a", Kind::Linear), ModuleSpec::new("b", Kind::Linear)],
        ..Case::default()
    };
    let world = World::new(&case, std::path::Path::new("")).expect("the smoke case is valid");
    let build = Action::Build { tree: world.nets[0].to_wire(0, false), device: Device::Cpu };
    ask(worker, "begin a case", Request::Begin { reuse: AddressReuse::Never })?;
    let act = |action| Request::Act { model: 0, action, fault: None, options: Default::default() };
    ask(worker, "build two linear layers", act(build))?;

    let models = match ask(worker, "describe a plain model", Request::Look { values: true })? {
        Reply::Looked(models) if models.len() == 1 => models,
        _ => {
            return Err(
                worker.broken("asked to `look` at one model, it must answer `looked` with one snapshot")
            );
        }
    };
    let diff = StateDiff::between(
        &world,
        &Observation { models: models.into(), values: true, ..Observation::default() },
    );
    let (values, StateDiff { names, metadata, rest, .. }) = (diff.first_value(), diff);
    if let Some(wrong) = names.mismatch.or(metadata.mismatch).or(values).or(rest.parameters.mismatch) {
        let [what, expected, observed] = words(Clause::StateValues, &wrong);
        let problem = format!(
            "in a plain model that nothing has touched, {what} should be {expected} but is {observed}"
        );
        return Err(worker.broken(&problem));
    }

    if worker.capabilities.allows(Operation::Forward) {
        let (_, plan) = world.after(&Op::Forward {}.into()).expect("the smoke case is valid");
        let reply = ask(worker, "run a plain model", act(plan.action))?;
        let expected = plan.pass.expect("a forward has a pass").output;
        let right = matches!(reply, Reply::Acted(outcome) if matches!(&outcome.answer, Some(Answer::Output { value, .. }) if decode(value).eq(decode(&expected))));
        if !right {
            return Err(worker.broken(
                "a plain model of two linear layers does not give the output that docs/reference/protocol.md defines",
            ));
        }
    }
    ask(worker, "end a case", Request::End {}).map(drop)
}

fn ask(worker: &mut Worker, purpose: &str, request: Request) -> Result<Reply> {
    match worker.ask(&request)? {
        Ok(Reply::Acted(offcheck_protocol::Outcome {
            status: Status::Raised { error, message, .. },
            ..
        })) => Err(worker.broken(&format!("it cannot {purpose}: {error}: {message}"))),
        Ok(Reply::Acted(offcheck_protocol::Outcome { status: Status::Declined { reason }, .. })) => {
            Err(worker.broken(&format!("it declines to {purpose}, which every backend must do: {reason}")))
        }
        Ok(reply) => Ok(reply),
        Err(breakdown) => Err(worker.broken(&format!("it cannot {purpose}: {breakdown}"))),
    }
}
