//! From failures to findings: which share a cause, which are known, and the smallest case and the
//! script that show each.

pub mod baseline;
mod cause;
pub mod changed;
pub mod cure;
pub mod full_size;
pub mod known;
pub mod neighbour;
pub mod reduce;
pub mod script;
pub mod triage;

pub use cause::{Cause, ChangedLine, Cure, Shows};
