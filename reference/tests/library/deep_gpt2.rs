//! The reference on a real model, against transformers. The first run downloads 550 MB.

#[path = "../../examples/support/gpt2.rs"]
mod gpt2;

use std::{fs, path::Path};

use offcheck_reference::Target;
use tch::Tensor;

use crate::python;

#[test]
fn gpt2_matches_transformers_resident_offloaded_rolled_back_and_reloaded() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    fs::write(folder.join("tokens.json"), format!("{:?}", gpt2::PROMPT)).unwrap();
    let checkpoint = python::run("gpt2_logits.py", folder);
    let checkpoint = Path::new(checkpoint.trim());
    let (_, expected) = Tensor::read_safetensors(folder.join("logits.safetensors")).unwrap().remove(0);
    let logits = |model: &_| gpt2::logits(model, &gpt2::PROMPT).unwrap();

    let resident = logits(&gpt2::load(checkpoint, Target::CPU, folder).unwrap());
    let difference = (&resident - expected).abs().max().double_value(&[]);
    println!("the logits differ from transformers' by at most {difference:e}");
    assert!(difference < 1e-3);

    let mut model = gpt2::load(checkpoint, Target::Disk, folder).unwrap();
    assert!(model.tensors().all(|tensor| tensor.in_slot().unwrap().is_none()));
    assert!(logits(&model).equal(&resident), "offloaded");

    let (mut transaction, embedding) = model.checkout("wte.weight").unwrap();
    let edited = embedding * 0.5;
    model.commit(&mut transaction, &edited).unwrap();
    assert!(model.tensor("lm_head.weight").unwrap().read().unwrap().equal(&edited));
    assert!(!logits(&model).equal(&resident), "edited");

    model.rollback(&mut transaction).unwrap();
    assert!(logits(&model).equal(&resident), "rolled back");

    model.save(folder, None).unwrap();
    let reloaded = gpt2::load(&folder.join("model.safetensors"), Target::CPU, folder).unwrap();
    assert!(logits(&reloaded).equal(&resident), "saved and loaded");
}
