//! What the supervisor and the driver publish, and the health routes read without waiting for either.

use serde::Serialize;
use std::collections::BTreeMap;
use tokio::{sync::watch, time::Instant};
use utoipa::ToSchema;

pub type SharedStatus = watch::Sender<Status>;

#[derive(Clone, Default, Serialize, ToSchema)]
pub struct Status {
    pub state: State,
    pub restarts: u32,
    /// Why the shards were last restarted, or could not be started
    pub last_failure: Option<String>,
    /// How often the shards were ended on purpose
    pub sleeps: u32,
    pub collective: Option<String>,
    pub kernels: BTreeMap<String, String>,
    /// What the shards want the operator to know.
    pub warnings: Vec<String>,
    pub shards: Vec<ShardStatus>,
    pub kv_blocks: Blocks,
    /// What the start is busy with, or why the shards are being restarted.
    #[serde(skip)]
    pub reason: String,
    #[serde(skip)]
    pub recovering_since: Option<Instant>,
    /// A stall that has not yet lasted long enough for a restart.
    #[serde(skip)]
    pub worry: Option<String>,
    #[serde(skip)]
    pub step_in_flight: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Starting,
    Ready,
    Recovering,
    /// It has no shards, and a request starts them.
    Sleeping,
    Waking,
    /// Only under `--models`, since a server of one model would have ended.
    Failed,
    Draining,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct ShardStatus {
    pub rank: u32,
    /// The `--node-rank` of its host.
    pub host: u32,
    /// On that host. Absent until another host has said, and for a caller who lacks the server's key.
    pub pid: Option<u32>,
    pub device: String,
    pub phase: String,
    pub weight_bytes: u64,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct Blocks {
    pub total: usize,
    pub in_use: usize,
}

impl Status {
    /// Draining is final: shards may still be restarted to finish the accepted work.
    pub fn enter(&mut self, state: State) {
        self.recovering_since =
            (state == State::Recovering).then(|| self.recovering_since.unwrap_or_else(Instant::now));
        self.worry = None;
        if self.state != State::Draining {
            self.state = state;
        }
    }

    /// The status without what may hold a path, an address or a process id.
    pub fn without_details(mut self) -> Self {
        const WITHHELD: &str = "the reason needs the API key";
        self.shards.iter_mut().for_each(|shard| shard.pid = None);
        let worry = self.worry.as_ref().map(|_| format!("not ready: {WITHHELD}"));
        let last_failure = self.last_failure.as_ref().map(|_| WITHHELD.into());
        Self { warnings: Vec::new(), reason: WITHHELD.into(), worry, last_failure, ..self }
    }

    /// Why a request would not be served now.
    pub fn unready_because(&self) -> Option<String> {
        match self.state {
            State::Starting => Some(format!("starting: {}", self.reason)),
            State::Recovering => Some(format!("restarting the shards: {}", self.reason)),
            State::Draining => Some("shutting down".into()),
            State::Failed => Some(format!("failed: {}", self.reason)),
            State::Sleeping | State::Waking => None,
            State::Ready => self.worry.clone(),
        }
    }
}
