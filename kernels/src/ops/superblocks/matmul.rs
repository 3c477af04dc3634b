//! The matmul over superblocks: `out = x · Wᵀ + bias`, for one row or many.
//!
//! Each group gives `scale × Σ (byte - zero) × x + offset × Σ x`, and an output adds its groups in order.
//! Activations are quantized by row and unit, if at all. So neither tiles nor neighbours change a bit.

use super::{
    Matrix, UNIT,
    activations::{HEAD_WORDS, Head, Packed, keep_floats, quantize},
    headers::Scales,
};
use crate::{
    array::View,
    machine::Machine,
    ops::{
        Op,
        output::Output,
        tiles::{Activations, Tiling},
    },
    simd::Simd,
};
use std::ops::Range;

// These are the modes. Bytes are dequantized to floats, or meet int8 activations in VNNI's instruction.
// Without that, the fewer bits they use, the fewer instructions they take.
pub const FLOATS: u8 = 0;
pub const VNNI: u8 = 1;
pub const BELOW_16: u8 = 2;
pub const BELOW_128: u8 = 3;
pub const ANY_BYTES: u8 = 4;

pub fn build<S: Simd>(simd: S, matrix: Matrix, x: View<f32>, output: Output, may_quantize: bool) -> Op {
    let build = match matrix.codes.max_byte {
        _ if !may_quantize => Matmul::<S, FLOATS>::build,
        _ if const { S::MAY_HAVE_VNNI } && simd.has_vnni() => Matmul::<S, VNNI>::build,
        ..16 if const { S::MAY_HAVE_VNNI } => Matmul::<S, BELOW_16>::build,
        ..128 if const { S::MAY_HAVE_VNNI } => Matmul::<S, BELOW_128>::build,
        _ => Matmul::<S, ANY_BYTES>::build,
    };
    build(simd, matrix, x, output)
}

pub struct Matmul<S, const MODE: u8> {
    pub simd: S,
    pub matrix: Matrix,
    x: View<f32>,
    output: Output,
}

/// This points to a unit of packed activations, which the same unit of the tile's other rows follows.
#[derive(Clone, Copy)]
pub struct Unit {
    pub words: *const f32,
    /// A unit's second pass is this many words after its first.
    pub to_second_pass: usize,
}

/// This gives one unit's bytes for the vectors across a tile.
pub trait Bytes<S: Simd> {
    /// # Safety
    /// The step and the vector must exist.
    unsafe fn get(&self, step: usize, vector: usize) -> S::Vector;
}

impl<S: Simd, const MODE: u8> Matmul<S, MODE> {
    pub const UNIT_WORDS: usize = HEAD_WORDS + if MODE == FLOATS { UNIT } else { UNIT / 4 };
    /// With 16 registers, a dot product of several instructions leaves enough for only four rows. Portable
    /// code gains nothing from more than two.
    pub const TILE_ROWS: usize = match MODE {
        _ if !S::MAY_HAVE_VNNI => 2,
        VNNI | BELOW_16 => 6,
        _ => 4,
    };

    fn build(simd: S, matrix: Matrix, x: View<f32>, output: Output) -> Op {
        let matmul = Self { simd, matrix, x, output };
        Box::new(move |machine, rows| {
            matmul.run(machine, rows);
            Ok(())
        })
    }

    /// A tile's activations lie together, unit by unit. All second passes come after all first ones.
    fn run(&self, machine: &mut Machine, rows: usize) {
        #[cfg(target_arch = "x86_64")]
        if const { MODE == VNNI && S::MAY_HAVE_AMX }
            && let Some(amx) = self.simd.amx()
            && super::amx::is_faster(rows)
            && self.matrix.codes.fit_signed_bytes()
        {
            let matmul = super::amx::Matmul { simd: self.simd, amx, matrix: &self.matrix };
            return matmul.run(machine, &self.x, &self.output, rows);
        }
        let (tiling, row_words) = (Tiling::new(rows, Self::TILE_ROWS), self.matrix.units * Self::UNIT_WORDS);
        let (to_second_pass, passes) = (rows * row_words, if MODE == FLOATS { 1 } else { 2 });
        let activations = Activations(machine.packed_rows.floats(passes * rows * row_words).as_mut_ptr());
        machine.pool.run(tiling.tiles, &|tile, _| {
            let rows = tiling.rows_of(tile..tile + 1);
            self.simd.enter(
                #[inline(always)]
                // SAFETY: the scratch holds each row's passes, and this task alone has these rows.
                || unsafe {
                    self.pack_tile(rows.clone(), activations.at(rows.start * row_words), to_second_pass)
                },
            );
        });
        self.output.fill(self.simd, &mut machine.pool, tiling, row_words, &|tiles, group, sums, deliver| {
            let first = Unit { words: activations.at(0), to_second_pass };
            sums.fill(0.0);
            if const { MODE != FLOATS && S::MAY_HAVE_VNNI } && rows <= Self::MAX_DIRECT_ROWS {
                self.multiply_directly(first, group, sums);
                deliver(sums, 0..rows)
            } else {
                self.multiply_unpacked(first, tiling, tiles, group, sums, deliver)
            }
        });
    }

