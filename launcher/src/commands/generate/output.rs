//! A batch's output. The file is its own journal: it always answers the input's first so many requests.

use super::{
    fingerprint,
    input::Input,
    record::{self, Found, Record, Saved},
};
use crate::{
    cli::BatchFiles,
    failure::{Failure, Name},
};
use std::{
    fs::{self, File, Metadata, TryLockError},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};
use tracing::warn;

pub struct Output {
    path: PathBuf,
    file: Arc<File>,
    /// Absent for a pipe or a terminal, which has no past.
    identity: Option<(u64, u64)>,
    /// Where the last whole record ends.
    bytes: u64,
    lacks_line_end: bool,
    /// That of the saved records. Version 1 has none.
    fingerprint: Option<String>,
    pub began_in_version_1: bool,
    pub records: u64,
    pub errors: u64,
    pub first_error: Option<u64>,
}

impl Output {
    /// Moves `input` past the lines that have their records. Only [`Self::go_on`] changes the file.
    pub fn open(files: &BatchFiles, model_id: &str, input: &mut Input) -> Result<Self, Failure> {
        let path = &files.output;
        let existing = identity(fs::metadata(path));
        if existing.is_some() && existing == identity(fs::metadata(&files.input)) {
            return Err(refusal(path, "is the input file"));
        }
        let file =
            File::options().append(true).create(true).open(path).map_err(|error| unwritable(path, &error))?;
        let mut output = Self {
            path: path.clone(),
            identity: identity(file.metadata()),
            file: file.into(),
            bytes: 0,
            lacks_line_end: false,
            fingerprint: None,
            began_in_version_1: false,
            records: 0,
            errors: 0,
            first_error: None,
        };
        if output.identity.is_some() {
            // On a file system without locks, `write` still notices another run.
            if let Err(TryLockError::WouldBlock) = output.file.try_lock() {
                return Err(refusal(path, "is being written by another run"));
            }
            output.read_back(model_id, input)?;
        }
        Ok(output)
    }

    fn read_back(&mut self, model_id: &str, input: &mut Input) -> Result<(), Failure> {
        let path = &self.path.clone();
        let failed = |error| unwritable(path, &error);
        let mut file = BufReader::new(File::open(path).map_err(failed)?);
        while !file.fill_buf().map_err(failed)?.is_empty() {
            match record::read(&mut file).map_err(failed)? {
                Found::Record { saved, bytes, has_line_end } => {
                    self.accept(saved, model_id, input)?;
                    self.bytes += bytes + u64::from(has_line_end);
                    self.lacks_line_end = !has_line_end;
                    if has_line_end {
                        continue;
                    }
                }
                Found::Torn { .. } if self.records > 0 => {}
                // With no record before it, only its own bytes can show that the file is `generate`'s.
                Found::Torn { head }
                    if input.first_line().is_some_and(|line| record::could_begin(&head, line))
                        && file.by_ref().bytes().all(|byte| matches!(byte, Ok(0))) => {}
                Found::Torn { .. } | Found::Other => {
                    let place = self.records + 1;
                    return Err(refusal(
                        path,
                        &format!("exists, and its line {place} is no record of `generate`"),
                    ));
                }
            }
            break;
        }
        Ok(())
    }

    fn accept(&mut self, saved: Saved, model_id: &str, input: &mut Input) -> Result<(), Failure> {
        let (place, requests) = (self.records + 1, input.requests());
        let began_with = saved.requests.unwrap_or(place);
        let what = if let Some(version) = saved.version.filter(|&version| version != record::VERSION) {
            format!("has records of version {version}, and this release writes version {}", record::VERSION)
        } else if input.next()?.is_some_and(|line| !saved.answers(&line, model_id)) {
            let or_model = if saved.version.is_none() { " or `--model-id`" } else { "" };
            format!("is for another input{or_model}, from its record {place} on")
        } else if began_with.max(place) > requests {
            format!(
                "is for an input of at least {} requests, and this one has {requests}",
                began_with.max(place)
            )
        } else if self.fingerprint.is_some() && self.fingerprint != saved.fingerprint {
            format!("holds the answers of two models, from its record {place} on")
        } else {
            self.began_in_version_1 |= saved.version.is_none();
            self.fingerprint = saved.fingerprint;
            self.note(saved.line, saved.error.is_some());
            return Ok(());
        };
        Err(refusal(&self.path, &what))
    }

