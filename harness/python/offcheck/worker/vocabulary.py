"""The protocol's names, so that an adapter's typo is reported with its line. A test keeps them in step."""

_INVARIANTS = {
    "stays-meta": "parameters buffers",
    "atomic-commit": "isolated applied no-trace in-scope durable",
    "rollback-restores": "bytes layout idempotent stale no-trace",
    "single-device-collapse": "inferred planned planned-tight no-hooks",
    "same-output": "values dtype containers",
    "same-state": "names metadata requires-grad values",
    "ties-hold": "storage buffers write separate",
    "placement": "parameters buffers execution scope answers functions",
    "accepts-valid": "no-error no-crash no-hang",
    "fails-closed": "refused unchanged typed",
    "map-valid": "covers ties budgets no-split matches runs",
    "round-trip": "state saved ties-once loaded untouched",
    "clean-removal": "plain ties hooks",
    "bounded-memory": "tie-once loaded-tie-once peak leak host disk disk-freed",
    "recovers": "forward surgery layout memory next-step",
}

_OPT_IN = """
    graph packed split-tie tied-write ancestor-hook offloaded-buffers partial-offload forced-hooks
    hook-before hook-then-offload redispatch tensor-key overlapping-keys incomplete-map unknown-key
    absent-device foreign-dtype nested-scope forward-in-scope write-in-scope shared-folder out-of-memory
    forward-fault write-fault kill edit-under-ancestor tie-after-removal reentrant-call default-budgets
    planned-cast
"""

_STANDARD = """
    deep lone-leaf embedding conv1d sequential module-list nested-list module-dict parameter-list
    root-tensor inner-tensor extra-tensor empty-module none-child none-tensor shared-module
    repeated-blocks wrapper nested-wrapper start-on-device numeric-name overlapping-names repeated-name
    special-name buffer non-persistent scalar zero-size non-contiguous large-tensor cargo frozen f16
    bf16 f64 fp8 int64 int8 bool tie tie-group tie-chain double-tie same-module-tie parent-child-tie
    buffer-tie device-tie offloaded-tie disk-tie meta-tie reordered-calls repeated-call uncalled-child
    keyword-call tuple-io dict-io namedtuple-io defaultdict-io residual child-read leaf-hook
    prefixed-store hook-after accelerator host-offload disk root-key block-key leaf-key one-device
    all-disk several-devices planned-map no-split single-file sharded tie-stored-once tie-stored-late
    extra-key cast reload error-in-scope two-models address-reuse empty-disk trainable
"""

CLAUSES = frozenset(f"{name}.{clause}" for name, clauses in _INVARIANTS.items() for clause in clauses.split())
CLAIMS = CLAUSES.union(_INVARIANTS)
OPT_IN_FEATURES = frozenset(_OPT_IN.split())
STANDARD_FEATURES = frozenset(_STANDARD.split())
