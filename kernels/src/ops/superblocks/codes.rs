//! Unpacks a unit's codes to bytes, whichever way they are stored.

use super::{PANEL, STEPS, UNIT};
use crate::{
    Result,
    array::{Arguments, View},
    simd::Simd,
};

// These are the kinds of codes. Those from 2 to 8 are integers of so many bits.
/// Each code of 4 bits picks a value from a table.
pub const TABLE: u8 = 9;
/// Each index picks the codes of 4 or 8 lanes from a grid. With a sign bit, each picks from a table.
pub const GRID_OF_4: u8 = 10;
pub const GRID_OF_8: u8 = 11;

/// Says whether a unit of this kind may have two groups, so that no other such kernel is compiled.
pub const fn can_halve(kind: u8) -> bool {
    matches!(kind, 2 | 3 | 6 | GRID_OF_8)
}

/// Evaluates `$body` with the constant `$name` bound to the kind.
macro_rules! with_kind {
    ($kind:expr, $name:ident => $body:expr) => {
        with_kind!($kind, $name => $body; 2 3 4 5 6 8 9 10 11)
    };
    ($kind:expr, $name:ident => $body:expr; $($each:literal)*) => {
        match $kind {
            $($each => {
                const $name: u8 = $each;
                $body
            })*
            _ => unreachable!("`Codes::take` gives no other kind"),
        }
    };
}
pub(super) use with_kind;

#[derive(Clone, Copy)]
pub struct Codes {
    pub kind: u8,
    /// A unit's codes take this many lines.
    pub lines: usize,
    /// A unit's record in the header has this many bits.
    pub record_bits: usize,
    /// The byte of this value stands for a weight of zero, and none is above `max_byte`.
    pub zero: i32,
    pub max_byte: u8,
    table: [u8; 16],
    /// Each word holds two entries.
    grid: Option<View<i32>>,
    /// The record holds what an index has beyond its low byte, `high_bits` for each from `first_high` on.
    high_bits: usize,
    first_high: usize,
    /// A unit has this many sign bits: one for each lane in a line of their own, or a few in the record.
    signs: usize,
}

impl Codes {
    /// Arrays: if there is a grid, its 16-bit entries and one more word, `[1, entries / 2 + 1]` of `i32`.
    /// Numbers: the bits of a code, the zero point, the lanes of a grid's entry (or 0), the bits of an index,
    /// a unit's sign bits, the length of the table, and its values.
    pub fn take(arguments: &mut Arguments, scale_bits: usize) -> Result<Self> {
        let (bits, zero) = (arguments.count()?, arguments.count()?);
        let (width, index_bits, signs) = (arguments.count()?, arguments.count()?, arguments.count()?);
        let values = (0..arguments.count()?).map(|_| arguments.number()).collect::<Result<Vec<_>>>()?;
        let kind = match (bits, width, values.len(), signs) {
            (2..=6 | 8, 0, 0, 0) => bits as u8,
            (4, 0, 16, 0) => TABLE,
            (4, 4, 16, UNIT) => GRID_OF_4,
            (4, 8, 16, 0 | 1 | 4 | UNIT) => GRID_OF_8,
            _ => return Err("there are no such codes".into()),
        };
        let lowest = values.iter().copied().fold(0.0, f64::min);
        let mut table = [0; 16];
        for (byte, value) in table.iter_mut().zip(&values) {
            *byte = (value - lowest) as u8;
            require!(f64::from(*byte) == value - lowest, "the table's values do not fit in bytes");
        }
        let max_byte =
            if values.is_empty() { u8::MAX >> (8 - bits) } else { table.into_iter().fold(0, u8::max) };
        let mut codes = Self {
            kind,
            lines: bits,
            record_bits: scale_bits,
            zero: zero as i32 - lowest as i32,
            max_byte,
            table,
            grid: None,
            high_bits: 0,
            first_high: scale_bits,
            signs,
        };
        if let Some(indexes) = UNIT.checked_div(width) {
            require!((8..16).contains(&index_bits) && max_byte < 128, "there is no such grid");
            codes.grid = Some(arguments.table(Some((1 << index_bits) / 2 + 1))?);
            codes.high_bits = index_bits - 8;
            codes.lines = indexes / 4 + signs / UNIT;
            codes.record_bits += indexes * codes.high_bits + signs % UNIT;
        }
        Ok(codes)
    }

    #[inline(always)]
    pub fn has_grid(&self) -> bool {
        self.grid.is_some()
    }

    /// Says whether every byte, less the zero point, is an `i8`.
    #[cfg(target_arch = "x86_64")]
    pub fn fit_signed_bytes(&self) -> bool {
        self.zero <= 128 && i32::from(self.max_byte) - self.zero < 128
    }

