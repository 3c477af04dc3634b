//! The matmul for many rows on AMX. Tiles multiply one group's bytes, and vectors then scale and add those
//! integers just as `matmul.rs` does, so the bits are the same.
//!
//! The vectors take longer than the tiles, which therefore run two groups ahead of them.

use super::{
    MAX_UNITS, Matrix, PANEL, STEPS, UNIT,
    activations::{Packed, quantize},
    unpacked::{Prefetch, Unpacked},
};
use crate::{
    array::View,
    machine::Machine,
    ops::{
        matrix::GROUP,
        output::{Deliver, Output},
        tiles::{Activations, LINE_BYTES, Tiling},
    },
    simd::{
        Simd,
        amx::{Amx, Tiles},
    },
};
use std::{mem::MaybeUninit, ops::Range};

const TILE_ROWS: usize = 16;
/// One task quantizes so many units of a tile's rows.
const UNITS_IN_A_TASK: usize = 32;

/// A tile costs the same however few rows it has. Where they are under three quarters full, VNNI is as fast.
pub fn is_faster(rows: usize) -> bool {
    4 * rows >= 3 * rows.next_multiple_of(TILE_ROWS)
}

/// One pass over one unit of a tile's rows. A row that has no such pass has a scale and sums of zero.
#[repr(C, align(64))]
struct Pass {
    bytes: [[i8; UNIT]; TILE_ROWS],
    scales: [f32; TILE_ROWS],
    sums: [[f32; TILE_ROWS]; 2],
}

/// This makes an odd number of terms even.
static NO_PASS: Pass = Pass { bytes: [[0; _]; _], scales: [0.0; _], sums: [[0.0; _]; _] };

impl Pass {
    #[inline(always)]
    fn set_row(&mut self, row: usize, packed: &Packed<i8>) {
        (self.bytes[row], self.scales[row]) = (packed.body, packed.head.scale);
        (self.sums[0][row], self.sums[1][row]) = packed.head.sums.into();
    }

    #[inline(always)]
    fn clear(&mut self) {
        (self.scales, self.sums) = Default::default();
    }
}

/// All first passes are `[tiles, units]`. The second ones follow them, and then a flag for each of those.
#[derive(Clone, Copy)]
struct Passes {
    memory: Activations,
    count: usize,
}

impl Passes {
    const WORDS: usize = size_of::<Pass>() / size_of::<f32>();

    #[inline(always)]
    fn get(self, index: usize, is_second: bool) -> *mut Pass {
        self.memory.at((index + usize::from(is_second) * self.count) * Self::WORDS).cast()
    }

    #[inline(always)]
    fn has_second(self, index: usize) -> *mut bool {
        self.memory.at(2 * self.count * Self::WORDS).cast::<bool>().wrapping_add(index)
    }
}

/// One group of a pass, which each panel of outputs multiplies.
#[derive(Clone, Copy)]
struct Term {
    pass: *const Pass,
    /// These are the group's part of the pass's bytes, and its row of the pass's sums.
    bytes: *const u8,
    sums: *const f32,
    /// These count words to the group's first output, in the unpacked bytes and in the scales.
    codes: i32,
    scales: u32,
}

/// A tile's terms in one superblock, in the order that they are added. They are taken in pairs. The pair
/// after the last is the one that the tiles go on to.
struct Terms {
    count: usize,
    all: [Term; 4 * MAX_UNITS + 2],
}

/// This has a word for each of a tile's rows and a panel's outputs.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Block([[f32; PANEL]; TILE_ROWS]);

/// This is what one task works in.
#[repr(C)]
struct Memory {
    weights: Unpacked,
    /// The tiles' products wait here for the vectors.
    dots: [Block; 2],
    totals: [[Block; GROUP / PANEL]; Output::MAX_TILES],
}

pub struct Matmul<'a, S> {
    pub simd: S,
    pub amx: Amx,
    pub matrix: &'a Matrix,
}