    /// # Safety
    /// `packed` must have space for these rows, and as much again from `to_second_pass` on.
    #[inline(always)]
    unsafe fn pack_tile(&self, rows: Range<usize>, packed: *mut f32, to_second_pass: usize) {
        let (matrix, height) = (&self.matrix, rows.len());
        // `Simd::dot_bytes` subtracts 128 by itself.
        let (groups, zero) =
            (matrix.header.groups, matrix.codes.zero - if MODE == ANY_BYTES { 128 } else { 0 });
        for (place, x) in rows.map(|row| self.x.row(row)).enumerate() {
            let mut gathered = [0.0; UNIT];
            for unit in 0..matrix.units {
                let values = matrix.unit_of(x, unit, &mut gathered);
                // SAFETY: the caller's promise.
                unsafe {
                    let own = packed.add((unit * height + place) * Self::UNIT_WORDS);
                    if MODE == FLOATS {
                        own.cast::<Packed<f32>>().write(keep_floats(values, groups, zero));
                        continue;
                    }
                    let (first, second) = quantize(values, groups, zero);
                    own.cast::<Packed<i8>>().write(first);
                    if let Some(second) = second {
                        own.add(to_second_pass).cast::<Packed<i8>>().write(second);
                    }
                }
            }
        }
    }

    /// Runs `body` compiled for the instructions that the matmul needs.
    #[inline(always)]
    pub fn enter(&self, body: impl FnOnce()) {
        if const { MODE == VNNI } { self.simd.enter_vnni(body) } else { self.simd.enter(body) }
    }

    /// Adds one group's products to `sums`. The group is the `half`th of its unit, and has these `steps`.
    ///
    /// # Safety
    /// `activations` must be at the unit in the first of `ROWS` rows. `scales` must point to a tile's first
    /// column in a row of [`Scales::scales`]. It and `bytes` must cover `VECTORS`.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    pub unsafe fn add_group<const ROWS: usize, const VECTORS: usize>(
        simd: S,
        activations: *const f32,
        (half, steps): (usize, Range<usize>),
        bytes: &impl Bytes<S>,
        (scales, has_offsets): (*const f32, bool),
        sums: &mut [[S::Vector; VECTORS]; ROWS],
    ) {
        let mut dots = [[simd.splat(0.0); VECTORS]; ROWS];
        // SAFETY: the caller's promise.
        unsafe {
            let head = |row: usize| &*activations.add(row * Self::UNIT_WORDS).cast::<Head>();
            for row in 0..if MODE == BELOW_16 { 0 } else { ROWS } {
                dots[row] = [simd.splat(head(row).starts[half & 1]); VECTORS];
            }
            for step in steps {
                // As floats, each of a step's four bytes meets a word of its own.
                for byte in 0..if MODE == FLOATS { 4 } else { 1 } {
                    let mut codes = [simd.splat(0.0); VECTORS];
                    for vector in 0..VECTORS {
                        codes[vector] = bytes.get(step, vector);
                        if MODE == FLOATS {
                            let shifted = simd.shift_right(codes[vector], 8 * byte);
                            codes[vector] = simd.to_floats(simd.and(shifted, simd.splat_word(0xff)));
                        }
                    }
                    let word = HEAD_WORDS + if MODE == FLOATS { 4 * step + byte } else { step };
                    for row in 0..ROWS {
                        let x = simd.splat(*activations.add(row * Self::UNIT_WORDS + word));
                        for vector in 0..VECTORS {
                            let (codes, dot) = (codes[vector], dots[row][vector]);
                            dots[row][vector] = match MODE {
                                VNNI => simd.dot_vnni(codes, x, dot),
                                BELOW_16 => simd.dot_in_halves(codes, x, dot),
                                BELOW_128 => simd.dot_nibbles(codes, x, dot),
                                ANY_BYTES => simd.dot_bytes(codes, x, dot),
                                _ => simd.mul_add(codes, x, dot),
                            };
                        }
                    }
                }
            }
            macro_rules! finish {
                ($has_offsets:literal) => {
                    for row in 0..ROWS {
                        let head = head(row);
                        let (row_scale, row_sum) = (simd.splat(head.scale), simd.splat(head.sums[half & 1]));
                        let start = simd.splat(head.starts[half & 1]);
                        for vector in 0..VECTORS {
                            let (mut dot, at) = (dots[row][vector], vector * S::LANES);
                            let mut scale = simd.load(scales.add(at));
                            if MODE == BELOW_16 {
                                dot = simd.add_words(simd.join_halves(dot), start);
                            }
                            if MODE != FLOATS {
                                (dot, scale) = (simd.to_floats(dot), simd.mul(scale, row_scale));
                            }
                            let mut sum = sums[row][vector];
                            if $has_offsets {
                                let offsets = scales.byte_add(std::mem::offset_of!(Scales, offsets));
                                sum = simd.mul_add(simd.load(offsets.add(at)), row_sum, sum);
                            }
                            sums[row][vector] = simd.mul_add(dot, scale, sum);
                        }
                    }
                };
            }
            if has_offsets { finish!(true) } else { finish!(false) }
        }
    }
}

impl Unit {
    /// # Safety
    /// The unit must have been packed.
    #[inline(always)]
    pub unsafe fn second_pass(self) -> Option<*const f32> {
        // SAFETY: the caller's promise.
        let flagged = unsafe { (*self.words.cast::<Head>()).has_second_pass } != 0;
        flagged.then_some(self.words.wrapping_add(self.to_second_pass))
    }

    #[inline(always)]
    pub fn after(self, words: usize) -> Self {
        Self { words: self.words.wrapping_add(words), ..self }
    }
}
