//! Who waits for whom: short prompts beside long ones, and sequences under a grammar beside others.

use super::{request, shape, world::*};
use crate::scheduler::{shares::MAX_ADMISSION_SIZE, *};
use proptest::{prelude::*, test_runner::RngSeed};

const STEP_TOKENS: usize = 32;

/// Prompts of different `text` share no prefix.
fn prompt_of(text: u32, length: usize, max_new_tokens: usize) -> Request {
    Request {
        prompt: (0..length as u32).map(|at| 2000 + text + at % 7).collect(),
        ..request(1, max_new_tokens)
    }
}

fn guided(prompt_len: u32, max_new_tokens: usize) -> Request {
    Request { mask: Some(mask_for(prompt_len as usize)), ..request(prompt_len, max_new_tokens) }
}

/// Returns how many steps end, those in flight included, until the sequence has a token.
fn steps_until_first_token(
    world: &mut World,
    id: SequenceId,
    mut before_each: impl FnMut(&mut World),
) -> usize {
    let mut steps = 0;
    while world.transcripts[&id].sampled.is_empty() {
        assert!(steps < 2000, "the sequence starves");
        before_each(world);
        world.fill_pipeline();
        world.answer();
        steps += 1;
    }
    steps
}

#[test]
fn the_oldest_prompt_gets_a_quarter_of_a_step_and_the_shortest_get_the_rest() {
    let mut world = World::new(8, STEP_TOKENS, 200);
    for (text, length) in [200, 100, 20, 3].into_iter().enumerate() {
        world.submit(prompt_of(text as u32, length, 5)).unwrap();
    }
    assert_eq!(shape(world.plan()), [(0, 8), (1, 1), (2, 20), (3, 3)]);
    assert_eq!(shape(world.plan()), [(0, 8), (1, 22), (2, 1), (3, 1)]);
}

#[test]
fn prompts_of_one_length_are_served_in_turn() {
    let mut world = World::new(8, STEP_TOKENS, 200);
    (0..3).for_each(|text| _ = world.submit(prompt_of(text, 40, 1)).unwrap());
    assert_eq!(shape(world.plan()), [(0, 32)]);
    assert_eq!(shape(world.plan()), [(0, 8), (1, 24)]);
}

#[test]
fn a_long_prompt_that_is_mostly_cached_counts_as_short() {
    let mut world = World::new(8, STEP_TOKENS, 400).sharing(0);
    world.submit(prompt_of(0, 300, 1)).unwrap();
    world.run_to_end();
    world.submit(prompt_of(1, 200, 1)).unwrap();
    world.submit(prompt_of(0, 310, 1)).unwrap();
    assert_eq!(shape(world.plan()), [(1, 22), (2, 10)]);
}

#[test]
fn on_a_cpu_no_step_is_queued_behind_a_chunk() {
    let mut world = World::new(8, STEP_TOKENS, 200);
    world.scheduler.limits.queues_behind_chunks = false;
    world.submit(prompt_of(0, 200, 1)).unwrap();
    world.fill_pipeline();
    let short = world.submit(request(2, 1)).unwrap();
    assert_eq!(steps_until_first_token(&mut world, short, |_| {}), 2);
}

#[test]
fn copies_that_were_too_large_apart_share_their_prompt_once_one_fits() {
    let mut world = World::new(8, STEP_TOKENS, 90).sharing(0);
    world.submit(prompt_of(0, 100, 10)).unwrap();
    (0..3).for_each(|_| _ = world.submit(prompt_of(1, 301, 10)).unwrap());
    steps_until_first_token(&mut world, 3, |_| {});
    assert_eq!(world.scheduler.counts().running, 3);
}

#[test]
fn a_step_carries_few_large_admissions_and_they_hold_no_small_one_back() {
    let mut world = World::new(8, STEP_TOKENS, 200);
    world.settings_size = MAX_ADMISSION_SIZE / 2;
    (0..4).for_each(|_| _ = world.submit(request(2, 1)).unwrap());
    world.settings_size = 0;
    world.submit(request(3, 1)).unwrap();
    assert_eq!(shape(world.plan()), [(0, 2), (1, 2), (4, 3)]);
    assert_eq!(shape(world.plan()), [(2, 2), (3, 2)]);
}

#[test]
fn a_sequence_under_a_grammar_gets_a_token_in_every_step() {
    let mut world = World::new(4, 8, 100);
    let ids = [guided(2, 20), request(3, 20)].map(|request| world.submit(request).unwrap());
    for step in 1..=20 {
        world.fill_pipeline();
        assert_eq!(world.in_flight.len(), if step < 20 { 2 } else { 1 });
        world.answer();
        assert_eq!(ids.map(|id| world.transcripts[&id].sampled.len()), [step; 2]);
    }
    ids.into_iter().for_each(|id| world.assert_undisturbed(id));
}

