fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto");
    let files = protox::compile(["shard.proto", "control.proto"], ["../proto"])?;
    tonic_prost_build::configure()
        .build_server(false)
        .type_attribute(".shardline.control.Problem", "#[derive(serde::Serialize)]")
        .type_attribute(".shardline.control.MemoryPlan", "#[derive(serde::Serialize)]")
        .type_attribute(".shardline.control.RankPlan", "#[derive(serde::Serialize)]")
        .compile_fds(files)?;
    Ok(())
}
