//! Short stories, and seeded random traffic, against a fake model that really uses its blocks.

use super::*;
use proptest::{prelude::*, test_runner::RngSeed};
use std::collections::{BTreeMap, HashMap, HashSet};

const BLOCK_TOKENS: usize = 4;
const END: u32 = 0;
/// Computing this token crashes the fake shard; the next one fails its sequence.
const POISON: u32 = 1000;
const FAULTY: u32 = 1001;

/// Mostly repeats itself, so that some guesses are right.
fn next_token(history: &[u32]) -> u32 {
    let hash = history.iter().fold(7, |hash, token| (hash * 31 + token + 3) % 1009);
    if hash % 5 > 0 && history.len() >= 3 { history[history.len() - 3] % 23 } else { hash % 23 }
}

/// Names the position that it is for.
fn mask_for(position: usize) -> Mask {
    position.to_le_bytes().into()
}

fn token(id: u32) -> Token {
    Token { id, ..Token::default() }
}

/// What a request yields when nothing disturbs it.
fn undisturbed(request: &Request) -> Transcript {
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
struct Transcript {
    scored: Vec<u32>,
    sampled: Vec<u32>,
    end: Option<Result<End, String>>,
}

struct Slot {
    tokens: Vec<u32>,
    scored: std::ops::Range<usize>,
    tables: Vec<Vec<u32>>,
}

/// Reads each history back out of the cache, so a block that is shared or stale changes the answer.
#[derive(Default)]
struct FakeShard {
    slots: HashMap<u32, Slot>,
    cache: HashMap<(u32, usize), u32>,
    state_owners: HashMap<u32, SequenceId>,
}

impl FakeShard {
    /// `None` is a crash.
    fn run(&mut self, step: &Step) -> Option<Vec<Outcome>> {
        step.entries.iter().map(|entry| self.run_entry(entry)).collect()
    }

    fn run_entry(&mut self, entry: &Entry) -> Option<Outcome> {
        if let Some(Admission { tokens, scored }) = &entry.admission {
            let slot = Slot { tokens: tokens.clone(), scored: scored.clone(), tables: vec![Vec::new(); 2] };
            self.slots.insert(entry.slot, slot);
            if let Some(state) = entry.new_blocks.get(1) {
                self.state_owners.insert(state[0], entry.sequence);
            }
        }
        let slot = self.slots.get_mut(&entry.slot).unwrap();
        slot.tables.iter_mut().zip(&entry.new_blocks).for_each(|(table, new)| table.extend(new));
        assert!(slot.tables[1].len() <= 1);
        assert!(slot.tables[1].iter().all(|state| self.state_owners[state] == entry.sequence));
        let Some(new) = slot.tokens.get(entry.positions.clone()) else {
            return Some(Err("after a failure".into()));
        };
        if new.contains(&POISON) {
            return None;
        } else if new.contains(&FAULTY) {
            return Some(Err("faulty".into()));
        }
        let place = |position: usize| (slot.tables[0][position / BLOCK_TOKENS], position % BLOCK_TOKENS);
        let written = (entry.positions.start..).zip(new.iter().chain(&entry.guesses));
        self.cache.extend(written.map(|(position, &token)| (place(position), token)));
        let history: Vec<_> = (0..entry.positions.end + entry.guesses.len())
            .map(|position| self.cache.get(&place(position)).copied().unwrap_or(99))
            .collect();
        let scored =
            entry.positions.clone().map(|position| position + 1).filter(|next| slot.scored.contains(next));
        let mut produced =
            Produced { scored: scored.map(|next| token(slot.tokens[next])).collect(), sampled: vec![] };
        if entry.sample {
            assert!(entry.mask.as_ref().is_none_or(|mask| *mask == mask_for(slot.tokens.len())));
            assert_eq!(entry.positions.end, slot.tokens.len());
            for guess in entry.guesses.iter().map(Some).chain([None]) {
                let sampled = next_token(&history[..slot.tokens.len()]);
                slot.tokens.push(sampled);
                produced.sampled.push(token(sampled));
                if guess != Some(&sampled) {
                    break;
                }
            }
        }
        Some(Ok(produced))
    }
}

struct World {
    scheduler: Scheduler,
    shard: FakeShard,
    in_flight: VecDeque<Step>,
    requests: Vec<Request>,
    transcripts: BTreeMap<SequenceId, Transcript>,
    cancelled: HashSet<SequenceId>,
    crashes: usize,
    owed_masks: VecDeque<(SequenceId, Mask)>,
}

impl World {
    fn new(sequences: usize, step_tokens: usize, blocks: usize) -> Self {
        let pools = vec![
            PoolSpec { growth: Growth::Paged(BLOCK_TOKENS), blocks },
            PoolSpec { growth: Growth::Fixed, blocks: sequences.min(5) },
        ];
        Self {
            scheduler: Scheduler::new(Limits {
                requests: 8,
                sequences,
                step_tokens,
                pools,
                offloaded: false,
                outputs: sequences.max(5),
                shortcuts: Shortcuts { prefix_caching: true, guesses: 0 },
            }),
            shard: FakeShard::default(),
            in_flight: VecDeque::new(),
            requests: Vec::new(),
            transcripts: BTreeMap::new(),
            cancelled: HashSet::new(),
            crashes: 0,
            owed_masks: VecDeque::new(),
        }
    }

    /// Drops the recurrent layer, which keeps blocks from being shared.
    fn sharing(mut self, guesses: usize) -> Self {
        let mut limits = self.scheduler.limits;
        limits.pools.pop();
        limits.shortcuts.guesses = guesses;
        self.scheduler = Scheduler::new(limits);
        self
    }

    fn submit(&mut self, request: Request) -> Result<SequenceId, Refusal> {
        let id = self.requests.len() as SequenceId;
        self.scheduler.submit(id, request.clone())?;
        self.requests.push(request);
        self.transcripts.insert(id, Transcript::default());
        Ok(id)
    }

    fn cancel(&mut self, id: SequenceId) {
        self.scheduler.cancel(id);
        self.cancelled.insert(id);
    }

    fn plan(&mut self) -> Option<&Step> {
        let step = self.scheduler.plan()?;
        let limits = &self.scheduler.limits;
        assert!(step.entries.len() <= limits.sequences);
        let guesses: usize = step.entries.iter().map(|entry| entry.guesses.len()).sum();
        let known: usize = step.entries.iter().map(|entry| entry.positions.len()).sum();
        assert!(known + guesses <= limits.step_tokens && step.entries.len() + guesses <= limits.outputs);
        assert!(guesses == 0 || self.in_flight.is_empty());
        for entry in &step.entries {
            assert!(
                !self.cancelled.contains(&entry.sequence) && self.transcripts[&entry.sequence].end.is_none()
            );
            assert!(entry.admission.is_none() || step.is_prefill());
            let is_guided = self.requests[entry.sequence as usize].mask.is_some();
            assert_eq!(entry.mask.is_some(), is_guided && entry.sample);
            let index = self.scheduler.index_of(entry.sequence).unwrap();
            if self.scheduler.running[index].sequence.is_quarantined() {
                let mut others = self.in_flight.iter().chain([&step]).flat_map(|step| &step.entries);
                assert!(others.all(|other| other.sequence == entry.sequence), "a suspect runs alone");
            }
        }
        self.in_flight.push_back(step);
        assert!(self.in_flight.len() <= 2);
        self.in_flight.back()
    }

    fn answer(&mut self) {
        let Some(step) = self.in_flight.front() else { return };
        let Some(outcomes) = self.shard.run(step) else { return self.crash() };
        let events = self.scheduler.record(self.in_flight.pop_front().unwrap(), outcomes);
        self.deliver(events);
    }

    fn give_mask(&mut self) -> bool {
        self.owed_masks.pop_front().map(|(id, mask)| self.scheduler.allow(id, mask)).is_some()
    }

    fn crash(&mut self) {
        self.shard = FakeShard::default();
        self.crashes += 1;
        let events = self.scheduler.restart(self.in_flight.drain(..).collect());
        self.deliver(events);
    }

    fn deliver(&mut self, events: Vec<(SequenceId, Event)>) {
        for (id, event) in events {
            let transcript = self.transcripts.get_mut(&id).unwrap();
            assert!(transcript.end.is_none() && !self.cancelled.contains(&id));
            match event {
                Event::Scored(tokens) => transcript.scored.extend(tokens.iter().map(|token| token.id)),
                Event::Token(token) => {
                    transcript.sampled.push(token.id);
                    let request = &self.requests[id as usize];
                    let next = mask_for(request.prompt.len() + transcript.sampled.len());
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
    fn check_ownership(&self) {
        let holders = || self.scheduler.running.iter().chain(&self.scheduler.retired);
        let held: HashSet<_> = holders()
            .flat_map(|holder| holder.tables.iter().enumerate())
            .flat_map(|(pool, table)| table.iter().map(move |block| (pool, block)))
            .collect();
        let mut written = HashSet::new();
        for holder in holders() {
            let own = self.in_flight.iter().flat_map(|step| &step.entries);
            let own = own.filter(|entry| entry.sequence == holder.sequence.id);
            let positions =
                own.flat_map(|entry| entry.positions.start..entry.positions.end + entry.guesses.len());
            written.extend(positions.map(|position| holder.tables[0][position / BLOCK_TOKENS]));
        }
        for block in written {
            assert_eq!(holders().filter(|holder| holder.tables[0].contains(&block)).count(), 1);
        }
        assert_eq!(held.len(), self.scheduler.counts().blocks_in_use);
        assert_eq!(holders().count() + self.scheduler.free_slots.len(), self.scheduler.limits.sequences);
        for entry in self.in_flight.iter().flat_map(|step| &step.entries) {
            assert!(
                holders().any(|holder| holder.sequence.id == entry.sequence && holder.slot == entry.slot)
            );
        }
    }

    fn run_to_end(&mut self) {
        for _ in 0..10_000 {
            while self.give_mask() || self.plan().is_some() {}
            if self.in_flight.is_empty() {
                let counts = self.scheduler.counts();
                return assert_eq!((counts.waiting, counts.running, counts.blocks_in_use), (0, 0, 0));
            }
            self.answer();
            self.check_ownership();
        }
        panic!("the work does not end");
    }

    fn assert_undisturbed(&self, id: SequenceId) {
        assert_eq!(self.transcripts[&id], undisturbed(&self.requests[id as usize]));
    }
}

fn request(prompt_len: u32, max_new_tokens: usize) -> Request {
    Request {
        prompt: (1..=prompt_len).collect(),
        max_new_tokens,
        end_ids: Vec::new(),
        score_prompt: false,
        mask: None,
    }
}

fn shape(step: Option<&Step>) -> Vec<(SequenceId, usize)> {
    step.unwrap().entries.iter().map(|entry| (entry.sequence, entry.positions.len())).collect()
}

#[test]
fn a_long_prompt_does_not_stall_decoding() {
    let mut world = World::new(4, 8, 100);
    world.submit(request(2, 50)).unwrap();
    world.plan();
    world.submit(request(16, 1)).unwrap();
    for chunk in [7, 7, 2] {
        assert_eq!(shape(world.plan()), [(0, 1), (1, chunk)]);
        world.answer();
    }
    assert!(!world.plan().unwrap().is_prefill());
    assert_eq!(world.scheduler.counts().chunks, 2);
}

#[test]
fn the_second_step_is_planned_before_the_first_returns() {
    let mut world = World::new(4, 8, 100);
    world.submit(request(3, 5)).unwrap();
    assert_eq!(world.plan().unwrap().entries[0].positions, 0..3);
    assert_eq!(world.plan().unwrap().entries[0].positions, 3..4);
    assert!(world.plan().is_none());
}

#[test]
fn with_offload_whoever_arrives_during_a_step_joins_the_next() {
    let mut world = World::new(4, 8, 100);
    world.scheduler.limits.offloaded = true;
    world.submit(request(3, 5)).unwrap();
    world.plan();
    assert!(world.plan().is_none());
    world.submit(request(4, 5)).unwrap();
    world.answer();
    assert_eq!(shape(world.plan()), [(0, 1), (1, 4)]);
}

#[test]
fn a_sequence_that_waits_for_its_mask_holds_nobody_up() {
    let mut world = World::new(4, 8, 100);
    world.submit(Request { mask: Some(mask_for(2)), ..request(2, 9) }).unwrap();
    world.submit(request(3, 9)).unwrap();
    assert_eq!(shape(world.plan()), [(0, 2), (1, 3)]);
    for _ in 0..3 {
        assert_eq!(shape(world.plan()), [(1, 1)]);
        world.answer();
    }
    world.give_mask();
    assert_eq!(shape(world.plan()), [(0, 1), (1, 1)]);
}

#[test]
fn blocks_are_granted_as_a_sequence_grows_and_freed_after_its_last_step() {
    let mut world = World::new(4, 8, 100);
    let id = world.submit(request(4, 300)).unwrap();
    world.plan();
    assert_eq!(world.scheduler.counts().blocks_in_use, 1 + 1);
    world.plan();
    world.cancel(id);
    world.answer();
    assert_eq!(world.scheduler.counts().blocks_in_use, 2 + 1);
    world.answer();
    assert_eq!(world.scheduler.counts().blocks_in_use, 0);
}

#[test]
fn the_youngest_is_preempted_and_answers_as_before() {
    let mut world = World::new(4, 8, 6);
    let ids = [world.submit(request(3, 20)).unwrap(), world.submit(request(4, 20)).unwrap()];
    while world.scheduler.counts().preemptions == 0 {
        world.plan();
        world.answer();
    }
    assert_eq!(world.scheduler.waiting[0].id, ids[1]);
    world.run_to_end();
    ids.into_iter().for_each(|id| world.assert_undisturbed(id));
}

#[test]
fn a_full_queue_and_an_impossible_request_are_refused() {
    let mut world = World::new(2, 8, 5);
    assert_eq!(world.submit(request(0, 1)), Err(Refusal::Impossible));
    assert_eq!(world.submit(request(10, 12)), Err(Refusal::Impossible));
    (0..8).for_each(|_| _ = world.submit(request(10, 11)).unwrap());
    assert_eq!(world.submit(request(1, 1)), Err(Refusal::Overloaded));
    world.cancel(3);
    assert_eq!(world.submit(request(1, 1)), Ok(8));
}

#[test]
fn a_request_that_keeps_crashing_shards_fails_alone() {
    let mut world = World::new(4, 8, 100);
    let before = world.submit(request(3, 9)).unwrap();
    let poisoned = world.submit(Request { prompt: vec![5, POISON], ..request(1, 9) }).unwrap();
    let after = world.submit(request(2, 9)).unwrap();
    world.run_to_end();
    assert!(matches!(&world.transcripts[&poisoned].end, Some(Err(cause)) if cause.contains("crashed twice")));
    assert_eq!(world.crashes, 4, "twice in company, and twice alone");
    [before, after].into_iter().for_each(|id| world.assert_undisturbed(id));
}

#[test]
fn crashes_at_different_places_fail_nobody() {
    let mut world = World::new(4, 64, 100);
    let id = world.submit(request(3, 30)).unwrap();
    for _ in 0..5 {
        for _ in 0..3 {
            while world.plan().is_some() {}
            world.answer();
        }
        world.crash();
    }
    world.run_to_end();
    world.assert_undisturbed(id);
}

#[test]
fn a_prefix_is_computed_once_and_an_answer_counts_as_one() {
    let mut world = World::new(4, 64, 100).sharing(0);
    let first = world.submit(request(10, 9)).unwrap();
    world.run_to_end();
    let prompt = [world.requests[0].prompt.clone(), world.transcripts[&first].sampled.clone()].concat();
    let followers = [
        (Request { prompt, ..request(1, 3) }, 16),
        (request(8, 3), 4),
        (Request { score_prompt: true, ..request(10, 3) }, 0),
        (Request { prompt: vec![5, 6, 7, 8, 9], ..request(1, 3) }, 0),
    ];
    for (request, cached) in followers {
        let id = world.submit(request).unwrap();
        assert_eq!(world.plan().unwrap().entries[0].positions.start, cached);
        world.run_to_end();
        world.assert_undisturbed(id);
    }
    world.crash();
    world.submit(request(10, 1)).unwrap();
    assert_eq!(world.plan().unwrap().entries[0].positions, 0..10);
}

#[test]
fn a_twin_waits_until_the_blocks_are_computed_and_lets_others_pass() {
    let mut world = World::new(4, 64, 100).sharing(0);
    for request in [request(10, 1), request(10, 1), request(3, 1)] {
        world.submit(request).unwrap();
    }
    assert_eq!(shape(world.plan()), [(0, 10), (2, 3)]);
    assert!(world.plan().is_none());
    world.answer();
    assert_eq!(shape(world.plan()), [(1, 2)]);
}

#[test]
fn the_end_of_the_longest_unused_prefix_makes_room() {
    let mut world = World::new(4, 64, 6).sharing(0);
    let starts = [1, 11, 21, 11, 1].map(|first| {
        world.submit(Request { prompt: (first..first + 9).collect(), ..request(1, 1) }).unwrap();
        let start = world.plan().unwrap().entries[0].positions.start;
        world.run_to_end();
        start
    });
    assert_eq!(starts, [0, 0, 0, 8, 4]);
}

#[test]
fn right_guesses_save_steps() {
    let mut world = World::new(4, 64, 100).sharing(4);
    let id = world.submit(request(5, 200)).unwrap();
    world.run_to_end();
    world.assert_undisturbed(id);
    assert!(world.scheduler.planned_steps < 170, "{}", world.scheduler.planned_steps);
}

#[derive(Clone, Debug)]
enum Action {
    Submit(Request),
    Cancel(SequenceId),
    Plan,
    Answer,
    GiveMask,
    Crash,
}

fn action() -> impl Strategy<Value = Action> {
    let token = prop_oneof![200 => 1..23u32, 1 => Just(POISON), 1 => Just(FAULTY)];
    let prompt = (0..14u32, prop::collection::vec(token, 1..8))
        .prop_map(|(common, own)| (1..=common).chain(own).collect::<Vec<_>>());
    let request = (prompt, 0..20usize, any::<[bool; 3]>()).prop_map(
        |(prompt, max_new_tokens, [ends, score_prompt, guided])| Request {
            mask: guided.then(|| mask_for(prompt.len())),
            prompt,
            max_new_tokens,
            end_ids: if ends { vec![END] } else { vec![] },
            score_prompt,
        },
    );
    prop_oneof![
        8 => request.prop_map(Action::Submit),
        2 => (0..16u64).prop_map(Action::Cancel),
        30 => Just(Action::Plan),
        25 => Just(Action::Answer),
        15 => Just(Action::GiveMask),
        1 => Just(Action::Crash),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_traffic_changes_an_answer_or_loses_a_block(
        sequences in 1..7usize,
        step_tokens in 1..24usize,
        blocks in 3..24usize,
        guesses in prop::option::weighted(0.7, 0..5usize),
        actions in prop::collection::vec(action(), 1..200),
    ) {
        let mut world = World::new(sequences, step_tokens, blocks);
        if let Some(guesses) = guesses {
            world = world.sharing(guesses);
        }
        let mut chance_crashes = 0;
        for action in actions {
            match action {
                Action::Submit(request) => _ = world.submit(request),
                Action::Cancel(id) if world.transcripts.contains_key(&id) => world.cancel(id),
                Action::Cancel(_) => {}
                Action::Plan => _ = world.plan(),
                Action::Answer => world.answer(),
                Action::GiveMask => _ = world.give_mask(),
                Action::Crash => {
                    chance_crashes += 1;
                    world.crash();
                }
            }
            world.check_ownership();
        }
        world.run_to_end();
        for (id, transcript) in world.transcripts.iter().filter(|(id, _)| !world.cancelled.contains(id)) {
            let request = &world.requests[*id as usize];
            if request.prompt.iter().any(|token| [POISON, FAULTY].contains(token)) {
                prop_assert!(matches!(transcript.end, Some(Err(_))));
            } else if !(chance_crashes >= 2 && matches!(transcript.end, Some(Err(_)))) {
                prop_assert_eq!(transcript, &undisturbed(request));
            }
        }
    }
}
