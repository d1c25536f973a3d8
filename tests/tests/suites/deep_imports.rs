//! Real models, imported from their configurations on the Hugging Face hub.

use std::{path::Path, process::Command};

use offcheck::Case;
use rstest::rstest;

/// The command and the reference are built beside this package's programs, with the workspace.
fn offcheck(folder: &Path, arguments: &[&str]) {
    let program = Path::new(env!("CARGO_BIN_EXE_offcheck-mutant")).with_file_name("offcheck");
    let output = Command::new(program).args(arguments).current_dir(folder).output().unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{arguments:?}:\n{}", String::from_utf8_lossy(&said));
}

#[rstest]
#[case::gpt2("openai-community/gpt2", &["transformer.wte.weight lm_head.weight"])]
#[case::t5(
    "google-t5/t5-small",
    &["shared.weight encoder.embed_tokens.weight decoder.embed_tokens.weight lm_head.weight"],
)]
#[case::bert(
    "google-bert/bert-base-uncased",
    &[
        "bert.embeddings.word_embeddings.weight cls.predictions.decoder.weight",
        "cls.predictions.bias cls.predictions.decoder.bias",
    ],
)]
fn a_model_imports_with_its_ties_and_passes_on_the_reference(#[case] name: &str, #[case] ties: &[&str]) {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    offcheck(folder, &["import", name, "--out", "model.toml"]);
    let case = Case::read(&folder.join("model.toml")).unwrap();
    assert_eq!(case.ties.iter().map(|tie| tie.join(" ")).collect::<Vec<_>>(), ties);
    offcheck(folder, &["replay", "reference", "model.toml"]);
    offcheck(
        folder,
        &["run", "reference", "--from", "model.toml", "--cases", "20", "--seed", "1", "--jobs", "1"],
    );
}
