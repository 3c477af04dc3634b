//! The task that owns the scheduler: it sends the planned steps to the shards, and each sequence's
//! events to whoever asked for it. It outlives restarts of the shards.

mod links;
mod wire;

use crate::{
    proto::shard::Sampling,
    scheduler::{Event, Limits, Outcome, Refusal, Request, Scheduler, SequenceId, Step},
    status::{Blocks, SharedStatus},
    telemetry,
};
pub use links::{BrokenLink, Links};
use metrics::{counter, gauge, histogram};
use std::{
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
};
pub use wire::pools;

enum Command {
    Submit {
        id: SequenceId,
        request: Request,
        client: Client,
        verdict: oneshot::Sender<Result<(), Rejection>>,
    },
    Cancel(SequenceId),
    Attach(Links, oneshot::Sender<BrokenLink>),
    Detach(oneshot::Sender<bool>),
    Close(String),
}

/// The server is ending, for this reason.
#[derive(Clone)]
pub struct Closed(pub String);

pub enum Rejection {
    Refused(Refusal),
    Closed(Closed),
}

fn gone() -> Closed {
    Closed("the scheduler has stopped".into())
}

struct Client {
    sampling: Sampling,
    /// Bounded by the sequence's length, so a client that stops reading stalls nobody.
    events: mpsc::UnboundedSender<Result<Event, Closed>>,
}

#[derive(Clone)]
pub struct Handle(mpsc::UnboundedSender<Command>);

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
    pub async fn submit(&self, request: Request, sampling: Sampling) -> Result<Events, Rejection> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let ((sender, events), (verdict, answer)) = (mpsc::unbounded_channel(), oneshot::channel());
        // Made first, so that a caller who leaves while waiting for the verdict cancels too.
        let events = Events { id: NEXT_ID.fetch_add(1, Relaxed), events, driver: self.clone() };
        self.send(Command::Submit {
            id: events.id,
            request,
            client: Client { sampling, events: sender },
            verdict,
        });
        answer.await.unwrap_or_else(|_| Err(Rejection::Closed(gone()))).map(|()| events)
    }

    /// Starts sending steps to these shards. The result says when a link to them breaks.
    pub fn attach(&self, links: Links) -> oneshot::Receiver<BrokenLink> {
        let (sender, broken) = oneshot::channel();
        self.send(Command::Attach(links, sender));
        broken
    }

    /// The shards are dead. Returns whether any request got further while they lived.
    pub async fn detach(&self) -> bool {
        let (sender, progressed) = oneshot::channel();
        self.send(Command::Detach(sender));
        progressed.await.unwrap_or(false)
    }

    /// Ends every open request with this reason, and refuses new ones.
    pub fn close(&self, reason: String) {
        self.send(Command::Close(reason));
    }

    fn send(&self, command: Command) {
        // The supervisor watches the driver's task, and reports its end.
        let _ = self.0.send(command);
    }
}

pub fn spawn(limits: Limits, status: SharedStatus) -> (Handle, JoinHandle<()>) {
    let (sender, commands) = mpsc::unbounded_channel();
    let driver = Driver {
        scheduler: Scheduler::new(limits),
        clients: HashMap::new(),
        links: None,
        on_broken: None,
        progressed: false,
        closed: None,
        last_answer: Instant::now(),
        status,
    };
    (Handle(sender), tokio::spawn(driver.run(commands)))
}

struct Driver {
    scheduler: Scheduler,
    clients: HashMap<SequenceId, Client>,
    links: Option<Links>,
    /// Present while the links work.
    on_broken: Option<oneshot::Sender<BrokenLink>>,
    progressed: bool,
    closed: Option<Closed>,
    last_answer: Instant,
    status: SharedStatus,
}

