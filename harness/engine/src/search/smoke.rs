//! A first look at a backend, so that a broken adapter gets one clear message and no findings.

use offcheck_protocol::{Action, AddressReuse, Answer, Device, Kind, Operation, Reply, Request, Status};

use crate::{
    case::{Case, ModuleSpec, Op},
    error::Result,
    invariants::{Drift, Sight},
    model::World,
    values::decode,
    worker::Worker,
};

/// Builds a plain model, reads it back and runs it. No offloading is involved, so whatever goes
/// wrong is in the worker's own part.
pub fn check(worker: &mut Worker) -> Result<()> {
    let case = Case {
        modules: vec![ModuleSpec::new("a", Kind::Linear), ModuleSpec::new("b", Kind::Linear)],
        ..Case::default()
    };
    let world = World::new(&case, std::path::Path::new("")).expect("the smoke case is valid");
    let build = Action::Build { tree: world.nets[0].to_wire(0, false), device: Device::Cpu };
    ask(worker, "begin a case", Request::Begin { reuse: AddressReuse::Never })?;
    ask(worker, "build two linear layers", Request::Act { model: 0, action: build, fault: None })?;

    let models = match ask(worker, "describe a plain model", Request::Look { values: true })? {
        Reply::Looked(models) if models.len() == 1 => models,
        _ => {
            return Err(
                worker.broken("asked to `look` at one model, it must answer `looked` with one snapshot")
            );
        }
    };
    let drift = Drift::between(&world, &Sight { models, values: true, ..Sight::default() });
    if let Some(wrong) = [
        drift.names.mismatch.clone(),
        drift.metadata.mismatch.clone(),
        drift.first_value(),
        drift.rest.parameters.mismatch,
    ]
    .into_iter()
    .flatten()
    .next()
    {
        return Err(worker.broken(&format!(
            "in a plain model that nothing has touched, {} should be {} but is {}",
            wrong.subject, wrong.expected, wrong.observed
        )));
    }

    if worker.scope.allows(Operation::Forward) {
        let (_, script) = world.after(&Op::Forward {}.into()).expect("the smoke case is valid");
        let reply =
            ask(worker, "run a plain model", Request::Act { model: 0, action: script.action, fault: None })?;
        let expected = script.pass.expect("a forward has a pass").output;
        let right = matches!(reply, Reply::Acted(outcome) if matches!(&outcome.answer, Some(Answer::Output { value, .. }) if decode(value).eq(decode(&expected))));
        if !right {
            return Err(worker.broken(
                "a plain model of two linear layers does not give the output that docs/protocol.md defines",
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
        Ok(reply) => Ok(reply),
        Err(breakdown) => Err(worker.broken(&format!("it cannot {purpose}: {breakdown}"))),
    }
}
