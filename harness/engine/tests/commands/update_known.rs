use crate::support::{Desk, OFFLOADED, QUICK, TOY, WORKER, assert_has};

const OTHER_VERSION: &str = "# Our own notes.
format = 1

# Only the old line has this.
[[known]]
id = 'ancient'
versions = '<0.5' # see the changelog
reason = 'In our words.'
clauses = ['accepts-valid.no-error']
needs = ['infer-map']
witness = 'ancient.toml'
";

#[test]
fn deep_findings_come_and_go_and_the_users_words_stay() {
    let (desk, run) = (Desk::new(), format!("run {TOY} --cases 40 --no-scripts"));
    desk.write("ci/known.toml", OTHER_VERSION);
    desk.write("ci/ancient.toml", "format = 1\nsteps = [{ op = 'infer-map' }]");

    assert_has(&desk.offcheck(&format!("TOY_BUG=1 {run} --update-known ci/known.toml"), 0), &["added"]);
    let added = r#"witness = "known-witnesses/accepts-valid.no-error-"#;
    assert_has(
        &desk.read("ci/known.toml"),
        &[OTHER_VERSION, r#"versions = ">=1.0""#, r#"errors = ["Refused"]"#, added],
    );
    assert_has(&desk.offcheck(&format!("TOY_BUG=1 {run} --known ci/known.toml"), 0), &["1 known failure"]);

    assert_has(&desk.offcheck(&format!("{run} --update-known ci/known.toml"), 0), &["removed"]);
    assert_eq!(desk.read("ci/known.toml"), OTHER_VERSION);
}

#[test]
fn a_new_file_starts_from_the_shipped_entries() {
    let desk = Desk::new();
    // At this version no shipped entry applies to the toy, whatever its name.
    let renamed = WORKER.replace("frozen-worker", "accelerate");
    desk.write("worker.py", &renamed.replace(r#""version": "1""#, r#""version": "0.0.1""#));
    desk.offcheck(&format!("run {QUICK} --update-known new/known.toml"), 0);
    let entries = |text: &str| {
        let known = text.parse::<toml::Table>().unwrap().remove("known");
        known.map_or(Vec::new(), |known| known.as_array().unwrap().clone())
    };
    let (ours, shipped) =
        (entries(&desk.read("new/known.toml")), entries(include_str!("../../../../known/accelerate.toml")));
    assert_eq!(ours.len(), shipped.len());
    for (ours, shipped) in ours.iter().zip(&shipped) {
        assert_eq!(ours["reason"], shipped["reason"]);
        let witness = ours["witness"].as_str().unwrap();
        assert!(witness.starts_with("known-witnesses/") && desk.path("new").join(witness).is_file());
    }
}

#[test]
fn a_broken_file_is_refused_and_left_alone() {
    let desk = Desk::new();
    desk.write("known.toml", "format = 1\n[[known");
    assert_has(&desk.offcheck(&format!("run {TOY} --update-known known.toml"), 2), &["known.toml"]);
    assert_has(
        &desk.offcheck(&format!("run {TOY} --update-known known.toml/below.toml"), 2),
        &["not a folder"],
    );
    assert_eq!(desk.read("known.toml"), "format = 1\n[[known");
}

const STALE: &str = "id = 'fixed', versions = '*', reason = 'No more.', clauses = ['accepts-valid.no-error'], \
                     needs = ['infer-map'], witness = 'case.toml'";

#[rstest::rstest]
#[case::tables(format!("# one\nformat = 1\n\n# two\n\n# three\n[[known]] # four\n{} # five\n\n# six\n", STALE.replace(", ", "\n")))]
#[case::inline(format!("# one\nformat = 1\n# two\nknown = [\n  # three\n  {{ {STALE} }}, # four\n  # five\n] # six\n"))]
#[case::empty("# one\r\nformat = 1 # two\r\n# three\r\nknown = [\r\n  # four\r\n] # five\r\n# six\r\n".to_owned())]
fn deep_comments_and_the_mode_stay(#[case] text: String) {
    use std::os::unix::fs::PermissionsExt;
    let (desk, run) = (Desk::new(), format!("TOY_BUG=1 run {TOY} --cases 20 --no-scripts"));
    desk.write("case.toml", "format = 1\nsteps = [{ op = 'infer-map' }]");
    desk.write("known.toml", &text);
    std::fs::set_permissions(desk.path("known.toml"), PermissionsExt::from_mode(0o600)).unwrap();
    desk.offcheck(&format!("{run} --update-known known.toml"), 0);
    let updated = desk.read("known.toml");
    let comments: Vec<_> = updated.lines().filter_map(|line| Some(line.split_once("# ")?.1)).collect();
    assert_eq!(comments, ["one", "two", "three", "four", "five", "six"], "{updated}");
    assert!(updated.contains("[[known]]") && !updated.contains("'fixed'"), "{updated}");
    assert_eq!(updated.matches('\r').count(), if text.contains('\r') { updated.lines().count() } else { 0 });
    assert_eq!(desk.path("known.toml").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[rstest::rstest]
#[case::only_the_root(
    "offcheck.adapters.accelerate import Accelerate",
    "__import__('accelerate').hooks.remove_hook_from_module(model)",
    "cpu"
)]
#[case::nothing("offloads import Toy", "pass", "sim")]
fn deep_the_same_run_passes_with_the_updated_file(
    #[case] base: &str,
    #[case] removal: &str,
    #[case] devices: &str,
) {
    let desk = Desk::new();
    desk.write("offloads.py", include_str!("toys/offloads.py"));
    let class = format!("class Mine(Base):\n    def remove(self, model):\n        {removal}");
    desk.write("toy.py", &format!("from {base} as Base\n{class}"));
    let run = format!("run toy.py --devices {devices} --jobs 1 --seed 1 --cases 15 --no-scripts");
    assert_has(&desk.offcheck(&format!("{run} --update-known known.toml"), 0), &["added"]);
    desk.offcheck(&format!("{run} --known known.toml"), 0);
}

#[test]
fn a_stale_entry_fails_the_run_unless_it_is_for_other_versions() {
    let desk = Desk::new();
    desk.write("healthy.toml", OFFLOADED);
    let entry = |id, versions| {
        format!(
            "[[known]]\nid = '{id}'\nversions = '{versions}'\nreason = 'none'\nclauses = ['stays-meta.parameters']\nneeds = ['offload']\nwitness = 'healthy.toml'\n"
        )
    };
    desk.write("known.toml", &format!("format = 1\n{}{}", entry("mended", "*"), entry("to-come", ">=99")));
    desk.offcheck(&format!("run {QUICK} --known known.toml --from healthy.toml --out out"), 1);
    assert_eq!(desk.json("out/report.json")["stale"], serde_json::json!(["mended"]));
}

#[test]
fn an_entry_whose_witness_cannot_run_is_named() {
    let desk = Desk::new();
    desk.write("ancient.toml", "format = 1\nmodules = [{ path = 'a', kind = 'linear' }]\nsteps = [{ op = 'offload' }, { op = 'infer-map' }]");
    desk.write("known.toml", &OTHER_VERSION.replace("<0.5", "*"));
    let said = desk.offcheck(&format!("run {QUICK} --known known.toml --verbose --out out"), 0);
    for text in [said, desk.read("out/summary.md"), desk.read("out/report.html")] {
        assert_has(&text, &["ancient", "nothing", "does not offer `infer-map`"]);
    }
}
