//! One commit of a user's checkout, copied into the cache. The checkout itself is only read: what has to be
//! fetched goes into the copy.

use std::{
    fs,
    io::{Seek, Write},
    path::{Component, Path, PathBuf},
    process::Command,
};

use crate::support::{
    assets,
    dice::Dice,
    error::{Error, Result},
    program,
};

pub struct Commit {
    /// The top folder of the user's checkout.
    checkout: PathBuf,
    pub id: String,
    /// Tells the copy from any other, as one commit can have several: with more submodules, or fewer.
    pub key: String,
    /// The copy.
    pub tree: PathBuf,
}

impl Commit {
    /// `inside` is a file or folder of the checkout.
    pub fn copy(inside: &Path, reference: &str) -> Result<Self> {
        if reference.trim().is_empty() {
            let advice = "Write git:main, say, or check that the variable after `git:` is set";
            return Err(Error::Usage(format!("the baseline `git:` names no commit. {advice}.")));
        }
        let folder = if inside.is_dir() { inside } else { inside.parent().unwrap_or(inside) };
        let untracked = |said: String| {
            let advice = "Name a release or a folder as the baseline, or test the code in its checkout";
            Error::Usage(format!(
                "git does not track {}, the code under test. {advice}.\n{said}",
                inside.display()
            ))
        };
        let checkout =
            PathBuf::from(ask(&mut git(folder, &["rev-parse", "--show-toplevel"]))?.map_err(untracked)?);
        // A virtual environment often lies in some checkout, which has nothing to do with its packages.
        ask(git(folder, &["ls-files", "--error-unmatch"]).arg(inside))?.map_err(untracked)?;

        let Some(id) = commit_named(&checkout, reference)? else {
            let advice = match run(&checkout, &["rev-parse", "--is-shallow-repository"])? == "true" {
                true => {
                    "It is a shallow clone: run `git fetch --unshallow`, or fetch that branch or commit. \
                     On GitHub, give the checkout `fetch-depth: 0`"
                }
                false => "Check the name, or fetch it. In CI, a branch is often there only as origin/NAME",
            };
            return Err(Error::Usage(format!(
                "{} has no commit `{reference}`. {advice}.",
                checkout.display()
            )));
        };
        let submodules = checked_out(&checkout)?;
        let key = format!("{id}-{:016x}", Dice::new(0).with(&format!("{submodules:?}")).roll());
        let tree = assets::cached(&format!("git-{key}"), |tree| copy(&checkout, &id, &submodules, tree))
            .map_err(|error| match error {
                Error::Backend(why) => Error::Backend(format!("cannot copy the commit `{reference}`: {why}")),
                other => other,
            })?;
        Ok(Self { checkout, id, key, tree })
    }

    /// Where a path of the checkout is in the copy. None for a path outside it.
    pub fn place_of(&self, path: &Path) -> Option<PathBuf> {
        path.strip_prefix(&self.checkout).ok().map(|relative| self.tree.join(relative))
    }
}

fn commit_named(repository: &Path, reference: &str) -> Result<Option<String>> {
    let commit = format!("{reference}^{{commit}}");
    let mut parse = git(repository, &["rev-parse", "--verify", "--end-of-options", &commit]);
    // A partial clone would fetch an unknown commit into itself.
    Ok(ask(parse.env("GIT_NO_LAZY_FETCH", "1"))?.ok())
}

/// Fills the folder `tree` with the commit `id` of `source`, and with its version of `submodules`.
fn copy(source: &Path, id: &str, submodules: &[Submodule], tree: &Path) -> Result<()> {
    borrow_history(source, tree)?;
    fetch_missing(source, id, tree)?;
    run(tree, &["-c", "core.hooksPath=/dev/null", "checkout", "--no-recurse-submodules", "--detach", id])?;
    // git leaves out a file that it cannot read, and still exits with 0.
    if let Some(file) = run(tree, &["ls-files", "--deleted"])?.lines().next() {
        return Err(Error::Backend(format!("git cannot read {file} as it is in {id}")));
    }
    for Submodule { name, path, .. } in declared(tree)? {
        let named = submodules.iter().find(|ours| ours.name == name);
        let Some(ours) = named.or(submodules.iter().find(|ours| ours.path == path)) else { continue };
        let entry = run(tree, &["ls-tree", id, "--", &path])?;
        if let [_mode, "commit", pinned, ..] = Vec::from_iter(entry.split_whitespace())[..] {
            copy(&source.join(&ours.path), pinned, &ours.nested, &tree.join(path))?;
        }
    }
    Ok(())
}

