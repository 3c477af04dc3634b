//! Decodes a superblock's header to a float scale and offset for each group.

use super::{Lines, MAX_UNITS, Matrix, Superblock};
use crate::{Result, array::Arguments, ops::matrix::GROUP, simd::Simd};

/// A field of this many bits is a float16. Narrower ones are integers.
const HALF: usize = 16;

/// What begins a header. It is numbered as in `shardline.weights.superblocks`.
#[derive(Clone, Copy, PartialEq)]
enum Factors {
    None,
    Scale,
    ScaleAndOffset,
    ScaleAndZeroPoint,
}

#[derive(Clone, Copy)]
pub struct Header {
    factors: Factors,
    /// A unit has this many groups: 1 or 2.
    pub groups: usize,
    scale_bits: usize,
    offset_bits: usize,
    /// An integer scale stands for `scale_base + scale_step × field`.
    scale_base: f32,
    scale_step: f32,
}

/// One superblock's header, decoded for a group of outputs.
#[repr(C, align(64))]
pub struct Scales {
    pub scales: [[f32; GROUP]; 2 * MAX_UNITS],
    /// These are written only if the type has offsets.
    pub offsets: [[f32; GROUP]; 2 * MAX_UNITS],
    /// Each unit's record is in the low bits of its word. These are written only if the type has a grid.
    pub records: [[f32; GROUP]; MAX_UNITS],
}

impl Header {
    /// Numbers: the factors, a unit's groups, the bits of a scale and of an offset, and a scale's base and
    /// step.
    pub fn take(arguments: &mut Arguments) -> Result<Self> {
        let all = [Factors::None, Factors::Scale, Factors::ScaleAndOffset, Factors::ScaleAndZeroPoint];
        let factors = *all.get(arguments.count()?).ok_or("there are no such factors")?;
        let (groups, scale_bits, offset_bits) = (arguments.count()?, arguments.count()?, arguments.count()?);
        let (scale_base, scale_step) = (arguments.number()? as f32, arguments.number()? as f32);
        let possible = match factors {
            Factors::None => scale_bits == HALF && offset_bits.is_multiple_of(HALF),
            Factors::ScaleAndOffset => scale_bits < HALF && (1..HALF).contains(&offset_bits),
            Factors::Scale => scale_bits < HALF && offset_bits == 0,
            Factors::ScaleAndZeroPoint => scale_bits == 0 && offset_bits == 0,
        };
        require!(possible && (1..=2).contains(&groups), "there is no such header");
        Ok(Self { factors, groups, scale_bits, offset_bits, scale_base, scale_step })
    }

    #[inline(always)]
    pub fn factor_bits(&self) -> usize {
        match self.factors {
            Factors::None => 0,
            Factors::Scale => HALF,
            Factors::ScaleAndOffset | Factors::ScaleAndZeroPoint => 2 * HALF,
        }
    }

    pub fn scale_bits_of_a_unit(&self) -> usize {
        self.groups * (self.scale_bits + self.offset_bits)
    }

    #[inline(always)]
    pub fn has_offsets(&self) -> bool {
        self.offset_bits > 0 || self.factors == Factors::ScaleAndZeroPoint
    }
}

impl Matrix {
    /// # Safety
    /// The lines and the superblock must be this matrix's, and `out` must be writable.
    #[inline(never)]
    pub unsafe fn decode_header<S: Simd>(
        &self,
        simd: S,
        lines: Lines,
        superblock: &Superblock,
        out: *mut Scales,
    ) {
        // Four vectors at a time share the work of finding each field.
        const VECTORS: usize = 4;
        let (header, record_bits, has_grid) = (self.header, self.codes.record_bits, self.codes.has_grid());
        let Superblock { header: first_line, units, .. } = *superblock;
        simd.enter(
            #[inline(always)]
            // SAFETY: `Matrix::take` checked that a panel has the header's lines and some codes after them.
            move || unsafe {
                macro_rules! each {
                    ($vector:ident => $value:expr) => {{
                        let mut all = [simd.splat(0.0); VECTORS];
                        for $vector in 0..VECTORS {
                            all[$vector] = $value;
                        }
                        all
                    }};
                }
                for column in (0..GROUP).step_by(VECTORS * S::LANES) {
                    macro_rules! line {
                        ($line:expr, $vector:expr) => {
                            simd.load(lines.at(first_line + $line, column + $vector * S::LANES))
                        };
                    }
                    macro_rules! put {
                        ($place:expr, $vector:ident => $value:expr) => {
                            for $vector in 0..VECTORS {
                                let first = (&raw mut $place).cast::<f32>();
                                simd.store(first.add(column + $vector * S::LANES), $value);
                            }
                        };
                    }
                    let (factor, offset_factor);
                    if header.factors == Factors::ScaleAndZeroPoint {
                        factor = each!(at => simd.and(line!(0, at), simd.splat_word(!0xff)));
                        let zeros = each!(at => simd.and(line!(0, at), simd.splat_word(0xff)));
                        offset_factor = each!(at => simd.mul(factor[at], simd.to_floats(zeros[at])));
                    } else {
                        factor = each!(at => simd.widen_f16(line!(0, at)));
                        offset_factor = each!(at => simd.widen_f16(simd.shift_right(line!(0, at), HALF)));
                    }
                    let base = each!(at => simd.mul(factor[at], simd.splat(header.scale_base)));
                    let step = each!(at => simd.mul(factor[at], simd.splat(header.scale_step)));
                    let offset_step = each!(at => simd.mul(offset_factor[at], simd.splat(-1.0)));
                    let scale_mask = simd.splat_word((1 << header.scale_bits) - 1);
                    let offset_mask = simd.splat_word((1 << header.offset_bits) - 1);
                    for unit in 0..units {
                        let bit = header.factor_bits() + unit * record_bits;
                        let (line, shift) = (bit / 32, bit % 32);
                        let mut fields = each!(at => simd.shift_right(line!(line, at), shift));
                        if shift + record_bits > 32 {
                            let rest = each!(at => simd.shift_left(line!(line + 1, at), 32 - shift));
                            fields = each!(at => simd.or(fields[at], rest[at]));
                        }
                        if has_grid {
                            put!((*out).records[unit], at => fields[at]);
                        }
                        for group in unit * header.groups..(unit + 1) * header.groups {
                            if header.scale_bits == HALF {
                                put!((*out).scales[group], at => simd.widen_f16(fields[at]));
                            } else {
                                let whole = each!(at => simd.to_floats(simd.and(fields[at], scale_mask)));
                                put!((*out).scales[group], at => simd.mul_add(whole[at], step[at], base[at]));
                            }
                            fields = each!(at => simd.shift_right(fields[at], header.scale_bits));
                            if header.offset_bits == HALF {
                                put!((*out).offsets[group], at => simd.widen_f16(fields[at]));
                            } else if header.offset_bits > 0 {
                                let whole = each!(at => simd.to_floats(simd.and(fields[at], offset_mask)));
                                put!((*out).offsets[group], at => simd.mul(whole[at], offset_step[at]));
                                fields = each!(at => simd.shift_right(fields[at], header.offset_bits));
                            } else if header.factors == Factors::ScaleAndZeroPoint {
                                put!((*out).offsets[group], at => offset_step[at]);
                            }
                        }
                    }
                }
            },
        )
    }
}
