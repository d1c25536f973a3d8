//! What the workers of a run share as they start, and what they do not.

use std::{collections::BTreeSet, fs, os::unix::fs::PermissionsExt};

use crate::support::{ADAPTER, Desk};

/// Notes the process that loads it, and the address of something that importing torch has made.
const NOTE: &str = "
import torch
with open(os.environ['LOG'], 'a') as log:
    print(os.getpid(), id(torch.nn.Module), file=log)
";

#[test]
fn both_sides_have_one_torch_and_each_worker_loads_a_users_adapter_even_behind_a_script() {
    let desk = Desk::new();
    for file in ["toy.py", "before/toy.py"] {
        desk.write(file, &format!("{ADAPTER}{NOTE}"));
    }
    // Without `exec`, Python is a child of the process that offcheck starts.
    desk.write("python", &format!("#!/bin/sh\n{} \"$@\"\n", env!("OFFCHECK_PYTHON")));
    fs::set_permissions(desk.path("python"), fs::Permissions::from_mode(0o755)).unwrap();
    let search = "toy.py --baseline before --python ./python --devices cpu --jobs 2 --cases 20 --out out";
    desk.offcheck(&format!("LOG={} run {search}", desk.path("log").display()), 0);
    let log = desk.read("log");
    let column = |nth| BTreeSet::from_iter(log.lines().map(|line| line.split(' ').nth(nth).unwrap())).len();
    // One more process loads the adapter, to tell where its library is.
    assert_eq!((column(0), column(1)), (4, 2), "{log}");
}
