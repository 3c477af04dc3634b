//! Packs a unit of activations: as they are, or quantized to int8.
//!
//! As in `quantized/activations.rs`, the error of a unit with an outlier is quantized again, for a second
//! pass.

use super::UNIT;
use crate::{math, ops::quantized::activations::ROUNDER};

/// A unit whose bytes beside the largest are smaller than this on average gets a second pass. SmolLM2-135M's
/// KL divergence from unquantized activations is 0.0030 without any, 0.0018 with this, and 0.0008 with twice
/// this, at which a fifth of AMX's tiles take two passes.
const MIN_MEAN_BYTE: usize = 4;

/// This comes before the unit's floats or bytes.
#[repr(C)]
pub struct Head {
    pub scale: f32,
    pub has_second_pass: u32,
    /// Each group's dot product starts from this, which cancels the codes' zero point. It is an integer if
    /// the activations are.
    pub starts: [f32; 2],
    /// These are the groups' sums, which their offsets multiply.
    pub sums: [f32; 2],
}

pub const HEAD_WORDS: usize = size_of::<Head>() / size_of::<f32>();

#[repr(C)]
pub struct Packed<T> {
    pub head: Head,
    pub body: [T; UNIT],
}

#[inline(always)]
pub fn keep_floats(values: &[f32; UNIT], groups: usize, zero: i32) -> Packed<f32> {
    let (first, second) = values.split_at(UNIT / 2);
    let mut sums = [math::sum_of(first, |value| value), math::sum_of(second, |value| value)];
    if groups == 1 {
        sums[0] += sums[1];
    }
    let starts = [-zero as f32 * sums[0], -zero as f32 * sums[1]];
    Packed { head: Head { scale: 1.0, has_second_pass: 0, starts, sums }, body: *values }
}

/// Gives the first pass, and perhaps a second.
#[inline(always)]
pub fn quantize(values: &[f32; UNIT], groups: usize, zero: i32) -> (Packed<i8>, Option<Packed<i8>>) {
    // As integers, sizes keep their order and NaN is the largest, so that it reaches the result.
    let largest = f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
    let (scale, factor) = (largest / 127.0, if largest > 1e-30 { 127.0 / largest } else { 0.0 });
    let mut first = round(values, scale, groups, zero, |value| value * factor);
    let size: u32 = first.body.iter().map(|byte| u32::from(byte.unsigned_abs())).sum();
    if factor > 0.0 && (size as usize) < 127 + MIN_MEAN_BYTE * (UNIT - 1) {
        first.head.has_second_pass = 1;
        let lost = |value: f32| (value * factor - (value * factor + ROUNDER - ROUNDER)) * 254.0;
        return (first, Some(round(values, scale / 254.0, groups, zero, lost)));
    }
    (first, None)
}

/// `scaled` gives numbers from -127 to 127.
#[inline(always)]
fn round(
    values: &[f32; UNIT],
    scale: f32,
    groups: usize,
    zero: i32,
    scaled: impl Fn(f32) -> f32,
) -> Packed<i8> {
    let mut body = [0; UNIT];
    for (byte, &value) in body.iter_mut().zip(values) {
        *byte = (scaled(value) + ROUNDER).to_bits() as i8;
    }
    // Unsigned bytes are summed in one instruction.
    let sum = |bytes: &[i8]| bytes.iter().map(|&byte| i32::from(byte as u8 ^ 0x80)).sum::<i32>() - 128 * 16;
    let mut sums = [sum(&body[..UNIT / 2]), sum(&body[UNIT / 2..])];
    if groups == 1 {
        sums[0] += sums[1];
    }
    let starts = [f32::from_bits((-zero * sums[0]) as u32), f32::from_bits((-zero * sums[1]) as u32)];
    let sums = [scale * sums[0] as f32, scale * sums[1] as f32];
    Packed { head: Head { scale, has_second_pass: 0, starts, sums }, body }
}
