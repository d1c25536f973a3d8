//! Runs GPT-2 resident and offloaded to disk, edits its tied embedding, rolls back and saves.
//!
//! `cargo run -p offcheck-reference --example gpt2 -- model.safetensors [SAVE_FOLDER]`

#[path = "support/gpt2.rs"]
mod gpt2;

use std::{env, error::Error, fs, path::PathBuf, process::ExitCode};

use offcheck_reference::{Layout, Model, Target, Tier};
use tch::Device;

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args_os().skip(1).map(PathBuf::from);
    let checkpoint = arguments.next().ok_or("give the path of openai-community/gpt2's model.safetensors")?;
    let folder = tempfile::tempdir()?;

    let mut model = gpt2::load(&checkpoint, Target::CPU, folder.path())?;
    let resident = gpt2::logits(&model, &gpt2::PROMPT)?;
    let report = |stage: &str, model: &Model| -> offcheck_reference::Result<i64> {
        let logits = gpt2::logits(model, &gpt2::PROMPT)?;
        let next = logits.get(-1).argmax(0, false).int64_value(&[]);
        println!(
            "{stage:<12} next token {next:>5}, logits equal the resident ones: {}",
            logits.equal(&resident)
        );
        Ok(next)
    };
    let favourite = report("resident", &model)?;

    model.offload("", Tier::Disk, Device::Cpu, &Layout::in_folder(folder.path()))?;
    report("on disk", &model)?;

    // The head is tied to the embedding, so this changes which token it predicts.
    let (mut transaction, embedding) = model.checkout("wte.weight")?;
    let _ = embedding.get(favourite).f_mul_scalar_(2)?;
    model.commit(&mut transaction, &embedding)?;
    report("edited", &model)?;

    model.rollback(&mut transaction)?;
    report("rolled back", &model)?;

    let saved = arguments.next().unwrap_or_else(|| folder.path().join("saved"));
    fs::create_dir_all(&saved)?;
    model.save(&saved, None)?;
    println!("saved {} bytes", fs::metadata(saved.join("model.safetensors"))?.len());
    Ok(())
}
