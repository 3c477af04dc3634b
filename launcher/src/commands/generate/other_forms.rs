//! Inputs that are no JSON Lines: a JSON array, and a plain file of prompts. Each is copied to JSON Lines first.

use super::input::{Lines, text_of};
use crate::cli::BatchFiles;
use serde::de::{Deserializer, Error, SeqAccess, Visitor};
use serde_json::{Value, json, value::RawValue};
use std::{
    fmt,
    fs::File,
    io::{self, BufWriter, Write},
};

const SEEN_BYTES: usize = 4096;
const EXAMPLE: &str = r#"A line reads like {"prompt": "Hello", "max_tokens": 20}"#;

/// What goes on from "`--input FILE`", and a hint.
pub struct Refusal(pub String, pub String);

enum Form {
    JsonLines,
    Array,
    Prompts,
}

/// Gives a nameless copy, unless the file is JSON Lines. A prompt keeps its line's number, and an item gets its place.
pub fn convert(
    file: &File,
    files: &BatchFiles,
    payload_limit: usize,
) -> io::Result<Result<Option<File>, Refusal>> {
    let form = match form_of(file, files)? {
        Ok(Form::JsonLines) if files.chat || files.fields.is_some() => {
            let what = "has whole requests, and `--chat` and `--fields` are for plain prompts";
            return Ok(Err(Refusal(what.into(), "Leave those flags out".into())));
        }
        Ok(Form::JsonLines) => return Ok(Ok(None)),
        Ok(form) => form,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let mut copy = BufWriter::new(tempfile::tempfile()?);
    if let Form::Array = form {
        let mut json = serde_json::Deserializer::from_reader(text_of(file)?);
        match json.deserialize_seq(Items { copy: &mut copy, files }).and_then(|()| json.end()) {
            Err(error) if error.is_io() => return Err(error.into()),
            Err(error) => {
                let hint = "If these are prompts, one to a line, give the file a name that ends with `.txt`";
                return Ok(Err(Refusal(
                    format!("begins as a JSON array, and is none: {error}"),
                    hint.into(),
                )));
            }
            Ok(()) => {}
        }
    } else {
        let (mut lines, mut written) = (Lines::of(file, payload_limit)?, 0);
        while let Some(line) = lines.next()? {
            // A line that has been cut is refused later, for its length.
            let (number, is_cut, bytes) = (line.number, line.length > payload_limit, line.into_request());
            let prompt = String::from_utf8_lossy(&bytes);
            if !is_cut && (prompt.as_bytes() != bytes || prompt.contains('\0')) {
                let hint = "Save it as UTF-8. Unpack a compressed file first";
                return Ok(Err(Refusal(format!("is not UTF-8 text in line {number}"), hint.into())));
            }
            let skipped = "\n".repeat((number - std::mem::replace(&mut written, number) - 1) as usize);
            writeln!(copy, "{skipped}{}", request_for(&prompt, files))?;
        }
    }
    Ok(Ok(Some(copy.into_inner()?)))
}

/// In JSON Lines, single bad lines only get error records.
fn form_of(file: &File, files: &BatchFiles) -> io::Result<Result<Form, Refusal>> {
    let extension = files.input.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let mut lines = Lines::of(file, SEEN_BYTES)?;
    let Some(first) = lines.next()? else { return Ok(Ok(Form::JsonLines)) };
    let (start, mut next) = (first.bytes.trim_ascii(), lines.next()?);
    let is_cut = first.length > SEEN_BYTES;
    if start == b"{" {
        let what = "spreads an object over several lines, and must have one JSON object on each line";
        return Ok(Err(Refusal(what.into(), "`jq -c .` joins them".into())));
    } else if start.starts_with(b"{") || start.is_empty() {
        return Ok(Ok(Form::JsonLines));
    } else if extension == "txt" {
        return Ok(Ok(Form::Prompts));
    } else if start.starts_with(b"[") && (next.is_none() || !(is_cut || start.ends_with(b"]"))) {
        return Ok(Ok(Form::Array));
    }
    while let Some(line) = next {
        if line.bytes.trim_ascii().starts_with(b"{") {
            return Ok(Ok(Form::JsonLines));
        }
        next = lines.next()?;
    }
    if ["json", "jsonl", "ndjson", "csv", "tsv"].contains(&extension.as_str()) {
        let hint = format!("{EXAMPLE}. A file of prompts, one to a line, has a name that ends with `.txt`");
        return Ok(Err(Refusal("has no line that begins with `{`".into(), hint)));
    }
    Ok(Ok(Form::Prompts))
}

fn request_for(prompt: &str, files: &BatchFiles) -> Value {
    let mut request = Value::Object(files.fields.clone().unwrap_or_default());
    match files.chat {
        true => request["messages"] = json!([{"role": "user", "content": prompt}]),
        false => request["prompt"] = prompt.into(),
    }
    request
}

/// Writes an array's items as they are read, since the whole may not fit in memory.
struct Items<'a> {
    copy: &'a mut BufWriter<File>,
    files: &'a BatchFiles,
}

impl<'de> Visitor<'de> for Items<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an array of requests or of prompts")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<Box<RawValue>>()? {
            let line = match serde_json::from_str::<String>(item.get()) {
                Ok(prompt) => request_for(&prompt, self.files).to_string(),
                Err(_) if self.files.chat || self.files.fields.is_some() => {
                    return Err(A::Error::custom("with `--chat` or `--fields`, each item must be a string"));
                }
                // A string cannot hold these raw, so they are only white space.
                Err(_) => item.get().replace(['\r', '\n'], ""),
            };
            writeln!(self.copy, "{line}").map_err(A::Error::custom)?;
        }
        Ok(())
    }
}
