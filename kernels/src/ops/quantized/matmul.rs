//! The quantized matmul: `out = x · Wᵀ + bias` straight from the codes, for one row or many.
//!
//! Each run gives `scale × (Σ code × x - zero × Σ x)`, and an output adds its runs in order. Activations
//! are quantized by row and run, if at all. So neither tiles nor neighbours change a bit.

use super::{
    BYTES, FP4, FP8, MAX_RUN_LENGTH, Matrix, NIBBLES, PANEL, Run,
    activations::{HEADER_FLOATS, quantize_twice},
    bits_of, shift_of,
};
use crate::{
    array::View,
    machine::Machine,
    math,
    ops::{
        Op,
        matrix::GROUP,
        output::Output,
        tiles::{Activations, MAX_VECTORS, Tiling, tile_width},
    },
    simd::Simd,
};
use std::sync::atomic::{Ordering, compiler_fence};

// The modes: codes are dequantized to floats, or meet int8 activations with or without VNNI's instruction.
pub const FLOATS: u8 = 0;
pub const INT8: u8 = 1;
pub const INT8_VNNI: u8 = 2;

/// These are FP4's values in halves, raised by 12.
const FP4_BYTES: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

pub fn build<S: Simd, const CODE: u8, const MODE: u8>(
    simd: S,
    mut matrix: Matrix,
    x: View<f32>,
    output: Output,
) -> Op {
    if Matmul::<S, CODE, MODE>::IN_HALVES {
        matrix.shorten_runs(32);
    }
    let pass_floats = matrix.runs.iter().map(|run| Matmul::<S, CODE, MODE>::run_floats(run.length)).sum();
    let row_floats = if MODE != FLOATS { 2 * pass_floats } else { pass_floats };
    let matmul = Matmul::<S, CODE, MODE> { simd, matrix, x, output, pass_floats, row_floats };
    Box::new(move |machine, rows| {
        matmul.run(machine, rows);
        Ok(())
    })
}

pub struct Matmul<S, const CODE: u8, const MODE: u8> {
    pub simd: S,
    pub matrix: Matrix,
    x: View<f32>,
    output: Output,
    /// A row holds all its runs for the first pass, and then, if it is quantized, for the second.
    pass_floats: usize,
    pub row_floats: usize,
}

impl<S: Simd, const CODE: u8, const MODE: u8> Matmul<S, CODE, MODE> {
    const AS_BYTES: bool = MODE != FLOATS;
    const HAS_ZERO: bool = Self::AS_BYTES || CODE == NIBBLES || CODE == BYTES;
    const IN_HALVES: bool = MODE == INT8 && CODE == NIBBLES;
    pub const CODES_IN_WORD: usize = 32 / bits_of(CODE);
    /// Each step through a word of codes takes 32 bits of activations: a float, or four bytes.
    pub const STEPS: usize = if Self::AS_BYTES { 8 / bits_of(CODE) } else { Self::CODES_IN_WORD };
    /// With 16 registers, a dot product of several instructions leaves enough for only four rows.
    const TILE_ROWS: usize = if S::TILE_VECTORS > 2 || MODE != INT8 || Self::IN_HALVES { 6 } else { 4 };

