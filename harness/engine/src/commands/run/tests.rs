//! Each safeguard against a false accusation, on each kind of case.

mod luck;

use std::{fs, path::Path};

use offcheck_protocol::{Devices, Operation};
use parking_lot::Mutex;
use rstest::rstest;

use super::{
    Search,
    baselines::Baselines,
    campaign::Source,
    job::{Job, Shared, Tally},
    trees::{Extras, Trees},
};
use crate::{
    case::Case,
    commands::{console::Console, ledger::Ledger},
    findings::{Shows, baseline::Baseline, triage},
    oracle::tags_of,
    report::{OutFolder, Report},
    support::error::Exit,
    worker::{Worker, base, execute},
};

const TOY: &str = include_str!("../../../tests/commands/toys/offloads.py");
const OPTIONS: &str = "offcheck.Options('offload', flavour=['a', 'b', 'c'])";
const CASES: [&str; 3] = [
    "modules = [{ path = 'a', kind = 'linear' }]\nsteps = [{ op = 'offload' }, { op = 'forward' }]",
    "[real]\nlayout = { way = 'offload', to = 'cpu' }\nsteps = ['forward']\nmodel.source = 'offcheck.models.sample:model'",
    "[real]\nlayout = { way = 'offload', to = 'cpu' }\nsteps = ['forward']\nmodel = { source = 'generated', after = ['plain'] }",
];

/// A correct library, but for a line that runs first when it offloads. `once()` is true the first time for each case.
fn start(folder: &Path, name: &str, line: &str) -> (Search, Worker) {
    let mark = folder.join("mark").display().to_string();
    let once = format!("def once():\n    return not os.path.exists({mark:?}) and not os.mkdir({mark:?})\n");
    let planted = TOY
        .replace(
            "    rejects =",
            &format!("    generated_models = True\n    options = {OPTIONS}\n    rejects ="),
        )
        .replace("        hosted = {}\n", &format!("        {line}\n        hosted = {{}}\n"));
    let file = folder.join(name);
    fs::write(&file, format!("import itertools, offcheck, os\n{planted}\nCALLS = itertools.count()\n{once}"))
        .unwrap();
    let mut search = Search::new(file.to_str().unwrap());
    search.subject.devices = Devices::Cpu;
    let worker = Worker::start(&search.subject.launch().unwrap(), Devices::Cpu, search.subject.limits());
    (search, worker.unwrap())
}

fn shared<'a>(search: &'a Search, worker: &Worker, out: OutFolder, console: &'a Console) -> Shared<'a> {
    let ledger = Mutex::new(Ledger::new(&search.subject, worker, out));
    let (writer, baselines, older, untried, avoided) = Default::default();
    Shared { writer, search, ledger, console, baselines, older, untried, avoided }
}

/// Has a job judge a case of each kind, perhaps against a baseline, and checks the report of each.
fn judge_each_kind(now: &str, before: Option<&str>, check: impl Fn(&Report)) {
    let folder = tempfile::tempdir().unwrap();
    let (search, mut worker) = start(folder.path(), "now.py", now);

    let baseline = before.map(|line| {
        let older = start(folder.path(), "before.py", line).1;
        let (launch, (folders, tested, commit)) = (older.launch.clone(), Default::default());
        Baseline::new(base::Source { launch, folders, tested, commit }, vec![older], &worker.capabilities)
    });
    for (index, text) in CASES.iter().enumerate() {
        println!("{text}");
        let _ = fs::remove_dir(folder.path().join("mark"));
        let case: Case = format!("format = 1\n{text}").parse().unwrap();
        let out = OutFolder::create(Some(&folder.path().join(index.to_string())), "toy", "").unwrap();
        let (baselines, console) =
            (baseline.clone().map(Baselines::chosen).unwrap_or_default(), Console::default());
        let shared = Shared { baselines, ..shared(&search, &worker, out, &console) };
        let mut job = Job::new(worker, &shared);
        job.start_afresh().unwrap();
        let ending = job.examine(&case, Tally::Case(&tags_of(&case))).map(drop);
        worker = job.worker;
        check(&shared.ledger.into_inner().finish(ending).unwrap());
    }
}

#[track_caller]
fn assert_no_verdict(report: &Report, why: &str) {
    assert_eq!((report.exit(), report.errors.concat().contains(why)), (Exit::Error, true), "{report}");
}

#[test]
fn a_regression_is_confirmed_reduced_and_laid_at_the_change() {
    judge_each_kind("raise RuntimeError", Some("pass"), |report| {
        let [finding] = &report.findings[..] else { panic!("{report}") };
        assert!(finding.passes_on.is_some() && finding.reduced && !finding.known, "{report}");
        assert_eq!((finding.shows, finding.steps.len()), (Shows::Always, 1));
    });
}

