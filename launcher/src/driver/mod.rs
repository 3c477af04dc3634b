//! The task that owns the scheduler: it sends the planned steps to the shards, and each sequence's
//! events to whoever asked for it. It outlives restarts of the shards.

mod conditioning;
mod handle;
mod links;
mod masks;
mod meter;
mod questions;
mod transfers;
mod wire;

use crate::{
    grammars::Guide,
    observe::{model_label::ModelLabel, traces::StepSpan},
    proto::shard,
    scheduler::{Event, Limits, Outcome, Part, Request, Scheduler, SequenceId, Step},
    status::{Blocks, SharedStatus},
};
pub use conditioning::{Adapter, Conditioning, Image, PlacedImage};
use futures_util::future::BoxFuture;
use handle::Command;
pub use handle::{Closed, Events, Handle, Rejection};
pub use links::{BrokenLink, Links};
use links::{Heard, InFlight};
use masks::{Masks, Runs};
use meter::Meter;
pub use meter::Times;
use questions::Shards;
pub use questions::Unanswered;
use std::{
    collections::HashMap,
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
    time::{Sleep, sleep},
};
use transfers::Transfers;
pub use wire::{pools, rotary_limit, speculation};

/// How one sequence samples. The driver passes this on to the shards, and knows none of its parameters.
pub trait SequenceSampling: Send + Sync {
    /// The message that goes with each admission of the sequence.
    fn message(&self, prompt_len: u32) -> shard::Sampling;

    /// The size of that message, counted in tokens that would take as much of a shard's memory.
    fn size_in_tokens(&self) -> usize;
}

/// What the driver keeps for one open sequence.
struct Client {
    sampling: Box<dyn SequenceSampling>,
    conditioning: Conditioning,
    /// Present under a grammar.
    guide: Option<Guide>,
    times: Arc<Times>,
    last_token: Option<Instant>,
    /// The queue is bounded by the sequence's length, so a client that stops reading stalls nobody.
    events: mpsc::UnboundedSender<Result<Event, Closed>>,
}

/// How long a request that finds offloaded shards idle waits for others to batch with.
/// It is short beside a step that reads offloaded weights, and long enough for a burst of requests to arrive.
const GATHERING: Duration = Duration::from_millis(100);

pub fn spawn(limits: Limits, status: SharedStatus) -> (Handle, JoinHandle<()>) {
    let (sender, commands) = mpsc::unbounded_channel();
    let (shards, watched) = watch::channel(Shards::Restarting);
    let driver = Driver {
        shards,
        meter: Meter::new(&limits),
        masks: Masks::default(),
        draft_masks: None,
        transfers: Transfers::default(),
        awaiting_saves: Vec::new(),
        gathers: limits.offloaded,
        gathering: None,
        scheduler: Scheduler::new(limits),
        clients: HashMap::new(),
        links: None,
        on_broken: None,
        progressed: false,
        closed: None,
        status,
    };
    (
        Handle { commands: sender, shards: watched },
        tokio::spawn(ModelLabel::current().during(driver.run(commands))),
    )
}

struct Driver {
    scheduler: Scheduler,
    clients: HashMap<SequenceId, Box<Client>>,
    links: Option<Links>,
    /// Whom questions go to.
    shards: watch::Sender<Shards>,
    /// Present while the links work.
    on_broken: Option<oneshot::Sender<BrokenLink>>,
    progressed: bool,
    closed: Option<Closed>,
    masks: Masks,
    /// Present while the step in flight waits for the masks after its draft tokens.
    draft_masks: Option<BoxFuture<'static, Runs>>,
    transfers: Transfers,
    /// Dropping one of these tells its caller that nothing is left to save.
    awaiting_saves: Vec<oneshot::Sender<()>>,
    /// Whether a request that finds the shards idle waits for company, and until when it does.
    gathers: bool,
    gathering: Option<Pin<Box<Sleep>>>,
    meter: Meter,
    status: SharedStatus,
}

