//! All that decides a model's answers, as a short text that each record carries.
//!
//! It is made from contents and never from paths, so a model may be moved or copied between two runs. What
//! changes only the last bits of a sum is left out, such as the device and the number of shards: a job may go
//! on on another machine. Changing what a part is made from needs a new [`super::record::VERSION`].
//!
//! Eight parts are always there. A model option that they do not cover adds a part `name.hash` if it is set, so a
//! new option changes no fingerprint of a run that does without it.

use crate::{
    cli::Settings,
    commands::launch::Prepared,
    failure::{Failure, Name},
    proto::control::ModelOptions,
};
use clap::ValueEnum;
use crc32fast::Hasher;
use prost::Message;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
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

/// The model options that those parts cover. The last two only decide whether code is run, which has a part, and
/// whether the model starts at all.
const COVERED_OPTIONS: [&str; 6] =
    ["quantize", "kv_cache_dtype", "rope_scaling", "rope_factor", "trust_remote_code", "ignore_adapter"];

/// `identity` is what `probe/identity.py` found. The future reads all the weights, on another thread.
pub fn of(
    settings: &Settings,
    prepared: &Prepared,
    identity: &HashMap<String, String>,
    mut pinned_paths: HashMap<String, String>,
) -> impl Future<Output = Result<String, Failure>> + use<> {
    let Prepared { findings, deployment, texts, .. } = prepared;
    pinned_paths.retain(|path, _| !findings.draft_files.contains(path));
    let text = &texts.base;
    let digest = |what| identity.get(&format!("the digest of the checkpoint's {what}"));
    let options = deployment.model_options.clone().unwrap_or_default();
    let rules = findings.generation_rules.as_ref().map(Message::encode_to_vec);
    let others = [
        json!([digest("config"), digest("quantization files and code")]),
        json!(text.checksum),
        json!([rules, text.end_ids, BTreeMap::from_iter(&text.sampling_defaults)]),
        json!([deployment.dtype, options.quantize, options.kv_cache_dtype]),
        json!([options.rope_scaling, options.rope_factor]),
        // As they were asked for: their defaults follow the free memory, which differs from run to run.
        json!([settings.probe.max_input_tokens, settings.probe.max_total_tokens]),
        json!([name_of(settings.formats.tool_call_parser), name_of(settings.formats.reasoning_parser)]),
    ];
    let mut further = options.given();
    if let Some(adapters) = deployment.adapters.as_ref().filter(|pool| !pool.listed.is_empty()) {
        let own_text = |index: u32| texts.of_adapters[index as usize].checksum;
        // An adapter that is `--model-id` is named by its path.
        let name = |name: &String| Some(name.clone()).filter(|name| *name != settings.model_id);
        let listed =
            adapters.listed.iter().map(|each| (name(&each.name), &each.digest, each.text.map(own_text)));
        further.insert("lora_adapters".into(), json!(BTreeSet::from_iter(listed)));
    }
    further.extend(settings.probe.max_image_tokens.map(|tokens| ("max_image_tokens".into(), tokens.into())));
    further.extend(settings.probe.max_image_pixels.map(|pixels| ("max_image_pixels".into(), pixels.into())));
    let sample = digest("weights").cloned();
    async move {
        let read = tokio::task::spawn_blocking(move || checksums(&pinned_paths));
        let weights = json!([sample, read.await.expect("reading does not panic")?]);
        let parts = [weights].iter().chain(&others).map(short_hash).collect();
        Ok(join(parts, further))
    }
}

fn join(mut parts: Vec<String>, given_options: BTreeMap<String, Value>) -> String {
    for (name, value) in given_options {
        if !COVERED_OPTIONS.contains(&name.as_str()) {
            parts.push(format!("{name}.{}", short_hash(&value)));
        }
    }
    parts.join("-")
}

fn short_hash(part: &Value) -> String {
    format!("{:06x}", crc32fast::hash(part.to_string().as_bytes()) >> 8)
}

/// What differs, in words that go on from "the file was begun with".
pub fn difference(saved: &str, current: &str) -> String {
    let [saved, current] = [saved, current].map(|fingerprint| fingerprint.split('-').collect::<Vec<_>>());
    let mut words = Vec::new();
    for (index, description) in PARTS.into_iter().enumerate() {
        if saved.get(index) != current.get(index) {
            words.push(description.to_owned());
        }
    }
    let [saved, current] =
        [saved, current].map(|parts| BTreeSet::from_iter(parts.into_iter().skip(PARTS.len())));
    let options: BTreeSet<_> =
        saved.symmetric_difference(&current).filter_map(|part| Some(part.split_once('.')?.0)).collect();
    words.extend(options.into_iter().map(|name| format!("another {}", ModelOptions::flag(name))));
    words.join(", and ")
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

#[test]
fn only_a_new_model_option_that_is_set_adds_a_part() {
    let with = |options| join(vec!["0".into(); PARTS.len()], options);
    let known = ModelOptions { ignore_adapter: true, trust_remote_code: true, ..ModelOptions::default() };
    let without = with(known.given());
    assert_eq!(without, "0-0-0-0-0-0-0-0");
    let [one, other] = [1, 2].map(|value| with([("new_option".into(), json!(value))].into()));
    for (saved, current) in [(&without, &one), (&one, &without), (&one, &other)] {
        assert_eq!(difference(saved, current), "another `--new-option`");
    }
}
