use super::Simd;
use crate::element::{Bf16, Element, F16};
use std::array::from_fn;

/// Plain arrays, which the compiler maps to whatever vectors the target always has.
#[derive(Clone, Copy)]
pub struct Portable<const LANES: usize, const TILE_VECTORS: usize, const PAIR_DOT: bool>;

impl<const N: usize, const TILE: usize, const DOT: bool> Simd for Portable<N, TILE, DOT> {
    type Vector = [f32; N];
    type Plain = Self;
    const LANES: usize = N;
    const TILE_VECTORS: usize = TILE;
    const PAIR_DOT: bool = DOT;
    const MAY_HAVE_VNNI: bool = false;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    fn plain(self) -> Self {
        self
    }

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }

    // Unfused: without the instruction, `f32::mul_add` is a slow library call.
    #[inline(always)]
    fn mul_add(self, a: [f32; N], b: [f32; N], sum: [f32; N]) -> [f32; N] {
        from_fn(|lane| a[lane] * b[lane] + sum[lane])
    }

    #[inline(always)]
    fn mul(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    fn min(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|lane| if a[lane] < b[lane] { a[lane] } else { b[lane] })
    }

    #[inline(always)]
    fn max(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] })
    }

    #[inline(always)]
    fn add(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    fn fold(self, mut lanes: [f32; N], join: impl Fn([f32; N], [f32; N]) -> [f32; N]) -> f32 {
        for half in (0..N.ilog2()).rev() {
            lanes = join(lanes, from_fn(|lane| lanes[lane ^ 1 << half]));
        }
        lanes[0]
    }

    #[inline(always)]
    fn look_up_bytes(self, table: &[u8; 16], bytes: [f32; N]) -> [f32; N] {
        from_fn(|lane| {
            f32::from_le_bytes(bytes[lane].to_le_bytes().map(|byte| table[usize::from(byte % 16)]))
        })
    }

    #[inline(always)]
    fn and(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_words(|lane| a[lane].to_bits() & b[lane].to_bits())
    }

    #[inline(always)]
    fn or(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_words(|lane| a[lane].to_bits() | b[lane].to_bits())
    }

    #[inline(always)]
    fn spread_sign(self, words: [f32; N]) -> [f32; N] {
        from_words(|lane| (words[lane].to_bits() as i32 >> 31) as u32)
    }

    #[inline(always)]
    fn widen_f16(self, words: [f32; N]) -> [f32; N] {
        from_fn(|lane| F16(words[lane].to_bits() as u16).widen())
    }

    #[inline(always)]
    unsafe fn look_up_halves(self, table: *const u16, _: usize, halves: [f32; N]) -> [f32; N] {
        // SAFETY: the caller promises the entries.
        let entry = |index: u32| u32::from(unsafe { table.add(index as usize).read() });
        from_words(|lane| entry(halves[lane].to_bits() & 0xffff) | entry(halves[lane].to_bits() >> 16) << 16)
    }

    #[inline(always)]
    fn add_words(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_words(|lane| a[lane].to_bits().wrapping_add(b[lane].to_bits()))
    }

    #[inline(always)]
    fn shift_left(self, words: [f32; N], bits: usize) -> [f32; N] {
        from_words(|lane| words[lane].to_bits() << bits)
    }

    #[inline(always)]
    fn shift_right(self, words: [f32; N], bits: usize) -> [f32; N] {
        from_words(|lane| words[lane].to_bits() >> bits)
    }

    #[inline(always)]
    fn to_floats(self, words: [f32; N]) -> [f32; N] {
        from_fn(|lane| words[lane].to_bits() as i32 as f32)
    }

    #[inline(always)]
    fn look_up(self, table: &[f32; 16], words: [f32; N]) -> [f32; N] {
        from_fn(|lane| table[words[lane].to_bits() as usize % 16])
    }

    #[inline(always)]
    fn join_halves(self, whole: [f32; N]) -> [f32; N] {
        whole
    }

    // Whole words are as quick here.
    #[inline(always)]
    fn dot_in_halves(self, codes: [f32; N], x: [f32; N], sum: [f32; N]) -> [f32; N] {
        self.add_words(sum, from_words(|lane| dot_of_four(codes[lane], 0, x[lane])))
    }

    #[inline(always)]
    fn dot_bytes(self, codes: [f32; N], x: [f32; N], sum: [f32; N]) -> [f32; N] {
        self.add_words(sum, from_words(|lane| dot_of_four(codes[lane], 128, x[lane])))
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> [f32; N] {
        // SAFETY: the caller promises `N` readable elements.
        unsafe { from.cast::<[f32; N]>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const Bf16) -> [f32; N] {
        // SAFETY: the caller promises `N` readable elements.
        let halves = unsafe { from.cast::<[Bf16; N]>().read() };
        from_fn(|lane| halves[lane].widen())
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const F16) -> [f32; N] {
        // SAFETY: the caller promises `N` readable elements.
        let halves = unsafe { from.cast::<[F16; N]>().read() };
        from_fn(|lane| halves[lane].widen())
    }

    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8) -> [f32; N] {
        // SAFETY: the caller promises `N` readable elements.
        let bytes = unsafe { from.cast::<[u8; N]>().read() };
        from_words(|lane| bytes[lane].into())
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: [f32; N]) {
        // SAFETY: the caller promises `N` writable elements.
        unsafe { to.cast::<[f32; N]>().write(vector) }
    }
}

#[inline(always)]
fn from_words<const N: usize>(word: impl Fn(usize) -> u32) -> [f32; N] {
    from_fn(|lane| f32::from_bits(word(lane)))
}

#[inline(always)]
fn dot_of_four(codes: f32, less: i32, x: f32) -> u32 {
    let (codes, x) = (codes.to_le_bytes(), x.to_le_bytes());
    (0..4).map(|byte| (i32::from(codes[byte]) - less) * i32::from(x[byte] as i8)).sum::<i32>() as u32
}
