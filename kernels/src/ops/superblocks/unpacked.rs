//! The matmul for several rows, as in prefill. The rows share the work of unpacking: a superblock goes into
//! the first-level cache as bytes and float scales, ready to multiply.

use super::{
    Lines, MAX_UNITS, Matrix, PANEL, STEPS, Superblock,
    codes::with_kind,
    headers::Scales,
    matmul::{Bytes, FLOATS, Matmul, Unit},
};
use crate::{
    ops::{
        matrix::GROUP,
        output::Deliver,
        tiles::{LINE_BYTES, Tiling},
    },
    simd::Simd,
};
use std::{mem::MaybeUninit, ops::Range};

/// A register tile is this many vectors wide. With AVX-512, six rows then have registers for both their
/// integer dot products and their float sums.
const VECTORS: usize = 2;
type Sums<S, const ROWS: usize> = [[<S as Simd>::Vector; VECTORS]; ROWS];

/// One superblock of a group of outputs.
#[repr(C, align(64))]
pub struct Unpacked {
    pub scales: Scales,
    /// Each word holds the four bytes of a step.
    pub bytes: [[f32; GROUP]; MAX_UNITS * STEPS],
}

/// This fetches the next group's weights at an even pace: `lines` of them at each turn.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub next: *const u8,
    pub lines: usize,
}

impl Prefetch {
    pub fn of_next_group(matrix: &Matrix, lines: Lines, turns: usize) -> Self {
        let group_lines = GROUP / PANEL * matrix.lines();
        Self { next: lines.at(group_lines, 0).cast(), lines: group_lines.div_ceil(turns) }
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, simd: S) {
        for _ in 0..self.lines {
            simd.prefetch_far(self.next);
            self.next = self.next.wrapping_add(LINE_BYTES);
        }
    }

    pub fn after(self, turns: usize) -> Self {
        Self { next: self.next.wrapping_add(turns * self.lines * LINE_BYTES), ..self }
    }
}

impl Matrix {
    /// # Safety
    /// The lines and the superblock must be this matrix's, and `out` must be writable.
    pub unsafe fn unpack<S: Simd>(&self, simd: S, lines: Lines, superblock: &Superblock, out: *mut Unpacked) {
        // SAFETY: the caller's promise.
        unsafe {
            self.unpack_and_prefetch::<S, false>(
                simd,
                lines,
                superblock,
                out,
                Prefetch { next: out.cast(), lines: 0 },
            )
        }
    }

    /// With `SIGNED`, it subtracts the zero point from the bytes. Each unit is one turn of `prefetch`.
    ///
    /// # Safety
    /// As for [`Self::unpack`].
    pub unsafe fn unpack_and_prefetch<S: Simd, const SIGNED: bool>(
        &self,
        simd: S,
        lines: Lines,
        superblock: &Superblock,
        out: *mut Unpacked,
        mut prefetch: Prefetch,
    ) {
        let (codes, Superblock { codes: first_line, units, .. }) = (self.codes, *superblock);
        // SAFETY: the caller's promise. `decode_header` writes the records that a grid's codes read.
        unsafe {
            self.decode_header(simd, lines, superblock, &raw mut (*out).scales);
            let records = (&raw const (*out).scales.records).cast::<f32>();
            let steps = (&raw mut (*out).bytes).cast::<f32>();
            with_kind!(codes.kind, KIND => simd.enter(
                #[inline(always)]
                move || {
                    for unit in 0..units {
                        prefetch.advance(simd);
                        for column in (0..GROUP).step_by(S::LANES) {
                            let words = lines.at(first_line + unit * codes.lines, column);
                            let record = records.add(unit * GROUP + column);
                            let bytes = codes.unpack::<S, KIND>(simd, words, record);
                            for (step, mut bytes) in bytes.into_iter().enumerate() {
                                if SIGNED {
                                    bytes = simd.subtract_from_bytes(bytes, codes.zero as u8);
                                }
                                simd.store(steps.add((unit * STEPS + step) * GROUP + column), bytes);
                            }
                        }
                    }
                }
            ))
        }
    }
}

/// This is one tile's work on a superblock.
struct Tile {
    units: usize,
    weights: *const Unpacked,
    x: Unit,
    sums: *mut f32,
    prefetch: Prefetch,
}

impl<S: Simd, const MODE: u8> Matmul<S, MODE> {
    /// `sums` is `[rows, GROUP]`, for the rows of these tiles.
    pub fn multiply_unpacked(
        &self,
        first: Unit,
        tiling: Tiling,
        tiles: Range<usize>,
        group: usize,
        sums: &mut [f32],
        deliver: Deliver,
    ) {
        let (matrix, mut buffer) = (&self.matrix, MaybeUninit::<Unpacked>::uninit());
        let (lines, first_row) = (matrix.group(group), tiling.rows_of(tiles.clone()).start);
        // Unpacking takes about as long as a tile does.
        let mut prefetch = Prefetch::of_next_group(matrix, lines, matrix.units * (tiles.len() + 1));
        let mut units_done = 0;
        for superblock in &matrix.superblocks {
            let (units, weights) = (superblock.units, buffer.as_mut_ptr());
            // SAFETY: they are the matrix's own, and the buffer is an `Unpacked`.
            unsafe {
                matrix.unpack_and_prefetch::<S, false>(self.simd, lines, superblock, weights, prefetch)
            };
            prefetch = prefetch.after(units);
            for rows in tiles.clone().map(|tile| tiling.rows_of(tile..tile + 1)) {
                let sums = &mut sums[(rows.start - first_row) * GROUP..][..rows.len() * GROUP];
                let x = first.after((rows.start * matrix.units + units_done * rows.len()) * Self::UNIT_WORDS);
                let tile = Tile { units, weights, x, sums: sums.as_mut_ptr(), prefetch };
                // SAFETY: the pointers were just derived for these rows and units.
                unsafe {
                    match rows.len() {
                        1 => self.unpacked_tile::<1>(&tile),
                        2 => self.unpacked_tile::<2>(&tile),
                        3 if const { Self::TILE_ROWS >= 3 } => self.unpacked_tile::<3>(&tile),
                        4 if const { Self::TILE_ROWS >= 4 } => self.unpacked_tile::<4>(&tile),
                        5 if const { Self::TILE_ROWS >= 5 } => self.unpacked_tile::<5>(&tile),
                        6 if const { Self::TILE_ROWS >= 6 } => self.unpacked_tile::<6>(&tile),
                        _ => unreachable!("no tile is higher"),
                    }
                }
                prefetch = prefetch.after(units);
                if units_done + units == matrix.units {
                    deliver(sums, rows);
                }
            }
            units_done += units;
        }
    }

