//! The quantized matmul for many rows, as in prefill. The rows share the work of unpacking: a stretch of runs
//! goes into the first-level cache, ready to multiply.
//!
//! There a run is a line of scales, one of zero points and one for each step, each `GROUP` words wide.

use super::{
    MAX_RUN_LENGTH, PANEL, Run,
    matmul::{Matmul, Weights},
};
use crate::{
    ops::{
        matrix::GROUP,
        output::Deliver,
        tiles::{Activations, LINE_BYTES, Tiling},
    },
    simd::Simd,
};
use std::{mem::MaybeUninit, ops::Range};

/// A stretch ends with the run that reaches so many lines.
const STRETCH_LINES: usize = 128;
const HEADER_LINES: usize = 2;

#[repr(C, align(64))]
struct StretchBuffer([[f32; GROUP]; STRETCH_LINES + HEADER_LINES + MAX_RUN_LENGTH]);

/// This is one tile's work on a stretch.
struct Tile<'a> {
    runs: &'a [Run],
    weights: *const f32,
    activations: *const f32,
    sums: *mut f32,
    /// The tile prefetches its share of the next group's weights from here, `pace` lines for each run.
    prefetch: *const u8,
    pace: usize,
}

impl<S: Simd, const CODE: u8, const MODE: u8> Matmul<S, CODE, MODE> {
    pub fn multiply_unpacked(
        &self,
        activations: Activations,
        tiling: Tiling,
        tiles: Range<usize>,
        group: usize,
        sums: &mut [f32],
        deliver: Deliver,
    ) {
        let (mut buffer, first_row) =
            (MaybeUninit::<StretchBuffer>::uninit(), tiling.rows_of(tiles.clone()).start);
        let (weights, group_words) =
            (buffer.as_mut_ptr().cast::<f32>(), GROUP / PANEL * self.matrix.panels.width);
        let mut prefetch = self.lanes_of(group * GROUP).wrapping_add(group_words).cast::<u8>();
        let pace = (group_words / PANEL).div_ceil(self.matrix.runs.len() * tiles.len());
        let (mut left, mut at) = (&self.matrix.runs[..], 0);
        while !left.is_empty() {
            let mut count = 0;
            self.enter(
                #[inline(always)]
                // SAFETY: that is a `StretchBuffer`.
                || count = unsafe { self.unpack_stretch(left, group, weights) },
            );
            let runs;
            (runs, left) = left.split_at(count);
            for rows in tiles.clone().map(|tile| tiling.rows_of(tile..tile + 1)) {
                let sums = &mut sums[(rows.start - first_row) * GROUP..][..rows.len() * GROUP];
                let activations = activations.at(rows.start * self.row_floats + at);
                let tile = Tile { runs, weights, activations, sums: sums.as_mut_ptr(), prefetch, pace };
                // SAFETY: the pointers were just derived for these rows and runs. So many rows make no tile
                // of under three.
                unsafe {
                    match rows.len() {
                        3 => self.unpacked_tile::<3>(&tile),
                        4 => self.unpacked_tile::<4>(&tile),
                        5 => self.unpacked_tile::<5>(&tile),
                        _ => self.unpacked_tile::<6>(&tile),
                    }
                }
                prefetch = prefetch.wrapping_add(count * pace * LINE_BYTES);
                if left.is_empty() {
                    deliver(sums, rows);
                }
            }
            at += runs.iter().map(|run| Self::run_floats(run.length)).sum::<usize>();
        }
    }

    /// Returns how many of the runs it took.
    ///
    /// # Safety
    /// `buffer` must point to a [`StretchBuffer`].
    #[inline(always)]
    unsafe fn unpack_stretch(&self, runs: &[Run], group: usize, buffer: *mut f32) -> usize {
        let (simd, mut filled) = (self.simd, 0);
        for (index, run) in runs.iter().enumerate() {
            let words = run.length.div_ceil(Self::CODES_IN_WORD);
            for column in (0..GROUP).step_by(S::LANES) {
                let lanes = self.lanes_of(group * GROUP + column);
                // SAFETY: the panel has the run's lines, and the buffer has space for one more run.
                unsafe {
                    let put = |line: usize, vector| {
                        simd.store(buffer.add((filled + line) * GROUP + column), vector)
                    };
                    let [scale, minus_zero] = self.scale_and_minus_zero(lanes, run);
                    put(0, scale);
                    put(1, minus_zero);
                    for word in 0..words {
                        let codes = simd.load(lanes.add((run.first_word + word) * PANEL));
                        for step in 0..Self::STEPS {
                            put(HEADER_LINES + word * Self::STEPS + step, self.unpack(codes, step));
                        }
                    }
                }
            }
            filled += HEADER_LINES + words * Self::STEPS;
            if filled >= STRETCH_LINES {
                return index + 1;
            }
        }
        runs.len()
    }

    /// # Safety
    /// The tile's pointers must cover `ROWS` rows and its runs.
    unsafe fn unpacked_tile<const ROWS: usize>(&self, tile: &Tile) {
        let Tile { runs, mut weights, mut activations, sums, mut prefetch, pace } = *tile;
        self.enter(
            #[inline(always)]
            move || {
                for run in runs {
                    for _ in 0..pace {
                        self.simd.prefetch_far(prefetch);
                        prefetch = prefetch.wrapping_add(LINE_BYTES);
                    }
                    let steps = run.length.div_ceil(Self::CODES_IN_WORD) * Self::STEPS;
                    for column in (0..GROUP).step_by(S::TILE_WIDTH) {
                        let ready = Ready { simd: self.simd, lines: weights.wrapping_add(column), steps };
                        // SAFETY: the caller's promise.
                        unsafe { self.add_run::<ROWS, 6>(activations, sums.add(column), &ready) };
                    }
                    weights = weights.wrapping_add((HEADER_LINES + steps) * GROUP);
                    activations = activations.wrapping_add(Self::run_floats(run.length));
                }
            },
        )
    }
}

struct Ready<S> {
    simd: S,
    lines: *const f32,
    steps: usize,
}

impl<S: Simd> Weights<S> for Ready<S> {
    const STEPS: usize = 1;

    #[inline(always)]
    fn lines(&self) -> usize {
        self.steps
    }

    #[inline(always)]
    unsafe fn codes(&self, line: usize, _: usize, vector: usize) -> S::Vector {
        // SAFETY: the caller's promise.
        unsafe { self.simd.load(self.lines.add((HEADER_LINES + line) * GROUP + vector * S::LANES)) }
    }

    #[inline(always)]
    unsafe fn scale_and_minus_zero(&self, vector: usize) -> [S::Vector; 2] {
        let scales = self.lines.wrapping_add(vector * S::LANES);
        // SAFETY: the caller's promise.
        unsafe { [self.simd.load(scales), self.simd.load(scales.add(GROUP))] }
    }
}
