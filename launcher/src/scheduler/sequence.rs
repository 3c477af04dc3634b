//! A sequence is its known tokens and how many of them are computed. A first prefill, a later chunk,
//! decoding, and coming back from a preemption or a restart all just narrow that gap.

use super::{
    blocks::{Holding, Pools},
    disk::OnDisk,
    lookahead::Lookahead,
    pool::BlockId,
    prefix::{Key, Prefixes, Salt},
    rotary::RotaryLimit,
    snapshots::Snapshots,
    speculation::{Drafter, Speculation},
    step::{Admission, End, Entry, Event, Mask, Part, Produced, Request, SequenceId},
    two_way::TwoWayRuns,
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
    /// The mask for the token after `tokens`. It stays until that token is known, through a restart too.
    pub mask: Option<Mask>,
    prefixes: Prefixes,
    pub drafter: Drafter,
    rotary: Option<RotaryLimit>,
    pub adapter: Option<Salt>,
    two_way: TwoWayRuns,
    /// Present from the search of the disk until its admission.
    pub on_disk: Option<OnDisk>,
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
        speculation: Option<Speculation>,
        rotary: Option<RotaryLimit>,
    ) -> Self {
        let prompt_len = request.prompt.len();
        let salts = request.salts.into_iter().chain(request.adapter).collect();
        let mut sequence = Self {
            id,
            prefixes: Prefixes::new(block_tokens, salts, &request.prompt),
            drafter: Drafter::new(speculation, &request.prompt),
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
            adapter: request.adapter,
            two_way: request.two_way,
            on_disk: None,
        };
        sequence.salt_for_rotary();
        sequence
    }

    /// Keeps the sequence's blocks apart from those with other rotary frequencies. It is called again when they change.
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
        let earlier = self.suspicion.take().filter(same_place);
        let crashes = earlier.as_ref().map_or(0, |earlier| earlier.crashes) + 1;
        let crashes_alone = earlier.map_or(0, |earlier| earlier.crashes_alone) + u32::from(alone);
        self.suspicion = Some(Suspicion { positions, crashes, crashes_alone });
        crashes_alone >= 2
    }

    /// The blocks that need no computing if they are cached: those before the first logits that are wanted.
    pub fn skippable(&self) -> &[Key] {
        let first_wanted = if self.unscored.is_empty() { self.tokens.len() } else { self.unscored.start };
        self.prefixes.within(first_wanted - 1)
    }

    /// The longest run of those blocks that the prefix cache has, and that the sequence can start after.
    pub fn cached(&self, pools: &Pools) -> &[Key] {
        let mut cached = pools.cached(self.skippable());
        loop {
            let end = self.prefixes.tokens_in(cached.len());
            match self.two_way.floor(end) {
                start if start < end => cached = pools.cached(self.prefixes.within(start)),
                _ => return cached,
            }
        }
    }

    /// How many of its known tokens lie after so many blocks.
    pub fn tokens_after(&self, blocks: usize) -> usize {
        self.tokens.len() - self.prefixes.tokens_in(blocks)
    }

    /// What its admission carries to the shards, counted in tokens.
    pub fn admission_size(&self) -> usize {
        self.tokens.len() + self.settings_size
    }

    fn admission(&self) -> Admission {
        Admission {
            tokens: self.tokens.clone(),
            scored: self.unscored.clone(),
            prompt_len: self.prompt_len,
            rotary_length: self.rotary_length(),
        }
    }

    fn push(&mut self, token: u32) {
        self.tokens.push(token);
        self.mask = None;
        self.prefixes.follow(&self.tokens);
        self.drafter.follow(&self.tokens);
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
    /// Present if the model is recurrent and prefixes are shared.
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
    /// Tokens that steps in flight will sample, not counting their lookahead.
    pending: usize,
    pub has_lookahead_in_flight: bool,
    /// Whether the shards keep the logits for its next token, because the mask was late.
    has_kept_logits: bool,
    /// The number of the latest step that names the sequence, or 0.
    pub last_step: u64,
}

