//! One commit of a user's checkout, copied into the cache. The checkout itself is only read.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::support::{
    assets,
    error::{Error, Result},
    interrupt,
};

pub struct Commit {
    /// The top folder of the user's checkout.
    checkout: PathBuf,
    pub id: String,
    /// The copy.
    pub tree: PathBuf,
}

impl Commit {
    /// `inside` is a file or folder of the checkout.
    pub fn copy(inside: &Path, reference: &str) -> Result<Self> {
        let folder = if inside.is_dir() { inside } else { inside.parent().unwrap_or(inside) };
        let untracked = |said: String| {
            let advice = "Name a release or a folder as the baseline, or test the code in its checkout";
            Error::Usage(format!(
                "git does not track {}, the code under test. {advice}.\n{said}",
                inside.display()
            ))
        };
        let checkout = PathBuf::from(git(folder, ["rev-parse", "--show-toplevel"])?.map_err(untracked)?);
        // A virtual environment often lies in some checkout, which has nothing to do with its packages.
        git(folder, [OsStr::new("ls-files"), "--error-unmatch".as_ref(), inside.as_ref()])?
            .map_err(untracked)?;

        let commit = format!("{reference}^{{commit}}");
        let Ok(id) = git(&checkout, ["rev-parse", "--verify", "--end-of-options", &commit])? else {
            let shallow =
                git(&checkout, ["rev-parse", "--is-shallow-repository"])?.is_ok_and(|is| is == "true");
            let advice = match shallow {
                true => "It is a shallow clone: run `git fetch --unshallow`, or fetch that branch or commit",
                false => "Check the name, or fetch it. In CI, a branch is often there only as origin/NAME",
            };
            return Err(Error::Usage(format!(
                "{} has no commit `{reference}`. {advice}.",
                checkout.display()
            )));
        };
        let tree = assets::cached(&format!("git-{id}"), |tree| {
            let source = checkout.to_string_lossy();
            // A clone and not an archive, since a build may ask git for its version.
            let steps: [&[&str]; 4] = [
                &["clone", "--shared", "--no-checkout", "--origin=origin", "--", &source, "."],
                &["fetch", "--update-shallow", "origin", &id],
                &["-c", "core.hooksPath=/dev/null", "checkout", "--detach", &id],
                &["submodule", "update", "--init", "--recursive"],
            ];
            let failed =
                |said| Error::Backend(format!("cannot copy the commit `{reference}`. git said:\n{said}"));
            steps.into_iter().try_for_each(|step| git(tree, step)?.map(drop).map_err(failed))
        })?;
        Ok(Self { checkout, id, tree })
    }

    /// Where a path of the checkout is in the copy. None for a path outside it.
    pub fn place_of(&self, path: &Path) -> Option<PathBuf> {
        path.strip_prefix(&self.checkout).ok().map(|relative| self.tree.join(relative))
    }
}

/// What git printed, or what it complained of.
fn git(
    folder: &Path,
    arguments: impl IntoIterator<Item: AsRef<OsStr>>,
) -> Result<std::result::Result<String, String>> {
    let mut git = Command::new("git");
    git.current_dir(folder).args(arguments).stdin(Stdio::null());
    // Inside a hook of git's, these would turn every command on the user's repository.
    for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"] {
        git.env_remove(variable);
    }
    let output = git.output().map_err(Error::io("run git in", folder))?;
    interrupt::check()?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    Ok(if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) })
}
