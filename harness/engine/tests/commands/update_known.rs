use crate::support::{Desk, TOY, assert_has};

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
fn findings_come_and_go_and_the_users_words_stay() {
    let (desk, run) = (Desk::new(), format!("run {TOY} --cases 40 --no-scripts"));
    desk.write("ci/known.toml", OTHER_VERSION);
    desk.write("ci/ancient.toml", "format = 1\nsteps = [{ op = 'infer-map' }]");

    assert_has(&desk.offcheck(&format!("TOY_BUG=1 {run} --update-known ci/known.toml"), 0), &["added"]);
    let added = r#"witness = "known-witnesses/accepts-valid.no-error-"#;
    assert_has(
        &desk.read("ci/known.toml"),
        &[OTHER_VERSION, r#"versions = ">=1.0""#, r#"errors = ["Refused"]"#, added],
    );
    assert_has(&desk.offcheck(&format!("TOY_BUG=1 {run} --known ci/known.toml"), 0), &["known to fail"]);

    assert_has(&desk.offcheck(&format!("{run} --update-known ci/known.toml"), 0), &["removed"]);
    assert_eq!(desk.read("ci/known.toml"), OTHER_VERSION);
}

#[test]
fn a_new_file_starts_from_the_shipped_entries() {
    let desk = Desk::new();
    // At this version no shipped entry applies to the toy, whatever its name.
    desk.write("toy.py", &crate::support::ADAPTER.replace(r#""toy""#, r#""accelerate""#));
    desk.offcheck(&format!("TOY_VERSION=0.0.1 run {TOY} --cases 5 --update-known new/known.toml"), 0);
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
