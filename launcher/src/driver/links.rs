//! The open `Prefill` and `Decode` streams to one generation of shards.

use super::{masks::Runs, wire};
use crate::{
    proto::shard::{self, shard_client::ShardClient},
    scheduler::{Outcome, Step},
};
use std::{collections::VecDeque, time::Instant};
use tokio::{sync::mpsc, task::JoinSet};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;

/// A rank's stream ended, or its answer made no sense.
pub struct BrokenLink {
    pub rank: u32,
    pub cause: String,
}

type Reply = (u32, Result<shard::StepResult, String>);

pub struct InFlight {
    pub step: Step,
    pub sent: Instant,
    /// By rank, if the step was timed.
    pub timings: Vec<(u32, shard::Timing)>,
    answer: Option<shard::StepResult>,
    awaits_masks: bool,
    /// Every rank asks for the masks after the step's draft tokens, and the first to do so is heard.
    has_asked: bool,
    ranks_left: usize,
}

/// What the ranks say of the oldest step in flight.
pub enum Heard {
    /// Its draft tokens under a grammar, by slot. The step waits for [`Links::send_draft_masks`].
    Drafts(Vec<(u32, Vec<u32>)>),
    Answer(Box<InFlight>, Vec<Outcome>),
}

/// Dropping this closes the streams, so nothing from an old generation can arrive.
pub struct Links {
    generation: u32,
    pub(super) clients: Vec<ShardClient<Channel>>,
    prefills: Vec<mpsc::UnboundedSender<shard::Step>>,
    decodes: Vec<mpsc::UnboundedSender<shard::Step>>,
    replies: mpsc::UnboundedReceiver<Reply>,
    in_flight: VecDeque<InFlight>,
    _streams: JoinSet<()>,
}

impl Links {
    pub fn open(generation: u32, clients: Vec<ShardClient<Channel>>) -> Self {
        let (reply_sender, replies) = mpsc::unbounded_channel();
        let mut streams = JoinSet::new();
        let mut open_all = |is_prefill| {
            let open = |(rank, client): (u32, &ShardClient<Channel>)| {
                let (sender, steps) = mpsc::unbounded_channel();
                streams.spawn(stream(rank, client.clone(), is_prefill, steps, reply_sender.clone()));
                sender
            };
            (0..).zip(&clients).map(open).collect()
        };
        let (prefills, decodes) = (open_all(true), open_all(false));
        Self {
            generation,
            clients,
            prefills,
            decodes,
            replies,
            in_flight: VecDeque::new(),
            _streams: streams,
        }
    }

    pub fn send(&mut self, step: Step, entries: Vec<shard::Entry>, timed: bool) {
        let (number, freed_slots) = (step.number, step.freed_slots.clone());
        let message = shard::Step {
            generation: self.generation,
            number,
            entries,
            freed_slots,
            timed,
            ..Default::default()
        };
        self.broadcast(&step, message);
        self.in_flight.push_back(InFlight {
            awaits_masks: step.entries.iter().any(|entry| entry.mask_follows),
            has_asked: false,
            step,
            sent: Instant::now(),
            timings: Vec::new(),
            answer: None,
            ranks_left: self.prefills.len(),
        });
    }

    /// Sends the masks that the oldest step in flight waits for, once `settle` has put them into its entries.
    pub fn send_masks(&mut self, settle: impl FnOnce(&mut Step)) {
        settle(&mut self.in_flight[0].step);
        self.in_flight[0].awaits_masks = false;
        let step = &self.in_flight[0].step;
        let masks = Some(wire::masks(step));
        let message =
            shard::Step { generation: self.generation, number: step.number, masks, ..Default::default() };
        self.broadcast(step, message);
    }

    pub fn send_draft_masks(&self, runs: Runs) {
        let (step, draft_masks) = (&self.oldest().step, Some(wire::draft_masks(runs)));
        let message = shard::Step {
            generation: self.generation,
            number: step.number,
            draft_masks,
            ..Default::default()
        };
        self.broadcast(step, message);
    }