impl Driver {
    async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        loop {
            self.send_steps();
            while self.send_masks() {
                self.send_steps();
            }
            self.start_transfers();
            self.publish();
            let links = self.links.as_mut().filter(|_| self.on_broken.is_some());
            // An arm whose future is absent gives `None`, which does not match its pattern, and so is left out.
            tokio::select! {
                command = commands.recv() => match command {
                    Some(command) => self.obey(command),
                    None => return self.meter.publish_no_cache(),
                },
                Some((transfer, done)) = self.transfers.next() => self.scheduler.transferred(transfer, &done),
                Some(()) = async { self.gathering.as_mut()?.await; Some(()) } => self.gathering = None,
                done = self.masks.next() => if let Some(done) = done {
                    self.allow(done);
                },
                Some(runs) = async { Some(self.draft_masks.as_mut()?.await) } => self.send_draft_masks(runs),
                Some(heard) = async { Some(links?.hear().await) } => match heard {
                    Ok(Heard::Drafts(drafts)) => self.start_draft_masks(drafts),
                    Ok(Heard::Answer(flight, outcomes)) => self.record(*flight, outcomes),
                    Err(broken) => self.report_broken(broken),
                },
            }
            // Whatever has arrived together is planned together, and no cancellation misses a step.
            while let Ok(command) = commands.try_recv() {
                self.obey(command);
            }
            while let Some(done) = self.masks.try_next() {
                self.allow(done);
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit { id, request, client, verdict } => {
                let _ = verdict.send(self.submit(id, request, client));
            }
            Command::Cancel(id) => {
                if self.clients.remove(&id).is_some() {
                    self.scheduler.cancel(id);
                }
            }
            Command::Attach(links, on_broken) => {
                self.announce(Shards::Serving(links.clients.clone()));
                self.links = Some(links);
                self.on_broken = Some(on_broken);
            }
            Command::Detach(answer) => {
                self.detach();
                let _ = answer.send(std::mem::take(&mut self.progressed));
            }
            Command::NoteProgress => self.progressed = true,
            Command::SavePrefixes(saved) => self.awaiting_saves.push(saved),
            Command::Close(reason) => self.close(reason),
        }
    }

    fn announce(&self, shards: Shards) {
        self.shards.send_replace(self.closed.clone().map_or(shards, Shards::Closed));
    }

    fn submit(&mut self, id: SequenceId, request: Request, client: Box<Client>) -> Result<(), Rejection> {
        if let Some(closed) = &self.closed {
            return Err(Rejection::Closed(closed.clone()));
        }
        let settings_size = client.sampling.size_in_tokens() + client.conditioning.size_in_tokens();
        self.scheduler.submit(id, request, settings_size).map_err(Rejection::Refused)?;
        if self.gathers && self.clients.is_empty() {
            self.gathering = Some(Box::pin(sleep(GATHERING)));
        }
        self.clients.insert(id, client);
        Ok(())
    }

    /// Tells the supervisor, and sends no more steps until it has attached new shards.
    fn report_broken(&mut self, broken: BrokenLink) {
        if let Some(supervisor) = self.on_broken.take() {
            let _ = supervisor.send(broken);
        }
    }

    /// Gives up the steps in flight. Their sequences are computed again on the next shards.
    fn detach(&mut self) {
        (self.on_broken, self.draft_masks) = (None, None);
        self.announce(Shards::Restarting);
        let lost = self.links.take().map_or_else(Vec::new, Links::into_lost_steps);
        for flight in &lost {
            meter::lost(&flight.step);
            self.trace(flight, false);
        }
        self.transfers.abandon().for_each(|transfer| self.scheduler.transferred(transfer, &[]));
        let failed = self.scheduler.restart(lost.into_iter().map(|flight| flight.step).collect());
        self.deliver(failed);
    }

    fn close(&mut self, reason: String) {
        let closed = self.closed.get_or_insert(Closed(reason));
        for (id, client) in self.clients.drain() {
            self.scheduler.cancel(id);
            let _ = client.events.send(Err(closed.clone()));
        }
        self.shards.send_replace(Shards::Closed(closed.clone()));
    }

    /// Sends every step that the scheduler can plan now.
    fn send_steps(&mut self) {
        if self.on_broken.is_none() || self.gathering.is_some() {
            return;
        }
        let mut began = Instant::now();
        while let Some(step) = self.scheduler.plan() {
            meter::planned(&step, began);
            began = Instant::now();
            self.send_step(step);
        }
    }

    fn start_transfers(&mut self) {
        let usable = self.on_broken.is_some() && self.scheduler.keeps_prefixes_on_disk();
        let Some(links) = self.links.as_ref().filter(|_| usable) else { return self.awaiting_saves.clear() };
        while let Some(transfer) = self.scheduler.next_transfer() {
            self.transfers.start(transfer, links.clients.clone());
        }
        if self.transfers.is_empty() && !links.is_busy() {
            self.awaiting_saves.clear();
        }
    }

    fn send_step(&mut self, step: Step) {
        let mut entries = Vec::with_capacity(step.entries.len());
        let mut is_traced = false;
        for entry in &step.entries {
            let client = &self.clients[&entry.sequence];
            if entry.admission.is_some() {
                client.times.note_start(entry.positions.start);
            }
            is_traced |= client.times.steps.get().is_some();
            entries.push(wire::entry(entry, client.sampling.as_ref(), &client.conditioning));
        }
        self.links.as_mut().expect("`on_broken` comes with links").send(step, entries, is_traced);
    }

