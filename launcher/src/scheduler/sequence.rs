//! A sequence is its known tokens and how many of them are computed. A first prefill, a further chunk,
//! decoding, and coming back from a preemption or a restart all just narrow that gap.

use super::{
    blocks::Tables,
    step::{Admission, End, Entry, Event, Mask, Part, Produced, Request, SequenceId},
};
use std::{cmp::Ordering, ops::Range};

pub struct Sequence {
    pub id: SequenceId,
    pub tokens: Vec<u32>,
    prompt_len: usize,
    most_tokens: usize,
    end_ids: Vec<u32>,
    unscored: Range<usize>,
    pub suspicion: Option<Suspicion>,
    pub is_guided: bool,
    /// For the token after `tokens`. It stays until that token is known, through a restart too.
    pub mask: Option<Mask>,
}

/// The shards died while computing these positions, and the sequence has not got past them since.
pub struct Suspicion {
    positions: Range<usize>,
    crashes: u32,
    crashes_alone: u32,
}

impl Sequence {
    pub fn new(id: SequenceId, request: Request) -> Self {
        let prompt_len = request.prompt.len();
        Self {
            id,
            tokens: request.prompt,
            prompt_len,
            most_tokens: prompt_len + request.max_new_tokens,
            end_ids: request.end_ids,
            unscored: if request.score_prompt { 1..prompt_len } else { 0..0 },
            suspicion: None,
            is_guided: request.mask.is_some(),
            mask: request.mask,
        }
    }

    /// One crash is usually chance. After two, the sequence runs alone until it has got past the place.
    pub fn is_quarantined(&self) -> bool {
        self.suspicion.as_ref().is_some_and(|suspicion| suspicion.crashes >= 2)
    }

    /// Notes a crash, and returns whether this sequence is now known to be the cause.
    pub fn blame(&mut self, positions: Range<usize>, alone: bool) -> bool {
        let same_place =
            |old: &Suspicion| old.positions.start < positions.end && positions.start < old.positions.end;
        let (crashes, crashes_alone) =
            self.suspicion.take().filter(same_place).map_or((0, 0), |old| (old.crashes, old.crashes_alone));
        let crashes_alone = crashes_alone + u32::from(alone);
        self.suspicion = Some(Suspicion { positions, crashes: crashes + 1, crashes_alone });
        crashes_alone >= 2
    }

    fn generates(&self) -> bool {
        self.most_tokens > self.prompt_len
    }
}

/// A sequence that holds a slot and blocks.
pub struct Running {
    pub sequence: Sequence,
    pub slot: u32,
    pub tables: Tables,
    /// How much of each table the shards have been told.
    sent: Vec<usize>,
    admitted_len: usize,
    /// Tokens computed, or in a step that is in flight.
    planned: usize,
    /// Tokens that steps in flight will sample.
    pending: usize,
    pub last_step: u64,
}

impl Running {
    pub fn new(sequence: Sequence, slot: u32, tables: Tables) -> Self {
        let (sent, admitted_len) = (vec![0; tables.len()], sequence.tokens.len());
        Self { sequence, slot, tables, sent, admitted_len, planned: 0, pending: 0, last_step: 0 }
    }

    /// The next positions to compute, at most `budget` of them.
    pub fn next_positions(&self, budget: usize) -> Range<usize> {
        let length = self.sequence.tokens.len() + self.pending;
        // The last token that may be sampled is never computed.
        let complete = self.sequence.generates() && length == self.sequence.most_tokens;
        let lacks_mask = self.sequence.is_guided && (self.pending > 0 || self.sequence.mask.is_none());
        self.planned..if complete || lacks_mask { self.planned } else { length.min(self.planned + budget) }
    }

    /// The tables must already hold the positions.
    pub fn plan(&mut self, positions: Range<usize>, step: u64) -> Entry {
        let sequence = &self.sequence;
        let sample = sequence.generates() && positions.end == sequence.tokens.len() + self.pending;
        let admission = (self.planned == 0)
            .then(|| Admission { tokens: sequence.tokens.clone(), scored: sequence.unscored.clone() });
        let mut new_blocks = Tables::new();
        if self.tables.iter().zip(&self.sent).any(|(table, &sent)| table.len() > sent) {
            new_blocks
                .extend(self.tables.iter().zip(&self.sent).map(|(table, &sent)| table[sent..].to_vec()));
            self.sent = self.tables.iter().map(Vec::len).collect();
        }
        (self.planned, self.last_step) = (positions.end, step);
        self.pending += usize::from(sample);
        let part = match positions.end.cmp(&self.admitted_len) {
            Ordering::Less => Part::Chunk,
            Ordering::Equal => Part::LastChunk,
            Ordering::Greater => Part::Decode,
        };
        let mask = sequence.mask.clone().filter(|_| sample);
        Entry { sequence: sequence.id, slot: self.slot, admission, new_blocks, positions, sample, mask, part }
    }

    pub fn record(&mut self, entry: &Entry, produced: Produced) -> Vec<Event> {
        if produced.sampled.len() != usize::from(entry.sample) {
            return vec![Event::Failed(format!("a step returned {} tokens", produced.sampled.len()))];
        }
        let sequence = &mut self.sequence;
        sequence.suspicion.take_if(|suspicion| entry.positions.end >= suspicion.positions.end);
        let mut events = Vec::new();
        if !produced.scored.is_empty() {
            sequence.unscored.start += produced.scored.len();
            events.push(Event::Scored(produced.scored));
        }
        for token in produced.sampled {
            self.pending -= 1;
            sequence.tokens.push(token.id);
            sequence.mask = None;
            events.push(if sequence.tokens.len() == sequence.most_tokens {
                Event::Finished(Some(token), End::Length)
            } else if sequence.end_ids.contains(&token.id) {
                Event::Finished(Some(token), End::EndToken)
            } else {
                Event::Token(token)
            });
        }
        if !sequence.generates() && entry.positions.end == sequence.prompt_len {
            events.push(Event::Finished(None, End::Length));
        }
        events
    }
}
