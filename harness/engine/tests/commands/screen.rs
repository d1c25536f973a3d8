//! What a terminal shows. Merging one shard is the quick way to have a report shown.

use serde_json::{Value, json};

use crate::support::{Desk, add_finding, assert_has, report, set_status};

fn show(report: &Value, flags: &str, status: i32) -> (Desk, String) {
    let desk = Desk::new();
    desk.store("in", report);
    let said = desk.offcheck(&format!("merge in --out out {flags}"), status);
    (desk, said)
}

/// A report with a great deal of all that fails no run.
fn crowded() -> Value {
    let mut report = report(1, 1);
    (0..40).for_each(|at| _ = add_finding(&mut report, &format!("old-{at}"), "same-state.names", true));
    report["advisories"] = report["findings"].clone();
    set_status(&mut report, "no-race", "not-exercised");
    report["declined"] = json!({ "no promise": 3 });
    let line = |line| json!({ "file": "a.py", "function": "f", "line": line, "text": "return 1" });
    let unreached = Vec::from_iter((0..30).map(line));
    report["change"] =
        json!({ "lines": 40, "unreached": unreached, "not_followed": 0, "unread_files": 0, "variations": 0 });
    report
}

#[test]
fn a_run_that_passes_has_ten_lines_with_what_was_not_tested() {
    let said = show(&crowded(), "", 0).1;
    assert!(said.lines().count() <= 10, "{said}");
    assert_has(
        &said,
        &["races between streams", "3 declined cases", "No case ran 30 of 40", "40 known failures"],
    );
    assert!(said.lines().last().unwrap().starts_with("PASSED: no new findings"), "{said}");
    assert!(!said.contains("old-1") && !said.contains("same-state"), "{said}");
    assert_has(&show(&crowded(), "--verbose", 0).1, &["old-39", "same-state", "no promise"]);
}

#[test]
fn a_run_that_fails_has_fifty_lines_with_the_worst_first_and_the_verdict_last() {
    let mut report = crowded();
    for at in 0..60 {
        let clause = if at == 37 { "same-output.values" } else { "bounded-memory.leak" };
        let finding = add_finding(&mut report, &format!("new-{at:02}"), clause, false);
        (finding["title"], finding["needs"]) =
            (json!(format!("Title {at}")), json!([format!("option:a={at}")]));
    }
    report["errors"] = json!(["a traceback\n".repeat(100)]);
    let (desk, said) = show(&report, "", 1);
    assert!(said.lines().count() <= 50, "{said}");
    assert_has(&said, &["\n1. Title 37\n", "\n2. Title 0\n", " more.\n", "a traceback"]);
    assert!(said.lines().last().unwrap().starts_with("FAILED: 60 new findings"), "{said}");
    let page = desk.read("out/report.html");
    assert!(
        page.find(r##"href="#finding-1">Title 37<"##).unwrap() < page.find("<h2 id=\"invariants").unwrap()
    );
}

#[test]
fn a_bug_report_has_the_title_the_versions_the_script_and_the_link() {
    let mut report = report(1, 1);
    let finding = add_finding(&mut report, "new", "same-output.values", false);
    finding["title"] = "save_pretrained of <b>Net</b> raises for @someone".into();
    finding["link"] = "https://example.org/1".into();
    finding["cure"] = json!({ "advice": "Keep `a` loaded.", "lines": "keep(model)", "cases": 3 });
    let (desk, said) = show(&report, "", 1);
    assert_has(&said, &["(3 failing cases passed with it): Keep `a` loaded.\nkeep(model)\n"]);
    let text = desk.read("out/findings/new.md");
    assert!(text.starts_with("# `save_pretrained` of `<b>Net</b>` raises for `@someone`\n"), "{text}");
    assert_has(&text, &["`toy 1.0`", "simulated", "new.py of in", "## Expected", "## Got", "example.org/1"]);
}
