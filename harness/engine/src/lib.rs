//! A property-based conformance harness for model-weight offloading.
//!
//! offcheck generates a module tree with tied weights, a hook layout, a device map and a sequence of
//! steps. It runs them on a backend, compares what it sees with an exact oracle, and reduces each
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

// Each of these imports only from those before it, in the order
// support, case, oracle, source, worker, findings, report, commands.
pub mod case;
mod commands;
mod findings;
mod oracle;
pub mod report;
mod source;
mod support;
mod worker;

pub use case::{Case, capabilities::Capabilities};
#[doc(hidden)]
pub use commands::{main, suite::run_suite};
pub use commands::{
    replay::{Replay, replay},
    run::{Search, search::run},
};
pub use findings::reduce::reduce;
pub use offcheck_protocol as protocol;
pub use report::Report;
pub use source::{Shard, generate};
pub use support::error::{Error, Exit};
pub use worker::Subject;
