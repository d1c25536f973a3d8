//! Deciding where each tensor rests and each module runs.

use std::path::PathBuf;

use tch::Device;

use crate::map::{lookup, require_device};
use crate::{AtPath, DeviceMap, Hook, Id, Model, Node, Place, Placement, Result, Target, Tier, Tree, join};

/// How offloaded modules are hooked.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// An existing folder for what goes to disk. Models may share one. A model has one disk store,
    /// so naming another folder than before moves the store there.
    pub folder: Option<PathBuf>,
    /// Whether persistent buffers are offloaded too. Otherwise they rest where their module runs.
    pub buffers: bool,
    /// Classes whose modules, if offloaded, load their whole subtree at once. The topmost wins.
    pub preload: Vec<String>,
}

impl Layout {
    /// A hook per module, resident buffers, and this folder.
    pub fn in_folder(folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..Self::default() }
    }

    fn placement(&self, place: Place, device: Device) -> Placement {
        Placement { place, device, hook: Some(Hook::Own), offloads_buffers: self.buffers }
    }
}

/// A device map, and how to carry it out.
#[derive(Clone, Debug, Default)]
pub struct Dispatch {
    /// An accelerator means resident there. The disk means offloaded, and so does the CPU unless it
    /// is `main`. A module with two names goes by its first.
    pub map: DeviceMap,
    /// Where offloaded modules run. By default the map's lowest accelerator, or else the CPU.
    pub main: Option<Device>,
    /// Whether to attach hooks even if the map has one device, and so would only move the model.
    pub force: bool,
    /// How to hook what is offloaded.
    pub layout: Layout,
}

impl Model {
    /// Places the model as a map says, whether it is plain or already offloaded.
    ///
    /// A module runs on the first accelerator among the targets of its own tensors, or else on the
    /// main device. One without tensors goes by its own target.
    pub fn dispatch(&mut self, dispatch: &Dispatch) -> Result<()> {
        self.check_map(&dispatch.map)?;
        self.place(self.tree.clone(), dispatch)
    }

    /// Offloads a module and all below it, whatever would fit where. They run on `device`.
    pub fn offload(&mut self, module: &str, tier: Tier, device: Device, layout: &Layout) -> Result<()> {
        require_device(device).at(module)?;
        self.edit(module, |tree| {
            let top = tree.find(module)?;
            require_backing(tree, module, top)?;
            for (_, id) in tree.walk_from(module, top) {
                tree[id].place_as(layout.placement(Place::Offloaded(tier), device));
            }
            if tier == Tier::Disk && layout.folder.is_some() {
                tree.folder.clone_from(&layout.folder);
            }
            tree.hooked = true;
            hook_ancestors(tree, top, &layout.preload);
            Ok(())
        })
    }

    /// Removes all offloading, and leaves a plain model on the CPU with its ties and the user's hooks.
    pub fn remove_offload(&mut self) -> Result<()> {
        self.dispatch(&Dispatch { map: [(String::new(), Target::CPU)].into(), ..Dispatch::default() })
    }

    pub(crate) fn place(&mut self, mut draft: Tree, dispatch: &Dispatch) -> Result<()> {
        require_backing(&draft, "", draft.root)?;
        let (main, root) = (dispatch.main(), draft.root);
        let only_device = dispatch.only_device(main).filter(|_| !dispatch.force);
        draft.hooked = only_device.is_none();
        draft.folder.clone_from(&dispatch.layout.folder);
        for (path, id) in draft.distinct() {
            match only_device {
                Some(device) => draft[id].place_as(Placement::plain(device)),
                None => dispatch.place(&path, &mut draft[id], main),
            }
        }
        hook_ancestors(&mut draft, root, &dispatch.layout.preload);
        self.switch_to(draft)
    }
}

impl Dispatch {
    fn main(&self) -> Device {
        let indices = self.map.values().filter_map(|target| match target {
            Target::Device(Device::Cuda(index)) => Some(*index),
            _ => None,
        });
        self.main.or(indices.min().map(Device::Cuda)).unwrap_or(Device::Cpu)
    }

    fn only_device(&self, main: Device) -> Option<Device> {
        match self.map.values().next() {
            None => Some(main),
            Some(first @ Target::Device(device)) => {
                self.map.values().all(|each| each == first).then_some(*device)
            }
            Some(Target::Disk) => None,
        }
    }

    fn place(&self, path: &str, node: &mut Node, main: Device) {
        let own = lookup(&self.map, path);
        let targets: Vec<_> = node.slots().map(|(name, _)| lookup(&self.map, &join(path, name))).collect();
        let deciding = if targets.is_empty() { &[own][..] } else { &targets };
        let device = deciding.iter().flatten().find_map(|target| target.accelerator()).unwrap_or(main);
        let placement = |target| {
            let place = match target {
                None => Place::Resident(device),
                Some(Target::Disk) => Place::Offloaded(Tier::Disk),
                Some(Target::CPU) if main != Device::Cpu => Place::Offloaded(Tier::Memory),
                Some(Target::Device(device)) => Place::Resident(device),
            };
            self.layout.placement(place, device)
        };
        // A map may name a module's tensors one by one, and not the module.
        node.placement = placement(own.or(targets.iter().flatten().next().copied()));
        for ((_, slot), target) in node.slots_mut().zip(targets) {
            slot.place = placement(target).place_for(slot.role);
        }
    }
}

fn require_backing(tree: &Tree, path: &str, top: Id) -> Result<()> {
    tree.slots_from(path, top).try_for_each(|(path, _, slot)| slot.home().map(drop).at(&path))
}

fn hook_ancestors(tree: &mut Tree, top: Id, classes: &[String]) {
    let mut pending = vec![top];
    while let Some(id) = pending.pop() {
        let node = &mut tree[id];
        if matches!(node.placement.place, Place::Offloaded(_)) && classes.contains(&node.body.class) {
            node.placement.hook = Some(Hook::Subtree);
        } else {
            pending.extend(node.children().map(|(_, child)| child));
        }
    }
}
