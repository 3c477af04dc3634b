//! Names each full block of a sequence by all the tokens up to its end.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

/// 128 bits under a secret that each launcher draws, so two prefixes collide neither by chance nor by design.
pub type Key = [u64; 2];

static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);

pub struct Prefixes {
    /// `None` where nothing is shared. There are no keys then.
    block_tokens: Option<usize>,
    keys: Vec<Key>,
}

impl Prefixes {
    pub fn new(block_tokens: Option<usize>, tokens: &[u32]) -> Self {
        let mut prefixes = Self { block_tokens, keys: Vec::new() };
        prefixes.follow(tokens);
        prefixes
    }

    /// Call it with all the sequence's tokens, whenever they have grown.
    pub fn follow(&mut self, tokens: &[u32]) {
        let Some(block_tokens) = self.block_tokens else { return };
        for block in tokens.chunks_exact(block_tokens).skip(self.keys.len()) {
            let before = self.keys.last();
            self.keys.push([0u8, 1].map(|half| SECRET.hash_one((half, before, block))));
        }
    }

    /// The keys of the blocks that lie wholly within the first `tokens`.
    pub fn within(&self, tokens: usize) -> &[Key] {
        &self.keys[..self.block_tokens.map_or(0, |block_tokens| tokens / block_tokens).min(self.keys.len())]
    }

    pub fn tokens_in(&self, blocks: usize) -> usize {
        blocks * self.block_tokens.unwrap_or(0)
    }
}
