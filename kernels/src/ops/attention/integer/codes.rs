//! How one head's key or value becomes codes and a scale, and where codes lie in 32-bit words.

use crate::element::{Bf16, Element};

/// Keys are packed in groups of this many dimensions, which fill whole words at every width.
pub const GROUP: usize = 16;
const MAX_FIELDS: usize = 8;
/// Words are stored with this bit flipped. Converted as a signed number, the top field is then 2^31 too low.
pub const SIGN: u32 = 1 << 31;

/// A word holds codes of one width in fields, from its low bits up. Six-bit codes leave a top field of two
/// bits, and three such fields hold a group's last code.
#[derive(Clone, Copy)]
pub struct Codes {
    pub bits: usize,
    masks: [u32; MAX_FIELDS],
}

impl Codes {
    pub fn new(bits: usize) -> Self {
        let mask = |field: usize| (((1u64 << bits) - 1) << (field * bits)) as u32;
        Self { bits, masks: std::array::from_fn(mask) }
    }

    #[inline(always)]
    pub fn masks(&self) -> &[u32] {
        &self.masks[..32usize.div_ceil(self.bits)]
    }

    /// A code stands for `(code - center) * scale`.
    #[inline(always)]
    pub fn center(&self) -> f32 {
        ((1 << self.bits) - 1) as f32 / 2.0
    }

    /// This turns a field that was masked in place into its own value.
    #[inline(always)]
    pub fn unit(&self, field: usize) -> f32 {
        f32::from_bits(((127 - field * self.bits) as u32) << 23)
    }

    /// Rotates `values`, fills `codes`, and returns the scale. That is not finite if any value is not.
    #[inline(always)]
    pub fn quantize(&self, values: &mut [f32], codes: &mut [u32]) -> Bf16 {
        hadamard(values);
        let largest = values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max);
        let (center, scale) = (self.center(), Bf16::narrow(f32::from_bits(largest) / self.center()));
        let divisor = scale.widen().max(f32::MIN_POSITIVE);
        for (code, value) in codes.iter_mut().zip(values) {
            // Adding 2^23 rounds to the nearest even integer, and leaves that in the low bits.
            *code = ((*value / divisor + center).clamp(0.0, 2.0 * center) + 8_388_608.0).to_bits() & 0xff;
        }
        scale
    }

    /// Returns the `word`th word of a group of codes.
    #[inline(always)]
    pub fn pack(&self, group: &[u32; GROUP], word: usize) -> u32 {
        let whole = 32 / self.bits;
        let packed =
            group[word * whole..][..whole].iter().rfold(0, |packed, code| packed << self.bits | code);
        let top = if self.bits == 6 { group[GROUP - 1] >> (2 * word) << 30 } else { 0 };
        (packed | top) ^ SIGN
    }

    /// Fills `factors` with what multiplies each masked field of a key, for its dot product with `query`.
    /// Returns the constant that the product then lacks.
    #[inline(always)]
    pub fn spread(&self, query: &[f32], factors: &mut [f32]) -> f32 {
        let (whole, fields, words) = (32 / self.bits, self.masks().len(), GROUP * self.bits / 32);
        let (mut factors, mut tops) = (factors.chunks_exact_mut(fields), 0.0);
        for group in query.as_chunks::<GROUP>().0 {
            for (word, factors) in (0..words).zip(&mut factors) {
                for (field, factor) in factors.iter_mut().enumerate() {
                    let own = if field < whole {
                        group[word * whole + field]
                    } else {
                        group[GROUP - 1] * (1 << (2 * word)) as f32
                    };
                    *factor = own * self.unit(field);
                }
                tops += factors[fields - 1];
            }
        }
        tops * SIGN as f32 - self.center() * query.iter().sum::<f32>()
    }
}

/// The transform works on runs of this many dimensions. Applied twice, it multiplies by this number.
#[inline(always)]
pub fn hadamard_size(dim: usize) -> usize {
    1 << dim.trailing_zeros()
}

/// The Walsh-Hadamard transform, not normalized. It spreads a few large channels over all.
#[inline(always)]
pub fn hadamard(values: &mut [f32]) {
    #[inline(always)]
    fn stage(values: &mut [f32], half: usize) {
        for run in values.chunks_exact_mut(2 * half) {
            let (low, high) = run.split_at_mut(half);
            low.iter_mut().zip(high).for_each(|(low, high)| (*low, *high) = (*low + *high, *low - *high));
        }
    }
    let (size, mut half) = (hadamard_size(values.len()), 1);
    if size >= GROUP {
        // With constant sizes, the short stages stay in registers.
        for group in values.as_chunks_mut::<GROUP>().0 {
            stage(group, 1);
            stage(group, 2);
            stage(group, 4);
            stage(group, 8);
        }
        half = GROUP;
    }
    while half < size {
        stage(values, half);
        half *= 2;
    }
}
