//! Running another program to its end.

use std::{
    path::Path,
    process::{Command, ExitStatus},
};

use serde::de::DeserializeOwned;

use super::{
    error::{Error, Result},
    interrupt,
};

/// How a program ended, and what it printed, without the space around that.
pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// It gets no input, unless the command gives it some. A signal ends it too, and is then the error to tell.
pub fn run(command: &mut Command) -> Result<Ended> {
    let output = command.output();
    interrupt::check()?;
    let output = output.map_err(Error::io("run", Path::new(command.get_program())))?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    Ok(Ended { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) })
}

impl Ended {
    /// The JSON of its last line. Python's start-up files may print before that.
    pub fn answer<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.stdout.lines().last().unwrap_or_default())
    }
}
