use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use rstest::rstest;
use walkdir::WalkDir;

use super::{cargo::build_test, git::Commit};
use crate::support::error::{Exit, Result};

fn git(folder: &Path, line: &str) -> String {
    let settings = ["user.name=test", "user.email=test@example.org", "protocol.file.allow=always"];
    let mut git = Command::new("git");
    git.current_dir(folder).args(settings.iter().flat_map(|setting| ["-c", setting]));
    let output = git.args(line.split(' ')).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// A folder of repositories. What is copied from them leaves the cache with it.
struct Desk(tempfile::TempDir, Vec<PathBuf>);

impl Desk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap(), Vec::new())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn git(&self, repository: &str, line: &str) -> String {
        git(&self.path(repository), &line.replace("URL", &format!("file://{}", self.path("").display())))
    }

    /// Commits `lib/code.py` with this text, and whatever else has changed. No other test has that commit.
    fn commit(&self, repository: &str, text: &str) {
        fs::create_dir_all(self.path(repository).join("lib")).unwrap();
        fs::write(self.path(repository).join("lib/code.py"), text).unwrap();
        for line in ["init", "config uploadpack.allowFilter true", "add .", "commit --message=URL"] {
            self.git(repository, line);
        }
    }

    /// Also checks that no file on the desk changes.
    fn copy(&mut self, repository: &str, reference: &str) -> Result<PathBuf> {
        let files = || {
            let paths = WalkDir::new(self.path("")).into_iter().map(|entry| entry.unwrap().into_path());
            BTreeMap::from_iter(paths.map(|path| (path.clone(), fs::read(path).ok())))
        };
        let before = files();
        let commit = Commit::copy(&self.path(repository).join("lib"), reference);
        assert!(files() == before, "the user's repository has changed");
        commit.map(|commit| commit.tree).inspect(|tree| self.1.push(tree.clone()))
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        self.1.iter().for_each(|tree| _ = fs::remove_dir_all(tree));
    }
}

fn code(tree: &Path) -> Option<String> {
    fs::read_to_string(tree.join("lib/code.py")).ok()
}

#[rstest]
#[case::whole("", "ours")]
#[case::without_blobs("--filter=blob:none ", "ours")]
#[case::without_trees("--filter=tree:0 ", "ours")]
#[case::shallow("--depth=2 ", "ours")]
#[case::shallow_and_without_blobs("--depth=2 --filter=blob:none ", "ours")]
#[case::sparse("--sparse --filter=blob:none ", "ours")]
#[case::worktree("--depth=2 --filter=blob:none ", "linked")]
fn any_kind_of_clone_gives_the_whole_commit_and_its_tag(#[case] options: &str, #[case] checkout: &str) {
    let mut desk = Desk::new();
    ["oldest", "old", "new"].iter().for_each(|text| desk.commit("theirs", text));
    desk.git("theirs", "tag --annotate --message=v1 v1 HEAD~1");
    desk.git("", &format!("clone {options}URLtheirs ours"));
    desk.git("ours", "worktree add ../linked");
    if options.contains("--sparse") {
        desk.git("ours", "sparse-checkout set lib");
    }
    let tree = desk.copy(checkout, "HEAD~1").unwrap();
    assert_eq!((code(&tree).unwrap(), git(&tree, "describe --dirty")), ("old".into(), "v1".into()));
}

#[test]
fn a_copy_that_fails_is_not_kept() {
    let mut desk = Desk::new();
    ["old", "new"].iter().for_each(|text| desk.commit("theirs", text));
    desk.git("", "clone --filter=blob:none URLtheirs ours");
    fs::rename(desk.path("theirs"), desk.path("away")).unwrap();
    let error = desk.copy("ours", "HEAD~1").unwrap_err();
    assert!(error.exit() == Exit::Error && error.to_string().contains("cannot copy the commit"), "{error}");
    fs::rename(desk.path("away"), desk.path("theirs")).unwrap();
    assert_eq!(code(&desk.copy("ours", "HEAD~1").unwrap()).unwrap(), "old");
}

