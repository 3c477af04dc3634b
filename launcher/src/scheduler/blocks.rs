//! The KV cache's blocks: one pool for each group of layers that keep the same kind of state.
//!
//! A full block that has been computed is published under the key of all tokens up to its end. Any number of
//! sequences may then read it, and it stays after the last of them until its room is needed.

use super::prefix::Key;
use std::collections::{BTreeMap, HashMap};

pub type BlockId = u32;

/// One list of blocks for each pool.
pub type Tables = Vec<Vec<BlockId>>;

#[derive(Clone, Copy, Debug)]
pub enum Growth {
    /// One block for every so many tokens.
    Paged(usize),
    /// One block, whatever the length: a recurrent layer's state.
    Fixed,
}

#[derive(Clone, Copy, Debug)]
pub struct PoolSpec {
    pub growth: Growth,
    pub blocks: usize,
}

impl PoolSpec {
    fn blocks_for(&self, tokens: usize) -> usize {
        match self.growth {
            Growth::Paged(block_tokens) => tokens.div_ceil(block_tokens),
            Growth::Fixed => 1,
        }
    }
}

#[derive(Clone, Default)]
struct Block {
    users: u32,
    key: Option<Key>,
    /// Its place in `Pool::idle`, while it is there.
    released: u64,
}

struct Pool {
    spec: PoolSpec,
    blocks: Vec<Block>,
    /// A stack: reusing the latest block first leaves the cache's other pages untouched.
    free: Vec<BlockId>,
    published: HashMap<Key, BlockId>,
    /// Published and without users, the longest unused first.
    idle: BTreeMap<u64, BlockId>,
    releases: u64,
}

impl Pool {
    fn new(spec: PoolSpec) -> Self {
        Self {
            spec,
            blocks: vec![Block::default(); spec.blocks],
            free: (0..spec.blocks as BlockId).rev().collect(),
            published: HashMap::new(),
            idle: BTreeMap::new(),
            releases: 0,
        }
    }

    fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    fn take(&mut self) -> BlockId {
        let id = self.free.pop().or_else(|| Some(self.idle.pop_first()?.1)).expect("a block is available");
        let before = std::mem::replace(&mut self.blocks[id as usize], Block { users: 1, ..Block::default() });
        if let Some(key) = before.key {
            self.published.remove(&key);
        }
        id
    }

    fn share(&mut self, key: &Key) -> BlockId {
        let id = self.published[key];
        let block = &mut self.blocks[id as usize];
        if block.users == 0 {
            self.idle.remove(&block.released);
        }
        block.users += 1;
        id
    }

    fn give_back(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        block.users -= 1;
        match (block.users, block.key) {
            (0, None) => self.free.push(id),
            (0, Some(_)) => {
                self.releases += 1;
                block.released = self.releases;
                self.idle.insert(self.releases, id);
            }
            _ => {}
        }
    }
}

pub struct Pools(Vec<Pool>);

impl Pools {
    pub fn new(specs: &[PoolSpec]) -> Self {
        Self(specs.iter().copied().map(Pool::new).collect())
    }

    /// The tokens in a block, unless a layer keeps a state that cannot be resumed from the middle.
    pub fn shareable_block_tokens(&self) -> Option<usize> {
        let sizes = self.0.iter().map(|pool| match pool.spec.growth {
            Growth::Paged(block_tokens) => Some(block_tokens),
            Growth::Fixed => None,
        });
        sizes.min().flatten()
    }

    pub fn could_ever_hold(&self, tokens: usize) -> bool {
        self.0.iter().all(|pool| pool.spec.blocks_for(tokens) <= pool.spec.blocks)
    }

    /// The leading keys that every pool has a block for.
    pub fn cached<'a>(&self, keys: &'a [Key]) -> &'a [Key] {
        let is_held = |key: &&Key| self.0.iter().all(|pool| pool.published.contains_key(*key));
        &keys[..keys.iter().take_while(is_held).count()]
    }

    /// Whether a new sequence fits, leaving `spare` blocks in each pool that sequences grow into.
    pub fn has_room(&self, cached: &[Key], tokens: usize, spare: usize) -> bool {
        self.0.iter().all(|pool| {
            let spare = if matches!(pool.spec.growth, Growth::Fixed) { 0 } else { spare };
            let in_use = cached.iter().filter(|&key| pool.blocks[pool.published[key] as usize].users > 0);
            pool.spec.blocks_for(tokens) - in_use.count() + spare <= pool.available()
        })
    }

    /// New tables that start with the `cached` blocks.
    pub fn share(&mut self, cached: &[Key]) -> Tables {
        self.0.iter_mut().map(|pool| cached.iter().map(|key| pool.share(key)).collect()).collect()
    }

    /// Grows the tables to hold this many tokens, or changes nothing and returns false.
    pub fn grow(&mut self, tables: &mut Tables, tokens: usize) -> bool {
        let lacking =
            |pool: &Pool, table: &[BlockId]| pool.spec.blocks_for(tokens).saturating_sub(table.len());
        if self.0.iter().zip(&*tables).any(|(pool, table)| lacking(pool, table) > pool.available()) {
            return false;
        }
        for (pool, table) in self.0.iter_mut().zip(tables) {
            table.extend((0..lacking(pool, table)).map(|_| pool.take()));
        }
        true
    }

    /// Offers the tables' `index`th blocks to others. Where a pool has the key already, ours stays private.
    pub fn publish(&mut self, tables: &Tables, index: usize, key: Key) {
        for (pool, table) in self.0.iter_mut().zip(tables) {
            pool.published.entry(key).or_insert_with(|| {
                pool.blocks[table[index] as usize].key = Some(key);
                table[index]
            });
        }
    }

    /// From the end, so that a prefix outlasts what follows it.
    pub fn release(&mut self, tables: Tables) {
        for (pool, table) in self.0.iter_mut().zip(tables) {
            table.into_iter().rev().for_each(|id| pool.give_back(id));
        }
    }

    pub fn total(&self) -> usize {
        self.0.iter().map(|pool| pool.spec.blocks).sum()
    }

    pub fn in_use(&self) -> usize {
        self.total() - self.0.iter().map(Pool::available).sum::<usize>()
    }
}
