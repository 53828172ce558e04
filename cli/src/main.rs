//! The `tenon` command, over the built-in transports.

fn main() -> std::process::ExitCode {
    tenon_cli::main(tenon::registry())
}
