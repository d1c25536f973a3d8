//! Long searches: the reference at length and under faults, and every mutant on many seeds.

mod support;

use std::process::ExitCode;

use offcheck::{Exit, case::FaultKind, protocol::Devices};
use offcheck_tests::Mutant;
use support::{DEFAULT_CASES, SEED, run, search, trial};

const CASES: u64 = 50_000;
/// How often each invariant must be put to the test in that many cases.
const EXERCISED: u64 = 200;
const FAULTS: u64 = 10_000;
const KILLS: u64 = 500;
/// The faults are gathered from runs of this many cases, and from at most so many runs.
const FAULT_BATCH: u64 = 5000;
const FAULT_BATCHES: u64 = 40;
const SEEDS: u64 = 30;

fn reference_holds(devices: Devices) {
    let report = run(search(&support::reference(), devices, SEED, CASES)).report;
    support::assert_holds(&report, EXERCISED);
    assert_eq!(report.cases, CASES);
}

fn reference_survives_faults_and_kills() {
    let (mut faults, mut kills) = (0, 0);
    for seed in (SEED + 1..).take(FAULT_BATCHES as usize) {
        let report = run(search(&support::reference(), Devices::Sim, seed, FAULT_BATCH)).report;
        assert_eq!(report.exit(), Exit::Clean, "{report}");
        for (kind, count) in report.faults {
            *if kind == FaultKind::Kill { &mut kills } else { &mut faults } += count;
        }
        println!("after seed {seed}: {faults} faults and {kills} kills");
        if faults >= FAULTS && kills >= KILLS {
            return;
        }
    }
    panic!("only {faults} faults and {kills} kills fired in {} cases", FAULT_BATCH * FAULT_BATCHES);
}

/// On simulated devices whatever the mutant needs, since those are the default.
fn is_killed_on_every_seed(mutant: &Mutant) {
    let (mut cases, mut survived) = (Vec::new(), Vec::new());
    for seed in 1..=SEEDS {
        let report = run(search(&support::mutant(mutant.name), Devices::Sim, seed, DEFAULT_CASES)).report;
        assert!(report.errors.is_empty(), "{report}");
        match report.findings.first() {
            Some(finding) => cases.push(finding.found_after_cases),
            None => survived.push(seed),
        }
    }
    assert!(survived.is_empty(), "it survives the seeds {survived:?}");
    cases.sort_unstable();
    println!("cases to kill: median {}, worst {}", cases[cases.len() / 2], cases[cases.len() - 1]);
}

fn main() -> ExitCode {
    let reference = [
        trial("reference_holds::cpu", || reference_holds(Devices::Cpu)),
        trial("reference_holds::sim", || reference_holds(Devices::Sim)),
        trial("reference_survives_faults_and_kills", reference_survives_faults_and_kills),
    ];
    let mutants = Mutant::all().map(|mutant| {
        trial(format!("killed_on_every_seed::{}", mutant.name), || is_killed_on_every_seed(mutant))
    });
    support::main(reference.into_iter().chain(mutants))
}
