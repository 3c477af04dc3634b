//! `out = x · Wᵀ + bias` straight from the codes, for one row or many.
//!
//! Each run gives `scale × (Σ code × x - zero × Σ x)`, and an output adds its runs in order. Activations
//! are rounded by row and run, if at all. So neither tiles nor neighbours change a bit.

use super::{
    BYTES, FP4, FP8, LONGEST_RUN, Matrix, NIBBLES, PANEL, Run, bits_of,
    rounding::{HEADER_FLOATS, round_twice},
    shift_of,
};
use crate::{
    array::View,
    machine::Machine,
    math,
    ops::{
        Op,
        matrix::GROUP,
        output::{Deliver, Output},
        tiles::{Activations, MOST_VECTORS, Tiling, tile_width},
    },
    simd::Simd,
};
use std::{
    ops::Range,
    sync::atomic::{Ordering, compiler_fence},
};

// How codes meet activations: widened to floats, or as bytes with or without VNNI's instruction.
pub const FLOATS: u8 = 0;
pub const ROUNDED: u8 = 1;
pub const VNNI: u8 = 2;

/// FP4's values in halves, raised by 12.
const FP4_BYTES: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];
const PREFETCH_LINES: usize = 8;

pub fn build<S: Simd, const CODE: u8, const WAY: u8>(
    simd: S,
    matrix: Matrix,
    x: View<f32>,
    output: Output,
) -> Op {
    let pass_floats = matrix.runs.iter().map(|run| Product::<S, CODE, WAY>::run_floats(run.length)).sum();
    let row_floats = if WAY != FLOATS { 2 * pass_floats } else { pass_floats };
    let product = Product::<S, CODE, WAY> { simd, matrix, x, output, pass_floats, row_floats };
    Box::new(move |machine, rows| {
        product.run(machine, rows);
        Ok(())
    })
}

struct Product<S, const CODE: u8, const WAY: u8> {
    simd: S,
    matrix: Matrix,
    x: View<f32>,
    output: Output,
    /// A row holds all its runs for the first pass, and then, if it is rounded, for the second.
    pass_floats: usize,
    row_floats: usize,
}

impl<S: Simd, const CODE: u8, const WAY: u8> Product<S, CODE, WAY> {
    const AS_BYTES: bool = WAY != FLOATS;
    const HAS_ZERO: bool = Self::AS_BYTES || CODE == NIBBLES || CODE == BYTES;
    const CODES_IN_WORD: usize = 32 / bits_of(CODE);
    /// Each step through a word of codes takes 32 bits of activations: a float, or four bytes.
    const STEPS: usize = if Self::AS_BYTES { 8 / bits_of(CODE) } else { Self::CODES_IN_WORD };
    /// With 16 registers, unpacking leaves room for only four rows.
    const TILE_ROWS: usize = if S::TILE_VECTORS > 2 { 6 } else { 4 };

    fn run_floats(length: usize) -> usize {
        HEADER_FLOATS + length.div_ceil(Self::CODES_IN_WORD) * Self::STEPS
    }

    fn run(&self, machine: &mut Machine, rows: usize) {
        let tiling = Tiling::new(rows, Self::TILE_ROWS);
        let activations = Activations(machine.packed_rows.floats(rows * self.row_floats).as_mut_ptr());
        machine.pool.run(tiling.tiles, &|tile, _| {
            for row in tiling.rows_of(tile..tile + 1) {
                // SAFETY: the scratch holds `row_floats` for each row, and this task alone has this row.
                let packed = unsafe {
                    std::slice::from_raw_parts_mut(activations.at(row * self.row_floats), self.row_floats)
                };
                self.simd.enter(
                    #[inline(always)]
                    || self.pack_row(self.x.row(row), packed),
                );
            }
        });
        self.output.fill(
            self.simd,
            &mut machine.pool,
            tiling,
            self.pass_floats,
            &|tiles, group, sums, deliver| self.multiply(activations, tiling, tiles, group, sums, deliver),
        );
    }

