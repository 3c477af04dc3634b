//! Attention's two matmuls over an integer KV cache. A code costs a mask and a conversion.

use super::{
    super::{BLOCK_TOKENS, MAX_VECTORS, Shape, matmuls::History},
    codes::Codes,
};
use crate::simd::Simd;

impl<S: Simd> History<'_, S, i32, 1> {
    /// Works as [`Self::score`], with each row's `factors` and `constants` from [`Codes::spread`]. It also
    /// fills `value_scales`, which is as long as a row of `scores`.
    #[inline(always)]
    pub fn score_codes<const ROWS: usize>(
        &self,
        codes: &Codes,
        tokens: usize,
        (factors, constants): (&[f32], [f32; ROWS]),
        scores: &mut [f32],
        value_scales: &mut [f32],
    ) {
        let (simd, vectors, stride) = (self.simd, Self::vectors(ROWS), value_scales.len());
        let (masks, words) = (codes.masks(), self.shape.values_offset / BLOCK_TOKENS - 1);
        let steps = words * masks.len();
        assert!(factors.len() == ROWS * steps && scores.len() == ROWS * stride);
        assert!(tokens.next_multiple_of(vectors * S::LANES) <= stride);
        for first in (0..tokens).step_by(vectors * S::LANES) {
            let (mut keys, mut coming) =
                ([std::ptr::null::<i32>(); MAX_VECTORS], [std::ptr::null::<i32>(); MAX_VECTORS]);
            for vector in 0..vectors {
                let token = first + vector * S::LANES;
                keys[vector] = self.block(token / BLOCK_TOKENS).wrapping_add(token % BLOCK_TOKENS);
                coming[vector] = self.block((token + MAX_VECTORS * S::LANES) / BLOCK_TOKENS);
            }
            for token in (first..tokens.min(first + vectors * S::LANES)).step_by(BLOCK_TOKENS) {
                self.prefetch(token / BLOCK_TOKENS, 0..self.shape.values_offset * size_of::<i32>());
            }
            let mut sums = [[simd.splat(0.0); MAX_VECTORS]; ROWS];
            for word in 0..words {
                let mut loaded = [simd.splat(0.0); MAX_VECTORS];
                for vector in 0..vectors {
                    if (vector * S::LANES).is_multiple_of(BLOCK_TOKENS) {
                        simd.prefetch(coming[vector].wrapping_add(word * BLOCK_TOKENS).cast());
                    }
                    // SAFETY: a block holds 16 tokens for each word of a key, and `LANES` divides 16.
                    loaded[vector] = unsafe { simd.load(keys[vector].add(word * BLOCK_TOKENS).cast()) };
                }
                // SAFETY: each row has a factor for each field of each word, asserted above.
                unsafe {
                    self.add_fields(masks, loaded, factors.as_ptr().add(word * masks.len()), steps, &mut sums)
                };
            }
            for vector in 0..vectors {
                let at = first + vector * S::LANES;
                // SAFETY: the scales follow a key's words, and each row has space for whole passes.
                unsafe {
                    let scales = simd.load(keys[vector].add(words * BLOCK_TOKENS).cast());
                    simd.store(value_scales.as_mut_ptr().add(at), simd.second_of_pairs(scales));
                    for row in 0..ROWS {
                        let product = simd.add(sums[row][vector], simd.splat(constants[row]));
                        simd.store(
                            scores.as_mut_ptr().add(row * stride + at),
                            simd.mul(product, simd.first_of_pairs(scales)),
                        );
                    }
                }
            }
        }
    }

    /// Works as [`Self::mix`] on the masked fields. `weights` must cover whole blocks.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    pub fn mix_codes<const ROWS: usize>(
        &self,
        codes: &Codes,
        tokens: usize,
        weights: &[f32],
        results: &mut [f32],
    ) {
        let (simd, vectors, stride) = (self.simd, Self::vectors(ROWS), weights.len() / ROWS);
        let (Shape { padded_dim, values_offset, .. }, masks) = (self.shape, codes.masks());
        let (blocks, words) = (tokens.div_ceil(BLOCK_TOKENS), BLOCK_TOKENS / masks.len());
        assert!(blocks * BLOCK_TOKENS <= stride && results.len() == ROWS * padded_dim);
        for first in (0..padded_dim).step_by(vectors * S::LANES) {
            // Past the last dimension, vectors repeat it.
            let dims: [_; MAX_VECTORS] =
                std::array::from_fn(|vector| (first + vector * S::LANES).min(padded_dim - S::LANES));
            let mut sums = [[simd.splat(0.0); MAX_VECTORS]; ROWS];
            for block in 0..blocks {
                let values = self.block(block).wrapping_add(values_offset);
                let coming = self.block(block + 2).wrapping_add(values_offset);
                let (end, dim_bytes) = (padded_dim.min(first + vectors * S::LANES), words * size_of::<i32>());
                self.prefetch(blocks + block, first * dim_bytes..end * dim_bytes);
                for word in 0..words {
                    let mut loaded = [simd.splat(0.0); MAX_VECTORS];
                    for vector in 0..vectors {
                        let at = word * padded_dim + dims[vector];
                        if (vector * S::LANES).is_multiple_of(BLOCK_TOKENS) {
                            simd.prefetch(coming.wrapping_add(at).cast());
                        }
                        // SAFETY: a block holds `words` rows of `padded_dim` words.
                        loaded[vector] = unsafe { simd.load(values.add(at).cast()) };
                    }
                    let token = block * BLOCK_TOKENS + word * masks.len();
                    // SAFETY: each row holds weights for whole blocks, asserted above.
                    unsafe { self.add_fields(masks, loaded, weights.as_ptr().add(token), stride, &mut sums) };
                }
            }
            for row in 0..ROWS {
                for vector in 0..vectors {
                    let at = row * padded_dim + dims[vector];
                    // SAFETY: each row of `results` holds `padded_dim` floats, asserted above.
                    unsafe { simd.store(results.as_mut_ptr().add(at), sums[row][vector]) };
                }
            }
        }
    }

    /// Adds each field of `words`, times each row's factor for that field, to the row's sums.
    ///
    /// # Safety
    /// `factors` must point to `ROWS` rows, `stride` apart, with a factor for each mask.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    unsafe fn add_fields<const ROWS: usize>(
        &self,
        masks: &[u32],
        words: [S::Vector; MAX_VECTORS],
        factors: *const f32,
        stride: usize,
        sums: &mut [[S::Vector; MAX_VECTORS]; ROWS],
    ) {
        let (simd, vectors) = (self.simd, Self::vectors(ROWS));
        for (field, &mask) in masks.iter().enumerate() {
            let mut fields = words;
            for vector in 0..vectors {
                fields[vector] = simd.to_floats(simd.and(words[vector], simd.splat_word(mask)));
            }
            for row in 0..ROWS {
                // SAFETY: the caller's promise.
                let factor = simd.splat(unsafe { *factors.add(row * stride + field) });
                for vector in 0..vectors {
                    sums[row][vector] = simd.mul_add(fields[vector], factor, sums[row][vector]);
                }
            }
        }
    }
}
