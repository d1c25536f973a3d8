//! A folder to run the command in, and reports to give it.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use offcheck::protocol::{Clause, Invariant};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Map, Value, json};
use strum::VariantArray;

pub const ADAPTER: &str = include_str!("adapter.py");
/// The toy adapter, on the devices and with the number of workers that start soonest.
pub const TOY: &str = "toy.py --devices cpu --jobs 1 --seed 1 --out out";
/// A worker without torch, which starts at once, and a short search of it. With `FROZEN_BUG` set, it loses values.
pub const WORKER: &str = include_str!("../release_3193c86/worker.py");
pub const QUICK: &str = "'cmd:python3 worker.py' --devices cpu --jobs 1 --seed 1 --cases 20";
/// A case that shows that bug.
pub const OFFLOADED: &str =
    "format = 1\nmodules = [{ path = 'a', kind = 'linear' }]\nsteps = [{ op = 'offload' }]\n";

pub struct Desk(tempfile::TempDir);

impl Desk {
    pub fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        desk.write("toy.py", ADAPTER);
        desk.write("worker.py", WORKER);
        desk
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    /// The checkpoint of a tiny Llama.
    pub fn write_llama(&self, folder: &str) {
        let config = json!({
            "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 32,
            "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2,
        });
        self.write(&format!("{folder}/config.json"), &config.to_string());
        let layer = |names: &str| Vec::from_iter(names.split(' ').map(|it| format!("model.layers.0.{it}")));
        let shapes = [
            (vec!["model.embed_tokens".into(), "lm_head".into()], vec![32, 8]),
            (
                [layer("input_layernorm post_attention_layernorm"), vec!["model.norm".into()]].concat(),
                vec![8],
            ),
            (layer("self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj"), vec![8, 8]),
            (layer("mlp.gate_proj mlp.up_proj mlp.down_proj"), vec![8, 8]),
        ];
        let bytes = Vec::from_iter((0..256).flat_map(|index| (index as f32).sin().to_le_bytes()));
        let tensors = shapes.iter().flat_map(|(names, shape)| {
            let data = &bytes[..4 * shape.iter().product::<usize>()];
            let view = TensorView::new(Dtype::F32, shape.clone(), data).unwrap();
            names.iter().map(move |name| (format!("{name}.weight"), view.clone()))
        });
        let file = self.path(&format!("{folder}/model.safetensors"));
        safetensors::serialize_to_file(tensors, None, &file).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    /// Runs a shell's line of variables and then arguments. Checks the status, and returns all output.
    #[track_caller]
    pub fn offcheck(&self, line: &str, status: i32) -> String {
        let words = shlex::split(line).unwrap();
        let variables: Vec<_> = words.iter().map_while(|word| word.split_once('=')).collect();
        let output = Command::new(env!("CARGO_BIN_EXE_offcheck"))
            .args(&words[variables.len()..])
            .envs(variables)
            .current_dir(self.0.path())
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "offcheck {line}\n{said}");
        said
    }

    /// Runs git in a folder of the desk, and returns what it printed.
    pub fn git(&self, folder: &str, line: &str) -> String {
        let mut git = Command::new("git");
        git.current_dir(self.path(folder)).args([
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.org",
        ]);
        let output = git.args(line.split(' ')).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// Stores a report in a folder, with the files that it names.
    pub fn store(&self, folder: &str, report: &Value) {
        self.write(&format!("{folder}/report.json"), &report.to_string());
        for finding in report["findings"].as_array().unwrap() {
            for file in [&finding["case"], &finding["script"]].into_iter().filter_map(Value::as_str) {
                self.write(&format!("{folder}/{file}"), &format!("# {file} of {folder}\n"));
            }
        }
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no `{part}` in:\n{text}"));
}

/// Shard `index` of `count` of a run in which every clause held in 10 cases.
pub fn report(index: u32, count: u32) -> Value {
    let held = |name: &dyn ToString| (name.to_string(), json!({ "status": "held", "exercised": 10 }));
    json!({
        "format": 1, "complete": true, "offcheck": "0.1.0", "backend": "toy.py", "devices": "sim",
        "library": {
            "name": "toy", "version": "1.0", "torch": "2.15.0", "accelerators": 2,
            "operations": ["dispatch", "rollback"], "added_by_adapter": ["rollback"], "self_observed": true,
        },
        "seed": 7, "shard": { "index": index, "count": count },
        "cases": 10, "cases_digest": "8000000000000001", "modules": 50, "seconds": 1.5,
        "invariants": Invariant::VARIANTS.iter().map(|name| held(name)).collect::<Map<_, _>>(),
        "clauses": Clause::VARIANTS.iter().map(|name| held(name)).collect::<Map<_, _>>(),
        "operations": { "dispatch": 12 }, "features": { "tie": 4 }, "faults": {}, "declined": {},
        "findings": [], "advisories": [], "stale": [], "errors": [], "replays": [],
    })
}

/// Gives a clause, or an invariant with all its clauses, another status.
pub fn set_status(report: &mut Value, name: &str, status: &str) {
    for clause in Clause::named(name) {
        report["clauses"][clause.to_string()] = json!({ "status": status, "exercised": 0 });
    }
    if !name.contains('.') {
        report["invariants"][name] = json!({ "status": status, "exercised": 0 });
    }
}

/// Adds a finding on a model with one tie, and returns it for changes.
pub fn add_finding<'a>(report: &'a mut Value, cause: &str, clause: &str, known: bool) -> &'a mut Value {
    let invariant = clause.split('.').next().unwrap();
    report["clauses"][clause]["status"] = "violated".into();
    report["invariants"][invariant]["status"] = "violated".into();
    let row = |depth: usize, path: &str, tied_to: &[&str]| {
        json!({
            "depth": depth, "name": path, "path": path, "tensor": depth > 0, "what": "f32[8]",
            "placement": "offloaded to disk", "hooks": ["loads its own tensors"], "tied_to": tied_to,
        })
    };
    let findings = report["findings"].as_array_mut().unwrap();
    findings.push(json!({
        "invariant": invariant, "clause": clause, "message": "a: expected 1, observed 2", "known": known,
        "case": format!("findings/{cause}.toml"), "script": format!("findings/{cause}.py"), "cause": cause,
        "reason": known.then_some("an old bug"), "count": 2, "subject": "a", "expected": "1", "observed": "2",
        "error": null, "origin": null, "steps": ["first step", "second step"], "step": 2, "modules": 3,
        "tree": [row(0, "", &[]), row(1, "a", &["c"]), row(1, "b", &[]), row(1, "c", &["a"])],
        "needs": ["tie"], "reduced": true, "reduce_seconds": 0.1, "found_after_cases": 1,
        "found_after_seconds": 0.1, "shows": "always", "stderr": "",
        "replay": format!("offcheck replay toy.py /elsewhere/findings/{cause}.toml"),
    }));
    findings.last_mut().unwrap()
}