impl Running {
    /// Admits a sequence. The pools must have the blocks that it needs.
    pub fn new(mut sequence: Sequence, slot: u32, pools: &mut Pools) -> Self {
        let seen_on_disk = sequence.on_disk.take().map(|on_disk| on_disk.seen);
        let Sequence { tokens, prefixes, .. } = &sequence;
        let seen_blocks = pools.seen(sequence.skippable()).max(seen_on_disk.unwrap_or(0));
        let cached = sequence.cached(pools);
        let cached_blocks = cached.len();
        let holding = pools.admit(cached, tokens.len());
        let computed = prefixes.tokens_in(cached_blocks);
        let takes_snapshots = prefixes.are_shared() && pools.has_states();
        Self {
            snapshots: takes_snapshots
                .then(|| Snapshots::new(prefixes, seen_blocks, tokens.len(), seen_on_disk.is_some())),
            skips_snapshots: false,
            sent: vec![0; holding.tables.len()],
            admitted_len: sequence.tokens.len(),
            max_computed: sequence.rotary.map_or(usize::MAX, |rotary| rotary.max_computed(tokens.len())),
            sequence,
            slot,
            holding,
            planned: computed,
            computed,
            published: cached_blocks,
            pending: 0,
            has_lookahead_in_flight: false,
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

    pub fn published_keys(&self) -> &[Key] {
        &self.sequence.prefixes.within(self.computed)[..self.published]
    }

    /// The key of its answer's latest recurrent state that is in the prefix cache.
    pub fn last_snapshot(&self) -> Option<Key> {
        self.snapshots.as_ref()?.latest_of_answer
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

    /// Where the latest chunk in flight ends, if more of the prompt follows it.
    pub fn end_of_chunk_in_flight(&self) -> Option<usize> {
        (self.computed < self.planned && self.planned < self.admitted_len).then_some(self.planned)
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

    /// Whether the sequence needs nothing from the launcher between two tokens.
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

    /// Whether the proposer has draft tokens to follow the latest known token.
    pub fn has_draft(&self) -> bool {
        self.computed >= self.admitted_len && self.sequence.drafter.has_draft()
    }

    /// Whether it has draft tokens now, or is sure to once the last chunk of its prompt has returned.
    pub fn awaits_draft(&self) -> bool {
        self.has_draft() || (self.prompt_left() == 0 && self.sequence.drafter.always_drafts())
    }

    /// At most `max_len` draft tokens to follow the latest known token.
    pub fn draft(&self, max_len: usize) -> Lookahead {
        let Sequence { tokens, drafter, .. } = &self.sequence;
        let allowed = self.snapshots.as_ref().map_or(max_len, |snapshots| snapshots.max_drafts(tokens.len()));
        drafter.draft(tokens, max_len.min(allowed))
    }

    /// The next positions to compute, at most `budget` of them.
    pub fn next_positions(&self, budget: usize) -> Range<usize> {
        let length = self.sequence.tokens.len() + self.pending;
        // The last token that may be sampled is never computed.
        if self.sequence.generates() && length == self.sequence.max_tokens {
            return self.planned..self.planned;
        }
        let snapshots = self.snapshots.as_ref().filter(|_| !self.skips_snapshots);
        let two_way = &self.sequence.two_way;
        let stop = snapshots.and_then(|snapshots| snapshots.next_stop(self.planned));
        let stop = stop.filter(|&stop| two_way.floor(stop) == stop);
        let end = stop.unwrap_or(length).min(self.planned + budget).min(self.max_computed);
        self.planned..two_way.floor(end)
    }

    /// How many of its next tokens must be computed together, if they attend both ways, or else 0.
    pub fn next_run_length(&self) -> usize {
        self.sequence.two_way.length_from(self.planned)
    }

    /// Makes the sequence's entry in a step. The block tables must already hold the positions and the lookahead.
    pub fn plan(
        &mut self,
        positions: Range<usize>,
        lookahead: Lookahead,
        step: u64,
        pools: &mut Pools,
    ) -> Entry {
        let admission = (self.last_step == 0).then(|| self.sequence.admission());
        let new_blocks = self.take_unsent_blocks();
        let restore = self.holding.snapshots.first().copied().filter(|_| admission.is_some());
        let save = self.reserve_snapshot(&positions, pools);

        let sequence = &self.sequence;
        let sample = sequence.generates() && positions.end == sequence.tokens.len() + self.pending;
        // While a token is pending, the sequence's mask is that token's and not the next one's.
        let mask = sequence.mask.clone().filter(|_| sample && self.pending == 0);
        let mask_follows = sample && sequence.is_guided && mask.is_none();
        let part = match positions.end.cmp(&self.admitted_len) {
            Ordering::Less => Part::Chunk,
            Ordering::Equal if !positions.is_empty() => Part::LastChunk,
            _ => Part::Decode,
        };

        self.planned = positions.end;
        self.pending += usize::from(sample);
        self.last_step = step;
        self.has_lookahead_in_flight = !lookahead.is_empty();
        self.has_kept_logits = false;
        Entry {
            sequence: sequence.id,
            slot: self.slot,
            admission,
            new_blocks,
            restore,
            save,
            positions,
            lookahead,
            sample,
            mask,
            mask_follows,
            part,
        }
    }

    /// The blocks that the shards have not been told of: a list for each pool, or no list if there are none.
    fn take_unsent_blocks(&mut self) -> Vec<Vec<BlockId>> {
        let tables = &self.holding.tables;
        if tables.iter().zip(&self.sent).all(|(table, &sent)| table.blocks.len() == sent) {
            return Vec::new();
        }
        let mut unsent = Vec::new();
        for (table, sent) in tables.iter().zip(&mut self.sent) {
            unsent.push(table.blocks[*sent..].to_vec());
            *sent = table.blocks.len();
        }
        unsent
    }

    /// The block that is to keep the recurrent state after these positions, if one is wanted.
    fn reserve_snapshot(&mut self, positions: &Range<usize>, pools: &mut Pools) -> Option<BlockId> {
        if positions.is_empty() {
            return None;
        }
        self.snapshots.as_ref()?.reserve_at(positions.end, pools.states()?, &mut self.holding)
    }

    /// Takes in what the shards produced for an entry, and returns the events for the sequence's client.
    pub fn record(&mut self, entry: &Entry, produced: Produced) -> Vec<Event> {
        let min_tokens = usize::from(entry.sample);
        let max_tokens = min_tokens + entry.lookahead.len();
        if !(min_tokens..=max_tokens).contains(&produced.sampled.len()) {
            return vec![Event::Failed(format!("a step returned {} tokens", produced.sampled.len()))];
        }
        // So many positions of the lookahead now hold computed tokens.
        let accepted = produced.sampled.len() - min_tokens;
        self.computed = entry.positions.end + accepted;
        self.planned += accepted;
        self.pending -= min_tokens;
        if !entry.lookahead.is_empty() {
            self.has_lookahead_in_flight = false;
        }

        let sequence = &mut self.sequence;
        sequence.drafter.learn(&produced);
        sequence.suspicion.take_if(|suspicion| entry.positions.end >= suspicion.positions.end);
        let mut events = Vec::new();
        if !produced.scored.is_empty() {
            sequence.unscored.start += produced.scored.len();
            events.push(Event::Scored(produced.scored));
        }
        if !produced.pooled.is_empty() {
            events.push(Event::Pooled(produced.pooled));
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
