//! AMX's integer tiles. Their sums are exact, so they give the bits that VNNI does.

use std::{
    arch::{asm, x86_64::__cpuid_count},
    ffi::c_long,
    sync::LazyLock,
};

/// A tile's row has at most this many bytes: 16 sums, or four bytes for each of 16 outputs.
const ROW_BYTES: usize = 64;

/// Holding a value proves that the CPU has AMX-INT8, and that this process may use it.
#[derive(Clone, Copy)]
pub struct Amx(());

impl Amx {
    pub fn detect() -> Option<Self> {
        static USABLE: LazyLock<bool> = LazyLock::new(|| {
            const TILE_AND_INT8: u32 = 0b11 << 24;
            const REQUEST_PERMISSION: usize = 0x1023;
            const TILE_DATA: usize = 18;
            // Linux saves the tiles only for a process that has asked. Before 5.16, it refuses.
            __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8
                // SAFETY: the call takes no pointer.
                && unsafe { syscall(SYS_ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA) } == 0
        });
        USABLE.then_some(Self(()))
    }

    /// Shapes this thread's tiles for `[rows, inputs] × [inputs, 16]`, with at most 16 rows and 64 inputs.
    #[inline(always)]
    pub fn configure(self, rows: usize, inputs: usize) -> Tiles {
        #[repr(C, align(64))]
        struct Config {
            palette: [u8; 16],
            row_bytes: [u16; 16],
            rows: [u8; 16],
        }
        assert!((1..=16).contains(&rows) && (4..=ROW_BYTES).contains(&inputs) && inputs.is_multiple_of(4));
        let mut config = Config { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] };
        config.palette[0] = 1;
        // Each of the two sets has a tile of sums, one of activations and one of weights.
        for tile in 0..6 {
            let (rows, bytes) = [(rows, ROW_BYTES), (rows, inputs), (inputs / 4, ROW_BYTES)][tile / 2];
            (config.rows[tile], config.row_bytes[tile]) = (rows as u8, bytes as u16);
        }
        // SAFETY: `self` proves the feature, and the shapes are valid.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(nostack, readonly, preserves_flags)) };
        Tiles(std::marker::PhantomData)
    }
}

const SYS_ARCH_PRCTL: c_long = 158;

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
}

/// One thread's configured tiles. They make two sets, so that one can be stored while the other multiplies.
pub struct Tiles(std::marker::PhantomData<*const ()>);

/// A tile in memory: its first row, and the bytes from each row to the next.
pub type Rows = (*const u8, usize);

impl Tiles {
    /// Makes the set's sums the product of two tiles of signed bytes.
    ///
    /// # Safety
    /// Both must be readable in the configured shapes.
    #[inline(always)]
    pub unsafe fn multiply(&self, second_set: bool, x: Rows, weights: Rows) {
        macro_rules! on {
            ($sums:literal, $x:literal, $weights:literal) => {
                asm!(
                    concat!("tileloadd ", $x, ", [{} + {}]"),
                    concat!("tileloadd ", $weights, ", [{} + {}]"),
                    concat!("tilezero ", $sums),
                    concat!("tdpbssd ", $sums, ", ", $x, ", ", $weights),
                    in(reg) x.0, in(reg) x.1, in(reg) weights.0, in(reg) weights.1,
                    options(nostack, readonly, preserves_flags),
                )
            };
        }
        // SAFETY: the tiles are configured, and the caller promises the memory.
        unsafe { if second_set { on!("tmm1", "tmm3", "tmm5") } else { on!("tmm0", "tmm2", "tmm4") } }
    }

    /// # Safety
    /// `to` must have space for 16 words in each configured row.
    #[inline(always)]
    pub unsafe fn store(&self, second_set: bool, to: *mut f32) {
        macro_rules! from {
            ($sums:literal) => {
                asm!(
                    concat!("tilestored [{} + {}], ", $sums),
                    in(reg) to, in(reg) ROW_BYTES, options(nostack, preserves_flags),
                )
            };
        }
        // SAFETY: the tiles are configured, and the caller promises the memory.
        unsafe { if second_set { from!("tmm1") } else { from!("tmm0") } }
    }

    /// Multiplies both sets' tiles once more, and does nothing else. This measures the peak.
    #[inline(always)]
    pub fn repeat(&self) {
        // SAFETY: the tiles are configured.
        unsafe {
            asm!(
                "tdpbssd tmm0, tmm2, tmm4",
                "tdpbssd tmm1, tmm3, tmm5",
                options(nostack, nomem, preserves_flags)
            )
        }
    }
}

impl Drop for Tiles {
    /// A thread that holds tiles costs 8 KB at each switch of context, and keeps its core from deep sleep.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `Amx::configure` made this.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) }
    }
}
