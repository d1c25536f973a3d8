use std::{fs, path::Path};

use offcheck_reference::{Dispatch, ErrorKind, Layout, Model, Module, Target, Weight};
use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tempfile::TempDir;

use crate::{fixture::*, python};

fn skeleton() -> Model {
    Model::new(tree(|_| Weight::meta(Kind::Float, &[1])), Device::Cpu).unwrap()
}

fn all_on(target: Target, folder: &Path) -> Dispatch {
    Dispatch { map: map(&[("", target)]), layout: Layout::in_folder(folder), ..Dispatch::default() }
}

#[rstest]
#[case(None, "model.safetensors", 1)]
#[case(Some(8), "model.safetensors.index.json", 3)]
fn a_saved_model_loads_with_its_ties(
    #[case] shard_bytes: Option<u64>,
    #[case] entry: &str,
    #[case] files: usize,
) {
    let (Fixture { model, folder }, saved) = (&Fixture::new(Setup::Ancestor), TempDir::new().unwrap());
    model.save(&saved, shard_bytes).unwrap();
    let contents = || entries(saved.path()).iter().map(|file| fs::read(file).unwrap()).collect::<Vec<_>>();
    let before = contents();
    assert_eq!(before.len(), files);
    assert!(model.save(&saved, shard_bytes).is_err(), "nothing is overwritten");

    for target in [Target::CPU, Target::Disk] {
        let mut loaded = skeleton();
        loaded.load(saved.path().join(entry), None, &all_on(target, folder.path())).unwrap();
        assert_eq!(loaded.state().unwrap(), model.state().unwrap());
        loaded.update("c.weight", &number(5.0)).unwrap();
        assert_eq!(output(&loaded), 75.0);
    }
    assert_eq!(contents(), before);
}

#[test]
fn a_load_takes_a_tie_under_any_name_skips_extra_keys_and_casts() {
    let folder = TempDir::new().unwrap();
    let (file, how) = (folder.path().join("other.safetensors"), all_on(Target::Disk, folder.path()));
    let double = |value: f64| Tensor::from_slice(&[value]);
    let stored =
        [("c.weight", double(5.0)), ("block.b.weight", double(3.0)), ("a.extra", Tensor::from_slice(&[1i8]))];
    Tensor::write_safetensors(&stored, &file).unwrap();
    for (kind, expected) in [(None, Kind::Float), (Some(Kind::BFloat16), Kind::BFloat16)] {
        let mut model = skeleton();
        model.load(&file, kind, &how).unwrap();
        assert_eq!((output(&model), model.state().unwrap()["a.weight"].kind()), (75.0, expected));
    }
}

#[test]
fn data_that_is_not_aligned_loads() {
    let folder = TempDir::new().unwrap();
    let (file, header) =
        (folder.path().join("odd"), r#"{"weight":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#);
    assert_ne!(header.len() % 4, 0);
    fs::write(&file, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &6f32.to_le_bytes()].concat())
        .unwrap();
    let mut model = Model::new(scale(Weight::meta(Kind::Float, &[1])), Device::Cpu).unwrap();
    for target in [Target::CPU, Target::Disk] {
        model.load(&file, None, &all_on(target, folder.path())).unwrap();
        assert_eq!(output(&model), 6.0);
    }
}

#[test]
fn a_checkpoint_that_does_not_fit_is_refused() {
    let (folder, mut model) = (TempDir::new().unwrap(), skeleton());
    let (file, how) = (folder.path().join("other.safetensors"), all_on(Target::Disk, folder.path()));
    Tensor::write_safetensors(&[("a.weight", number(1.0))], &file).unwrap();
    refused!(model.load(&file, None, &how), ErrorKind::NoBacking, "block.b.weight");
    Tensor::write_safetensors(&[("a.weight", Tensor::from_slice(&[1f32, 2.0]))], &file).unwrap();
    refused!(model.load(&file, None, &how), ErrorKind::WrongShape { .. }, "a.weight");
    fs::write(&file, "not a checkpoint at all").unwrap();
    assert!(matches!(model.load(&file, None, &how).unwrap_err().kind, ErrorKind::File(..)));
    let index = folder.path().join("index.json");
    fs::write(&index, r#"{"weight_map": {"a.weight": "../other.safetensors"}}"#).unwrap();
    refused!(model.load(&index, None, &how), ErrorKind::File(..), "a.weight");
    assert_eq!((picture(&model), entries(folder.path())), (picture(&skeleton()), vec![index, file]));
}

#[test]
fn python_reads_what_we_save_and_we_read_what_it_saves() {
    let grid = Tensor::from_slice(&[1f32, 2.0, 3.0, 4.0]).view([2, 2]);
    let tensors = [
        ("bool", Tensor::from_slice(&[true, false, true])),
        ("empty", Tensor::zeros([0, 2], (Kind::Half, Device::Cpu))),
        ("fp8", number(-2.0).to_kind(Kind::Float8e4m3fn)),
        ("scalar", Tensor::from(7i64)),
        ("transposed", grid.to_kind(Kind::BFloat16).tr()),
    ];
    let build = |weight: &dyn Fn(&Tensor) -> Weight| {
        let module =
            tensors.iter().fold(Module::new("All"), |all, (name, each)| all.parameter(name, weight(each)));
        Model::new(module, Device::Cpu).unwrap()
    };
    let folder = TempDir::new().unwrap();
    build(&|each| Weight::new(each.shallow_clone())).save(&folder, Some(16)).unwrap();
    let printed = python::run("resave.py", folder.path());
    let expected = [
        "bool torch.bool [1.0, 0.0, 1.0]",
        "empty torch.float16 []",
        "fp8 torch.float8_e4m3fn [-2.0]",
        "scalar torch.int64 7.0",
        "transposed torch.bfloat16 [[1.0, 3.0], [2.0, 4.0]]",
    ];
    assert_eq!(printed.lines().collect::<Vec<_>>(), expected);

    let mut model = build(&|each| Weight::meta(each.kind(), &each.size()));
    model.load(folder.path().join("python.safetensors"), None, &all_on(Target::Disk, folder.path())).unwrap();
    for (name, tensor) in &tensors {
        let loaded = model.tensor(name).unwrap().read().unwrap();
        assert!(loaded.to_kind(Kind::Double).equal(&tensor.to_kind(Kind::Double)), "{name}");
    }
}
