//! The `offcheck` command.

fn main() -> std::process::ExitCode {
    offcheck::main()
}
