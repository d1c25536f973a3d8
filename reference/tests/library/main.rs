//! The library through its public API, on the CPU. The backend's tests add simulated devices.

mod checkpoints;
mod fixture;
mod forward;
mod placement;
#[path = "../support/python.rs"]
mod python;
mod store;
mod structure;
mod surgery;
