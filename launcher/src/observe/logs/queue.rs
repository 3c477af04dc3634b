//! The lines that wait for stderr, and the thread that writes them.
//!
//! A write to stderr can block for ever: on a pipe that nobody reads, or on a terminal under Ctrl-S. So only
//! this thread writes there, and whoever logs merely adds to a queue. A full queue drops its oldest lines,
//! since the newest say why the process ends.

use super::progress::{Bar, Screen};
use crate::observe::metrics::DROPPED_LOG_LINES;
use std::{
    collections::{BTreeMap, VecDeque},
    io::{ErrorKind, Write},
    mem::take,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

const MAX_QUEUED_BYTES: usize = 1 << 20;
/// What a line costs besides its text.
const LINE_OVERHEAD_BYTES: usize = 64;
/// A pipe's page. Longer lines are written in parts, so that a slow reader is seen to make progress.
const WRITE_BYTES: usize = 4096;
/// What is kept of a backlog that the reader is too slow for, when the process ends.
const LAST_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    has_work: Condvar,
    has_written: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<Box<[u8]>>,
    bytes: usize,
    /// The lines that were dropped just before the first of `lines`, and those since the start.
    unreported_drops: u64,
    all_drops: u64,
    bars: BTreeMap<u64, Bar>,
    bars_changed: bool,
    is_writing: bool,
    writes: u64,
}

impl State {
    fn pop(&mut self) -> Option<Box<[u8]>> {
        self.lines.pop_front().inspect(|line| self.bytes -= line.len() + LINE_OVERHEAD_BYTES)
    }

    /// The newest line is kept, however long it is.
    fn shrink_to(&mut self, bytes: usize) {
        while self.bytes > bytes && self.lines.len() > 1 {
            self.pop();
            self.count_drop();
        }
    }

    fn count_drop(&mut self) {
        self.unreported_drops += 1;
        self.all_drops += 1;
        metrics::counter!(DROPPED_LOG_LINES).absolute(self.all_drops);
    }

    fn has_work(&self) -> bool {
        !self.lines.is_empty() || self.bars_changed
    }
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, line: &[u8]) {
        let mut state = self.lock();
        state.bytes += line.len() + LINE_OVERHEAD_BYTES;
        state.lines.push_back(line.into());
        if state.bytes > MAX_QUEUED_BYTES {
            // Many at once, so that a reader who stays too slow sees a few gaps, and not one after each line.
            state.shrink_to(MAX_QUEUED_BYTES / 4 * 3);
        }
        self.has_work.notify_one();
    }

    /// Only a bar's latest state waits to be drawn. `None` removes the bar.
    pub fn set_bar(&self, id: u64, bar: Option<Bar>) {
        let mut state = self.lock();
        match bar {
            Some(bar) => state.bars.insert(id, bar),
            None => state.bars.remove(&id),
        };
        state.bars_changed = true;
        self.has_work.notify_one();
    }

    /// Waits until everything is written, or until the reader has taken nothing for `patience`. A reader that
    /// needs longer than that for the backlog gets only its end.
    pub fn flush(&self, patience: Duration) {
        let (began, mut state) = (Instant::now(), self.lock());
        while state.has_work() || state.is_writing {
            if began.elapsed() > patience {
                state.shrink_to(LAST_BYTES);
            }
            let writes = state.writes;
            let waited = self.has_written.wait_timeout_while(state, patience, |state| state.writes == writes);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            if state.writes == writes {
                return;
            }
        }
    }

    /// The writing thread's whole work.
    pub fn write_to(&self, output: impl Write) -> ! {
        let (mut output, mut screen) = (Output { queue: self, output, is_in_line: false }, Screen::default());
        loop {
            let waited = self.has_work.wait_while(self.lock(), |state| !state.has_work());
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            let bars = take(&mut state.bars_changed).then(|| state.bars.clone());
            let line = state.pop().map(|line| (take(&mut state.unreported_drops), line));
            state.is_writing = true;
            drop(state);

            if let Some(bars) = bars {
                screen.show(bars);
            }
            if let Some((drops, line)) = line {
                screen.without_bars(|| output.write_after_gap(drops, &line));
            }
            self.lock().is_writing = false;
            self.note_progress();
        }
    }

    fn note_progress(&self) {
        self.lock().writes += 1;
        self.has_written.notify_all();
    }
}

