//! The dense matmul (a linear layer): `out = x · Wᵀ + bias` over a packed matrix, for one row or many.
//!
//! Every tile shape adds an output's products in input order, and a sum that is put down between two
//! stretches of inputs is picked up unchanged. So tiling and threads never change a bit.

use super::{
    Op,
    matrix::{GROUP, Packed},
    output::{Deliver, Output},
    tiles::{Activations, LINE_BYTES, MAX_VECTORS, Tiling, tile_width},
};
use crate::{
    Result,
    array::{Arguments, View},
    element::Element,
    machine::Machine,
    simd::Simd,
};
use std::{
    ops::Range,
    sync::atomic::{Ordering, compiler_fence},
};

const TILE_ROWS: usize = 6;
/// A tile's packed activations take turns, one cache line from each row.
const LINE_FLOATS: usize = LINE_BYTES / size_of::<f32>();
/// All tiles of a task use this many bytes of weights before moving on. Up to two tiles must share them in
/// the first-level cache to keep up with memory. More tiles gain from storing their sums less often.
const STRETCH_BYTES: [usize; 2] = [8 << 10, 128 << 10];
const FEW_TILES: usize = 2;
/// Weights are prefetched at least this far ahead.
const AHEAD_BYTES: usize = 16 << 10;

/// Arrays: the packed matrix, as [`Packed`] describes it, and then those of [`Output::take`].
pub fn linear<S: Simd, E: Element>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let matrix = Packed::<E>::new(arguments.table(None)?)?;
    let (output, x) = Output::take(arguments)?;
    matrix.check_shape(output.outputs(), x.width)?;
    let matmul = Matmul { simd, matrix, x, output };
    Ok(Box::new(move |machine, rows| {
        matmul.run(machine, rows);
        Ok(())
    }))
}

struct Matmul<S, E> {
    simd: S,
    matrix: Packed<E>,
    x: View<f32>,
    output: Output,
}

impl<S: Simd, E: Element> Matmul<S, E> {
    const PAIR_DOT: bool = S::PAIR_DOT && E::PAIRED;
    /// A packed pair of activations takes this many floats.
    const PAIR_FLOATS: usize = if Self::PAIR_DOT { 1 } else { 2 };
    const LINE_PAIRS: usize = LINE_FLOATS / Self::PAIR_FLOATS;
    /// One panel has this many bytes for one pair of inputs.
    const PAIR_BYTES: usize = 2 * S::PANEL * size_of::<E>();

    fn row_floats(&self) -> usize {
        (self.matrix.pairs * Self::PAIR_FLOATS).next_multiple_of(LINE_FLOATS)
    }

    fn run(&self, machine: &mut Machine, rows: usize) {
        let row_floats = self.row_floats();
        let tiling = Tiling::new(rows, TILE_ROWS);
        let activations = Activations(machine.packed_rows.floats(rows * row_floats).as_mut_ptr());
        machine.pool.run(tiling.tiles, &|tile, _| {
            let rows = tiling.rows_of(tile..tile + 1);
            // SAFETY: the scratch holds `row_floats` for each row, and this task alone has these rows.
            let packed = unsafe {
                std::slice::from_raw_parts_mut(
                    activations.at(rows.start * row_floats),
                    rows.len() * row_floats,
                )
            };
            self.simd.enter(
                #[inline(always)]
                || self.pack_tile(rows, packed),
            );
        });

        self.output.fill(self.simd, &mut machine.pool, tiling, row_floats, &|tiles, group, sums, deliver| {
            self.multiply(activations, tiling, tiles, group, sums, deliver)
        });
    }

