use std::{env, fs, path::Path};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto");
    let files = protox::compile(["shard.proto", "control.proto", "hosts.proto"], ["../proto"])?;
    tonic_prost_build::configure()
        .build_server(false)
        .bytes(".shardline.shard.v1.Image.data")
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
    tonic_prost_build::configure()
        .build_client(false)
        .bytes(".shardline.v1.Message.images")
        .compile_fds(public.file_descriptor_set())?;
    write_cl100k(Path::new(&env::var("OUT_DIR")?))
}

/// Writes the table that `text/cl100k.rs` decodes with. The library's own would take 20 MB at run time.
fn write_cl100k(folder: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let encoding = tiktoken_rs::cl100k_base()?;
    let (mut bytes, mut offsets) = (Vec::new(), vec![0; size_of::<u32>()]);
    for token in (0..).map_while(|id| encoding.decode_bytes(&[id]).ok()) {
        bytes.extend(token);
        offsets.extend(u32::try_from(bytes.len())?.to_le_bytes());
    }
    fs::write(folder.join("cl100k.bytes"), bytes)?;
    Ok(fs::write(folder.join("cl100k.offsets"), offsets)?)
}