    #[inline(always)]
    pub fn run_floats(length: usize) -> usize {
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
            &|tiles, group, sums, deliver| {
                sums.fill(0.0);
                if rows <= Self::MAX_DIRECT_ROWS {
                    self.multiply_directly(activations, group, sums);
                    deliver(sums, 0..rows)
                } else {
                    self.multiply_unpacked(activations, tiling, tiles, group, sums, deliver)
                }
            },
        );
    }

    #[inline(always)]
    fn pack_row(&self, x: &[f32], packed: &mut [f32]) {
        let (mut gathered, mut first, mut at) = ([0.0; MAX_RUN_LENGTH], 0, 0);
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
                quantize_twice(values, body, &mut second_pass[run.clone()])
            } else {
                body[..length].copy_from_slice(values);
                [1.0, if Self::HAS_ZERO { math::sum_of(values, |value| value) } else { 0.0 }, 0.0]
            });
            (at, first) = (run.end, first + length);
        }
    }

    /// Adds one run's products to `sums`, whose rows are `GROUP` apart, and then each row's second pass.
    ///
    /// # Safety
    /// `activations` must be at the run's header in the first of `ROWS` rows. `sums` and `weights` must
    /// cover the width of a tile of `HEIGHT`.
    #[inline(always)]
    pub unsafe fn add_run<const ROWS: usize, const HEIGHT: usize>(
        &self,
        activations: *const f32,
        sums: *mut f32,
        weights: &impl Weights<S>,
    ) {
        // SAFETY: the caller's promise. `pack_row` wrote the second passes that it flagged.
        unsafe {
            self.add_pass::<ROWS, HEIGHT, _>(activations, sums, weights);
            for row in 0..if Self::AS_BYTES { ROWS } else { 0 } {
                let own = activations.add(row * self.row_floats);
                if own.add(2).cast::<u32>().read() != 0 {
                    self.add_pass::<1, HEIGHT, _>(own.add(self.pass_floats), sums.add(row * GROUP), weights);
                }
            }
        }
    }

    /// # Safety
    /// As for [`Self::add_run`].
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    unsafe fn add_pass<const ROWS: usize, const HEIGHT: usize, W: Weights<S>>(
        &self,
        activations: *const f32,
        sums: *mut f32,
        weights: &W,
    ) {
        let (simd, row_floats, vectors) =
            (self.simd, self.row_floats, const { tile_width::<S>(HEIGHT) / S::LANES });
        let mut dots = [[simd.splat(0.0); MAX_VECTORS]; ROWS];
        // SAFETY: the caller's promise.
        unsafe {
            for line in 0..weights.lines() {
                for step in 0..W::STEPS {
                    if ROWS > 1 && W::STEPS > 1 {
                        // Makes each step load the words afresh. Keeping them would spill the sums.
                        compiler_fence(Ordering::SeqCst);
                    }
                    let mut codes = [simd.splat(0.0); MAX_VECTORS];
                    for vector in 0..vectors {
                        codes[vector] = weights.codes(line, step, vector);
                    }
                    for row in 0..ROWS {
                        let x = simd.splat(
                            *activations.add(row * row_floats + HEADER_FLOATS + line * W::STEPS + step),
                        );
                        for vector in 0..vectors {
                            let (codes, dot) = (codes[vector], dots[row][vector]);
                            dots[row][vector] = match (MODE, CODE) {
                                (INT8_VNNI, _) => simd.dot_vnni(codes, x, dot),
                                (INT8, NIBBLES) => simd.dot_in_halves(codes, x, dot),
                                (INT8, BYTES) => simd.dot_bytes(codes, x, dot),
                                (INT8, _) => simd.dot_nibbles(codes, x, dot),
                                _ => simd.mul_add(codes, x, dot),
                            };
                        }
                    }
                }
            }
            for vector in 0..vectors {
                let [scale, minus_zero] = weights.scale_and_minus_zero(vector);
                for row in 0..ROWS {
                    let [row_scale, row_sum] = activations.add(row * row_floats).cast::<[f32; 2]>().read();
                    let dot =
                        if Self::IN_HALVES { simd.join_halves(dots[row][vector]) } else { dots[row][vector] };
                    let (dot, scale) = match Self::AS_BYTES {
                        true => (simd.to_floats(dot), simd.mul(scale, simd.splat(row_scale))),
                        false => (dot, scale),
                    };
                    let centred =
                        if Self::HAS_ZERO { simd.mul_add(minus_zero, simd.splat(row_sum), dot) } else { dot };
                    let sum = sums.add(row * GROUP + vector * S::LANES);
                    simd.store(sum, simd.mul_add(centred, scale, simd.load(sum)));
                }
            }
        }
    }

    /// Runs `body` compiled for the instructions that the matmul needs.
    #[inline(always)]
    pub fn enter(&self, body: impl FnOnce()) {
        if MODE == INT8_VNNI { self.simd.enter_vnni(body) } else { self.simd.enter(body) }
    }

    /// # Safety
    /// `lanes` must point to a vector's outputs in the first line of their panel.
    #[inline(always)]
    pub unsafe fn scale_and_minus_zero(&self, lanes: *const f32, run: &Run) -> [S::Vector; 2] {
        let (simd, matrix) = (self.simd, &self.matrix);
        // SAFETY: `Matrix::take` checked that a panel has these lines.
        let line = |line: usize| unsafe { simd.load(lanes.add(line * PANEL)) };
        let header = line(run.header);
        if CODE == FP4 {
            let own = simd.widen_fp8(simd.shift_left(header, 24 - 8 * run.byte));
            let factor =
                simd.mul(line(matrix.last_line()), simd.splat(if Self::AS_BYTES { 0.5 } else { 1.0 }));
            return [simd.mul(own, factor), simd.splat(-f32::from(FP4_BYTES[0]))];
        }
        let common_zero = matrix.zero - if (CODE, MODE) == (BYTES, INT8) { 128.0 } else { 0.0 };
        let own_zero = simd.to_floats(simd.and(header, simd.splat_word(!matrix.scale_mask)));
        let minus_zero = simd.mul_add(own_zero, simd.splat(-1.0), simd.splat(-common_zero));
        [simd.and(header, simd.splat_word(matrix.scale_mask)), minus_zero]
    }

    /// Returns where this output is in the first line of its panel.
    #[inline(always)]
    pub fn lanes_of(&self, output: usize) -> *const f32 {
        self.matrix.panels.row_ptr(output / PANEL).wrapping_add(output % PANEL).cast()
    }

    #[inline(always)]
    pub fn unpack(&self, words: S::Vector, step: usize) -> S::Vector {
        let (simd, table) = (self.simd, &self.matrix.table);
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

/// This gives one run's weights for the vectors across a tile.
pub trait Weights<S: Simd> {
    /// Each step through a line takes 32 bits of activations.
    const STEPS: usize;
    fn lines(&self) -> usize;
    /// # Safety
    /// The line and the vector must exist.
    unsafe fn codes(&self, line: usize, step: usize, vector: usize) -> S::Vector;
    /// # Safety
    /// The vector must exist.
    unsafe fn scale_and_minus_zero(&self, vector: usize) -> [S::Vector; 2];
}