/// Makes `tree` a repository with the objects and tags of `source`, since a build may ask git for its version.
/// `git clone --shared` cannot do that for a source that is both shallow and partial.
fn borrow_history(source: &Path, tree: &Path) -> Result<()> {
    let format = run(source, &["rev-parse", "--show-object-format"])?;
    run(tree, &["init", "--template=", "--object-format", &format])?;
    // Git LFS looks there for its files.
    run(tree, &["remote", "add", "origin", &source.to_string_lossy()])?;
    let theirs = |name| run(source, &["rev-parse", "--git-path", name]).map(|path| source.join(path));
    let (objects, shallow) = (theirs("objects")?, theirs("shallow")?);
    let tags = run(source, &["for-each-ref", "--format=create %(refname) %(objectname)", "refs/tags"])?;
    let prepare = || {
        fs::write(tree.join(".git/objects/info/alternates"), objects.as_os_str().as_encoded_bytes())?;
        if shallow.exists() {
            fs::copy(&shallow, tree.join(".git/shallow"))?;
        }
        let mut input = tempfile::tempfile_in(tree)?;
        tags.lines().try_for_each(|line| writeln!(input, "{line}"))?;
        input.rewind().map(|()| input)
    };
    let tags = prepare().map_err(Error::io("write to", tree))?;
    must(git(tree, &["update-ref", "--stdin"]).stdin(tags)).map(drop)
}

/// A shallow submodule may lack the commit, and a partial clone its files. They are fetched from within
/// `source`, which has the remotes and the credentials, but stored in `tree`.
fn fetch_missing(source: &Path, id: &str, tree: &Path) -> Result<()> {
    let fetch = |arguments: &[&str]| {
        let mut git = git(source, &["-c", "maintenance.auto=false", "-c", "gc.auto=0"]);
        must(git.args(arguments).env("GIT_OBJECT_DIRECTORY", tree.join(".git/objects")))
    };
    if commit_named(tree, id)?.is_none() {
        let remotes = run(source, &["remote"])?;
        let remote = remotes.lines().min_by_key(|name| *name != "origin").unwrap_or("origin");
        fetch(&["fetch", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", remote, id])?;
    }
    if ask(&mut git(tree, &["rev-list", "--objects", "--quiet", "--no-walk", id]))?.is_err() {
        // To compare them with nothing, git fetches all the files at once.
        let nothing = run(tree, &["hash-object", "-t", "tree", "--stdin"])?;
        fetch(&["diff-tree", "-r", "--shortstat", &nothing, id])?;
    }
    Ok(())
}

#[derive(Debug)]
struct Submodule {
    name: String,
    path: String,
    nested: Vec<Submodule>,
}

/// The code under test does without any others, so they are neither fetched nor copied.
fn checked_out(checkout: &Path) -> Result<Vec<Submodule>> {
    let present = declared(checkout)?.into_iter().filter(|it| checkout.join(&it.path).join(".git").exists());
    present.map(|it| Ok(Submodule { nested: checked_out(&checkout.join(&it.path))?, ..it })).collect()
}

/// What `.gitmodules` lists, if there is such a file.
fn declared(checkout: &Path) -> Result<Vec<Submodule>> {
    let paths = ["config", "--file=.gitmodules", "--null", "--get-regexp", r"^submodule\..*\.path$"];
    let listing = ask(&mut git(checkout, &paths))?.unwrap_or_default();
    let submodule = |entry: &str| {
        let (name, path) = entry.split_once('\n')?;
        let below = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
        (below && !path.is_empty()).then(|| Submodule {
            name: name.into(),
            path: path.into(),
            nested: Vec::new(),
        })
    };
    Ok(listing.split('\0').filter_map(submodule).collect())
}

pub fn git(folder: &Path, arguments: &[&str]) -> Command {
    let mut git = Command::new("git");
    git.current_dir(folder).args(arguments);
    // Inside a hook of git's, these would turn every command on the user's repository.
    for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"] {
        git.env_remove(variable);
    }
    git
}

/// What git printed, or what it complained of.
pub fn ask(git: &mut Command) -> Result<Result<String, String>> {
    let output = program::run(git)?;
    Ok(if output.status.success() { Ok(output.stdout) } else { Err(output.stderr) })
}

fn must(git: &mut Command) -> Result<String> {
    let folder = git.get_current_dir().unwrap_or(Path::new(".")).display().to_string();
    ask(git)?.map_err(|said| Error::Backend(format!("in {folder}, git said:\n{said}")))
}

fn run(folder: &Path, arguments: &[&str]) -> Result<String> {
    must(&mut git(folder, arguments))
}
