//! The KV cache's blocks: one pool for each group of layers that keep the same kind of state.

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

struct Pool {
    spec: PoolSpec,
    /// A stack: reusing the latest block first leaves the cache's other pages untouched.
    free: Vec<BlockId>,
}

pub struct Pools(Vec<Pool>);

impl Pools {
    pub fn new(specs: &[PoolSpec]) -> Self {
        Self(
            specs
                .iter()
                .map(|&spec| Pool { spec, free: (0..spec.blocks as BlockId).rev().collect() })
                .collect(),
        )
    }

    pub fn empty_tables(&self) -> Tables {
        vec![Vec::new(); self.0.len()]
    }

    pub fn could_ever_hold(&self, tokens: usize) -> bool {
        self.0.iter().all(|pool| pool.spec.blocks_for(tokens) <= pool.spec.blocks)
    }

    /// Whether a new sequence fits, leaving `spare` blocks in each pool that sequences grow into.
    pub fn has_room(&self, tokens: usize, spare: usize) -> bool {
        self.0.iter().all(|pool| {
            let spare = if matches!(pool.spec.growth, Growth::Fixed) { 0 } else { spare };
            pool.spec.blocks_for(tokens) + spare <= pool.free.len()
        })
    }

    /// Grows the tables to hold this many tokens, or changes nothing and returns false.
    pub fn grow(&mut self, tables: &mut Tables, tokens: usize) -> bool {
        let lacking =
            |pool: &Pool, table: &[BlockId]| pool.spec.blocks_for(tokens).saturating_sub(table.len());
        if self.0.iter().zip(&*tables).any(|(pool, table)| lacking(pool, table) > pool.free.len()) {
            return false;
        }
        for (pool, table) in self.0.iter_mut().zip(tables) {
            let kept = pool.free.len() - lacking(pool, table);
            table.extend(pool.free.drain(kept..).rev());
        }
        true
    }

    pub fn release(&mut self, tables: Tables) {
        for (pool, table) in self.0.iter_mut().zip(tables) {
            pool.free.extend(table.into_iter().rev());
        }
    }

    pub fn total(&self) -> usize {
        self.0.iter().map(|pool| pool.spec.blocks).sum()
    }

    pub fn in_use(&self) -> usize {
        self.total() - self.0.iter().map(|pool| pool.free.len()).sum::<usize>()
    }
}
