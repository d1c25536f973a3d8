//! A property-based conformance harness for model-weight offloading.
//!
//! offcheck generates a module tree with tied weights, a hook layout, a device map and a sequence of
//! steps. It runs them on a backend, compares what it sees with a pure model, and reduces each
//! failure to a few lines. This crate never links libtorch, so the judge cannot share a bug with
//! what it judges.
//!
//! ```no_run
//! let mut search = offcheck::Search::new("accelerate");
//! search.cases = Some(500);
//! let report = offcheck::run(&search)?;
//! assert_eq!(report.exit(), offcheck::Exit::Clean, "{report}");
//! # Ok::<(), offcheck::Error>(())
//! ```
#![deny(missing_docs)]

mod assets;
mod bisect;
pub mod case;
mod certify;
mod cli;
mod dice;
mod error;
mod execute;
pub mod generate;
mod interrupt;
mod invariants;
mod known;
mod known_update;
mod model;
mod options;
mod path;
mod reduce;
pub mod report;
mod search;
mod suite;
mod traits;
mod values;
mod version;
mod worker;

pub use case::Case;
#[doc(hidden)]
pub use cli::main;
pub use error::{Error, Exit};
pub use offcheck_protocol as protocol;
pub use options::{Replay, Search, Shard, Subject};
pub use reduce::reduce;
pub use report::Report;
pub use search::{replay, run};
#[doc(hidden)]
pub use suite::run_suite;
pub use traits::Scope;
