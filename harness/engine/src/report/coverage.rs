//! What a search ran of the library, and what it left.

pub use offcheck_protocol::adapter::Function;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Coverage {
    pub statements: u64,
    pub ran: u64,
    pub branches: u64,
    pub branches_ran: u64,
    pub never_entered: Vec<String>,
    pub functions: Vec<Function>,
}

fn is_entered(function: &Function) -> bool {
    (function.missed.len() as u64) < function.statements
}

impl Coverage {
    pub(crate) fn of(functions: Vec<Function>) -> Self {
        let sum = |of: fn(&Function) -> u64| functions.iter().map(of).sum();
        let mut left: Vec<_> = functions.iter().filter(|function| !is_entered(function)).collect();
        left.sort_by_key(|function| std::cmp::Reverse(function.statements));
        Self {
            statements: sum(|it| it.statements),
            ran: sum(|it| it.statements.saturating_sub(it.missed.len() as u64)),
            branches: sum(|it| it.branches),
            branches_ran: sum(|it| it.branches.saturating_sub(it.missed_branches.len() as u64)),
            never_entered: left.into_iter().map(|function| function.name.clone()).collect(),
            functions,
        }
    }

    /// What two shards ran between them.
    pub(crate) fn joined(mut self, other: &Self) -> Self {
        for (ours, theirs) in self.functions.iter_mut().zip(&other.functions) {
            if !is_entered(ours) {
                ours.clone_from(theirs);
            } else if is_entered(theirs) {
                // A statement is known by its line, which two of them can share.
                ours.missed.retain(|line| theirs.missed.contains(line));
                ours.missed_branches.retain(|branch| theirs.missed_branches.contains(branch));
                ours.always_default.retain(|name| theirs.always_default.contains(name));
                ours.never_default.retain(|name| theirs.never_default.contains(name));
            }
        }
        Self::of(self.functions)
    }

    pub(crate) fn headline(&self) -> String {
        let share =
            |ran: u64, all: u64| format!("{ran} of {all} ({}%)", (100 * ran).checked_div(all).unwrap_or(100));
        let (statements, branches) =
            (share(self.ran, self.statements), share(self.branches_ran, self.branches));
        format!("Of the library's offloading code, {statements} statements ran, and {branches} branches.")
    }

    /// What the adapter could add, under a heading for each kind.
    pub(crate) fn gaps(&self) -> Vec<(&'static str, Vec<String>)> {
        let parameters = |of: fn(&Function) -> &[String]| -> Vec<_> {
            let with = self.functions.iter().filter(|function| !of(function).is_empty());
            with.map(|function| format!("{}({})", function.name, of(function).join(", "))).collect()
        };
        let mut gaps = vec![
            ("Never entered", self.never_entered.clone()),
            ("Always left at their defaults", parameters(|it| &it.always_default)),
            ("Never left at their defaults", parameters(|it| &it.never_default)),
        ];
        gaps.retain(|(_, names)| !names.is_empty());
        gaps
    }
}
