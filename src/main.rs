fn main() -> std::process::ExitCode {
    csi_unstick::run()
}
