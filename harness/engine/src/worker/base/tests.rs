use std::{fs, path::Path, process::Command};

use super::cargo::build_test;

fn git(folder: &Path, line: &str) {
    let identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"];
    let output =
        Command::new("git").current_dir(folder).args(identity).args(line.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_rust_test_is_built_as_it_was_at_a_commit() {
    let checkout = tempfile::tempdir().unwrap();
    let folder = checkout.path();
    let manifest = "[package]\nname = 'mine'\nedition = '2021'\n\
                    [[test]]\nname = 'my-suite'\npath = 'suite.rs'\nharness = false\n[workspace]\n";
    fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    fs::write(folder.join("suite.rs"), r#"fn main() { print!("old") }"#).unwrap();
    ["init --quiet", "add .", "commit --quiet --message=old"].iter().for_each(|line| git(folder, line));
    fs::write(folder.join("suite.rs"), r#"fn main() { print!("new") }"#).unwrap();

    let program = build_test("git:HEAD", folder, "my_suite").unwrap();
    assert_eq!(Command::new(program).output().unwrap().stdout, b"old");
    assert_eq!(fs::read_dir(folder).unwrap().count(), 3, "the checkout has gained a file");
    let error = build_test("git:HEAD", folder, "other").unwrap_err().to_string();
    assert!(error.contains("cannot build the test `other`"), "{error}");
}
