//! The commands, run as a user runs them, on canned reports and on a small Python adapter.

mod baseline;
mod bisect;
mod causes;
mod certify;
mod compare;
mod formats;
mod harmless;
mod import;
mod losses;
mod merge;
mod models;
mod new_adapter;
mod options;
mod races;
mod recipes;
mod releases;
mod support;
mod unstarted;
mod update_known;
mod vacuous;
mod verdicts;
mod ways;
