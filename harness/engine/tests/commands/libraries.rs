//! The command against real libraries: what it finds, and what it excuses.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use offcheck::{
    Replay, Report, Subject,
    protocol::{Clause, Invariant},
    report::{Finding, ModelStatus, Status},
};
use rstest::rstest;
use tempfile::{TempDir, tempdir};

use crate::unreached;

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// A seeded run on one worker, with its output in `folder/out`.
fn run(folder: &TempDir, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_offcheck"));
    command.current_dir(folder).arg("run").args(arguments).args([
        "--seed",
        "1",
        "--jobs",
        "1",
        "--no-scripts",
        "--out",
        "out",
    ]);
    command
}

fn finish(folder: &TempDir, command: &mut Command) -> (Option<i32>, Report) {
    let output = command.output().unwrap();
    let report =
        Report::read(&folder.path().join("out")).unwrap_or_else(|error| panic!("{error}\n{output:?}"));
    (output.status.code(), report)
}

fn needs(finding: &Finding, need: &str) -> bool {
    finding.needs.iter().any(|each| each == need)
}

#[rstest]
fn deep_a_search_reaches_all_that_has_no_excuse(
    #[values("accelerate", "compressed-tensors", "diffusers", "cache-dit")] library: &str,
) {
    let folder = tempdir().unwrap();
    let (exit, report) = finish(&folder, &mut run(&folder, &[library, "--cases=600", "--coverage"]));
    assert_eq!(exit, Some(0), "{report}");
    assert_eq!(
        unreached::complaints(library, &report.coverage.unwrap()),
        [""; 0],
        "drive these, or excuse them"
    );
}

#[rstest]
fn a_library_is_green_with_its_known_failures_but_never_clean(
    #[values("accelerate", "compressed-tensors", "diffusers", "cache-dit", "transformers", "peft")]
    library: &str,
) {
    let folder = tempdir().unwrap();
    // These two leave the offloading to accelerate, and a load takes many times as long as a step of the others.
    let cases = if matches!(library, "transformers" | "peft") { "--cases=30" } else { "--cases=150" };
    let (exit, report) = finish(&folder, &mut run(&folder, &[library, cases]));
    assert_eq!(exit, Some(0), "{report}");
    let file = fs::read_to_string(format!("{CHECKOUT}/known/{library}.toml")).unwrap();
    let has_a_tree = |entry: &&str| {
        entry.split("[[known.also]]").any(|it| it.contains("\nneeds = ") && !it.contains("\nsite = "))
    };
    let entries = file.split("[[known]]").filter(has_a_tree).count();
    let witnessed: std::collections::BTreeSet<_> =
        report.findings.iter().filter(|it| it.site.is_none()).map(|finding| &finding.cause).collect();
    assert_eq!(witnessed.len(), entries, "every witness ran, and failed as its entry says");
    let broken = if library == "peft" { Invariant::Placement } else { Invariant::AcceptsValid };
    assert_eq!(report.invariants[&broken].status, Status::Violated);
}

#[test]
fn deep_live_bugs_of_accelerate_are_found_unaided_and_reduced() {
    let folder = tempdir().unwrap();
    let (exit, report) = finish(&folder, &mut run(&folder, &["accelerate", "--no-known", "--cases", "120"]));
    assert_eq!(exit, Some(1));
    for (clause, need) in [(Clause::ValidNoError, "root-key"), (Clause::MetaParameters, "same-module-tie")] {
        let finding = report
            .findings
            .iter()
            .find(|finding| finding.clause == clause && needs(finding, need))
            .unwrap_or_else(|| panic!("{need}\n{report}"));
        assert_eq!((finding.modules, finding.steps.len()), (1, 1), "{report}");
    }
}

/// A copy of accelerate that silently leaves the weights of convolutions resident.
fn plant_a_bug(folder: &Path) -> PathBuf {
    let script = r#"
import importlib.util, pathlib, shutil, sys
copy = pathlib.Path(sys.argv[1], "accelerate")
shutil.copytree(importlib.util.find_spec("accelerate").submodule_search_locations[0], copy)
source, call = (copy / "hooks.py").read_text(), 'set_module_tensor_to_device(module, name, "meta")'
assert call in source
(copy / "hooks.py").write_text(source.replace(call, f"recursive_getattr(module, name).dim() == 3 or {call}"))
"#;
    let site = folder.join("site");
    assert!(
        Command::new(env!("OFFCHECK_PYTHON")).args(["-c", script]).arg(&site).status().unwrap().success()
    );
    site
}

#[test]
fn a_known_failure_does_not_hide_a_new_bug_of_the_same_clause_in_the_same_step() {
    let folder = tempdir().unwrap();
    // Every case on this tree has the known bug too, since it has a tie within a module.
    let tree = r#"format = 1
        modules = [{ path = "a", kind = "linear" }, { path = "b", kind = "conv1d" }]
        tensors = [{ path = "a.twin" }]
        ties = [["a.bias", "a.twin"]]"#;
    fs::write(folder.path().join("tree.toml"), tree).unwrap();
    let arguments = ["accelerate", "--from", "tree.toml", "--cases", "25"];

    let (exit, report) = finish(&folder, &mut run(&folder, &arguments));
    let excused = report.findings.iter().find(|finding| finding.cause == "acc-same-module-tie").unwrap();
    assert_eq!((exit, excused.count > 0), (Some(0), true), "{report}");

    let (exit, report) =
        finish(&folder, run(&folder, &arguments).env("PYTHONPATH", plant_a_bug(folder.path())));
    assert_eq!(exit, Some(1), "{report}");
    let planted = |finding: &Finding| {
        finding.clause == Clause::MetaParameters && needs(finding, "conv1d") && !needs(finding, "tie")
    };
    assert!(report.new_findings().any(planted), "{report}");
}

