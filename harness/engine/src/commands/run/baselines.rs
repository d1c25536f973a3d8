//! Starting the older code that a search compares with: the user's baseline, or the releases that its
//! known failures were made on.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;

use super::Search;
use crate::{
    commands::start::start_workers,
    findings::{Cause, baseline::Baseline, known::Entry},
    support::{
        assets::built_in_libraries,
        error::{Error, Result},
        version,
    },
    worker::{
        Worker,
        base::{self, Origin},
        execute::Failure,
    },
};

#[derive(Default)]
pub struct Baselines {
    /// From `--baseline`.
    pub chosen: Option<Arc<Baseline>>,
    /// By the id of a known failure, its release, where that is not the code under test.
    releases: BTreeMap<String, Arc<Baseline>>,
}

impl Baselines {
    pub fn chosen(baseline: Arc<Baseline>) -> Self {
        Self { chosen: Some(baseline), ..Self::default() }
    }

    /// Returns a note on each release that is needed and cannot be had.
    pub fn for_known(search: &Search, tested: &Worker, known: &[&Entry]) -> Result<(Self, Vec<String>)> {
        let mut entries = BTreeMap::<_, Vec<_>>::new();
        for entry in known {
            entries.entry(version::lowest(&entry.versions)).or_default().push(entry.id.clone());
        }
        let (mut baselines, mut notes) = (Self::default(), Vec::new());
        for (version, ids) in entries {
            match start_release(search, tested, version) {
                Ok(None) => {}
                Ok(Some(release)) => {
                    baselines.releases.extend(ids.into_iter().map(|id| (id, release.clone())))
                }
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                Err(why) => notes.push(why.to_string()),
            }
        }
        Ok((baselines, notes))
    }

    /// The one older code that the code under test is a change of, if there is one.
    pub fn sole(&self, causes: &[Cause]) -> Option<Arc<Baseline>> {
        let first = self.releases.values().next();
        let mut entries = causes.iter().filter_map(|cause| cause.known.as_ref());
        let same =
            entries.all(|entry| self.releases.get(&entry.id).map(Arc::as_ptr) == first.map(Arc::as_ptr));
        self.chosen.as_ref().or(first.filter(|_| same)).cloned()
    }

    /// The releases of the known failures that look like this one. None if any of those needs no check.
    pub fn releases_for(&self, failure: &Failure, causes: &[Cause]) -> Vec<Arc<Baseline>> {
        let entries =
            causes.iter().filter_map(|cause| cause.known.as_ref()).filter(|it| it.describes(failure));
        let releases: Option<Vec<_>> = entries.map(|entry| self.releases.get(&entry.id).cloned()).collect();
        releases.into_iter().flatten().unique_by(Arc::as_ptr).collect()
    }
}

/// None if the code under test is that release.
fn start_release(search: &Search, tested: &Worker, version: Option<&str>) -> Result<Option<Arc<Baseline>>> {
    let (launch, library) = (&tested.launch, &tested.declaration.name);
    let version = version.ok_or_else(|| Error::Usage("their `versions` name no first release".into()))?;
    let release = format!("{library}=={version}");
    let Some((python, adapter)) = launch.python.as_ref().zip(launch.adapter()) else {
        return Err(Error::Usage(format!(
            "only a Python library can be compared with its release, {release}"
        )));
    };
    let origin = Origin::of(launch, &library.replace('.', "_"), tested.devices)?;
    if origin.is_release(version) {
        return Ok(None);
    }
    // A package of the same name as a user's library may be a stranger's, so that is never fetched unasked.
    if origin.installed(version).is_none() && !built_in_libraries().contains(library) {
        return Err(Error::Usage(format!("{release} is not installed")));
    }
    let folders = base::release_folders(python, &origin, library, version, launch)?;
    let source = base::Source::new(&launch.without_release()?, &release, adapter.as_ref(), folders, &origin)?;
    let workers = start_workers(&search.subject, &source.launch, 1)?;
    Ok(Some(Baseline::new(source, workers, &tested.capabilities)))
}
