//! What should be true of a case, and where a backend departs from it.

pub mod evidence;
pub mod exact;
pub mod invariants;
pub mod twin;

use crate::case::{Case, Tags};

/// What a valid case contains.
pub fn tags_of(case: &Case) -> Tags {
    case.real.as_ref().map_or_else(|| exact::survey(case).unwrap_or_default(), |real| real.tags())
}
