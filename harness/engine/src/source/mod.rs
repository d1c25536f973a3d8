//! Where cases come from: generated from a seed, stored in files, or laid out around a real model.

pub mod generate;
pub mod layouts;
mod numbered;
mod read;
pub mod sequences;
mod shard;
pub mod stored;
mod untaken;

pub use numbered::Source;
pub use shard::Shard;
pub use untaken::untaken;
