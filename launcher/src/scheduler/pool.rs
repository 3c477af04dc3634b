//! The KV cache blocks of one group of layers that keep the same kind of state.
//!
//! A block that has been computed is published, for prefix caching, under the key of all tokens up to its end.
//! Any number of sequences may then read it, and it stays after the last of them until the pool has no other to give.

use super::prefix::Key;
use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
};

pub type BlockId = u32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Full,
    /// A token reads only so many, itself included.
    Windowed(usize),
    /// One block holds a sequence's state, whatever its length.
    Recurrent,
}

#[derive(Clone, Copy, Debug)]
pub struct PoolSpec {
    pub kind: Kind,
    /// The back end's block size, which the shards' `Info` gives.
    pub block_tokens: usize,
    pub blocks: usize,
}

impl PoolSpec {
    pub(super) fn blocks_for(&self, tokens: usize) -> usize {
        if self.kind == Kind::Recurrent { 1 } else { tokens.div_ceil(self.block_tokens) }
    }

    /// The first block that this position, or any later one, reads.
    pub(super) fn first_read(&self, position: usize) -> usize {
        match self.kind {
            Kind::Windowed(window) => (position + 1).saturating_sub(window) / self.block_tokens,
            _ => 0,
        }
    }

    /// Which of a sequence's first `skipped` blocks must be cached for it to start after them.
    pub(super) fn needed_to_skip(&self, skipped: usize) -> Range<usize> {
        match self.kind {
            Kind::Recurrent => skipped.saturating_sub(1)..skipped,
            _ => self.first_read(skipped * self.block_tokens)..skipped,
        }
    }

    /// The maximum number of blocks that one sequence holds, however long it is.
    pub(super) fn max_held(&self, step_tokens: usize) -> usize {
        match self.kind {
            Kind::Windowed(window) => self.blocks_for(window + step_tokens) + 1,
            _ => usize::MAX,
        }
    }
}

#[derive(Clone, Default)]
struct Block {
    users: u32,
    key: Option<Key>,
    /// When a sequence last gave it back, which is its place in `Pool::idle`.
    released: u64,
}

pub struct Pool {
    pub spec: PoolSpec,
    blocks: Vec<Block>,
    /// The free blocks are a stack: reusing the latest block first leaves the cache's other pages untouched.
    free: Vec<BlockId>,
    published: HashMap<Key, BlockId>,
    /// The blocks that are published and have no users, the longest unused first.
    idle: BTreeMap<u64, BlockId>,
    releases: u64,
}

impl Pool {
    pub fn new(spec: PoolSpec) -> Self {
        Self {
            spec,
            blocks: vec![Block::default(); spec.blocks],
            free: (0..spec.blocks as BlockId).rev().collect(),
            published: HashMap::new(),
            idle: BTreeMap::new(),
            releases: 0,
        }
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    pub fn take(&mut self) -> BlockId {
        let id = self.free.pop().or_else(|| Some(self.idle.pop_first()?.1)).expect("a block is available");
        let before = std::mem::replace(&mut self.blocks[id as usize], Block { users: 1, ..Block::default() });
        if let Some(key) = before.key {
            self.published.remove(&key);
        }
        id
    }

    pub fn share(&mut self, key: &Key) -> BlockId {
        let id = self.published[key];
        let block = &mut self.blocks[id as usize];
        if block.users == 0 {
            self.idle.remove(&block.released);
        }
        block.users += 1;
        id
    }

    pub fn give_back(&mut self, id: BlockId) {
        self.releases += 1;
        self.blocks[id as usize].released = self.releases;
        self.give_back_unused(id);
    }

    /// The block keeps its place in the order of eviction, since no sequence has read it.
    pub fn give_back_unused(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        block.users -= 1;
        match (block.users, block.key) {
            (0, None) => self.free.push(id),
            (0, Some(_)) => _ = self.idle.insert(block.released, id),
            _ => {}
        }
    }

    /// Where the key has a block already, this one stays private.
    pub fn publish(&mut self, id: BlockId, key: Key) {
        self.published.entry(key).or_insert_with(|| {
            self.blocks[id as usize].key = Some(key);
            id
        });
    }

    /// Frees the key's block, unless it has users.
    pub fn forget(&mut self, key: &Key) {
        if self.has(key) && !self.is_in_use(key) {
            let id = self.share(key);
            self.published.remove(key);
            self.blocks[id as usize].key = None;
            self.give_back(id);
        }
    }

    pub fn has(&self, key: &Key) -> bool {
        self.published.contains_key(key)
    }

    pub fn is_in_use(&self, key: &Key) -> bool {
        self.blocks[self.published[key] as usize].users > 0
    }
}
