//! Known failures: the bugs that a backend is known to have, each with a case that proves it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use offcheck_protocol::{Clause, Declaration, Feature};
use serde::{Deserialize, Serialize};

use crate::{
    case::{Case, Tag},
    oracle::exact,
    support::{
        assets,
        error::{Error, Result},
        version,
    },
    worker::execute::Failure,
};

const FORMAT: u32 = 1;

/// A known-failures file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownFile {
    format: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub known: Vec<Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub id: String,
    pub versions: String,
    pub reason: String,
    /// Whether models that people use have what it needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub real_models: Option<bool>,
    /// All that the bug can break at one step.
    pub clauses: Vec<Clause>,
    /// The types of error that it can raise.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<String>,
    /// The bug goes away when any one of these does.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub needs: Vec<Tag>,
    /// For a bug in real models, in place of `needs`: the key of its findings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub site: Option<String>,
    /// Relative to the file.
    pub witness: PathBuf,
}

/// An entry for the version under test, with its witness.
#[derive(Clone, Debug)]
pub struct Known {
    pub entry: Entry,
    pub witness: Case,
}

impl Entry {
    /// Whether a failure looks like this bug. For a generated tree, that alone never excuses it.
    pub fn describes(&self, failure: &Failure) -> bool {
        if self.site.is_some() || failure.site.is_some() {
            return self.site.as_deref() == failure.key();
        }
        let error_fits = failure.raised.as_ref().is_none_or(|raised| self.errors.contains(&raised.error));
        error_fits && failure.clauses().all(|clause| self.clauses.contains(&clause))
    }
}

impl KnownFile {
    pub fn empty() -> Self {
        Self { format: FORMAT, known: Vec::new() }
    }

    /// The file that comes with offcheck for this library, if there is one.
    pub fn shipped(declaration: &Declaration) -> Result<Option<PathBuf>> {
        let built_in = assets::built_in_libraries().contains(&declaration.name);
        built_in.then(|| assets::path(&format!("known/{}.toml", declaration.name))).transpose()
    }

    pub fn read(path: &Path) -> Result<Self> {
        let wrong = |problem: &dyn std::fmt::Display| {
            Error::Usage(format!("{}: {}", path.display(), problem.to_string().trim()))
        };
        let text = fs::read_to_string(path).map_err(|error| wrong(&error))?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
        let format = text
            .parse::<toml::Table>()
            .map_err(|error| wrong(&error))?
            .get("format")
            .and_then(toml::Value::as_integer);
        match format {
            Some(format) if format == i64::from(FORMAT) => {
                toml::from_str(text).map_err(|error| wrong(&error))
            }
            Some(format) if format > i64::from(FORMAT) => {
                Err(wrong(&format!("format {format} is newer than this offcheck: upgrade offcheck")))
            }
            _ => Err(wrong(&format!("a known-failures file starts with the line `format = {FORMAT}`"))),
        }
    }

    /// The entries for one version. `path` is where this file was read from.
    pub fn for_version(&self, path: &Path, version: &str) -> Result<Vec<Known>> {
        let mut applicable = Vec::new();
        for (index, entry) in self.known.iter().enumerate() {
            let wrong = |problem: &str| {
                Error::Usage(format!("{}: the entry `{}`: {problem}", path.display(), entry.id))
            };
            let witness = Case::read(&path.parent().unwrap_or(Path::new("")).join(&entry.witness))?;
            let tags = exact::survey(&witness).unwrap_or_default();
            if self.known[..index].iter().any(|other| other.id == entry.id) {
                return Err(wrong("another entry has this id"));
            } else if entry.site.is_some() != witness.real.is_some() {
                return Err(wrong("it must have a `site` if its witness is a real model, and only then"));
            } else if (entry.needs.is_empty() && entry.site.is_none()) || entry.clauses.is_empty() {
                return Err(wrong("it must list its `clauses` and its `needs`, or it would hide other bugs"));
            } else if let Some(missing) =
                entry.needs.iter().find(|need| !tags.has(**need) && !tags.has(Feature::PlannedMap))
            {
                let present: Vec<_> = tags.iter().map(String::from).collect();
                return Err(wrong(&format!("its witness has no `{missing}`, only: {}", present.join(", "))));
            }
            if version::in_range(version, &entry.versions).map_err(|problem| wrong(&problem))? {
                applicable.push(Known { entry: entry.clone(), witness });
            }
        }
        Ok(applicable)
    }
}
