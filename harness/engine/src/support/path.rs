//! Dotted names, in which `""` is the root.

pub fn join(parent: &str, name: &str) -> String {
    match (parent, name) {
        ("", only) | (only, "") => only.to_owned(),
        _ => [parent, ".", name].concat(),
    }
}

/// The parent and the last name.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('.').unwrap_or(("", path))
}

/// What follows `ancestor` in `path`, if `path` is `ancestor` or lies below it.
pub fn relative<'a>(path: &'a str, ancestor: &str) -> Option<&'a str> {
    match path.strip_prefix(ancestor)? {
        rest if ancestor.is_empty() || rest.is_empty() => Some(rest),
        rest => rest.strip_prefix('.'),
    }
}

pub fn within(path: &str, ancestor: &str) -> bool {
    relative(path, ancestor).is_some()
}

/// The path itself, then each of its ancestors up to the root.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| (!path.is_empty()).then(|| split(path).0))
}

pub fn depth(path: &str) -> usize {
    ancestors(path).count() - 1
}

/// The path as a message shows it.
pub fn shown(path: &str) -> &str {
    if path.is_empty() { "the root" } else { path }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_only_starts_like_another_is_not_below_it() {
        assert_eq!(relative("l1.weight", "l1"), Some("weight"));
        assert_eq!(relative("l10.weight", "l1"), None);
        assert_eq!(relative("l1", "l1"), Some(""));
        assert_eq!(relative("l1", ""), Some("l1"));
    }
}
