//! The lines of a batch's input, which must stay as they were when the run counted them.

use super::other_forms::{self, Refusal};
use crate::{
    cli::BatchFiles,
    failure::{Failure, Name},
};
use crc32fast::Hasher;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

#[derive(Clone)]
pub struct Line {
    /// From 1, as an editor counts.
    pub number: u64,
    /// A line that is too long to be answered is cut.
    pub bytes: Vec<u8>,
    /// These two are of the whole line, without the white space at its end.
    pub length: usize,
    pub checksum: Hasher,
}

impl Line {
    pub fn into_request(mut self) -> Vec<u8> {
        self.bytes.truncate(self.length);
        self.bytes
    }
}

pub struct Input {
    path: PathBuf,
    /// The file itself, or a copy of a pipe or of another form of input.
    file: File,
    is_copy: bool,
    stamp: Stamp,
    counted: Tally,
    lines: Lines,
}

/// A file's size and the time of its last change, which no program can set back.
type Stamp = (u64, i64, i64);

#[derive(Clone, Copy, Default, PartialEq)]
struct Tally {
    requests: u64,
    first_line: Option<u64>,
    checksum: u32,
}

impl Input {
    pub fn open(files: &BatchFiles, payload_limit: usize) -> Result<Self, Failure> {
        let (path, kept_bytes) = (&files.input, payload_limit.saturating_add(2));
        let open = || {
            let mut file = File::open(path)?;
            // It is read more than once, which a pipe cannot be.
            let mut is_copy = !file.metadata()?.is_file();
            if is_copy {
                let mut source = std::mem::replace(&mut file, tempfile::tempfile()?);
                io::copy(&mut source, &mut file)?;
            }
            match other_forms::convert(&file, files, kept_bytes)? {
                Ok(Some(converted)) => (file, is_copy) = (converted, true),
                Ok(None) => {}
                Err(refusal) => return Ok(Err(refusal)),
            }
            let (stamp, counted, lines) = (stamp(&file)?, tally(&file)?, Lines::of(&file, kept_bytes)?);
            Ok(Ok(Self { path: path.into(), file, is_copy, stamp, counted, lines }))
        };
        open().map_err(|error| unreadable(path, &error))?.map_err(|Refusal(what, hint)| {
            Failure::new(Name::ArgumentValidation, format!("`--input {}` {what}", path.display()))
                .with_hint(hint)
        })
    }

    pub fn requests(&self) -> u64 {
        self.counted.requests
    }

    /// The number of the first line that is not blank.
    pub fn first_line(&self) -> Option<u64> {
        self.counted.first_line
    }

    /// From now on, no more than this of a line is held.
    pub fn cut_lines_at(&mut self, bytes: usize) {
        self.lines.kept_bytes = bytes;
    }

    /// The next line that is not blank.
    pub fn next(&mut self) -> Result<Option<Line>, Failure> {
        let line = self.lines.next().map_err(|error| unreadable(&self.path, &error))?;
        // After the read, so that a line that is half old and half new is never answered.
        let stamp = stamp(&self.file).map_err(|error| unreadable(&self.path, &error))?;
        if std::mem::replace(&mut self.stamp, stamp) != stamp {
            self.compare(tally(&self.file))?;
        }
        if line.is_none() || self.lines.read.requests >= self.counted.requests {
            self.compare(Ok(self.lines.read))?;
        }
        Ok(line)
    }

    /// An editor saves by putting another file in this one's place, which reading on does not notice.
    pub fn finish(&self) -> Result<(), Failure> {
        if self.is_copy || !self.path.is_file() {
            return Ok(());
        }
        self.compare(File::open(&self.path).and_then(|file| tally(&file)))
    }

    fn compare(&self, found: io::Result<Tally>) -> Result<(), Failure> {
        if found.map_err(|error| unreadable(&self.path, &error))? == self.counted {
            return Ok(());
        }
        let cause = format!("`--input {}` changed during the run", self.path.display());
        Err(Failure::new(Name::InputChanged, cause).with_hint(
            "The saved records answer the lines as they were. Restore those, or give another `--output`",
        ))
    }
}

fn stamp(file: &File) -> io::Result<Stamp> {
    file.metadata().map(|found| (found.len(), found.ctime(), found.ctime_nsec()))
}

fn tally(file: &File) -> io::Result<Tally> {
    let mut lines = Lines::of(file, 0)?;
    while lines.next()?.is_some() {}
    Ok(lines.read)
}

/// Bytes that are not UTF-8 pass as they are, so that their line is refused rather than altered.
pub fn text_of(file: &File) -> io::Result<impl BufRead + use<>> {
    let bytes = FromStart { file: file.try_clone()?, offset: 0 };
    Ok(BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)))
}

/// One pass over a file.
pub struct Lines {
    text: Box<dyn BufRead>,
    kept_bytes: usize,
    number: u64,
    read: Tally,
}

impl Lines {
    pub fn of(file: &File, kept_bytes: usize) -> io::Result<Self> {
        Ok(Self { text: Box::new(text_of(file)?), kept_bytes, number: 0, read: Tally::default() })
    }

    pub fn next(&mut self) -> io::Result<Option<Line>> {
        while !self.text.fill_buf()?.is_empty() {
            let line = self.read_line()?;
            if line.length > 0 {
                let mut all = Hasher::new_with_initial(self.read.checksum);
                all.update(&line.number.to_le_bytes());
                all.update(&line.checksum.clone().finalize().to_le_bytes());
                self.read.checksum = all.finalize();
                self.read.requests += 1;
                self.read.first_line.get_or_insert(line.number);
                return Ok(Some(line));
            }
        }
        Ok(None)
    }

    fn read_line(&mut self) -> io::Result<Line> {
        self.number += 1;
        let mut line = Line { number: self.number, bytes: Vec::new(), length: 0, checksum: Hasher::new() };
        let (mut seen_bytes, mut seen) = (0, Hasher::new());
        loop {
            let buffer = self.text.fill_buf()?;
            let end = buffer.iter().position(|&byte| byte == b'\n');
            let part = &buffer[..end.unwrap_or(buffer.len())];
            let (text, space) = part.split_at(part.trim_ascii_end().len());
            seen.update(text);
            if !text.is_empty() {
                line.length = seen_bytes + text.len();
                line.checksum = seen.clone();
            }
            seen.update(space);
            seen_bytes += part.len();
            line.bytes.extend_from_slice(&part[..part.len().min(self.kept_bytes - line.bytes.len())]);
            let used = end.map_or(buffer.len(), |end| end + 1);
            self.text.consume(used);
            if end.is_some() || used == 0 {
                return Ok(line);
            }
        }
    }
}

/// Reads at an offset of its own, since the clones of a descriptor share theirs.
struct FromStart {
    file: File,
    offset: u64,
}

impl Read for FromStart {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.offset).inspect(|&read| self.offset += read as u64)
    }
}

fn unreadable(path: &Path, error: &io::Error) -> Failure {
    Failure::new(Name::ArgumentValidation, format!("`--input {}` cannot be read: {error}", path.display()))
}
