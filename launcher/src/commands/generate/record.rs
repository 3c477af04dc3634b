//! One line of a batch's output: how it is written, and how it is read back.
//!
//! In version 1 a record has no `version`, `requests` or `fingerprint`, and its checksum is also of the model id.

use super::input::Line;
use crate::{api::LineError, text::json_line};
use crc32fast::Hasher;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use std::io::{self, BufRead, Read};

pub const VERSION: u32 = 2;
/// The default `--payload-limit` of the release that wrote version 1.
const VERSION_1_PAYLOAD_LIMIT: usize = 2_000_000;
/// What follows `{"line":N,` in a record of either version.
const OPENINGS: [&str; 7] = [
    r#""custom_id":"#,
    r#""id":"cmpl-"#,
    r#""id":"chatcmpl-"#,
    r#""id":"batch_req_"#,
    r#""id":"rerank-"#,
    r#""object":"list""#,
    r#""error":{"message":"#,
];
const HEAD_BYTES: usize = 64;

pub struct Record {
    pub line: u64,
    pub is_error: bool,
    /// With its line end.
    pub text: Vec<u8>,
}

/// What all the records of a run say of it.
#[derive(Clone)]
pub struct Run {
    pub requests: u64,
    pub fingerprint: String,
    /// Version 1 had no records in OpenAI's form. A file that it began goes on as it was, so that it has one form.
    pub continues_version_1: bool,
}

/// A record's members that come from its request, as a JSON object on one line.
pub struct Answer {
    pub json: String,
    pub is_error: bool,
}

impl Answer {
    pub fn plain(reply: Result<String, LineError>) -> Self {
        Self { is_error: reply.is_err(), json: reply.unwrap_or_else(|error| json_line(&error.body)) }
    }

    pub fn in_openai_form(reply: Result<String, LineError>) -> Self {
        let (status, error) = match &reply {
            Ok(_) => (200, Value::Null),
            Err(error) => {
                // OpenAI has one status for all that is wrong with a request.
                let status = if error.status == 422 { 400 } else { error.status };
                let mut details = json!(error.body)["error"].take();
                if details["code"].is_null() {
                    details["code"] = error.kind.into();
                }
                (status, details)
            }
        };
        let (Self { json: body, is_error }, id) =
            (Self::plain(reply), format!("{:032x}", fastrand::u128(..)));
        let response = format!(r#"{{"status_code":{status},"request_id":"{id}","body":{body}}}"#);
        Self {
            json: format!(r#"{{"id":"batch_req_{id}","response":{response},"error":{}}}"#, json_line(&error)),
            is_error,
        }
    }
}

impl Run {
    pub fn record(
        &self,
        line: u64,
        checksum: Hasher,
        custom_id: Option<Value>,
        Answer { json, is_error }: Answer,
    ) -> Record {
        let mut head = json!({"line": line});
        if let Some(id) = custom_id {
            head["custom_id"] = id;
        }
        let Self { requests, fingerprint, .. } = self;
        let tail = json!({"version": VERSION, "requests": requests, "fingerprint": fingerprint, "checksum": hex(checksum)});
        // The reply stays text, since as a tree it could take ten times the memory.
        let objects = [json_line(&head), json, json_line(&tail)];
        let [head, reply, tail] = objects.each_ref().map(|object| &object[1..object.len() - 1]);
        Record { line, is_error, text: ["{", head, ",", reply, ",", tail, "}\n"].concat().into() }
    }
}

fn hex(checksum: Hasher) -> String {
    format!("{:08x}", checksum.finalize())
}

#[derive(Deserialize)]
pub struct Saved {
    pub line: u64,
    pub error: Option<IgnoredAny>,
    pub version: Option<u32>,
    pub requests: Option<u64>,
    pub fingerprint: Option<String>,
    checksum: String,
}

impl Saved {
    pub fn answers(&self, line: &Line, model_id: &str) -> bool {
        if self.version.is_some() {
            return self.line == line.number && self.checksum == hex(line.checksum.clone());
        }
        // Version 1 took the checksum of a line that was too long as it had cut the line.
        let cuts = [line.bytes.len(), line.bytes.len().min(VERSION_1_PAYLOAD_LIMIT + 2)].map(|cut| {
            let mut start = Hasher::new();
            start.update(&line.bytes[..cut]);
            start
        });
        let is_saved = |request: &Hasher| {
            let mut checksum = Hasher::new();
            checksum.update(model_id.trim_end_matches('/').as_bytes());
            checksum.combine(request);
            hex(checksum) == self.checksum
        };
        self.line == line.number && (is_saved(&line.checksum) || cuts.iter().any(is_saved))
    }
}

pub enum Found {
    /// `bytes` leaves out the line end, which an interruption may have left out too.
    Record {
        saved: Saved,
        bytes: u64,
        has_line_end: bool,
    },
    /// JSON that breaks off at the file's end, or at a NUL. `head` is how it begins, and may be empty.
    Torn {
        head: Vec<u8>,
    },
    Other,
}

/// Reads one line without holding it, since a record or a stranger's line can be of any length.
pub fn read(file: &mut impl BufRead) -> io::Result<Found> {
    let mut line = UpToLineEnd { file, bytes: 0, is_used_up: false };
    let mut head = Vec::new();
    line.by_ref().take(HEAD_BYTES as u64).read_to_end(&mut head)?;
    if !starts_alike(&head, r#"{"line":"#) {
        return Ok(Found::Other);
    }
    line.is_used_up = false;
    let parsed = serde_json::from_reader(io::BufReader::new(head.chain(&mut line)));
    let UpToLineEnd { bytes, is_used_up, .. } = line;
    let has_line_end = is_used_up && file.fill_buf()?.starts_with(b"\n");
    file.consume(has_line_end.into());
    match parsed {
        Ok(saved) => Ok(Found::Record { saved, bytes, has_line_end }),
        Err(error) if error.is_io() => Err(error.into()),
        // A number that breaks off is called a syntax error, so the kind of error does not tell.
        Err(error) if is_used_up && !has_line_end && !error.is_data() => Ok(Found::Torn { head }),
        Err(_) => Ok(Found::Other),
    }
}

/// Whether the record for this line of the input could begin so.
pub fn could_begin(head: &[u8], line: u64) -> bool {
    OPENINGS.iter().any(|opening| starts_alike(head, &format!(r#"{{"line":{line},{opening}"#)))
}

fn starts_alike(bytes: &[u8], text: &str) -> bool {
    bytes.iter().zip(text.as_bytes()).all(|(found, expected)| found == expected)
}

/// No record holds a NUL. A file system leaves them where data had not reached the disk when the power failed.
struct UpToLineEnd<'a, R> {
    file: &'a mut R,
    bytes: u64,
    /// A reader has asked for more than the line holds.
    is_used_up: bool,
}

impl<R: BufRead> Read for UpToLineEnd<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let ready = self.file.fill_buf()?;
        let count = ready.iter().take(buffer.len()).take_while(|byte| !matches!(byte, b'\n' | 0)).count();
        buffer[..count].copy_from_slice(&ready[..count]);
        self.file.consume(count);
        self.bytes += count as u64;
        self.is_used_up = count == 0;
        Ok(count)
    }
}
