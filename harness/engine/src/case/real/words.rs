//! A step as a case has it: its name, and then its options, each as `NAME` or `NAME=VALUE`.

/// A test is a step whose name is its id, with whatever spaces that has.
pub fn is_test(step: &str) -> bool {
    step.contains("::")
}

pub fn name(step: &str) -> &str {
    if is_test(step) {
        return step;
    }
    step.split_whitespace().next().unwrap_or_default()
}

pub fn options(step: &str) -> impl Iterator<Item = &str> {
    step.split_whitespace().skip(if is_test(step) { usize::MAX } else { 1 })
}

/// The name of an option.
pub fn key(option: &str) -> &str {
    option.split_once('=').map_or(option, |(name, _)| name)
}

/// The step without any value of an option.
pub fn without(step: &str, option: &str) -> String {
    let others = options(step).filter(|other| key(other) != key(option));
    Vec::from_iter([name(step)].into_iter().chain(others)).join(" ")
}

pub fn with(step: &str, option: &str) -> String {
    format!("{} {option}", without(step, option))
}
