//! Finished records that wait for an earlier, slower one. All but a few megabytes of them wait on disk.

use super::record::Record;
use crate::failure::{Failure, Name};
use std::{
    collections::BTreeMap,
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

const MAX_MEMORY_BYTES: usize = 2 << 20;
/// Past either of these no further line is started, until the slow one has its record.
const MAX_DISK_BYTES: u64 = 1 << 30;
const MAX_RECORDS: usize = 16_384;

pub struct Backlog {
    /// By their place in the output. A record whose text is on disk has its range there.
    records: BTreeMap<u64, (Record, Option<Range<u64>>)>,
    memory_bytes: usize,
    /// The output's own, since the folder for temporary files may be in memory.
    folder: PathBuf,
    /// It has no name, and goes when no record is left in it.
    file: Option<File>,
    disk_bytes: u64,
    disk_records: usize,
}

impl Backlog {
    pub fn beside(output: &Path) -> Self {
        let file = output.canonicalize().ok().filter(|output| output.is_file());
        let folder = file.and_then(|file| Some(file.parent()?.into())).unwrap_or_else(std::env::temp_dir);
        Self { records: BTreeMap::new(), memory_bytes: 0, folder, file: None, disk_bytes: 0, disk_records: 0 }
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn is_full(&self) -> bool {
        self.disk_bytes > MAX_DISK_BYTES || self.records.len() >= MAX_RECORDS
    }

    pub fn put(&mut self, place: u64, mut record: Record) -> Result<(), Failure> {
        let mut range = None;
        if self.memory_bytes + record.text.len() > MAX_MEMORY_BYTES {
            range =
                Some(self.store(&std::mem::take(&mut record.text)).map_err(|error| self.failure(&error))?);
        }
        record.text.shrink_to_fit();
        self.memory_bytes += record.text.len();
        self.records.insert(place, (record, range));
        Ok(())
    }

    pub fn take(&mut self, place: u64) -> Result<Option<Record>, Failure> {
        let Some((mut record, range)) = self.records.remove(&place) else { return Ok(None) };
        self.memory_bytes -= record.text.len();
        if let Some((range, file)) = range.zip(self.file.as_ref()) {
            record.text = vec![0; (range.end - range.start) as usize];
            file.read_exact_at(&mut record.text, range.start).map_err(|error| self.failure(&error))?;
            self.disk_records -= 1;
            if self.disk_records == 0 {
                self.file = None;
                self.disk_bytes = 0;
            }
        }
        Ok(Some(record))
    }

    fn store(&mut self, text: &[u8]) -> io::Result<Range<u64>> {
        let create = || tempfile::tempfile_in(&self.folder).or_else(|_| tempfile::tempfile());
        let file = self.file.take().map_or_else(create, Ok)?;
        let start = self.disk_bytes;
        self.file.insert(file).write_all_at(text, start)?;
        self.disk_bytes += text.len() as u64;
        self.disk_records += 1;
        Ok(start..self.disk_bytes)
    }

    fn failure(&self, error: &io::Error) -> Failure {
        let cause = format!("finished records cannot wait in `{}`: {error}", self.folder.display());
        Failure::new(Name::OutputError, cause)
    }
}

#[test]
fn records_come_back_whole_and_few_wait_in_memory() {
    let mut backlog = Backlog::beside(Path::new("/dev/null"));
    let text = |place: u64| vec![place as u8; 100_000 + place as usize];
    for place in (0..100).rev() {
        backlog.put(place, Record { line: place + 1, is_error: false, text: text(place) }).unwrap();
        assert!(
            backlog.records.values().map(|(record, _)| record.text.capacity()).sum::<usize>()
                <= MAX_MEMORY_BYTES
        );
    }
    for place in 0..100 {
        let record = backlog.take(place).unwrap().unwrap();
        assert!(record.line == place + 1 && record.text == text(place));
    }
    assert!(backlog.file.is_none() && backlog.memory_bytes == 0);
}
