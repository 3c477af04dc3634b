//! The matmul for a few rows, as in decode: codes are unpacked in registers as they stream from memory.

use super::{
    Lines, PANEL, STEPS,
    codes::{TABLE, can_halve, with_kind},
    headers::Scales,
    matmul::{ANY_BYTES, BELOW_16, BELOW_128, Bytes, Matmul, Unit},
};
use crate::{ops::matrix::GROUP, simd::Simd};
use std::mem::MaybeUninit;

/// Each panel is prefetched this many lines ahead.
const AHEAD_LINES: usize = 32;

/// Says whether codes of this kind can be multiplied in this mode, so that no other pair is compiled.
const fn can_meet(kind: u8, mode: u8) -> bool {
    match mode {
        BELOW_16 => kind <= 4 || kind >= TABLE,
        BELOW_128 => kind == 5 || kind == 6 || kind >= TABLE,
        ANY_BYTES => kind == 8 || kind == TABLE,
        _ => true,
    }
}

impl<S: Simd, const MODE: u8> Matmul<S, MODE> {
    /// Beyond this many rows, unpacking once is faster. They make one tile.
    pub const MAX_DIRECT_ROWS: usize = 3;

    /// `sums` is `[rows, GROUP]`.
    pub fn multiply_directly(&self, first: Unit, group: usize, sums: &mut [f32]) {
        let lines = self.matrix.group(group);
        with_kind!(self.matrix.codes.kind, KIND => match self.matrix.header.groups {
            _ if const { !can_meet(KIND, MODE) } => unreachable!("the mode follows from the largest byte"),
            1 => self.direct_rows::<KIND, 1>(first, lines, sums),
            _ if const { can_halve(KIND) } => self.direct_rows::<KIND, 2>(first, lines, sums),
            _ => unreachable!("`Matrix::take` refuses such groups"),
        })
    }

    fn direct_rows<const KIND: u8, const GROUPS: usize>(&self, mut x: Unit, lines: Lines, sums: &mut [f32]) {
        let (simd, matrix, codes) = (self.simd, &self.matrix, self.matrix.codes);
        let (rows, sums, has_offsets) = (sums.len() / GROUP, sums.as_mut_ptr(), matrix.header.has_offsets());
        let (all_lines, mut buffer) = (matrix.lines(), MaybeUninit::<Scales>::uninit());
        let (decoded, near) = (buffer.as_mut_ptr(), AHEAD_LINES.min(all_lines));
        // Past a panel's end, it goes on in the next group's panels.
        let ahead = move |line: usize| match line + near {
            later if later < all_lines => later,
            later => later + (GROUP / PANEL - 1) * all_lines,
        };
        self.enter(
            #[inline(always)]
            // SAFETY: the rows hold each unit in turn, the matrix has whole groups of outputs, and
            // `decode_header` writes what the units read.
            move || unsafe {
                // The closure is compiled apart, so a captured count would not be a constant, and the loops
                // over it would not be unrolled. That costs a tenth of a step.
                let unit_lines = match KIND {
                    ..TABLE => KIND.into(),
                    TABLE => 4,
                    _ => codes.lines,
                };
                let scales = (&raw const (*decoded).scales).cast::<f32>();
                let records = (&raw const (*decoded).records).cast::<f32>();
                for superblock in &matrix.superblocks {
                    for line in superblock.header..superblock.codes {
                        for column in (0..GROUP).step_by(PANEL) {
                            simd.prefetch_far(lines.at(ahead(line), column).cast());
                        }
                    }
                    matrix.decode_header(simd, lines, superblock, decoded);
                    for unit in 0..superblock.units {
                        let line = superblock.codes + unit * unit_lines;
                        let (later, is_plain) = (ahead(line), rows == 1 && x.second_pass().is_none());
                        macro_rules! each_vector {
                            ($weights:ident => $body:expr) => {
                                for column in (0..GROUP).step_by(S::LANES) {
                                    for line in 0..if column.is_multiple_of(PANEL) { unit_lines } else { 0 } {
                                        simd.prefetch_far(lines.at(later + line, column).cast());
                                    }
                                    let record = records.add(unit * GROUP + column);
                                    let bytes = codes.unpack::<S, KIND>(simd, lines.at(line, column), record);
                                    let scales = scales.add(unit * GROUPS * GROUP + column);
                                    let sums = sums.add(column);
                                    let $weights = InRegisters::<S> { bytes, scales, has_offsets, sums };
                                    $body
                                }
                            };
                        }
                        if is_plain {
                            each_vector!(weights => weights.add::<MODE, GROUPS>(simd, x.words, 0))
                        } else {
                            each_vector!(weights => for row in 0..rows {
                                let own = x.after(row * Self::UNIT_WORDS);
                                for pass in 0..1 + usize::from(own.second_pass().is_some()) {
                                    let words = own.words.add(pass * own.to_second_pass);
                                    weights.add::<MODE, GROUPS>(simd, words, row);
                                }
                            })
                        }
                        x = x.after(rows * Self::UNIT_WORDS);
                    }
                }
            },
        )
    }
}

/// One unit of a vector of outputs, with their first row's sums.
struct InRegisters<S: Simd> {
    bytes: [S::Vector; STEPS],
    scales: *const f32,
    has_offsets: bool,
    sums: *mut f32,
}

impl<S: Simd> InRegisters<S> {
    /// # Safety
    /// `x` must be a pass over this unit, and the sums must have this row.
    #[inline(always)]
    unsafe fn add<const MODE: u8, const GROUPS: usize>(&self, simd: S, x: *const f32, row: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let place = self.sums.add(row * GROUP);
            let mut sums = [[simd.load(place)]];
            for half in 0..GROUPS {
                let steps = half * STEPS / GROUPS..(half + 1) * STEPS / GROUPS;
                let scales = (self.scales.add(half * GROUP), self.has_offsets);
                Matmul::<S, MODE>::add_group(simd, x, (half, steps), self, scales, &mut sums);
            }
            simd.store(place, sums[0][0]);
        }
    }
}

impl<S: Simd> Bytes<S> for InRegisters<S> {
    #[inline(always)]
    unsafe fn get(&self, step: usize, _: usize) -> S::Vector {
        self.bytes[step]
    }
}
