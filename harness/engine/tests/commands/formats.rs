//! What is written beside report.json. Merging one shard is the quick way to have a report rendered.

use pulldown_cmark::{Event, Options, Parser, Tag};
use quick_junit::TestCaseStatus;
use serde_json::{Value, json};

use crate::support::{Desk, add_finding, assert_has, report, set_status};

const HOSTILE: &str = "EVIL <script>x</script> \"q' ]]> a|b \\| `c` ``` [l](http://e.example) **b** \u{1b}[31m\u{7}\u{0}\u{9b}\u{202e}\u{ffff}\r\n```\n# EVIL {{ 1 }}";

fn render(report: &Value, status: i32) -> (Desk, String) {
    let desk = Desk::new();
    desk.store("in", report);
    let said = desk.offcheck("merge in --out out --verbose", status);
    (desk, said)
}

/// Each test's name, and "passed", "failed" or the reason that it was skipped.
fn junit(desk: &Desk) -> Vec<(String, String)> {
    let junit = quick_junit::Report::deserialize_from_str(&desk.read("out/junit.xml")).unwrap();
    let outcome = |status| match status {
        TestCaseStatus::Success { .. } => "passed".to_owned(),
        TestCaseStatus::Skipped { message, .. } => message.unwrap().into_string(),
        _ => "failed".to_owned(),
    };
    let tests = junit.test_suites.into_iter().flat_map(|suite| suite.test_cases);
    tests.map(|test| (test.name.into_string(), outcome(test.status))).collect()
}

#[test]
fn only_what_held_passes_in_junit() {
    let mut report = report(1, 1);
    set_status(&mut report, "stays-meta.buffers", "not-claimed");
    set_status(&mut report, "ties-hold.write", "not-exercised");
    add_finding(&mut report, "fresh", "same-output.values", false);
    add_finding(&mut report, "old", "same-state.names", true);
    report["stale"] = json!(["mended"]);
    report["complete"] = false.into();
    let tests = junit(&render(&report, 3).0);
    let others = tests.iter().filter(|(_, outcome)| outcome != "passed");
    assert_eq!(
        others.map(|(name, outcome)| format!("{name}: {outcome}")).collect::<Vec<_>>(),
        [
            "known failure mended: failed",
            "verdict: failed",
            "stays-meta.buffers: not claimed",
            "same-output.values: failed",
            "same-state.names: known to fail: old",
            "ties-hold.write: not exercised",
        ]
    );
    assert!(tests.contains(&("stays-meta.parameters".into(), "passed".into())));
}

#[test]
fn a_junit_test_keeps_its_identity_from_version_to_version() {
    let identities = |version: &str| {
        let mut report = report(1, 1);
        (report["library"]["version"], report["library"]["torch"]) = (version.into(), version.into());
        report["stale"] = json!(["mended"]);
        let file = format!("/cache/assets-{version}/corpora/live/a.toml");
        report["replays"] = json!([{ "file": file, "skipped": "no disk", "held": [], "broken": [] }]);
        let text = render(&report, 1).0.read("out/junit.xml");
        assert_has(&text, &[&format!("toy {version}")]);
        let junit = quick_junit::Report::deserialize_from_str(&text).unwrap();
        assert_eq!(junit.time.unwrap().as_secs_f64(), 1.5);
        let tests = Vec::from_iter(junit.test_suites.into_iter().flat_map(|suite| suite.test_cases));
        assert!(tests.iter().all(|test| test.time.is_none()));
        Vec::from_iter(
            tests
                .into_iter()
                .map(|test| format!("{} {}", test.classname.unwrap().as_str(), test.name.as_str())),
        )
    };
    assert_eq!(identities("1.0"), identities("2.0"));
    assert_has(
        &identities("1.0").join("\n"),
        &["offcheck.toy.sim.ties-hold ties-hold.write", "offcheck.toy.sim.run corpora/live/a.toml"],
    );
}

#[test]
fn each_real_model_is_a_junit_test() {
    let mut report = report(1, 1);
    let models =
        [("bad", "violated"), ("good", "held"), ("odd", "skipped"), ("old", "violated"), ("worse", "held")];
    for (name, status) in models {
        report["models"][format!("type:{name}")] =
            json!({ "status": status, "reason": "a reason", "layouts": {}, "steps": [], "untested": {} });
    }
    add_finding(&mut report, "fresh", "same-output.values", false)["models"] =
        json!(["type:bad", "type:worse"]);
    add_finding(&mut report, "old", "same-state.names", true)["models"] = json!(["type:bad", "type:old"]);
    let tests = junit(&render(&report, 1).0).into_iter().filter(|(name, _)| name.starts_with("type:"));
    assert_eq!(
        Vec::from_iter(tests.map(|(name, outcome)| format!("{name} {outcome}"))),
        [
            "type:bad failed",
            "type:good passed",
            "type:odd a reason",
            "type:old known to fail: old",
            "type:worse failed"
        ]
    );
}

