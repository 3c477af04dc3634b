//! One forked process: its reports, its output and its end.

use super::{deadline::within, fork_parent::REAPING};
use crate::{
    observe::logs,
    proto::control::{Fault, Job, Report, job, report},
};
use prost::Message;
use rustix::process::{Pid, Signal, kill_process};
use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixStream, unix::pipe},
    sync::{mpsc, oneshot},
    task::JoinHandle,
};
use tracing::Instrument;

const WARNING: u32 = 30;
const LONGEST_LINE: u64 = 16 << 10;

/// Each event comes with its child's rank, or 0 if the child is no shard.
pub type Events = mpsc::UnboundedSender<(u32, Event)>;

pub enum Event {
    Report(Box<report::Report>),
    /// Always a child's last event.
    Exit(Exit),
}

#[derive(Default)]
pub struct Exit {
    /// Unknown if the fork parent is dead or frozen.
    pub status: Option<ExitStatus>,
    pub fault: Option<Fault>,
    pub last_output: String,
}

impl Exit {
    pub fn signal(&self) -> Option<String> {
        let number = self.status?.signal()?;
        Some(
            signal_hook::low_level::signal_name(number)
                .map_or_else(|| format!("signal {number}"), String::from),
        )
    }

    /// As in "rank 1 ...".
    pub fn verb_phrase(&self) -> String {
        match (self.signal(), self.status.and_then(|status| status.code())) {
            _ if self.fault.is_some() => "failed".into(),
            (Some(signal), _) => format!("was killed by {signal}"),
            (None, Some(code)) => format!("exited with status {code}"),
            (None, None) => "ended with the fork parent".into(),
        }
    }
}

pub struct Child {
    pub pid: u32,
    /// Ends with whether the fork parent reported the exit.
    watcher: JoinHandle<bool>,
}

impl Child {
    pub fn watch(
        pid: u32,
        job: Job,
        channel: UnixStream,
        output: pipe::Receiver,
        status: oneshot::Receiver<ExitStatus>,
        events: Events,
    ) -> Self {
        let rank = if let Some(job::Job::Shard(shard)) = &job.job { Some(shard.rank) } else { None };
        let last_output = tokio::spawn(forward_output(output, rank).in_current_span());
        let watching = async move {
            let send = |event| _ = events.send((rank.unwrap_or(0), event));
            let mut exit = Exit::default();
            // The channel closes when the process ends, so no report is lost to the exit.
            let _ = converse(channel, job, |report| match report {
                report::Report::Log(log) => logs::forward(rank, log.level, &log.message),
                report::Report::Fault(fault) => exit.fault = Some(fault),
                other => send(Event::Report(Box::new(other))),
            })
            .await;
            exit.status = within(REAPING, status).await.and_then(Result::ok);
            // A program that the child started may keep the pipe open.
            let last_output = within(Duration::from_millis(200), last_output).await;
            exit.last_output = last_output.and_then(Result::ok).unwrap_or_default();
            let was_reaped = exit.status.is_some();
            send(Event::Exit(exit));
            was_reaped
        };
        Self { pid, watcher: tokio::spawn(watching.in_current_span()) }
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    pub fn signal(&self, signal: Signal) {
        // Once it has been reaped, its id may be another process's.
        if let Some(pid) = Pid::from_raw(self.pid as i32).filter(|_| !self.watcher.is_finished()) {
            let _ = kill_process(pid, signal);
        }
    }

    /// False if the fork parent is dead or frozen.
    pub async fn reaped(self) -> bool {
        self.watcher.await.unwrap_or(false)
    }
}

async fn converse(
    channel: UnixStream,
    job: Job,
    mut hear: impl FnMut(report::Report),
) -> std::io::Result<()> {
    let mut channel = BufReader::new(channel);
    let job = job.encode_to_vec();
    channel.write_u32(job.len() as u32).await?;
    channel.write_all(&job).await?;
    loop {
        let mut frame = vec![0; channel.read_u32().await? as usize];
        channel.read_exact(&mut frame).await?;
        if let Some(report) = Report::decode(&frame[..])?.report {
            hear(report);
        }
    }
}

/// Logs what libraries print past loguru, as it comes, and returns the last line.
pub async fn forward_output(output: pipe::Receiver, rank: Option<u32>) -> String {
    let (mut output, mut line, mut last) = (BufReader::new(output), Vec::new(), String::new());
    while let Ok(1..) = (&mut output).take(LONGEST_LINE).read_until(b'\n', &mut line).await {
        if !line.trim_ascii().is_empty() {
            last = String::from_utf8_lossy(line.trim_ascii_end()).into_owned();
            logs::forward(rank, WARNING, &last);
        }
        line.clear();
    }
    last
}
