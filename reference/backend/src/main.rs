//! Serves the reference to offcheck on standard input and output.

use offcheck_reference_backend::ReferenceBackend;

/// For what Rust allocates. Tensors stay with torch's allocator, where they are counted.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    offcheck_protocol::serve(ReferenceBackend::default())
}
