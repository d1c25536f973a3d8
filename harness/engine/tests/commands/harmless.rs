//! No run changes a user's file, or leaves one behind.

use std::{collections::BTreeMap, fs, path::PathBuf};

use serde_json::Value;

use crate::support::{Desk, assert_has};

const EDITS: &str = r#"
from pathlib import Path
from torch import nn

def change(model):
    model.model.layers[0].post_attention_layernorm = nn.Identity()
    assert Path("notes.txt").read_text() == "mine"

def in_place(model):
    change(model)
    model.config.save_pretrained(model.name_or_path)
    # As peft does.
    Path(model.name_or_path.lstrip("/")).mkdir(parents=True, exist_ok=True)

def by_name(model):
    change(model)
    from safetensors.torch import save_file
    save_file({}, "ckpt/model.safetensors")
"#;

const VANDAL: &str = r#"
        open("stray.txt", "w").close()
        open(f"{model.name_or_path}/config.json", "w").close()
        hosted = {}"#;

/// A folder with a checkpoint, `ckpt`, and other files of the user's.
fn desk() -> Desk {
    let desk = Desk::new();
    desk.write_llama("ckpt");
    desk.write("notes.txt", "mine");
    desk.write("edits.py", EDITS);
    let offloads = include_str!("toys/offloads.py");
    desk.write("offloads.py", offloads);
    desk.write("vandal.py", &offloads.replace("\n        hosted = {}", VANDAL));
    desk
}

/// Runs on the checkpoint, and checks that nothing but the report has changed or come.
#[track_caller]
fn run(desk: &Desk, line: &str, status: i32) -> (String, Value) {
    let contents = || -> BTreeMap<PathBuf, _> {
        let entries = walkdir::WalkDir::new(desk.path("")).into_iter();
        let users = entries.filter_entry(|it| it.file_name() != "out" && it.file_name() != "__pycache__");
        users.map(|it| it.unwrap().into_path()).map(|path| (path.clone(), fs::read(path).ok())).collect()
    };
    let before = contents();
    let line = format!("run {line} --model ckpt --full-size --devices cpu --seed 1 --out out");
    let said = desk.offcheck(&line, status);
    let after = contents();
    assert_eq!(Vec::from_iter(after.keys()), Vec::from_iter(before.keys()), "{said}");
    assert!(after == before, "a file has changed\n{said}");
    (said, desk.json("out/report.json"))
}

#[test]
fn peft_overwrites_only_a_private_copy_and_that_is_a_finding() {
    let (said, report) = run(&desk(), "peft --cases 2", 1);
    assert_eq!(report["findings"][0]["clause"], "round-trip.untouched", "{said}");
    assert!(report["findings"][0]["script"].is_string());
    assert_eq!(report["models"]["ckpt"]["layouts"]["then merge"], "held", "{said}");
}

#[test]
fn any_library_that_writes_to_its_source_is_caught_and_harms_nothing() {
    let (said, report) = run(&desk(), "vandal.py --no-scripts", 1);
    assert_eq!(report["findings"][0]["clause"], "round-trip.untouched", "{said}");
    assert_eq!(report["findings"][0]["subject"], "config.json");
}

#[test]
fn an_edit_sees_the_users_folder_and_cannot_overwrite_the_checkpoint() {
    let desk = desk();
    run(&desk, "offloads.py --surgery edits.py:in_place", 0);
    assert_has(&run(&desk, "offloads.py --surgery edits.py:by_name", 3).0, &["Read-only file system"]);
}