struct Output<'a, W> {
    queue: &'a Queue,
    output: W,
    /// A write failed in the middle of a line, as on a full disk.
    is_in_line: bool,
}

impl<W: Write> Output<'_, W> {
    fn write_after_gap(&mut self, drops: u64, line: &[u8]) {
        let is_gap_reported = drops == 0 || self.write_line(super::drop_notice(drops).as_bytes());
        if !is_gap_reported {
            self.queue.lock().unreported_drops += drops;
        }
        if !(is_gap_reported && self.write_line(line)) {
            self.queue.lock().count_drop();
        }
    }

    fn write_line(&mut self, line: &[u8]) -> bool {
        (!self.is_in_line || self.write_all(b"\n")) && self.write_all(line)
    }

    fn write_all(&mut self, mut bytes: &[u8]) -> bool {
        while !bytes.is_empty() {
            match self.output.write(&bytes[..bytes.len().min(WRITE_BYTES)]) {
                Ok(written @ 1..) => {
                    self.is_in_line = bytes[written - 1] != b'\n';
                    bytes = &bytes[written..];
                    self.queue.note_progress();
                }
                // Another program that shares the descriptor may have made it non-blocking.
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Ok(0) | Err(_) => return false,
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{
        io::{self, BufRead, BufReader},
        sync::mpsc,
    };

    const LONG: Duration = Duration::from_secs(180);

    fn writing_to(output: impl Write + Send + 'static) -> &'static Queue {
        let queue: &Queue = Box::leak(Box::default());
        std::thread::spawn(move || queue.write_to(output));
        queue
    }

    #[test]
    fn an_unread_pipe_blocks_nobody_and_every_line_is_written_or_counted() {
        let (reader, writer) = io::pipe().unwrap();
        let queue = writing_to(writer);
        for number in 0..50_000 {
            queue.push(format!("{number:0100}\n").as_bytes());
            assert!(queue.lock().bytes <= MAX_QUEUED_BYTES);
        }
        queue.flush(Duration::from_millis(10));

        let (mut lines, mut next, mut dropped) = (BufReader::new(reader).lines(), 0, 0);
        while next < 50_000 {
            let line = lines.next().unwrap().unwrap();
            if let Some((_, rest)) = line.split_once("Dropped ") {
                let count: u64 = rest.split(' ').next().unwrap().parse().unwrap();
                next += count;
                dropped += count;
            } else {
                assert_eq!(line.parse(), Ok(next));
                next += 1;
            }
        }
        assert!(dropped > 0);
        assert_eq!(queue.lock().all_drops, dropped);
    }

    /// Takes as many bytes as it is told to for each write, or fails as it is told to.
    struct Scripted(VecDeque<io::Result<usize>>, mpsc::Sender<u8>);

    impl Write for Scripted {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let taken = self.0.pop_front().unwrap_or(Ok(bytes.len()))?;
            bytes[..taken].iter().for_each(|&byte| self.1.send(byte).unwrap());
            Ok(taken)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn lines_that_a_full_disk_refused_are_counted_once_it_has_space() {
        let (sender, written) = mpsc::channel();
        let full = || Err(ErrorKind::StorageFull.into());
        let queue =
            writing_to(Scripted([Err(ErrorKind::WouldBlock.into()), Ok(2), full(), full()].into(), sender));
        for line in ["first\n", "second\n", "third\n"] {
            queue.push(line.as_bytes());
        }
        queue.flush(LONG);
        let written = String::from_utf8(written.try_iter().collect()).unwrap();
        let lines: Vec<_> = written.lines().collect();
        assert!(
            matches!(lines[..], ["fi", gap, "third"] if gap.contains("Dropped 2 log lines")),
            "{written}"
        );
    }
}
