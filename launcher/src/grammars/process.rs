//! The launcher's side of one grammar's process: asks it questions, and grants it memory and time until it replies.

use super::{
    SILENCE,
    forker::{Parent, socket_pair},
    meter::FIRST_GRANT,
    turns::Turn,
    wire::{self, HEADER_BYTES, Header, Kind, SHORT_QUESTION_BYTES, TICK},
};
use crate::{
    share::{Lease, Shortage},
    text::specification::Flaw,
};
use bytesize::ByteSize;
use std::{
    fmt, io,
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};

/// The parent's pages that a child writes to, and so copies.
const COPIED_BYTES: usize = 192 << 10;

/// Why a process gave no reply. It is of no use after that.
#[derive(Debug)]
pub enum Stop {
    Flaw(Flaw),
    /// llguidance gave up.
    Failure(String),
    Shortage(Shortage),
    /// It passed this bound on its processor time.
    Overtime(Duration),
    /// It is a slow compile, and others have the turn.
    Postponed,
    /// It was killed, or it crashed.
    Died,
    /// The host gives no process, or it is frozen.
    Unavailable(String),
}

impl Stop {
    pub fn unavailable(error: io::Error) -> Self {
        Self::Unavailable(format!("no process can be started for the grammar: {error}"))
    }
}

impl From<Shortage> for Stop {
    fn from(shortage: Shortage) -> Self {
        Self::Shortage(shortage)
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Flaw(Flaw::InAnswerFormat(cause) | Flaw::InTools(cause))
            | Self::Failure(cause)
            | Self::Unavailable(cause) => out.write_str(cause),
            Self::Shortage(Shortage::Never { limit, .. }) => write!(
                out,
                "its grammar needs more than the {} of memory that one request may have: simplify it, or raise \
                 `--max-cpu-memory` or `--max-request-memory`",
                ByteSize(*limit as u64).display().si()
            ),
            Self::Shortage(crowded) => crowded.fmt(out),
            Self::Overtime(limit) => write!(
                out,
                "its grammar needs more than the limit of {:.1} s of processor time: simplify it",
                limit.as_secs_f64()
            ),
            Self::Postponed => out.write_str("its grammar waits for its turn"),
            Self::Died => out.write_str("its grammar's process dies again and again"),
        }
    }
}

pub struct Process {
    parent: Arc<Parent>,
    number: u64,
    socket: UnixStream,
    lease: Lease,
    /// The processor time for one question.
    time_limit: Duration,
    /// The share would let an answer that has begun grow further, at the cost of all other requests.
    memory_limit: usize,
}

/// What the share pays for a grant. The sixteenth is for page tables, and for the launcher's copy of the answers' tokens.
pub fn cost(grant: usize) -> usize {
    (COPIED_BYTES + grant.max(FIRST_GRANT)).saturating_add(grant / 16)
}

/// Grows the lease to at least these bytes.
pub async fn grow(lease: &mut Lease, bytes: usize, turn: &mut Turn<'_>) -> Result<(), Shortage> {
    match lease.try_resize(bytes.max(lease.bytes())) {
        Err(Shortage::Crowded) => turn.step_aside(lease.resize(bytes)).await,
        outcome => outcome,
    }
}

impl Process {
    /// The lease must cover the first grant.
    pub async fn fork(
        parent: Arc<Parent>,
        lease: Lease,
        time_limit: Duration,
        memory_limit: usize,
    ) -> Result<Self, Stop> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let number = NEXT_NUMBER.fetch_add(1, Relaxed);
        let (socket, theirs) = socket_pair().map_err(Stop::unavailable)?;
        parent.order(number, Some(theirs.as_fd())).await.map_err(Stop::unavailable)?;
        Ok(Self { parent, number, socket, lease, time_limit, memory_limit })
    }

    /// Gives the length of the reply, which [`Self::read`] must take next.
    pub async fn ask(&mut self, question: &[u8], turn: &mut Turn<'_>) -> Result<usize, Stop> {
        // A write to a dead process fails, and the read after it says why.
        let _ = match question.len() {
            ..=SHORT_QUESTION_BYTES => self.write(&wire::frame(Kind::Question, question)).await,
            amount => self.write(&Header { kind: Kind::Question, amount }.encode()).await,
        };
        let mut spent = Duration::ZERO;
        loop {
            let mut header = [0; HEADER_BYTES];
            patiently(self.socket.read_exact(&mut header)).await?;
            let Header { kind, amount } = Header::decode(header).ok_or(Stop::Died)?;
            match kind {
                Kind::Reply => return Ok(amount),
                Kind::Ready => self.write(question).await?,
                Kind::Shrink => self.lease.shrink_to(cost(amount)),
                Kind::Grow if cost(amount) > self.memory_limit => {
                    return Err(Shortage::Never { needed: cost(amount), limit: self.memory_limit }.into());
                }
                Kind::Grow => {
                    grow(&mut self.lease, cost(amount), turn).await?;
                    self.write(&[0]).await?;
                }
                Kind::Tick => {
                    spent += TICK;
                    if spent > self.time_limit {
                        return Err(Stop::Overtime(self.time_limit));
                    } else if !turn.slow_down().await {
                        return Err(Stop::Postponed);
                    }
                    self.write(&[0]).await?;
                }
                Kind::Flaw => return Err(Stop::Flaw(parse(&self.read(amount).await?)?)),
                Kind::Failure => {
                    return Err(Stop::Failure(String::from_utf8_lossy(&self.read(amount).await?).into()));
                }
                Kind::Unforked => return Err(Stop::unavailable(io::Error::from_raw_os_error(amount as i32))),
                Kind::Question => return Err(Stop::Died),
            }
        }
    }

    pub async fn read(&mut self, length: usize) -> Result<Vec<u8>, Stop> {
        let mut reply = vec![0; length];
        patiently(self.socket.read_exact(&mut reply)).await?;
        Ok(reply)
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<(), Stop> {
        patiently(self.socket.write_all(bytes)).await
    }

    /// Kills the process, and waits until its memory has gone. Dropping it then gives the lease back.
    pub async fn end(&mut self) {
        let _ = self.parent.order(self.number, None).await;
        let closed = async { while let Ok(1..) = self.socket.read(&mut [0; 256]).await {} };
        if timeout(SILENCE, closed).await.is_err() {
            // The parent is frozen.
            self.parent.ended.cancel();
        }
    }
}

pub fn parse<T: serde::de::DeserializeOwned>(reply: &[u8]) -> Result<T, Stop> {
    serde_json::from_slice(reply).map_err(|_| Stop::Died)
}

async fn patiently<T>(transfer: impl Future<Output = io::Result<T>>) -> Result<T, Stop> {
    match timeout(SILENCE, transfer).await {
        Ok(outcome) => outcome.map_err(|_| Stop::Died),
        Err(_) => Err(Stop::Unavailable("the grammar's process does not answer".into())),
    }
}
