use std::rc::Rc;

use offcheck_reference::{Dispatch, ErrorKind, Hook, Layout, Model, Target, Tier};
use rstest::rstest;
use tch::Device;

use crate::fixture::*;

#[rstest]
fn every_layout_runs_and_removes_cleanly(
    #[values(Setup::Memory, Setup::Disk, Setup::Ancestor, Setup::SplitTie)] setup: Setup,
) {
    let Fixture { mut model, folder } = Fixture::new(setup);
    assert_eq!(output(&model), OUTPUT);
    assert!(in_slot(&model, "c.weight").is_none());
    assert!(model.module("c").unwrap().is_offloaded());
    assert_eq!(place(&model, "block.b.cache"), RESIDENT);

    model.remove_offload().unwrap();
    assert_eq!(picture(&model), picture(&Fixture::new(Setup::Plain).model));
    assert!(share_storage(&model, "a.weight", "c.weight"));
    assert!(model.modules().all(|(_, module)| module.hook().is_none()));
    assert!(entries(folder.path()).is_empty());
}

#[test]
fn the_layout_decides_buffers_and_the_topmost_ancestor_loads() {
    assert_eq!(place(&Fixture::new(Setup::Disk).model, "block.b.mean"), RESIDENT);
    let Fixture { model, .. } = &Fixture::new(Setup::Ancestor);
    assert_eq!(place(model, "block.b.mean"), ON_DISK);
    let hooks = ["", "block"].map(|path| model.module(path).unwrap().hook());
    assert_eq!(hooks, [Some(Hook::Subtree), Some(Hook::Own)]);
}

#[test]
fn one_device_gets_hooks_only_by_force() {
    let Fixture { model, .. } = &mut Fixture::new(Setup::Disk);
    for force in [false, true] {
        model.dispatch(&Dispatch { map: map(&[("", Target::CPU)]), force, ..Dispatch::default() }).unwrap();
        assert_eq!(model.modules().any(|(_, module)| module.hook().is_some()), force);
        assert_eq!(model.infer_map(), map(&[("", Target::CPU)]));
    }
}

#[test]
fn an_invalid_map_is_refused_by_name() {
    let Fixture { model, .. } = &mut Fixture::new(Setup::Disk);
    let before = picture(model);
    for (entries, culprit) in [
        (vec![("a", Target::CPU), ("block", Target::CPU)], "c.weight"),
        (vec![("", Target::CPU), ("bloc", Target::Disk)], "bloc"),
        (vec![("", Target::CPU), ("a.", Target::Disk)], "a."),
        (vec![("", Target::CPU), ("a", Target::Device(Device::Cuda(64)))], "a"),
    ] {
        let dispatch = Dispatch { map: map(&entries), ..Dispatch::default() };
        refused!(model.dispatch(&dispatch), ErrorKind::InvalidMap(_), culprit);
        assert_eq!(picture(model), before);
    }
    refused!(
        Fixture::new(Setup::Plain).model.offload("a", Tier::Disk, Device::Cpu, &Layout::default()),
        ErrorKind::Usage(_),
        "a.weight"
    );
}

#[test]
fn the_inferred_map_says_where_parameters_rest() {
    let inferred = |setup| Fixture::new(setup).model.infer_map();
    assert_eq!(inferred(Setup::Disk), map(&[("", Target::Disk)]));
    assert_eq!(
        inferred(Setup::SplitTie),
        map(&[("a", Target::CPU), ("block", Target::Disk), ("c", Target::Disk)])
    );
}

#[test]
fn a_plan_counts_a_tie_once_and_keeps_it_together() {
    let Fixture { model, .. } = &Fixture::new(Setup::Plain);
    let plan = |bytes| model.plan(&[(Device::Cpu, bytes)], &[], None).unwrap();
    assert_eq!(plan(16), map(&[("", Target::CPU)]));
    assert_eq!(plan(15), map(&[("a", Target::CPU), ("block", Target::Disk), ("c", Target::CPU)]));
    assert_eq!(plan(3), map(&[("", Target::Disk)]));
}

#[test]
fn a_plan_splits_neither_a_no_split_class_nor_a_shared_module() {
    let shared = Rc::new(scale(weight(1.0)));
    let block = sequence("Block").child("x", scale(weight(2.0))).child("y", scale(weight(3.0)));
    let root = sequence("Root").child("first", shared.clone()).child("block", block).child("last", shared);
    let model = Model::new(root, Device::Cpu).unwrap();
    let plan = |no_split: &[String]| model.plan(&[(Device::Cpu, 8)], no_split, None).unwrap();
    let (cpu, disk) = (Target::CPU, Target::Disk);
    assert_eq!(plan(&[]), map(&[("first", cpu), ("block.x", cpu), ("block.y", disk), ("last", cpu)]));
    assert_eq!(plan(&["Block".into()]), map(&[("first", cpu), ("block", disk), ("last", cpu)]));
}

#[rstest]
fn a_copy_is_placed_alike_and_independent(#[values(Setup::Memory, Setup::SplitTie)] setup: Setup) {
    let Fixture { model, folder } = Fixture::new(setup);
    let mut copy = model.deep_copy().unwrap();
    assert_eq!(picture(&copy), picture(&model));
    copy.update("a.weight", &number(5.0)).unwrap();
    assert_eq!((output(&model), output(&copy)), (OUTPUT, 75.0));
    drop(model);
    assert_store_is_current(&copy, folder.path());
}
