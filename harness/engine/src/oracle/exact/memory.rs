//! How many bytes a correct backend may hold.

use itertools::Itertools;
use offcheck_protocol::{Device, Role, Tier};
use rustc_hash::FxHashSet;

use super::{Named, Net, Node, Rest, World};

/// Room in a store for a tensor's header or index entry, beside twice the length of its name.
pub(super) const DISK_OVERHEAD: u64 = 1024;

/// Bytes on one device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Held {
    /// With a copy for every name.
    pub per_name: u64,
    /// With one copy of a tied parameter. Torch itself unties buffers when it moves them.
    pub per_tensor: u64,
    pub largest: u64,
    /// The smallest parameter that has several names, and is not empty.
    pub smallest_tie: Option<u64>,
}

impl World<'_> {
    /// What may be on a device between steps: resident tensors, open scopes and transactions, and
    /// on the host the memory stores.
    pub fn held(&self, device: Device) -> Held {
        let mut held = Held {
            per_name: self.transaction_bytes(),
            per_tensor: self.transaction_bytes(),
            ..Held::default()
        };
        for net in &self.nets {
            let mut counted = FxHashSet::default();
            for Named { node: id, slot, cell, .. } in net.names() {
                let stored = match slot.rest {
                    Rest::Resident(here) => here == device,
                    Rest::Offloaded(tier) => (tier, device) == (Tier::Cpu, Device::Cpu),
                };
                let loaded = slot.rest.is_offloaded()
                    && net.nodes[id].runs_on == device
                    && net.may_be_loaded(id, cell);
                let (bytes, copies) = (net.cells[cell].bytes(), u64::from(stored) + u64::from(loaded));
                if copies > 0 {
                    held.per_name += copies * bytes;
                    if counted.insert(cell) || slot.role != Role::Parameter {
                        held.per_tensor += copies * bytes;
                    } else if bytes > 0 {
                        held.smallest_tie = Some(held.smallest_tie.unwrap_or(bytes).min(bytes));
                    }
                    held.largest = held.largest.max(bytes);
                }
            }
        }
        held
    }

    /// One copy of each offloaded tensor that has several names, and is loaded on this device.
    pub fn offloaded_ties(&self, device: Device) -> u64 {
        let of = |net: &Net| {
            let names = net.names().into_iter();
            let here = names.filter(|it| it.slot.rest.is_offloaded() && net.nodes[it.node].runs_on == device);
            here.map(|it| it.cell).duplicates().map(|cell| net.cells[cell].bytes()).sum::<u64>()
        };
        self.nets.iter().map(of).sum()
    }

    /// The bytes of the tensors that are offloaded to disk, each counted once.
    pub fn bytes_on_disk(&self) -> u64 {
        let of = |net: &Net| {
            let on_disk = net.slots().filter(|(_, slot, _)| slot.rest == Rest::Offloaded(Tier::Disk));
            let cells: FxHashSet<_> = on_disk.map(|(_, _, cell)| cell).collect();
            cells.into_iter().map(|cell| net.cells[cell].bytes()).sum::<u64>()
        };
        self.nets.iter().map(of).sum()
    }

    /// What may be in the offload folders: every name of the modules on disk, and undo copies.
    pub fn disk_allowance(&self) -> u64 {
        let mut total = 0;
        for net in &self.nets {
            let on_disk = |node: &Node| node.tier() == Some(Tier::Disk);
            total += DISK_OVERHEAD * u64::from(net.has(on_disk));
            for named in net.names() {
                if named.slot.rest == Rest::Offloaded(Tier::Disk) || on_disk(&net.nodes[named.node]) {
                    total += net.cells[named.cell].bytes() + DISK_OVERHEAD + 2 * named.path.len() as u64;
                }
            }
        }
        if total > 0 { total + self.transaction_bytes() } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::Case;

    #[test]
    fn only_an_offloaded_tensor_with_several_names_may_pass_through_a_device() {
        let case: Case = "format = 1
            modules = [{ path = 'a', kind = 'linear' }, { path = 'b', kind = 'linear' },
                       { path = 'c', kind = 'linear', bias = false }, { path = 'd', same_as = 'c' }]
            steps = [{ op = 'dispatch', map = { a = 0, b = 'disk', c = 'disk', d = 'disk' } }]"
            .parse()
            .unwrap();
        let (world, _) = World::new(&case, std::path::Path::new("")).unwrap().after(&case.steps[0]).unwrap();
        assert_eq!([0, 1].map(|index| world.offloaded_ties(Device::Cuda(index))), [8 * 8 * 4, 0]);
    }
}
