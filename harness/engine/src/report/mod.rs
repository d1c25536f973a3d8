//! What a run found: `report.json`, and the forms in which people read it.
#![expect(
    missing_docs,
    reason = "docs/reference/reports.md describes every field, for files and for code alike"
)]

mod attempt;
mod baseline;
mod change;
mod combinations;
pub(crate) mod comparison;
mod coverage;
mod drawing;
mod finding;
mod folder;
mod junit;
mod markdown;
pub(crate) mod merge;
pub(crate) mod models;
mod phrases;
mod standing;
mod steps;
pub(crate) mod text;
mod title;
mod view;
pub(crate) mod wording;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use offcheck_protocol::{Clause, Devices, Feature, Invariant, Operation};
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

pub(crate) use attempt::Attempt;
pub use baseline::{Baseline, Fixed};
pub use change::{Change, Unreached};
pub use combinations::Combinations;
pub use coverage::{Coverage, Function};
pub use drawing::Row;
pub use finding::Finding;
pub(crate) use finding::{by_cause, findings_of};
pub(crate) use folder::{CERTIFICATE, OutFolder, READABLE_CERTIFICATE};
pub use models::{Model, ModelStatus, Outcome};
pub(crate) use standing::Standing;
pub(crate) use title::title;
pub(crate) use view::{View, show_cause};

use crate::{case::FaultKind, source::Shard, support::error::Exit};
pub use crate::{
    findings::{ChangedLine, Cure, Shows},
    oracle::{
        evidence::Mismatch,
        twin::{Party, Site, Slip},
    },
};

/// The version of the report format that this release writes.
pub const FORMAT: u32 = 1;

/// With a larger share of its cases declined, a run says too little about the library to pass.
const MOST_DECLINED_PERCENT: u64 = 75;

/// The contents of `report.json`.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    #[default(FORMAT)]
    pub format: u32,
    #[serde(default = "always")]
    pub started: bool,
    pub complete: bool,
    #[default(env!("CARGO_PKG_VERSION").into())]
    pub offcheck: String,
    pub backend: String,
    pub library: Library,
    #[default(Devices::Sim)]
    pub devices: Devices,
    pub seed: Option<u64>,
    pub shard: Option<Shard>,
    pub cases_asked: Option<u64>,
    pub from_digest: Option<String>,
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
    pub cases: u64,
    #[default(format!("{:016x}", 0))]
    pub cases_digest: String,
    pub modules: u64,
    pub seconds: f64,
    pub invariants: BTreeMap<Invariant, Tally>,
    pub clauses: BTreeMap<Clause, Tally>,
    pub operations: BTreeMap<Operation, u64>,
    pub features: BTreeMap<Feature, u64>,
    #[serde(default)]
    pub options: BTreeMap<String, u64>,
    pub combinations: Option<Combinations>,
    pub faults: BTreeMap<FaultKind, u64>,
    pub declined: BTreeMap<String, u64>,
    #[default(Some(0))]
    pub declined_cases: Option<u64>,
    #[serde(default)]
    pub unpromised: BTreeMap<String, u64>,
    pub findings: Vec<Finding>,
    pub advisories: Vec<Finding>,
    pub stale: Vec<String>,
    #[serde(default)]
    pub skipped_known: BTreeMap<String, String>,
    pub baseline: Option<Baseline>,
    #[serde(default)]
    pub unchecked_excuses: Vec<String>,
    pub change: Option<Change>,
    #[serde(default)]
    pub models: BTreeMap<String, Model>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coverage: Option<Coverage>,
    #[serde(default)]
    pub could_take_on: Vec<String>,
    pub errors: Vec<String>,
    pub replays: Vec<Replayed>,
    /// The folder that the paths in it are relative to.
    #[serde(skip)]
    pub folder: PathBuf,
    /// The clauses that applied to some step, even if none put them to the test.
    #[serde(skip)]
    pub(crate) checked: BTreeSet<Clause>,
}

fn always() -> bool {
    true
}

/// What the backend said of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Library {
    pub name: String,
    pub version: String,
    pub torch: Option<String>,
    pub accelerators: u8,
    pub operations: Vec<Operation>,
    pub added_by_adapter: Vec<Operation>,
    pub advisories: Option<Vec<Clause>>,
    pub self_observed: bool,
}

/// How an invariant or clause fared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tally {
    pub status: Status,
    pub exercised: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    #[strum(serialize = "not claimed")]
    NotClaimed,
    #[strum(serialize = "not exercised")]
    NotExercised,
    #[strum(serialize = "held")]
    Held,
    #[strum(serialize = "violated")]
    Violated,
}

/// What came of one stored case.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Replayed {
    pub file: PathBuf,
    pub skipped: Option<String>,
    pub caveat: Option<String>,
    pub held: Vec<Clause>,
    pub broken: Vec<Clause>,
}

impl Replayed {
    /// A word, and why.
    fn outcome(&self) -> (&'static str, String) {
        match (self.broken.first(), &self.skipped, &self.caveat) {
            (Some(clause), ..) => ("FAILED", format!(": it {}", clause.symptom())),
            (_, Some(reason), _) => ("skipped", format!(": {}", phrases::plain(reason))),
            _ if self.held.is_empty() => ("skipped", ": it exercises nothing that the backend claims".into()),
            (.., Some(caveat)) => ("partly", format!(": nothing failed, but {}", phrases::plain(caveat))),
            _ => ("passed", String::new()),
        }
    }

    fn line(&self) -> String {
        let (word, why) = self.outcome();
        format!("  {word:9}{}{why}", phrases::printable(&self.file.to_string_lossy()))
    }
}

impl Report {
    /// The report of a backend that has yet to say what it is, and so goes by its name without any version.
    pub(crate) fn unstarted(backend: &str, devices: Devices) -> Self {
        let name = backend.split("==").next().unwrap_or(backend).to_owned();
        let library = Library { name, ..Library::default() };
        Self { backend: backend.to_owned(), library, devices, ..Self::default() }
    }

    /// The findings that no known failure excuses.
    pub fn new_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| !finding.known)
    }

    /// The exit status that this report stands for.
    pub fn exit(&self) -> Exit {
        if self.new_findings().next().is_some() || !self.stale.is_empty() {
            Exit::Violated
        } else if self.complete
            && self.errors.is_empty()
            && !self.is_mostly_declined()
            && self.tested_anything()
        {
            Exit::Clean
        } else {
            Exit::Error
        }
    }

    pub(crate) fn tested_anything(&self) -> bool {
        self.clauses.iter().any(|(clause, tally)| tally.status >= Status::Held && is_telling(*clause))
    }

    pub(crate) fn is_mostly_declined(&self) -> bool {
        let declined = self.declined_cases.unwrap_or(0);
        declined.saturating_mul(100) > self.cases.saturating_mul(MOST_DECLINED_PERCENT)
    }
}

/// Any worker that answers at all holds two of the clauses, so those do not show that anything was tested.
pub(crate) fn is_telling(clause: Clause) -> bool {
    !matches!(clause, Clause::ValidNoCrash | Clause::ValidNoHang)
}
