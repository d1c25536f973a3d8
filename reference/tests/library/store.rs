use std::{
    fs,
    path::{Path, PathBuf},
};

use offcheck_reference::{ErrorKind, Layout, Role, Tier, recover};
use tch::{Device, Kind};
use tempfile::TempDir;

use crate::fixture::*;

/// A copy of a store that the first release wrote. Never regenerate it: it must keep opening.
fn sample() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let store = folder.path().join("offcheck-store-sample");
    fs::create_dir(&store).unwrap();
    for file in entries(Path::new("tests/data/store-format-1")) {
        fs::copy(&file, store.join(file.file_name().unwrap())).unwrap();
    }
    (folder, store)
}

#[test]
fn a_store_of_format_1_opens_and_loses_its_leftovers() {
    let (folder, store) = sample();
    fs::write(folder.path().join("notes.txt"), "not ours").unwrap();
    let clean = entries(folder.path());
    for leftover in ["0.tmp", "index.tmp", "7.safetensors"] {
        fs::write(store.join(leftover), "torn").unwrap();
    }
    fs::create_dir(folder.path().join("offcheck-store-unfinished")).unwrap();

    let stores = recover(folder.path()).unwrap();
    let values: Vec<_> =
        stores[0].iter().map(|(name, each)| (&**name, each.kind(), each.double_value(&[0]))).collect();
    let float = Kind::Float;
    assert_eq!(values, [("a.weight", float, 2.0), ("block.b.weight", float, 3.0), ("c.weight", float, 2.0)]);
    assert_eq!((stores.len(), entries(folder.path())), (1, clean));
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let (folder, store) = sample();
    fs::write(store.join("index.json"), r#"{"format": 2}"#).unwrap();
    let before = entries(folder.path());
    let error = recover(folder.path()).unwrap_err();
    assert!(matches!(error.kind, ErrorKind::NewerFormat(_, 2)), "{error}");
    assert_eq!(entries(folder.path()), before);
}

#[test]
fn a_truncated_file_is_reported_under_its_tensor() {
    let (folder, store) = sample();
    let bytes = fs::read(store.join("1.safetensors")).unwrap();
    fs::write(store.join("1.safetensors"), &bytes[..bytes.len() - 1]).unwrap();
    refused!(recover(folder.path()), ErrorKind::File(..), "block.b.weight");
}

#[test]
fn a_write_that_fails_changes_nothing_and_works_when_retried() {
    let Fixture { model, folder } = &mut Fixture::new(Setup::SplitTie);
    let store = entries(folder.path()).remove(0);
    let obstacles = ["1.tmp", "index.tmp"].map(|name| store.join(name));
    obstacles.iter().for_each(|path| fs::write(path, "").unwrap());
    let before = (picture(model), entries(folder.path()));

    refused!(model.update("a.weight", &number(5.0)), ErrorKind::File(..), "a.weight");
    refused!(model.add_tensor("c.bias", Role::Parameter, weight(1.0)), ErrorKind::File(..), "c.bias");
    assert_store_is_current(model, folder.path());
    assert_eq!((picture(model), entries(folder.path())), before, "recovery spares a live store");

    obstacles.iter().for_each(|path| fs::remove_file(path).unwrap());
    model.update("a.weight", &number(5.0)).unwrap();
    model.add_tensor("c.bias", Role::Parameter, weight(1.0)).unwrap();
    assert_eq!(output(model), 75.0);
    assert_store_is_current(model, folder.path());
}

#[test]
fn a_file_deleted_from_outside_fails_validation() {
    let Fixture { model, folder } = &Fixture::new(Setup::Disk);
    fs::remove_file(entries(folder.path())[0].join("1.safetensors")).unwrap();
    refused!(model.validate(), ErrorKind::NoBacking, "block.b.weight");
    refused!(model.forward(number(1.0)), ErrorKind::NoBacking, "block.b.weight");
}

#[test]
fn a_store_moves_to_a_new_folder_and_goes_with_its_model() {
    let (Fixture { mut model, folder }, other) = (Fixture::new(Setup::SplitTie), TempDir::new().unwrap());
    model.offload("a", Tier::Disk, Device::Cpu, &Layout::in_folder(other.path())).unwrap();
    assert!(entries(folder.path()).is_empty());
    assert_eq!(entries(other.path()).len(), 4, "the store, its index and one file per tensor");
    assert_store_is_current(&model, other.path());
    drop(model);
    assert!(entries(other.path()).is_empty());
}
