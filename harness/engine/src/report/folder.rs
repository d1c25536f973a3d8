//! The folder that a run writes to.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{FORMAT, Report, html, junit, markdown};
use crate::support::{
    error::{Error, Result},
    files::write_whole,
};

const REPORT: &str = "report.json";
const JUNIT: &str = "junit.xml";
const SUMMARY: &str = "summary.md";
const PAGE: &str = "report.html";
pub const CERTIFICATE: &str = "certificate.json";
pub const READABLE_CERTIFICATE: &str = "certificate.md";

pub struct OutFolder(pub PathBuf);

impl OutFolder {
    /// The given folder, or by default one that another backend or seed does not share.
    pub fn create(given: Option<&Path>, backend: &str, suffix: &str) -> Result<Self> {
        let last = backend
            .trim_start_matches("cmd:")
            .split(' ')
            .next()
            .and_then(|program| program.rsplit('/').next())
            .unwrap_or("");
        let name = last.replace("==", "-").replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let folder =
            given.map_or_else(|| Path::new("offcheck-out").join(format!("{name}-{suffix}")), Path::to_owned);
        fs::create_dir_all(&folder).map_err(|error| {
            Error::Usage(format!("cannot create the folder {}: {error}", folder.display()))
        })?;
        let names = [REPORT, JUNIT, SUMMARY, PAGE, CERTIFICATE, READABLE_CERTIFICATE];
        if let Some(name) = names.iter().find(|name| folder.join(name).exists())
            && !has_our_report(&folder)
        {
            return Err(Error::Usage(format!(
                "{} is not from a run of offcheck, which would replace it: give --out another folder",
                folder.join(name).display()
            )));
        }
        // If this run cannot even start, the report of an earlier one must not pass for its own.
        for name in names {
            // CI systems collect every `.xml`, so the old one must not keep that ending.
            let previous = format!("previous-{name}{}", if name == JUNIT { ".txt" } else { "" });
            let file = folder.join(name);
            if file.exists() {
                fs::rename(&file, folder.join(previous)).map_err(Error::io("set aside", &file))?;
            }
        }
        Ok(Self(folder))
    }

    pub fn write(&self, relative: &Path, contents: &str) -> Result<()> {
        write_whole(&self.0.join(relative), contents)
    }

    /// Writes the report in every format, so that they agree however the run ends.
    pub fn save(&self, report: &Report) -> Result<()> {
        let json = serde_json::to_string_pretty(report)
            .map_err(|error| Error::Usage(format!("cannot write the report: {error}")))?;
        self.write(Path::new(REPORT), &(json + "\n"))?;
        self.write(Path::new(JUNIT), &junit::render(report))?;
        self.write(Path::new(SUMMARY), &markdown::Summary(report).to_string())?;
        self.write(Path::new(PAGE), &html::render(report))
    }
}

fn has_our_report(folder: &Path) -> bool {
    let text = fs::read(folder.join(REPORT)).unwrap_or_default();
    serde_json::from_slice::<serde_json::Value>(&text).is_ok_and(|report| report["offcheck"].is_string())
}

impl Report {
    /// Reads a `report.json`, or the one in a folder.
    pub fn read(path: &Path) -> Result<Self> {
        let file = if path.is_dir() { path.join(REPORT) } else { path.to_owned() };
        let wrong = |problem: String| Error::Usage(format!("{}: {problem}", file.display()));
        let text = fs::read(&file).map_err(|error| wrong(error.to_string()))?;
        let json: serde_json::Value =
            serde_json::from_slice(&text).map_err(|error| wrong(format!("not a report: {error}")))?;
        if let Some(format) = json["format"].as_u64().filter(|format| *format > u64::from(FORMAT)) {
            return Err(wrong(format!("format {format} is newer than this offcheck: upgrade offcheck")));
        }
        let report = serde_json::from_value(json).map_err(|error| wrong(format!("not a report: {error}")))?;
        Ok(Self { folder: file.parent().unwrap_or(Path::new("")).to_owned(), ..report })
    }
}
