fn main() -> std::process::ExitCode {
    shardgate::main()
}
