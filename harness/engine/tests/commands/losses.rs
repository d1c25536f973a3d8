//! Nothing of a user's is lost, and the machine's faults are not laid at a library's door.

use std::{fs, process::Command, thread, time::Duration};

use crate::support::{ADAPTER, Desk, OFFLOADED, TOY, assert_has};

const PRECIOUS: &str = "precious = true\n";
const ON_DISK: &str = "format = 1
modules = [{ path = 'a', kind = 'linear' }]
steps = [{ op = 'offload', to = 'disk' }, { op = 'update', tensor = 'a.weight', fault = 'disk-full' }]";

#[test]
fn a_file_in_the_way_of_out_is_set_aside() {
    let desk = Desk::new();
    desk.write("case.toml", OFFLOADED);
    desk.write("model.py", "from torch import nn\nmodel = lambda: nn.Sequential(nn.Linear(2, 2))");
    desk.store("one", &crate::support::report(1, 1));
    desk.write("mine.toml.previous", "older");
    for (line, file, copy) in [
        (
            "FROZEN_BUG=1 reduce 'cmd:python3 worker.py' case.toml --devices cpu --out mine.toml",
            "mine.toml",
            "mine.toml.previous-2",
        ),
        ("import model.py:model --out mine.toml", "mine.toml", "mine.toml.previous-3"),
        ("compare one --out mine", "mine/compare.md", "mine/compare.md.previous"),
    ] {
        desk.write(file, PRECIOUS);
        assert_has(&desk.offcheck(line, 0), &[copy]);
        assert_eq!(desk.read(copy), PRECIOUS);
        assert_ne!(desk.read(file), PRECIOUS);
    }
    assert_eq!(desk.read("mine.toml.previous"), "older");
}

#[test]
fn deep_a_finding_that_the_user_has_edited_outlives_the_next_run() {
    let (desk, run) = (Desk::new(), format!("TOY_BUG=1 run {TOY} --cases 20 --no-scripts"));
    desk.offcheck(&run, 1);
    let case = format!("out/{}", desk.json("out/report.json")["findings"][0]["case"].as_str().unwrap());
    desk.write(&case, PRECIOUS);
    desk.offcheck(&run, 1);
    assert_eq!(desk.read(&format!("{case}.previous")), PRECIOUS);
}

#[test]
fn deep_two_runs_never_share_a_folder() {
    let desk = Desk::new();
    let waits = "import pathlib, time\npathlib.Path('waiting').touch()\n\
                 while pathlib.Path('waiting').exists():\n    time.sleep(0.05)\n";
    desk.write("slow/toy.py", &format!("{waits}{ADAPTER}"));
    let (options, default) = ("--devices cpu --jobs 1 --seed 1 --cases 5", "offcheck-out/toy.py-1");
    thread::scope(|threads| {
        let first = threads.spawn(|| desk.offcheck(&format!("run slow/toy.py {options}"), 0));
        while !desk.path("waiting").exists() && !first.is_finished() {
            thread::sleep(Duration::from_millis(20));
        }
        let others = threads.spawn(|| {
            let refused = desk.offcheck(&format!("run toy.py {options} --out {default}"), 2);
            assert_has(&refused, &["another run is writing to"]);
            assert_has(
                &desk.offcheck(&format!("run toy.py {options}"), 0),
                &[&format!("{default}-2/report")],
            );
        });
        let ending = others.join();
        fs::remove_file(desk.path("waiting")).unwrap();
        ending.unwrap();
    });
    assert_eq!(desk.json(&format!("{default}/report.json"))["backend"], "slow/toy.py");
}

#[test]
fn disk_faults_strike_wherever_the_cache_is_or_the_run_says_that_they_cannot() {
    let desk = Desk::new();
    desk.write("torn.py", include_str!("toys/torn.py"));
    desk.write("case.toml", ON_DISK);
    let options = "case.toml --devices cpu --no-scripts";
    let said = desk.offcheck(&format!("'OFFCHECK_CACHE=a b:c' replay torn.py {options}"), 1);
    assert_has(&said, &["update leaves the model changed after an error"]);

    desk.write("python", &format!("#!/bin/sh\nunset LD_PRELOAD\nexec {} \"$@\"", env!("OFFCHECK_PYTHON")));
    assert!(Command::new("chmod").arg("+x").arg(desk.path("python")).status().unwrap().success());
    let said = desk.offcheck(&format!("replay torn.py {options} --python ./python"), 3);
    assert_has(&said, &["cannot inject disk faults"]);
}

#[test]
fn a_full_disk_is_the_machines_fault() {
    let desk = Desk::new();
    let large = "tensors = [{ path = 'a.large', cargo = true, shape = [512, 1024] }]";
    desk.write(
        "case.toml",
        &format!(
            "{}\n{large}",
            ON_DISK.replace("{ op = 'update', tensor = 'a.weight', fault = 'disk-full' }", "")
        ),
    );
    fs::create_dir(desk.path("small")).unwrap();
    // The small file system exists only for this command, and needs no privilege.
    let script = r#"mount -t tmpfs -o size=1m none small && TMPDIR=$PWD/small exec "$0" "$@""#;
    let mut command = Command::new("unshare");
    command.current_dir(desk.path("")).args(["-rm", "sh", "-c", script, env!("CARGO_BIN_EXE_offcheck")]);
    let output = command.args(["replay", "accelerate", "case.toml", "--devices", "cpu"]).output().unwrap();
    assert_eq!(output.status.code(), Some(3), "{output:?}");
    assert_has(&String::from_utf8_lossy(&output.stdout), &["set TMPDIR", "No space left"]);
}
