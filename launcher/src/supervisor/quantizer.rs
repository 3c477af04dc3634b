//! The process that does a `QuantizeJob`. It may run for hours and is never restarted: the same command resumes it.

use super::{
    Processes, blame,
    child::{Child, Event, Exit},
    deadline::within,
    fork_parent::REAPING,
    oom::OomKills,
};
use crate::{
    failure::{Failure, Name},
    proto::control::{QuantizeJob, job::Job, report::Report},
};
use rustix::process::{Signal, getpid, kill_process};
use std::{
    io::{self, IsTerminal},
    os::fd::AsFd,
};
use tokio::sync::mpsc;

pub const RESUME_HINT: &str = "The same command continues from the last saved block";

pub struct Quantizer {
    child: Child,
    events: mpsc::UnboundedReceiver<(u32, Event)>,
    oom_kills: OomKills,
}

impl Quantizer {
    pub async fn start(processes: &mut Processes, job: QuantizeJob) -> Result<Self, Failure> {
        let (sender, events) = mpsc::unbounded_channel();
        // The calibration text may be piped in. A terminal would stop a reader from another process group.
        let stdin = io::stdin();
        let piped = (!stdin.is_terminal()).then(|| stdin.as_fd());
        let child = processes.parent().await?.fork(Job::Quantize(job), piped, sender).await?;
        Ok(Self { child, events, oom_kills: OomKills::new() })
    }

    /// The next report, or `None` when the job has succeeded. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Report>, Failure> {
        let (_, event) = self.events.recv().await.expect("nothing is asked after the exit");
        match event {
            Event::Report(report) => {
                self.oom_kills.refresh();
                Ok(Some(*report))
            }
            Event::Exit(exit) if exit.status.is_some_and(|status| status.success()) => Ok(None),
            Event::Exit(exit) => Err(self.failure(&exit)),
        }
    }

    /// Asks the job to end, and gives it a while to remove its scratch files. Killing it would lose no work either.
    pub async fn interrupt(self) {
        self.child.signal(Signal::TERM);
        within(REAPING, self.child.reaped()).await;
    }

    /// Stops the job and then the launcher, and returns when the launcher is continued. A terminal's Ctrl-Z
    /// reaches only the launcher.
    pub fn suspend(&self) {
        self.child.signal(Signal::STOP);
        let _ = kill_process(getpid(), Signal::STOP);
        self.child.signal(Signal::CONT);
    }

    fn failure(&self, exit: &Exit) -> Failure {
        let Some(fault) = &exit.fault else {
            let failure = blame::exit("the quantizer", "working", exit, self.oom_kills.happened_lately());
            return failure.with(|facts| {
                facts.name = Name::QuantizeFailed;
                // The usual hint for a crash names a flag that only `serve` has.
                facts.hint.take_if(|hint| hint == blame::CRASH_HINT);
                facts.details.push(format!("{RESUME_HINT}."));
            });
        };
        let name = if fault.kind == "download" { Name::DownloadError } else { Name::QuantizeFailed };
        Failure::new(name, &fault.cause)
            .with_hint(&fault.hint)
            .with(|facts| facts.details = blame::details(fault))
    }
}
