//! The two matmuls between some heads and a batch of entries. Every row is padded with zeros to [`PADDING`].

use crate::simd::Simd;

/// This many entries are read from the cache at a time.
pub const BATCH: usize = 32;
/// A tile has this many heads, so their number is padded to a multiple of it.
pub const HEADS: usize = 4;
/// This is the widest tile of any instruction set.
pub const PADDING: usize = 64;
const MAX_VECTORS: usize = 4;

/// Fills `scores`, `[heads, BATCH]`, from `queries`, `[heads, dim]`, and `keys`, `[BATCH, dim]`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
pub fn score<S: Simd>(simd: S, queries: &[f32], keys: &[f32], scores: &mut [[f32; BATCH]]) {
    let dim = keys.len() / BATCH;
    assert!(dim.is_multiple_of(PADDING) && queries.len() == scores.len() * dim);
    for (tile, keys) in keys.chunks_exact(S::TILE_VECTORS * dim).enumerate() {
        for (queries, scores) in queries.chunks_exact(HEADS * dim).zip(scores.as_chunks_mut::<HEADS>().0) {
            let mut sums = [[simd.splat(0.0); MAX_VECTORS]; HEADS];
            for at in (0..dim).step_by(S::LANES) {
                let mut loaded = [simd.splat(0.0); MAX_VECTORS];
                for key in 0..S::TILE_VECTORS {
                    // SAFETY: the chunk holds so many rows of `dim`, a multiple of the lanes.
                    loaded[key] = unsafe { simd.load(keys.as_ptr().add(key * dim + at)) };
                }
                for head in 0..HEADS {
                    // SAFETY: as above.
                    let query = unsafe { simd.load(queries.as_ptr().add(head * dim + at)) };
                    for key in 0..S::TILE_VECTORS {
                        sums[head][key] = simd.mul_add(loaded[key], query, sums[head][key]);
                    }
                }
            }
            for head in 0..HEADS {
                for key in 0..S::TILE_VECTORS {
                    scores[head][tile * S::TILE_VECTORS + key] = simd.fold(
                        sums[head][key],
                        #[inline(always)]
                        |a, b| simd.add(a, b),
                    );
                }
            }
        }
    }
}

/// Multiplies each head's row of `results`, `[heads, dim]`, by its `kept`, and adds the weighted `values`.
/// Those are rows of `stride`, of which the first `dim` columns count.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
pub fn mix<S: Simd>(
    simd: S,
    (weights, kept): (&[[f32; BATCH]], &[f32]),
    (values, stride): (&[f32], usize),
    results: &mut [f32],
) {
    let dim = results.len() / weights.len();
    assert!(dim.is_multiple_of(PADDING) && dim <= stride && values.len() <= BATCH * stride);
    for first in (0..dim).step_by(S::TILE_WIDTH) {
        let tiles = weights.as_chunks::<HEADS>().0.iter().zip(kept.as_chunks::<HEADS>().0);
        for ((weights, kept), results) in tiles.zip(results.chunks_exact_mut(HEADS * dim)) {
            let results = results.as_mut_ptr();
            let mut sums = [[simd.splat(0.0); MAX_VECTORS]; HEADS];
            // SAFETY: every row has `dim` floats or more, which is a multiple of a tile's width.
            unsafe {
                let place = |head: usize, vector: usize| results.add(head * dim + first + vector * S::LANES);
                for head in 0..HEADS {
                    for vector in 0..S::TILE_VECTORS {
                        sums[head][vector] = simd.mul(simd.load(place(head, vector)), simd.splat(kept[head]));
                    }
                }
                for (entry, values) in (0..BATCH).zip(values.chunks_exact(stride)) {
                    let mut loaded = [simd.splat(0.0); MAX_VECTORS];
                    for vector in 0..S::TILE_VECTORS {
                        loaded[vector] = simd.load(values.as_ptr().add(first + vector * S::LANES));
                    }
                    for head in 0..HEADS {
                        let weight = simd.splat(weights[head][entry]);
                        for vector in 0..S::TILE_VECTORS {
                            sums[head][vector] = simd.mul_add(loaded[vector], weight, sums[head][vector]);
                        }
                    }
                }
                for head in 0..HEADS {
                    for vector in 0..S::TILE_VECTORS {
                        simd.store(place(head, vector), sums[head][vector]);
                    }
                }
            }
        }
    }
}

/// Copies heads of `dim` floats to the padded rows of `out`, with the scale applied. Spare rows get zeros.
pub fn gather_queries(heads: &[f32], dim: usize, scale: f32, out: &mut [f32]) {
    out.fill(0.0);
    for (out, head) in out.chunks_exact_mut(dim.next_multiple_of(PADDING)).zip(heads.chunks_exact(dim)) {
        out.iter_mut().zip(head).for_each(|(out, value)| *out = value * scale);
    }
}
