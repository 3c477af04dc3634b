//! Causal attention over a paged cache: one kernel for prefill and decode.
//!
//! A cache block holds, for each KV head, the keys of 16 tokens as `[key_dim, 16]` and then their values
//! as `[16, value_dim padded to 16]`. A lane thus owns one token's score, and later one dimension of the
//! result, and sums in order. Tokens that a query may not see weigh exactly zero and change no bit.

use super::{Op, check_indexes};
use crate::{
    Result,
    array::{Arguments, View},
    element::Element,
    machine::Machine,
    math,
    pool::Scratch,
    simd::Simd,
};
use std::ops::Range;

const BLOCK_TOKENS: usize = 16;
/// Queries that share one pass over the keys and values.
const TILE_ROWS: usize = 6;
const MOST_VECTORS: usize = 4;

/// Writes the step's keys and values to the cache, and attends.
///
/// Arrays: cache, out, queries, keys, values, spans, block tables. A span is a sequence's slot (its row
/// of the tables), first position and token count; spans cover the step's rows in order.
/// Numbers: query heads, KV heads, query heads per KV head, how many of the first KV head's query heads
/// belong to another shard, and the scale.
pub fn attend<S: Simd, E: Element>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let (cache, out) = (arguments.state::<E>()?, arguments.output()?);
    let (queries, keys, values) = (arguments.input(None)?, arguments.input(None)?, arguments.input(None)?);
    let (spans, tables) = (arguments.table(Some(3))?, arguments.table(None)?);
    let (heads, kv_heads) = (arguments.count()?, arguments.count()?);
    let (group, skipped, scale) = (arguments.count()?, arguments.count()?, arguments.number()? as f32);
    let grouped = heads > 0 && skipped < group && (skipped + heads).div_ceil(group) == kv_heads;
    require!(grouped, "{heads} query heads do not use {kv_heads} KV heads");
    let (key_dim, value_dim) = (keys.width / kv_heads, values.width / kv_heads);
    let padded_dim = value_dim.next_multiple_of(16);
    let widths = [queries.width, keys.width, values.width, out.width, cache.width];
    let block_width = kv_heads * BLOCK_TOKENS * (key_dim + padded_dim);
    let expected =
        [heads * key_dim, kv_heads * key_dim, kv_heads * value_dim, heads * value_dim, block_width];
    require!(widths == expected, "the widths are {widths:?}, not {expected:?}");
    let shape = Shape { heads, kv_heads, group, skipped, key_dim, value_dim, padded_dim };
    let attention = Attention { simd, cache, out, queries, keys, values, spans, tables, shape, scale };
    Ok(Box::new(move |machine, rows| attention.run(machine, rows)))
}

#[derive(Clone, Copy)]
struct Shape {
    heads: usize,
    kv_heads: usize,
    group: usize,
    skipped: usize,
    key_dim: usize,
    value_dim: usize,
    padded_dim: usize,
}

impl Shape {
    fn heads_of(&self, kv_head: usize) -> Range<usize> {
        let start = (kv_head * self.group).saturating_sub(self.skipped);
        start..self.heads.min((kv_head + 1) * self.group - self.skipped)
    }
}

/// One sequence's tokens in this step. Its blocks are known to lie inside the cache.
struct Span<'a> {
    first_row: usize,
    positions: Range<usize>,
    blocks: &'a [i32],
}

/// Some of the queries that one span puts to one KV head, counted by token and then by head.
struct Task<'a> {
    span: &'a Span<'a>,
    kv_head: usize,
    queries: Range<usize>,
}

struct Attention<S, E> {
    simd: S,
    cache: View<E>,
    out: View<f32>,
    queries: View<f32>,
    keys: View<f32>,
    values: View<f32>,
    spans: View<i32>,
    tables: View<i32>,
    shape: Shape,
    scale: f32,
}

