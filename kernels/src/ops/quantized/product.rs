//! `out = x · Wᵀ + bias` straight from the codes, for one row or many.
//!
//! Each run gives `scale × (Σ code × x - zero × Σ x)`, and an output adds its runs in order. Activations
//! are rounded by row and run, if at all. So neither tiles nor neighbours change a bit.
//!
//! An outlier leaves the rest of its run few of the 255 steps. What rounding lost there is rounded again,
//! and added by a second pass over the run, in which the tile's other rows add exactly zero.

use super::{LONGEST_RUN, Matrix, PANEL, shift_of};
use crate::{
    array::View,
    machine::Machine,
    math,
    ops::{
        Op,
        matrix::GROUP,
        tiles::{Activations, MOST_VECTORS, Output, Tiling, tile_width},
    },
    simd::{Portable, Simd},
};
use std::{
    ops::Range,
    sync::atomic::{Ordering, compiler_fence},
};

// How codes meet activations: widened to floats in one of three ways, or as bytes in one of two.
pub const INTEGERS: u8 = 0;
pub const TABLE: u8 = 1;
pub const FP8: u8 = 2;
pub const ROUNDED: u8 = 3;
pub const VNNI: u8 = 4;

/// A run of packed activations starts with its scale, its sum and whether it has a second pass.
const HEADER_FLOATS: usize = 3;
/// A run whose bytes are smaller than this on average gets a second pass. Without any, SmolLM2's
/// perplexity rises by 1.5%.
const LEAST_MEAN_BYTE: usize = 12;
const PREFETCH_LINES: usize = 8;

pub fn build<S: Simd, const BITS: usize, const MODE: u8>(
    simd: S,
    matrix: Matrix,
    x: View<f32>,
    output: Output,
) -> Op {
    let pass_floats = matrix.runs.iter().map(|&length| Product::<S, BITS, MODE>::run_floats(length)).sum();
    let row_floats = if MODE >= ROUNDED { 2 * pass_floats } else { pass_floats };
    let product = Product::<S, BITS, MODE> { simd, matrix, x, output, pass_floats, row_floats };
    Box::new(move |machine, rows| {
        product.run(machine, rows);
        Ok(())
    })
}

struct Product<S, const BITS: usize, const MODE: u8> {
    simd: S,
    matrix: Matrix,
    x: View<f32>,
    output: Output,
    /// A row holds all its runs for the first pass, and then, if it is rounded, for the second.
    pass_floats: usize,
    row_floats: usize,
}

