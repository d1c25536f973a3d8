//! A script that exits 1 whatever the library does would be no evidence. So cases that a library passes
//! are dressed up as failures here, and their scripts must run to the end and find nothing.

use std::ops::Range;

use offcheck_protocol::{Clause, Operation};

use super::{Writer, try_scripts};
use crate::{
    case::{Case, Op},
    oracle::evidence::Topic,
    source::Source,
    worker::{
        Launch, Subject, Worker,
        execute::{self, Failure},
    },
};

/// Generated cases to look through for each operation.
const MOST_CASES: u64 = 3000;
/// Some options and combinations of steps cannot be recorded, so an operation gets several cases.
const ROUNDS: usize = 4;

fn has(case: &Case, operation: Operation) -> bool {
    case.steps.iter().any(|step| step.op.operation() == operation)
}

/// Cases that end in a forward and break nothing, which between them use these operations.
fn passing_cases(worker: &mut Worker, operations: &[Operation], numbers: &mut Range<u64>) -> Vec<Case> {
    let source = Source::new(1, worker.capabilities.clone(), None, Vec::new()).unwrap();
    let mut passing = Vec::<Case>::new();
    for (case, _) in numbers.map(|index| source.case(index)) {
        let rare = |operation| !passing.iter().any(|other| has(other, operation));
        if !operations.iter().copied().any(rare) {
            break;
        }
        let wanted = operations.iter().any(|operation| has(&case, *operation) && rare(*operation));
        let plain = case.steps.iter().all(|step| step.fault.is_none()) && case.reuse == Default::default();
        if wanted && plain && case.steps.last().is_some_and(|step| step.op == Op::Forward {}) {
            let trial = execute::run(worker, &case).unwrap();
            let whole = trial.operations.values().sum::<u64>() == case.steps.len() as u64;
            if whole && trial.failure.is_none() && trial.advisories.is_empty() && trial.declined.is_none() {
                passing.push(case);
            }
        }
    }
    passing
}

fn scripts_of_passing_cases_exit_with_0(backend: &str) {
    let (subject, launch) = (Subject::new(backend), Launch::resolve(backend, None).unwrap());
    let mut worker = Worker::start(&launch, subject.devices, subject.limits()).unwrap();
    let accuse = |case: &Case| {
        let breach = (Clause::OutputValues, Topic::Output.missing());
        Failure::new(case, case.steps.len() - 1, Default::default(), vec![breach])
    };
    let (mut missed, mut numbers) = (worker.declaration.operations.clone(), 0..MOST_CASES);
    // A second model is built only for a backend that takes two.
    missed.retain(|it| {
        *it != Operation::Build || worker.capabilities.allows(offcheck_protocol::Feature::TwoModels)
    });
    for _ in 0..ROUNDS {
        let failures: Vec<_> = passing_cases(&mut worker, &missed, &mut numbers).iter().map(accuse).collect();
        let titled =
            Vec::from_iter(failures.iter().map(|failure| (failure, "A false accusation".to_owned())));
        try_scripts(Writer::beside(&worker, false).unwrap().unwrap(), &titled, |attempt| {
            let case = &failures[attempt.finding].case;
            assert!(attempt.status == 0 && !attempt.shows, "{case}\n{attempt}");
            missed.retain(|operation| attempt.script.contains("adapter.") || !has(case, *operation));
        })
        .unwrap();
        if missed.is_empty() {
            break;
        }
    }
    assert!(missed.is_empty(), "no recorded script has {missed:?}");
}

#[test]
fn deep_scripts_clear_accelerate_where_it_is_right() {
    scripts_of_passing_cases_exit_with_0("accelerate");
}

#[test]
fn deep_scripts_clear_compressed_tensors_where_it_is_right() {
    scripts_of_passing_cases_exit_with_0("compressed-tensors");
}

#[test]
fn deep_scripts_clear_diffusers_where_it_is_right() {
    scripts_of_passing_cases_exit_with_0("diffusers");
}
