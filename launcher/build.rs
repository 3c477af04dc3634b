use std::{env, fs, path::Path};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto");
    let files = protox::compile(["shard.proto", "control.proto", "hosts.proto"], ["../proto"])?;
    tonic_prost_build::configure()
        .build_server(false)
        .type_attribute(".shardline.control.ModelOptions", "#[derive(serde::Serialize)]")
        .type_attribute(".shardline.control.Problem", "#[derive(serde::Serialize)]")
        .type_attribute(".shardline.control.MemoryPlan", "#[derive(serde::Serialize)]")
        .type_attribute(".shardline.control.RankPlan", "#[derive(serde::Serialize)]")
        .type_attribute(".shardline.control.Placed", "#[derive(serde::Serialize)]")
        .type_attribute(".shardline.control.Variant", "#[derive(serde::Serialize)]")
        // Only shards read it.
        .type_attribute(".shardline.control.StoreReply", "#[allow(dead_code)]")
        .compile_fds(files)?;

    // With its comments, which reflection shows to callers.
    let mut public = protox::Compiler::new(["../proto"])?;
    public.include_source_info(true).open_file("inference.proto")?;
    fs::write(Path::new(&env::var("OUT_DIR")?).join("inference.bin"), public.encode_file_descriptor_set())?;
    tonic_prost_build::configure().build_client(false).compile_fds(public.file_descriptor_set())?;
    Ok(())
}