    /// Sends the masks that a step waits for, once all are there or patience has run out. Returns whether
    /// it sent them.
    fn send_masks(&mut self) -> bool {
        let are_due = self.on_broken.is_some() && self.scheduler.masks_are_due();
        let Some(links) = self.links.as_mut().filter(|_| are_due) else {
            self.masks.stop_waiting();
            return false;
        };
        if !self.scheduler.has_all_masks() && self.masks.keep_waiting() {
            return false;
        }
        self.masks.stop_waiting();
        links.send_masks(|step| self.scheduler.settle_masks(step));
        true
    }

    fn start_draft_masks(&mut self, drafts: Vec<(u32, Vec<u32>)>) {
        let InFlight { step, sent, .. } = self.links.as_ref().expect("they have asked").oldest();
        // A sequence gets none if it has ended, or if its first mask was late.
        let guided = drafts.into_iter().filter_map(|(slot, tokens)| {
            let entry = step.entries.iter().find(|entry| entry.slot == slot && entry.sample)?;
            Some((slot, self.clients.get(&entry.sequence)?.guide.as_ref()?, tokens))
        });
        self.draft_masks = Some(self.masks.after_drafts(guided, sent.elapsed()));
    }

    fn send_draft_masks(&mut self, runs: Runs) {
        self.draft_masks = None;
        self.links.as_ref().expect("they have asked").send_draft_masks(runs);
    }

    /// Adds the step to the trace of each of its sequences that has one.
    fn trace(&self, InFlight { step, sent, timings, .. }: &InFlight, was_answered: bool) {
        for entry in &step.entries {
            if let Some(steps) = self.clients.get(&entry.sequence).and_then(|client| client.times.steps.get())
            {
                steps.record(&StepSpan {
                    method: meter::method(step),
                    number: step.number,
                    sequences: step.entries.len(),
                    tokens: entry.positions.len() + entry.lookahead.len(),
                    is_decoding: entry.part == Part::Decode,
                    sent: *sent,
                    timings: was_answered.then_some(timings),
                });
            }
        }
    }

    /// Gives the scheduler a step's outcomes, and the clients their tokens.
    fn record(&mut self, flight: InFlight, outcomes: Vec<Outcome>) {
        self.draft_masks = None;
        self.trace(&flight, true);
        let InFlight { step, sent, .. } = flight;
        let method = meter::method(&step);
        let answered = Instant::now();
        for (entry, outcome) in step.entries.iter().zip(&outcomes) {
            if let Some(client) = self.clients.get(&entry.sequence)
                && let Ok(produced) = outcome
            {
                client.times.note_drafts(produced.proposed, produced.accepted);
            }
        }
        self.scheduler.measure(&step, &outcomes, answered - self.meter.started(sent));
        let events = self.scheduler.record(step, outcomes);
        self.deliver(events);
        self.masks.last_step_took = self.meter.answered(method, sent, answered);
    }

    /// Gives the scheduler a mask that a grammar has worked out.
    fn allow(&mut self, (id, mask): masks::Done) {
        match mask {
            _ if !self.clients.contains_key(&id) => {}
            Ok(mask) => self.scheduler.allow(id, mask),
            Err(cause) => {
                self.scheduler.cancel(id);
                self.deliver(vec![(id, Event::Failed(format!("the grammar cannot go on: {cause}")))]);
            }
        }
    }

    /// Takes one sequence's events of one step. If it goes on under a grammar, starts on its next mask.
    fn start_mask(&mut self, events: &[(SequenceId, Event)]) {
        if let Some(&(id, Event::Token(_))) = events.last()
            && let Some(guide) = &self.clients[&id].guide
        {
            let tokens = events.iter().filter_map(|(_, event)| match event {
                Event::Token(token) => Some(token.id),
                _ => None,
            });
            self.masks.start(id, guide, tokens.collect());
        }
    }

    fn deliver(&mut self, events: Vec<(SequenceId, Event)>) {
        events.chunk_by(|one, next| one.0 == next.0).for_each(|own| self.start_mask(own));
        for (id, event) in events {
            self.progressed = true;
            let is_last = event.is_last();
            let client = self.clients.get_mut(&id).expect("only an open sequence has events");
            if matches!(event, Event::Token(_) | Event::Finished(Some(_), _)) {
                meter::token(&client.times, client.last_token.replace(Instant::now()));
            }
            // If the receiver has gone, its cancellation is on the way.
            let _ = client.events.send(Ok(event));
            if is_last {
                self.clients.remove(&id);
            }
        }
    }

    /// Updates the metrics and `/status`.
    fn publish(&mut self) {
        let counts = self.scheduler.counts();
        self.meter.publish(counts);
        // Nobody waits for these, so nobody is woken.
        self.status.send_if_modified(|status| {
            status.kv_blocks = Blocks { total: counts.blocks, in_use: counts.blocks_in_use };
            // Shards that wait for masks make no progress through no fault of theirs.
            let await_masks = self.scheduler.masks_are_due() || self.draft_masks.is_some();
            status.step_in_flight = self.links.as_ref().is_some_and(Links::is_busy) && !await_masks;
            false
        });
    }
}
