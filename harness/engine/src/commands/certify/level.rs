//! Named sets of clauses, so that claiming little cannot look like passing everything.

use offcheck_protocol::Clause;
use serde::Serialize;

/// Each level includes those before it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    clap::ValueEnum,
    strum::Display,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Level {
    /// An offloaded model behaves as the plain one, and offloading can be removed
    Offload,
    /// And its weights can be edited in transactions
    Surgery,
    /// And it survives failed allocations, failed writes and kills
    FaultTolerant,
}

/// What each level adds, by the names that claims use. docs/reference/commands.md has the same table.
const ADDED: [(Level, &[&str]); 3] = [
    (
        Level::Offload,
        &[
            "same-output",
            "same-state",
            "accepts-valid",
            "ties-hold.storage",
            "ties-hold.separate",
            "placement.parameters",
            "placement.execution",
            "clean-removal.plain",
            "bounded-memory.leak",
        ],
    ),
    (
        Level::Surgery,
        &[
            "stays-meta.parameters",
            "atomic-commit.isolated",
            "atomic-commit.applied",
            "atomic-commit.no-trace",
            "rollback-restores",
            "ties-hold.write",
            "fails-closed.refused",
            "fails-closed.unchanged",
        ],
    ),
    (Level::FaultTolerant, &["recovers", "atomic-commit.durable"]),
];

impl Level {
    pub fn clauses(self) -> impl Iterator<Item = Clause> {
        let names = ADDED.iter().filter(move |(level, _)| *level <= self).flat_map(|(_, names)| *names);
        names.flat_map(|name| Clause::named(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_docs_list_what_each_level_adds_and_every_name_exists() {
        let docs = include_str!("../../../../../docs/reference/commands.md");
        for (level, names) in ADDED {
            assert!(names.iter().all(|name| Clause::named(name).next().is_some()), "{level}");
            let row = format!("| `{level}` | `{}` |", names.join("`, `"));
            assert!(docs.contains(&row), "docs/reference/commands.md lacks {row}");
        }
    }
}
