//! Known failures: the bugs that a backend is known to have, each with a case that proves it.

use std::{
    fs,
    iter::repeat,
    path::{Path, PathBuf},
};

use offcheck_protocol::{Clause, Feature, Invariant};
use serde::{Deserialize, Serialize};

use crate::{
    case::{Case, Scope, Tag},
    oracle::tags_of,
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
    /// The real models in which it has been seen.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<String>,
    /// What has been seen to avoid it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
    /// The public report or fix that its first witness names.
    #[serde(skip)]
    pub link: Option<String>,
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
    /// The other ways in which the bug shows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    also: Vec<Form>,
    /// Which of the bug's forms this is. The entry's own is 0, and those of `also` count from 1.
    #[serde(skip)]
    form: usize,
    /// What its site and its witness say about the failures of real models that it covers.
    #[serde(skip)]
    scope: Scope,
}

/// The keys of an entry that say how its bug shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Form {
    clauses: Vec<Clause>,
    #[serde(default)]
    errors: Vec<String>,
    #[serde(default)]
    needs: Vec<Tag>,
    site: Option<String>,
    witness: PathBuf,
}

/// What reports call one form of an entry.
pub fn form_name(id: &str, form: usize) -> String {
    if form == 0 { id.to_owned() } else { format!("{id}, also {form}") }
}

/// One form of an entry for the version under test, with its witness.
#[derive(Clone, Debug)]
pub struct Known {
    pub entry: Entry,
    pub witness: Case,
}

impl Entry {
    pub fn name(&self) -> String {
        form_name(&self.id, self.form)
    }

    /// Each form as an entry of its own, with the one id.
    fn forms(&self) -> Vec<Self> {
        let first = Self { also: Vec::new(), ..self.clone() };
        let other = |(form, Form { clauses, errors, needs, site, witness })| Self {
            clauses,
            errors,
            needs,
            site,
            witness,
            form,
            ..first.clone()
        };
        [first.clone()].into_iter().chain((1..).zip(self.also.clone()).map(other)).collect()
    }

    /// Whether it takes a reused address or a race, which only simulated devices bring about every time.
    pub fn is_luck(&self) -> bool {
        self.needs.contains(&Feature::AddressReuse.into())
            || self.clauses.iter().any(|clause| clause.invariant() == Invariant::NoRace)
    }

    /// Whether a failure looks like this bug. That alone never excuses it.
    pub fn describes(&self, failure: &Failure) -> bool {
        self.fits_step_of(failure) && self.scope.has_code_of(&failure.case)
    }

    /// Whether this says what a failure is. It can for a user's own model too, if that fails in a library's code.
    pub fn explains(&self, failure: &Failure) -> bool {
        let line = failure.site.as_ref().and_then(|site| site.line.as_ref());
        let in_library =
            line.is_none_or(|it| ["transformers/", "diffusers/"].iter().any(|top| it.file.starts_with(top)));
        failure.tags.has_all(&self.needs)
            && (self.describes(failure) || (in_library && self.fits_step_of(failure)))
    }

    fn fits_step_of(&self, failure: &Failure) -> bool {
        self.has_symptom_of(failure) && self.scope.has_step(&failure.case, failure.step)
    }

    pub fn has_symptom_of(&self, failure: &Failure) -> bool {
        // Using a placeholder raises whatever the operation happens to raise.
        let any_error = self.site.is_some() && self.errors.is_empty();
        self.scope.place.as_deref() == failure.place()
            && failure.raised.as_ref().is_none_or(|raised| any_error || self.errors.contains(&raised.error))
            && failure.clauses().all(|clause| self.clauses.contains(&clause))
    }
}

impl Known {
    fn new(mut entry: Entry, witness: Case) -> Self {
        let raises = entry.clauses.contains(&Clause::ValidNoError);
        let (scope, traits) = Scope::of(&witness, entry.site.as_deref(), raises);
        entry.needs.extend(traits);
        Self { entry: Entry { scope, ..entry }, witness }
    }

