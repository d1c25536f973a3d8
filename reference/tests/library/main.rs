//! The library through its public API, on the CPU. The backend's tests add simulated devices.

mod checkpoints;
mod deep_gpt2;
mod fixture;
mod forward;
mod placement;
mod python;
mod store;
mod structure;
mod surgery;
