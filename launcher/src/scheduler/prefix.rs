//! The keys of prefix caching: each full block of a sequence is named by all the tokens and salts up to its end.

use sha2::{Digest, Sha256};
use std::hash::{Hash, Hasher};

/// 128 bits of SHA-256, so a prefix gets another's key neither by chance nor by design. It is the same in every
/// launcher, which the prefix cache on disk relies on.
pub type Key = [u8; 16];

struct Digesting(Sha256);

impl Hasher for Digesting {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("`key_of` reads the digest")
    }
}

fn key_of(contents: impl Hash) -> Key {
    let mut hasher = Digesting(Sha256::new());
    contents.hash(&mut hasher);
    *hasher.0.finalize().first_chunk().expect("a digest has 32 bytes")
}

/// Something beside the tokens that must be the same for two sequences to share a block: who may see the
/// block, or what else its contents depend on.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Salt {
    position: usize,
    digest: Key,
}

impl Salt {
    /// The salt counts for the block that holds `position`, and so for all later ones. Salts of different
    /// kinds differ whatever their values.
    pub fn new(position: usize, kind: &'static str, value: impl Hash) -> Self {
        Self { position, digest: key_of((kind, value)) }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        self.digest.into()
    }
}

pub struct Prefixes {
    /// `None` where nothing is shared. There are no keys then.
    block_tokens: Option<usize>,
    salts: Vec<Salt>,
    keys: Vec<Key>,
}

impl Prefixes {
    pub fn new(block_tokens: Option<usize>, salts: Vec<Salt>, tokens: &[u32]) -> Self {
        let mut prefixes = Self { block_tokens, salts, keys: Vec::new() };
        prefixes.follow(tokens);
        prefixes
    }

    /// Replaces every key.
    pub fn add_salt(&mut self, salt: Salt, tokens: &[u32]) {
        self.salts.push(salt);
        self.keys.clear();
        self.follow(tokens);
    }

    /// Adds the keys of newly filled blocks. It takes all the sequence's tokens, whenever they have grown.
    pub fn follow(&mut self, tokens: &[u32]) {
        let Some(block_tokens) = self.block_tokens else { return };
        for block in tokens.chunks_exact(block_tokens).skip(self.keys.len()) {
            let is_here = |salt: &&Salt| salt.position / block_tokens == self.keys.len();
            let salts: Vec<_> = self.salts.iter().filter(is_here).collect();
            self.keys.push(key_of((self.keys.last(), salts, block)));
        }
    }

    /// The keys of the blocks that lie wholly within the first `tokens`.
    pub fn within(&self, tokens: usize) -> &[Key] {
        let blocks = self.block_tokens.map_or(0, |block_tokens| tokens / block_tokens);
        &self.keys[..blocks.min(self.keys.len())]
    }

    pub fn are_shared(&self) -> bool {
        self.block_tokens.is_some()
    }

    pub fn tokens_in(&self, blocks: usize) -> usize {
        blocks * self.block_tokens.unwrap_or(0)
    }
}