impl<S: Simd> Matmul<'_, S> {
    pub fn run(&self, machine: &mut Machine, x: &View<f32>, output: &Output, rows: usize) {
        let (tiling, units) = (Tiling::new(rows, TILE_ROWS), self.matrix.units);
        let count = tiling.tiles * units;
        let memory = machine.packed_rows.floats(2 * count * Passes::WORDS + count.div_ceil(4));
        let passes = Passes { memory: Activations(memory.as_mut_ptr()), count };
        let parts = units.div_ceil(UNITS_IN_A_TASK);
        machine.pool.run(tiling.tiles * parts, &|task, _| {
            let (tile, first) = (task / parts, task % parts * UNITS_IN_A_TASK);
            self.simd.enter(
                #[inline(always)]
                || {
                    for unit in first..units.min(first + UNITS_IN_A_TASK) {
                        // SAFETY: the scratch holds these passes, and this task alone has them.
                        unsafe {
                            self.pack(x, tiling.rows_of(tile..tile + 1), unit, passes, tile * units + unit)
                        }
                    }
                },
            );
        });
        let multiply =
            if self.matrix.header.has_offsets() { Self::multiply::<true> } else { Self::multiply::<false> };
        let row_words = units * Passes::WORDS / TILE_ROWS;
        output.fill(self.simd, &mut machine.pool, tiling, row_words, &|tiles, group, sums, deliver| {
            multiply(self, passes, tiling, tiles, group, sums, deliver)
        });
    }

    /// # Safety
    /// Both passes of this index, and its flag, must be this thread's alone.
    #[inline(always)]
    unsafe fn pack(&self, x: &View<f32>, rows: Range<usize>, unit: usize, passes: Passes, index: usize) {
        // SAFETY: the caller's promise. Any bits are a valid `Pass`.
        let (first, second) = unsafe { (&mut *passes.get(index, false), &mut *passes.get(index, true)) };
        let (mut has_second, mut gathered) = (false, [0.0; UNIT]);
        first.clear();
        for (place, row) in rows.enumerate() {
            let values = self.matrix.unit_of(x.row(row), unit, &mut gathered);
            let (packed, again) = quantize(values, self.matrix.header.groups, 0);
            first.set_row(place, &packed);
            if let Some(packed) = again {
                if !std::mem::replace(&mut has_second, true) {
                    second.clear();
                }
                second.set_row(place, &packed);
            }
        }
        // SAFETY: the caller's promise.
        unsafe { passes.has_second(index).write(has_second) };
    }

    /// `sums` is `[rows, GROUP]`, for the rows of these tiles.
    fn multiply<const HAS_OFFSETS: bool>(
        &self,
        passes: Passes,
        tiling: Tiling,
        tiles: Range<usize>,
        group: usize,
        sums: &mut [f32],
        deliver: Deliver,
    ) {
        let (simd, matrix, groups) = (self.simd, self.matrix, self.matrix.header.groups);
        let (mut buffer, lines) = (MaybeUninit::<Memory>::uninit(), matrix.group(group));
        let (memory, first_row) = (buffer.as_mut_ptr(), tiling.rows_of(tiles.clone()).start);
        // Unpacking a unit takes about as long as a pair of its terms does.
        let turns = GROUP / PANEL * groups * tiles.len() / 2;
        let mut prefetch = Prefetch::of_next_group(matrix, lines, matrix.units * (turns + 1));
        let registers = self.amx.configure(TILE_ROWS, UNIT / groups);
        let mut lists = [const { Terms { count: 0, all: [Term::NONE; _] } }; 2];
        let [mut terms, mut next_terms] = lists.each_mut();
        simd.enter(
            #[inline(always)]
            // SAFETY: `unpack` writes the weights that the terms point to. A tile's totals are zeroed before
            // its first terms are added.
            || unsafe {
                let mut units_done = 0;
                for superblock in &matrix.superblocks {
                    let (weights, units) = (&raw mut (*memory).weights, superblock.units);
                    matrix.unpack_and_prefetch::<S, true>(simd, lines, superblock, weights, prefetch);
                    prefetch = prefetch.after(units);
                    let first_pass = |tile: usize| tile * matrix.units + units_done;
                    terms.list(passes, first_pass(tiles.start), units, groups);
                    terms.all[0].multiply(&registers, false, weights, 0);
                    terms.all[1].multiply(&registers, true, weights, 0);
                    registers.store(false, (&raw mut (*memory).dots[0]).cast());
                    for (place, tile) in tiles.clone().enumerate() {
                        let mut next_x = passes.get(first_pass(tile + 1), false).cast::<u8>().cast_const();
                        if tile + 1 < tiles.end {
                            next_terms.list(passes, first_pass(tile + 1), units, groups);
                        } else {
                            next_terms.all[..2].fill(Term::NONE);
                            next_x = passes.get(first_pass(tiles.start) + units, false).cast();
                        }
                        let totals = &raw mut (*memory).totals[place];
                        for panel in 0..GROUP / PANEL {
                            let (following, words) = match panel + 1 < GROUP / PANEL {
                                true => ([terms.all[0], terms.all[1]], PANEL as i32),
                                false => {
                                    ([next_terms.all[0], next_terms.all[1]], PANEL as i32 - GROUP as i32)
                                }
                            };
                            let following = following.map(|term| Term { codes: term.codes + words, ..term });
                            terms.all[terms.count..][..2].copy_from_slice(&following);
                            let block = (&raw mut (*totals)[panel]).cast::<f32>();
                            let mut sums = [simd.splat(0.0); TILE_ROWS];
                            for (row, sum) in sums.iter_mut().enumerate().filter(|_| units_done > 0) {
                                *sum = simd.load(block.add(row * PANEL));
                            }
                            let ahead = (&mut prefetch, &mut next_x);
                            self.add_terms::<HAS_OFFSETS>(&registers, memory, terms, panel, ahead, &mut sums);
                            for (row, sum) in sums.into_iter().enumerate() {
                                simd.store(block.add(row * PANEL), sum);
                            }
                        }
                        std::mem::swap(&mut terms, &mut next_terms);
                        if units_done + units == matrix.units {
                            let rows = tiling.rows_of(tile..tile + 1);
                            let sums = &mut sums[(rows.start - first_row) * GROUP..][..rows.len() * GROUP];
                            for (index, sums) in sums.as_chunks_mut().0.iter_mut().enumerate() {
                                *sums = (*totals)[index % (GROUP / PANEL)].0[index / (GROUP / PANEL)];
                            }
                            deliver(sums, rows);
                        }
                    }
                    units_done += units;
                }
            },
        )
    }

    /// Adds the terms to one panel's sums. Meanwhile it prefetches weights, and the next tile's activations.
    ///
    /// # Safety
    /// The first term's product must be in the first of the `dots`, and the second's in the second set of
    /// tiles. It leaves the same for the pair after the last.
    #[inline(always)]
    unsafe fn add_terms<const HAS_OFFSETS: bool>(
        &self,
        registers: &Tiles,
        memory: *mut Memory,
        terms: &Terms,
        panel: usize,
        (prefetch, next_x): (&mut Prefetch, &mut *const u8),
        sums: &mut [S::Vector; TILE_ROWS],
    ) {
        let (simd, column) = (self.simd, panel * PANEL);
        // SAFETY: the caller's promise.
        unsafe {
            let weights = &raw const (*memory).weights;
            let scales = (&raw const (*weights).scales.scales).cast::<f32>().add(column);
            let offsets = (&raw const (*weights).scales.offsets).cast::<f32>().add(column);
            for first in (0..terms.count).step_by(2) {
                prefetch.advance(simd);
                // A unit's pass has eleven lines, and meets four panels.
                for _ in 0..6 {
                    simd.prefetch(*next_x);
                    *next_x = next_x.wrapping_add(LINE_BYTES);
                }
                macro_rules! turn {
                    ($set:literal) => {
                        let term = terms.all.get_unchecked(first + $set);
                        terms.all.get_unchecked(first + $set + 2).multiply(
                            registers,
                            $set == 1,
                            weights,
                            column,
                        );
                        registers.store($set == 0, (&raw mut (*memory).dots[1 - $set]).cast());
                        let dots = (&raw const (*memory).dots[$set]).cast::<f32>();
                        let scale = simd.load(scales.add(term.scales as usize));
                        let offset =
                            if HAS_OFFSETS { simd.load(offsets.add(term.scales as usize)) } else { scale };
                        for row in 0..TILE_ROWS {
                            if HAS_OFFSETS {
                                sums[row] = simd.mul_add(offset, simd.splat(*term.sums.add(row)), sums[row]);
                            }
                            let dot = simd.to_floats(simd.load(dots.add(row * PANEL)));
                            let scale = simd.mul(scale, simd.splat((*term.pass).scales[row]));
                            sums[row] = simd.mul_add(dot, scale, sums[row]);
                        }
                    };
                }
                turn!(0);
                turn!(1);
            }
        }
    }
}

