//! Short stories, and seeded random traffic.

mod disk;
mod fairness;
mod world;

use super::*;
use proptest::{prelude::*, test_runner::RngSeed};
use world::*;

fn request(prompt_len: u32, max_new_tokens: usize) -> Request {
    Request { prompt: (1..=prompt_len).collect(), max_new_tokens, ..Request::default() }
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
fn blocks_are_granted_as_a_sequence_grows_and_freed_after_its_last_step() {
    let mut world = World::new(4, 8, 100);
    let id = world.submit(request(4, 300)).unwrap();
    world.plan();
    assert_eq!(world.scheduler.counts().blocks_in_use, 1);
    world.plan();
    world.cancel(id);
    world.answer();
    assert_eq!(world.scheduler.counts().blocks_in_use, 2);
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
    assert_eq!(world.scheduler.waiting.oldest().unwrap().sequence.id, ids[1]);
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
fn blocks_are_shared_only_up_to_the_first_salt_that_differs() {
    let mut world = World::new(4, 64, 100).sharing(0);
    let (caller, image) = (|name| Salt::new(0, "caller", name), |name| Salt::new(9, "image", name));
    let cases = [
        (vec![caller("a")], 0),
        (vec![caller("a")], 16),
        (vec![caller("b")], 0),
        (vec![], 0),
        (vec![Salt::new(0, "adapter", "a")], 0),
        (vec![caller("a"), image("cat")], 8),
        (vec![caller("a"), image("dog")], 8),
        (vec![caller("a"), image("cat")], 16),
    ];
    for (salts, cached) in cases {
        world.submit(Request { salts, ..request(18, 1) }).unwrap();
        assert_eq!(world.plan().unwrap().entries[0].positions.start, cached);
        world.run_to_end();
    }
}

#[test]
fn a_sequence_that_outgrows_the_short_factors_is_computed_again_and_shares_only_with_its_like() {
    let mut world = World::new(4, 64, 100).sharing(0).with_rotary(Some(RotaryLimit::Longrope(12)));
    let id = world.submit(request(11, 5)).unwrap();
    for positions in [0..11, 11..12, 0..13, 13..14] {
        assert_eq!(world.plan().unwrap().entries[0].positions, positions);
        world.answer();
    }
    world.run_to_end();
    world.assert_undisturbed(id);
    assert_eq!(world.scheduler.counts().preemptions, 0);
    for prompt_len in [10, 20] {
        world.submit(request(prompt_len, 1)).unwrap();
        assert_eq!(world.plan().unwrap().entries[0].positions.start, 8);
        world.run_to_end();
    }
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
fn the_end_of_the_longest_unused_prefix_is_evicted() {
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
fn accepted_draft_tokens_save_steps() {
    let mut world = World::new(4, 64, 100).sharing(4);
    let id = world.submit(request(5, 200)).unwrap();
    world.run_to_end();
    world.assert_undisturbed(id);
    assert!(world.scheduler.planned_steps < 170, "{}", world.scheduler.planned_steps);
}

#[test]
fn a_step_has_several_forward_passes_while_nobody_waits() {
    let mut world = World::new(2, 64, 100);
    world.scheduler.limits.max_decode_steps = 4;
    let extra = |world: &mut World| {
        let extra: Vec<_> = world.plan().unwrap().entries.iter().map(extra_steps).collect();
        world.answer();
        extra
    };
    world.submit(request(3, 9)).unwrap();
    assert_eq!([extra(&mut world), extra(&mut world)], [[0], [3]]);
    world.submit(request(3, 9)).unwrap();
    assert_eq!([extra(&mut world), extra(&mut world)], [[0, 0], [2, 3]]);
    world.run_to_end();
    [0, 1].into_iter().for_each(|id| world.assert_undisturbed(id));
}

/// Where each prompt starts, when they are answered one after another.
fn starts<const N: usize>(world: &mut World, prompts: [Vec<u32>; N]) -> [usize; N] {
    prompts.map(|prompt| {
        let id = world.submit(Request { prompt, ..request(1, 10) }).unwrap();
        let start = world.plan().unwrap().entries[0].positions.start;
        world.run_to_end();
        world.assert_undisturbed(id);
        start
    })
}

#[test]
fn a_window_and_a_step_suffice_for_any_length() {
    let mut world = World::with_pools(4, 8, &[(Kind::Windowed(12), 6), (Kind::Full, 100)]).sharing(0);
    let prompt: Vec<_> = (1..=120).collect();
    let longer = [prompt.clone(), undisturbed(&request(120, 10)).sampled].concat();
    assert_eq!(starts(&mut world, [prompt.clone(), longer, prompt[..50].to_vec()]), [0, 128, 0]);
}

#[test]
fn a_recurrent_model_starts_from_a_prompt_an_answer_or_a_prefix_that_was_seen_twice() {
    let mut world = World::with_pools(4, 64, &[(Kind::Full, 100), (Kind::Recurrent, 12)]).sharing(0);
    let prompt: Vec<_> = (1..=22).collect();
    let longer = [prompt.clone(), undisturbed(&request(22, 10)).sampled].concat();
    let branch = |token| [&prompt[..9], &[token; 9]].concat();
    let prompts = [prompt.clone(), prompt.clone(), longer, branch(1), branch(2)];
    assert_eq!(starts(&mut world, prompts), [0, 20, 28, 0, 8]);
}

#[test]
fn draft_tokens_skip_no_fourth_snapshot_of_an_answer() {
    let mut world = World::with_pools(4, 64, &[(Kind::Full, 100), (Kind::Recurrent, 12)]).sharing(4);
    let prompt: Vec<_> = (1..=25).collect();
    let longer = [prompt.clone(), undisturbed(&request(25, 10)).sampled].concat();
    assert_eq!(starts(&mut world, [prompt, longer]), [0, 32]);
}

#[test]
fn twins_of_a_recurrent_model_share_a_prompt_of_several_chunks() {
    let mut world = World::with_pools(4, 8, &[(Kind::Full, 100), (Kind::Recurrent, 4)]).sharing(0);
    let ids = [(); 2].map(|()| world.submit(request(30, 1)).unwrap());
    let mut computed = 0;
    while let Some(step) = world.plan() {
        computed += step.entries.iter().map(|entry| entry.positions.len()).sum::<usize>();
        world.answer();
    }
    assert_eq!(computed, 30 + 2);
    ids.into_iter().for_each(|id| world.assert_undisturbed(id));
}

#[test]
fn a_two_way_run_gets_its_step_however_many_sequences_decode() {
    let mut world = World::new(6, 8, 400);
    (0..4).for_each(|_| _ = world.submit(request(1, 200)).unwrap());
    world.fill_pipeline();
    let id = world.submit(Request { two_way: std::iter::once(2..10).collect(), ..request(12, 1) }).unwrap();
    for _ in 0..8 {
        world.answer();
        world.fill_pipeline();
    }
    world.assert_undisturbed(id);
    assert_eq!(
        world.submit(Request { two_way: std::iter::once(0..9).collect(), ..request(9, 1) }),
        Err(Refusal::Impossible)
    );
}

#[test]
fn an_adapter_that_lacks_a_slot_is_not_overtaken_forever() {
    let mut world = World::new(6, 8, 400);
    let with = |which: usize| Request { adapter: Some(Salt::new(0, "adapter", which)), ..request(2, 10) };
    (0..ADAPTER_SLOTS).for_each(|which| _ = world.submit(with(which)).unwrap());
    let id = world.submit(with(ADAPTER_SLOTS)).unwrap();
    for step in 0..30 {
        let _ = world.submit(with(step % ADAPTER_SLOTS));
        world.fill_pipeline();
        world.answer();
    }
    world.assert_undisturbed(id);
}

#[derive(Clone, Debug)]
enum Action {
    Submit(Request),
    Cancel(SequenceId),
    Plan,
    Answer,
    GiveMask,
    SettleMasks,
    Crash,
}

fn action() -> impl Strategy<Value = Action> {
    let token = prop_oneof![200 => 1..23u32, 1 => Just(POISON), 1 => Just(FAULTY)];
    let prompt = (0..14u32, prop::collection::vec(token, 1..8))
        .prop_map(|(common, own)| (1..=common).chain(own).collect::<Vec<_>>());
    let (adapter, image) =
        (prop::option::weighted(0.3, 0..4), prop::option::weighted(0.3, (0..3usize, 5..8usize)));
    let request = (prompt, 0..20usize, any::<[bool; 3]>(), adapter, image).prop_map(
        |(prompt, max_new_tokens, [ends, score_prompt, guided], adapter, image)| Request {
            adapter: adapter.map(|which| Salt::new(0, "adapter", which)),
            salts: image.iter().map(|&(start, length)| Salt::new(start, "image", length)).collect(),
            two_way: image
                .iter()
                .map(|&(start, length)| start..start + length)
                .filter(|run| run.end <= prompt.len())
                .collect(),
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
        5 => Just(Action::SettleMasks),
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
        max_decode_steps in prop_oneof![Just(1), 2..5usize],
        window in prop::option::of((1..14usize, 3..24usize)),
        states in prop::option::weighted(0.4, 1..7usize),
        (max_draft_tokens, in_shards) in (prop::option::weighted(0.7, 0..5usize), any::<bool>()),
        rotary in prop::option::of(prop_oneof![
            3 => (1..30usize).prop_map(RotaryLimit::Longrope),
            1 => (1..20usize).prop_map(RotaryLimit::Dynamic),
        ]),
        queues_behind_chunks in any::<bool>(),
        offloaded in prop::bool::weighted(0.1),
        actions in prop::collection::vec(action(), 1..200),
    ) {
        let mut pools = vec![(Kind::Full, blocks)];
        pools.extend(window.map(|(window, blocks)| (Kind::Windowed(window), blocks)));
        pools.extend(states.map(|blocks| (Kind::Recurrent, blocks)));
        let mut world = World::with_pools(sequences, step_tokens, &pools).with_rotary(rotary);
        world.scheduler.limits.max_decode_steps = max_decode_steps;
        world.scheduler.limits.queues_behind_chunks = queues_behind_chunks;
        world.scheduler.limits.offloaded = offloaded;
        if let Some(max_draft_tokens) = max_draft_tokens {
            world = world.sharing(max_draft_tokens);
            world.scheduler.limits.speculation.iter_mut().for_each(|each| each.in_shards = in_shards);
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
                Action::SettleMasks => _ = world.settle_masks(),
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
