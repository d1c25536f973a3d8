//! Drives the simulator through libtorch's C functions, so that this crate needs no tch.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::{env, ptr};

use libloading::Library;
use offcheck_simcuda::{AddressReuse, ErrorKind, Usage, install};

type Handle = *mut c_void;
type EmptyStrided = unsafe extern "C" fn(i64, &i64, &i64, i32, i32, i32, &mut Handle) -> i32;
type DataPtr = unsafe extern "C" fn(Handle, &mut usize) -> i32;
type Delete = unsafe extern "C" fn(Handle) -> i32;

// c10::DeviceType and c10::ScalarType.
const CPU: (i32, i32) = (0, -1);
const CUDA_1: (i32, i32) = (1, 1);
const BYTE: i32 = 0;

struct Torch(ManuallyDrop<Library>);

impl Torch {
    fn load() -> Self {
        let folder = env::var_os("LIBTORCH").expect("LIBTORCH names torch's folder");
        let path = Path::new(&folder).join("lib/libtorch_cpu.so");
        // SAFETY: libtorch is made to be loaded at run time.
        Self(ManuallyDrop::new(unsafe { Library::new(&path) }.unwrap()))
    }

    /// Makes a tensor and frees it. Returns the address that it had, or `None` if torch threw.
    fn briefly_allocate(&self, bytes: i64, (kind, index): (i32, i32)) -> Option<usize> {
        let (mut tensor, mut address) = (ptr::null_mut(), 0);
        // SAFETY: the types are those of torch's `aoti_torch/c/shim.h`.
        unsafe {
            let empty = self.0.get::<EmptyStrided>("aoti_torch_empty_strided");
            if empty.unwrap()(1, &bytes, &1, BYTE, kind, index, &mut tensor) != 0 {
                return None;
            }
            let data_ptr = self.0.get::<DataPtr>("aoti_torch_get_data_ptr");
            let delete = self.0.get::<Delete>("aoti_torch_delete_tensor_object");
            data_ptr.unwrap()(tensor, &mut address);
            delete.unwrap()(tensor);
        }
        Some(address)
    }
}

/// One test, because the simulator's state belongs to the process.
#[test]
fn every_call_reaches_libtorch() {
    let torch = Torch::load();
    assert!(matches!(install(0).unwrap_err().kind, ErrorKind::Refused(_)));
    let simulator = install(2).unwrap();
    assert!(ptr::eq(simulator, install(2).unwrap()));
    let refusal = install(3).unwrap_err().to_string();
    assert!(refusal.contains("already has 2"), "{refusal}");

    torch.briefly_allocate(100, CUDA_1).unwrap();
    torch.briefly_allocate(7, CPU).unwrap();
    assert_eq!(simulator.device_usage(0), Usage::default());
    assert_eq!(simulator.device_usage(1), Usage { live: 0, peak: 100 });
    assert_eq!(simulator.host_usage(), Usage { live: 0, peak: 7 });
    simulator.reset_peaks();
    assert_eq!(simulator.device_usage(1), Usage::default());

    let before = simulator.allocations();
    simulator.fail_allocation(1);
    let succeeded = [(); 3].map(|()| torch.briefly_allocate(8, CUDA_1).is_some());
    assert_eq!(succeeded, [true, false, true]);
    assert_eq!(simulator.allocations() - before, 3);
    assert!(simulator.disarm());
    assert!(!simulator.disarm());

    for (reuse, repeats) in [(AddressReuse::Immediate, true), (AddressReuse::Never, false)] {
        simulator.set_address_reuse(reuse);
        let [first, second] = [(); 2].map(|()| torch.briefly_allocate(8, CPU).unwrap());
        assert_eq!(first == second, repeats, "{reuse:?}");
    }
}
