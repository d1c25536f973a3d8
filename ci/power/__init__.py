"""The power benchmark, which `ci/bench-power` runs."""