    /// Refuses a model that would answer otherwise than the saved records' did. Then cuts off a torn record.
    pub fn go_on(&mut self, fingerprint: &str) -> Result<(), Failure> {
        match &self.fingerprint {
            Some(saved) if saved != fingerprint => {
                let what = format!("was begun with {}", fingerprint::difference(saved, fingerprint));
                return Err(refusal(&self.path, &what).with_hint(
                    "Nothing was changed; go on with the same model and flags, or give another `--output`",
                ));
            }
            None if self.records > 0 => warn!(
                "The saved records are of version 1, which does not say what weights and flags they came from"
            ),
            _ => {}
        }
        if self.identity.is_some() && self.file.metadata().is_ok_and(|found| found.len() > self.bytes) {
            self.file.set_len(self.bytes).map_err(|error| unwritable(&self.path, &error))?;
        }
        if std::mem::take(&mut self.lacks_line_end) {
            self.append(b"\n")?;
        }
        Ok(())
    }

    pub async fn write(&mut self, record: Record) -> Result<(), Failure> {
        let Record { line, is_error, text } = record;
        if self.identity.is_some() {
            self.append(&text)?;
            // Whatever a power cut leaves of the later records, the first then shows that the file is `generate`'s.
            if self.records == 0 {
                self.file.sync_data().map_err(|error| unwritable(&self.path, &error))?;
            }
        } else {
            // A pipe's reader may stall, and signals must still be heard.
            let pipe = self.file.clone();
            let written = tokio::task::spawn_blocking(move || (&*pipe).write_all(&text)).await;
            written.expect("writing does not panic").map_err(|error| unwritable(&self.path, &error))?;
        }
        self.note(line, is_error);
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.check_untouched(self.file.metadata())?;
        if let Err(error) = (&*self.file).write_all(bytes) {
            // A full disk takes a part of the record, over which a reader of the file would stumble.
            let _ = self.file.set_len(self.bytes);
            return Err(unwritable(&self.path, &error));
        }
        self.bytes += bytes.len() as u64;
        Ok(())
    }

    pub fn finish(&self) -> Result<(), Failure> {
        if self.identity.is_none() {
            return Ok(());
        }
        // Some file systems report a full disk only now.
        self.file.sync_all().map_err(|error| unwritable(&self.path, &error))?;
        self.check_untouched(fs::metadata(&self.path))
    }

    fn check_untouched(&self, found: io::Result<Metadata>) -> Result<(), Failure> {
        let has_our_length = found.as_ref().is_ok_and(|found| found.len() == self.bytes && found.nlink() > 0);
        if has_our_length && identity(found) == self.identity {
            return Ok(());
        }
        let cause =
            format!("`--output {}` was changed, moved or removed during the run", self.path.display());
        Err(Failure::new(Name::OutputError, cause).with(|facts| facts.permanent = true))
    }

    fn note(&mut self, line: u64, is_error: bool) {
        self.records += 1;
        if is_error {
            self.errors += 1;
            self.first_error.get_or_insert(line);
        }
    }
}

fn identity(found: io::Result<Metadata>) -> Option<(u64, u64)> {
    found.ok().filter(Metadata::is_file).map(|found| (found.dev(), found.ino()))
}

fn refusal(path: &Path, what: &str) -> Failure {
    Failure::new(Name::ArgumentValidation, format!("`--output {}` {what}", path.display()))
        .with_hint("Nothing was changed; give another `--output`")
}

fn unwritable(path: &Path, error: &io::Error) -> Failure {
    Failure::new(Name::OutputError, format!("`--output {}` cannot be written: {error}", path.display()))
}
