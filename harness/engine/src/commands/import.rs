//! `offcheck import`.

use std::{path::PathBuf, process::Stdio};

use super::console::hand_over;
use crate::{
    case::Case,
    findings::reduce::module_count,
    report::text::count,
    support::{
        error::{Error, Exit, Result},
        program,
    },
    worker::{find_python, python},
};

#[derive(clap::Args)]
pub struct Import {
    /// A Hugging Face model's name or folder, or a function that returns a module, as file.py:function
    /// or package.module:function
    source: String,
    /// A device map, in JSON or as Python prints hf_device_map, or a file that holds one [default: all
    /// on disk]
    #[arg(long, value_name = "MAP_OR_FILE")]
    map: Option<String>,
    /// Write the case here, and not to standard output
    #[arg(long, value_name = "FILE", value_parser = super::case_destination)]
    out: Option<PathBuf>,
    /// The Python that has torch and the model's code [default: the one that offcheck is installed in]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

pub fn command(arguments: &Import) -> Result<Exit> {
    let text = arguments.describe()?.to_string();
    // Through the text, so that what is checked is what is written.
    let case: Case = text.parse().map_err(|error| {
        Error::Usage(format!("{} cannot be written as a case: {error}", arguments.source))
    })?;

    let exit = hand_over(&text, arguments.out.as_deref())?;
    eprintln!("Imported {} and {}", count(module_count(&case), "module"), count(case.ties.len(), "tie"));
    Ok(exit)
}

impl Import {
    /// Has Python build the model and describe it.
    fn describe(&self) -> Result<Case> {
        let python = self.python.clone().unwrap_or_else(find_python);
        let mut command = python::command(&python, &[])?;
        command.args(["-P", "-m", "offcheck.importing", &self.source]).args(&self.map);
        let output = program::run(command.stderr(Stdio::inherit()))?;
        match output.answer() {
            Ok(Answer::Case(case)) => Ok(*case),
            Ok(Answer::BadInput(problem)) => Err(Error::Usage(problem)),
            Ok(Answer::Missing(problem)) => Err(Error::Backend(problem)),
            Err(error) => {
                Err(Error::Backend(format!("Python described no model ({}): {error}", output.status)))
            }
        }
    }
}

/// What `python -m offcheck.importing` prints.
#[derive(serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Answer {
    Case(Box<Case>),
    BadInput(String),
    Missing(String),
}
