//! The block tables of paged attention: which blocks of the KV cache each sequence holds, in every pool.

use super::{
    pool::{BlockId, Kind, Pool, PoolSpec},
    prefix::Key,
};
use std::ops::{Index, IndexMut};

#[derive(Default)]
pub struct Table {
    pub blocks: Vec<BlockId>,
    /// The blocks before this lie behind a window. They belong to others, and are never read.
    pub first_held: usize,
}

#[derive(Default)]
pub struct Holding {
    /// A block table for each pool.
    pub tables: Vec<Table>,
    /// Blocks of the recurrent pool that a step is to copy the sequence's state from or to.
    pub snapshots: Vec<BlockId>,
}

pub struct Pools {
    pools: Vec<Pool>,
    step_tokens: usize,
}

impl Pools {
    pub fn new(specs: &[PoolSpec], step_tokens: usize) -> Self {
        Self { pools: specs.iter().copied().map(Pool::new).collect(), step_tokens }
    }

    /// The tokens in a block, unless no snapshot fits beside a sequence's own state.
    pub fn shareable_block_tokens(&self) -> Option<usize> {
        let cramped = self.specs().any(|spec| spec.kind == Kind::Recurrent && spec.blocks < 2);
        self.specs().map(|spec| spec.block_tokens).next().filter(|_| !cramped)
    }

    pub fn has_states(&self) -> bool {
        self.specs().any(|spec| spec.kind == Kind::Recurrent)
    }

    pub fn is_past_a_window(&self, position: usize) -> bool {
        self.specs().any(|spec| matches!(spec.kind, Kind::Windowed(window) if position > window))
    }

    pub fn could_ever_hold(&self, tokens: usize) -> bool {
        self.specs().all(|spec| spec.blocks_for(tokens).min(spec.max_held(self.step_tokens)) <= spec.blocks)
    }

