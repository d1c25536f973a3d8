//! The reference under the harness, set up as any Rust backend's author would.

offcheck::conformance!(offcheck_reference_backend::ReferenceBackend::default());
