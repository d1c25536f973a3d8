//! The reference under the harness, set up as any Rust backend's author would.
//!
//! The suites in `tests/` run these searches and replays on every commit, but not through the macro.

offcheck::conformance!(offcheck_reference_backend::ReferenceBackend::default());
