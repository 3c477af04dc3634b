//! The launcher's side of the grammar parent: starts it for the first grammar and after its death, and gives it orders.

use super::{
    PARENT_ARGUMENT, SILENCE,
    process::Stop,
    wire::{self, HEADER_BYTES, Header, Kind, Setup, Started},
};
use crate::{
    share::{Account, Lease, Shortage},
    text::{
        Vocabulary,
        grammar::{self, SLICES},
    },
};
use rustix::{
    net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags},
    process::{self, Pid, Signal, WaitOptions},
};
use std::{
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::{Command, Stdio},
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
    sync::{Mutex, Notify},
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{debug, warn};

/// The pages of our binary that only the grammar parent and its children read.
const CODE_BYTES: usize = 4 << 20;
/// The setup's peak, apart from the vocabulary.
const TABLE_BYTES: usize = 3 << 20;
/// A number of llguidance's slices, and the peak bytes for each token with so many. The first that takes no more than
/// two thirds of what a request may have is chosen, or else the last.
const SIZES: [(usize, usize); 3] = [(SLICES.len(), 480), (1, 280), (0, 180)];
/// The setup takes about a second for the largest vocabularies.
const SETUP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Forker {
    vocabulary: Arc<Vocabulary>,
    model_vocabulary: u32,
    end_ids: Vec<u32>,
    /// Which of the [`SIZES`] it has.
    size: OnceLock<(usize, usize)>,
    /// Locked while a parent starts.
    parent: Arc<Mutex<Option<Arc<Parent>>>>,
    starting: Notify,
    stopping: CancellationToken,
    watchers: TaskTracker,
}

pub struct Parent {
    orders: UnixStream,
    /// Cancelling it kills the parent and its children.
    pub ended: CancellationToken,
}

impl Forker {
    pub fn new(vocabulary: Arc<Vocabulary>, model_vocabulary: u32, end_ids: &[u32]) -> Self {
        let end_ids = end_ids.iter().copied().filter(|&id| id < model_vocabulary).collect();
        let (size, parent, starting, stopping, watchers) = Default::default();
        Self { vocabulary, model_vocabulary, end_ids, size, parent, starting, stopping, watchers }
    }

    pub fn running(&self) -> Option<Arc<Parent>> {
        self.parent.try_lock().ok()?.clone().filter(|parent| !parent.ended.is_cancelled())
    }

    /// The running parent. If there is none, this request pays for starting one.
    pub async fn parent(self: &Arc<Self>, account: &Account) -> Result<Arc<Parent>, Stop> {
        let bytes = |per_token| CODE_BYTES + TABLE_BYTES + per_token * self.model_vocabulary as usize;
        let &(slices, per_token) = self.size.get_or_init(|| {
            let fitting =
                SIZES.into_iter().find(|&(_, per_token)| bytes(per_token) <= account.limit() / 3 * 2);
            fitting.unwrap_or(SIZES[SIZES.len() - 1])
        });
        let bytes = bytes(per_token);
        let mut lease = account.common_lease();
        loop {
            let mut slot = self.parent.clone().lock_owned().await;
            if let Some(parent) = slot.as_ref().filter(|parent| !parent.ended.is_cancelled()) {
                return Ok(parent.clone());
            }
            match lease.try_resize(bytes) {
                Ok(()) => {
                    self.starting.notify_waiters();
                    let (this, lease) = (self.clone(), lease.into_standing());
                    // In a task, so that the start is not lost to all if this client leaves.
                    let start = async move { Ok(slot.insert(this.start(lease, slices).await?).clone()) };
                    return tokio::spawn(start).await.expect("starting does not panic");
                }
                Err(Shortage::Crowded) => {}
                Err(never) => return Err(never.into()),
            }
            // Without the lock, since the share would take those who wait for it to be at work.
            let starting = self.starting.notified();
            drop(slot);
            tokio::select! {
                granted = lease.resize(bytes) => granted?,
                () = starting => {}
            }
        }
    }

    async fn start(self: Arc<Self>, mut lease: Lease, slices: usize) -> Result<Arc<Parent>, Stop> {
        if self.stopping.is_cancelled() {
            return Err(Stop::Unavailable("the server is shutting down".into()));
        }
        let (mut orders, group) = spawn().map_err(Stop::unavailable)?;
        let ended = self.stopping.child_token();
        let running = self.watchers.token();
        let set_up =
            ended.run_until_cancelled(timeout(SETUP_TIMEOUT, self.set_up(&mut orders, slices))).await;
        let failure = match set_up {
            Some(Ok(Ok(Ok(bytes)))) => {
                debug!("The grammar parent holds {bytes} bytes, with {slices} slices");
                // If it holds more than was expected, that is taken as far as it is free.
                let _ = lease.try_resize(CODE_BYTES + bytes);
                let parent = Arc::new(Parent { orders, ended });
                self.watchers.spawn(parent.clone().watch(group, lease));
                return Ok(parent);
            }
            Some(Ok(Ok(Err(cause)))) => Stop::Failure(cause),
            Some(Ok(Err(error))) => Stop::unavailable(error),
            Some(Err(_)) | None => Stop::Unavailable("the grammar parent does not start".into()),
        };
        kill(group).await;
        drop(running);
        Err(failure)
    }

    async fn set_up(self: &Arc<Self>, orders: &mut UnixStream, slices: usize) -> io::Result<Started> {
        let (special_ids, end_ids) = (self.vocabulary.special_ids.clone(), self.end_ids.clone());
        let setup = wire::json(&Setup { special_ids, end_ids, slices });
        let this = self.clone();
        for payload in [setup, tokio::task::spawn_blocking(move || this.spellings()).await?] {
            orders.write_all(&Header { kind: Kind::Question, amount: payload.len() }.encode()).await?;
            orders.write_all(&payload).await?;
        }
        let mut header = [0; HEADER_BYTES];
        orders.read_exact(&mut header).await?;
        let mut reply = vec![0; Header::decode(header).ok_or(io::ErrorKind::InvalidData)?.amount];
        orders.read_exact(&mut reply).await?;
        Ok(serde_json::from_slice(&reply)?)
    }

    fn spellings(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for id in 0..self.model_vocabulary {
            let spelling = grammar::spelling(&self.vocabulary, &self.end_ids, id);
            bytes.extend((spelling.len() as u32).to_le_bytes());
            bytes.extend(spelling);
        }
        bytes
    }

    /// Kills the parent and its children, and waits until they are gone.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.watchers.close();
        self.watchers.wait().await;
    }
}

