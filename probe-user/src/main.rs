//! The `bprobe` command.

fn main() -> std::process::ExitCode {
    probe_user::main()
}
