//! `offcheck cases-to-kill`, which serves `ci/bench-power` and is no part of the public surface.

use super::console::say;
use crate::{
    error::{Exit, Result},
    options::Subject,
    search,
};

#[derive(clap::Args)]
pub struct CasesToKill {
    #[command(flatten)]
    subject: Subject,
    #[arg(long, required = true, num_args = 1..)]
    seeds: Vec<u64>,
}

/// Prints a JSON list with a count for each seed, or `null` where the backend survives.
pub fn cases_to_kill(CasesToKill { subject, seeds }: &CasesToKill) -> Result<Exit> {
    say(serde_json::json!(search::cases_to_kill(subject, seeds)?));
    Ok(Exit::Clean)
}
