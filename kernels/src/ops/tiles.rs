//! The dense and the quantized matmul both cut their rows into tiles.

use super::matrix::GROUP;
use crate::simd::Simd;
use std::ops::Range;

pub const LINE_BYTES: usize = 64;
/// This many vectors lie across the widest tile.
pub const MAX_VECTORS: usize = 8;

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

/// Rows are dealt evenly to as few tiles as possible: 16 rows make tiles of 5, 5 and 6.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub rows: usize,
    pub tiles: usize,
}

impl Tiling {
    pub fn new(rows: usize, max_in_a_tile: usize) -> Self {
        Self { rows, tiles: rows.div_ceil(max_in_a_tile) }
    }

    pub fn rows_of(self, tiles: Range<usize>) -> Range<usize> {
        tiles.start * self.rows / self.tiles..tiles.end * self.rows / self.tiles
    }
}

/// This points to the running matmul's activations, in the order that its tiles read them.
#[derive(Clone, Copy)]
pub struct Activations(pub *mut f32);

// SAFETY: tasks write disjoint rows, and read only once all writing has ended.
unsafe impl Sync for Activations {}

impl Activations {
    pub fn at(self, offset: usize) -> *mut f32 {
        self.0.wrapping_add(offset)
    }
}
