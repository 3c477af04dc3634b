//! The thin vector type that the matmuls are written over, once for all instruction sets.

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use crate::element::{Bf16, F16, narrow_pairs};
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// An instruction set. Holding a value proves that the CPU has it.
pub trait Simd: Copy + Send + Sync + 'static {
    type Vector: Copy;
    /// The same without bf16's instructions. Kernels that use none are then compiled once for both.
    type Plain: Simd;
    const LANES: usize;
    /// Vectors across a register tile of six rows: 2 with 16 registers, 4 with 32.
    const TILE_VECTORS: usize;
    /// Whether bf16 weights meet bf16-rounded activations in [`Self::dot_pairs`].
    const PAIR_DOT: bool = false;
    /// Whether some CPUs with this instruction set have VNNI. Portable code has none, and few variants.
    const MAY_HAVE_VNNI: bool = true;
    /// Whether some have AMX. A vector is then as wide as a tile.
    #[cfg(target_arch = "x86_64")]
    const MAY_HAVE_AMX: bool = false;
    /// Columns across a register tile.
    const TILE_WIDTH: usize = Self::LANES * Self::TILE_VECTORS;
    /// Columns in one panel of a packed matrix. A wide tile spans several panels, because a core reads
    /// four streams from memory faster than one.
    const PANEL: usize = if Self::TILE_WIDTH < 16 { Self::TILE_WIDTH } else { 16 };

    /// Runs `body` in a function of its own, compiled for this instruction set. Mark the closure
    /// `#[inline(always)]`: plain loops in it are then vectorised too.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;
    fn plain(self) -> Self::Plain;
    fn splat(self, value: f32) -> Self::Vector;
    /// `a * b + sum`
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `b` where either is NaN, here and in `max`.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Joins the lanes by halves, in a fixed order.
    fn fold(self, lanes: Self::Vector, join: impl Fn(Self::Vector, Self::Vector) -> Self::Vector) -> f32;

    // From here on, lanes may hold 32-bit words instead of floats.
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add_words(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_left(self, words: Self::Vector, bits: usize) -> Self::Vector;
    fn shift_right(self, words: Self::Vector, bits: usize) -> Self::Vector;
    fn to_floats(self, words: Self::Vector) -> Self::Vector;
    /// Copies each word's top bit to all the others.
    fn spread_sign(self, words: Self::Vector) -> Self::Vector;
    /// The float16 in each word's low half.
    fn widen_f16(self, words: Self::Vector) -> Self::Vector;
    /// The entry that each half of a word chooses.
    ///
    /// # Safety
    /// All must be below `entries`, a multiple of 256. The table must hold one entry more than that.
    unsafe fn look_up_halves(self, table: *const u16, entries: usize, halves: Self::Vector) -> Self::Vector;
    /// The entry that each word's low four bits choose.
    fn look_up(self, table: &[f32; 16], words: Self::Vector) -> Self::Vector;
    /// The entry that each byte chooses. All are below 16.
    fn look_up_bytes(self, table: &[u8; 16], bytes: Self::Vector) -> Self::Vector;
    /// Adds the products of each lane's four codes, all below 128, with four signed bytes.
    #[inline(always)]
    fn dot_nibbles(self, codes: Self::Vector, x: Self::Vector, sum: Self::Vector) -> Self::Vector {
        self.add_words(sum, self.join_halves(self.dot_in_halves(codes, x, self.splat(0.0))))
    }
    /// The same into a lane's two 16-bit halves, which can hold the sum of 32 inputs of codes below 16.
    fn dot_in_halves(self, codes: Self::Vector, x: Self::Vector, halves: Self::Vector) -> Self::Vector;
    fn join_halves(self, halves: Self::Vector) -> Self::Vector;
    /// The same for any codes, less 128. No byte of `x` may be -128.
    fn dot_bytes(self, codes: Self::Vector, x: Self::Vector, sum: Self::Vector) -> Self::Vector;

    fn has_vnni(self) -> bool {
        false
    }

    /// As [`Self::enter`], with [`Self::dot_vnni`] too. Panics without [`Self::has_vnni`].
    fn enter_vnni<R>(self, _body: impl FnOnce() -> R) -> R {
        unreachable!("this instruction set has no VNNI")
    }

    /// As [`Self::dot_nibbles`] for any codes, in one instruction.
    ///
    /// # Safety
    /// [`Self::has_vnni`] must be true.
    unsafe fn dot_vnni(self, _codes: Self::Vector, _x: Self::Vector, _sum: Self::Vector) -> Self::Vector {
        unreachable!("this instruction set has no VNNI")
    }

    #[cfg(target_arch = "x86_64")]
    fn amx(self) -> Option<amx::Amx> {
        None
    }

    /// Subtracts from each byte. Only AMX's kernels need it.
    fn subtract_from_bytes(self, _bytes: Self::Vector, _value: u8) -> Self::Vector {
        unreachable!("this instruction set has no AMX")
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> Self::Vector {
        self.splat(f32::from_bits(word))
    }

    /// Each lane holds two bf16 values; widens the first (or second) of each.
    #[inline(always)]
    fn first_of_pairs(self, pairs: Self::Vector) -> Self::Vector {
        self.shift_left(pairs, 16)
    }

    #[inline(always)]
    fn second_of_pairs(self, pairs: Self::Vector) -> Self::Vector {
        self.and(pairs, self.splat_word(0xffff_0000))
    }

    /// Rounds 32 values to bf16, and puts each two neighbours in one word, as [`Self::dot_pairs`] takes them.
    #[inline(always)]
    fn narrow_line(self, values: &[f32; 32]) -> [f32; 16] {
        let mut words = [0.0; 16];
        narrow_pairs(values, 1.0, &mut words);
        words
    }

    /// Dequantizes the e4m3 float in each word's top byte, without the subnormal floats that slow some CPUs.
    #[inline(always)]
    fn widen_fp8(self, words: Self::Vector) -> Self::Vector {
        let fields = self.and(self.shift_right(words, 4), self.splat_word(0x7f << 20));
        let normal = self.add_words(fields, self.splat_word((127 - 7) << 23));
        // This is the smaller of the two just where the exponent field is zero.
        let subnormal = self.mul_add(normal, self.splat(2.0), self.splat(-1.0 / 64.0));
        self.add_words(self.min(normal, subnormal), self.and(words, self.splat_word(1 << 31)))
    }

    /// Adds both products of each lane's bf16 pairs to `sum`.
    #[inline(always)]
    fn dot_pairs(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        let sum = self.mul_add(self.second_of_pairs(a), self.second_of_pairs(b), sum);
        self.mul_add(self.first_of_pairs(a), self.first_of_pairs(b), sum)
    }

    /// A hint: any address will do.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// Into the second-level cache, which can wait for several times as many lines from memory as the first.
    #[inline(always)]
    fn prefetch_far(self, _address: *const u8) {}

    /// Takes the line from the core that read it last.
    #[inline(always)]
    fn prefetch_to_write(self, _address: *const u8) {}

    /// # Safety
    /// `from` must point to `LANES` readable elements, here and in the other loads.
    unsafe fn load(self, from: *const f32) -> Self::Vector;
    /// # Safety
    /// See [`Self::load`].
    unsafe fn load_bf16(self, from: *const Bf16) -> Self::Vector;
    /// # Safety
    /// See [`Self::load`].
    unsafe fn load_f16(self, from: *const F16) -> Self::Vector;
    /// Each into a word of its own.
    ///
    /// # Safety
    /// See [`Self::load`].
    unsafe fn load_bytes(self, from: *const u8) -> Self::Vector;
    /// # Safety
    /// `to` must point to `LANES` writable elements.
    unsafe fn store(self, to: *mut f32, vector: Self::Vector);
}

/// The instruction set chosen at run time.
#[derive(Clone, Copy)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Portable(Portable<4, 2, false>),
    /// AVX-512's tiles, layout and bf16 rounding in portable code, so that any CPU can test them.
    Avx512Model(Portable<16, 4, true>),
}

impl Isa {
    /// `None` if the name is unknown or this CPU cannot run it.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            #[cfg(target_arch = "x86_64")]
            "amx" => Avx512::detect().and_then(Avx512::with_amx).map(Self::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            "avx512" => Avx512::detect().map(Self::Avx512Bf16).or(Avx512::detect().map(Self::Avx512)),
            #[cfg(target_arch = "x86_64")]
            "avx512-plain" => Avx512::detect().map(|simd| Self::Avx512(simd.without_vnni())),
            #[cfg(target_arch = "x86_64")]
            "avx2" => Avx2::detect().map(Self::Avx2),
            "portable" => Some(Self::Portable(Portable)),
            "avx512-model" => Some(Self::Avx512Model(Portable)),
            _ => None,
        }
    }
}

/// Evaluates `$body` with `$simd` bound to the chosen instruction set's own type.
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512Bf16($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2($simd) => $body,
            $crate::simd::Isa::Portable($simd) => $body,
            $crate::simd::Isa::Avx512Model($simd) => $body,
        }
    };
}
pub(crate) use with_simd;