#[test]
fn the_model_agrees_with_plain_pytorch() {
    let folder = tempdir().unwrap();
    let adapter = r#"
from offcheck import Adapter

class Idle(Adapter):
    name, version = "idle", "1"
    claims = ("same-output", "same-state", "ties-hold.storage", "ties-hold.separate", "accepts-valid")
    accepts = ("graph",)
    copies = True

    def update(self, model, tensor, value):
        owner, _, name = tensor.rpartition(".")
        getattr(model.get_submodule(owner), name).data.copy_(value)
"#;
    fs::write(folder.path().join("idle.py"), adapter).unwrap();
    let (exit, report) =
        finish(&folder, &mut run(&folder, &["idle.py", "--devices", "cpu", "--cases", "600"]));
    assert_eq!(exit, Some(0), "{report}");
    assert!(report.invariants[&Invariant::SameOutput].exercised > 200, "{report}");
}

#[rstest]
#[case("transformers", "vit", "rwkv")]
#[case("peft", "llama", "gpt2")]
#[case("diffusers", "DDPMPipeline", "SD3Transformer2DModel")]
fn deep_real_models_hold_or_fail_as_is_known(
    #[case] library: &str,
    #[case] sound: &str,
    #[case] broken: &str,
) {
    let folder = tempdir().unwrap();
    let [sound, broken] = [sound, broken].map(|name| format!("type:{name}"));
    let (exit, report) =
        finish(&folder, &mut run(&folder, &[library, "--model", &sound, "--model", &broken]));
    assert_eq!(exit, Some(1), "{report}");
    assert!(report.findings.iter().all(|finding| finding.reason.is_some()), "{report}");
    // peft overwrites the checkpoint of any model.
    assert_eq!(report.models[&sound].status == ModelStatus::Held, library != "peft", "{report}");
    assert_eq!(report.models[&broken].status, ModelStatus::Violated, "{report}");
}

#[test]
fn a_sample_of_the_real_models_witnesses_fail_at_their_sites() {
    let file: toml::Table =
        fs::read_to_string(format!("{CHECKOUT}/known/transformers.toml")).unwrap().parse().unwrap();
    let entries = file["known"].as_array().unwrap().iter().filter(|entry| entry.get("site").is_some());
    let text = |entry: &toml::Value, key: &str| entry[key].as_str().unwrap().to_owned();
    let (sites, witnesses): (Vec<_>, Vec<PathBuf>) = entries
        .step_by(10)
        .map(|entry| (text(entry, "site"), format!("{CHECKOUT}/known/{}", text(entry, "witness")).into()))
        .unzip();
    let (out, mut replay) = (tempdir().unwrap(), Replay::new(Subject::new("transformers"), witnesses));
    (replay.out, replay.no_scripts) = (Some(out.path().to_owned()), true);
    let report = offcheck::replay(&replay).unwrap();
    let found = report.findings.iter().map(|finding| finding.site.clone().unwrap().key);
    // ci/test does not install timm.
    let lacks_timm =
        report.replays.iter().map(|it| it.skipped.as_ref().is_some_and(|why| why.contains("timm")));
    let mut sites =
        Vec::from_iter(sites.into_iter().zip(lacks_timm).filter_map(|(it, lacks)| (!lacks).then_some(it)));
    sites.sort();
    assert!(sites.len() > 4);
    assert_eq!(Vec::from_iter(std::collections::BTreeSet::from_iter(found)), sites, "{report}");
}

#[rstest]
#[case::a_right_edit("name", "0, 'transformer.h.2': 'cpu'", 0)]
#[case::one_that_goes_by_addresses("layer.weight.data_ptr()", "'cpu', 'transformer.h.2': 'cpu'", 1)]
fn an_edit_is_blamed_for_its_own_use_of_addresses_and_not_for_accelerates(
    #[case] identity: &str,
    #[case] last_blocks: &str,
    #[case] wanted: i32,
) {
    let folder = tempdir().unwrap();
    let edit = "from accelerate.utils import align_module_device
def double(model):
    done = set()
    for name, layer in model.named_modules():
        if name.endswith('mlp.c_proj'):
            with align_module_device(layer):
                if IDENTITY in done:
                    continue
                done.add(IDENTITY)
                value = layer.weight.mul_(2).cpu()
            hook = getattr(layer, '_hf_hook', None)
            if getattr(hook, 'offload', False):
                hook.weights_map.dataset.state_dict[f'{name}.weight'] = value
";
    fs::write(folder.path().join("edit.py"), edit.replace("IDENTITY", identity)).unwrap();
    let surgery = format!("{}/edit.py:double", folder.path().display());
    let map = format!(
        "{{'lm_head': 0, 'transformer.wte': 0, 'transformer.wpe': 0, 'transformer.ln_f': 0, \
               'transformer.h.0': 0, 'transformer.h.1': {last_blocks}}}"
    );
    let arguments = ["accelerate", "--model", "type:gpt2", "--map", &map, "--surgery", &surgery];
    let (exit, report) = finish(&folder, &mut run(&folder, &arguments));
    assert_eq!(exit, Some(wanted), "{report}");
    let key = format!("{surgery}: an address that it has freed is used again");
    for site in report.findings.iter().map(|it| it.site.as_ref().unwrap()) {
        assert_eq!((&site.key, format!("{:?}", site.at_fault)), (&key, "Some(Edit)".into()), "{report}");
    }
}
