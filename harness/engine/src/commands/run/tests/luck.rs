//! Bugs that need a reused address or a race, on each kind of case. The CPU stands in for a GPU.

use super::*;
use crate::{case::Capabilities, commands::run::witnesses, findings::known::KnownFile, oracle::twin::Site};

const SPOIL: &str = "[it.data.add_(1) for it in model.parameters()]";
const REUSED: &str = "torch.empty(77).data_ptr() == torch.empty(77).data_ptr()";
const ON_GPU: &str = "not torch.cuda.is_available()";
const RACE: &str = "x = torch.ones(9, device='cuda'); s = torch.cuda.Stream(); s.__enter__(); x.add_(1); s.__exit__(None, None, None); x.sum()";
const VALUES: &str = "'same-output.values', 'same-state.values'";

fn case(text: &str) -> Case {
    format!("format = 1\n{text}").parse().unwrap()
}

#[rstest]
#[case::in_placing(format!("if {REUSED}: {SPOIL}"), true)]
#[case::in_a_forward(
    format!("model.register_forward_hook(lambda *it: tree_map_only(torch.Tensor, torch.neg, it[2]) if {REUSED} else None)"),
    true
)]
#[case::fails_anyway(SPOIL.into(), false)]
fn a_real_model_keeps_reuse_only_if_its_failure_needs_it(#[case] line: String, #[case] needs: bool) {
    let folder = tempfile::tempdir().unwrap();
    let (_, on_cpu) = start(folder.path(), "toy.py", &line);
    let mut worker = Worker::start(&on_cpu.launch, Devices::Sim, on_cpu.limits).unwrap();
    for text in &CASES[1..] {
        assert_eq!(execute::run(&mut worker, &case(text)).unwrap().failure.is_none(), needs);
        let reusing = case(&format!("reuse = 'immediate'\n{text}"));
        let failure = execute::run(&mut worker, &reusing).unwrap().failure.unwrap();
        assert_eq!(failure.needs_reuse(), needs);
        assert_eq!(failure.place().unwrap().starts_with("a freed address"), needs);
        assert_eq!(failure.case.to_string().contains("\nreuse = \"immediate\"\n\n[real]"), needs);
        let in_edits = text.replace("[real]", "reuse = 'immediate'\n[real]\nreuse_only_in_edits = true");
        assert_eq!(execute::run(&mut worker, &case(&in_edits)).unwrap().failure.is_none(), needs);
    }
}

#[rstest]
#[case::a_known_address_bug(format!("if {ON_GPU} or {REUSED}: {SPOIL}"), false, true)]
#[case::a_known_race(format!("if {ON_GPU}: {SPOIL}\n        else: {RACE}"), true, true)]
#[case::a_bug_that_takes_no_luck(SPOIL.into(), false, false)]
#[case::one_beside_a_known_race(SPOIL.into(), true, false)]
#[case::a_bug_that_only_a_gpu_shows(format!("if {ON_GPU}: {SPOIL}"), false, false)]
fn on_a_gpu_only_what_simulated_devices_show_to_be_known_is_excused(
    #[case] line: String,
    #[case] races: bool,
    #[case] excused: bool,
) {
    let (folder, console) = (tempfile::tempdir().unwrap(), Console::default());
    let (search, mut worker) = start(folder.path(), "toy.py", &line);
    let toy = folder.path().join("toy.py");
    fs::write(&toy, fs::read_to_string(&toy).unwrap() + "Toy.claims += ('no-race',)\n").unwrap();
    worker.declaration.accelerators = 1;
    worker.capabilities = Capabilities::declared(&worker.declaration).unwrap();
    let (file, mut simulated) = (folder.path().join("known.toml"), None);
    for (index, text) in CASES.iter().enumerate() {
        let witness = if races { case(text).up_to(0) } else { case(&format!("reuse = 'immediate'\n{text}")) };
        fs::write(folder.path().join("witness.toml"), witness.to_string()).unwrap();
        let (clauses, need, site) = match races {
            true => ("'no-race.streams'", "offload", ["no-race.streams, under offload", "no-race.streams"]),
            false => (
                VALUES,
                "address-reuse",
                ["a freed address is used again in a model that has ties", "a freed address is used again"],
            ),
        };
        let site = index.checked_sub(1).map_or(String::new(), |it| format!("site = '{}'\n", site[it]));
        let needs = if races && index > 0 { String::new() } else { format!("needs = ['{need}']\n") };
        let entry = "[[known]]\nid = 'luck'\nversions = '*'\nreason = ''\nwitness = 'witness.toml'";
        fs::write(&file, format!("format = 1\n{entry}\nclauses = [{clauses}]\n{site}{needs}")).unwrap();
        let untried = KnownFile::read(&file).unwrap().for_version(&file, "1").unwrap();

        worker.devices = Devices::Cuda;
        let out = OutFolder::create(Some(&folder.path().join(index.to_string())), "toy", "").unwrap();
        let shared = Shared { untried, ..shared(&search, &worker, out, &console) };
        let steering = witnesses::check_all(&mut worker, &shared.untried, &mut shared.ledger.lock()).unwrap();
        // No race is claimed on a GPU.
        assert_eq!(steering.len(), usize::from(!races));
        let mut job = Job::new(worker, &shared);
        job.simulated = simulated;
        let ending = job.examine(&case(text), Tally::Case(&tags_of(&case(text)))).map(drop);
        (worker, simulated) = (job.worker, job.simulated);
        let report = shared.ledger.into_inner().finish(ending).unwrap();
        let met = report.findings.iter().any(|it| it.known && it.count > 0);
        let exit = if excused { Exit::Clean } else { Exit::Violated };
        assert_eq!((met, report.exit(), report.stale.len()), (excused, exit, 0), "{text}\n{report}");
    }
}

#[rstest]
#[case::named(Some("offcheck.models.sample:model"), 2)]
#[case::generated(None, 200)]
fn a_search_reuses_addresses_for_real_models_unasked(#[case] model: Option<&str>, #[case] cases: u64) {
    let folder = tempfile::tempdir().unwrap();
    let line = format!("if type(model).__name__ in ('Sample', 'Net') and {REUSED}: {SPOIL}");
    let (mut search, _) = start(folder.path(), "toy.py", &line);
    (search.subject.devices, search.out) = (Devices::Sim, Some(folder.path().join("out")));
    (search.seed, search.cases, search.no_scripts) = (Some(1), Some(cases), true);
    search.model.extend(model.map(str::to_owned));
    let report = crate::run(&search).unwrap();
    let needs_it = |site: &Site| site.key.starts_with("a freed address");
    assert!(report.findings.iter().flat_map(|it| &it.site).any(needs_it), "{report}");
}
