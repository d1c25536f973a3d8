//! The reference passes generated and hand-written cases, and a seed decides the cases.

use std::fs;

use offcheck::{
    Exit,
    protocol::{
        Clause::{self, *},
        Devices,
    },
};
use rstest::rstest;

use crate::support::{self, SEED, reference, run, search};

const CASES: u64 = 1500;

/// A tie across a block's boundary, and a buffer that may be offloaded with the block.
const TREE: &str = r#"format = 1
modules = [
  { path = "embed", kind = "embedding" },
  { path = "block", class = "Layer", residual = true },
  { path = "block.up", kind = "linear" },
  { path = "block.down", kind = "linear" },
  { path = "head", kind = "linear" },
]
tensors = [{ path = "block.up.scale", role = "buffer" }]
ties = [["block.up.weight", "head.weight"]]
"#;

const SURGERY: &str = r#"
  { op = "forward" },
  { op = "checkout", tensor = "block.up.weight" },
  { op = "commit", tensor = "block.up.weight" },
  { op = "forward" },
  { op = "rollback", tensor = "block.up.weight" },
  { op = "remove" },
  { op = "forward" },
"#;

fn assert_passes(devices: Devices, case: &str, clauses: &[Clause]) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("case.toml");
    fs::write(&file, case).unwrap();
    support::assert_passes(devices, file, clauses);
}

#[rstest]
#[case::cpu(Devices::Cpu)]
#[case::sim(Devices::Sim)]
fn holds_every_invariant(#[case] devices: Devices) {
    let report = run(search(&reference(), devices, SEED, CASES)).report;
    support::assert_holds(&report, 1);
    assert_eq!((report.cases, report.devices), (CASES, devices));
}

#[test]
fn passes_the_smallest_whole_case() {
    let case = r#"format = 1
modules = [
  { path = "a", kind = "linear" },
  { path = "block.b", kind = "linear" },
  { path = "c", kind = "linear" },
]
ties = [["a.weight", "c.weight"]]
steps = [
  { op = "dispatch", map = { a = 0, block = "disk", c = 0 } },
  { op = "forward" },
]
"#;
    assert_passes(Devices::Sim, case, &[OutputValues, TiesStorage, MetaParameters, MemoryTieOnce]);
}

#[rstest]
#[case::cpu_and_disk(Devices::Cpu, r#"op = "dispatch", map = { "" = "cpu", block = "disk" }"#)]
#[case::all_on_disk(Devices::Cpu, r#"op = "offload", to = "disk""#)]
#[case::streamed_from_host(Devices::Sim, r#"op = "offload", to = "cpu", device = 1"#)]
#[case::two_devices(Devices::Sim, r#"op = "dispatch", map = { embed = 0, block = "disk", head = 1 }"#)]
fn passes_surgery_on_a_tie(
    #[case] devices: Devices,
    #[case] placing: &str,
    #[values("per_leaf", "ancestor", "chained")] layout: &str,
) {
    let (steps, exercised) = match layout {
        "per_leaf" => (format!("{{ {placing} }},"), PlacementBuffers),
        "ancestor" => (format!(r#"{{ {placing}, preload = ["Layer"], buffers = true }},"#), MetaBuffers),
        _ => {
            let hook = |before| format!(r#"{{ op = "add-hook", module = "block.up", before = {before} }}"#);
            (format!("{}, {{ {placing} }}, {},", hook(true), hook(false)), RemovalHooks)
        }
    };
    let clauses =
        [exercised, MetaParameters, OutputValues, CommitApplied, TiesWrite, RollbackBytes, RemovalTies];
    assert_passes(devices, &format!("{TREE}steps = [{steps}{SURGERY}]"), &clauses);
}

#[test]
fn a_seed_gives_the_same_cases_on_any_number_of_jobs() {
    let cases = |seed, jobs| {
        let mut search = search(&reference(), Devices::Sim, seed, 100);
        search.jobs = Some(jobs);
        let report = run(search).report;
        assert_eq!(report.exit(), Exit::Clean, "{report}");
        (report.cases_digest, report.operations, report.clauses)
    };
    let alone = cases(SEED, 1);
    assert_eq!(alone, cases(SEED, 3));
    assert_ne!(alone.0, cases(SEED + 1, 1).0);
}
