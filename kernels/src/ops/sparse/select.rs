//! The indexer: it scores every entry cheaply, and chooses the best.

use super::{
    entries::{Entries, Token},
    products::{self, BATCH, HEADS, PADDING},
};
use crate::{
    Result,
    array::{Arguments, View},
    math,
    ops::{Op, tiles::Activations},
    pool::Scratch,
    simd::Simd,
};
use std::ops::Range;

/// The scores of this many rows are held at a time, as `shardline.backends.workspace` assumes.
const ROWS_AT_ONCE: usize = 16;
const ENTRIES_OF_A_TASK: usize = 16 * BATCH;

struct Indexer<S> {
    simd: S,
    out: View<f32>,
    entries: Entries,
    queries: View<f32>,
    weights: Option<View<f32>>,
    count: usize,
    as_tokens: bool,
}

/// Arrays: out `[rows, places]`, those of [`Entries::take`], queries `[rows, heads × dim]`, and optionally
/// their weights `[rows, heads]`. Numbers: those of [`Entries::take`], how many entries are chosen, and
/// whether they are given as their tokens.
pub fn select_entries<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let (out, entries) = (arguments.output::<f32>()?, Entries::take(simd, arguments)?);
    let queries = arguments.input::<f32>(None)?;
    require!(queries.width.is_multiple_of(entries.width()), "the queries are not whole heads");
    let heads = queries.width / entries.width();
    let weights = arguments.next_dtype().map(|_| arguments.input::<f32>(Some(heads))).transpose()?;
    let (count, as_tokens) = (arguments.count()?, arguments.flag()?);
    let places = if as_tokens { (count + 1) * entries.ratio - 1 } else { count };
    require!(out.width == places, "the result is {} wide, not {places}", out.width);
    let indexer = Indexer { simd, out, entries, queries, weights, count, as_tokens };
    Ok(Box::new(move |machine, rows| {
        let tokens = indexer.entries.store(rows)?;
        for (batch, tokens) in tokens.chunks(ROWS_AT_ONCE).enumerate() {
            // A row with no more entries than are chosen needs no scores.
            let scored = |token| Some(indexer.entries.visible(token).end).filter(|&end| end > count);
            let longest = tokens.iter().filter_map(scored).max().unwrap_or(0);
            let scores = Activations(machine.packed_rows.floats(tokens.len() * longest).as_mut_ptr());
            // SAFETY: the scratch has `longest` floats for each row, and each task takes a part of its own.
            let part = |at: usize, some: Range<usize>| unsafe {
                std::slice::from_raw_parts_mut(scores.at(at * longest + some.start), some.len())
            };
            machine.pool.run(tokens.len() * longest.div_ceil(ENTRIES_OF_A_TASK), &|task, scratch| {
                let (at, first) = (task % tokens.len(), task / tokens.len() * ENTRIES_OF_A_TASK);
                if let Some(end) = scored(&tokens[at]).filter(|&end| end > first) {
                    let merits = part(at, first..end.min(first + ENTRIES_OF_A_TASK));
                    indexer.score(batch * ROWS_AT_ONCE + at, &tokens[at], first, merits, scratch);
                }
            });
            machine.pool.run(tokens.len(), &|at, scratch| {
                let merits = part(at, 0..scored(&tokens[at]).unwrap_or(0));
                indexer.choose(batch * ROWS_AT_ONCE + at, &tokens[at], merits, scratch);
            });
        }
        Ok(())
    }))
}

impl<S: Simd> Indexer<S> {
    /// Gives the merits of the entries from `first` on.
    fn score(&self, row: usize, token: &Token, first: usize, merits: &mut [f32], scratch: &mut Scratch) {
        let (dim, padded) = (self.entries.width(), self.entries.width().next_multiple_of(PADDING));
        let heads = self.queries.width / dim;
        let all_heads = heads.next_multiple_of(HEADS);
        let floats = scratch.floats(all_heads * (padded + BATCH) + BATCH * padded);
        let (queries, rest) = floats.split_at_mut(all_heads * padded);
        let (keys, scores) = rest.split_at_mut(BATCH * padded);
        let scores = scores.as_chunks_mut::<BATCH>().0;
        products::gather_queries(self.queries.row(row), dim, 1.0, queries);
        let places: Vec<_> = (first..first + merits.len()).map(|at| self.entries.place(token, at)).collect();
        for (batch, merits) in merits.chunks_mut(BATCH).enumerate() {
            self.entries.read(&places[batch * BATCH..], 0..dim, keys, padded);
            self.simd.enter(
                #[inline(always)]
                || {
                    products::score(self.simd, queries, keys, scores);
                    let mut sums = [0.0; BATCH];
                    for (head, scores) in scores[..heads].iter().enumerate() {
                        let weight = self.weights.as_ref().map_or(1.0, |weights| weights.row(row)[head]);
                        sums.iter_mut()
                            .zip(scores)
                            .for_each(|(sum, &score)| *sum += weight * math::relu(score));
                    }
                    merits.copy_from_slice(&sums[..merits.len()]);
                },
            );
        }
    }

    /// Of equal entries, the earlier wins. Without `merits`, all are chosen.
    fn choose(&self, row: usize, token: &Token, merits: &[f32], scratch: &mut Scratch) {
        let (ratio, complete) = (self.entries.ratio, self.entries.visible(token).end);
        let (mut least, mut ties) = (0.0, 0);
        if !merits.is_empty() {
            let ranked = scratch.floats(merits.len());
            ranked.copy_from_slice(merits);
            let (better, last, _) = ranked.select_nth_unstable_by(self.count - 1, |a, b| b.total_cmp(a));
            least = *last;
            ties = 1 + better.iter().filter(|merit| merit.total_cmp(&least).is_eq()).count();
        }
        let chosen = (0..complete).filter(|&entry| {
            let Some(merit) = merits.get(entry) else { return true };
            let is_kept_tie = merit.total_cmp(&least).is_eq() && ties > 0;
            ties -= usize::from(is_kept_tie);
            is_kept_tie || merit.total_cmp(&least).is_gt()
        });
        let (each, tail) =
            if self.as_tokens { (ratio, complete * ratio..token.position + 1) } else { (1, 0..0) };
        let numbers = chosen.flat_map(|entry| entry * each..(entry + 1) * each).chain(tail);
        // SAFETY: this task alone has this row.
        let out = unsafe { self.out.row_mut(row) };
        out.fill(-1.0);
        out.iter_mut().zip(numbers).for_each(|(out, number)| *out = number as f32);
    }
}
