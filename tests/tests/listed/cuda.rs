//! Real GPUs give the verdicts that simulated devices give. Without one, these are listed as ignored.
//!
//! A seed makes the same cases only for the same number of devices. So verdicts are compared by run,
//! and then by replaying on simulated devices the very cases that failed on real ones.

use std::{env, fs};

use libtest_mimic::Trial;
use offcheck::{
    Exit, Report,
    protocol::{Devices, Invariant},
    report::{Finding, Shows, Status},
};
use offcheck_tests::Mutant;

use crate::{
    support::{self, SEED, run, search},
    trial,
};

const REFERENCE_CASES: u64 = 1500;
const ACCELERATE_CASES: u64 = 500;
/// They need one accelerator, and no memory counter: the reference has those only when simulated.
const MUTANTS: [&str; 4] =
    ["dispatch-unties", "usable-device-says-cpu", "checkout-shares-host-store", "commit-misses-loaded-copy"];

/// By the driver's device files, since nextest lists every binary and that must start nothing.
fn has_gpu() -> bool {
    let hidden = env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| matches!(list.trim(), "" | "-1"));
    // WSL has one `dxg` for all of its GPUs.
    let is_gpu =
        |name: &str| name == "dxg" || name.strip_prefix("nvidia").is_some_and(|n| n.parse::<u32>().is_ok());
    let mut files = fs::read_dir("/dev").into_iter().flatten().flatten();
    !hidden && files.any(|file| is_gpu(&file.file_name().to_string_lossy()))
}

fn assert_shows_when_simulated(backend: &str, report: &Report, finding: &Finding) {
    let replayed = support::replay(backend, Devices::Sim, report.folder.join(&finding.case));
    assert!(replayed.broken.contains(&finding.clause), "simulated: {replayed:?}\nreal: {report}");
}

fn reference_holds() {
    let [real, simulated] = [Devices::Cuda, Devices::Sim]
        .map(|devices| run(search(&support::reference(), devices, SEED, REFERENCE_CASES)).report);
    support::assert_holds(&real, 1);
    support::assert_holds(&simulated, 1);
}

fn accelerate_gets_the_same_verdicts() {
    let [real, simulated] = [Devices::Cuda, Devices::Sim].map(|devices| {
        let mut search = search("accelerate", devices, SEED, ACCELERATE_CASES);
        search.fail_fast = false;
        run(search)
    });
    let (real, simulated) = (&real.report, &simulated.report);
    assert_ne!(real.exit(), Exit::Error, "{real}");
    assert_eq!(real.exit(), simulated.exit(), "real: {real}\nsimulated: {simulated}");
    assert_eq!(real.stale, simulated.stale);
    // With one GPU, what needs two is never tried. So only a violation must carry over.
    let violated = |report: &Report, name: &Invariant| report.invariants[name].status == Status::Violated;
    for invariant in real.invariants.keys().filter(|invariant| violated(real, invariant)) {
        assert!(violated(simulated, invariant), "{invariant} is violated only on real devices: {real}");
    }
    for finding in real.new_findings().filter(|finding| finding.shows == Shows::Always) {
        assert_shows_when_simulated("accelerate", real, finding);
    }
}

fn mutant_is_caught_on_both(name: &str) {
    let (backend, clause) = (support::mutant(name), Mutant::named(name).expect("it is in the table").clause);
    let (real, finding) = support::hunt(&backend, Devices::Cuda, clause);
    assert_shows_when_simulated(&backend, &real.report, &finding);
    support::assert_passes(Devices::Cuda, real.report.folder.join(&finding.case), &[]);
    support::hunt(&backend, Devices::Sim, clause);
}

pub fn trials() -> Vec<Trial> {
    let backends = [
        trial("cuda::reference_holds", reference_holds),
        trial("cuda::accelerate_gets_the_same_verdicts", accelerate_gets_the_same_verdicts),
    ];
    let mutants =
        MUTANTS.map(|name| trial(format!("cuda::caught_on_both::{name}"), || mutant_is_caught_on_both(name)));
    let ignored = !has_gpu();
    backends.into_iter().chain(mutants).map(|trial| trial.with_ignored_flag(ignored)).collect()
}