#[test]
fn every_format_names_known_failures_devices_observer_and_additions() {
    let mut report = report(1, 1);
    add_finding(&mut report, "old", "same-state.names", true);
    let (desk, said) = render(&report, 0);
    for text in [said, desk.read("out/junit.xml"), desk.read("out/summary.md"), desk.read("out/report.html")]
    {
        assert_has(
            &text,
            &["known to fail", "2 simulated CUDA devices", "its own observations", "library: rollback"],
        );
    }
    assert_has(&desk.read("out/report.html"), &[r#"<header class="known-to-fail">"#]);
}

#[test]
fn the_page_draws_a_finding_and_fetches_nothing() {
    let mut report = report(1, 1);
    add_finding(&mut report, "fresh", "same-output.values", false);
    let page = render(&report, 1).0.read("out/report.html");
    // Rows are 28 pixels high, and the tie is between the second and the fourth.
    let arc = r#"<path d="M4 42A24 28 0 0 1 4 98"/>"#;
    let failing = r#"<li class="failing"><code>second step"#;
    assert_has(
        &page,
        &[arc, failing, "hook: loads its own", "offloaded to disk", "offcheck replay", "fresh.py of in"],
    );
    for fetch in ["src=", "href=\"h", "href=\"/", "url(", "@import", "<script"] {
        assert!(!page.contains(fetch), "{fetch}");
    }
}

fn hostile_report() -> Value {
    let mut report = report(1, 1);
    for (cause, clause, known) in [("fresh", "same-output.values", false), ("old", "same-state.names", true)]
    {
        let finding = add_finding(&mut report, cause, clause, known);
        for field in [
            "title", "link", "message", "cause", "reason", "subject", "expected", "observed", "error",
            "origin", "stderr",
        ] {
            finding[field] = format!("{HOSTILE}{cause}").into();
        }
    }
    for field in ["name", "version", "torch"] {
        report["library"][field] = HOSTILE.into();
    }
    report["advisories"] = json!([report["findings"][0]]);
    (report["errors"], report["stale"]) = (json!([HOSTILE]), json!([HOSTILE]));
    report["declined"] = json!({ HOSTILE: 1 });
    report
}

/// Checks that the hostile text is there, and only as code. Returns the cells of the table's header.
fn check_markdown(markdown: &str) -> usize {
    let (mut fenced, mut shown, mut header) = (false, 0, 0);
    for event in Parser::new_ext(markdown, Options::ENABLE_TABLES) {
        match event {
            Event::Start(Tag::CodeBlock(_)) => fenced = true,
            Event::End(pulldown_cmark::TagEnd::CodeBlock) => fenced = false,
            Event::Start(Tag::Table(columns)) => header = columns.len(),
            Event::Code(code) => shown += usize::from(code.contains("a|b") && code.contains("`c` ``` [l]")),
            Event::Text(text) => assert!(fenced || !text.contains("EVIL"), "{text}"),
            Event::Html(_) | Event::InlineHtml(_) | Event::Start(Tag::Link { .. }) => panic!("{event:?}"),
            _ => {}
        }
    }
    assert!(shown >= 2, "{markdown}");
    header
}

#[test]
fn what_a_backend_says_stays_text() {
    let (desk, said) = render(&hostile_report(), 1);
    let (page, summary) = (desk.read("out/report.html"), desk.read("out/summary.md"));
    let (table, markdown) = (desk.offcheck("compare in", 1), desk.offcheck("compare in --markdown", 1));
    let (screen, bug) = (desk.offcheck("merge in --out short", 1), desk.read("out/findings/fresh.md"));
    for text in [&said, &screen, &bug, &page, &summary, &desk.read("out/junit.xml"), &table, &markdown] {
        assert_has(text, &["EVIL"]);
        let unprintable = |c: &char| (c.is_control() && *c != '\n') || matches!(c, '\u{202e}' | '\u{ffff}');
        assert_eq!(text.chars().find(unprintable), None, "{text}");
    }
    assert!(!page.contains("<script") && !page.contains("\"q'"));
    assert_has(&page, &["&lt;script&gt;", "{{ 1 }}"]);
    assert_eq!((check_markdown(&summary), check_markdown(&markdown)), (4, 2));
    assert!(junit(&desk).iter().any(|(_, outcome)| outcome.contains("<script>x</script> \"q' ]]>")));
}

#[test]
fn the_docs_describe_every_field_of_a_report() {
    let mut report = report(1, 1);
    add_finding(&mut report, "fresh", "same-output.values", false);
    report["replays"] = json!([{ "file": "a.toml", "skipped": null, "held": [], "broken": [] }]);
    let written = render(&report, 1).0.json("out/report.json");
    let (docs, finding) = (include_str!("../../../../docs/reference/reports.md"), &written["findings"][0]);
    for object in [&written, &written["library"], &written["replays"][0], finding, &finding["tree"][0]] {
        for field in object.as_object().unwrap().keys() {
            assert!(docs.contains(&format!("`{field}`")), "docs/reference/reports.md lacks `{field}`");
        }
    }
}

#[test]
fn what_went_unjudged_shows_wherever_the_verdict_does() {
    let mut report = report(1, 1);
    report["declined"] = json!({ "rare": 1, "no promise": 8 });
    report["replays"] = json!([{ "file": "a.toml", "skipped": "no disk", "held": [], "broken": [] }]);
    let (desk, said) = render(&report, 0);
    for text in [said, desk.read("out/summary.md"), desk.read("out/report.html")] {
        assert_has(&text, &["9 of 10 cases", "no promise", "Skipped 1 of 1 stored case", "no disk"]);
    }
    assert!(
        junit(&desk).iter().any(|(name, outcome)| name.contains("a.toml") && outcome.contains("no disk"))
    );
}

#[test]
fn files_of_the_users_own_are_never_replaced() {
    let desk = Desk::new();
    desk.store("in", &report(1, 1));
    for name in ["mine/summary.md", "model.py"] {
        desk.write(name, "mine");
    }
    assert_has(&desk.offcheck("merge in --out mine", 2), &["summary.md"]);
    for command in ["import model.py:build", "reduce toy.py case.toml"] {
        assert_has(&desk.offcheck(&format!("{command} --out model.py"), 2), &["not a case file"]);
    }
    assert_eq!([desk.read("mine/summary.md"), desk.read("model.py")], ["mine", "mine"]);
}