    pub fn oldest(&self) -> &InFlight {
        &self.in_flight[0]
    }

    fn broadcast(&self, step: &Step, message: shard::Step) {
        let streams = if step.is_prefill() { &self.prefills } else { &self.decodes };
        for (stream, message) in streams.iter().zip(std::iter::repeat_n(message, streams.len())) {
            // A stream that has ended has already said why.
            let _ = stream.send(message);
        }
    }

    /// A step's answer is given once every rank has sent it. Safe to cancel.
    pub async fn hear(&mut self) -> Result<Heard, BrokenLink> {
        loop {
            if let Some(mut done) = self.in_flight.pop_front_if(|oldest| oldest.ranks_left == 0) {
                let outcomes =
                    done.answer.take().into_iter().flat_map(|answer| answer.outcomes).map(wire::outcome);
                return Ok(Heard::Answer(Box::new(done), outcomes.collect()));
            }
            let (rank, reply) =
                self.replies.recv().await.unwrap_or((0, Err("its streams are closed".into())));
            let broken = |cause| BrokenLink { rank, cause };
            let reply = reply.map_err(broken)?;
            if reply.drafts.is_empty() {
                self.note(rank, reply).map_err(broken)?;
            } else if self.note_question(reply.number).map_err(broken)? {
                return Ok(Heard::Drafts(
                    reply.drafts.into_iter().map(|(slot, own)| (slot, own.tokens)).collect(),
                ));
            }
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub fn into_lost_steps(self) -> Vec<InFlight> {
        self.in_flight.into()
    }

    /// Returns whether this is the first rank to ask. A step with draft tokens is the only one in flight.
    fn note_question(&mut self, number: u64) -> Result<bool, String> {
        let flight = self.in_flight.front_mut().filter(|flight| flight.step.number == number);
        let flight = flight.ok_or("it asked for the masks of a step that is not running")?;
        Ok(!std::mem::replace(&mut flight.has_asked, true))
    }

    fn note(&mut self, rank: u32, answer: shard::StepResult) -> Result<(), String> {
        let awaited = |flight: &&mut InFlight| {
            (flight.step.number, flight.step.entries.len()) == (answer.number, answer.outcomes.len())
        };
        let flight = self.in_flight.iter_mut().find(awaited).ok_or("it answered a step that was not sent")?;
        if flight.awaits_masks {
            return Err("it answered a step before it had the step's masks".into());
        }
        // Each rank feeds its own sample to the next step, so a disagreement would corrupt the answer.
        if flight.answer.as_ref().is_some_and(|first| !sampled(first).eq(sampled(&answer))) {
            return Err("it sampled other tokens than another rank did".into());
        }
        flight.timings.extend(answer.timing.map(|timing| (rank, timing)));
        flight.answer.get_or_insert(answer);
        flight.ranks_left -= 1;
        Ok(())
    }
}

fn sampled(answer: &shard::StepResult) -> impl Iterator<Item = u32> {
    answer.outcomes.iter().flat_map(|outcome| &outcome.tokens).map(|token| token.id)
}

async fn stream(
    rank: u32,
    mut client: ShardClient<Channel>,
    is_prefill: bool,
    steps: mpsc::UnboundedReceiver<shard::Step>,
    replies: mpsc::UnboundedSender<Reply>,
) {
    let steps = UnboundedReceiverStream::new(steps);
    let forward = async {
        let call = if is_prefill { client.prefill(steps).await } else { client.decode(steps).await };
        let mut answers = call?.into_inner();
        while let Some(answer) = answers.message().await? {
            let _ = replies.send((rank, Ok(answer)));
        }
        Ok::<_, tonic::Status>(())
    };
    let cause =
        forward.await.map_or_else(|status| status.message().into(), |()| "it closed its stream".into());
    let _ = replies.send((rank, Err(cause)));
}
