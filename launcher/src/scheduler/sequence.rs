//! A sequence is its known tokens and how many of them are computed. A first prefill, a further chunk,
//! decoding, and coming back from a preemption or a restart all just narrow that gap.

use super::{
    Limits,
    blocks::{Holding, Pools},
    ngram::NgramProposer,
    prefix::{Key, Prefixes},
    rotary::RotaryLimit,
    snapshots::Snapshots,
    step::{Admission, End, Entry, Event, Mask, Part, Produced, Request, SequenceId},
};
use std::{cmp::Ordering, ops::Range};

pub struct Sequence {
    pub id: SequenceId,
    pub tokens: Vec<u32>,
    prompt_len: usize,
    max_tokens: usize,
    end_ids: Vec<u32>,
    settings_size: usize,
    unscored: Range<usize>,
    pub suspicion: Option<Suspicion>,
    is_guided: bool,
    /// For the token after `tokens`. It stays until that token is known, through a restart too.
    pub mask: Option<Mask>,
    prefixes: Prefixes,
    proposer: Option<NgramProposer>,
    rotary: Option<RotaryLimit>,
}

/// The shards died while computing these positions, and the sequence has not got past them since.
pub struct Suspicion {
    positions: Range<usize>,
    crashes: u32,
    crashes_alone: u32,
}

impl Sequence {
    /// `block_tokens` is given if blocks are shared.
    pub fn new(
        id: SequenceId,
        request: Request,
        settings_size: usize,
        block_tokens: Option<usize>,
        guesses: bool,
        rotary: Option<RotaryLimit>,
    ) -> Self {
        let prompt_len = request.prompt.len();
        let mut sequence = Self {
            id,
            prefixes: Prefixes::new(block_tokens, request.salts, &request.prompt),
            // Under a grammar, each guess would need a mask of its own.
            proposer: (guesses && request.mask.is_none()).then(|| NgramProposer::new(&request.prompt)),
            tokens: request.prompt,
            prompt_len,
            max_tokens: prompt_len + request.max_new_tokens,
            end_ids: request.end_ids,
            settings_size,
            unscored: if request.score_prompt { 1..prompt_len } else { 0..0 },
            suspicion: None,
            is_guided: request.mask.is_some(),
            mask: request.mask,
            rotary,
        };
        sequence.salt_for_rotary();
        sequence
    }

    /// Call it when the sequence's first tokens get their rotary frequencies, and when they get others.
    pub fn salt_for_rotary(&mut self) {
        if let Some(salt) = self.rotary.and_then(|rotary| rotary.salt(self.rotary_length())) {
            self.prefixes.add_salt(salt, &self.tokens);
        }
    }

    fn rotary_length(&self) -> usize {
        self.rotary.map_or(0, |rotary| rotary.length(self.prompt_len, self.tokens.len()))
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

    /// The blocks that need no computing if they are cached: those before the first logits that are wanted.
    pub fn skippable(&self) -> &[Key] {
        let first_wanted = if self.unscored.is_empty() { self.tokens.len() } else { self.unscored.start };
        self.prefixes.within(first_wanted - 1)
    }

    /// How many of its known tokens lie after so many blocks.
    pub fn tokens_after(&self, blocks: usize) -> usize {
        self.tokens.len() - self.prefixes.tokens_in(blocks)
    }

    /// What its admission carries to the shards, counted in tokens.
    pub fn admission_size(&self) -> usize {
        self.tokens.len() + self.settings_size
    }

    fn push(&mut self, token: u32) {
        self.tokens.push(token);
        self.mask = None;
        self.prefixes.follow(&self.tokens);
        if let Some(proposer) = &mut self.proposer {
            proposer.follow(&self.tokens);
        }
    }

    fn generates(&self) -> bool {
        self.max_tokens > self.prompt_len
    }
}

/// A sequence that holds a slot and blocks.
pub struct Running {
    pub sequence: Sequence,
    pub slot: u32,
    pub holding: Holding,
    /// If the model is recurrent and prefixes are shared.
    snapshots: Option<Snapshots>,
    /// A stop for a snapshot costs a step. A short prompt beside a long one's chunks, which make steps slow,
    /// does without, unless another sequence waits for the snapshot.
    pub skips_snapshots: bool,
    /// How much of each table the shards have been told.
    sent: Vec<usize>,
    /// The tokens known at admission, which are its prompt here.
    pub admitted_len: usize,
    /// The rotary frequencies that it was admitted with hold for no more tokens than these.
    pub max_computed: usize,
    /// Tokens computed, or in a step that is in flight.
    planned: usize,
    /// Tokens computed by steps that have returned.
    computed: usize,
    /// Blocks that were found in the cache, or have been offered to it.
    pub published: usize,
    /// Tokens that steps in flight will sample, beside any that they have guessed.
    pending: usize,
    /// Whether a step in flight samples further tokens for it.
    runs_on: bool,
    /// Whether the shards keep the logits for its next token, because the mask was late.
    has_kept_logits: bool,
    /// 0 until a step names it.
    pub last_step: u64,
}

impl Running {
    /// The pools must have room for it.
    pub fn new(sequence: Sequence, slot: u32, pools: &mut Pools) -> Self {
        let Sequence { tokens, prefixes, .. } = &sequence;
        let (seen, cached) = (pools.seen(sequence.skippable()), pools.cached(sequence.skippable()));
        let (holding, shared) = (pools.admit(cached, tokens.len()), cached.len());
        let (computed, is_shared) = (prefixes.tokens_in(shared), prefixes.tokens_in(1) > 0);
        Self {
            snapshots: (is_shared && pools.has_states())
                .then(|| Snapshots::new(prefixes, seen, tokens.len())),
            skips_snapshots: false,
            sent: vec![0; holding.tables.len()],
            admitted_len: sequence.tokens.len(),
            max_computed: sequence.rotary.map_or(usize::MAX, |rotary| rotary.max_computed(tokens.len())),
            sequence,
            slot,
            holding,
            planned: computed,
            computed,
            published: shared,
            pending: 0,
            runs_on: false,
            has_kept_logits: false,
            last_step: 0,
        }
    }

