//! Where cases come from: generated from a seed, stored in files, or laid out around a real model.

mod combinations;
pub mod generate;
pub mod layouts;
mod numbered;
mod read;
pub mod sequences;
mod shard;
pub mod stored;
mod untaken;

pub use combinations::Combinations;
pub use numbered::{Small, Source};
pub use shard::Shard;
pub use untaken::untaken;
