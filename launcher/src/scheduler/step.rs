//! What goes into the scheduler, and what comes out.

use super::{lookahead::Lookahead, pool::BlockId, prefix::Salt, two_way::TwoWayRuns};
use std::{ops::Range, sync::Arc};

/// Ids rise in the order of arrival.
pub type SequenceId = u64;

/// The tokens that may come next, as `Entry.allowed` of the shard protocol has them.
pub type Mask = Arc<[u8]>;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// Salts enter the keys of the prefix cache, beside the tokens.
    pub salts: Vec<Salt>,
    /// It may be 0, to score or embed the prompt only.
    pub max_new_tokens: usize,
    pub end_ids: Vec<u32>,
    pub score_prompt: bool,
    /// Under a grammar: the first token's mask. `Scheduler::allow` takes each later one.
    pub mask: Option<Mask>,
    /// The salt of its LoRA adapter, which also tells one adapter from another.
    pub adapter: Option<Salt>,
    pub two_way: TwoWayRuns,
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    Overloaded,
    /// The prompt is empty, or the sequence could not fit even alone.
    Impossible,
}

#[derive(Debug)]
pub struct Step {
    /// Steps count from 1 after each restart.
    pub number: u64,
    pub entries: Vec<Entry>,
    /// The shards may forget what these held before the step.
    pub freed_slots: Vec<u32>,
}

impl Step {
    pub fn is_prefill(&self) -> bool {
        self.entries.iter().any(|entry| entry.part != Part::Decode)
    }
}

/// One sequence's work in a step.
#[derive(Debug)]
pub struct Entry {
    pub sequence: SequenceId,
    pub slot: u32,
    pub admission: Option<Admission>,
    /// The blocks to append to the sequence's block tables: a list for each pool, or no list at all.
    pub new_blocks: Vec<Vec<BlockId>>,
    /// Blocks of the recurrent pool that the state is copied from before the step, and to after it.
    pub restore: Option<BlockId>,
    pub save: Option<BlockId>,
    /// The positions to compute. The last may be that of a token which the step before is still sampling. There
    /// are none if the entry samples from the logits that were kept when its mask was late.
    pub positions: Range<usize>,
    /// What the step may compute after `positions`.
    pub lookahead: Lookahead,
    pub sample: bool,
    pub mask: Option<Mask>,
    /// Whether the step was planned before the mask was known. See `Scheduler::settle_masks`.
    pub mask_follows: bool,
    pub part: Part,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    /// A chunk of the prefill: some of the tokens known at admission, with more to come.
    Chunk,
    /// The chunk that ends the prefill.
    LastChunk,
    Decode,
}

#[derive(Debug)]
pub struct Admission {
    pub tokens: Vec<u32>,
    /// The positions that still lack a log-probability.
    pub scored: Range<usize>,
    pub prompt_len: usize,
    /// See `Admission.rotary_length` in `shard.proto`.
    pub rotary_length: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Token {
    pub id: u32,
    pub logprob: Option<f32>,
    pub top: Vec<(u32, f32)>,
}

/// An entry's result, or why its sequence failed.
pub type Outcome = Result<Produced, String>;

#[derive(Debug, Default)]
pub struct Produced {
    pub scored: Vec<Token>,
    pub sampled: Vec<Token>,
    pub pooled: Vec<f32>,
    /// Of draft tokens. See `Outcome` in `shard.proto`.
    pub proposed: usize,
    pub accepted: usize,
    pub rejected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Length,
    EndToken,
}

#[derive(Debug, PartialEq)]
pub enum Event {
    /// The prompt's tokens from the second on, in order and before anything else.
    Scored(Vec<Token>),
    /// The result of an embedding model or a reranker.
    Pooled(Vec<f32>),
    Token(Token),
    /// The end comes with the last token, unless none was asked for.
    Finished(Option<Token>, End),
    Failed(String),
}

impl Event {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Finished(..) | Self::Failed(_))
    }
}
