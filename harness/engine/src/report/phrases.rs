//! The small pieces of text that every format is made of.

/// The longest that a line from a backend is shown. The report has all of it.
const LINE: usize = 300;

/// Control characters, those that reorder or break a line unseen, and those that XML forbids.
pub fn unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Text from a backend, made safe for a terminal: one line, with no control characters.
pub fn plain(text: &str) -> String {
    let words: Vec<_> =
        text.split(unprintable).filter(|part| !part.trim().is_empty()).map(str::trim).collect();
    let line = words.join(" ");
    if line.chars().count() > LINE { line.chars().take(LINE).chain("...".chars()).collect() } else { line }
}

/// Several lines from a backend, each made safe and indented.
pub fn indented(text: &str, indent: &str) -> String {
    text.lines().map(|line| format!("{indent}{}\n", line.replace(unprintable, " "))).collect()
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
