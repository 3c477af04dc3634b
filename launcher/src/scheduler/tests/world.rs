//! A scheduler with a fake model that really uses its blocks.

use crate::scheduler::*;
use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    ops::Range,
};

pub const BLOCK_TOKENS: usize = 4;
pub const ADAPTER_SLOTS: usize = 2;
pub const END: u32 = 0;
/// Computing this token crashes the fake shard; the next one fails its sequence.
pub const POISON: u32 = 1000;
pub const FAULTY: u32 = 1001;

/// Mostly repeats itself, so that some draft tokens are accepted.
fn next_token(history: &[u32]) -> u32 {
    let hash = history.iter().fold(7, |hash, token| (hash * 31 + token + 3) % 1009);
    if hash % 5 > 0 && history.len() >= 3 { history[history.len() - 3] % 23 } else { hash % 23 }
}

/// Names the position that it is for.
pub fn mask_for(position: usize) -> Mask {
    position.to_le_bytes().into()
}

fn draft(entry: &Entry, known: &[u32]) -> Vec<u32> {
    match &entry.lookahead {
        Lookahead::Draft(tokens) => tokens.clone(),
        Lookahead::Propose(count) => {
            assert_eq!(entry.positions.len(), 1);
            known.iter().rev().take(3).rev().copied().cycle().take(*count).collect()
        }
        _ => Vec::new(),
    }
}

pub fn extra_steps(entry: &Entry) -> usize {
    if let Lookahead::MultiStep(steps) = entry.lookahead { steps } else { 0 }
}

fn token(id: u32) -> Token {
    Token { id, ..Token::default() }
}

/// What a request yields when nothing disturbs it.
pub fn undisturbed(request: &Request) -> Transcript {
    let mut tokens = request.prompt.clone();
    let mut end = End::Length;
    for count in 1..=request.max_new_tokens {
        tokens.push(next_token(&tokens));
        if count < request.max_new_tokens && request.end_ids.contains(&tokens[tokens.len() - 1]) {
            end = End::EndToken;
            break;
        }
    }
    let scored = if request.score_prompt { request.prompt[1..].to_vec() } else { Vec::new() };
    Transcript { scored, sampled: tokens.split_off(request.prompt.len()), end: Some(Ok(end)) }
}

#[derive(Debug, Default, PartialEq)]
pub struct Transcript {
    scored: Vec<u32>,
    pub sampled: Vec<u32>,
    pub end: Option<Result<End, String>>,
}

/// A token, and a number for the rotary frequencies that it was computed with.
pub type Rotated = (u32, usize);

fn frequencies(rotary: Option<RotaryLimit>, length: usize) -> usize {
    match rotary {
        Some(RotaryLimit::Longrope(limit)) => usize::from(length > limit),
        Some(RotaryLimit::Dynamic(limit)) => length.max(limit),
        None => 0,
    }
}

struct Slot {
    tokens: Vec<u32>,
    scored: Range<usize>,
    rotary_length: usize,
    tables: Vec<Vec<u32>>,
    has_kept_logits: bool,
}

/// Reads each history back out of the caches, and so notices a block that is stale or another's.
#[derive(Default)]
pub(super) struct FakeShard {
    kinds: Vec<Kind>,
    slots: HashMap<u32, Slot>,
    rotary: Option<RotaryLimit>,
    /// By pool, block and place: the tokens up to there.
    pub cache: HashMap<(usize, u32, usize), Vec<Rotated>>,
    pub states: HashMap<u32, Vec<Rotated>>,
}

impl FakeShard {
    fn new(pools: &[PoolSpec], rotary: Option<RotaryLimit>) -> Self {
        Self { kinds: pools.iter().map(|pool| pool.kind).collect(), rotary, ..Self::default() }
    }

    /// `None` is a crash.
    fn run(&mut self, step: &Step) -> Option<Vec<Outcome>> {
        step.freed_slots.iter().for_each(|slot| _ = self.slots.remove(slot));
        step.entries.iter().map(|entry| self.run_steps(entry)).collect()
    }

    fn run_steps(&mut self, entry: &Entry) -> Option<Outcome> {
        let mut outcome = self.run_entry(entry)?;
        for start in entry.positions.end..entry.positions.end + extra_steps(entry) {
            let next = Entry {
                admission: None,
                new_blocks: vec![],
                positions: start..start + 1,
                lookahead: Lookahead::None,
                mask: None,
                ..*entry
            };
            if let (Ok(all), Ok(more)) = (&mut outcome, self.run_entry(&next)?) {
                all.sampled.extend(more.sampled);
            }
        }
        Some(outcome)
    }

