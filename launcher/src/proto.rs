//! The messages of `proto/`.

pub mod shard {
    tonic::include_proto!("shardline.shard.v1");
}

#[expect(clippy::large_enum_variant, reason = "generated")]
pub mod control {
    use serde_json::{Value, json};
    use std::collections::BTreeMap;

    tonic::include_proto!("shardline.control");

    impl ModelOptions {
        /// The options that are set, by their fields' names.
        pub fn given(&self) -> BTreeMap<String, Value> {
            let unset = json!(Self::default());
            let Value::Object(fields) = json!(self) else { unreachable!("a message is an object") };
            fields.into_iter().filter(|(name, value)| *value != unset[name]).collect()
        }

        /// The flag that sets a field, in backticks.
        pub fn flag(field: &str) -> String {
            format!("`--{}`", field.replace('_', "-"))
        }
    }
}

#[expect(clippy::large_enum_variant, reason = "generated")]
pub mod hosts {
    tonic::include_proto!("shardline.hosts");
}

pub mod inference {
    tonic::include_proto!("shardline.v1");

    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("inference");
}
