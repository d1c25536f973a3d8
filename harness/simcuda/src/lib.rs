//! Simulated CUDA devices for the libtorch that this process has loaded.
//!
//! After [`install`], `cuda:0`, `cuda:1` and so on work on a machine without a GPU. They are host
//! memory behind libtorch's CUDA dispatch key, with byte counters and injectable failures.
//! `docs/reference/simulator.md` describes them and their limits.
//!
//! This crate does not link libtorch. It carries C++ sources, builds them on first use against
//! whichever libtorch is loaded, and caches the result.

mod error;
mod library;
mod simulator;

use std::sync::{Mutex, PoisonError};

pub use error::{Error, ErrorKind};
pub use simulator::{AddressReuse, Simulator, Usage};

/// Gives this process `devices` simulated CUDA devices (1 to 8) of 8 GiB each, for good.
///
/// Call it before anything uses CUDA, and before starting threads: it hides real GPUs by setting
/// `CUDA_VISIBLE_DEVICES`. Calling it again with the same number returns the same simulator.
///
/// # Errors
///
/// If no libtorch is loaded, the library cannot be built or loaded, its self-test fails, a real
/// GPU is already in use, or another number of devices is already installed.
pub fn install(devices: usize) -> Result<&'static Simulator, Error> {
    static INSTALLED: Mutex<Option<&'static Simulator>> = Mutex::new(None);

    let mut installed = INSTALLED.lock().unwrap_or_else(PoisonError::into_inner);
    match *installed {
        Some(simulator) if simulator.devices() == devices => Ok(simulator),
        // The native library words the refusal of another number of devices.
        _ => {
            let simulator = Simulator::load(&library::locate()?, devices)?;
            Ok(installed.insert(Box::leak(Box::new(simulator))))
        }
    }
}
