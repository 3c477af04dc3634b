//! `shardline quantize`: Python does the work, and this prints its progress, its result and its failure.

use crate::{
    failure::{Failure, Name},
    observe::logs::{self, Progress},
    proto::control::{QuantizeJob, report::Report},
    signals::Signals,
    supervisor::{Processes, Quantizer, RESUME_HINT},
};
use std::io::Write;
use tokio::signal::unix::{SignalKind, signal};
use tracing::debug;

pub async fn quantize(job: QuantizeJob) -> Result<(), Failure> {
    let mut processes = Processes::default();
    let outcome = run(&mut processes, job).await;
    processes.stop().await;
    outcome
}

async fn run(processes: &mut Processes, job: QuantizeJob) -> Result<(), Failure> {
    let mut signals = Signals::listen()?;
    let mut suspensions = signal(SignalKind::from_raw(libc::SIGTSTP))
        .map_err(|error| Failure::new(Name::QuantizeFailed, error.to_string()))?;
    let mut quantizer = Quantizer::start(processes, job).await?;
    let mut printer = Printer::default();
    loop {
        tokio::select! {
            // A process manager may signal every process at once, and the job's end is then no failure of its own.
            biased;
            _ = signals.next() => break,
            _ = suspensions.recv() => quantizer.suspend(),
            report = quantizer.next() => match report? {
                Some(report) => printer.print(report),
                None => return Ok(()),
            },
        }
    }
    // A second signal ends the wait.
    tokio::select! {
        () = quantizer.interrupt() => {}
        _ = signals.next() => {}
    }
    Err(Failure::new(Name::QuantizeFailed, "it was interrupted").with_hint(RESUME_HINT))
}

/// Prints the reports other than log lines, which every job's watcher passes on by itself.
#[derive(Default)]
struct Printer {
    label: String,
    progress: Progress,
}

impl Printer {
    fn print(&mut self, report: Report) {
        match report {
            Report::Transfer(transfer) => {
                self.advance(Progress::show, transfer.label, transfer.done_bytes, transfer.total_bytes);
            }
            Report::Count(count) => self.advance(Progress::count, count.label, count.done, count.total),
            Report::Phase(phase) => debug!("{}", logs::printable(&phase)),
            Report::ResultLine(line) => {
                // On a terminal, the result comes after the log lines that led to it.
                logs::flush();
                // A reader that has seen enough may close the pipe; the exit status still tells.
                let _ = writeln!(std::io::stdout(), "{line}");
            }
            _ => {}
        }
    }

    /// Each task has a bar of its own, which goes when the task is done.
    fn advance(&mut self, show: fn(&mut Progress, &str, u64, u64), label: String, done: u64, total: u64) {
        if label != self.label {
            *self = Self { label, progress: Progress::default() };
        }
        show(&mut self.progress, &self.label, done, total);
        if done >= total {
            *self = Self::default();
        }
    }
}
