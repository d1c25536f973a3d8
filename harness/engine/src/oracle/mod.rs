//! What should be true of a case, and where a backend departs from it.

pub mod evidence;
pub mod exact;
pub mod invariants;
pub mod twin;
