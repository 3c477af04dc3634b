//! This host's Python processes, and the short jobs that they do before any shard starts.

use super::{blame, child::Event, deadline, fork_parent::ForkParent, oom::OomKills, pinned::PinnedFiles};
use crate::{
    failure::{Failure, Name},
    observe::logs::Progress,
    proto::control::{self, Deployment, Findings, HubListing, ModelSource, job, report::Report},
};
use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard, mpsc};
use tracing::warn;

const SLOW_CHECK: Duration = Duration::from_secs(30);
const DEFAULT_STEP_TIMEOUT: Duration = Duration::from_secs(60);
/// The hub's client sleeps until a rate limit ends, which can be five minutes away.
const HUB_RATE_LIMIT: Duration = Duration::from_secs(360);
const HELPER: &str = "a helper process";

/// Call [`Self::stop`] on every path. Only a launcher that is killed outright relies on the kernel.
#[derive(Default)]
pub struct Processes {
    /// Several models have one between them, since it holds torch. It is locked while it forks.
    parent: Arc<Mutex<Option<ForkParent>>>,
    /// The process id of the one that was last asked to fork for this model.
    used_parent: Option<u32>,
    pub(super) files: PinnedFiles,
    /// `--step-timeout`, for a command that has the flag.
    pub step_timeout: Option<Duration>,
}

impl Processes {
    /// The processes of another model, which are forked from the same parent.
    pub fn sibling(&self) -> Self {
        Self { parent: self.parent.clone(), ..Self::default() }
    }

    pub fn unpin_files(&mut self) {
        self.files = PinnedFiles::default();
    }

    /// For each of the model's files, the path under which it is read as it was when it was pinned.
    pub fn pinned_paths(&self) -> &HashMap<String, String> {
        &self.files.descriptors
    }

    /// From now on, every job reads these files as they are now. They must all be on this host.
    pub async fn pin_files(&mut self, findings: &Findings) -> Result<(), Failure> {
        self.files = PinnedFiles::open(findings).await?;
        Ok(())
    }

    pub async fn probe(&mut self, mut settings: control::Settings) -> Result<Findings, Failure> {
        let probing = async {
            if let Some(source) = &mut settings.model {
                source.listing = self.look_up(source.clone()).await?;
            }
            self.run_job(job::Job::Probe(settings), "checking the model").await
        };
        let findings =
            tokio::select! { findings = probing => findings, never = warn_while_slow() => match never {} };
        let findings =
            findings.map_err(|failure| failure.with(|facts| facts.name = Name::ShardCannotStart))?;
        findings.ok_or_else(|| Failure::new(Name::ShardCannotStart, "the check ended without a result"))
    }

    pub async fn download(&mut self, source: ModelSource) -> Result<(), Failure> {
        let outcome = self.run_job(job::Job::Download(source), "downloading").await;
        outcome.map(drop).map_err(|failure| failure.with(|facts| facts.name = Name::DownloadError))
    }

    /// Finds `identity` and `cache_key`. The weights must be on this host.
    pub async fn identify(&mut self, deployment: Deployment) -> Result<Findings, Failure> {
        let findings = self.run_job(job::Job::Identify(deployment), "sampling the checkpoint").await;
        let findings =
            findings.map_err(|failure| failure.with(|facts| facts.name = Name::ShardCannotStart))?;
        Ok(findings.unwrap_or_default())
    }

    /// Ends the fork parent and all its children, unless another model has replaced it already.
    pub async fn stop(&mut self) {
        let mut shared = self.parent.lock().await;
        if let Some(parent) = shared.take_if(|parent| Some(parent.pid()) == self.used_parent) {
            parent.stop().await;
        }
    }

