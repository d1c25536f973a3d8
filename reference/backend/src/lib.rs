//! The reference as an offcheck backend.
