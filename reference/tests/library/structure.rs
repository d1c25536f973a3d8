use std::rc::Rc;

use offcheck_reference::{ErrorKind, Layout, Model, Role, Tier};
use rstest::rstest;
use tch::Device;

use crate::fixture::*;

#[rstest]
fn additions_are_placed_as_their_module_is(
    #[values(Setup::Plain, Setup::Memory, Setup::Ancestor)] setup: Setup,
) {
    let Fixture { model, folder } = &mut Fixture::new(setup);
    model.add_tensor("block.gate", Role::Parameter, weight(4.0)).unwrap();
    model.add_tensor("block.mask", Role::NonPersistent, weight(6.0)).unwrap();
    model.add_module("block.d", scale(weight(5.0))).unwrap();
    let expected = place(model, "block.b.weight");
    assert_eq!(["block.gate", "block.d.weight"].map(|path| place(model, path)), [expected; 2]);
    assert_eq!(place(model, "block.mask"), RESIDENT);
    assert_eq!(output(model), 5.0 * OUTPUT);
    assert_store_is_current(model, folder.path());
}

#[test]
fn bad_names_are_refused() {
    let Fixture { model, .. } = &mut Fixture::new(Setup::Disk);
    let before = picture(model);
    refused!(model.add_tensor("block", Role::Buffer, weight(1.0)), ErrorKind::Usage(_), "block");
    refused!(model.add_module("a.weight", sequence("Empty")), ErrorKind::Usage(_), "a.weight");
    refused!(model.add_module("d.e", sequence("Empty")), ErrorKind::NotFound(_), "d");
    refused!(model.set_none("a.bias"), ErrorKind::NotFound(_), "a.bias");
    refused!(model.delete_module(""), ErrorKind::NotFound(_), "");
    refused!(Model::new(sequence("Root").no_child("x.y"), Device::Cpu), ErrorKind::Usage(_), "x.y");
    assert_eq!(picture(model), before);
}

#[test]
fn a_file_goes_with_the_last_name_of_its_tensor() {
    let Fixture { model, folder } = &mut Fixture::new(Setup::Disk);
    let files = entries(folder.path());
    model.delete_module("a").unwrap();
    assert_eq!((read(model, "c.weight"), entries(folder.path())), (2.0, files.clone()));
    assert_store_is_current(model, folder.path());
    model.delete_tensor("c.weight").unwrap();
    assert_eq!(entries(folder.path()).len(), files.len() - 1);
    model.set_none("block.b.weight").unwrap();
    assert!(entries(folder.path()).is_empty());
    model.add_tensor("block.b.weight", Role::Parameter, weight(4.0)).unwrap();
    assert_eq!(place(model, "block.b.weight"), ON_DISK);
    assert_store_is_current(model, folder.path());
}

#[test]
fn a_module_under_two_names_is_one_module() {
    let (shared, folder) = (Rc::new(scale(weight(2.0))), tempfile::tempdir().unwrap());
    let mut model =
        Model::new(sequence("Root").child("x", shared.clone()).child("y", shared), Device::Cpu).unwrap();
    model.offload("x", Tier::Disk, Device::Cpu, &Layout::in_folder(folder.path())).unwrap();
    model.replace_tensor("y.weight", weight(3.0)).unwrap();
    assert_eq!((place(&model, "y.weight"), output(&model)), (ON_DISK, 9.0));
    model.delete_module("x").unwrap();
    assert_eq!(output(&model), 3.0);
    assert_store_is_current(&model, folder.path());
}

#[test]
fn nested_wrappers_prefix_names_until_they_are_unwrapped() {
    let Fixture { model, folder } = &mut Fixture::new(Setup::SplitTie);
    let before = picture(model);
    for path in ["block", "block", ""] {
        model.wrap(path, "DataParallel", "module").unwrap();
    }
    assert_eq!((read(model, "module.block.module.module.b.weight"), output(model)), (3.0, OUTPUT));
    assert_store_is_current(model, folder.path());
    model.unwrap_all().unwrap();
    assert_eq!((picture(model), output(model)), (before, OUTPUT));
    assert_store_is_current(model, folder.path());
}
