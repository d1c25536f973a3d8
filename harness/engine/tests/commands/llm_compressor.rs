//! llm-compressor, which the first run installs into the cache.

use crate::support::Desk;

#[test]
fn a_recipe_gives_the_same_checkpoint_from_disk_and_keeps_the_outputs() {
    let desk = Desk::new();
    let recipe = "--option transform=smoothquant --option scheme=W8A8";
    let said =
        desk.offcheck(&format!("run llm-compressor --model type:llama {recipe} --cases 1 --out out"), 0);
    let report = desk.json("out/report.json");
    for clause in ["round-trip.saved", "round-trip.loaded", "same-state.values", "same-output.values"] {
        assert_eq!(report["clauses"][clause]["status"], "held", "{clause}: {said}");
    }
}

#[test]
fn deep_a_search_is_green_with_its_known_failures() {
    let desk = Desk::new();
    let said = desk.offcheck("run llm-compressor --seed 1 --no-scripts --verbose --out out", 0);
    let report = desk.json("out/report.json");
    assert!(report["cases"].as_u64() > Some(200), "{said}");
    assert!(said.contains("lc-rotation-on-disk"), "{said}");
}
