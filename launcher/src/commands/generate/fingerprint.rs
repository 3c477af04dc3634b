//! All that decides a model's answers, as a short text that each record carries.
//!
//! It is made from contents and never from paths, so a model may be moved or copied between two runs. What
//! changes only the last bits of a sum is left out, such as the device and the number of shards: a job may go
//! on on another machine. Changing what a part is made from needs a new [`super::record::VERSION`].

use crate::{
    cli::Settings,
    commands::launch::Prepared,
    failure::{Failure, Name},
};
use clap::ValueEnum;
use crc32fast::Hasher;
use prost::Message;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::{self, Read},
};

/// What is said of each part when it differs.
const PARTS: [&str; 8] = [
    "other weights",
    "another model config or code",
    "another tokenizer or chat template",
    "another generation config",
    "another `--dtype`, `--quantize` or `--kv-cache-dtype`",
    "another `--rope-scaling` or `--rope-factor`",
    "another `--max-input-tokens` or `--max-total-tokens`",
    "another `--tool-call-parser` or `--reasoning-parser`",
];

/// `identity` is what `probe/identity.py` found. The future reads all the weights, on another thread.
pub fn of(
    settings: &Settings,
    prepared: &Prepared,
    identity: &HashMap<String, String>,
    pinned_paths: HashMap<String, String>,
) -> impl Future<Output = Result<String, Failure>> + use<> {
    let Prepared { findings, deployment, text, .. } = prepared;
    let digest = |what| identity.get(&format!("the digest of the checkpoint's {what}"));
    let rope = deployment.rope_scaling.as_ref().map(|rope| (&rope.kind, rope.factor));
    let rules = findings.generation_rules.as_ref().map(Message::encode_to_vec);
    let others = [
        json!([digest("config"), digest("quantization files and code")]),
        json!(text.checksum),
        json!([rules, text.end_ids, BTreeMap::from_iter(&text.sampling_defaults)]),
        json!([deployment.dtype, deployment.quantize, deployment.cache_dtype]),
        json!(rope),
        // As they were asked for: their defaults follow the free memory, which differs from run to run.
        json!([settings.probe.max_input_tokens, settings.probe.max_total_tokens]),
        json!([name_of(settings.formats.tool_call_parser), name_of(settings.formats.reasoning_parser)]),
    ];
    let sample = digest("weights").cloned();
    async move {
        let read = tokio::task::spawn_blocking(move || checksums(&pinned_paths));
        let weights = json!([sample, read.await.expect("reading does not panic")?]);
        let short = |part: Value| format!("{:06x}", crc32fast::hash(part.to_string().as_bytes()) >> 8);
        Ok([weights].into_iter().chain(others).map(short).collect::<Vec<_>>().join("-"))
    }
}

/// As in "the file was begun with ...".
pub fn difference(saved: &str, current: &str) -> String {
    let mut saved = saved.split('-');
    let differing = PARTS.into_iter().zip(current.split('-')).filter(|(_, part)| saved.next() != Some(part));
    differing.map(|(words, _)| words).collect::<Vec<_>>().join(", and ")
}

fn name_of(choice: Option<impl ValueEnum>) -> Option<String> {
    Some(choice?.to_possible_value()?.get_name().into())
}

/// Of every byte, since a sample misses a change to a few rows, such as a new token's embedding.
fn checksums(pinned_paths: &HashMap<String, String>) -> Result<Vec<u32>, Failure> {
    let unreadable =
        |path, error| Failure::new(Name::ShardCannotStart, format!("`{path}` cannot be read: {error}"));
    // Configs and code have a part of their own, without the keys that only say where a model was saved.
    let weights = pinned_paths.iter().filter(|(path, _)| !path.ends_with(".json") && !path.ends_with(".py"));
    let read = weights.map(|(path, pinned)| checksum(pinned).map_err(|error| unreadable(path, error)));
    let mut checksums = read.collect::<Result<Vec<_>, _>>()?;
    checksums.sort_unstable();
    Ok(checksums)
}

fn checksum(path: &str) -> io::Result<u32> {
    let (mut file, mut checksum, mut buffer) = (File::open(path)?, Hasher::new(), vec![0; 1 << 20]);
    while let read @ 1.. = file.read(&mut buffer)? {
        checksum.update(&buffer[..read]);
    }
    Ok(checksum.finalize())
}
