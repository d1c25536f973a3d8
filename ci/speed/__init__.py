"""The speed benchmark, which `ci/bench` runs."""
