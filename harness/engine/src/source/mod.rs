//! Where cases come from: generated from a seed, or stored in files.

pub mod generate;
mod numbered;
mod read;
mod shard;
pub mod stored;

pub use numbered::Source;
pub use shard::Shard;
