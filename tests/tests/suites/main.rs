//! The suites with fixed names, in one binary.

mod reference;
#[path = "../support/mod.rs"]
mod support;
mod workers;