    fn run_entry(&mut self, entry: &Entry) -> Option<Outcome> {
        if let Some(Admission { tokens, scored, prompt_len, rotary_length }) = &entry.admission {
            assert!(!matches!(self.rotary, Some(RotaryLimit::Dynamic(_))) || rotary_length == prompt_len);
            let tables = vec![Vec::new(); self.kinds.len()];
            self.slots.insert(
                entry.slot,
                Slot {
                    tokens: tokens.clone(),
                    scored: scored.clone(),
                    rotary_length: *rotary_length,
                    tables,
                    has_kept_logits: false,
                },
            );
        }
        let slot = self.slots.get_mut(&entry.slot).unwrap();
        slot.tables.iter_mut().zip(&entry.new_blocks).for_each(|(table, new)| table.extend(new));
        let had_kept_logits =
            std::mem::replace(&mut slot.has_kept_logits, entry.mask_follows && !entry.sample);
        assert_eq!(had_kept_logits, entry.positions.is_empty());
        if slot.tokens[..entry.positions.start.min(slot.tokens.len())].contains(&FAULTY) {
            return Some(Err("after a failure".into()));
        }
        let Some(new) = slot.tokens.get(entry.positions.clone()) else {
            return Some(Err("after a failure".into()));
        };
        if new.contains(&POISON) {
            return None;
        } else if new.contains(&FAULTY) {
            return Some(Err("faulty".into()));
        }
        let draft = draft(entry, &slot.tokens);
        let tokens = [&slot.tokens[..entry.positions.end], &draft].concat();
        let rotated = |(&token, length)| (token, frequencies(self.rotary, slot.rotary_length.max(length)));
        let history: Vec<Rotated> = tokens.iter().zip(1..).map(rotated).collect();
        if let Some(RotaryLimit::Longrope(_)) = self.rotary {
            let wanted = frequencies(self.rotary, slot.tokens.len().max(tokens.len()));
            assert!(history.iter().all(|&(_, used)| used == wanted));
        }
        let start = entry.positions.start;
        let mut own_state = None;
        for (pool, (kind, table)) in self.kinds.iter().zip(&slot.tables).enumerate() {
            let oldest = match *kind {
                Kind::Full => 0,
                Kind::Windowed(window) => (start + 1).saturating_sub(window),
                Kind::Recurrent => {
                    let state = if start == 0 {
                        &Vec::new()
                    } else {
                        &self.states[&entry.restore.unwrap_or(table[0])]
                    };
                    assert_eq!((state.as_slice(), table.len()), (&history[..start], 1));
                    self.states.extend(entry.save.map(|id| (id, history[..entry.positions.end].to_vec())));
                    own_state = Some(table[0]);
                    continue;
                }
            };
            let place = |position: usize| (pool, table[position / BLOCK_TOKENS], position % BLOCK_TOKENS);
            self.cache.extend((start..history.len()).map(|at| (place(at), history[..=at].to_vec())));
            (oldest..history.len()).for_each(|at| assert_eq!(self.cache[&place(at)], history[..=at]));
        }
        let scored =
            entry.positions.clone().map(|position| position + 1).filter(|next| slot.scored.contains(next));
        let mut produced =
            Produced { scored: scored.map(|next| token(slot.tokens[next])).collect(), ..Produced::default() };
        if entry.sample {
            assert!(entry.mask.as_ref().is_none_or(|mask| *mask == mask_for(slot.tokens.len())));
            assert_eq!(entry.positions.end, slot.tokens.len());
            for proposed in draft.iter().map(Some).chain([None]) {
                let sampled = next_token(&tokens[..slot.tokens.len()]);
                slot.tokens.push(sampled);
                produced.sampled.push(token(sampled));
                // Under a grammar, the masks after some draft tokens are late.
                let lacks_mask = entry.mask.is_some() && produced.accepted == start % 4;
                if proposed != Some(&sampled) || lacks_mask {
                    produced.rejected = proposed.is_some();
                    break;
                }
                produced.accepted += 1;
            }
        }
        produced.proposed = draft.len();
        let kept = entry.positions.end + produced.accepted;
        self.states.extend(own_state.map(|id| (id, history[..kept].to_vec())));
        Some(Ok(produced))
    }
}

pub struct World {
    pub scheduler: Scheduler,
    pub(super) shard: FakeShard,
    pub in_flight: VecDeque<Step>,
    pub requests: Vec<Request>,
    pub transcripts: BTreeMap<SequenceId, Transcript>,
    pub cancelled: HashSet<SequenceId>,
    pub crashes: usize,
    /// Of the requests that are submitted from now on.
    pub settings_size: usize,
    owed_masks: VecDeque<(SequenceId, Mask)>,
}

