//! The devices of a run: their number, their memory counters and their injected failures.

use offcheck_protocol::{AddressReuse, BackendError, Devices, Fault, Memory, Usage};
use offcheck_simcuda::Simulator;

/// As many as `Devices::Sim` promises a backend that accepts `many-devices`.
const SIMULATED_DEVICES: u8 = 4;

#[derive(Default)]
pub struct Machine {
    pub accelerators: u8,
    simulator: Option<&'static Simulator>,
    /// The bytes that were live when the case began: on each accelerator, and then on the host.
    baseline: Vec<u64>,
}

impl Machine {
    pub fn start(devices: Devices) -> Result<Self, BackendError> {
        let (accelerators, simulator) = match devices {
            Devices::Cpu => (0, None),
            Devices::Sim => (SIMULATED_DEVICES, Some(offcheck_simcuda::install(SIMULATED_DEVICES.into())?)),
            Devices::Cuda => match tch::Cuda::device_count() {
                0 => {
                    return Err("libtorch sees no CUDA device: use `--devices sim` or `--devices cpu`".into());
                }
                count => (count.try_into()?, None),
            },
        };
        Ok(Self { accelerators, simulator, baseline: Vec::new() })
    }

    pub fn begin_case(&mut self, reuse: AddressReuse) {
        let Some(simulator) = self.simulator else { return };
        simulator.set_address_reuse(match reuse {
            AddressReuse::Never => offcheck_simcuda::AddressReuse::Never,
            AddressReuse::Immediate => offcheck_simcuda::AddressReuse::Immediate,
        });
        self.baseline = usages(simulator).map(|usage| usage.live).collect();
    }

    pub fn reset_peaks(&self) {
        if let Some(simulator) = self.simulator {
            simulator.reset_peaks();
        }
    }

    /// Returns the number of allocations on accelerators so far.
    pub fn arm(&self, fault: Option<Fault>) -> u64 {
        let Some(simulator) = self.simulator else { return 0 };
        if let Some(Fault::OutOfMemory(nth)) = fault {
            simulator.fail_allocation(nth);
        }
        simulator.allocations()
    }

    /// Returns the number of allocations on accelerators so far, and whether one was made to fail.
    pub fn disarm(&self) -> (u64, bool) {
        self.simulator.map_or((0, false), |simulator| (simulator.allocations(), simulator.disarm()))
    }

    pub fn memory(&self) -> Option<Memory> {
        let above = |(usage, base): (offcheck_simcuda::Usage, &u64)| Usage {
            live: usage.live.saturating_sub(*base),
            peak: usage.peak.saturating_sub(*base),
        };
        let mut devices: Vec<_> = usages(self.simulator?).zip(&self.baseline).map(above).collect();
        Some(Memory { host: devices.pop(), devices })
    }
}

fn usages(simulator: &Simulator) -> impl Iterator<Item = offcheck_simcuda::Usage> {
    (0..SIMULATED_DEVICES.into()).map(|index| simulator.device_usage(index)).chain([simulator.host_usage()])
}
