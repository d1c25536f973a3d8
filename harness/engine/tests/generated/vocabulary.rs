//! The Python worker's `vocabulary.py`, laid out as ruff would.

use offcheck::protocol::{Clause, Feature, Operation, Property};
use strum::VariantArray;

use crate::notice;

pub fn module() -> String {
    let notice = notice("the tables in harness/protocol/src");
    let operations: String = Operation::VARIANTS.iter().map(entry).collect();
    let clauses = set(Clause::VARIANTS.iter());
    let [opt_in, standard] =
        [true, false].map(|opt_in| set(Feature::VARIANTS.iter().filter(|each| each.is_opt_in() == opt_in)));
    format!(
        r#"# {notice}
"""The protocol's operations, clauses and features."""

from typing import NamedTuple


class Operation(NamedTuple):
    """What the worker needs to know about an operation."""

    answer: str | None = None
    """The tag of its answer, if it has one."""
    places: bool = False
    """Whether the adapter's method may return a new root module."""
    brings: str | None = None
    """An operation that the worker does itself, once the adapter offers this one."""
    requires: str | None = None
    """An operation that the adapter must offer beside this one."""


OPERATIONS: dict[str, Operation] = {{
{operations}}}

CLAUSES = {clauses}
CLAIMS = CLAUSES.union(clause.partition(".")[0] for clause in CLAUSES)

OPT_IN_FEATURES = {opt_in}

STANDARD_FEATURES = {standard}
"#
    )
}

fn entry(operation: &Operation) -> String {
    let answer = operation.answer().map(|tag| format!("answer={tag:?}"));
    let rest = operation.properties().iter().filter_map(|property| match property {
        Property::Places => Some("places=True".to_owned()),
        Property::Brings(other) => Some(format!("brings=\"{other}\"")),
        Property::Requires(other) => Some(format!("requires=\"{other}\"")),
        _ => None,
    });
    format!(
        "    \"{operation}\": Operation({}),\n",
        Vec::from_iter(answer.into_iter().chain(rest)).join(", ")
    )
}

fn set(names: impl Iterator<Item = impl std::fmt::Display>) -> String {
    let lines: String = names.map(|name| format!("        \"{name}\",\n")).collect();
    format!("frozenset(\n    {{\n{lines}    }}\n)")
}
