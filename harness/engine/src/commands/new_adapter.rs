//! `offcheck new-adapter`.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use super::console::say;
use crate::support::{
    assets,
    error::{Error, Exit, Result},
    files::write_whole,
};

#[derive(clap::Args)]
pub struct NewAdapter {
    /// The file to write, or a folder to write adapter.py in
    #[arg(default_value = "adapter.py")]
    path: PathBuf,
}

pub fn command(NewAdapter { path }: &NewAdapter) -> Result<Exit> {
    let is_folder = path.is_dir() || path.to_string_lossy().ends_with('/');
    let file = if is_folder { path.join("adapter.py") } else { path.clone() };
    let name = file.to_string_lossy();
    if !name.ends_with(".py") {
        return Err(Error::Usage(format!("{name}: an adapter's name ends in .py")));
    } else if Path::symlink_metadata(&file).is_ok() {
        return Err(Error::Usage(format!("{name} exists, and is left as it is: give another path")));
    }
    let template = assets::path("harness/python/offcheck/templates/adapter.py")?;
    write_whole(&file, &fs::read_to_string(&template).map_err(Error::io("read", &template))?)?;
    let command = env::var("OFFCHECK_COMMAND").unwrap_or_else(|_| "offcheck".into());
    let quoted = shlex::try_quote(&name).unwrap_or_default();
    say(format_args!(
        "Wrote {name}. It works as it is, so try it before you edit it:\n\n    {command} run {quoted} --cases 200"
    ));
    Ok(Exit::Clean)
}
