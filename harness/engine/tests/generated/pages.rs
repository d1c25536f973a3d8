//! docs/reference/clauses.md and docs/reference/features.md.

use indexmap::IndexMap;
use offcheck::protocol::{Clause, Feature};
use strum::VariantArray;

use crate::notice;

/// Gathers texts under their headings, in the order in which each heading first comes up.
pub fn sections(head: &str, texts: impl Iterator<Item = (String, String)>) -> String {
    let mut sections = IndexMap::<_, String>::new();
    texts.for_each(|(heading, text)| sections.entry(heading).or_default().push_str(&text));
    sections.iter().map(|(heading, text)| format!("\n## {heading}\n{head}{text}")).collect()
}

pub fn yes_if(holds: bool) -> &'static str {
    if holds { "yes" } else { "" }
}

pub fn clauses() -> String {
    let rows = Clause::VARIANTS.iter().map(|clause| {
        let opt_in = if clause.is_opt_in() { " *Opt-in.*" } else { "" };
        let row = format!("| `{clause}` | {}{opt_in} | {} |\n", clause.promise(), yes_if(clause.derails()));
        (clause.invariant().to_string(), row)
    });
    format!(
        r#"<!-- {} -->
# Clauses

A clause is one promise that offcheck can check. An invariant is a group of clauses, and each heading below is one.
A backend *claims* the clauses that it promises, by their names or by that of a whole invariant. It can list others as
*advisories*, which fail a run only if they hold on its baseline. An *opt-in* clause is taken on only by its own name. The
reference library claims all the others. `no-race` is judged only for a Python adapter on simulated devices: see [races](races.md).

"Ends the case" marks behaviour that a library may define in its own way. If a backend breaks such a clause without
claiming it, offcheck can no longer predict its state. The case ends, and what follows is not held against the backend.

[Terms](../start.md#terms) defines the words, and [invariants](invariants.md) says how a step is judged.
{}"#,
        notice("harness/protocol/src/clause.rs"),
        sections("\n| Clause | It holds when | Ends the case |\n|---|---|---|\n", rows)
    )
}

pub fn features() -> String {
    let rows = Feature::VARIANTS.iter().map(|feature| {
        let (heading, meaning) = feature.description();
        (heading.to_owned(), format!("| `{feature}` | {meaning} | {} |\n", yes_if(feature.is_opt_in())))
    });
    let avoidable = Feature::VARIANTS.iter().filter(|it| it.is_avoidable()).map(|it| format!("`{it}`"));
    let avoidable = Vec::from_iter(avoidable).join(", ");
    format!(
        r#"<!-- {} -->
# Features

A feature is something that a case can contain, such as a tie or a map that uses the disk. Reports count features, and a
[known failure](known-failures.md) names those that a case needs to show it.

An opt-in feature is in a backend's cases only if the backend lists it in `accepts`. Every other feature is standard: it
is in them unless the backend lists it in `rejects`. A stored case is skipped if it has a feature that the backend does
not allow, except for {avoidable}.
[Terms](../start.md#terms) defines the words.
{}"#,
        notice("harness/protocol/src/feature.rs"),
        sections("\n| Feature | Meaning | Opt-in |\n|---|---|---|\n", rows)
    )
}
