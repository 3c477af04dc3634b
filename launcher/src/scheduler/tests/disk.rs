//! The prefix cache on disk, with a fake disk that really holds the blocks' contents.

use super::{world::*, *};
use crate::scheduler::prefix::Key;

const POOLS: [&[(Kind, usize)]; 3] = [
    &[(Kind::Full, 14)],
    &[(Kind::Full, 14), (Kind::Windowed(6), 9)],
    &[(Kind::Full, 14), (Kind::Recurrent, 4)],
];

struct Machine {
    world: World,
    files: HashMap<(usize, Key), Vec<Vec<Rotated>>>,
    open: Vec<Transfer>,
}

impl Machine {
    fn new(pools: &[(Kind, usize)]) -> Self {
        let mut world = World::with_pools(3, 8, pools).sharing(0);
        world.scheduler.limits.keeps_prefixes_on_disk = true;
        Self { world, files: HashMap::new(), open: Vec::new() }
    }

    fn plan(&mut self) {
        self.world.fill_pipeline();
        self.open.extend(std::iter::from_fn(|| self.world.scheduler.next_transfer()));
    }

    /// Carries out the oldest transfer. A block fails unless `works` says otherwise.
    fn transfer(&mut self, mut works: impl FnMut() -> bool) {
        if self.open.is_empty() {
            return;
        }
        let (transfer, pools) = (self.open.remove(0), self.world.scheduler.limits.pools.clone());
        let (shard, files) = (&mut self.world.shard, &mut self.files);
        let is_state = |block: &StoredBlock| pools[block.pool].kind == Kind::Recurrent;
        let done: Vec<_> = match &transfer {
            Transfer::Find(_, keys) => {
                let all = (0..pools.len()).flat_map(|pool| keys.iter().map(move |&key| (pool, key)));
                all.map(|file| files.contains_key(&file)).collect()
            }
            Transfer::Save(blocks) => Vec::from_iter(blocks.iter().map(|block| {
                let contents = match is_state(block) {
                    true => vec![shard.states[&block.id].clone()],
                    false => {
                        (0..BLOCK_TOKENS).map(|at| shard.cache[&(block.pool, block.id, at)].clone()).collect()
                    }
                };
                works() && files.insert((block.pool, block.key), contents).is_none()
            })),
            Transfer::Load(blocks) => Vec::from_iter(blocks.iter().map(|block| {
                let is_whole = works();
                for (at, history) in files[&(block.pool, block.key)].iter().enumerate() {
                    let history = if is_whole { history.clone() } else { Vec::new() };
                    match is_state(block) {
                        true => shard.states.insert(block.id, history),
                        false => shard.cache.insert((block.pool, block.id, at), history),
                    };
                }
                is_whole
            })),
        };
        self.world.scheduler.transferred(transfer, &done);
    }

    fn crash(&mut self) {
        self.open.drain(..).for_each(|transfer| self.world.scheduler.transferred(transfer, &[]));
        self.world.crash();
    }

    /// Gives how many tokens were computed.
    fn finish(&mut self) -> usize {
        let mut computed = 0;
        loop {
            self.plan();
            match self.world.in_flight.front() {
                Some(step) => {
                    computed += step.entries.iter().map(|entry| entry.positions.len()).sum::<usize>()
                }
                None if self.open.is_empty() => return computed,
                None => {}
            }
            self.world.answer();
            self.transfer(|| true);
        }
    }
}

#[test]
fn after_a_crash_a_prompt_and_its_copies_are_loaded_once_and_not_computed() {
    for pools in POOLS {
        let mut machine = Machine::new(pools);
        machine.world.submit(request(25, 1)).unwrap();
        assert_eq!(machine.finish(), 25);
        machine.crash();
        let copies = [(); 2].map(|()| machine.world.submit(request(25, 1)).unwrap());
        assert_eq!(machine.finish(), 2, "{pools:?}");
        assert!(copies.iter().all(|id| machine.world.transcripts[id] == undisturbed(&request(25, 1))));
    }
}

#[test]
fn no_answer_changes_and_no_block_is_lost_whatever_the_disk_does() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut machine = Machine::new(POOLS[seed as usize % POOLS.len()]);
        for _ in 0..200 {
            match random.u32(..40) {
                0 => machine.crash(),
                1 if !machine.world.requests.is_empty() => {
                    machine.world.cancel(random.u64(..machine.world.requests.len() as u64));
                }
                2..6 => {
                    let mut asked = request(random.u32(1..36), random.usize(1..12));
                    asked.prompt.push(random.u32(1..4));
                    let _ = machine.world.submit(asked);
                }
                6..20 => machine.transfer(|| random.u32(..10) > 0),
                _ => machine.world.answer(),
            }
            machine.plan();
        }
        machine.finish();
        let world = &machine.world;
        assert_eq!(world.scheduler.counts().blocks_in_use, 0, "seed {seed}");
        for (id, transcript) in world.transcripts.iter().filter(|(id, _)| !world.cancelled.contains(id)) {
            let was_blamed = matches!(transcript.end, Some(Err(_)));
            assert!(was_blamed || *transcript == undisturbed(&world.requests[*id as usize]), "seed {seed}");
        }
    }
}