    /// # Safety
    /// The tile's pointers must cover `ROWS` rows and its units.
    unsafe fn unpacked_tile<const ROWS: usize>(&self, tile: &Tile) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.matrix.header.groups {
                1 => self.tile_in_groups::<ROWS, 1>(tile),
                _ => self.tile_in_groups::<ROWS, 2>(tile),
            }
        }
    }

    /// The sums stay in registers from unit to unit, until one has a second pass.
    ///
    /// # Safety
    /// As for [`Self::unpacked_tile`], and a unit must have `GROUPS` groups.
    unsafe fn tile_in_groups<const ROWS: usize, const GROUPS: usize>(&self, tile: &Tile) {
        let Tile { units, weights, x, sums, mut prefetch } = *tile;
        let (simd, has_offsets) = (self.simd, self.matrix.header.has_offsets());
        self.enter(
            #[inline(always)]
            // SAFETY: the caller's promise.
            move || unsafe {
                let own = |unit: usize, row: usize| x.after((unit * ROWS + row) * Self::UNIT_WORDS);
                for column in (0..GROUP).step_by(VECTORS * S::LANES) {
                    let (sums, mut unit) = (sums.add(column), 0);
                    let in_cache = |unit| InCache { simd, weights, unit, column, has_offsets };
                    while unit < units {
                        let mut held = load::<S, ROWS>(simd, sums);
                        let mut has_second_pass = false;
                        while unit < units && !has_second_pass {
                            if column == 0 {
                                prefetch.advance(simd);
                            }
                            in_cache(unit).add::<MODE, ROWS, GROUPS>(own(unit, 0).words, &mut held);
                            for row in 0..if MODE == FLOATS { 0 } else { ROWS } {
                                has_second_pass |= own(unit, row).second_pass().is_some();
                            }
                            unit += 1;
                        }
                        store(simd, sums, held);
                        for row in 0..if has_second_pass { ROWS } else { 0 } {
                            if let Some(second) = own(unit - 1, row).second_pass() {
                                let mut held = load::<S, 1>(simd, sums.add(row * GROUP));
                                in_cache(unit - 1).add::<MODE, 1, GROUPS>(second, &mut held);
                                store(simd, sums.add(row * GROUP), held);
                            }
                        }
                    }
                }
            },
        )
    }
}

/// # Safety
/// `sums` must have `ROWS` rows, `GROUP` apart, of `VECTORS` vectors.
#[inline(always)]
unsafe fn load<S: Simd, const ROWS: usize>(simd: S, sums: *const f32) -> Sums<S, ROWS> {
    let mut held = [[simd.splat(0.0); VECTORS]; ROWS];
    for (row, vectors) in held.iter_mut().enumerate() {
        for (vector, sum) in vectors.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *sum = unsafe { simd.load(sums.add(row * GROUP + vector * S::LANES)) };
        }
    }
    held
}

/// # Safety
/// As for [`load`].
#[inline(always)]
unsafe fn store<S: Simd, const ROWS: usize>(simd: S, sums: *mut f32, held: Sums<S, ROWS>) {
    for (row, vectors) in held.iter().enumerate() {
        for (vector, &sum) in vectors.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { simd.store(sums.add(row * GROUP + vector * S::LANES), sum) };
        }
    }
}

/// One unit of an unpacked superblock, from a register tile's first column on.
struct InCache<S> {
    simd: S,
    weights: *const Unpacked,
    unit: usize,
    column: usize,
    has_offsets: bool,
}

impl<S: Simd> InCache<S> {
    /// # Safety
    /// The unit must have been unpacked, and `x` must be a pass over it in the first of `ROWS` rows.
    #[inline(always)]
    unsafe fn add<const MODE: u8, const ROWS: usize, const GROUPS: usize>(
        &self,
        x: *const f32,
        sums: &mut Sums<S, ROWS>,
    ) {
        for half in 0..GROUPS {
            let steps = half * STEPS / GROUPS..(half + 1) * STEPS / GROUPS;
            // SAFETY: the caller's promise.
            unsafe {
                let first = (&raw const (*self.weights).scales.scales).cast::<f32>();
                let scales = (first.add((self.unit * GROUPS + half) * GROUP + self.column), self.has_offsets);
                Matmul::<S, MODE>::add_group(self.simd, x, (half, steps), self, scales, sums);
            }
        }
    }
}

impl<S: Simd> Bytes<S> for InCache<S> {
    #[inline(always)]
    unsafe fn get(&self, step: usize, vector: usize) -> S::Vector {
        let word = (self.unit * STEPS + step) * GROUP + self.column + vector * S::LANES;
        // SAFETY: the caller's promise.
        unsafe { self.simd.load((&raw const (*self.weights).bytes).cast::<f32>().add(word)) }
    }
}