    pub(super) async fn parent(&mut self) -> Result<MappedMutexGuard<'_, ForkParent>, Failure> {
        self.stop_unless_running().await;
        let mut shared = self.parent.lock().await;
        let mut parent = shared.take().map_or_else(|| ForkParent::spawn(self.step_timeout()), Ok)?;
        parent.pinned_files.clone_from(&self.files.descriptors);
        self.used_parent = Some(parent.pid());
        Ok(MutexGuard::map(shared, |shared| shared.insert(parent)))
    }

    /// A fork parent that is dead or frozen reaps no child and forks none, so nothing should wait for it.
    pub(super) async fn stop_unless_running(&mut self) {
        let mut shared = self.parent.lock().await;
        if let Some(parent) = shared.take_if(|parent| !parent.is_running()) {
            parent.stop().await;
        }
    }

    fn step_timeout(&self) -> Duration {
        self.step_timeout.unwrap_or(DEFAULT_STEP_TIMEOUT)
    }

    /// Runs while the fork parent imports torch. If it fails, the probe does its work and explains the fault.
    async fn look_up(&mut self, source: ModelSource) -> Result<Option<HubListing>, Failure> {
        let (sender, mut events) = mpsc::unbounded_channel();
        let child = self.parent().await?.fork(job::Job::LookUp(source), None, sender).await?;
        // Its exit is not awaited: the parent reports that only after its imports.
        while let Some((_, Event::Report(report))) =
            unless(self.frozen(child.pid, "looking the model up", true), events.recv()).await?
        {
            if let Report::Findings(found) = *report {
                return Ok(found.listing);
            }
        }
        Ok(None)
    }

    async fn run_job(&mut self, job: job::Job, phase: &str) -> Result<Option<Findings>, Failure> {
        let (sender, mut events) = mpsc::unbounded_channel();
        let (oom_kills, mut progress, mut findings) = (OomKills::new(), Progress::default(), None);
        let asks_hub = match &job {
            job::Job::Probe(settings) => settings.model.as_ref().is_some_and(|model| model.listing.is_some()),
            other => matches!(other, job::Job::Download(_)),
        };
        let child = self.parent().await?.fork(job, None, sender).await?;
        while let Some((_, event)) = unless(self.frozen(child.pid, phase, asks_hub), events.recv()).await? {
            match event {
                Event::Report(report) => match *report {
                    Report::Findings(found) => findings = Some(found),
                    Report::Transfer(transfer) => {
                        progress.show(&transfer.label, transfer.done_bytes, transfer.total_bytes)
                    }
                    _ => {}
                },
                Event::Exit(exit) if exit.status.is_some_and(|status| status.success()) => break,
                Event::Exit(exit) => {
                    return Err(match exit.fault.as_ref().filter(|fault| fault.permanent) {
                        Some(fault) => {
                            Failure::new(Name::ShardCannotStart, &fault.cause).with_hint(&fault.hint)
                        }
                        None => blame::exit(HELPER, phase, &exit, oom_kills.happened_lately()),
                    });
                }
            }
        }
        Ok(findings)
    }

    /// Returns when this helper counts as frozen.
    async fn frozen(&self, pid: u32, phase: &str, asks_hub: bool) -> Failure {
        let silent_work = if asks_hub { HUB_RATE_LIMIT } else { deadline::SILENT_WORK };
        blame::frozen(HELPER, phase, &deadline::frozen(pid, self.step_timeout(), silent_work).await)
    }
}

async fn unless<T>(
    failure: impl Future<Output = Failure>,
    wait: impl Future<Output = T>,
) -> Result<T, Failure> {
    tokio::select! {
        biased;
        done = wait => Ok(done),
        failure = failure => Err(failure),
    }
}

/// A slow network or disk is no fault, but the wait must not go unexplained.
async fn warn_while_slow() -> Infallible {
    let began = Instant::now();
    loop {
        tokio::time::sleep(SLOW_CHECK).await;
        let waited = began.elapsed().as_secs();
        warn!(
            "Still checking after {waited} s: the model's storage, the hub or the GPU driver may not be answering"
        );
    }
}
