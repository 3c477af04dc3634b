//! Attention's inner loops: queries times keys, and weights times values.

use super::{BLOCK_TOKENS, MOST_VECTORS, Shape};
use crate::{array::View, element::Element, simd::Simd};

/// One KV head of one sequence, from some block on.
pub struct History<'a, S, E> {
    pub simd: S,
    pub cache: View<E>,
    pub blocks: &'a [i32],
    pub kv_head: usize,
    pub shape: Shape,
}

impl<S: Simd, E: Element> History<'_, S, E> {
    /// Few rows take more vectors at once, to have enough independent sums.
    const fn vectors(rows: usize) -> usize {
        if rows <= 2 { MOST_VECTORS } else { S::TILE_VECTORS }
    }

    /// The start of the head's part of the `index`th block, or of the last.
    #[inline(always)]
    fn block(&self, index: usize) -> *const E {
        let block = self.blocks[index.min(self.blocks.len() - 1)];
        self.cache.row_ptr(block as usize).wrapping_add(self.shape.head_offset(self.kv_head))
    }

    /// Fills each row of `scores` with its query's products with at least the first `tokens` keys.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    pub fn score<const ROWS: usize>(&self, tokens: usize, queries: &[[f32; ROWS]], scores: &mut [f32]) {
        let (simd, vectors, stride) = (self.simd, Self::vectors(ROWS), scores.len() / ROWS);
        for first in (0..tokens).step_by(vectors * S::LANES) {
            let (mut keys, mut coming) =
                ([std::ptr::null::<E>(); MOST_VECTORS], [std::ptr::null::<E>(); MOST_VECTORS]);
            for vector in 0..vectors {
                let token = first + vector * S::LANES;
                keys[vector] = self.block(token / BLOCK_TOKENS).wrapping_add(token % BLOCK_TOKENS);
                coming[vector] = self.block((token + MOST_VECTORS * S::LANES) / BLOCK_TOKENS);
            }
            let mut sums = [[simd.splat(0.0); MOST_VECTORS]; ROWS];
            for (dim, query) in queries.iter().enumerate() {
                let mut loaded = [simd.splat(0.0); MOST_VECTORS];
                for vector in 0..vectors {
                    // Blocks lie anywhere, so the hardware cannot guess the next one.
                    if (vector * S::LANES).is_multiple_of(BLOCK_TOKENS) {
                        simd.prefetch(coming[vector].wrapping_add(dim * BLOCK_TOKENS).cast());
                    }
                    // SAFETY: a block holds 16 tokens for each of the `key_dim` dimensions, and
                    // `LANES` divides 16.
                    loaded[vector] = unsafe { E::load(simd, keys[vector].add(dim * BLOCK_TOKENS)) };
                }
                for row in 0..ROWS {
                    for vector in 0..vectors {
                        sums[row][vector] =
                            simd.mul_add(loaded[vector], simd.splat(query[row]), sums[row][vector]);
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
            let dims: [_; MOST_VECTORS] =
                std::array::from_fn(|vector| (first + vector * S::LANES).min(padded_dim - S::LANES));
            let mut sums = [[simd.splat(0.0); MOST_VECTORS]; ROWS];
            for block in 0..tokens.div_ceil(BLOCK_TOKENS) {
                let (values, coming) = (values_of(block), values_of(block + 2));
                for token in block * BLOCK_TOKENS..tokens.min((block + 1) * BLOCK_TOKENS) {
                    let offset = token % BLOCK_TOKENS * padded_dim;
                    simd.prefetch(coming.wrapping_add(offset + first).cast());
                    let mut loaded = [simd.splat(0.0); MOST_VECTORS];
                    for vector in 0..vectors {
                        // SAFETY: a block holds `padded_dim` values for each of its 16 tokens.
                        loaded[vector] = unsafe { E::load(simd, values.add(offset + dims[vector])) };
                    }
                    for row in 0..ROWS {
                        // SAFETY: `token < tokens <= stride`, asserted above.
                        let weight = simd.splat(unsafe { *weights.get_unchecked(row * stride + token) });
                        for vector in 0..vectors {
                            sums[row][vector] = simd.mul_add(loaded[vector], weight, sums[row][vector]);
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

    /// As [`Self::mix`], where the values are the keys' first dimensions. A lane adds the tokens that
    /// are equal modulo 16, and the lanes are added in order at the end.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    pub fn mix_keys<const ROWS: usize>(&self, tokens: usize, weights: &[f32], results: &mut [f32]) {
        let (simd, dims, stride) = (self.simd, Self::vectors(ROWS), weights.len() / ROWS);
        let Shape { key_dim, value_dim, padded_dim, .. } = self.shape;
        assert!(tokens.next_multiple_of(BLOCK_TOKENS) <= stride && value_dim <= key_dim);
        for first in (0..value_dim).step_by(dims) {
            let mut lanes = [[[0.0; BLOCK_TOKENS]; MOST_VECTORS]; ROWS];
            for lane in (0..BLOCK_TOKENS).step_by(S::LANES) {
                let mut sums = [[simd.splat(0.0); MOST_VECTORS]; ROWS];
                for block in 0..tokens.div_ceil(BLOCK_TOKENS) {
                    let mut loaded = [simd.splat(0.0); MOST_VECTORS];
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
