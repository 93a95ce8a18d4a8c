fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto/shard.proto");
    let descriptors = protox::compile(["shard.proto"], ["../proto"])?;
    tonic_prost_build::configure()
        .build_server(false)
        .build_transport(false)
        .type_attribute("Problem", "#[derive(serde::Deserialize, serde::Serialize)]")
        .compile_fds(descriptors)?;
    Ok(())
}