    #[inline(always)]
    fn pack_row(&self, x: &[f32], packed: &mut [f32]) {
        let (mut gathered, mut first, mut at) = ([0.0; LONGEST_RUN], 0, 0);
        let (first_pass, second_pass) = packed.split_at_mut(self.pass_floats);
        for &Run { length, .. } in &self.matrix.runs {
            let values = match &self.matrix.order {
                Some(order) => {
                    for (value, &input) in gathered.iter_mut().zip(&order[first..][..length]) {
                        *value = x[input as usize];
                    }
                    &gathered[..length]
                }
                None => &x[first..][..length],
            };
            let run = at..at + Self::run_floats(length);
            let (header, body) = first_pass[run.clone()].split_at_mut(HEADER_FLOATS);
            if !length.is_multiple_of(Self::CODES_IN_WORD) {
                body.fill(0.0);
            }
            header.copy_from_slice(&if Self::AS_BYTES {
                round_twice(values, body, &mut second_pass[run.clone()])
            } else {
                body[..length].copy_from_slice(values);
                [1.0, if Self::HAS_ZERO { math::sum_of(values, |value| value) } else { 0.0 }, 0.0]
            });
            (at, first) = (run.end, first + length);
        }
    }

    fn multiply(
        &self,
        activations: Activations,
        tiling: Tiling,
        tiles: Range<usize>,
        group: usize,
        sums: &mut [f32],
        deliver: Deliver,
    ) {
        sums.fill(0.0);
        let first_row = tiling.rows_of(tiles.clone()).start;
        for rows in tiles.map(|tile| tiling.rows_of(tile..tile + 1)) {
            let sums = &mut sums[(rows.start - first_row) * GROUP..][..rows.len() * GROUP];
            for column in (0..GROUP).step_by(tile_width::<S>(rows.len())) {
                let panel = self.matrix.panels.row_ptr((group * GROUP + column) / PANEL);
                let tile = Tile {
                    activations: activations.at(rows.start * self.row_floats),
                    lines: panel.wrapping_add(column % PANEL).cast(),
                    sums: sums[column..].as_mut_ptr(),
                };
                // SAFETY: the pointers were just derived for these rows and one tile's width, and
                // `check_shape` showed that the matrix has whole groups of outputs.
                unsafe {
                    match rows.len() {
                        1 => self.tile::<1>(&tile),
                        2 => self.tile::<2>(&tile),
                        3 => self.tile::<3>(&tile),
                        5 if Self::TILE_ROWS > 4 => self.tile::<5>(&tile),
                        6 if Self::TILE_ROWS > 4 => self.tile::<6>(&tile),
                        _ => self.tile::<4>(&tile),
                    }
                }
            }
            deliver(sums, rows);
        }
    }

    /// # Safety
    /// The tile's pointers must cover `ROWS` rows and `tile_width(ROWS)` outputs.
    #[inline(always)]
    unsafe fn tile<const ROWS: usize>(&self, tile: &Tile) {
        // SAFETY: the caller's promise. `VNNI` is chosen only where the CPU has it.
        unsafe {
            if WAY == VNNI {
                self.simd.enter_vnni(
                    #[inline(always)]
                    || self.add_runs::<ROWS>(tile),
                )
            } else {
                self.simd.enter(
                    #[inline(always)]
                    || self.add_runs::<ROWS>(tile),
                )
            }
        }
    }

    /// # Safety
    /// As for [`Self::tile`].
    #[inline(always)]
    unsafe fn add_runs<const ROWS: usize>(&self, tile: &Tile) {
        let mut tile = *tile;
        for run in &self.matrix.runs {
            // SAFETY: panels and rows both hold each run's header and its words, as `Matrix::take` checked
            // and `pack_row` wrote.
            unsafe {
                self.add_run::<ROWS, ROWS>(&tile, run);
                for row in 0..if Self::AS_BYTES { ROWS } else { 0 } {
                    let own = tile.activations.add(row * self.row_floats);
                    if own.add(2).cast::<u32>().read() != 0 {
                        let (activations, sums) = (own.add(self.pass_floats), tile.sums.add(row * GROUP));
                        self.add_run::<1, ROWS>(&Tile { activations, sums, ..tile }, run);
                    }
                }
                tile.activations = tile.activations.add(Self::run_floats(run.length));
            }
        }
    }

