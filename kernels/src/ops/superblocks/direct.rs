//! The matmul for one row, as in decode: codes are unpacked in registers as they stream from memory.

use super::{
    Lines, PANEL, STEPS,
    codes::{TABLE, with_kind},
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
    /// `sums` is `[GROUP]`.
    pub fn multiply_directly(&self, first: Unit, group: usize, sums: &mut [f32]) {
        with_kind!(self.matrix.codes.kind, KIND => match const { can_meet(KIND, MODE) } {
            true => self.direct_row::<KIND>(first, self.matrix.group(group), sums[..GROUP].as_mut_ptr()),
            false => unreachable!("the mode follows from the largest byte"),
        })
    }

    fn direct_row<const KIND: u8>(&self, mut x: Unit, lines: Lines, sums: *mut f32) {
        let (simd, matrix, codes) = (self.simd, &self.matrix, self.matrix.codes);
        let (is_halved, has_offsets) = (matrix.header.groups == 2, matrix.header.has_offsets());
        let (all_lines, mut buffer) = (matrix.lines(), MaybeUninit::<Scales>::uninit());
        let (decoded, near) = (buffer.as_mut_ptr(), AHEAD_LINES.min(all_lines));
        let unit_lines = match KIND {
            ..TABLE => KIND.into(),
            TABLE => 4,
            _ => codes.lines,
        };
        // Past a panel's end, it goes on in the next group's panels.
        let ahead = move |line: usize| match line + near {
            later if later < all_lines => later,
            later => later + (GROUP / PANEL - 1) * all_lines,
        };
        self.enter(
            #[inline(always)]
            // SAFETY: the row holds each unit in turn, the matrix has whole groups of outputs, and
            // `decode_header` writes what the units read.
            move || unsafe {
                for superblock in &matrix.superblocks {
                    for line in superblock.header..superblock.codes {
                        for column in (0..GROUP).step_by(PANEL) {
                            simd.prefetch_far(lines.at(ahead(line), column).cast());
                        }
                    }
                    matrix.decode_header(simd, lines, superblock, decoded);
                    for unit in 0..superblock.units {
                        let line = superblock.codes + unit * unit_lines;
                        let (later, second_pass) = (ahead(line), x.second_pass());
                        for column in (0..GROUP).step_by(S::LANES) {
                            for line in
                                later..later + if column.is_multiple_of(PANEL) { unit_lines } else { 0 }
                            {
                                simd.prefetch_far(lines.at(line, column).cast());
                            }
                            let record =
                                (&raw const (*decoded).records).cast::<f32>().add(unit * GROUP + column);
                            let bytes = InRegisters::<S>(codes.unpack::<S, KIND>(
                                simd,
                                lines.at(line, column),
                                record,
                            ));
                            let scales = (&raw const (*decoded).scales).cast::<f32>().add(column);
                            macro_rules! add {
                                ($x:expr, $half:expr, $steps:expr, $group:expr) => {
                                    Self::add_group::<1>(
                                        simd,
                                        $x,
                                        ($half, $steps),
                                        (&bytes, 1),
                                        (scales.add(($group) * GROUP), has_offsets),
                                        sums.add(column),
                                    )
                                };
                                ($x:expr) => {
                                    if is_halved {
                                        add!($x, 0, 0..STEPS / 2, 2 * unit);
                                        add!($x, 1, STEPS / 2..STEPS, 2 * unit + 1);
                                    } else {
                                        add!($x, 0, 0..STEPS, unit);
                                    }
                                };
                            }
                            add!(x.words);
                            if let Some(words) = second_pass {
                                add!(words);
                            }
                        }
                        x = x.after(Self::UNIT_WORDS);
                    }
                }
            },
        )
    }
}

struct InRegisters<S: Simd>([S::Vector; STEPS]);

impl<S: Simd> Bytes<S> for InRegisters<S> {
    #[inline(always)]
    unsafe fn get(&self, step: usize, _: usize) -> S::Vector {
        self.0[step]
    }
}
