use std::collections::BTreeSet;

use offcheck_protocol::{Clause, DType, Value};
use serde_json::{Value as Json, json};

use super::words;
use crate::{
    oracle::evidence::{Fact, Mismatch, Topic},
    support::values::encode,
};

/// Each example's clause, evidence and English.
fn examples() -> impl Iterator<Item = (Clause, Json, &'static str)> {
    include_str!("examples.txt").split("\n\n").skip(1).map(|example| {
        let lines: Vec<_> = example.lines().collect();
        let parts: Vec<Json> = lines[0].split(" | ").map(|part| part.parse().unwrap()).collect();
        let clause = lines.get(2).map_or(Clause::StateValues, |name| Clause::named(name).next().unwrap());
        (clause, json!({ "subject": parts[0], "expected": parts[1], "observed": parts[2] }), lines[1])
    })
}

#[test]
fn evidence_has_these_spellings_and_these_words() {
    for (clause, evidence, english) in examples() {
        let mismatch: Mismatch = serde_json::from_value(evidence.clone()).unwrap();
        assert_eq!(json!(mismatch), evidence);
        assert_eq!(words(clause, &mismatch).join(" | "), english);
    }
}

#[test]
fn every_kind_of_subject_and_every_fact_has_an_example() {
    let name = |item: &Json| match item.get("kind").unwrap_or(item) {
        Json::Object(fact) => fact.keys().next().unwrap().clone(),
        bare => bare.as_str().unwrap().to_owned(),
    };
    let used = |sides: &[&str]| -> BTreeSet<_> {
        examples().flat_map(|(_, evidence, _)| sides.iter().map(move |side| name(&evidence[side]))).collect()
    };
    let variants = |schema: schemars::Schema| schema.as_value()["oneOf"].as_array().unwrap().len();
    assert_eq!(used(&["subject"]).len(), variants(schemars::schema_for!(Topic)));
    assert_eq!(used(&["expected", "observed"]).len(), variants(schemars::schema_for!(Fact)));
}

fn contrast(expected: &Value, observed: &Value) -> Option<String> {
    Topic::Output
        .contrast(expected, observed)
        .map(|mismatch| words(Clause::OutputValues, &mismatch)[1..].join(" | "))
}

#[test]
fn values_are_shown_from_where_they_first_differ() {
    let counting = |wrong| encode(DType::F32, &[9], (0..9).map(|n| if n == wrong { 2_000_000 } else { n }));
    let against = |wrong| contrast(&counting(-1), &counting(wrong));
    assert_eq!(against(-1), None);
    assert_eq!(against(0).unwrap(), "[0, 1, 2, 3, 4, 5, ...] | [2e6, 1, 2, 3, 4, 5, ...]");
    assert_eq!(
        against(3).unwrap(),
        "from element 3: [3, 4, 5, 6, 7, 8] | from element 3: [2e6, 4, 5, 6, 7, 8]"
    );
    assert_eq!(contrast(&counting(-1), &encode(DType::F16, &[], [1])).unwrap(), "f32[9] | f16[]");
}

#[test]
fn two_nans_are_told_apart_by_their_bytes() {
    let nan =
        |bits: u32| Value { dtype: DType::F32, shape: vec![], bytes: bits.to_le_bytes().to_vec().into() };
    assert_eq!(
        contrast(&nan(0xffff_ffff), &nan(0x7fc0_0000)).unwrap(),
        "[NaN] with bytes [ff, ff, ff, ff] | [NaN] with bytes [00, 00, c0, 7f]"
    );
}