#[test]
fn a_late_mask_holds_nobody_up_and_nothing_is_computed_twice() {
    let mut world = World::with_pools(4, 8, &[(Kind::Full, 100), (Kind::Recurrent, 4)]);
    let ids = [guided(2, 9), request(3, 9)].map(|request| world.submit(request).unwrap());
    assert_eq!(shape(world.plan()), [(0, 2), (1, 3)]);
    assert_eq!(shape(world.plan()), [(0, 1), (1, 1)]);
    world.answer();
    assert!(world.plan().is_none() && !world.scheduler.has_all_masks());
    assert!(world.settle_masks());
    for _ in 0..3 {
        assert_eq!(shape(world.plan()), [(1, 1)]);
        world.answer();
    }
    world.give_mask();
    assert_eq!(shape(world.plan()), [(0, 0), (1, 1)]);
    world.run_to_end();
    assert_eq!(world.scheduler.counts().late_masks, 1);
    ids.into_iter().for_each(|id| world.assert_undisturbed(id));
}

#[test]
fn no_step_waits_for_the_mask_of_a_sequence_that_was_cancelled() {
    let mut world = World::new(4, 8, 100);
    let id = world.submit(guided(2, 9)).unwrap();
    world.fill_pipeline();
    world.answer();
    world.cancel(id);
    assert!(world.scheduler.masks_are_due() && world.scheduler.has_all_masks());
    world.run_to_end();
}

/// A model and a server.
#[derive(Clone, Debug)]
struct Setting {
    /// A cache that holds only one long prompt, two, or all.
    blocks: usize,
    window: Option<usize>,
    is_recurrent: bool,
    shares_prefixes: bool,
    offloaded: bool,
    queues_behind_chunks: bool,
}

impl Setting {
    fn world(&self, sequences: usize) -> World {
        let mut pools = vec![(Kind::Full, self.blocks)];
        pools.extend(self.window.map(|window| (Kind::Windowed(window), self.blocks)));
        pools.extend(self.is_recurrent.then_some((Kind::Recurrent, 24)));
        let mut world = World::with_pools(sequences, STEP_TOKENS, &pools);
        let limits = &mut world.scheduler.limits;
        limits.requests = 16;
        limits.prefix_caching = self.shares_prefixes;
        limits.offloaded = self.offloaded;
        limits.queues_behind_chunks = self.queues_behind_chunks;
        world
    }
}

fn setting() -> impl Strategy<Value = Setting> {
    let blocks = prop_oneof![Just(60), Just(110), Just(400)];
    (blocks, prop::option::of(4..40usize), any::<[bool; 4]>()).prop_map(
        |(blocks, window, [is_recurrent, shares_prefixes, offloaded, queues_behind_chunks])| Setting {
            blocks,
            window,
            is_recurrent,
            shares_prefixes,
            offloaded,
            queues_behind_chunks,
        },
    )
}

/// Some are copies of others or begin like them, and some are scored.
fn long_prompts() -> impl Strategy<Value = Vec<Request>> {
    let long = (0..3u32, prop_oneof![Just(160), Just(170), Just(180)], 1..8usize, any::<bool>()).prop_map(
        |(text, length, max_new_tokens, score_prompt)| Request {
            score_prompt,
            ..prompt_of(text, length, max_new_tokens)
        },
    );
    prop::collection::vec(long, 1..6)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_short_prompt_behind_long_ones_has_a_token_within_three_steps(
        setting in setting(),
        long_prompts in long_prompts(),
        steps_before in 0..3usize,
        restarts in any::<bool>(),
        (text, length) in (0..4u32, 1..12usize),
    ) {
        let mut world = setting.world(8);
        long_prompts.into_iter().for_each(|long| _ = world.submit(long).unwrap());
        for _ in 0..steps_before {
            world.fill_pipeline();
            world.answer();
        }
        if restarts {
            world.crash();
        }
        world.fill_pipeline();
        let short = world.submit(prompt_of(text, length, 3)).unwrap();
        let steps = steps_until_first_token(&mut world, short, |_| {});
        prop_assert!(steps <= 3, "it took {steps}");
        world.run_to_end();
        (0..=short).for_each(|id| world.assert_undisturbed(id));
    }

    #[test]
    fn long_prompts_end_however_many_short_ones_keep_coming(
        setting in setting(),
        sequences in 1..9usize,
        long_prompts in long_prompts(),
        (length, max_new_tokens) in (1..=STEP_TOKENS, 1..12usize),
    ) {
        let mut world = setting.world(sequences);
        let ids: Vec<_> = long_prompts.into_iter().map(|long| world.submit(long).unwrap()).collect();
        let flood = |world: &mut World| {
            while world.submit(prompt_of(10 + world.requests.len() as u32, length, max_new_tokens)).is_ok() {}
        };
        // Its chunks at a quarter of what decoding leaves, after the answer before it and those that
        // overtook it have ended.
        let bound = 180 / ((STEP_TOKENS - sequences) / 4) + 2 * (max_new_tokens + 8);
        for id in ids {
            prop_assert!(steps_until_first_token(&mut world, id, flood) <= bound);
        }
    }
}