    /// Whether a failure looks like this bug, and its case has what that needs.
    pub fn covers(&self, failure: &Failure) -> bool {
        self.entry.describes(failure) && failure.tags.has_all(&self.entry.needs)
    }
}

impl KnownFile {
    pub fn empty() -> Self {
        Self { format: FORMAT, known: Vec::new() }
    }

    /// The file that comes with offcheck for this library, if there is one.
    pub fn shipped(library: &str) -> Result<Option<PathBuf>> {
        let built_in = assets::built_in_libraries().iter().any(|name| name == library);
        built_in.then(|| assets::path(&format!("known/{library}.toml"))).transpose()
    }

    pub fn read(path: &Path) -> Result<Self> {
        let wrong = |problem: &dyn std::fmt::Display| {
            Error::Usage(format!("{}: {}", path.display(), problem.to_string().trim()))
        };
        let text = fs::read_to_string(path).map_err(|error| wrong(&error))?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
        let table: toml::Table = text.parse().map_err(|error| wrong(&error))?;
        match table.get("format").and_then(toml::Value::as_integer) {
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
        let forms = self.known.iter().enumerate().flat_map(|(index, it)| repeat(index).zip(it.forms()));
        let mut link = None;
        for (index, mut entry) in forms {
            let witness = Case::read(&path.parent().unwrap_or(Path::new("")).join(&entry.witness))?;
            if entry.form == 0 {
                link.clone_from(&witness.about.link);
            }
            entry.link = witness.about.link.clone().or(link.clone());
            let wrong = |problem: &str| {
                Error::Usage(format!("{}: the entry `{}`: {problem}", path.display(), entry.name()))
            };
            let tags = tags_of(&witness);
            if self.known[..index].iter().any(|other| other.id == entry.id) {
                return Err(wrong("another entry has this id"));
            } else if entry.site.is_some() != witness.origin().is_some() {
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
                applicable.push(Known::new(entry, witness));
            }
        }
        Ok(applicable)
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::{
        case::Tags,
        oracle::{evidence::Topic, twin::Site},
    };

    fn case(source: &str, steps: &str) -> Case {
        format!("format = 1\n[real]\nlayout.way = 'map'\nsteps = [{steps}]\nmodel.source = '{source}'")
            .parse()
            .unwrap()
    }

    #[rstest]
    #[case::in_another_architecture("type:a", "type:b", 2, Clause::ValidNoError, true)]
    #[case::in_another_step("type:a", "type:a", 1, Clause::ValidNoError, false)]
    #[case::in_loading("type:a", "type:a", 0, Clause::ValidNoError, false)]
    #[case::of_another_clause("type:a", "type:a", 2, Clause::TripSaved, false)]
    #[case::in_a_users_model("type:a", "m.py:f", 2, Clause::ValidNoError, false)]
    #[case::in_the_file_that_it_was_written_for("m.py:g", "./m.py:f", 2, Clause::ValidNoError, true)]
    #[case::in_another_file("other.py:f", "m.py:f", 2, Clause::ValidNoError, false)]
    fn an_entry_covers_only_what_it_was_written_for(
        #[case] witness: &str,
        #[case] source: &str,
        #[case] step: usize,
        #[case] clause: Clause,
        #[case] covered: bool,
    ) {
        let entry = "id = 'a'\nversions = '*'\nreason = ''\nclauses = ['accepts-valid.no-error']\nsite = 'here'\nwitness = ''";
        let known = Known::new(toml::from_str(entry).unwrap(), case(witness, "'save'"));
        let (case, breaches) = (case(source, "'forward', 'save'"), vec![(clause, Topic::Output.missing())]);
        let failure = Failure {
            site: Some(Site { key: "here".into(), ..Site::default() }),
            ..Failure::new(&case, step, Tags::default(), breaches)
        };
        assert_eq!(known.covers(&failure), covered);
    }
}
