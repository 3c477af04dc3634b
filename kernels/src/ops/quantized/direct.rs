//! The quantized matmul for a few rows, as in decode: codes are unpacked in registers as they stream from
//! memory.

use super::{
    PANEL, Run,
    matmul::{Matmul, Weights},
};
use crate::{
    ops::{
        matrix::GROUP,
        tiles::{Activations, tile_width},
    },
    simd::Simd,
};

const TILE_ROWS: usize = 4;
/// A lone tile prefetches this many lines ahead of itself, in each panel.
const AHEAD_LINES: usize = 32;

impl<S: Simd, const CODE: u8, const MODE: u8> Matmul<S, CODE, MODE> {
    /// Beyond this many rows, unpacking once is faster.
    pub const MAX_DIRECT_ROWS: usize = if S::TILE_VECTORS > 2 { 20 } else { 8 };

    /// `sums` is `[rows, GROUP]`, for all the packed rows.
    pub fn multiply_directly(&self, activations: Activations, group: usize, sums: &mut [f32]) {
        let turns = sums.len().div_ceil(TILE_ROWS * GROUP);
        for (turn, sums) in sums.chunks_mut(TILE_ROWS * GROUP).enumerate() {
            let activations = Activations(activations.at(turn * TILE_ROWS * self.row_floats));
            let tile = [
                Self::direct_tile::<1>,
                Self::direct_tile::<2>,
                Self::direct_tile::<3>,
                Self::direct_tile::<4>,
            ];
            tile[sums.len() / GROUP - 1](self, activations, group, sums, (turn, turns));
        }
    }

    fn direct_tile<const ROWS: usize>(
        &self,
        activations: Activations,
        group: usize,
        sums: &mut [f32],
        (mut turn, turns): (usize, usize),
    ) {
        let (lines, width) = (self.matrix.panels.width / PANEL, tile_width::<S>(ROWS));
        let (near, skipped) = (AHEAD_LINES.min(lines), (width.div_ceil(PANEL) - 1) * lines);
        self.enter(
            #[inline(always)]
            || {
                for column in (0..GROUP).step_by(width) {
                    let (lanes, mut at) = (self.lanes_of(group * GROUP + column), 0);
                    for run in &self.matrix.runs {
                        let ahead = match turns {
                            // Past a panel's end, a lone tile goes on in the next panels.
                            1 => near + if run.first_word + near < lines { 0 } else { skipped },
                            // Several take turns at the next group's runs.
                            _ => GROUP / PANEL * lines * usize::from(turn == 0),
                        };
                        turn = turn.checked_sub(1).unwrap_or(turns - 1);
                        let weights = Stored { matmul: self, lanes, run, ahead: ahead * PANEL };
                        // SAFETY: the rows hold each run in turn, and the matrix has whole groups of outputs.
                        unsafe {
                            self.add_run::<ROWS, ROWS>(
                                activations.at(at),
                                sums[column..].as_mut_ptr(),
                                &weights,
                            )
                        };
                        at += Self::run_floats(run.length);
                    }
                }
            },
        )
    }
}

struct Stored<'a, S, const CODE: u8, const MODE: u8> {
    matmul: &'a Matmul<S, CODE, MODE>,
    lanes: *const f32,
    run: &'a Run,
    ahead: usize,
}

impl<S: Simd, const CODE: u8, const MODE: u8> Stored<'_, S, CODE, MODE> {
    #[inline(always)]
    fn lanes(&self, vector: usize) -> *const f32 {
        let output = vector * S::LANES;
        self.lanes.wrapping_add(output / PANEL * self.matmul.matrix.panels.width + output % PANEL)
    }

    #[inline(always)]
    fn prefetch(&self, line: usize, vector: usize) {
        if (vector * S::LANES).is_multiple_of(PANEL) {
            self.matmul.simd.prefetch_far(self.lanes(vector).wrapping_add(line * PANEL + self.ahead).cast());
        }
    }
}

impl<S: Simd, const CODE: u8, const MODE: u8> Weights<S> for Stored<'_, S, CODE, MODE> {
    const STEPS: usize = Matmul::<S, CODE, MODE>::STEPS;

    #[inline(always)]
    fn lines(&self) -> usize {
        self.run.length.div_ceil(Matmul::<S, CODE, MODE>::CODES_IN_WORD)
    }

    #[inline(always)]
    unsafe fn codes(&self, line: usize, step: usize, vector: usize) -> S::Vector {
        let line = self.run.first_word + line;
        if step == 0 {
            self.prefetch(line, vector);
        }
        // SAFETY: the caller's promise.
        self.matmul.unpack(unsafe { self.matmul.simd.load(self.lanes(vector).add(line * PANEL)) }, step)
    }

    #[inline(always)]
    unsafe fn scale_and_minus_zero(&self, vector: usize) -> [S::Vector; 2] {
        self.prefetch(self.run.header, vector);
        // SAFETY: the caller's promise.
        unsafe { self.matmul.scale_and_minus_zero(self.lanes(vector), self.run) }
    }
}
