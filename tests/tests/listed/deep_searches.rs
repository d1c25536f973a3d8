//! Long searches of the reference: at length, and under faults.

use libtest_mimic::Trial;
use offcheck::{Exit, case::FaultKind, protocol::Devices};

use crate::{
    support::{self, SEED, run, search},
    trial,
};

const CASES: u64 = 50_000;
/// How often each invariant must be put to the test in that many cases.
const EXERCISED: u64 = 200;
const FAULTS: u64 = 10_000;
const KILLS: u64 = 500;
/// The faults are gathered from runs of this many cases, and from at most so many runs.
const FAULT_BATCH: u64 = 5000;
const FAULT_BATCHES: u64 = 40;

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

pub fn trials() -> Vec<Trial> {
    vec![
        trial("deep_searches::reference_holds::cpu", || reference_holds(Devices::Cpu)),
        trial("deep_searches::reference_holds::sim", || reference_holds(Devices::Sim)),
        trial("deep_searches::reference_survives_faults_and_kills", reference_survives_faults_and_kills),
    ]
}