    /// Whether it has yet to compute a block with one of these keys, after the first `cached`.
    pub fn will_publish(&self, keys: &[Key], cached: usize) -> bool {
        let index = cached.max(self.published);
        index < keys.len() && self.sequence.prefixes.within(self.admitted_len).get(index) == keys.get(index)
    }

    /// How many of these keys its prompt begins with.
    pub fn common_blocks(&self, keys: &[Key]) -> usize {
        let own = self.sequence.prefixes.within(self.admitted_len);
        own.iter().zip(keys).take_while(|(own, other)| own == other).count()
    }

    /// The tokens of its prompt that no step has been planned for.
    pub fn prompt_left(&self) -> usize {
        self.admitted_len.saturating_sub(self.planned)
    }

    /// Offers what the entry has computed to others, and gives back what is not needed any more.
    pub fn publish(&mut self, entry: &Entry, pools: &mut Pools) {
        if self.computed < entry.positions.end {
            return;
        }
        for &key in &self.sequence.prefixes.within(self.computed)[self.published..] {
            pools.publish(&self.holding, self.published, key);
            self.published += 1;
        }
        pools.slide(&mut self.holding, self.computed);
        if let Some((snapshots, states)) = self.snapshots.as_mut().zip(pools.states()) {
            snapshots.record(entry, &self.sequence.prefixes, states, &mut self.holding);
        }
    }

    /// Whether the step in flight must return before another is planned.
    pub fn awaits_its_step(&self, limits: &Limits, pools: &Pools) -> bool {
        let has_chunk_in_flight = self.computed < self.planned && self.planned < self.admitted_len;
        // Past a window, its next chunk needs the blocks that the one in flight is about to free.
        let holds_next_chunk = !limits.queues_behind_chunks || pools.is_past_a_window(self.planned);
        // A guess starts from the latest token, and nobody knows where a step with several tokens ends.
        (has_chunk_in_flight && holds_next_chunk) || self.has_draft() || self.runs_on
    }

    /// The step in flight will not sample for it after all.
    pub fn keep_logits(&mut self) {
        self.pending -= 1;
        self.has_kept_logits = true;
    }

    pub fn can_sample_kept_logits(&self) -> bool {
        self.has_kept_logits && self.sequence.mask.is_some()
    }

    pub fn has_outgrown_its_rotary(&self) -> bool {
        self.sequence.tokens.len() > self.max_computed
    }

    pub fn only_decodes(&self) -> bool {
        let sequence = &self.sequence;
        self.planned >= self.admitted_len
            && !sequence.is_guided
            && sequence.suspicion.is_none()
            && !self.has_draft()
    }

    pub fn tokens_left(&self) -> usize {
        self.sequence.max_tokens - self.sequence.tokens.len()
    }

    fn has_draft(&self) -> bool {
        self.computed >= self.admitted_len
            && self.sequence.proposer.as_ref().is_some_and(NgramProposer::has_draft)
    }