    #[inline(always)]
    fn pack_tile(&self, rows: Range<usize>, packed: &mut [f32]) {
        let (height, lines) = (rows.len(), packed.as_chunks_mut::<LINE_FLOATS>().0);
        for (place, row) in rows.enumerate() {
            let (x, mut padded) =
                (self.x.row(row).chunks_exact(2 * Self::LINE_PAIRS), [0.0; 2 * LINE_FLOATS]);
            let rest = x.remainder();
            padded[..rest.len()].copy_from_slice(rest);
            let last = (!rest.is_empty()).then_some(&padded[..]);
            for (index, values) in x.chain(last).enumerate() {
                let mut line = [0.0; LINE_FLOATS];
                match Self::PAIR_DOT {
                    true => line = self.simd.narrow_line(&values.as_chunks().0[0]),
                    false => line.copy_from_slice(&values[..LINE_FLOATS]),
                }
                lines[index * height + place] = line;
            }
        }
    }

    /// Multiplies these tiles by one group of outputs into `sums`, `[rows, GROUP]`, and delivers them.
    fn multiply(
        &self,
        activations: Activations,
        tiling: Tiling,
        tiles: Range<usize>,
        group: usize,
        sums: &mut [f32],
        deliver: Deliver,
    ) {
        let pairs = self.matrix.pairs;
        let first_row = tiling.rows_of(tiles.clone()).start;
        // Only a lone tile has fewer than three rows, so all of these tiles are equally wide.
        let width = tile_width::<S>(tiling.rows);
        let (panels, panel_stride) = (width / S::PANEL, pairs * 2 * S::PANEL);
        let longest = STRETCH_BYTES[usize::from(tiles.len() > FEW_TILES)] / (panels * Self::PAIR_BYTES);
        let stretch = pairs.div_ceil(pairs.div_ceil(longest)).next_multiple_of(Self::LINE_PAIRS);
        let (stretches, ahead) =
            (pairs.div_ceil(stretch), AHEAD_BYTES.div_ceil(longest * panels * Self::PAIR_BYTES));
        // Together, the tiles of a stretch prefetch a later one at an even pace.
        let prefetch_step = LINE_BYTES.div_ceil(tiles.len());
        for column in (0..GROUP).step_by(width) {
            let panel = self.matrix.panel::<S>(group * GROUP + column).cast_const();
            for (index, first_pair) in (0..pairs).step_by(stretch).enumerate() {
                let count = stretch.min(pairs - first_pair);
                let weights = panel.wrapping_add(first_pair * 2 * S::PANEL);
                let (columns_on, later) = ((index + ahead) / stretches, (index + ahead) % stretches);
                let later =
                    panel.wrapping_add(columns_on * panels * panel_stride + later * stretch * 2 * S::PANEL);
                for (turn, tile) in tiles.clone().enumerate() {
                    let rows = tiling.rows_of(tile..tile + 1);
                    let prefetch =
                        later.wrapping_byte_add(turn * count * Self::PAIR_BYTES * prefetch_step / LINE_BYTES);
                    let sums = &mut sums[(rows.start - first_row) * GROUP..][..rows.len() * GROUP];
                    let tile = Tile {
                        activations: activations
                            .at(rows.start * self.row_floats() + first_pair * rows.len() * Self::PAIR_FLOATS),
                        weights,
                        panel_stride,
                        pairs: count,
                        sums: sums[column..].as_mut_ptr(),
                        resume: first_pair > 0,
                        prefetch: prefetch.cast(),
                        prefetch_step,
                    };
                    // SAFETY: the pointers were just derived for `rows.len()` rows, `count` pairs and
                    // `panels` panels, all inside this group and the packed activations.
                    unsafe {
                        match rows.len() {
                            1 => self.tile::<1>(&tile),
                            2 => self.tile::<2>(&tile),
                            3 => self.tile::<3>(&tile),
                            4 => self.tile::<4>(&tile),
                            5 => self.tile::<5>(&tile),
                            _ => self.tile::<6>(&tile),
                        }
                    }
                    if column + width == GROUP && first_pair + count == pairs {
                        deliver(sums, rows);
                    }
                }
            }
        }
    }