impl Driver {
    async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        loop {
            self.send_steps();
            self.publish();
            let links = self.links.as_mut().filter(|_| self.on_broken.is_some());
            tokio::select! {
                command = commands.recv() => match command {
                    Some(command) => self.obey(command),
                    None => return,
                },
                Some(answer) = async { Some(links?.answered().await) } => match answer {
                    Ok((step, sent, outcomes)) => self.record(step, sent, outcomes),
                    Err(broken) => _ = self.on_broken.take().map(|supervisor| supervisor.send(broken)),
                },
            }
            // Whatever has arrived together is planned together, and no cancellation misses a step.
            while let Ok(command) = commands.try_recv() {
                self.obey(command);
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit { id, request, client, verdict } => {
                let accepted = match &self.closed {
                    Some(closed) => Err(Rejection::Closed(closed.clone())),
                    None => self.scheduler.submit(id, request).map_err(Rejection::Refused),
                };
                if accepted.is_ok() {
                    self.clients.insert(id, client);
                }
                let _ = verdict.send(accepted);
            }
            Command::Cancel(id) => {
                if self.clients.remove(&id).is_some() {
                    self.scheduler.cancel(id);
                }
            }
            Command::Attach(links, on_broken) => {
                (self.links, self.on_broken) = (Some(links), Some(on_broken))
            }
            Command::Detach(answer) => {
                self.on_broken = None;
                let lost = self.links.take().map_or_else(Vec::new, Links::into_lost_steps);
                let failed = self.scheduler.restart(lost);
                self.deliver(failed);
                let _ = answer.send(std::mem::take(&mut self.progressed));
            }
            Command::Close(reason) => {
                let closed = self.closed.get_or_insert(Closed(reason));
                for (id, client) in self.clients.drain() {
                    self.scheduler.cancel(id);
                    let _ = client.events.send(Err(closed.clone()));
                }
            }
        }
    }

    fn send_steps(&mut self) {
        let Some(links) = self.links.as_mut().filter(|_| self.on_broken.is_some()) else { return };
        while let Some(step) = self.scheduler.plan() {
            counter!("tgi_batch_inference_count", "method" => method(&step)).increment(1);
            let entries =
                step.entries.iter().map(|entry| wire::entry(entry, &self.clients[&entry.sequence].sampling));
            let entries = entries.collect();
            links.send(step, entries);
        }
    }

    fn record(&mut self, step: Step, sent: Instant, outcomes: Vec<Outcome>) {
        // A step starts when the one before it ends, not when it is sent.
        let started = sent.max(std::mem::replace(&mut self.last_answer, Instant::now()));
        histogram!("tgi_batch_inference_duration", "method" => method(&step)).record(started.elapsed());
        counter!("tgi_batch_inference_success", "method" => method(&step)).increment(1);
        let events = self.scheduler.record(step, outcomes);
        self.deliver(events);
    }

    fn deliver(&mut self, events: Vec<(SequenceId, Event)>) {
        for (id, event) in events {
            self.progressed = true;
            let is_last = event.is_last();
            // If the receiver has gone, its cancellation is on the way.
            let _ = self.clients[&id].events.send(Ok(event));
            if is_last {
                self.clients.remove(&id);
            }
        }
    }

    fn publish(&self) {
        let counts = self.scheduler.counts();
        gauge!("tgi_queue_size").set(counts.waiting as f64);
        gauge!("tgi_batch_current_size").set(counts.running as f64);
        gauge!(telemetry::BLOCKS).set(counts.blocks as f64);
        gauge!(telemetry::BLOCKS_IN_USE).set(counts.blocks_in_use as f64);
        counter!(telemetry::CHUNKS).absolute(counts.chunks);
        counter!(telemetry::PREEMPTIONS).absolute(counts.preemptions);
        // Nobody waits for these, so nobody is woken.
        self.status.send_if_modified(|status| {
            status.kv_blocks = Blocks { total: counts.blocks, in_use: counts.blocks_in_use };
            status.step_in_flight = self.links.as_ref().is_some_and(Links::is_busy);
            false
        });
    }
}

fn method(step: &Step) -> &'static str {
    if step.is_prefill() { "prefill" } else { "decode" }
}
