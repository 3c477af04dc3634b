//! Quantizes a run of activations to int8.
//!
//! An outlier leaves the rest of its run few of the 255 steps. The error there is quantized again, for
//! a second pass over the run.

/// A run of packed activations starts with its scale, its sum and whether it has a second pass.
pub const HEADER_FLOATS: usize = 3;
/// A run whose bytes beside the largest are smaller than this on average gets a second pass. Against
/// unquantized activations, SmolLM2's perplexity rises by 1.5% without any, and by 0.9% at half of this.
const MIN_MEAN_BYTE: usize = 8;

/// Fills the first pass's body and returns its header. `second` is that pass's header and body.
#[inline(always)]
pub fn quantize_twice(values: &[f32], body: &mut [f32], second: &mut [f32]) -> [f32; HEADER_FLOATS] {
    // As integers, sizes keep their order and NaN is the largest, so that it reaches the result.
    let largest = f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
    let (scale, factor) = (largest / 127.0, if largest > 1e-30 { 127.0 / largest } else { 0.0 });
    let (sum, size) = write_bytes(values, body, |value| value * factor);
    let again = factor > 0.0 && size < 127 + MIN_MEAN_BYTE * (values.len() - 1);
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
pub const ROUNDER: f32 = 12_582_912.0;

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
