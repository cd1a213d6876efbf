use std::process::ExitCode;

fn main() -> ExitCode {
    smalti::cli::main(std::env::args_os().skip(1), "python3".as_ref()).into()
}
