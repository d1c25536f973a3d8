//! A tie is on a device once, peaks stay within what is in use, and nothing leaks.

use offcheck_protocol::{Clause, Device, Memory, Operation, Usage};

use super::{Mismatch, StepRecord, Verdicts};

/// Room for the temporaries of one layer, and for the activations that each running module holds.
/// Together they stay below the generator's large tensors, by which a wrong peak shows.
const LAYER_SCRATCH: u64 = 4096;
const ACTIVATIONS_PER_LEVEL: u64 = 1024;

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    if record.after.nets.iter().any(|net| net.loosely_placed) {
        return;
    }
    let (earlier, now) = (record.earlier, record.now);
    if earlier.disk + now.disk > 0 {
        let allowance = record.after.disk_allowance();
        let growth = match record.operation {
            Operation::Forward => 0,
            // A checkpoint may go to disk in its own dtype, and be cast at each use: at worst f64 to fp8.
            Operation::Load => 8 * allowance,
            _ => allowance,
        };
        verdicts.check(Clause::MemoryDisk, exceeds("the offload folders", earlier.disk + growth, now.disk));
        if now.disk <= earlier.disk + growth {
            verdicts.check(Clause::MemoryDiskFreed, exceeds("the offload folders", allowance, now.disk));
        }
    }
    let Some(memory) = &now.memory else { return };
    if let Some(host) = memory.host {
        verdicts.check(
            Clause::MemoryHost,
            exceeds("live on the host", record.after.held(Device::Cpu).per_name, host.live),
        );
    }
    for (device, usage) in accelerators(memory).filter(|(_, usage)| usage.peak > 0) {
        judge_device(record, device, usage, verdicts);
    }
}

fn judge_device(record: &StepRecord<'_>, device: Device, usage: Usage, verdicts: &mut Verdicts) {
    let held = record.after.held(device);
    let (live, peak) = (format!("live on {device}"), format!("the peak on {device}"));
    verdicts.check(Clause::MemoryLeak, exceeds(&live, held.per_name, usage.live));
    if held.per_tensor < held.per_name && record.after.nets.iter().all(|net| net.scopes.is_empty()) {
        verdicts.check(Clause::MemoryTieOnce, exceeds(&live, held.per_tensor, usage.live));
        if matches!(record.operation, Operation::Dispatch | Operation::Offload) {
            // The old placement may stay until the new is whole, with one tensor being repacked.
            let old = record.before.held(device);
            verdicts.check(
                Clause::MemoryTieOnce,
                exceeds(&peak, held.per_tensor + old.per_name + old.largest, usage.peak),
            );
        }
    }
    let Some(pass) = &record.plan.pass else { return };
    let loaded = pass.loaded.get(&device).copied().unwrap_or_default();
    let activations = LAYER_SCRATCH + ACTIVATIONS_PER_LEVEL * pass.depth as u64;
    verdicts
        .check(Clause::MemoryPeak, exceeds(&peak, held.per_name + loaded.per_name + activations, usage.peak));
    // Only a second copy that outweighs the activations could be seen.
    if loaded.per_name > loaded.per_tensor + activations {
        verdicts.check(
            Clause::MemoryLoadedTieOnce,
            exceeds(&peak, held.per_name + loaded.per_tensor + activations, usage.peak),
        );
    }
}

/// Judges what is live once every model has been dropped.
pub fn judge_end(memory: &Memory, used_device: bool) -> Verdicts {
    let mut verdicts = Verdicts::default();
    for (device, usage) in accelerators(memory).filter(|_| used_device) {
        verdicts.check(
            Clause::MemoryLeak,
            exceeds(&format!("live on {device} with no model left"), 0, usage.live),
        );
    }
    if let Some(host) = memory.host {
        verdicts.check(Clause::MemoryHost, exceeds("live on the host with no model left", 0, host.live));
    }
    verdicts
}

fn accelerators(memory: &Memory) -> impl Iterator<Item = (Device, Usage)> + '_ {
    (0..2).map(Device::Cuda).zip(memory.devices.iter().copied())
}

fn exceeds(subject: &str, bound: u64, bytes: u64) -> Option<Mismatch> {
    (bytes > bound)
        .then(|| Mismatch::new(subject, format!("at most {bound} bytes"), format!("{bytes} bytes")))
}
