//! Generates the CSI messages with a pure-Rust compiler, so that no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/csi.proto");
    prost_build::compile_fds(protox::compile(["csi.proto"], ["proto"])?)?;
    Ok(())
}
