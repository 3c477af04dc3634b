//! What dense and quantized products share: cutting rows into tiles, and dealing them to threads.

use super::matrix::GROUP;
use crate::{array::View, pool::Pool, simd::Simd};
use std::ops::Range;

pub const LINE_BYTES: usize = 64;
/// Across the widest tile.
pub const MOST_VECTORS: usize = 8;
/// Activations that meet every group of outputs before moving on. They stay in a second-level cache.
const BLOCK_BYTES: usize = 192 << 10;

/// One or two rows are too few chains to hide the latency of an addition, so they take wider tiles.
pub const fn tile_width<S: Simd>(rows: usize) -> usize {
    let width = S::TILE_WIDTH
        * match rows {
            1 => 4,
            2 => 2,
            _ => 1,
        };
    if width < GROUP { width } else { GROUP }
}

/// Rows dealt evenly to as few tiles as possible: 16 rows make tiles of 5, 5 and 6.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub rows: usize,
    pub tiles: usize,
}

impl Tiling {
    pub fn new(rows: usize, most_in_a_tile: usize) -> Self {
        Self { rows, tiles: rows.div_ceil(most_in_a_tile) }
    }

    pub fn rows_of(self, tiles: Range<usize>) -> Range<usize> {
        tiles.start * self.rows / self.tiles..tiles.end * self.rows / self.tiles
    }
}

/// The running product's activations, in the order that its tiles read them.
#[derive(Clone, Copy)]
pub struct Activations(pub *mut f32);

// SAFETY: tasks write disjoint rows, and read only once all writing has ended.
unsafe impl Sync for Activations {}

impl Activations {
    pub fn at(self, offset: usize) -> *mut f32 {
        self.0.wrapping_add(offset)
    }
}

pub struct Output {
    pub out: View<f32>,
    pub bias: Option<View<f32>>,
}

impl Output {
    /// `multiply` is given some tiles, a group of outputs and room for `[rows, GROUP]` sums, which it delivers.
    pub fn fill(
        &self,
        pool: &mut Pool,
        tiling: Tiling,
        row_floats: usize,
        multiply: impl Fn(Range<usize>, usize, &mut [f32]) + Sync,
    ) {
        let tile_bytes = tiling.rows.div_ceil(tiling.tiles) * row_floats * size_of::<f32>();
        let blocks = tiling.tiles.div_ceil((BLOCK_BYTES / tile_bytes).clamp(8, 16));
        let groups = self.out.width.div_ceil(GROUP);
        pool.run(blocks * groups, &|task, scratch| {
            let (block, group) = (task / groups, task % groups);
            let tiles = block * tiling.tiles / blocks..(block + 1) * tiling.tiles / blocks;
            let rows = tiling.rows_of(tiles.clone()).len();
            multiply(tiles, group, scratch.floats(rows * GROUP));
        });
    }

    /// Call it for one tile at a time: these stores miss the cache, and then drain behind the next tile.
    pub fn deliver<S: Simd>(&self, simd: S, sums: &[f32], rows: Range<usize>, group: usize) {
        let columns = group * GROUP..self.out.width.min((group + 1) * GROUP);
        simd.enter(
            #[inline(always)]
            || {
                for (row, sums) in rows.zip(sums.as_chunks::<GROUP>().0) {
                    // SAFETY: `fill` gave these rows and columns to this task alone.
                    let out = unsafe { self.out.part_mut(row, columns.clone()) };
                    match &self.bias {
                        Some(bias) => {
                            let bias = &bias.row(0)[columns.clone()];
                            out.iter_mut()
                                .zip(sums)
                                .zip(bias)
                                .for_each(|((out, sum), bias)| *out = sum + bias);
                        }
                        None => match out.first_chunk_mut() {
                            Some(whole) => *whole = *sums,
                            None => out.copy_from_slice(&sums[..columns.len()]),
                        },
                    }
                }
            },
        );
    }
}
