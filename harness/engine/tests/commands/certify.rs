use serde_json::json;

use crate::support::{Desk, OFFLOADED, TOY, WORKER, assert_has};

const CERTIFY: &str = "certify 'cmd:python3 worker.py' --devices cpu --jobs 1 --seed 1 --out out";

#[test]
fn claiming_little_earns_a_certificate_but_no_level() {
    let desk = Desk::new();
    let said = desk.offcheck(&format!("certify {TOY} --exercises 30 --level offload"), 1);
    assert_has(&said, &["no level, no known failures, 4 of ", "offload was asked for"]);
    let certificate = desk.json("out/certificate.json");
    let facts = ["format", "clean", "level", "devices", "seed"].map(|field| &certificate[field]);
    assert_eq!(json!(facts), json!([1, true, null, "cpu", 1]));
    assert_eq!(certificate["unmet"]["offload"]["same-output.values"], "not-claimed");
    assert_eq!(
        certificate["invariants"]["single-device-collapse"],
        json!({ "outcome": "partly-claimed", "exercised": 30 })
    );
    assert_has(&desk.read("out/certificate.md"), &["`toy 1.0`: no level", "not claimed: same-output.values"]);
}

#[test]
fn a_claim_that_falls_short_gets_no_certificate_nor_keeps_an_old_one() {
    let desk = Desk::new();
    desk.store("out", &crate::support::report(1, 1));
    desk.write("out/certificate.json", "{}");
    desk.write("worker.py", &WORKER.replace(r#""claims": ["#, r#""claims": ["recovers", "#));
    let said = desk.offcheck(&format!("{CERTIFY} --exercises 1 --time 0.5"), 3);
    assert_has(&said, &["recovers (0)", "No certificate"]);
    assert!(!desk.path("out/certificate.json").exists());
    assert_has(&desk.read("out/summary.md"), &["no verdict", "recovers (0)"]);
}

#[test]
fn a_bug_denies_the_certificate_and_once_known_keeps_it_from_being_clean() {
    let desk = Desk::new();
    // Only a model with a buffer has the bug, so the other cases still exercise each claim.
    let buffered = r#"any(slot["role"] == "buffer" for slot in module["slots"])"#;
    desk.write("worker.py", &WORKER.replace(r#"os.environ.get("FROZEN_BUG")"#, buffered));
    desk.offcheck(&format!("{CERTIFY} --exercises 40"), 1);
    assert!(!desk.path("out/certificate.json").exists());

    desk.write("case.toml", &format!("{OFFLOADED}tensors = [{{ path = 'a.b', role = 'buffer' }}]"));
    let entry = "id = 'buffers'\nversions = '*'\nreason = 'No buffers.'\nclauses = ['same-state.values']\n\
                 needs = ['offload']\nwitness = 'case.toml'";
    desk.write("known.toml", &format!("format = 1\n[[known]]\n{entry}"));
    desk.offcheck(&format!("{CERTIFY} --exercises 3 --known known.toml"), 0);
    let certificate = desk.json("out/certificate.json");
    assert_eq!(
        json!([certificate["clean"], certificate["known_failures"][0]["id"]]),
        json!([false, "buffers"])
    );
    assert_eq!(certificate["unmet"]["offload"]["same-state.values"], "known-to-fail");
    assert_has(&desk.read("out/certificate.md"), &["1 known failure", "No buffers."]);
}
