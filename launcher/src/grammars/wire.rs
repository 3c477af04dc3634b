//! What the launcher and a grammar's process say to each other, over a socket pair.
//!
//! Each frame begins with a [`Header`]. The launcher asks one question at a time. Until the process has replied it may
//! ask for memory and report its processor time, and after each of those it waits for one byte.

use crate::text::{SpecialIds, schema::ArgumentTypes, specification::Width};
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub const HEADER_BYTES: usize = 9;
/// A longer question follows its header only once the process has memory for it, and says [`Kind::Ready`].
pub const SHORT_QUESTION_BYTES: usize = 4096;
/// The processor time between two [`Kind::Tick`]s.
pub const TICK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Kind {
    /// From the launcher: a `Specification`, and then one [`Question`] after another.
    Question,
    /// The process wants so many bytes in all, and waits.
    Grow,
    /// The process has used another [`TICK`] of processor time, and waits.
    Tick,
    /// The process needs no more than so many bytes.
    Shrink,
    Ready,
    /// No process could be forked. The amount is the error's number.
    Unforked,
    /// A reply of so many bytes: masks, or JSON.
    Reply,
    /// A `Flaw`, as JSON.
    Flaw,
    /// The reason why llguidance cannot go on, as text.
    Failure,
}

pub struct Header {
    pub kind: Kind,
    pub amount: usize,
}

impl Header {
    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let mut bytes = [self.kind as u8; HEADER_BYTES];
        bytes[1..].copy_from_slice(&(self.amount as u64).to_le_bytes());
        bytes
    }

    pub fn decode([kind, amount @ ..]: [u8; HEADER_BYTES]) -> Option<Self> {
        use Kind::*;
        let kinds = [Question, Grow, Tick, Shrink, Ready, Unforked, Reply, Flaw, Failure];
        let kind = kinds.into_iter().find(|known| *known as u8 == kind)?;
        Some(Self { kind, amount: u64::from_le_bytes(amount) as usize })
    }
}

pub fn frame(kind: Kind, payload: &[u8]) -> Vec<u8> {
    [&Header { kind, amount: payload.len() }.encode(), payload].concat()
}

pub fn json(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("a message's keys are strings")
}

/// The first frame to the grammar parent. The second has the tokens' spellings, each after its length.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub special_ids: SpecialIds,
    pub end_ids: Vec<u32>,
    pub slices: usize,
}

/// The grammar parent's one reply: its resident bytes, or why there can be no grammars.
pub type Started = Result<usize, String>;

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Writes the rules. The reply is [`Written`].
    Write(Width),
    /// Compiles the rules. The reply is the first mask.
    Compile,
    /// The reply is the mask that follows these further tokens of an answer.
    Advance { answer: usize, tokens: Vec<u32> },
    /// The reply is the masks after the first so many draft tokens, end to end. No mask is begun after `within`.
    Drafts { answer: usize, tokens: Vec<u32>, within: Duration },
    /// The reply is why a call's arguments, or else the answer, do not fit their schema, or null.
    Validate { function: Option<String>, json: String },
}

#[derive(Serialize, Deserialize)]
pub struct Written {
    pub has_fallback: bool,
    pub argument_types: Vec<ArgumentTypes>,
}
