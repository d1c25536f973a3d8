//! The `offcheck` command.

/// The oracle copies many small values, which this makes cheap.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    offcheck::main()
}
