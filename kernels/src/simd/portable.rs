use super::Simd;
use crate::element::{Bf16, Element, F16};
use std::array::from_fn;

/// Plain arrays, which the compiler maps to whatever vectors the target always has.
#[derive(Clone, Copy)]
pub struct Portable<const LANES: usize, const TILE_VECTORS: usize, const PAIR_DOT: bool>;

impl<const N: usize, const TILE: usize, const DOT: bool> Simd for Portable<N, TILE, DOT> {
    type Vector = [f32; N];
    const LANES: usize = N;
    const TILE_VECTORS: usize = TILE;
    const PAIR_DOT: bool = DOT;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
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
    fn first_of_pairs(self, pairs: [f32; N]) -> [f32; N] {
        from_fn(|lane| f32::from_bits(pairs[lane].to_bits() << 16))
    }

    #[inline(always)]
    fn second_of_pairs(self, pairs: [f32; N]) -> [f32; N] {
        from_fn(|lane| f32::from_bits(pairs[lane].to_bits() & 0xffff_0000))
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
    unsafe fn store(self, to: *mut f32, vector: [f32; N]) {
        // SAFETY: the caller promises `N` writable elements.
        unsafe { to.cast::<[f32; N]>().write(vector) }
    }
}
