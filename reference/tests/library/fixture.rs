//! A small model with a tie, and ways to look at it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use offcheck_reference::{
    DeviceMap, Dispatch, Layout, Model, Module, Place, Role, Target, Tier, Weight, recover,
};
use tch::{Device, Tensor};
use tempfile::TempDir;

pub const RESIDENT: Option<Place> = Some(Place::Resident(Device::Cpu));
pub const ON_DISK: Option<Place> = Some(Place::Offloaded(Tier::Disk));
/// What the fixture computes from 1: `a * block.b * c`, with `a` and `c` tied.
pub const OUTPUT: f64 = 2.0 * 3.0 * 2.0;

/// Asserts that a call fails with this kind of error, and names this path.
macro_rules! refused {
    ($result:expr, $kind:pat, $path:expr) => {{
        let error = $result.map(drop).expect_err("the call should be refused");
        assert!(matches!(error.kind, $kind), "{error}");
        assert_eq!(error.path.as_deref(), Some($path), "{error}");
    }};
}
pub(crate) use refused;

pub fn number(value: f32) -> Tensor {
    Tensor::from_slice(&[value])
}

pub fn weight(value: f32) -> Weight {
    Weight::new(number(value))
}

pub fn scale(weight: Weight) -> Module {
    Module::new("Scale")
        .parameter("weight", weight)
        .forward(|call, args| Ok(args.tensor()?.f_mul(&call.tensor("weight")?)?.into()))
}

pub fn sequence(class: &str) -> Module {
    Module::new(class).forward(|call, args| {
        let input = args.tensor()?.shallow_clone().into();
        call.module().children().try_fold(input, |x, (name, _)| call.child(name, x))
    })
}

pub fn tree(parameter: impl Fn(f32) -> Weight) -> Module {
    let (tied, buffer) = (parameter(2.0), Some(weight(7.0)));
    let b = scale(parameter(3.0)).tensor("mean", Role::Buffer, buffer);
    let block = sequence("Block").child("b", b.tensor("cache", Role::NonPersistent, Some(weight(9.0))));
    sequence("Root").child("a", scale(tied.clone())).child("block", block).child("c", scale(tied))
}

pub fn map(entries: &[(&str, Target)]) -> DeviceMap {
    entries.iter().map(|(key, target)| ((*key).to_owned(), *target)).collect()
}

#[derive(Clone, Copy, Debug)]
pub enum Setup {
    Plain,
    Memory,
    Disk,
    /// On disk, with buffers, under one hook on the root.
    Ancestor,
    /// One name of the tie is resident, and the other on disk.
    SplitTie,
}

pub struct Fixture {
    pub model: Model,
    pub folder: TempDir,
}

impl Fixture {
    pub fn new(setup: Setup) -> Self {
        let (mut model, folder) = (Model::new(tree(weight), Device::Cpu).unwrap(), TempDir::new().unwrap());
        let layout = Layout::in_folder(folder.path());
        match setup {
            Setup::Plain => Ok(()),
            Setup::Memory => model.offload("", Tier::Memory, Device::Cpu, &layout),
            Setup::Disk => model.offload("", Tier::Disk, Device::Cpu, &layout),
            Setup::Ancestor => {
                let layout = Layout { buffers: true, preload: vec!["Root".into(), "Block".into()], ..layout };
                model.offload("", Tier::Disk, Device::Cpu, &layout)
            }
            Setup::SplitTie => {
                let map = map(&[("", Target::Disk), ("a", Target::CPU)]);
                model.dispatch(&Dispatch { map, layout, ..Dispatch::default() })
            }
        }
        .unwrap();
        Self { model, folder }
    }
}

pub fn output(model: &Model) -> f64 {
    model.forward(number(1.0)).unwrap().tensor().unwrap().double_value(&[0])
}

pub fn read(model: &Model, path: &str) -> f64 {
    model.tensor(path).unwrap().read().unwrap().double_value(&[0])
}

pub fn place(model: &Model, path: &str) -> Option<Place> {
    model.tensor(path).unwrap().place()
}

pub fn in_slot(model: &Model, path: &str) -> Option<Tensor> {
    model.tensor(path).unwrap().in_slot().unwrap()
}

pub fn share_storage(model: &Model, a: &str, b: &str) -> bool {
    in_slot(model, a).unwrap().data_ptr() == in_slot(model, b).unwrap().data_ptr()
}

/// Every name, with where it rests and its first element.
pub fn picture(model: &Model) -> Vec<(String, Option<Place>, Option<f64>)> {
    let first = |tensor: Tensor| tensor.double_value(&[0]);
    model.tensors().map(|each| (each.path().to_owned(), each.place(), each.read().ok().map(first))).collect()
}

/// Every file and folder below `folder`.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut found: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    found.extend(found.clone().iter().filter(|path| path.is_dir()).flat_map(|path| entries(path)));
    found.sort();
    found
}

/// Asserts that the store on disk has exactly the names and values that the model has there.
pub fn assert_store_is_current(model: &Model, folder: &Path) {
    let stored = recover(folder).unwrap().into_iter().flatten();
    let stored: BTreeMap<_, _> =
        stored.map(|(name, tensor)| (name, Some(tensor.double_value(&[0])))).collect();
    let on_disk = picture(model).into_iter().filter(|(_, place, _)| *place == ON_DISK);
    assert_eq!(stored, on_disk.map(|(name, _, value)| (name, value)).collect());
}
