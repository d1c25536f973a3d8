//! Safe calls into `native/c_interface.cpp`.

use std::error::Error as _;
use std::ffi::{CStr, c_char};
use std::mem::ManuallyDrop;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::ErrorKind;

/// Bytes per device, as in Python. Only what is in use costs memory or address space.
const CAPACITY: u64 = 8 << 30;

/// Bytes of tensor storage, as requested and not rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Usage {
    /// Allocated now.
    pub live: u64,
    /// The most that was allocated at once since [`Simulator::reset_peaks`].
    pub peak: u64,
}

/// When a freed host or device address is handed out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressReuse {
    /// To the next request of the same size, last freed first.
    Immediate,
    /// Not before the next call of [`Simulator::set_address_reuse`].
    Never,
}

/// The counters and controls of this process's simulated devices. See [`install`](crate::install).
#[derive(Debug)]
pub struct Simulator {
    devices: usize,
    // The library is never unloaded and does its own locking, so these are safe to call.
    device_usage: extern "C" fn(u64) -> Usage,
    host_usage: extern "C" fn() -> Usage,
    reset_peaks: extern "C" fn(),
    allocations: extern "C" fn() -> u64,
    fail_allocation: extern "C" fn(u64),
    disarm: extern "C" fn() -> bool,
    set_address_reuse: extern "C" fn(bool),
}

impl Simulator {
    pub(crate) fn load(path: &Path, devices: usize) -> Result<Self, ErrorKind> {
        let (install, simulator) = Self::bind(path, devices).map_err(|error| ErrorKind::Load {
            path: path.to_owned(),
            reason: error.source().unwrap_or(&error).to_string(),
        })?;
        let failure = install(devices.try_into().unwrap_or(i64::MAX), CAPACITY);
        if failure.is_null() {
            return Ok(simulator);
        }
        // SAFETY: the message is a C string that lasts until this thread calls `install` again.
        let message = unsafe { CStr::from_ptr(failure) };
        Err(ErrorKind::Refused(message.to_string_lossy().into_owned()))
    }

    fn bind(path: &Path, devices: usize) -> Result<(Install, Self), libloading::Error> {
        // SAFETY: loading changes nothing in libtorch, and each type is that of the function's
        // definition in `native/c_interface.cpp`.
        unsafe {
            // RTLD_NOW turns a library for another torch into an error here, not an abort later.
            let library = ManuallyDrop::new(Library::open(Some(path), RTLD_NOW | RTLD_LOCAL)?);
            let simulator = Self {
                devices,
                device_usage: *library.get("offcheck_simcuda_device_usage")?,
                host_usage: *library.get("offcheck_simcuda_host_usage")?,
                reset_peaks: *library.get("offcheck_simcuda_reset_peaks")?,
                allocations: *library.get("offcheck_simcuda_allocations")?,
                fail_allocation: *library.get("offcheck_simcuda_fail_allocation")?,
                disarm: *library.get("offcheck_simcuda_disarm")?,
                set_address_reuse: *library.get("offcheck_simcuda_set_address_reuse")?,
            };
            Ok((*library.get("offcheck_simcuda_install")?, simulator))
        }
    }

    /// The number of simulated devices.
    pub fn devices(&self) -> usize {
        self.devices
    }

    /// Tensor bytes on `cuda:index`.
    ///
    /// # Panics
    ///
    /// If there is no such device.
    pub fn device_usage(&self, index: usize) -> Usage {
        assert!(index < self.devices, "no simulated device cuda:{index}");
        (self.device_usage)(index as u64)
    }

    /// Tensor bytes that libtorch has allocated on the host since installation, pinned or not.
    pub fn host_usage(&self) -> Usage {
        (self.host_usage)()
    }

    /// Lowers every peak, the host's too, to what is live now.
    pub fn reset_peaks(&self) {
        (self.reset_peaks)();
    }

    /// How many allocations have been attempted on all devices together. It never decreases.
    /// A tensor of zero bytes needs none.
    pub fn allocations(&self) -> u64 {
        (self.allocations)()
    }

    /// Makes one device allocation fail as out of memory: the `nth` from now on any device, where 0
    /// is the next. Replaces an earlier request.
    pub fn fail_allocation(&self, nth: u64) {
        (self.fail_allocation)(nth);
    }

    /// Withdraws the request of [`fail_allocation`](Self::fail_allocation), and says whether it fired.
    pub fn disarm(&self) -> bool {
        (self.disarm)()
    }

    /// Chooses when freed addresses come back, and forgets all earlier allocations and frees.
    ///
    /// Call it at the start of every case: each call also takes back the addresses that were held
    /// aside since the last. A tensor from before the call passes its address to no tensor until
    /// the next call.
    pub fn set_address_reuse(&self, reuse: AddressReuse) {
        (self.set_address_reuse)(reuse == AddressReuse::Immediate);
    }
}

type Install = extern "C" fn(i64, u64) -> *const c_char;
