//! Generates the messages, the services and their canonical JSON form, with no `protoc` to install.

use std::path::PathBuf;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=tideload");
    let descriptors = protox::compile(["tideload/v1/scheduler.proto", "tideload/v1/dispatch.proto"], ["."])?;
    let encoded = descriptors.encode_to_vec();
    std::fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin"), &encoded)?;
    tonic_prost_build::configure()
        .compile_well_known_types(true)
        .extern_path(".google.protobuf", "::pbjson_types")
        .compile_fds(descriptors)?;
    pbjson_build::Builder::new()
        .register_descriptors(&encoded)?
        .ignore_unknown_fields()
        .build(&[".tideload"])?;
    Ok(())
}