impl<S: Simd, const BITS: usize, const MODE: u8> Product<S, BITS, MODE> {
    const AS_BYTES: bool = MODE >= ROUNDED;
    const CODES_IN_WORD: usize = 32 / BITS;
    /// Each step through a word of codes takes 32 bits of activations: a float, or four bytes.
    const STEPS: usize = if Self::AS_BYTES { 8 / BITS } else { Self::CODES_IN_WORD };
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
        self.output.fill(&mut machine.pool, tiling, self.pass_floats, |tiles, group, sums| {
            self.multiply(activations, tiling, tiles, group, sums)
        });
    }

    #[inline(always)]
    fn pack_row(&self, x: &[f32], packed: &mut [f32]) {
        let (mut gathered, mut first, mut at) = ([0.0; LONGEST_RUN], 0, 0);
        let (first_pass, second_pass) = packed.split_at_mut(self.pass_floats);
        for &length in &self.matrix.runs {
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
                [1.0, if MODE == INTEGERS { math::sum_of(values, |value| value) } else { 0.0 }, 0.0]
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
            self.output.deliver(self.simd, sums, rows, group);
        }
    }

    /// # Safety
    /// The tile's pointers must cover `ROWS` rows and `tile_width(ROWS)` outputs.
    #[inline(always)]
    unsafe fn tile<const ROWS: usize>(&self, tile: &Tile) {
        // SAFETY: the caller's promise. `VNNI` is chosen only where the CPU has it.
        unsafe {
            if MODE == VNNI {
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
        let mut run = *tile;
        for &length in &self.matrix.runs {
            let words = length.div_ceil(Self::CODES_IN_WORD);
            // SAFETY: panels and rows both hold each run's header and then its words, as `Matrix::take`
            // checked and `pack_row` wrote.
            unsafe {
                let mut pass = run;
                loop {
                    self.add_run::<ROWS>(&pass, words);
                    let again = |row: usize| *pass.activations.add(row * self.row_floats + 2) != 0.0;
                    if !(Self::AS_BYTES && (0..ROWS).any(again)) {
                        break;
                    }
                    pass.activations = pass.activations.add(self.pass_floats);
                }
                run.activations = run.activations.add(HEADER_FLOATS + words * Self::STEPS);
                run.lines = run.lines.wrapping_add((1 + words) * PANEL);
            }
        }
    }

    /// # Safety
    /// The pointers must be at the headers of a run of so many words, and cover a tile from there.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    unsafe fn add_run<const ROWS: usize>(&self, run: &Tile, words: usize) {
        let Self { simd, row_floats, ref matrix, .. } = *self;
        let (vectors, panel_stride) = (const { tile_width::<S>(ROWS) / S::LANES }, matrix.panels.width);
        let offset = |vector: usize| vector * S::LANES / PANEL * panel_stride + vector * S::LANES % PANEL;
        let prefetch = |line: *const f32| {
            for vector in (0..vectors).step_by(PANEL / S::LANES) {
                simd.prefetch(line.wrapping_add(offset(vector) + PREFETCH_LINES * PANEL).cast());
            }
        };
        let common_zero = matrix.zero - if MODE == ROUNDED && BITS == 8 { 128.0 } else { 0.0 };
        // SAFETY: the caller's promise.
        unsafe {
            prefetch(run.lines);
            let (mut activations, mut line) = (run.activations.add(HEADER_FLOATS), run.lines.add(PANEL));
            let mut dots = [[simd.splat(0.0); MOST_VECTORS]; ROWS];
            for _ in 0..words {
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
                            dots[row][vector] = match (MODE, BITS) {
                                (VNNI, _) => simd.dot_vnni(codes, x, dot),
                                (ROUNDED, 4) => simd.dot_nibbles(codes, x, dot),
                                (ROUNDED, _) => simd.dot_bytes(codes, x, dot),
                                _ => simd.mul_add(codes, x, dot),
                            };
                        }
                    }
                }
                (activations, line) = (activations.add(Self::STEPS), line.wrapping_add(PANEL));
            }
            for vector in 0..vectors {
                let header = simd.load(run.lines.add(offset(vector)));
                let scale = simd.and(header, simd.splat_word(matrix.scale_mask));
                let own_zero = simd.to_floats(simd.and(header, simd.splat_word(!matrix.scale_mask)));
                let minus_zero = simd.mul_add(own_zero, simd.splat(-1.0), simd.splat(-common_zero));
                for row in 0..ROWS {
                    let [row_scale, row_sum] =
                        run.activations.add(row * row_floats).cast::<[f32; 2]>().read();
                    let (dot, scale) = match Self::AS_BYTES {
                        true => (simd.to_floats(dots[row][vector]), simd.mul(scale, simd.splat(row_scale))),
                        false => (dots[row][vector], scale),
                    };
                    let centred = match MODE {
                        TABLE | FP8 => dot,
                        _ => simd.mul_add(minus_zero, simd.splat(row_sum), dot),
                    };
                    let sum = run.sums.add(row * GROUP + vector * S::LANES);
                    simd.store(sum, simd.mul_add(centred, scale, simd.load(sum)));
                }
            }
        }
    }

    #[inline(always)]
    fn unpack(simd: S, words: S::Vector, step: usize, table: &[f32; 16]) -> S::Vector {
        let shifted = simd.shift_right(words, if Self::AS_BYTES { 4 * step } else { shift_of(step) });
        match (MODE, BITS) {
            (INTEGERS, _) => simd.to_floats(simd.and(shifted, simd.splat_word((1 << BITS) - 1))),
            (TABLE, _) => simd.look_up(table, shifted),
            (FP8, _) => fp8_to_floats(simd, simd.shift_left(words, 24 - 8 * step)),
            (_, 4) => simd.and(shifted, simd.splat_word(0x0f0f_0f0f)),
            _ => words,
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

/// Fills the first pass's body and returns its header. `second` is that pass's header and body.
#[inline(always)]
fn round_twice(values: &[f32], body: &mut [f32], second: &mut [f32]) -> [f32; HEADER_FLOATS] {
    // As integers, sizes keep their order and NaN is the largest, so that it reaches the result.
    let largest = f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
    let (scale, factor) = (largest / 127.0, if largest > 1e-30 { 127.0 / largest } else { 0.0 });
    let (sum, size) = write_bytes(values, body, |value| value * factor);
    let again = factor > 0.0 && size < LEAST_MEAN_BYTE * values.len();
    let (header, body) = second.split_at_mut(HEADER_FLOATS);
    header.fill(0.0);
    if again {
        body.fill(0.0);
        let lost = |value: f32| (value * factor - (value * factor + ROUNDER - ROUNDER)) * 254.0;
        (header[0], header[1]) = (scale / 254.0, write_bytes(values, body, lost).0);
    }
    [scale, sum, f32::from(again)]
}

/// Adding 1.5 × 2^23 rounds to an integer, and leaves that integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// `scaled` gives numbers from -127 to 127. Returns the bytes' sum, and the sum of their sizes.
#[inline(always)]
fn write_bytes(values: &[f32], body: &mut [f32], scaled: impl Fn(f32) -> f32) -> (f32, usize) {
    // SAFETY: any bits are valid both as bytes and as floats.
    let (_, bytes, _) = unsafe { body.align_to_mut::<i8>() };
    let (mut sum, mut size) = (0, 0);
    for (byte, &value) in bytes.iter_mut().zip(values) {
        *byte = (scaled(value) + ROUNDER).to_bits() as i8;
        sum += i32::from(*byte);
        size += u32::from(byte.unsigned_abs());
    }
    (sum as f32, size as usize)
}

/// Widens the e4m3 float in each word's top byte, without the subnormal floats that slow some CPUs.
#[inline(always)]
fn fp8_to_floats<S: Simd>(simd: S, words: S::Vector) -> S::Vector {
    let fields = simd.and(simd.shift_right(words, 4), simd.splat_word(0x7f << 20));
    let normal = simd.add_words(fields, simd.splat_word((127 - 7) << 23));
    // This is the smaller of the two just where the exponent field is zero.
    let subnormal = simd.mul_add(normal, simd.splat(2.0), simd.splat(-1.0 / 64.0));
    simd.add_words(simd.min(normal, subnormal), simd.and(words, simd.splat_word(1 << 31)))
}

pub fn widen_fp8(code: u32) -> f32 {
    fp8_to_floats(Portable::<1, 1, false>, [f32::from_bits(code << 24)])[0]
}
