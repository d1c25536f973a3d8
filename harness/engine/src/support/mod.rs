//! Small things that know nothing of cases or backends.

pub mod assets;
pub mod counts;
pub mod dice;
pub mod error;
pub mod files;
pub mod interrupt;
pub mod path;
pub mod program;
pub mod suggest;
pub mod values;
pub mod version;
