//! Paged attention's two matmuls: queries times keys, and softmax weights times values.

use super::{BLOCK_TOKENS, MAX_VECTORS, Shape};
use crate::{array::View, element::Element, ops::tiles::LINE_BYTES, simd::Simd};
use std::ops::Range;

/// A history is one KV head of one sequence, from some block on. A lane holds one element, or two of bf16.
pub struct History<'a, S, E, const IN_LANE: usize> {
    pub simd: S,
    pub cache: View<E>,
    pub blocks: &'a [i32],
    pub kv_head: usize,
    pub shape: Shape,
    /// This is empty unless the history comes from main memory. Then it points to the keys of each block, the
    /// values of each, and then those of what follows, in the order in which they are read.
    pub stream: &'a [*const E],
}

/// A stream is prefetched this many blocks ahead.
pub const AHEAD: usize = 8;

impl<S: Simd, E, const IN_LANE: usize> History<'_, S, E, IN_LANE> {
    /// Few rows take more vectors at once, to have enough independent sums.
    pub const fn vectors(rows: usize) -> usize {
        if rows <= 2 { MAX_VECTORS } else { S::TILE_VECTORS }
    }

    /// Returns the start of this head's data in the `index`th block, or in the last block.
    #[inline(always)]
    pub fn block(&self, index: usize) -> *const E {
        let block = self.blocks[index.min(self.blocks.len() - 1)];
        self.cache.row_ptr(block as usize).wrapping_add(self.shape.head_offset(self.kv_head))
    }

    /// Returns what to prefetch while reading this place of the stream. Blocks lie anywhere, so the hardware
    /// cannot guess the next one.
    #[inline(always)]
    fn ahead_of(&self, place: usize) -> Option<*const E> {
        self.stream.get(place + AHEAD).copied()
    }

    #[inline(always)]
    pub fn prefetch(&self, place: usize, bytes: Range<usize>) {
        if let Some(block) = self.ahead_of(place) {
            for at in bytes.step_by(LINE_BYTES) {
                self.simd.prefetch_far(block.wrapping_byte_add(at).cast());
            }
        }
    }
}

