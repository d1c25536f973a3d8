//! The pieces that Markdown is made of.

use itertools::Itertools;

use super::{
    Standing,
    phrases::{indented, plain},
};

/// Text from a backend as a code span. Escapes would not do: GitHub links addresses and @names in
/// spite of them.
pub fn code(text: &str) -> String {
    let text = plain(text);
    let ticks = "`".repeat(longest_run_of_ticks(&text) + 1);
    let pad = if text.is_empty() || text.contains('`') { " " } else { "" };
    format!("{ticks}{pad}{text}{pad}{ticks}")
}

/// A sentence that may hold a backend's text. Each word that could be taken for markup becomes a code span.
pub fn words(text: &str) -> String {
    let word = |word: &str| {
        let core = word.trim_end_matches(['.', ',', ';', ':', ')']);
        let (lead, core) = core.split_at(usize::from(core.starts_with('(')));
        let is_plain = core.chars().all(|c| c.is_alphanumeric() || "-'".contains(c));
        let inner = core.strip_prefix('`').and_then(|it| it.strip_suffix('`')).unwrap_or(core);
        let shown = if is_plain { core.to_owned() } else { code(inner) };
        format!("{lead}{shown}{}", &word[lead.len() + core.len()..])
    };
    plain(text).split(' ').map(word).join(" ")
}

/// Several lines from a backend, in a fence that none of them can close.
pub fn fenced(text: &str, language: &str) -> String {
    let fence = "`".repeat((longest_run_of_ticks(text) + 1).max(3));
    format!("{fence}{language}\n{}{fence}", indented(text, ""))
}

fn longest_run_of_ticks(text: &str) -> usize {
    text.split(|c| c != '`').map(str::len).max().unwrap_or(0)
}

/// A pipe ends a cell even inside a code span.
pub fn row(cells: &[String]) -> String {
    format!("| {} |", cells.iter().map(|cell| cell.replace('|', "\\|")).join(" | "))
}

/// A table whose first row is its header.
pub fn table(rows: &[Vec<String>]) -> String {
    let (rule, body) = ("|---".repeat(rows[0].len()), rows[1..].iter().map(|cells| row(cells)).join("\n"));
    format!("{}\n{rule}|\n{body}\n", row(&rows[0]))
}

/// A standing, in bold if it is bad news.
pub fn standing(standing: Standing) -> String {
    match standing {
        Standing::Violated | Standing::KnownToFail => format!("**{standing}**"),
        _ => standing.to_string(),
    }
}
