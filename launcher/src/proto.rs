//! The messages of `proto/`.

pub mod shard {
    tonic::include_proto!("shardline.shard.v1");
}

#[expect(clippy::large_enum_variant, reason = "generated")]
pub mod control {
    tonic::include_proto!("shardline.control");
}

#[expect(clippy::large_enum_variant, reason = "generated")]
pub mod hosts {
    tonic::include_proto!("shardline.hosts");
}

pub mod inference {
    tonic::include_proto!("shardline.v1");

    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("inference");
}