impl<S: Simd, E: Element, const IN_LANE: usize> History<'_, S, E, IN_LANE> {
    /// # Safety
    /// `from` must point to a vector's worth of lanes.
    #[inline(always)]
    unsafe fn load(&self, from: *const E) -> S::Vector {
        // SAFETY: the caller's promise.
        unsafe { if IN_LANE == 2 { self.simd.load(from.cast()) } else { E::load(self.simd, from) } }
    }

    #[inline(always)]
    fn add_product(&self, lanes: S::Vector, factor: f32, sum: S::Vector) -> S::Vector {
        match IN_LANE {
            2 => self.simd.dot_pairs(lanes, self.simd.splat(factor), sum),
            _ => self.simd.mul_add(lanes, self.simd.splat(factor), sum),
        }
    }

    /// Fills each row of `scores` with its query's dot products with at least the first `tokens` keys.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    pub fn score<const ROWS: usize>(&self, tokens: usize, queries: &[f32], scores: &mut [f32]) {
        let (simd, vectors, stride) = (self.simd, Self::vectors(ROWS), scores.len() / ROWS);
        let (steps, line) = (self.shape.key_dim / IN_LANE, BLOCK_TOKENS * IN_LANE);
        let queries: [_; ROWS] = std::array::from_fn(|row| &queries[row * steps..][..steps]);
        for first in (0..tokens).step_by(vectors * S::LANES) {
            let (mut keys, mut coming) =
                ([std::ptr::null::<E>(); MAX_VECTORS], [std::ptr::null::<E>(); MAX_VECTORS]);
            for vector in 0..vectors {
                let token = first + vector * S::LANES;
                keys[vector] = self.block(token / BLOCK_TOKENS).wrapping_add(token % BLOCK_TOKENS * IN_LANE);
                coming[vector] = self.block((token + MAX_VECTORS * S::LANES) / BLOCK_TOKENS);
            }
            // Asking for a line at each step keeps the memory busier than asking for whole blocks at once.
            let far: [_; MAX_VECTORS] = std::array::from_fn(|vector| {
                self.ahead_of((first + vector * S::LANES) / BLOCK_TOKENS).unwrap_or(keys[0])
            });
            let mut sums = [[simd.splat(0.0); MAX_VECTORS]; ROWS];
            for step in 0..steps {
                let mut loaded = [simd.splat(0.0); MAX_VECTORS];
                for vector in 0..vectors {
                    if (vector * S::LANES).is_multiple_of(BLOCK_TOKENS) {
                        simd.prefetch(coming[vector].wrapping_add(step * line).cast());
                        if !self.stream.is_empty() {
                            simd.prefetch_far(far[vector].wrapping_add(step * line).cast());
                        }
                    }
                    // SAFETY: a block holds 16 tokens for each of the `key_dim` dimensions, and
                    // `LANES` divides 16.
                    loaded[vector] = unsafe { self.load(keys[vector].add(step * line)) };
                }
                for row in 0..ROWS {
                    for vector in 0..vectors {
                        sums[row][vector] =
                            self.add_product(loaded[vector], queries[row][step], sums[row][vector]);
                    }
                }
            }
            for row in 0..ROWS {
                let scores = &mut scores[row * stride + first..][..vectors * S::LANES];
                for vector in 0..vectors {
                    // SAFETY: `scores` was just cut to hold these vectors.
                    unsafe { simd.store(scores.as_mut_ptr().add(vector * S::LANES), sums[row][vector]) };
                }
            }
        }
    }

    /// Fills each row of `results` with the first `tokens` values, weighted by its row of `weights`.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    pub fn mix<const ROWS: usize>(&self, tokens: usize, weights: &[f32], results: &mut [f32]) {
        let (simd, vectors, stride) = (self.simd, Self::vectors(ROWS), weights.len() / ROWS);
        let Shape { key_dim, padded_dim, .. } = self.shape;
        assert!(tokens <= stride && results.len() == ROWS * padded_dim);
        let values_of = |block| self.block(block).wrapping_add(BLOCK_TOKENS * key_dim);
        for first in (0..padded_dim).step_by(vectors * S::LANES) {
            // Past the last dimension, vectors repeat it.
            let dims: [_; MAX_VECTORS] =
                std::array::from_fn(|vector| (first + vector * S::LANES).min(padded_dim - S::LANES));
            let mut sums = [[simd.splat(0.0); MAX_VECTORS]; ROWS];
            for block in 0..tokens.div_ceil(BLOCK_TOKENS) {
                let (values, coming) = (values_of(block), values_of(block + 2));
                let first_token = block * BLOCK_TOKENS;
                let far = self.ahead_of(tokens.div_ceil(BLOCK_TOKENS) + block);
                for step in 0..BLOCK_TOKENS.min(tokens - first_token).div_ceil(IN_LANE) {
                    let lanes =
                        |block: *const E, dim| block.wrapping_add((step * padded_dim + dim) * IN_LANE);
                    for vector in (0..vectors).step_by(LINE_BYTES / (S::LANES * IN_LANE * size_of::<E>())) {
                        simd.prefetch(lanes(coming, dims[vector]).cast());
                        if let Some(far) = far {
                            let at = first * BLOCK_TOKENS + (step * vectors + vector) * S::LANES * IN_LANE;
                            simd.prefetch_far(far.wrapping_add(at).cast());
                        }
                    }
                    let mut loaded = [simd.splat(0.0); MAX_VECTORS];
                    for vector in 0..vectors {
                        // SAFETY: a block holds `padded_dim` values for each of its 16 tokens.
                        loaded[vector] = unsafe { self.load(lanes(values, dims[vector])) };
                    }
                    for row in 0..ROWS {
                        let at = row * stride + first_token / IN_LANE + step;
                        // SAFETY: this lies within the row, since `tokens <= stride` was asserted above.
                        let weight = unsafe { *weights.get_unchecked(at) };
                        for vector in 0..vectors {
                            sums[row][vector] = self.add_product(loaded[vector], weight, sums[row][vector]);
                        }
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..vectors {
                    // SAFETY: each row of `results` holds `padded_dim` floats, asserted above.
                    unsafe {
                        simd.store(
                            results.as_mut_ptr().add(row * padded_dim + dims[vector]),
                            sums[row][vector],
                        )
                    };
                }
            }
        }
    }

    /// Works as [`Self::mix`], where the values are the keys' first dimensions. A lane adds the tokens that
    /// are equal modulo 16, and the lanes are added in order at the end.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    pub fn mix_keys<const ROWS: usize>(&self, tokens: usize, weights: &[f32], results: &mut [f32]) {
        let (simd, dims, stride) = (self.simd, Self::vectors(ROWS), weights.len() / ROWS);
        let Shape { key_dim, value_dim, padded_dim, .. } = self.shape;
        assert!(tokens.next_multiple_of(BLOCK_TOKENS) <= stride && value_dim <= key_dim);
        for first in (0..value_dim).step_by(dims) {
            let mut lanes = [[[0.0; BLOCK_TOKENS]; MAX_VECTORS]; ROWS];
            for lane in (0..BLOCK_TOKENS).step_by(S::LANES) {
                let mut sums = [[simd.splat(0.0); MAX_VECTORS]; ROWS];
                for block in 0..tokens.div_ceil(BLOCK_TOKENS) {
                    let mut loaded = [simd.splat(0.0); MAX_VECTORS];
                    for dim in 0..dims {
                        let offset = (first + dim).min(value_dim - 1) * BLOCK_TOKENS + lane;
                        // SAFETY: a block holds 16 tokens for each of the `key_dim` dimensions.
                        loaded[dim] = unsafe { E::load(simd, self.block(block).add(offset)) };
                    }
                    for row in 0..ROWS {
                        let at = row * stride + block * BLOCK_TOKENS + lane;
                        // SAFETY: each row holds weights for whole blocks, asserted above.
                        let weight = unsafe { simd.load(weights.as_ptr().add(at)) };
                        for dim in 0..dims {
                            sums[row][dim] = simd.mul_add(loaded[dim], weight, sums[row][dim]);
                        }
                    }
                }
                for row in 0..ROWS {
                    for dim in 0..dims {
                        // SAFETY: `LANES` divides 16.
                        unsafe { simd.store(lanes[row][dim].as_mut_ptr().add(lane), sums[row][dim]) };
                    }
                }
            }
            for row in 0..ROWS {
                for dim in 0..dims {
                    results[row * padded_dim + first + dim] = lanes[row][dim].iter().sum();
                }
            }
        }
    }
}