impl Term {
    const NONE: Self = Self::of(&NO_PASS, 0, 0, 1);

    /// The group is the `half`th of its unit's `groups`.
    #[inline(always)]
    const fn of(pass: *const Pass, unit: usize, half: usize, groups: usize) -> Self {
        let sums = pass.wrapping_byte_add(std::mem::offset_of!(Pass, sums)).cast::<f32>();
        Self {
            pass,
            bytes: pass.cast::<u8>().wrapping_add(half * UNIT / 2),
            sums: sums.wrapping_add(half * TILE_ROWS),
            codes: ((unit * STEPS + half * STEPS / 2) * GROUP) as i32,
            scales: ((unit * groups + half) * GROUP) as u32,
        }
    }

    /// # Safety
    /// The weights must have been unpacked, and have a panel at this column.
    #[inline(always)]
    unsafe fn multiply(&self, registers: &Tiles, second_set: bool, weights: *const Unpacked, column: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let codes = (&raw const (*weights).bytes).cast::<f32>().add(column).offset(self.codes as isize);
            registers.multiply(second_set, (self.bytes, UNIT), (codes.cast(), size_of::<[f32; GROUP]>()))
        }
    }
}

impl Terms {
    #[inline(always)]
    fn list(&mut self, passes: Passes, first: usize, units: usize, groups: usize) {
        let mut count = 0;
        let mut push = |pass, unit| {
            self.all[count] = Term::of(pass, unit, 0, groups);
            if groups == 2 {
                self.all[count + 1] = Term::of(pass, unit, 1, groups);
            }
            count += groups;
        };
        for unit in 0..units {
            push(passes.get(first + unit, false), unit);
            // SAFETY: `pack` wrote every flag.
            if unsafe { passes.has_second(first + unit).read() } {
                push(passes.get(first + unit, true), unit);
            }
        }
        self.all[count] = Term::NONE;
        self.count = count.next_multiple_of(2);
    }
}
