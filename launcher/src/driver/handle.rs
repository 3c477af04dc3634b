//! How the rest of the launcher speaks to the driver's task.

use super::{BrokenLink, Client, Conditioning, Links, SequenceSampling, Times, questions::Shards};
use crate::{
    grammars::Guide,
    scheduler::{Event, Refusal, Request, SequenceId},
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};

const SAVING_PATIENCE: Duration = Duration::from_secs(10);

pub(super) enum Command {
    Submit {
        id: SequenceId,
        request: Request,
        client: Box<Client>,
        verdict: oneshot::Sender<Result<(), Rejection>>,
    },
    Cancel(SequenceId),
    Attach(Links, oneshot::Sender<BrokenLink>),
    Detach(oneshot::Sender<bool>),
    NoteProgress,
    SavePrefixes(oneshot::Sender<()>),
    Close(String),
}

/// The server is ending, for this reason.
#[derive(Clone)]
pub struct Closed(pub String);

pub enum Rejection {
    Refused(Refusal),
    Closed(Closed),
}

pub(super) fn gone() -> Closed {
    Closed("the scheduler has stopped".into())
}

#[derive(Clone)]
pub struct Handle {
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(super) shards: watch::Receiver<Shards>,
}

/// One sequence's events. Dropping it cancels the sequence.
pub struct Events {
    id: SequenceId,
    events: mpsc::UnboundedReceiver<Result<Event, Closed>>,
    driver: Handle,
}

impl Events {
    pub async fn next(&mut self) -> Result<Event, Closed> {
        self.events.recv().await.unwrap_or_else(|| Err(gone()))
    }

    pub fn cancel(&self) {
        self.driver.send(Command::Cancel(self.id));
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Handle {
    /// Queues a sequence. A `guide` goes with the request's `mask`.
    pub async fn submit(
        &self,
        request: Request,
        sampling: Box<dyn SequenceSampling>,
        conditioning: Conditioning,
        guide: Option<Guide>,
        times: Arc<Times>,
    ) -> Result<Events, Rejection> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (sender, events) = mpsc::unbounded_channel();
        let (verdict, answer) = oneshot::channel();
        // Made first, so that a caller who leaves while waiting for the verdict cancels too.
        let events = Events { id: NEXT_ID.fetch_add(1, Relaxed), events, driver: self.clone() };
        self.send(Command::Submit {
            id: events.id,
            request,
            client: Box::new(Client {
                sampling,
                conditioning,
                guide,
                times,
                last_token: None,
                events: sender,
            }),
            verdict,
        });
        answer.await.map_err(|_| Rejection::Closed(gone()))??;
        Ok(events)
    }

    /// Starts sending steps to these shards. The result says when a link to them breaks.
    pub fn attach(&self, links: Links) -> oneshot::Receiver<BrokenLink> {
        let (sender, broken) = oneshot::channel();
        self.send(Command::Attach(links, sender));
        broken
    }

    /// The shards are dead. Returns whether any request made progress while they lived.
    pub async fn detach(&self) -> bool {
        let (sender, progressed) = oneshot::channel();
        self.send(Command::Detach(sender));
        progressed.await.unwrap_or(false)
    }

    /// Waits until the prefix cache is on the disk, if it is kept there, but not for long.
    pub async fn save_prefixes(&self) {
        let (sender, saved) = oneshot::channel();
        self.send(Command::SavePrefixes(sender));
        let _ = timeout(SAVING_PATIENCE, saved).await;
    }

    /// Ends every open request with this reason, and refuses new ones.
    pub fn close(&self, reason: String) {
        self.send(Command::Close(reason));
    }

    pub(super) fn send(&self, command: Command) {
        // The supervisor watches the driver's task, and reports its end.
        let _ = self.commands.send(command);
    }
}