#[test]
fn a_commit_with_a_damaged_file_is_an_error() {
    let mut desk = Desk::new();
    ["old", "new"].iter().for_each(|text| desk.commit("ours", text));
    let blob = desk.git("ours", "rev-parse HEAD~1:lib/code.py");
    let file = desk.path(&format!("ours/.git/objects/{}/{}", &blob[..2], &blob[2..]));
    fs::remove_file(&file).and_then(|()| fs::write(&file, "")).unwrap();
    assert_eq!(desk.copy("ours", "HEAD~1").unwrap_err().exit(), Exit::Error);
}

#[test]
fn submodules_are_copied_as_they_were_if_the_user_has_them_checked_out() {
    let mut desk = Desk::new();
    desk.commit("inner", "inner");
    desk.commit("dep", "oldest dep");
    desk.git("dep", "submodule add ../inner");
    desk.commit("dep", "old dep");
    desk.commit("private", "private");
    desk.commit("theirs", "oldest");
    ["submodule add ../dep", "submodule add ../private"].iter().for_each(|line| _ = desk.git("theirs", line));
    desk.commit("theirs", "old");
    desk.commit("dep", "new dep");
    ["submodule update --remote dep", "mv dep moved"].iter().for_each(|line| _ = desk.git("theirs", line));
    desk.commit("theirs", "new");
    fs::remove_dir_all(desk.path("private")).unwrap();
    desk.git("", "clone URLtheirs ours");
    let texts = |tree: PathBuf| {
        ["", "dep", "dep/inner", "private"].map(|part| code(&tree.join(part)).unwrap_or_default())
    };

    assert_eq!(texts(desk.copy("ours", "HEAD~1").unwrap()), ["old", "", "", ""]);
    // As in CI, it has only the commit that is checked out.
    desk.git("ours", "submodule update --init --recursive --depth=1 moved");
    assert_eq!(texts(desk.copy("ours", "HEAD~1").unwrap()), ["old", "old dep", "inner", ""]);
    assert_eq!(code(&desk.copy("ours/moved", "HEAD").unwrap()).unwrap(), "new dep");
}

#[test]
fn a_commit_that_is_not_there_is_bad_input() {
    let mut desk = Desk::new();
    ["old", "new"].iter().for_each(|text| desk.commit("theirs", text));
    desk.git("", "clone --depth=1 URLtheirs ours");
    for (checkout, reference, advice) in [
        ("ours", "", "`git:` names no commit"),
        ("ours", "HEAD~1", "fetch-depth: 0"),
        ("theirs", &"0".repeat(40), "Check the name"),
    ] {
        let error = desk.copy(checkout, reference).unwrap_err();
        assert!(error.exit() == Exit::Usage && error.to_string().contains(advice), "{error}");
    }
}

#[test]
fn a_rust_test_is_built_as_it_was_at_a_commit() {
    let checkout = tempfile::tempdir().unwrap();
    let folder = checkout.path();
    let manifest = "[package]\nname = 'mine'\nedition = '2021'\n\
                    [[test]]\nname = 'my-suite'\npath = 'suite.rs'\nharness = false\n[workspace]\n";
    fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    fs::write(folder.join("suite.rs"), r#"fn main() { print!("old") }"#).unwrap();
    ["init --quiet", "add .", "commit --quiet --message=old"].iter().for_each(|line| _ = git(folder, line));
    fs::write(folder.join("suite.rs"), r#"fn main() { print!("new") }"#).unwrap();

    let program = build_test("git:HEAD", folder, "my_suite").unwrap();
    assert_eq!(Command::new(program).output().unwrap().stdout, b"old");
    assert_eq!(fs::read_dir(folder).unwrap().count(), 3, "the checkout has gained a file");
    let error = build_test("git:HEAD", folder, "other").unwrap_err().to_string();
    assert!(error.contains("cannot build the test `other`"), "{error}");
}
