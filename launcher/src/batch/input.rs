//! The lines of a batch's input.

use crate::failure::{Failure, Name};
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek},
    path::{Path, PathBuf},
};

pub struct Line {
    /// From 1, as an editor counts.
    pub number: u64,
    pub bytes: Vec<u8>,
}

impl Line {
    /// Ties a record to the request and the model that it came from.
    pub fn checksum(&self, model_id: &str) -> String {
        format!("{:08x}", crc32fast::hash(&[model_id.trim_end_matches('/').as_bytes(), &self.bytes].concat()))
    }
}

pub struct Input {
    path: PathBuf,
    file: File,
    text: Box<dyn BufRead>,
    longest: u64,
    number: u64,
}

impl Input {
    /// A line is cut a little past `longest` bytes, where it is still seen to be too long.
    pub fn open(path: &Path, longest: usize) -> Result<Self, Failure> {
        let open = || {
            let mut file = File::open(path)?;
            // It is read twice, which a pipe cannot be.
            if !file.metadata()?.is_file() {
                let mut source = std::mem::replace(&mut file, tempfile::tempfile()?);
                io::copy(&mut source, &mut file)?;
            }
            Ok((from_start(&file)?, file))
        };
        let (text, file) = open().map_err(|error| unreadable(path, &error))?;
        Ok(Self { path: path.into(), file, text, longest: (longest as u64).saturating_add(2), number: 0 })
    }

    /// Counts the requests, and goes back to the first.
    pub fn count(&mut self) -> Result<u64, Failure> {
        let mut count = 0;
        while self.next()?.is_some() {
            count += 1;
        }
        self.text = from_start(&self.file).map_err(|error| unreadable(&self.path, &error))?;
        self.number = 0;
        Ok(count)
    }

    /// The next line that is not blank.
    pub fn next(&mut self) -> Result<Option<Line>, Failure> {
        self.read().map_err(|error| unreadable(&self.path, &error))
    }

    fn read(&mut self) -> io::Result<Option<Line>> {
        let mut bytes = Vec::new();
        while self.text.by_ref().take(self.longest).read_until(b'\n', &mut bytes)? > 0 {
            self.number += 1;
            if bytes.len() as u64 == self.longest && !bytes.ends_with(b"\n") {
                self.text.skip_until(b'\n')?;
                return Ok(Some(Line { number: self.number, bytes }));
            }
            if !bytes.trim_ascii().is_empty() {
                return Ok(Some(Line { number: self.number, bytes: bytes.trim_ascii_end().into() }));
            }
            bytes.clear();
        }
        Ok(None)
    }
}

/// Bytes that are not UTF-8 pass as they are, so that their line is refused rather than altered.
fn from_start(mut file: &File) -> io::Result<Box<dyn BufRead>> {
    file.rewind()?;
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file.try_clone()?);
    Ok(Box::new(BufReader::new(text)))
}

fn unreadable(path: &Path, error: &io::Error) -> Failure {
    Failure::new(Name::ArgumentValidation, format!("`--input {}` cannot be read: {error}", path.display()))
}