    /// The longest run of leading keys that a sequence can start after.
    pub fn cached<'a>(&self, keys: &'a [Key]) -> &'a [Key] {
        &keys[..self.skippable(keys.len(), |pool, at| self.pools[pool].has(&keys[at]))]
    }

    /// How many leading keys the layers that keep every token have blocks for.
    pub fn seen(&self, keys: &[Key]) -> usize {
        self.held_in_full(keys.len(), |pool, at| self.pools[pool].has(&keys[at]))
    }

    /// Like [`Self::cached`], for so many blocks. `has` takes a pool and a block's place in the sequence.
    pub fn skippable(&self, blocks: usize, has: impl Fn(usize, usize) -> bool) -> usize {
        let mut skipped = self.held_in_full(blocks, &has);
        let partial = || self.specs().enumerate().filter(|(_, spec)| spec.kind != Kind::Full);
        while let Some(fewer) =
            partial().find_map(|(pool, spec)| spec.needed_to_skip(skipped).find(|&at| !has(pool, at)))
        {
            skipped = fewer;
        }
        skipped
    }

    pub fn held_in_full(&self, blocks: usize, has: impl Fn(usize, usize) -> bool) -> usize {
        let full = || self.specs().enumerate().filter(|(_, spec)| spec.kind == Kind::Full);
        (0..blocks).take_while(|&at| full().all(|(pool, _)| has(pool, at))).count()
    }

    /// How many of each pool's available blocks a new sequence needs.
    pub fn needs(&self, cached: &[Key], tokens: usize) -> Vec<usize> {
        let needs = self.pools.iter().map(|pool| {
            let (spec, shared) = (pool.spec, pool.spec.needed_to_skip(cached.len()));
            let needed = match spec.kind {
                Kind::Recurrent => 1 + shared.len(),
                _ => (spec.blocks_for(tokens) - shared.start).min(spec.max_held(self.step_tokens)),
            };
            needed - cached[shared].iter().filter(|key| pool.is_in_use(key)).count()
        });
        needs.collect()
    }

    /// Adds, for each pool, the blocks that a running sequence is about to need: one to grow into and, under
    /// a window, those that the rest of its prompt will take.
    pub fn reserve(&self, holding: &Holding, prompt_len: usize, reserved: &mut [usize]) {
        for ((spec, table), reserved) in self.specs().zip(&holding.tables).zip(reserved) {
            if spec.kind != Kind::Recurrent {
                let last = table.first_held.saturating_add(spec.max_held(self.step_tokens));
                *reserved += 1 + spec.blocks_for(prompt_len).min(last).saturating_sub(table.blocks.len());
            }
        }
    }

    pub fn can_supply(&self, needs: &[usize], reserved: &[usize]) -> bool {
        (0..self.pools.len()).all(|index| needs[index] + reserved[index] <= self.pools[index].available())
    }

    /// Whether these needs could be met if only these sequences ran. Each comes with its prompt's length.
    pub fn would_fit_beside<'a>(
        &self,
        others: impl Iterator<Item = (&'a Holding, usize)>,
        needs: &[usize],
    ) -> bool {
        let mut taken = needs.to_vec();
        for (holding, prompt_len) in others {
            self.reserve(holding, prompt_len, &mut taken);
            for (taken, table) in taken.iter_mut().zip(&holding.tables) {
                *taken += table.blocks.len() - table.first_held;
            }
        }
        self.specs().zip(taken).all(|(spec, taken)| taken <= spec.blocks)
    }

    /// Makes tables that start with the `cached` blocks and hold `tokens`; under a window, only one step's.
    pub fn admit(&mut self, cached: &[Key], tokens: usize) -> Holding {
        let mut holding = Holding::default();
        for pool in &mut self.pools {
            let needed = pool.spec.needed_to_skip(cached.len());
            let shared = cached[needed.clone()].iter().map(|key| pool.share(key));
            let blocks = std::iter::repeat_n(0, needed.start).chain(shared).collect();
            let mut table = Table { blocks, first_held: needed.start };
            if pool.spec.kind == Kind::Recurrent {
                holding.snapshots.extend(std::mem::take(&mut table).blocks.pop());
            }
            holding.tables.push(table);
        }
        let step_tokens = self.step_tokens;
        self.grow_each(&mut holding, |spec| match spec.kind {
            Kind::Windowed(_) => tokens.min(cached.len() * spec.block_tokens + step_tokens),
            _ => tokens,
        });
        holding
    }

    /// Grows the tables to hold this many tokens, or changes nothing and returns false.
    pub fn grow(&mut self, holding: &mut Holding, tokens: usize) -> bool {
        self.grow_each(holding, |_| tokens)
    }

    fn grow_each(&mut self, holding: &mut Holding, tokens: impl Fn(&PoolSpec) -> usize) -> bool {
        let lacking = |pool: &Pool, table: &Table| {
            pool.spec.blocks_for(tokens(&pool.spec)).saturating_sub(table.blocks.len())
        };
        if self.pools.iter().zip(&holding.tables).any(|(pool, table)| lacking(pool, table) > pool.available())
        {
            return false;
        }
        for (pool, table) in self.pools.iter_mut().zip(&mut holding.tables) {
            let count = lacking(pool, table);
            table.blocks.extend((0..count).map(|_| pool.take()));
        }
        true
    }

    /// Offers the tables' `index`th blocks to others.
    pub fn publish(&mut self, holding: &Holding, index: usize, key: Key) {
        for (pool, table) in self.pools.iter_mut().zip(&holding.tables) {
            if pool.spec.kind != Kind::Recurrent {
                pool.publish(table.blocks[index], key);
            }
        }
    }

    /// Gives back the blocks that no position from `computed` on reads.
    pub fn slide(&mut self, holding: &mut Holding, computed: usize) {
        for (pool, table) in self.pools.iter_mut().zip(&mut holding.tables) {
            while table.first_held < pool.spec.first_read(computed) {
                pool.give_back(table.blocks[table.first_held]);
                table.first_held += 1;
            }
        }
    }

    /// Gives blocks back from the end, so that a prefix outlasts what follows it.
    pub fn release(&mut self, holding: Holding) {
        for (pool, table) in self.pools.iter_mut().zip(holding.tables) {
            table.blocks[table.first_held..].iter().rev().for_each(|&id| pool.give_back(id));
        }
        if let Some(states) = self.states() {
            holding.snapshots.into_iter().for_each(|id| states.give_back(id));
        }
    }

    pub fn states(&mut self) -> Option<&mut Pool> {
        self.pools.iter_mut().find(|pool| pool.spec.kind == Kind::Recurrent)
    }

    pub fn total(&self) -> usize {
        self.specs().map(|spec| spec.blocks).sum()
    }

    pub fn in_use(&self) -> usize {
        self.total() - self.pools.iter().map(Pool::available).sum::<usize>()
    }

    pub fn specs(&self) -> impl Iterator<Item = &PoolSpec> {
        self.pools.iter().map(|pool| &pool.spec)
    }
}

impl Index<usize> for Pools {
    type Output = Pool;

    fn index(&self, index: usize) -> &Pool {
        &self.pools[index]
    }
}

impl IndexMut<usize> for Pools {
    fn index_mut(&mut self, index: usize) -> &mut Pool {
        &mut self.pools[index]
    }
}
