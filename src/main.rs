fn main() -> std::process::ExitCode {
    pve_autoscaler::run()
}
