use super::Simd;
use crate::element::{Bf16, F16};
use std::arch::x86_64::{_mm256_castps_si256 as ints, _mm256_castsi256_ps as lanes, *};

#[derive(Clone, Copy)]
pub struct Avx2 {
    vnni: bool,
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self { vnni: is_x86_feature_detected!("avxvnni") })
    }
}

impl Simd for Avx2 {
    type Vector = __m256;
    type Plain = Self;
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn compiled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists only where `detect` found these features.
        unsafe { compiled(body) }
    }

    fn plain(self) -> Self {
        self
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, sum: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_fmadd_ps(a, b, sum) }
    }

    #[inline(always)]
    fn mul(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_mul_ps(a, b) }
    }

    #[inline(always)]
    fn add(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_add_ps(a, b) }
    }

    #[inline(always)]
    fn max(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_max_ps(a, b) }
    }

    #[inline(always)]
    fn fold(self, vector: __m256, join: impl Fn(__m256, __m256) -> __m256) -> f32 {
        // SAFETY: `self` proves the features.
        unsafe {
            let four = join(vector, _mm256_permute2f128_ps::<1>(vector, vector));
            let two = join(four, _mm256_permute_ps::<0b0100_1110>(four));
            _mm256_cvtss_f32(join(two, _mm256_permute_ps::<0b1011_0001>(two)))
        }
    }

    #[inline(always)]
    fn min(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_min_ps(a, b) }
    }

    #[inline(always)]
    fn and(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_and_ps(a, b) }
    }

    #[inline(always)]
    fn or(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_or_ps(a, b) }
    }

    #[inline(always)]
    fn spread_sign(self, words: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm256_srai_epi32::<31>(ints(words))) }
    }

    #[inline(always)]
    fn widen_f16(self, words: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe {
            let low = ints(self.and(words, self.splat_word(0xffff)));
            _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low)))
        }
    }

    #[inline(always)]
    unsafe fn look_up_halves(self, table: *const u16, _: usize, halves: __m256) -> __m256 {
        // SAFETY: `self` proves the features, and the caller promises the entries.
        unsafe {
            let low = ints(self.and(halves, self.splat_word(0xffff)));
            let low = _mm256_i32gather_epi32::<2>(table.cast(), low);
            let high = _mm256_i32gather_epi32::<2>(table.cast(), _mm256_srli_epi32::<16>(ints(halves)));
            lanes(_mm256_blend_epi16::<0xaa>(low, _mm256_slli_epi32::<16>(high)))
        }
    }

    #[inline(always)]
    fn add_words(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm256_add_epi32(ints(a), ints(b))) }
    }

    #[inline(always)]
    fn shift_left(self, words: __m256, bits: usize) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm256_sllv_epi32(ints(words), _mm256_set1_epi32(bits as i32))) }
    }

    #[inline(always)]
    fn shift_right(self, words: __m256, bits: usize) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm256_srlv_epi32(ints(words), _mm256_set1_epi32(bits as i32))) }
    }

    #[inline(always)]
    fn to_floats(self, words: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_cvtepi32_ps(ints(words)) }
    }

    #[inline(always)]
    fn dot_in_halves(self, codes: __m256, x: __m256, halves: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm256_add_epi16(ints(halves), _mm256_maddubs_epi16(ints(codes), ints(x)))) }
    }

    #[inline(always)]
    fn join_halves(self, halves: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { lanes(_mm256_madd_epi16(ints(halves), _mm256_set1_epi16(1))) }
    }

    #[inline(always)]
    fn dot_bytes(self, codes: __m256, x: __m256, sum: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe {
            // Sizes up to 128 keep each pair's sum within 16 bits.
            let signed = _mm256_xor_si256(ints(codes), _mm256_set1_epi8(i8::MIN));
            self.dot_nibbles(lanes(_mm256_abs_epi8(signed)), lanes(_mm256_sign_epi8(ints(x), signed)), sum)
        }
    }

    #[inline(always)]
    fn look_up(self, table: &[f32; 16], words: __m256) -> __m256 {
        // SAFETY: `self` proves the features, and each load reads half the table.
        unsafe {
            let low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr()), ints(words));
            let high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table[8..].as_ptr()), ints(words));
            _mm256_blendv_ps(low, high, self.shift_left(words, 28))
        }
    }

    #[inline(always)]
    fn look_up_bytes(self, table: &[u8; 16], bytes: __m256) -> __m256 {
        // SAFETY: `self` proves the features, and the load reads just the table.
        unsafe {
            lanes(_mm256_shuffle_epi8(
                _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())),
                ints(bytes),
            ))
        }
    }

    fn has_vnni(self) -> bool {
        self.vnni
    }

    #[inline(always)]
    fn enter_vnni<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        #[inline(never)]
        fn compiled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        assert!(self.vnni);
        // SAFETY: `detect` found these features.
        unsafe { compiled(body) }
    }

    #[inline(always)]
    unsafe fn dot_vnni(self, codes: __m256, x: __m256, sum: __m256) -> __m256 {
        // SAFETY: the caller promises the feature.
        unsafe { lanes(_mm256_dpbusd_avx_epi32(ints(sum), ints(codes), ints(x))) }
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
    unsafe fn load(self, from: *const f32) -> __m256 {
        // SAFETY: `self` proves the features, and the caller promises 8 readable elements.
        unsafe { _mm256_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const Bf16) -> __m256 {
        // SAFETY: as in `load`.
        self.first_of_pairs(unsafe {
            _mm256_castsi256_ps(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())))
        })
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const F16) -> __m256 {
        // SAFETY: as in `load`.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8) -> __m256 {
        // SAFETY: as in `load`.
        unsafe { lanes(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: __m256) {
        // SAFETY: `self` proves the features, and the caller promises 8 writable elements.
        unsafe { _mm256_storeu_ps(to, vector) }
    }
}