impl World {
    pub fn new(sequences: usize, step_tokens: usize, blocks: usize) -> Self {
        Self::with_pools(sequences, step_tokens, &[(Kind::Full, blocks)])
    }

    pub fn with_pools(sequences: usize, step_tokens: usize, pools: &[(Kind, usize)]) -> Self {
        let spec = |&(kind, blocks): &(Kind, usize)| PoolSpec { kind, block_tokens: BLOCK_TOKENS, blocks };
        let pools: Vec<_> = pools.iter().map(spec).collect();
        Self {
            shard: FakeShard::new(&pools, None),
            scheduler: Scheduler::new(Limits {
                requests: 8,
                adapters: ADAPTER_SLOTS,
                sequences,
                step_tokens,
                pools,
                offloaded: false,
                queues_behind_chunks: true,
                max_decode_steps: 1,
                outputs: sequences.max(5),
                prefix_caching: false,
                keeps_prefixes_on_disk: false,
                speculation: None,
                rotary: None,
            }),
            in_flight: VecDeque::new(),
            requests: Vec::new(),
            transcripts: BTreeMap::new(),
            cancelled: HashSet::new(),
            crashes: 0,
            settings_size: 0,
            owed_masks: VecDeque::new(),
        }
    }

    pub fn sharing(mut self, max_draft_tokens: usize) -> Self {
        self.scheduler.limits.prefix_caching = true;
        let speculation = Speculation { max_tokens: max_draft_tokens, in_shards: false, tuning: None };
        self.scheduler.limits.speculation = Some(speculation).filter(|_| max_draft_tokens > 0);
        self
    }

    pub fn with_rotary(mut self, rotary: Option<RotaryLimit>) -> Self {
        (self.scheduler.limits.rotary, self.shard.rotary) = (rotary, rotary);
        self
    }

    pub fn submit(&mut self, request: Request) -> Result<SequenceId, Refusal> {
        let id = self.requests.len() as SequenceId;
        self.scheduler.submit(id, request.clone(), self.settings_size)?;
        self.requests.push(request);
        self.transcripts.insert(id, Transcript::default());
        Ok(id)
    }

    pub fn cancel(&mut self, id: SequenceId) {
        self.scheduler.cancel(id);
        self.cancelled.insert(id);
    }

    pub fn plan(&mut self) -> Option<&Step> {
        let step = self.scheduler.plan()?;
        let limits = &self.scheduler.limits;
        assert!(step.entries.len() <= limits.sequences);
        let drafted: usize = step.entries.iter().map(|entry| entry.lookahead.draft_len()).sum();
        let known: usize = step.entries.iter().map(|entry| entry.positions.len()).sum();
        assert!(known + drafted <= limits.step_tokens && step.entries.len() + drafted <= limits.outputs);
        assert!(drafted == 0 || self.in_flight.is_empty());
        let holders = self.scheduler.running.values().chain(&self.scheduler.retired);
        assert!(
            holders.filter_map(|each| each.sequence.adapter).collect::<HashSet<_>>().len() <= ADAPTER_SLOTS
        );
        let mut has_two_way_run = false;
        for entry in &step.entries {
            let two_way = &self.requests[entry.sequence as usize].two_way;
            let Range { start, end } = entry.positions;
            assert_eq!(
                (two_way.floor(start), two_way.floor(end)),
                (start, end),
                "a two-way run is never cut"
            );
            has_two_way_run |= start < end && two_way.length_from(start) > 0;
            assert!(
                !self.cancelled.contains(&entry.sequence) && self.transcripts[&entry.sequence].end.is_none()
            );
            assert!(entry.admission.is_none() || step.is_prefill());
            let is_guided = self.requests[entry.sequence as usize].mask.is_some();
            assert_eq!(entry.mask.is_some() != entry.mask_follows, is_guided && entry.sample);
            if self.scheduler.running[&entry.sequence].sequence.is_quarantined() {
                let mut others = self.in_flight.iter().chain([&step]).flat_map(|step| &step.entries);
                assert!(others.all(|other| other.sequence == entry.sequence), "a suspect runs alone");
            }
        }
        if limits.sequences <= limits.step_tokens
            && self.scheduler.running_suspect().is_none()
            && !has_two_way_run
        {
            for left_out in self.scheduler.running.values().filter(|running| running.last_step < step.number)
            {
                let could_decode = left_out.prompt_left() == 0 && !left_out.next_positions(1).is_empty();
                assert!(!could_decode && !left_out.can_sample_kept_logits(), "a stream is in every step");
            }
        }
        self.in_flight.push_back(step);
        assert!(self.in_flight.len() <= 2);
        self.in_flight.back()
    }

