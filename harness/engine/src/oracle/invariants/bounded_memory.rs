//! A tie is on a device once, peaks stay within what is in use, and nothing leaks.

use offcheck_protocol::{Clause, Device, Memory, Operation, Usage};

use super::{StepRecord, Verdicts};
use crate::oracle::evidence::{Topic, When};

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
            // A library may put off writing a value until it is first unloaded.
            Operation::Forward if earlier.disk >= record.after.bytes_on_disk() => 0,
            // A checkpoint may go to disk in its own dtype, and be cast at each use: at worst f64 to fp8.
            Operation::Load => 8 * allowance,
            _ => allowance,
        };
        verdicts.check(Clause::MemoryDisk, Topic::OffloadFolders.exceeds(earlier.disk + growth, now.disk));
        // Files that are merely large say nothing about what has left the disk.
        let outdates = allowance < record.before.disk_allowance() || now.disk > earlier.disk;
        if outdates && now.disk <= earlier.disk + growth {
            let kept = Topic::OffloadFolders.exceeds(allowance.max(growth), now.disk);
            verdicts.check(Clause::MemoryDiskFreed, kept);
        }
    }
    let Some(memory) = &now.memory else { return };
    if let Some(host) = memory.host {
        verdicts.check(
            Clause::MemoryHost,
            memory_of(Device::Cpu, When::Live).exceeds(record.after.held(Device::Cpu).per_name, host.live),
        );
    }
    for (device, usage) in accelerators(memory).filter(|(_, usage)| usage.peak > 0) {
        judge_device(record, device, usage, verdicts);
    }
}

fn judge_device(record: &StepRecord<'_>, device: Device, usage: Usage, verdicts: &mut Verdicts) {
    let held = record.after.held(device);
    let live = |bound| memory_of(device, When::Live).exceeds(bound, usage.live);
    let peak = |bound| memory_of(device, When::Peak).exceeds(bound, usage.peak);
    verdicts.check(Clause::MemoryLeak, live(held.per_name));
    if held.per_tensor < held.per_name && record.after.nets.iter().all(|net| net.scopes.is_empty()) {
        // Bytes that are too few to be a second copy are a leak, and no more.
        let room_for_one = usage.live >= held.per_tensor + held.smallest_tie.unwrap_or(0);
        verdicts.check(Clause::MemoryTieOnce, live(held.per_tensor).filter(|_| room_for_one));
        if matches!(record.operation, Operation::Dispatch | Operation::Offload) {
            // The old placement may stay until the new is whole, with one tensor being repacked.
            let old = record.before.held(device);
            // An offloaded tie that is there for a moment is there only once too.
            let once = held.per_tensor + record.after.offloaded_ties(device);
            verdicts.check(Clause::MemoryTieOnce, peak(once + old.per_name + old.largest));
        }
    }
    let Some(pass) = &record.plan.pass else { return };
    let loaded = pass.loaded.get(&device).copied().unwrap_or_default();
    let activations = LAYER_SCRATCH + ACTIVATIONS_PER_LEVEL * pass.depth as u64;
    verdicts.check(Clause::MemoryPeak, peak(held.per_name + loaded.per_name + activations));
    // Only a second copy that outweighs the activations could be seen.
    if loaded.per_name > loaded.per_tensor + activations {
        verdicts.check(Clause::MemoryLoadedTieOnce, peak(held.per_name + loaded.per_tensor + activations));
    }
}

/// Judges what is live once every model has been dropped.
pub fn judge_end(memory: &Memory, used_device: bool) -> Verdicts {
    let mut verdicts = Verdicts::default();
    for (device, usage) in accelerators(memory).filter(|_| used_device) {
        verdicts.check(Clause::MemoryLeak, memory_of(device, When::End).exceeds(0, usage.live));
    }
    if let Some(host) = memory.host {
        verdicts.check(Clause::MemoryHost, memory_of(Device::Cpu, When::End).exceeds(0, host.live));
    }
    verdicts
}

fn accelerators(memory: &Memory) -> impl Iterator<Item = (Device, Usage)> + '_ {
    (0..=u8::MAX).map(Device::Cuda).zip(memory.devices.iter().copied())
}

fn memory_of(device: Device, when: When) -> Topic {
    Topic::Memory { device, when }
}
