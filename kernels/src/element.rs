//! The number types that arrays hold.

use crate::simd::{Portable, Simd};

/// Each type's code is shared with `shardline.backends.native.library`.
pub trait Scalar: Copy + Send + Sync + 'static {
    const CODE: u32;
}

/// A type that weights and caches are stored in. Arithmetic is always in `f32`.
pub trait Element: Scalar {
    /// Whether packed matrices keep two neighbouring inputs in each 32-bit lane.
    const PAIRED: bool = false;
    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
    /// # Safety
    /// `from` must point to `S::LANES` readable elements.
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::Vector;
}

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Bf16(pub u16);

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct F16(pub u16);

/// This is FP8 e4m3, for KV caches. It has no infinity, and we write no NaN.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Fp8(pub u8);

impl Scalar for f32 {
    const CODE: u32 = 0;
}
impl Scalar for Bf16 {
    const CODE: u32 = 1;
}
impl Scalar for F16 {
    const CODE: u32 = 2;
}
impl Scalar for i32 {
    const CODE: u32 = 3;
}
impl Scalar for f64 {
    const CODE: u32 = 4;
}

impl Scalar for Fp8 {
    const CODE: u32 = 5;
}

impl Element for f32 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::Vector {
        // SAFETY: the caller's promise is the one `load` asks for.
        unsafe { simd.load(from) }
    }
}

impl Element for Bf16 {
    const PAIRED: bool = true;

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let nearest_even = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16;
        Self(if value.is_nan() { 0x7fc0 } else { nearest_even as u16 })
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::Vector {
        // SAFETY: the caller's promise is the one `load_bf16` asks for.
        unsafe { simd.load_bf16(from) }
    }
}

/// Rounds neighbouring values to bf16, and puts each two in one word, as [`Simd::dot_pairs`] takes them.
#[inline(always)]
pub fn narrow_pairs(values: &[f32], factor: f32, words: &mut [f32]) {
    let narrow = |value: f32| u32::from(Bf16::narrow(value * factor).0);
    for (word, &[first, second]) in words.iter_mut().zip(values.as_chunks().0) {
        *word = f32::from_bits(narrow(first) | narrow(second) << 16);
    }
}

/// The ratio of the two formats' exponent biases, 2^(127 - 15).
const F16_REBIAS: f32 = f32::from_bits((127 + 112) << 23);

impl Element for F16 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let size = value.abs();
        let magnitude = if value.is_nan() {
            0x7e00
        } else if size >= 65520.0 {
            0x7c00
        } else if size < 1.0 / 16384.0 {
            // Floats near 0.5 are spaced like float16's subnormals, so the addition does the rounding.
            (size + 0.5).to_bits() - 0.5f32.to_bits()
        } else {
            let bits = size.to_bits() - (112 << 23);
            (bits + 0xfff + ((bits >> 13) & 1)) >> 13
        };
        Self((value.to_bits() >> 16) as u16 & 0x8000 | magnitude as u16)
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        let shifted = u32::from(self.0 & 0x7fff) << 13;
        let finite = (f32::from_bits(shifted) * F16_REBIAS).to_bits();
        let magnitude = if self.0 & 0x7c00 == 0x7c00 { shifted | 0x7f80_0000 } else { finite };
        f32::from_bits(u32::from(self.0 & 0x8000) << 16 | magnitude)
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::Vector {
        // SAFETY: the caller's promise is the one `load_f16` asks for.
        unsafe { simd.load_f16(from) }
    }
}

impl Element for Fp8 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let size = value.abs().min(448.0);
        let magnitude = if size < 1.0 / 64.0 {
            // Floats near 2^14 are spaced like FP8's subnormals.
            (size + 16384.0).to_bits() - 16384f32.to_bits()
        } else {
            let bits = size.to_bits() - (120 << 23);
            (bits + 0x7_ffff + ((bits >> 20) & 1)) >> 20
        };
        Self((value.to_bits() >> 24) as u8 & 0x80 | magnitude as u8)
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        Portable::<1, 1, false>.widen_fp8([f32::from_bits(u32::from(self.0) << 24)])[0]
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::Vector {
        // SAFETY: the caller's promise is the one `load_bytes` asks for.
        simd.widen_fp8(simd.shift_left(unsafe { simd.load_bytes(from.cast()) }, 24))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_rounds_to_even_and_holds_at_its_largest() {
        for bits in 0..0x7e {
            let halfway = (Fp8(bits).widen() + Fp8(bits + 1).widen()) / 2.0;
            let found = [halfway.next_down(), halfway, -halfway.next_up()].map(|value| Fp8::narrow(value).0);
            assert_eq!(found, [bits, bits + bits % 2, (bits + 1) | 0x80]);
        }
        assert_eq!(Fp8::narrow(f32::INFINITY).widen(), 448.0);
    }

    #[test]
    fn every_half_survives_a_round_trip() {
        for bits in 0..=u16::MAX {
            let (half, brain) = (F16(bits).widen(), Bf16(bits).widen());
            assert!(F16::narrow(half).0 == bits || half.is_nan() && F16::narrow(half).widen().is_nan());
            assert!(Bf16::narrow(brain).0 == bits || brain.is_nan() && Bf16::narrow(brain).widen().is_nan());
        }
    }

    #[test]
    fn halfway_values_round_to_even() {
        for bits in 0..0x7bff {
            let halfway = (F16(bits).widen() + F16(bits + 1).widen()) / 2.0;
            assert_eq!(F16::narrow(halfway).0, bits + bits % 2);
            assert_eq!(F16::narrow(halfway.next_down()).0, bits);
            assert_eq!(F16::narrow(halfway.next_up()).0, bits + 1);
        }
        assert_eq!(F16(0x3c00).widen(), 1.0);
        assert_eq!(F16::narrow(65520.0).widen(), f32::INFINITY);
        assert_eq!(Bf16::narrow(f32::from_bits(0x3f80_8000)).0, 0x3f80);
        assert_eq!(Bf16::narrow(f32::from_bits(0x3f81_8000)).0, 0x3f82);
    }
}