    /// Sends what the driver would, with every mask in time.
    pub fn fill_pipeline(&mut self) {
        while self.give_mask() || self.settle_masks() || self.plan().is_some() {}
    }

    /// The masks that have not been given by now are late.
    pub fn settle_masks(&mut self) -> bool {
        let are_due = self.scheduler.masks_are_due();
        if are_due {
            let has_all = self.scheduler.has_all_masks();
            let step = &mut self.in_flight[0];
            self.scheduler.settle_masks(step);
            assert_eq!(has_all, step.entries.iter().all(|entry| entry.sample || !entry.mask_follows));
        }
        are_due
    }

    pub fn answer(&mut self) {
        self.settle_masks();
        let Some(step) = self.in_flight.front() else { return };
        let Some(outcomes) = self.shard.run(step) else { return self.crash() };
        let events = self.scheduler.record(self.in_flight.pop_front().unwrap(), outcomes);
        self.deliver(events);
    }

    pub fn give_mask(&mut self) -> bool {
        self.owed_masks.pop_front().map(|(id, mask)| self.scheduler.allow(id, mask)).is_some()
    }

    pub fn crash(&mut self) {
        self.shard = FakeShard::new(&self.scheduler.limits.pools, self.scheduler.limits.rotary);
        self.crashes += 1;
        let events = self.scheduler.restart(self.in_flight.drain(..).collect());
        self.deliver(events);
    }

    pub fn deliver(&mut self, events: Vec<(SequenceId, Event)>) {
        for (id, event) in events {
            let transcript = self.transcripts.get_mut(&id).unwrap();
            assert!(transcript.end.is_none() && !self.cancelled.contains(&id));
            match event {
                Event::Scored(tokens) => transcript.scored.extend(tokens.iter().map(|token| token.id)),
                Event::Pooled(_) => unreachable!("the fake model generates"),
                Event::Token(token) => {
                    transcript.sampled.push(token.id);
                    let request = &self.requests[id as usize];
                    let next = mask_for(request.prompt.len() + transcript.sampled.len());
                    // A step's tokens get one mask, which is for the token after them all.
                    self.owed_masks.retain(|(owed, _)| *owed != id);
                    self.owed_masks.extend(request.mask.is_some().then_some((id, next)));
                }
                Event::Finished(token, end) => {
                    transcript.sampled.extend(token.map(|token| token.id));
                    transcript.end = Some(Ok(end));
                }
                Event::Failed(cause) => transcript.end = Some(Err(cause)),
            }
        }
    }

    /// Every block has owners or is free, and a step in flight names only sequences that own theirs.
    pub fn check_ownership(&self) {
        let holders = || self.scheduler.running.values().chain(&self.scheduler.retired);
        let mut held = HashMap::<_, usize>::new();
        for (pool, spec) in self.scheduler.limits.pools.iter().enumerate() {
            for holding in holders().map(|holder| &holder.holding) {
                let own = &holding.tables[pool].blocks[holding.tables[pool].first_held..];
                assert!(own.len() <= spec.max_held(self.scheduler.limits.step_tokens));
                let snapshots = holding.snapshots.iter().filter(|_| spec.kind == Kind::Recurrent);
                own.iter().chain(snapshots).for_each(|&block| *held.entry((pool, block)).or_default() += 1);
            }
            for holder in holders() {
                let own = self.in_flight.iter().flat_map(|step| &step.entries);
                for entry in own.filter(|entry| entry.sequence == holder.sequence.id) {
                    for position in entry.positions.start..entry.positions.end + entry.lookahead.len() {
                        let written = holder.holding.tables[pool].blocks[spec.blocks_for(position + 1) - 1];
                        assert_eq!(held[&(pool, written)], 1);
                    }
                }
            }
        }
        assert_eq!(held.len(), self.scheduler.counts().blocks_in_use);
        assert_eq!(holders().count() + self.scheduler.free_slots.len(), self.scheduler.limits.sequences);
        for entry in self.in_flight.iter().flat_map(|step| &step.entries) {
            assert!(
                holders().any(|holder| holder.sequence.id == entry.sequence && holder.slot == entry.slot)
            );
        }
    }

    pub fn run_to_end(&mut self) {
        for _ in 0..10_000 {
            self.fill_pipeline();
            if self.in_flight.is_empty() {
                let counts = self.scheduler.counts();
                return assert_eq!((counts.waiting, counts.running, counts.blocks_in_use), (0, 0, 0));
            }
            self.answer();
            self.check_ownership();
        }
        panic!("the work does not end");
    }

    pub fn assert_undisturbed(&self, id: SequenceId) {
        assert_eq!(self.transcripts[&id], undisturbed(&self.requests[id as usize]));
    }
}
