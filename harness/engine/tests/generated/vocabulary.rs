//! The Python worker's `vocabulary.py`, laid out as ruff would.

use offcheck::protocol::{Clause, Feature, Operation, Property};
use strum::VariantArray;

use crate::notice;

pub fn module() -> String {
    let notice = notice("the tables in harness/protocol/src");
    let answers = table(|operation| operation.answer().map(str::to_owned));
    let brings = related(|property| if let Property::Brings(other) = property { Some(other) } else { None });
    let requires =
        related(|property| if let Property::Requires(other) = property { Some(other) } else { None });
    let placing = set(Operation::VARIANTS.iter().filter(|operation| {
        operation.properties().iter().any(|property| matches!(property, Property::Places))
    }));
    let clauses = set(Clause::VARIANTS.iter());
    let [opt_in, standard] =
        [true, false].map(|opt_in| set(Feature::VARIANTS.iter().filter(|each| each.is_opt_in() == opt_in)));
    format!(
        r#"# {notice}
"""The protocol's operations, clauses and features."""

ANSWERS = {answers}
"""The tag of each operation's answer."""
BRINGS = {brings}
"""What the worker does itself, once the adapter offers an operation."""
REQUIRES = {requires}
"""What the adapter must offer beside an operation."""
PLACING = {placing}
"""The operations whose method may return a new root module."""

CLAUSES = {clauses}
CLAIMS = CLAUSES.union(clause.partition(".")[0] for clause in CLAUSES)

OPT_IN_FEATURES = {opt_in}

STANDARD_FEATURES = {standard}
"#
    )
}

fn table(value: impl Fn(&Operation) -> Option<String>) -> String {
    let entry = |operation| Some(format!("    \"{operation}\": \"{}\",\n", value(operation)?));
    format!("{{\n{}}}", String::from_iter(Operation::VARIANTS.iter().filter_map(entry)))
}

fn related(other: fn(&Property) -> Option<&Operation>) -> String {
    table(|operation| operation.properties().iter().find_map(other).map(Operation::to_string))
}

fn set(names: impl Iterator<Item = impl std::fmt::Display>) -> String {
    let lines: String = names.map(|name| format!("        \"{name}\",\n")).collect();
    format!("frozenset(\n    {{\n{lines}    }}\n)")
}
