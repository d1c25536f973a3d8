//! "Did you mean" for a mistyped name.

/// The end of a message that offers the candidate closest to `word`. Empty if none is close.
pub fn suggest<T: AsRef<str>>(word: &str, candidates: impl IntoIterator<Item = T>) -> String {
    /// Comparing takes time in the product of the lengths, and nobody mistypes a name this long.
    const LONGEST: usize = 300;
    let scored = candidates
        .into_iter()
        .filter(|candidate| word.len().max(candidate.as_ref().len()) <= LONGEST && candidate.as_ref() != word)
        .map(|candidate| (strsim::damerau_levenshtein(word, candidate.as_ref()), candidate));
    match scored.min_by_key(|(distance, _)| *distance) {
        Some((distance, best)) if distance <= 1 + word.len() / 3 && !best.as_ref().is_empty() => {
            format!(": did you mean `{}`?", best.as_ref())
        }
        _ => String::new(),
    }
}
