//! The libraries whose releases cannot share an environment with the others, since each is tied to certain
//! releases of those. Unless the user's Python has one, it lives in the cache with all that it needs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use itertools::Itertools;

use super::{install_release, python, say_once, with_dependencies};
use crate::support::{
    error::{Error, Result},
    program,
};

pub struct Apart {
    /// As a backend.
    library: &'static str,
    /// As pip and Python know it.
    project: &'static str,
    /// The release that its bare name stands for.
    pinned: &'static str,
    /// The packages that a release gets in the versions that it asks for. Of any other, the user's will do.
    bound: &'static [&'static str],
}

const APART: [Apart; 1] = [Apart {
    library: "llm-compressor",
    project: "llmcompressor",
    pinned: "0.15.0",
    bound: &["transformers", "compressed-tensors", "accelerate", "datasets"],
}];

pub fn find(library: &str) -> Option<&'static Apart> {
    APART.iter().find(|it| it.project.eq_ignore_ascii_case(&library.replace(['-', '_'], "")))
}

/// The name that pip knows a library by.
pub fn project(library: &str) -> &str {
    find(library).map_or(library, |it| it.project)
}

/// The name of its built-in adapter.
pub fn library(name: &str) -> &str {
    find(name).map_or(name, |it| it.library)
}

/// The folders to import a library from that was named without a version.
pub fn folders_for(python: &Path, library: &str, real_models: bool) -> Result<Vec<PathBuf>> {
    let Some(Apart { library, project, pinned, bound }) = find(library) else { return Ok(Vec::new()) };
    let absent = "import importlib.util as it, sys; \
                  print(*(name for name in sys.argv[1:] if not it.find_spec(name.replace('-', '_'))))";
    let mut ask = python::command(python, &[])?;
    // Starting the worker will explain a Python that does not run.
    let Ok(answer) = program::run(ask.args(["-P", "-c", absent, project]).args(*bound)) else {
        return Ok(Vec::new());
    };
    let absent = Vec::from_iter(answer.stdout.split_whitespace());
    if absent.is_empty() {
        return Ok(Vec::new());
    }
    let own = install_release(python, library, pinned)?;
    let mut folders = with_dependencies(python, library, pinned, own, real_models)?;
    if !absent.contains(project) {
        let lacked = absent.iter().join(" and ");
        say_once(format!(
            "Your Python has {library} but no {lacked}, so it gets the dependencies of {pinned}"
        ));
        folders.remove(0);
    }
    Ok(folders)
}

impl Apart {
    /// What the release that is installed in `folder` needs.
    pub fn requirements(&self, folder: &Path) -> Result<Vec<String>> {
        let entries = fs::read_dir(folder).map_err(Error::io("read", folder))?.flatten();
        let mut files = entries.map(|entry| entry.path().join("METADATA"));
        let file = files.find(|file| file.is_file()).unwrap_or(folder.join("METADATA"));
        Ok(self.required_in(&fs::read_to_string(&file).map_err(Error::io("read", &file))?))
    }

    fn required_in(&self, metadata: &str) -> Vec<String> {
        let lines = metadata.lines().take_while(|line| !line.is_empty());
        let required = lines.filter_map(|line| line.strip_prefix("Requires-Dist: "));
        let loosened = |line: &str| {
            let name =
                line.split(|c: char| !c.is_alphanumeric() && !"-_.".contains(c)).next().unwrap_or(line);
            let marker = line.find(';').map_or("", |at| &line[at..]);
            if self.bound.contains(&name) { line.to_owned() } else { format!("{name}{marker}") }
        };
        required.filter(|line| !line.contains("extra ==")).map(loosened).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_release_keeps_only_the_bounds_of_the_packages_that_it_is_tied_to() {
        let metadata = "Name: llmcompressor\nRequires-Dist: torch<=2.14.1,>=2.10.0\n\
                        Requires-Dist: compressed-tensors==0.20.1\nRequires-Dist: tqdm<5; os_name == \"nt\"\n\
                        Requires-Dist: pytest>=6; extra == \"dev\"\n\nRequires-Dist: prose\n";
        let wanted = super::find("LLM_Compressor").unwrap().required_in(metadata);
        assert_eq!(wanted, ["torch", "compressed-tensors==0.20.1", "tqdm; os_name == \"nt\""]);
    }
}
