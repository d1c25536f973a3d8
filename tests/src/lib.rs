//! Backends that are wrong on purpose, which show that the judge can fail.
//!
//! A [`Mutant`] is the reference with one bug. It wraps the reference and changes what is done to the
//! real model, so the reference has no flags and the harness sees the bug as it would see a library's.
//! To add one, add an entry to a table in `mutants/`. The suites pick it up by name.
#![deny(missing_docs)]

mod entry;
mod mutants;
mod mutated;
mod turn;

pub use mutants::Mutant;
pub use mutated::Mutated;
