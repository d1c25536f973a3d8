//! Suites, and backends that are wrong on purpose.
