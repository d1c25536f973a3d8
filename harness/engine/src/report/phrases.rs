//! The small pieces of text that every format is made of.

use itertools::Itertools;

/// The longest that a line from a backend is shown. The report has all of it.
const LINE: usize = 300;

/// Control characters, those that reorder or break a line unseen, and those that XML forbids.
fn unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Text from a backend, made safe for a terminal: one line, with no control characters.
pub fn plain(text: &str) -> String {
    cut(text, LINE)
}

/// The same with at most so many of its characters.
pub fn cut(text: &str, most: usize) -> String {
    let line = text.split(unprintable).map(str::trim).filter(|part| !part.is_empty()).join(" ");
    if line.chars().count() > most { line.chars().take(most).chain("...".chars()).collect() } else { line }
}

/// The same with its spaces kept, and at any length.
pub fn printable(text: &str) -> String {
    text.replace(unprintable, " ")
}

/// Several lines from a backend, each made safe and indented.
pub fn indented(text: &str, indent: &str) -> String {
    text.lines().map(|line| format!("{indent}{}\n", printable(line))).collect()
}

/// The same for a template, which ends the last line itself.
pub fn block(text: &str, indent: &str) -> String {
    indented(text, indent).lines().join("\n")
}

/// Rows as a terminal shows them, with `gap` between their columns.
pub fn columns(rows: &[Vec<String>], gap: &str) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = (0..rows.first().map_or(0, Vec::len)).map(width).collect_vec();
    let line =
        |row: &Vec<_>| row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).join(gap);
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

/// The first of some lines, and then how many more there are.
pub fn up_to(lines: Vec<String>, most: usize) -> Vec<String> {
    let more = lines.len().saturating_sub(most);
    let more = (more > 0).then(|| format!("and {more} more, which report.html lists"));
    lines.into_iter().take(most).chain(more).collect()
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
