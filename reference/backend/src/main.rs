//! Serves the reference to offcheck on standard input and output.

use offcheck_reference_backend::ReferenceBackend;

fn main() -> std::process::ExitCode {
    offcheck_protocol::serve(ReferenceBackend::default())
}
