//! A paged cache with an entry for each `ratio` tokens, which lies in the block of the last of them.

use crate::{
    Result,
    array::{Arguments, View},
    element::{Bf16, Element, F16, Fp8, Scalar},
    ops::{check_indexes, spans, tiles::LINE_BYTES},
    simd::Simd,
};
use std::ops::Range;

const BLOCK_TOKENS: usize = 16;
/// Entries lie anywhere, so they are prefetched this many ahead.
const AHEAD: usize = 6;

/// This is one row of the step.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub position: usize,
    blocks: &'a [i32],
}

/// An entry's block, and its first element there.
pub type Place = (usize, usize);

/// This hides the cache's type, so that the ops are compiled once for all types.
trait Blocks: Sync {
    /// # Safety
    /// Nothing else may touch the entry meanwhile.
    unsafe fn write(&self, place: Place, values: &[f32]);
    fn read(&self, places: &[Place], columns: Range<usize>, out: &mut [f32], stride: usize);
}

impl<S: Simd, E: Element> Blocks for (S, View<E>) {
    unsafe fn write(&self, (block, first): Place, values: &[f32]) {
        // SAFETY: the caller's promise.
        let kept = unsafe { self.1.part_mut(block, first..first + values.len()) };
        self.0.enter(
            #[inline(always)]
            || kept.iter_mut().zip(values).for_each(|(kept, &value)| *kept = E::narrow(value)),
        )
    }

    fn read(&self, places: &[Place], columns: Range<usize>, out: &mut [f32], stride: usize) {
        let (simd, cache) = self;
        let part = |&(block, first): &Place| &cache.row(block)[first..][columns.clone()];
        let whole = columns.len() / S::LANES * S::LANES;
        simd.enter(
            #[inline(always)]
            || {
                for (index, (place, out)) in places.iter().zip(out.chunks_exact_mut(stride)).enumerate() {
                    if let Some(coming) = places.get(index + AHEAD).map(part) {
                        for line in coming.chunks(LINE_BYTES / size_of::<E>()) {
                            simd.prefetch_far(line.as_ptr().cast());
                        }
                    }
                    let (kept, (out, padding)) = (part(place), out.split_at_mut(columns.len()));
                    for at in (0..whole).step_by(S::LANES) {
                        // SAFETY: both slices have `whole` elements or more.
                        unsafe {
                            simd.store(out.as_mut_ptr().add(at), E::load(*simd, kept.as_ptr().add(at)))
                        };
                    }
                    out[whole..].iter_mut().zip(&kept[whole..]).for_each(|(out, kept)| *out = kept.widen());
                    padding.iter_mut().for_each(|out| *out = 0.0);
                }
            },
        )
    }
}

pub struct Entries {
    blocks: Box<dyn Blocks>,
    block_count: usize,
    new: View<f32>,
    spans: View<i32>,
    tables: View<i32>,
    pub ratio: usize,
    window: usize,
}

impl Entries {
    /// Arrays: the cache `[blocks, entries of a block × width]` in its own type, the step's rows
    /// `[rows, width]`, and of `i32` the spans `[sequences, 3]` and the block tables. Numbers: the ratio, and
    /// the window (0 for none).
    pub fn take<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Self> {
        fn typed<S: Simd, E: Element>(simd: S, cache: View<E>) -> (Box<dyn Blocks>, usize, usize) {
            (Box::new((simd, cache)), cache.rows, cache.width)
        }
        let (blocks, block_count, elements) = match arguments.next_dtype() {
            Some(Bf16::CODE) => typed(simd, arguments.state::<Bf16>()?),
            Some(F16::CODE) => typed(simd, arguments.state::<F16>()?),
            Some(Fp8::CODE) => typed(simd, arguments.state::<Fp8>()?),
            _ => typed(simd, arguments.state::<f32>()?),
        };
        let (new, spans, tables) =
            (arguments.input(None)?, arguments.table(Some(3))?, arguments.table(None)?);
        let (ratio, window) = (arguments.count()?, arguments.count()?);
        let fits = ratio > 0 && elements == BLOCK_TOKENS.div_ceil(ratio) * new.width;
        require!(fits, "a block of {elements} does not hold entries of {}", new.width);
        let window = if window == 0 { usize::MAX } else { window };
        Ok(Self { blocks, block_count, new, spans, tables, ratio, window })
    }

    pub fn width(&self) -> usize {
        self.new.width
    }

    /// Stores each row that completes an entry, and gives all rows.
    pub fn store(&self, rows: usize) -> Result<Vec<Token<'_>>> {
        let mut tokens = Vec::with_capacity(rows);
        for spans::Span { positions, blocks, .. } in spans::read(&self.spans, &self.tables, rows)? {
            let first = (positions.start + 1).saturating_sub(self.window) / BLOCK_TOKENS;
            let used = blocks.get(first..positions.end.div_ceil(BLOCK_TOKENS));
            let used = used.ok_or_else(|| format!("{} tokens are more than a table holds", positions.end))?;
            check_indexes("block", used.iter().copied(), self.block_count)?;
            tokens.extend(positions.map(|position| Token { position, blocks }));
        }
        for (row, token) in tokens.iter().enumerate() {
            if (token.position + 1).is_multiple_of(self.ratio) {
                // SAFETY: no task is running.
                unsafe {
                    self.blocks.write(self.place(token, token.position / self.ratio), self.new.row(row))
                };
            }
        }
        Ok(tokens)
    }

    /// Gives the entries that are complete at this token, and inside its window.
    pub fn visible(&self, token: &Token) -> Range<usize> {
        (token.position + 1).saturating_sub(self.window) / self.ratio..(token.position + 1) / self.ratio
    }

    /// The entry must be visible.
    #[inline(always)]
    pub fn place(&self, token: &Token, entry: usize) -> Place {
        let last = (entry + 1) * self.ratio - 1;
        // A division would cost as much as reading a short entry.
        let within = if self.ratio == 1 { last % BLOCK_TOKENS } else { last % BLOCK_TOKENS / self.ratio };
        (token.blocks[last / BLOCK_TOKENS] as usize, within * self.new.width)
    }

    /// Fills rows of `stride` floats with these columns of the first entries, and zeros after them. Entries
    /// for which `out` has no room are only prefetched.
    pub fn read(&self, places: &[Place], columns: Range<usize>, out: &mut [f32], stride: usize) {
        self.blocks.read(places, columns, out, stride)
    }
}
