fn main() -> std::process::ExitCode {
    stackmon_cli::commands::main()
}