    /// Gives the bytes of each step, for a vector of outputs.
    ///
    /// # Safety
    /// `KIND` must be these codes'. `words` must point to the outputs' words in a unit's first line, and if
    /// there is a grid, `record` to their records.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the bytes in registers")]
    pub unsafe fn unpack<S: Simd, const KIND: u8>(
        &self,
        simd: S,
        words: *const f32,
        record: *const f32,
    ) -> [S::Vector; STEPS] {
        // Codes are the sum of a low plane and perhaps a high one, which is moved up by `raised` bits.
        let (low_bits, high_bits, raised) = const {
            match KIND {
                3 => (2, 1, 2),
                5 => (4, 1, 4),
                6 => (4, 2, 4),
                TABLE => (4, 0, 0),
                GRID_OF_4 => (4, 1, 3),
                GRID_OF_8 => (2, 1, 3),
                bits => (bits as usize, 0, 0),
            }
        };
        let (mut low, mut high) = ([simd.splat(0.0); STEPS], [simd.splat(0.0); 2]);
        // SAFETY: the caller's promise.
        unsafe {
            if KIND == GRID_OF_4 || KIND == GRID_OF_8 {
                let record = simd.load(record);
                for line in 0..low_bits {
                    let bytes = simd.shift_right(simd.load(words.add(line / 2 * PANEL)), 8 * (line % 2));
                    low[line] = self.look_up_pair(simd, bytes, record, line);
                }
                high[0] = match self.signs {
                    UNIT => simd.load(words.add(low_bits / 2 * PANEL)),
                    0 => simd.splat(0.0),
                    _ => self.spread_signs(simd, record),
                };
            } else {
                for line in 0..low_bits {
                    low[line] = simd.load(words.add(line * PANEL));
                }
                for line in 0..high_bits {
                    high[line] = simd.load(words.add((low_bits + line) * PANEL));
                }
            }
        }
        let mut bytes = [simd.splat(0.0); STEPS];
        for step in 0..STEPS {
            let mut codes = from_plane(simd, &low, low_bits, step, 0);
            if high_bits > 0 {
                codes = simd.or(codes, from_plane(simd, &high, high_bits, step, raised));
            }
            bytes[step] = if KIND >= TABLE { simd.look_up_bytes(&self.table, codes) } else { codes };
        }
        bytes
    }

    /// Gives one line of a low plane: the grid's entries for a pair of indexes, whose low bytes are the low
    /// bytes of each word's halves.
    #[inline(always)]
    fn look_up_pair<S: Simd>(&self, simd: S, bytes: S::Vector, record: S::Vector, pair: usize) -> S::Vector {
        let (mut indexes, bits) = (simd.and(bytes, simd.splat_word(0x00ff_00ff)), self.high_bits);
        if bits > 0 {
            let (both, mask) = (simd.shift_right(record, self.first_high + 2 * pair * bits), (1 << bits) - 1);
            let first = simd.and(simd.shift_left(both, 8), simd.splat_word(mask << 8));
            let second = simd.and(simd.shift_left(both, 24 - bits), simd.splat_word(mask << 24));
            indexes = simd.or(indexes, simd.or(first, second));
        }
        let grid = self.grid.as_ref().map_or(std::ptr::null(), |grid| grid.row_ptr(0).cast_const().cast());
        // SAFETY: `take` checked that the grid has an entry for any index of so many bits, and one more word.
        unsafe { simd.look_up_halves(grid, 256 << bits, indexes) }
    }

    /// Makes a plane of the record's sign bits, of which there is one for each index or one for all four.
    #[inline(always)]
    fn spread_signs<S: Simd>(&self, simd: S, record: S::Vector) -> S::Vector {
        let mut plane = simd.splat(0.0);
        for index in 0..4 {
            let bit = self.first_high + 4 * self.high_bits + index * self.signs / 4;
            let all = simd.spread_sign(simd.shift_left(record, 31 - bit));
            plane =
                simd.or(plane, simd.and(all, simd.splat_word(0x0f0f << (index / 2 * 4 + index % 2 * 16))));
        }
        plane
    }
}

/// Gives a step's four fields of a plane, each `raised` bits above the bottom of its byte.
#[inline(always)]
fn from_plane<S: Simd>(simd: S, plane: &[S::Vector], bits: usize, step: usize, raised: usize) -> S::Vector {
    let (words, shift) = (plane[step * bits / 8], step * bits % 8);
    let moved = if shift >= raised {
        simd.shift_right(words, shift - raised)
    } else {
        simd.shift_left(words, raised - shift)
    };
    simd.and(moved, simd.splat_word((0x0101_0101 * ((1 << bits) - 1)) << raised))
}
