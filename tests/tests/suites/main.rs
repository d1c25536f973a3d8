//! The suites with fixed names, in one binary.

mod deep_imports;
mod reference;
#[path = "../support/mod.rs"]
mod support;
mod workers;
