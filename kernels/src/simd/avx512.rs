use super::{Simd, amx::Amx};
use crate::element::{Bf16, F16};
use std::{
    arch::x86_64::{_mm512_castps_si512 as ints, _mm512_castsi512_ps as lanes, *},
    mem::transmute,
};

/// AVX-512, with or without the bf16 dot product.
#[derive(Clone, Copy)]
pub struct Avx512<const BF16: bool> {
    vnni: bool,
    amx: Option<Amx>,
}

impl<const BF16: bool> Avx512<BF16> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        present.then_some(Self { vnni: is_x86_feature_detected!("avx512vnni"), amx: None })
    }

    /// Lets a newer CPU test what the first ones with AVX-512 run.
    pub fn without_vnni(self) -> Self {
        Self { vnni: false, amx: None }
    }

    pub fn with_amx(self) -> Option<Self> {
        Some(Self { amx: Some(Amx::detect()?), ..self })
    }
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    type Vector = __m512;
    type Plain = Avx512<false>;
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const PAIR_DOT: bool = BF16;
    const MAY_HAVE_AMX: bool = true;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        #[inline(never)]
        fn compiled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        #[inline(never)]
        fn compiled_with_bf16<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists only where `detect` found these features.
        unsafe { if BF16 { compiled_with_bf16(body) } else { compiled(body) } }
    }

    fn plain(self) -> Avx512<false> {
        Avx512 { vnni: self.vnni, amx: self.amx }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_fmadd_ps(a, b, sum) }
    }

    #[inline(always)]
    fn mul(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_mul_ps(a, b) }
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn max(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_max_ps(a, b) }
    }

    #[inline(always)]
    fn fold(self, vector: __m512, join: impl Fn(__m512, __m512) -> __m512) -> f32 {
        // SAFETY: `self` proves the features.
        unsafe {
            let eight = join(vector, _mm512_shuffle_f32x4::<0b0100_1110>(vector, vector));
            let four = join(eight, _mm512_shuffle_f32x4::<0b1011_0001>(eight, eight));
            let two = join(four, _mm512_permute_ps::<0b0100_1110>(four));
            _mm512_cvtss_f32(join(two, _mm512_permute_ps::<0b1011_0001>(two)))
        }
    }

    #[inline(always)]
    fn min(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_min_ps(a, b) }
    }

    #[inline(always)]
    fn and(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_and_ps(a, b) }
    }

    #[inline(always)]
    fn or(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_or_ps(a, b) }
    }

    #[inline(always)]
    fn spread_sign(self, words: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm512_srai_epi32::<31>(ints(words))) }
    }

    #[inline(always)]
    fn widen_f16(self, words: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(ints(words))) }
    }

    #[inline(always)]
    unsafe fn look_up_halves(self, table: *const u16, entries: usize, halves: __m512) -> __m512 {
        // SAFETY: `self` proves the features, and the caller promises the entries.
        unsafe {
            let halves = ints(halves);
            // Permutes are quicker than gathers for all but the largest tables.
            if entries > 2048 {
                let low = _mm512_and_si512(halves, _mm512_set1_epi32(0xffff));
                let low = _mm512_i32gather_epi32::<2>(low, table.cast());
                let high = _mm512_i32gather_epi32::<2>(_mm512_srli_epi32::<16>(halves), table.cast());
                return lanes(_mm512_mask_blend_epi16(0xaaaa_aaaa, low, _mm512_slli_epi32::<16>(high)));
            }
            let odd = _mm512_test_epi16_mask(halves, _mm512_set1_epi16(64));
            let upper = _mm512_test_epi16_mask(halves, _mm512_set1_epi16(128));
            macro_rules! among {
                (64, $first:expr) => {{
                    let both = table.add($first).cast::<__m512i>();
                    _mm512_permutex2var_epi16(both.read_unaligned(), halves, both.add(1).read_unaligned())
                }};
                (128, $first:expr) => {
                    _mm512_mask_blend_epi16(odd, among!(64, $first), among!(64, $first + 64))
                };
                (256, $first:expr) => {
                    _mm512_mask_blend_epi16(upper, among!(128, $first), among!(128, $first + 128))
                };
            }
            let mut found = among!(256, 0);
            for page in 1..entries / 256 {
                let reached = _mm512_cmpge_epu16_mask(halves, _mm512_set1_epi16(256 * page as i16));
                found = _mm512_mask_blend_epi16(reached, found, among!(256, 256 * page));
            }
            lanes(found)
        }
    }

    #[inline(always)]
    fn add_words(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm512_add_epi32(ints(a), ints(b))) }
    }

    #[inline(always)]
    fn shift_left(self, words: __m512, bits: usize) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm512_sllv_epi32(ints(words), _mm512_set1_epi32(bits as i32))) }
    }

    #[inline(always)]
    fn shift_right(self, words: __m512, bits: usize) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm512_srlv_epi32(ints(words), _mm512_set1_epi32(bits as i32))) }
    }

    #[inline(always)]
    fn to_floats(self, words: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtepi32_ps(ints(words)) }
    }

    #[inline(always)]
    fn dot_in_halves(self, codes: __m512, x: __m512, halves: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm512_add_epi16(ints(halves), _mm512_maddubs_epi16(ints(codes), ints(x)))) }
    }

    #[inline(always)]
    fn join_halves(self, halves: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm512_madd_epi16(ints(halves), _mm512_set1_epi16(1))) }
    }

    #[inline(always)]
    fn dot_bytes(self, codes: __m512, x: __m512, sum: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe {
            // Sizes up to 128 keep each pair's sum within 16 bits.
            let signed = _mm512_xor_si512(ints(codes), _mm512_set1_epi8(i8::MIN));
            let x =
                _mm512_mask_sub_epi8(ints(x), _mm512_movepi8_mask(signed), _mm512_setzero_si512(), ints(x));
            self.dot_nibbles(lanes(_mm512_abs_epi8(signed)), lanes(x), sum)
        }
    }

    #[inline(always)]
    fn look_up(self, table: &[f32; 16], words: __m512) -> __m512 {
        // SAFETY: `self` proves the features, and the load reads just the table.
        unsafe { _mm512_permutexvar_ps(ints(words), _mm512_loadu_ps(table.as_ptr())) }
    }

    #[inline(always)]
    fn look_up_bytes(self, table: &[u8; 16], bytes: __m512) -> __m512 {
        // SAFETY: `self` proves the features, and the load reads just the table.
        unsafe {
            lanes(_mm512_shuffle_epi8(
                _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())),
                ints(bytes),
            ))
        }
    }

    fn amx(self) -> Option<Amx> {
        self.amx
    }

    #[inline(always)]
    fn subtract_from_bytes(self, bytes: __m512, value: u8) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm512_sub_epi8(ints(bytes), _mm512_set1_epi8(value as i8))) }
    }

    fn has_vnni(self) -> bool {
        self.vnni
    }

    #[inline(always)]
    fn enter_vnni<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        #[inline(never)]
        fn compiled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        assert!(self.vnni);
        // SAFETY: `detect` found these features.
        unsafe { compiled(body) }
    }

    #[inline(always)]
    unsafe fn dot_vnni(self, codes: __m512, x: __m512, sum: __m512) -> __m512 {
        // SAFETY: the caller promises the feature.
        unsafe { lanes(_mm512_dpbusd_epi32(ints(sum), ints(codes), ints(x))) }
    }

    #[inline(always)]
    fn dot_pairs(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        assert!(BF16, "only kernels that saw `PAIR_DOT` call this");
        // SAFETY: `self` proves the features, bf16 included, and both vector types are 64 plain bytes.
        unsafe { _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b)) }
    }

    #[inline(always)]
    fn narrow_line(self, values: &[f32; 32]) -> [f32; 16] {
        assert!(BF16, "only kernels that saw `PAIR_DOT` call this");
        // SAFETY: `self` proves the features, the loads read just `values`, and the result is 64 plain bytes.
        unsafe {
            transmute(_mm512_cvtne2ps_pbh(self.load(values[16..].as_ptr()), self.load(values.as_ptr())))
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    fn prefetch_to_write(self, address: *const u8) {
        // SAFETY: a prefetch never faults, and the CPUs with AVX2 that lack this one skip it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> __m512 {
        // SAFETY: `self` proves the features, and the caller promises 16 readable elements.
        unsafe { _mm512_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const Bf16) -> __m512 {
        // SAFETY: as in `load`.
        let widened = unsafe { _mm512_castsi512_ps(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))) };
        self.first_of_pairs(widened)
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const F16) -> __m512 {
        // SAFETY: as in `load`.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8) -> __m512 {
        // SAFETY: as in `load`.
        unsafe { lanes(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: __m512) {
        // SAFETY: `self` proves the features, and the caller promises 16 writable elements.
        unsafe { _mm512_storeu_ps(to, vector) }
    }
}