impl<S: Simd, E: Element> Attention<S, E> {
    fn run(&self, machine: &mut Machine, rows: usize) -> Result<()> {
        let spans = self.checked_spans(rows)?;
        let mut writes = Vec::new();
        for span in &spans {
            let Range { start, end } = span.positions;
            for block in start / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS) {
                writes.push((span, start.max(block * BLOCK_TOKENS)..end.min((block + 1) * BLOCK_TOKENS)));
            }
        }
        let mut written: Vec<_> =
            writes.iter().map(|(span, new)| span.blocks[new.start / BLOCK_TOKENS]).collect();
        written.sort_unstable();
        require!(written.windows(2).all(|pair| pair[0] != pair[1]), "a block is written twice");
        machine.pool.run(writes.len(), &|task, _| {
            let (span, positions) = &writes[task];
            self.simd.enter(
                #[inline(always)]
                || self.write(span, positions.clone()),
            )
        });

        let mut tasks = Vec::new();
        for span in &spans {
            for kv_head in 0..self.shape.kv_heads {
                let count = span.positions.len() * self.shape.heads_of(kv_head).len();
                let tiles = (0..count).step_by(TILE_ROWS).map(|first| first..count.min(first + TILE_ROWS));
                tasks.extend(tiles.map(|queries| Task { span, kv_head, queries }));
            }
        }
        machine.pool.run(tasks.len(), &|task, scratch| {
            let task = &tasks[task];
            match task.queries.len() {
                1 => self.tile::<1>(task, scratch),
                2 => self.tile::<2>(task, scratch),
                3 => self.tile::<3>(task, scratch),
                4 => self.tile::<4>(task, scratch),
                5 => self.tile::<5>(task, scratch),
                _ => self.tile::<6>(task, scratch),
            }
        });
        Ok(())
    }

    fn checked_spans(&self, rows: usize) -> Result<Vec<Span<'_>>> {
        let (mut spans, mut first_row) = (Vec::new(), 0);
        while first_row < rows {
            require!(spans.len() < self.spans.rows, "the spans cover fewer than {rows} rows");
            let [slot, start, count] =
                [0, 1, 2].map(|field| self.spans.row(spans.len())[field] as u32 as usize);
            require!(slot < self.tables.rows, "slot {slot} is not below {}", self.tables.rows);
            require!(count > 0 && first_row + count <= rows, "a span of {count} does not fit {rows} rows");
            let blocks = self.tables.row(slot).get(..(start + count).div_ceil(BLOCK_TOKENS));
            let blocks =
                blocks.ok_or_else(|| format!("{} tokens are more than a table holds", start + count))?;
            check_indexes("block", blocks.iter().copied(), self.cache.rows)?;
            spans.push(Span { first_row, positions: start..start + count, blocks });
            first_row += count;
        }
        Ok(spans)
    }

    /// Where a KV head's keys start in a block; its values follow them.
    #[inline(always)]
    fn head_offset(&self, kv_head: usize) -> usize {
        kv_head * BLOCK_TOKENS * (self.shape.key_dim + self.shape.padded_dim)
    }

    /// Stores positions that lie in one block.
    #[inline(always)]
    fn write(&self, span: &Span, positions: Range<usize>) {
        let Shape { kv_heads, key_dim, value_dim, padded_dim, .. } = self.shape;
        // SAFETY: `run` checked that no other task writes this block, and nothing reads it meanwhile.
        let block = unsafe { self.cache.row_mut(span.blocks[positions.start / BLOCK_TOKENS] as usize) };
        for position in positions {
            let (row, lane) = (span.first_row + position - span.positions.start, position % BLOCK_TOKENS);
            for kv_head in 0..kv_heads {
                let (keys, values) = block[self.head_offset(kv_head)..].split_at_mut(BLOCK_TOKENS * key_dim);
                let new_key = &self.keys.row(row)[kv_head * key_dim..];
                for (lanes, &key) in keys.as_chunks_mut::<BLOCK_TOKENS>().0.iter_mut().zip(new_key) {
                    lanes[lane] = E::narrow(key);
                }
                let new_value = &self.values.row(row)[kv_head * value_dim..][..value_dim];
                for (kept, &value) in values[lane * padded_dim..].iter_mut().zip(new_value) {
                    *kept = E::narrow(value);
                }
            }
        }
    }

    /// Few rows take more vectors at once, to have enough independent sums.
    const fn vectors(rows: usize) -> usize {
        if rows <= 2 { MOST_VECTORS } else { S::TILE_VECTORS }
    }

    fn tile<const ROWS: usize>(&self, task: &Task, scratch: &mut Scratch) {
        let Task { span, kv_head, .. } = *task;
        let Shape { key_dim, value_dim, padded_dim, .. } = self.shape;
        let heads = self.shape.heads_of(kv_head);
        let places: [_; ROWS] = std::array::from_fn(|row| {
            let query = task.queries.start + row;
            (query / heads.len(), heads.start + query % heads.len())
        });
        let longest = span.positions.start + places[ROWS - 1].0 + 1;
        // Room for a last pass of whole vectors; the extra line spreads the rows over the cache's sets.
        let stride = longest.next_multiple_of(MOST_VECTORS * 16) + 16;
        let floats = scratch.floats(ROWS * (stride + padded_dim + key_dim));
        let (scores, rest) = floats.split_at_mut(ROWS * stride);
        let (results, queries) = rest.split_at_mut(ROWS * padded_dim);
        let queries = queries.as_chunks_mut::<ROWS>().0;
        for (row, (token, head)) in places.into_iter().enumerate() {
            let query = &self.queries.row(span.first_row + token)[head * key_dim..];
            queries.iter_mut().zip(query).for_each(|(rows, value)| rows[row] = value * self.scale);
        }

        self.simd.enter(
            #[inline(always)]
            || self.score(task, longest, queries, scores),
        );
        let mut totals = [0.0; ROWS];
        self.simd.enter(
            #[inline(always)]
            || {
                for (row, scores) in scores.chunks_exact_mut(stride).enumerate() {
                    let visible = span.positions.start + places[row].0 + 1;
                    let scores = &mut scores[..longest.next_multiple_of(BLOCK_TOKENS)];
                    scores[visible..].fill(f32::NEG_INFINITY);
                    let highest = math::max(scores);
                    for score in scores.iter_mut() {
                        *score = math::exp(*score - highest);
                    }
                    totals[row] = math::sum_of(scores, |weight| weight);
                }
            },
        );
        self.simd.enter(
            #[inline(always)]
            || self.mix::<ROWS>(task, longest, scores, results),
        );

        for (row, (token, head)) in places.into_iter().enumerate() {
            // SAFETY: this task alone has this token's head.
            let out = unsafe {
                self.out.part_mut(span.first_row + token, head * value_dim..(head + 1) * value_dim)
            };
            let share = 1.0 / totals[row];
            out.iter_mut().zip(&results[row * padded_dim..]).for_each(|(out, result)| *out = result * share);
        }
    }

    /// The start of a KV head's part of the span's `index`th block, or of its last.
    #[inline(always)]
    fn head_in_block(&self, task: &Task, index: usize) -> *const E {
        let block = task.span.blocks[index.min(task.span.blocks.len() - 1)];
        self.cache.row_ptr(block as usize).wrapping_add(self.head_offset(task.kv_head))
    }

    /// Fills each row of `scores` with its query's products with at least the first `tokens` keys.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    fn score<const ROWS: usize>(
        &self,
        task: &Task,
        tokens: usize,
        queries: &[[f32; ROWS]],
        scores: &mut [f32],
    ) {
        let (simd, vectors, stride) = (self.simd, Self::vectors(ROWS), scores.len() / ROWS);
        for first in (0..tokens).step_by(vectors * S::LANES) {
            let (mut keys, mut coming) =
                ([std::ptr::null::<E>(); MOST_VECTORS], [std::ptr::null::<E>(); MOST_VECTORS]);
            for vector in 0..vectors {
                let token = first + vector * S::LANES;
                keys[vector] =
                    self.head_in_block(task, token / BLOCK_TOKENS).wrapping_add(token % BLOCK_TOKENS);
                coming[vector] = self.head_in_block(task, (token + MOST_VECTORS * S::LANES) / BLOCK_TOKENS);
            }
            let mut sums = [[simd.splat(0.0); MOST_VECTORS]; ROWS];
            for (dim, query) in queries.iter().enumerate() {
                let mut loaded = [simd.splat(0.0); MOST_VECTORS];
                for vector in 0..vectors {
                    // Blocks lie anywhere, so the hardware cannot guess the next one.
                    if (vector * S::LANES).is_multiple_of(BLOCK_TOKENS) {
                        simd.prefetch(coming[vector].wrapping_add(dim * BLOCK_TOKENS).cast());
                    }
                    // SAFETY: a block holds 16 tokens for each of the `key_dim` dimensions, and
                    // `LANES` divides 16.
                    loaded[vector] = unsafe { E::load(simd, keys[vector].add(dim * BLOCK_TOKENS)) };
                }
                for row in 0..ROWS {
                    for vector in 0..vectors {
                        sums[row][vector] =
                            simd.mul_add(loaded[vector], simd.splat(query[row]), sums[row][vector]);
                    }
                }
            }
            for row in 0..ROWS {
                let scores = &mut scores[row * stride + first..][..vectors * S::LANES];
                for vector in 0..vectors {
                    // SAFETY: `scores` was just cut to hold these vectors.
                    unsafe { simd.store(scores.as_mut_ptr().add(vector * S::LANES), sums[row][vector]) };
                }
            }
        }
    }

    /// Fills each row of `results` with the first `tokens` values, weighted by its row of `weights`.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    fn mix<const ROWS: usize>(&self, task: &Task, tokens: usize, weights: &[f32], results: &mut [f32]) {
        let (simd, vectors, stride) = (self.simd, Self::vectors(ROWS), weights.len() / ROWS);
        let Shape { key_dim, padded_dim, .. } = self.shape;
        assert!(tokens <= stride && results.len() == ROWS * padded_dim);
        let values_of = |block| self.head_in_block(task, block).wrapping_add(BLOCK_TOKENS * key_dim);
        for first in (0..padded_dim).step_by(vectors * S::LANES) {
            // Past the last dimension, vectors repeat it.
            let dims: [_; MOST_VECTORS] =
                std::array::from_fn(|vector| (first + vector * S::LANES).min(padded_dim - S::LANES));
            let mut sums = [[simd.splat(0.0); MOST_VECTORS]; ROWS];
            for block in 0..tokens.div_ceil(BLOCK_TOKENS) {
                let (values, coming) = (values_of(block), values_of(block + 2));
                for token in block * BLOCK_TOKENS..tokens.min((block + 1) * BLOCK_TOKENS) {
                    let offset = token % BLOCK_TOKENS * padded_dim;
                    simd.prefetch(coming.wrapping_add(offset + first).cast());
                    let mut loaded = [simd.splat(0.0); MOST_VECTORS];
                    for vector in 0..vectors {
                        // SAFETY: a block holds `padded_dim` values for each of its 16 tokens.
                        loaded[vector] = unsafe { E::load(simd, values.add(offset + dims[vector])) };
                    }
                    for row in 0..ROWS {
                        // SAFETY: `token < tokens <= stride`, asserted above.
                        let weight = simd.splat(unsafe { *weights.get_unchecked(row * stride + token) });
                        for vector in 0..vectors {
                            sums[row][vector] = simd.mul_add(loaded[vector], weight, sums[row][vector]);
                        }
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..vectors {
                    // SAFETY: each row of `results` holds `padded_dim` floats, asserted above.
                    unsafe {
                        simd.store(
                            results.as_mut_ptr().add(row * padded_dim + dims[vector]),
                            sums[row][vector],
                        )
                    };
                }
            }
        }
    }
}
