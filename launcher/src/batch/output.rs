//! A batch's records. The file is its own journal: it always answers the input's first so many requests.

use super::{Files, input::Input};
use crate::failure::{Failure, Name};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Value, json};
use std::{
    fs::{self, File, TryLockError},
    io::{self, BufRead, BufReader, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

pub struct Record {
    line: u64,
    is_error: bool,
    pub text: String,
}

#[derive(Deserialize)]
struct Saved {
    line: u64,
    checksum: String,
    error: Option<IgnoredAny>,
}

impl Record {
    pub fn new(
        line: u64,
        checksum: String,
        custom_id: Option<Value>,
        answer: Result<Value, impl Serialize>,
    ) -> Self {
        let (is_error, mut record) = (answer.is_err(), serde_json::Map::new());
        record.insert("line".into(), line.into());
        record.extend(custom_id.map(|id| ("custom_id".into(), id)));
        if let Value::Object(reply) = answer.unwrap_or_else(|error| json!(error)) {
            record.extend(reply);
        }
        record.insert("checksum".into(), checksum.into());
        Self { line, is_error, text: crate::text::json_line(&record) + "\n" }
    }
}

pub struct Output {
    path: PathBuf,
    file: File,
    pub records: u64,
    pub errors: u64,
    pub first_error: Option<u64>,
}

impl Output {
    /// Moves `input` past the lines that have their records. A file with anything else in it is left alone.
    pub fn resume(files: &Files, model_id: &str, input: &mut Input) -> Result<Self, Failure> {
        let path = &files.output;
        let identity = |path: &Path| {
            fs::metadata(path).ok().filter(|found| found.is_file()).map(|found| (found.dev(), found.ino()))
        };
        if identity(path).is_some_and(|output| Some(output) == identity(&files.input)) {
            return Err(refusal(path, "is the input file"));
        }
        let file =
            File::options().append(true).create(true).open(path).map_err(|error| unwritable(path, &error))?;
        let mut output = Self { path: path.clone(), file, records: 0, errors: 0, first_error: None };
        // A pipe or a terminal has no past.
        if identity(path).is_some() {
            if let Err(TryLockError::WouldBlock) = output.file.try_lock() {
                return Err(refusal(path, "is being written by another run"));
            }
            output.read_back(model_id, input)?;
        }
        Ok(output)
    }

    fn read_back(&mut self, model_id: &str, input: &mut Input) -> Result<(), Failure> {
        let path = &self.path.clone();
        let mut saved = BufReader::new(File::open(path).map_err(|error| unwritable(path, &error))?);
        let (mut bytes, mut whole_bytes) = (Vec::new(), 0);
        while saved.read_until(b'\n', &mut bytes).map_err(|error| unwritable(path, &error))? > 0 {
            let place = self.records + 1;
            let record = serde_json::from_slice::<Saved>(&bytes).ok().filter(|_| bytes.ends_with(b"\n"));
            match record {
                Some(record) => {
                    if input.next()?.is_none_or(|line| line.checksum(model_id) != record.checksum) {
                        return Err(refusal(
                            path,
                            &format!("is for another input or `--model-id`, from its record {place} on"),
                        ));
                    }
                    self.note(record.line, record.error.is_some());
                }
                None if is_torn(&bytes) => {
                    return self.file.set_len(whole_bytes).map_err(|error| unwritable(path, &error));
                }
                None => {
                    return Err(refusal(
                        path,
                        &format!("exists, and its line {place} is no record of `generate`"),
                    ));
                }
            }
            whole_bytes += std::mem::take(&mut bytes).len() as u64;
        }
        Ok(())
    }

    pub fn write(&mut self, record: &Record) -> Result<(), Failure> {
        self.file.write_all(record.text.as_bytes()).map_err(|error| unwritable(&self.path, &error))?;
        self.note(record.line, record.is_error);
        Ok(())
    }

    /// Some file systems report a full disk only now.
    pub fn finish(&self) -> Result<(), Failure> {
        let is_file = self.file.metadata().is_ok_and(|found| found.is_file());
        if is_file { self.file.sync_all().map_err(|error| unwritable(&self.path, &error)) } else { Ok(()) }
    }

    fn note(&mut self, line: u64, is_error: bool) {
        self.records += 1;
        if is_error {
            self.errors += 1;
            self.first_error.get_or_insert(line);
        }
    }
}

/// The start of a record, which a run was killed in the middle of writing.
fn is_torn(bytes: &[u8]) -> bool {
    !bytes.ends_with(b"\n") && bytes.iter().zip(br#"{"line":"#).all(|(found, expected)| found == expected)
}

fn refusal(path: &Path, what: &str) -> Failure {
    Failure::new(Name::ArgumentValidation, format!("`--output {}` {what}", path.display()))
        .with_hint("Nothing was changed; give another `--output`")
}

fn unwritable(path: &Path, error: &io::Error) -> Failure {
    Failure::new(Name::OutputError, format!("`--output {}` cannot be written: {error}", path.display()))
}