    /// Runs the inner loop, with all its sums in registers.
    ///
    /// # Safety
    /// The tile's pointers must cover `ROWS` rows, `tile_width(ROWS)` outputs and `tile.pairs` pairs.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    unsafe fn tile<const ROWS: usize>(&self, tile: &Tile<E>) {
        let simd = self.simd;
        simd.enter(
            #[inline(always)]
            // SAFETY: every access below stays within the rows, panels and pairs that the caller promises.
            move || unsafe {
                let (vectors, panels) =
                    const { (tile_width::<S>(ROWS) / S::LANES, tile_width::<S>(ROWS) / S::PANEL) };
                let mut sums = [[simd.splat(0.0); MAX_VECTORS]; ROWS];
                let sum_at = |row: usize, vector: usize| tile.sums.add(row * GROUP + vector * S::LANES);
                if tile.resume {
                    for row in 0..ROWS {
                        for vector in 0..vectors {
                            sums[row][vector] = simd.load(sum_at(row, vector));
                        }
                    }
                }
                let (mut activations, mut weights, mut prefetch) =
                    (tile.activations, tile.weights, tile.prefetch);
                for first in (0..tile.pairs).step_by(Self::LINE_PAIRS) {
                    for _ in 0..Self::LINE_PAIRS.min(tile.pairs - first) {
                        for _ in 0..Self::PAIR_BYTES.div_ceil(LINE_BYTES) {
                            for panel in 0..panels {
                                simd.prefetch_far(
                                    prefetch.wrapping_add(panel * tile.panel_stride * size_of::<E>()),
                                );
                            }
                            prefetch = prefetch.wrapping_add(tile.prefetch_step);
                        }
                        for half in 0..Self::PAIR_FLOATS {
                            // Makes each half load the pairs afresh. Keeping them would spill the sums.
                            compiler_fence(Ordering::SeqCst);
                            let mut loaded = [simd.splat(0.0); MAX_VECTORS];
                            for vector in 0..vectors {
                                let panel = weights.add(vector * S::LANES / S::PANEL * tile.panel_stride);
                                loaded[vector] =
                                    Self::weights(simd, panel, vector * S::LANES % S::PANEL, half);
                            }
                            for row in 0..ROWS {
                                let x = simd.splat(*activations.add(row * LINE_FLOATS + half));
                                for vector in 0..vectors {
                                    sums[row][vector] = match Self::PAIR_DOT {
                                        true => simd.dot_pairs(loaded[vector], x, sums[row][vector]),
                                        false => simd.mul_add(loaded[vector], x, sums[row][vector]),
                                    };
                                }
                            }
                        }
                        activations = activations.add(Self::PAIR_FLOATS);
                        weights = weights.add(2 * S::PANEL);
                    }
                    activations = activations.wrapping_add((ROWS - 1) * LINE_FLOATS);
                }
                for row in 0..ROWS {
                    for vector in 0..vectors {
                        simd.store(sum_at(row, vector), sums[row][vector]);
                    }
                }
            },
        )
    }

    /// Loads one vector of weights from `lane` on: for one input of the pair, or for both under `PAIR_DOT`.
    ///
    /// # Safety
    /// `pair` must point to one panel's weights for a pair of inputs.
    #[inline(always)]
    unsafe fn weights(simd: S, pair: *const E, lane: usize, half: usize) -> S::Vector {
        if !E::PAIRED {
            // SAFETY: the pair is two runs of `S::PANEL` weights.
            return unsafe { E::load(simd, pair.add(half * S::PANEL + lane)) };
        }
        // SAFETY: the pair is `S::PANEL` lanes of 32 bits.
        let both = unsafe { simd.load(pair.add(2 * lane).cast()) };
        match (Self::PAIR_DOT, half) {
            (true, _) => both,
            (false, 0) => simd.first_of_pairs(both),
            (false, _) => simd.second_of_pairs(both),
        }
    }
}

struct Tile<E> {
    activations: *const f32,
    weights: *const E,
    panel_stride: usize,
    pairs: usize,
    /// Rows are `GROUP` apart.
    sums: *mut f32,
    /// Whether `sums` holds the products of earlier inputs.
    resume: bool,
    prefetch: *const u8,
    prefetch_step: usize,
}