    /// What may follow its next position.
    pub fn guess(&self, most: usize) -> Vec<u32> {
        let Sequence { tokens, max_tokens, proposer, .. } = &self.sequence;
        let proposer = proposer.as_ref().filter(|_| self.has_draft());
        proposer
            .map_or_else(Vec::new, |proposer| proposer.guess(tokens, most.min(max_tokens - tokens.len() - 1)))
    }

    /// The next positions to compute, at most `budget` of them.
    pub fn next_positions(&self, budget: usize) -> Range<usize> {
        let length = self.sequence.tokens.len() + self.pending;
        // The last token that may be sampled is never computed.
        let complete = self.sequence.generates() && length == self.sequence.max_tokens;
        let snapshots = self.snapshots.as_ref().filter(|_| !self.skips_snapshots);
        let stop = snapshots.and_then(|snapshots| snapshots.next_stop(self.planned));
        let end = stop.unwrap_or(length).min(self.planned + budget).min(self.max_computed);
        self.planned..if complete { self.planned } else { end }
    }

    /// The tables must already hold the positions, and the guesses or further tokens.
    pub fn plan(
        &mut self,
        positions: Range<usize>,
        guesses: Vec<u32>,
        further: usize,
        step: u64,
        pools: &mut Pools,
    ) -> Entry {
        let sequence = &self.sequence;
        let sample = sequence.generates() && positions.end == sequence.tokens.len() + self.pending;
        let admission = (self.last_step == 0).then(|| Admission {
            tokens: sequence.tokens.clone(),
            scored: sequence.unscored.clone(),
            prompt_len: sequence.prompt_len,
            rotary_length: sequence.rotary_length(),
        });
        let (mut new_blocks, tables) = (Vec::new(), || self.holding.tables.iter().map(|table| &table.blocks));
        if tables().zip(&self.sent).any(|(table, &sent)| table.len() > sent) {
            new_blocks.extend(tables().zip(&self.sent).map(|(table, &sent)| table[sent..].to_vec()));
            self.sent = tables().map(Vec::len).collect();
        }
        let restore = self.holding.snapshots.first().copied().filter(|_| admission.is_some());
        let save = (self.snapshots.as_ref().filter(|_| !positions.is_empty()).zip(pools.states()))
            .and_then(|(snapshots, states)| snapshots.room_at(positions.end, states, &mut self.holding));
        (self.planned, self.last_step, self.runs_on) = (positions.end, step, further > 0);
        // While a token is pending, the sequence's mask is that token's and not the next one's.
        let mask = sequence.mask.clone().filter(|_| sample && self.pending == 0);
        let mask_follows = sample && sequence.is_guided && mask.is_none();
        self.pending += usize::from(sample);
        self.has_kept_logits = false;
        let part = match positions.end.cmp(&self.admitted_len) {
            Ordering::Less => Part::Chunk,
            Ordering::Equal if !positions.is_empty() => Part::LastChunk,
            _ => Part::Decode,
        };
        Entry {
            sequence: sequence.id,
            slot: self.slot,
            admission,
            new_blocks,
            restore,
            save,
            positions,
            guesses,
            further,
            sample,
            mask,
            mask_follows,
            part,
        }
    }

    pub fn record(&mut self, entry: &Entry, produced: Produced) -> Vec<Event> {
        let least = usize::from(entry.sample);
        if !(least..=least + entry.guesses.len() + entry.further).contains(&produced.sampled.len()) {
            return vec![Event::Failed(format!("a step returned {} tokens", produced.sampled.len()))];
        }
        let (sequence, right) = (&mut self.sequence, produced.sampled.len() - least);
        (self.computed, self.planned, self.pending) =
            (entry.positions.end + right, self.planned + right, self.pending - least);
        if let Some(proposer) = sequence.proposer.as_mut().filter(|_| !entry.guesses.is_empty()) {
            proposer.learn(right);
        }
        sequence.suspicion.take_if(|suspicion| entry.positions.end >= suspicion.positions.end);
        let mut events = Vec::new();
        if !produced.scored.is_empty() {
            sequence.unscored.start += produced.scored.len();
            events.push(Event::Scored(produced.scored));
        }
        for token in produced.sampled {
            sequence.push(token.id);
            events.push(if sequence.tokens.len() == sequence.max_tokens {
                Event::Finished(Some(token), End::Length)
            } else if sequence.end_ids.contains(&token.id) {
                Event::Finished(Some(token), End::EndToken)
            } else {
                Event::Token(token)
            });
            if events.last().is_some_and(Event::is_last) {
                break;
            }
        }
        if !sequence.generates() && entry.positions.end == sequence.prompt_len {
            events.push(Event::Finished(None, End::Length));
        }
        events
    }
}