#[rstest]
#[case(Devices::Cuda, "no-race.host", false)]
#[case(Devices::Cuda, "same-state.names", true)]
#[case(Devices::Sim, "no-race.host", true)]
fn on_real_devices_a_race_that_is_not_promised_against_may_give_wrong_values(
    #[case] devices: Devices,
    #[case] clause: &str,
    #[case] fails: bool,
) {
    let folder = tempfile::tempdir().unwrap();
    let line = format!("self.unpromised('why', {clause:?}); model.a.weight.data.add_(1)");
    let (_, mut worker) = start(folder.path(), "toy.py", &line);
    worker.devices = devices;
    let case: Case = format!("format = 1\n{}", CASES[0]).parse().unwrap();
    assert_eq!(execute::run(&mut worker, &case).unwrap().failure.is_some(), fails);
}

#[test]
fn a_case_that_is_newly_declined_is_a_regression() {
    judge_each_kind("raise offcheck.Declined('no')", Some("pass"), |it| {
        assert_no_verdict(it, "now declined: no")
    });
}

#[test]
fn an_old_bug_that_the_baseline_shows_only_by_chance_is_old() {
    let sometimes = "if next(CALLS) % 5 == 4: raise RuntimeError";
    judge_each_kind("raise RuntimeError", Some(sometimes), |report| {
        assert_eq!(Vec::from_iter(report.findings.iter().map(|it| it.known)), [true], "{report}");
    });
}

#[test]
fn a_case_that_fails_otherwise_on_the_baseline_is_reduced_until_the_two_can_be_compared() {
    // The baseline lacks a fix for the first case of a process, behind which lies the same bug.
    let hidden = "raise (ValueError if once() else RuntimeError)";
    judge_each_kind(
        "raise RuntimeError if len(list(model.parameters())) else offcheck.Declined('')",
        Some(hidden),
        |report| {
            assert_eq!(report.new_findings().count(), 0, "{report}");
            assert!(report.findings[0].known, "{report}");
        },
    );
}

#[test]
fn a_baseline_that_the_adapter_does_not_fit_gives_no_verdict() {
    judge_each_kind("if once(): raise RuntimeError", Some("raise ValueError"), |it| {
        assert_no_verdict(it, "passes none of")
    });
}

#[test]
fn a_disk_over_its_quota_is_not_the_librarys_bug() {
    judge_each_kind("raise OSError(122, 'Disk quota exceeded')", None, |it| {
        assert_no_verdict(it, "free some space")
    });
}

#[test]
fn a_failure_that_does_not_come_again_is_said_to_show_sometimes() {
    judge_each_kind("if once(): raise RuntimeError", None, |report| {
        assert_eq!(report.findings[0].shows, Shows::Sometimes, "{report}");
    });
}

#[test]
fn a_crash_that_does_not_come_again_is_the_machines() {
    judge_each_kind("if once(): os.abort()", None, |report| assert_eq!(report.findings, [], "{report}"));
}

#[test]
fn a_tree_goes_on_without_the_feature_that_its_failure_needs() {
    let (folder, console, extras) = (tempfile::tempdir().unwrap(), Console::default(), Extras::default());
    let (search, worker) = start(folder.path(), "now.py", "if list(model.buffers()): raise RuntimeError");
    let shared = shared(&search, &worker, OutFolder::open(folder.path()).unwrap(), &console);
    let trees =
        Trees::new(&search, &extras, (1, None, Vec::new()), false, &worker, &mut shared.ledger.lock())
            .unwrap();
    let mut job = Job::new(worker, &shared);
    let counts = || {
        let ledger = shared.ledger.lock();
        (ledger.causes.iter().map(|it| it.count).sum::<u64>(), ledger.base.operations[&Operation::Forward])
    };
    let (mut failed, mut went_on) = (0, 0);
    for number in 0..40 {
        let before = counts();
        trees.take(&mut job, number).unwrap();
        failed += u32::from(counts().0 > before.0);
        went_on += u32::from(counts().0 > before.0 && counts().1 > before.1);
    }
    assert!(failed > 8 && 10 * went_on > 8 * failed, "{went_on} of {failed}");
}

#[rstest]
#[case::any("'flavour' in self.options", &["option:flavour"])]
#[case::one("self.options.get('flavour') == 'b'", &["option:flavour", "option:flavour=b"])]
fn a_finding_needs_the_value_of_an_option_only_if_another_passes(#[case] when: &str, #[case] needs: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let mut worker = start(folder.path(), "now.py", &format!("if {when}: raise RuntimeError")).1;
    let case = "format = 1\nmodules = [{ path = 'a', kind = 'linear' }]\n\
                steps = [{ op = 'offload', options = { flavour = 'b' } }]";
    let failure = triage::attempt(&mut worker, &case.parse().unwrap()).unwrap().unwrap();
    let cause = triage::reduced(&mut worker, &failure).unwrap();
    assert_eq!(Vec::from_iter(cause.needs.into_iter().map(String::from)), needs);
}
