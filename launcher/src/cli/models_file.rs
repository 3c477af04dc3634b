//! Reads the file of `--models`: a TOML table for each served name, whose keys are flags without their dashes.

use super::settings::invalid;
use crate::failure::Failure;
use std::{ffi::OsString, fs::File, io::Read};
use toml::{Table, Value};

const MAX_BYTES: u64 = 1 << 20;
const MAX_MODELS: usize = 256;
const EXAMPLE: &str = r#"Each model reads like [chat], and below that model-id = "org/name""#;

/// These are the whole server's, so a table cannot have them.
pub const SERVER_FLAGS: [&str; 19] = [
    "models",
    "hostname",
    "port",
    "grpc-port",
    "api-key",
    "cors-allow-origin",
    "json-output",
    "env",
    "otlp-endpoint",
    "otlp-service-name",
    "payload-limit",
    "client-timeout",
    "keep-alive-timeout",
    "validation-workers",
    "graceful-termination-timeout",
    "max-cpu-memory",
    "max-gpu-memory",
    "cuda-memory-fraction",
    "max-request-memory",
];

/// Gives each model's name and flags, in the file's order.
pub fn read(path: &str) -> Result<Vec<(String, Vec<OsString>)>, Failure> {
    let refuse = |what: String| invalid(format!("`--models {path}` {what}"));
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| refuse(format!("cannot be read: {error}")))? as u64 > MAX_BYTES {
        return Err(refuse("has over 1 MiB, and so is no list of models".into()).with_hint(EXAMPLE));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(refuse("is not UTF-8 text".into()));
    }
    let whole: Table = text.parse().map_err(|error: toml::de::Error| {
        let line =
            error.span().map_or(0, |span| text[..text.floor_char_boundary(span.start)].matches('\n').count())
                + 1;
        refuse(format!("is not valid TOML in line {line}: {}", error.message())).with_hint(EXAMPLE)
    })?;
    let mut models = Vec::new();
    for (name, value) in whole {
        match value {
            Value::Table(table) => collect(name, table, &mut models).map_err(refuse)?,
            _ => {
                let hint = "Flags on the command line count for every model";
                return Err(refuse(format!("has `{name}` outside any model's table")).with_hint(hint));
            }
        }
    }
    match models.len() {
        1..=MAX_MODELS => Ok(models),
        count => {
            Err(refuse(format!("lists {count} models, and must list from 1 to {MAX_MODELS}"))
                .with_hint(EXAMPLE))
        }
    }
}

/// To TOML, `[llama-3.1]` is the table `1` within the table `llama-3`.
fn collect(name: String, table: Table, models: &mut Vec<(String, Vec<OsString>)>) -> Result<(), String> {
    let (inner, keys): (Vec<_>, Vec<_>) = table.into_iter().partition(|(_, value)| value.is_table());
    if inner.is_empty() || !keys.is_empty() {
        let mut flags = Vec::new();
        for (key, value) in keys {
            let values = if let Value::Array(values) = value { values } else { vec![value] };
            for value in values {
                let text = match value {
                    Value::String(text) => text,
                    Value::Integer(number) => number.to_string(),
                    Value::Float(number) => number.to_string(),
                    Value::Boolean(switch) => switch.to_string(),
                    _ => return Err(format!("gives `{key}` of `{name}` a value that no flag takes")),
                };
                flags.push(format!("--{}={text}", key.trim_start_matches('-')).into());
            }
        }
        models.push((name.clone(), flags));
    }
    for (part, value) in inner {
        if let Value::Table(table) = value {
            collect(format!("{name}.{part}"), table, models)?;
        }
    }
    Ok(())
}