    /// # Safety
    /// The activations must be at this run's header. The pointers must cover `ROWS` rows, and the width of a
    /// tile of `HEIGHT`.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    unsafe fn add_run<const ROWS: usize, const HEIGHT: usize>(&self, tile: &Tile, run: &Run) {
        let Self { simd, row_floats, ref matrix, .. } = *self;
        let (vectors, panel_stride) = (const { tile_width::<S>(HEIGHT) / S::LANES }, matrix.panels.width);
        let offset = |vector: usize| vector * S::LANES / PANEL * panel_stride + vector * S::LANES % PANEL;
        let prefetch = |line: *const f32| {
            for vector in (0..vectors).step_by(PANEL / S::LANES) {
                simd.prefetch(line.wrapping_add(offset(vector) + PREFETCH_LINES * PANEL).cast());
            }
        };
        let common_zero = match (CODE, WAY) {
            (BYTES, ROUNDED) => matrix.zero - 128.0,
            (FP4, _) => f32::from(FP4_BYTES[0]),
            _ => matrix.zero,
        };
        // SAFETY: the caller's promise.
        unsafe {
            let headers = tile.lines.add(run.header * PANEL);
            prefetch(headers);
            let (mut activations, mut line) =
                (tile.activations.add(HEADER_FLOATS), tile.lines.add(run.first_word * PANEL));
            let mut dots = [[simd.splat(0.0); MOST_VECTORS]; ROWS];
            for _ in 0..run.length.div_ceil(Self::CODES_IN_WORD) {
                prefetch(line);
                for step in 0..Self::STEPS {
                    if ROWS > 1 {
                        // Makes each step load the words afresh. Keeping them would spill the sums.
                        compiler_fence(Ordering::SeqCst);
                    }
                    let mut codes = [simd.splat(0.0); MOST_VECTORS];
                    for vector in 0..vectors {
                        let words = simd.load(line.add(offset(vector)));
                        codes[vector] = Self::unpack(simd, words, step, &matrix.table);
                    }
                    for row in 0..ROWS {
                        let x = simd.splat(*activations.add(row * row_floats + step));
                        for vector in 0..vectors {
                            let (codes, dot) = (codes[vector], dots[row][vector]);
                            dots[row][vector] = match (WAY, CODE) {
                                (VNNI, _) => simd.dot_vnni(codes, x, dot),
                                (ROUNDED, BYTES) => simd.dot_bytes(codes, x, dot),
                                (ROUNDED, _) => simd.dot_nibbles(codes, x, dot),
                                _ => simd.mul_add(codes, x, dot),
                            };
                        }
                    }
                }
                (activations, line) = (activations.add(Self::STEPS), line.wrapping_add(PANEL));
            }
            for vector in 0..vectors {
                let header = simd.load(headers.add(offset(vector)));
                let (scale, minus_zero) = if CODE == FP4 {
                    let factor = simd.load(tile.lines.add(matrix.last_line() * PANEL + offset(vector)));
                    let factor = if Self::AS_BYTES { simd.mul(factor, simd.splat(0.5)) } else { factor };
                    let own = simd.widen_fp8(simd.shift_left(header, 24 - 8 * run.byte));
                    (simd.mul(own, factor), simd.splat(-common_zero))
                } else {
                    let own_zero = simd.to_floats(simd.and(header, simd.splat_word(!matrix.scale_mask)));
                    let minus_zero = simd.mul_add(own_zero, simd.splat(-1.0), simd.splat(-common_zero));
                    (simd.and(header, simd.splat_word(matrix.scale_mask)), minus_zero)
                };
                for row in 0..ROWS {
                    let [row_scale, row_sum] =
                        tile.activations.add(row * row_floats).cast::<[f32; 2]>().read();
                    let (dot, scale) = match Self::AS_BYTES {
                        true => (simd.to_floats(dots[row][vector]), simd.mul(scale, simd.splat(row_scale))),
                        false => (dots[row][vector], scale),
                    };
                    let centred = match Self::HAS_ZERO {
                        false => dot,
                        true => simd.mul_add(minus_zero, simd.splat(row_sum), dot),
                    };
                    let sum = tile.sums.add(row * GROUP + vector * S::LANES);
                    simd.store(sum, simd.mul_add(centred, scale, simd.load(sum)));
                }
            }
        }
    }

    #[inline(always)]
    fn unpack(simd: S, words: S::Vector, step: usize, table: &[f32; 16]) -> S::Vector {
        let shifted = simd.shift_right(words, if Self::AS_BYTES { 4 * step } else { shift_of(step) });
        let nibbles = simd.and(shifted, simd.splat_word(0x0f0f_0f0f));
        match (CODE, Self::AS_BYTES) {
            (NIBBLES, true) => nibbles,
            (FP4, true) => simd.look_up_bytes(&FP4_BYTES, nibbles),
            (_, true) => words,
            (NIBBLES | BYTES, _) => {
                simd.to_floats(simd.and(shifted, simd.splat_word((1 << bits_of(CODE)) - 1)))
            }
            (FP8, _) => simd.widen_fp8(simd.shift_left(words, 24 - 8 * step)),
            _ => simd.look_up(table, shifted),
        }
    }
}

#[derive(Clone, Copy)]
struct Tile {
    /// Rows are `row_floats` apart.
    activations: *const f32,
    lines: *const f32,
    /// Rows are `GROUP` apart.
    sums: *mut f32,
}