impl Parent {
    /// With a socket the order is to fork the process of this number, and without one to kill it.
    pub async fn order(&self, number: u64, socket: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let send = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut rights = SendAncillaryBuffer::new(&mut space);
            if socket.is_some() {
                rights.push(SendAncillaryMessage::ScmRights(socket.as_slice()));
            }
            let order = number.to_le_bytes();
            Ok(net::sendmsg(&self.orders, &[IoSlice::new(&order)], &mut rights, SendFlags::NOSIGNAL)?)
        };
        let sent = timeout(SILENCE, self.orders.async_io(Interest::WRITABLE, send)).await;
        sent.unwrap_or_else(|elapsed| Err(elapsed.into())).map(drop).inspect_err(|_| self.ended.cancel())
    }

    async fn watch(self: Arc<Self>, group: Pid, _lease: Lease) {
        // The parent says nothing after its setup, so a read ends only when it has died.
        let read = || Ok(rustix::io::read(&self.orders, &mut [0])?);
        if self.ended.run_until_cancelled(self.orders.async_io(Interest::READABLE, read)).await.is_some() {
            warn!("The grammar parent has died. It is started again for the next mask");
        }
        self.ended.cancel();
        kill(group).await;
    }
}

/// Gives the socket for orders, and the process group.
fn spawn() -> io::Result<(UnixStream, Pid)> {
    let (local, remote) = socket_pair()?;
    // Unlike its path, this is the same program even after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("shardline").arg(PARENT_ARGUMENT).process_group(0);
    // It needs no secret, and a panic's message could quote a user's text.
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
    let spawned = command.stdin(remote).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    Ok((local, Pid::from_child(&spawned)))
}

/// Our end, and the other process's.
pub fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (local, remote) = std::os::unix::net::UnixStream::pair()?;
    local.set_nonblocking(true)?;
    Ok((UnixStream::from_std(local)?, remote.into()))
}

/// The launcher is a subreaper, so the children of a dead parent are its own.
async fn kill(group: Pid) {
    let _ = process::kill_process_group(group, Signal::KILL);
    let reap = move || {
        while let Ok(_) | Err(rustix::io::Errno::INTR) = process::waitpgid(group, WaitOptions::empty()) {}
    };
    let _ = timeout(SILENCE, tokio::task::spawn_blocking(reap)).await;
}
