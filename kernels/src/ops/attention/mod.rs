//! Paged attention: one kernel for prefill and decode, over a KV cache of 16-token blocks.
//!
//! A cache block holds, for each KV head, the keys of 16 tokens as `[key_dim, 16]` and then their values
//! as `[16, value_dim padded to 16]`. A lane thus owns one token's score, and later one dimension of the
//! result, and sums in order. Tokens that a query may not see weigh exactly zero and change no bit.
//! A latent cache (MLA) holds only keys, whose first dimensions are the values.
//!
//! Where bf16 is multiplied in pairs, a lane holds two neighbouring dimensions of a key, or one dimension
//! of two neighbouring values. Queries and weights are then rounded to bf16.
//!
//! [`integer`] has the layout of an integer cache, and [`tasks`] shares the work among threads.

pub mod integer;
mod matmuls;
mod scoring;
mod tasks;

use super::{
    Op, check_indexes,
    spans::{self, Span},
};
use crate::{
    Result,
    array::{Arguments, View},
    element::{Element, Scalar, narrow_pairs},
    machine::Machine,
    pool::Scratch,
    simd::Simd,
};
use scoring::{STRETCH, Scoring, Softmax};
use std::ops::Range;
use tasks::{Compute, Deliver, Finish, PARTITION_TOKENS, Task};

const BLOCK_TOKENS: usize = 16;
/// This many queries share one pass over the keys and values.
const TILE_ROWS: usize = 6;
const MAX_VECTORS: usize = 4;

/// Writes the step's keys and values to the KV cache, and attends.
///
/// Arrays:
/// - cache `[blocks, elements of a block]`, in the cache's type
/// - out `[rows, heads × value_dim]`
/// - queries `[rows, heads × key_dim]`
/// - keys `[rows, kv_heads × key_dim]` and values `[rows, kv_heads × value_dim]`, unless an earlier op has
///   written them. For a latent cache, `keys` holds only the dimensions that follow the values.
/// - spans `[sequences, 3]` of `i32`
/// - optionally attention sinks `[1, heads]`
/// - block tables `[slots, max blocks]` of `i32`
/// - optionally an ALiBi bias `[heads, key positions]`
/// - for two-way attention, `[rows, 1]` of `i32`: how many later keys each row sees, and optionally how many
///   earlier ones
///
/// Numbers: query heads, KV heads, query heads per KV head, how many of the first KV head's query heads
/// belong to another shard, the scale, the sliding window and the scores' soft cap (0 for none), whether
/// the cache is latent, and whether the window is a chunk.
pub fn attend<S: Simd, E: Element>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let attention = Attention::<S, E>::new(simd, arguments, |shape| {
        let Shape { key_dim, padded_dim, latent, .. } = *shape;
        shape.paired = S::PAIR_DOT && E::PAIRED && !latent && key_dim.is_multiple_of(2);
        shape.values_offset = if latent { 0 } else { BLOCK_TOKENS * key_dim };
        shape.head_elements = BLOCK_TOKENS * (key_dim + if latent { 0 } else { padded_dim });
    })?;
    Ok(Box::new(move |machine, rows| {
        let write = |span: &Span, positions: Range<usize>| {
            simd.enter(
                #[inline(always)]
                || attention.write(span, positions),
            )
        };
        let compute: &Compute<E> = &|task, stream, scratch, deliver| {
            // The constant spares other types this code.
            if const { S::PAIR_DOT && E::PAIRED } && attention.shape.paired {
                attention.any_tile::<2>(task, stream, scratch, deliver)
            } else {
                attention.any_tile::<1>(task, stream, scratch, deliver)
            }
        };
        attention.run(machine, rows, &write, compute, &|sums, total| {
            let share = 1.0 / total;
            simd.enter(
                #[inline(always)]
                || sums.iter_mut().for_each(|sum| *sum *= share),
            )
        })
    }))
}

#[derive(Clone, Copy, Default)]
struct Shape {
    heads: usize,
    kv_heads: usize,
    group: usize,
    skipped: usize,
    key_dim: usize,
    value_dim: usize,
    padded_dim: usize,
    latent: bool,
    paired: bool,
    /// A KV head has this many elements in a block, and its values start at `values_offset` among them.
    head_elements: usize,
    values_offset: usize,
}

impl Shape {
    /// Returns where a KV head's keys start in a block. Its values follow them.
    #[inline(always)]
    fn head_offset(&self, kv_head: usize) -> usize {
        kv_head * self.head_elements
    }

    fn heads_of(&self, kv_head: usize) -> Range<usize> {
        let start = (kv_head * self.group).saturating_sub(self.skipped);
        start..self.heads.min((kv_head + 1) * self.group - self.skipped)
    }
}

/// Stores a span's positions that lie in one block.
type Write<'a> = dyn Fn(&Span, Range<usize>) + Sync + 'a;

/// A tile is a task's queries, with the part of the history that they see.
struct Tile<const ROWS: usize> {
    /// Each row's token within the span, and its query head.
    places: [(usize, usize); ROWS],
    seen: Range<usize>,
    /// A row of scores holds a partition, and a last pass of whole vectors. An extra line spreads the rows over
    /// the CPU cache's sets.
    stride: usize,
}

struct Attention<S, E> {
    simd: S,
    cache: View<E>,
    out: View<f32>,
    queries: View<f32>,
    /// These are the step's keys and values, if this op writes them.
    new: Option<(View<f32>, View<f32>)>,
    spans: View<i32>,
    tables: View<i32>,
    shape: Shape,
    scoring: Scoring,
}

impl<S: Simd, E: Scalar> Attention<S, E> {
    /// `lay_out` fills in the fields of the shape that depend on the cache's type.
    fn new(simd: S, arguments: &mut Arguments, lay_out: impl FnOnce(&mut Shape)) -> Result<Self> {
        let (cache, out) = (arguments.state::<E>()?, arguments.output()?);
        let queries = arguments.input(None)?;
        let writes = arguments.next_dtype() != Some(i32::CODE);
        let new = if writes { Some((arguments.input(None)?, arguments.input(None)?)) } else { None };
        let (spans, sinks) = (arguments.table(Some(3))?, arguments.optional(None)?);
        let (tables, bias) = (arguments.table(None)?, arguments.optional(None)?);
        let mut reach = || arguments.next_dtype().map(|_| arguments.input::<i32>(Some(1))).transpose();
        let (ahead, behind) = (reach()?, reach()?);
        let (heads, kv_heads) = (arguments.count()?, arguments.count()?);
        let (group, skipped, scale) = (arguments.count()?, arguments.count()?, arguments.number()? as f32);
        let (window, cap, latent) = (arguments.count()?, arguments.number()? as f32, arguments.flag()?);
        let grouped = heads > 0 && skipped < group && (skipped + heads).div_ceil(group) == kv_heads;
        require!(grouped, "{heads} query heads do not use {kv_heads} KV heads");
        require!(bias.is_none_or(|bias| bias.rows == heads), "the bias lacks a row for each head");
        require!(sinks.is_none_or(|sinks| sinks.width == heads), "the sinks are not one for each head");
        let (key_dim, value_dim) = (queries.width / heads, out.width / heads);
        let (own_key_dim, padded_dim) =
            (key_dim.saturating_sub(usize::from(latent) * value_dim), value_dim.next_multiple_of(16));
        let mut shape = Shape {
            heads,
            kv_heads,
            group,
            skipped,
            key_dim,
            value_dim,
            padded_dim,
            latent,
            ..Shape::default()
        };
        lay_out(&mut shape);
        let kept = (kv_heads * own_key_dim, kv_heads * value_dim);
        let (keys, values) = new.map_or(kept, |(keys, values)| (keys.width, values.width));
        let widths = [queries.width, keys, values, out.width, cache.width];
        let expected = [heads * key_dim, kept.0, kept.1, heads * value_dim, shape.head_offset(kv_heads)];
        require!(widths == expected, "the widths are {widths:?}, not {expected:?}");
        let window = if window == 0 { usize::MAX } else { window };
        let scoring = Scoring { scale, window, chunked: arguments.flag()?, cap, bias, sinks, ahead, behind };
        Ok(Self { simd, cache, out, queries, new, spans, tables, shape, scoring })
    }

    fn run(
        &self,
        machine: &mut Machine,
        rows: usize,
        write: &Write,
        compute: &Compute<E>,
        finish: &Finish,
    ) -> Result<()> {
        let spans = self.checked_spans(rows)?;
        let mut writes = Vec::new();
        for span in spans.iter().filter(|_| self.new.is_some()) {
            let Range { start, end } = span.positions;
            for block in start / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS) {
                writes.push((span, start.max(block * BLOCK_TOKENS)..end.min((block + 1) * BLOCK_TOKENS)));
            }
        }
        spans::check_distinct(
            writes.iter().map(|(span, new)| span.blocks[new.start / BLOCK_TOKENS]).collect(),
        )?;
        machine.pool.run(writes.len(), &|task, _| {
            let (span, positions) = &writes[task];
            write(span, positions.clone())
        });
        self.attend(&mut machine.pool, &spans, compute, finish);
        Ok(())
    }

    fn checked_spans(&self, rows: usize) -> Result<Vec<Span<'_>>> {
        let mut spans = spans::read(&self.spans, &self.tables, rows)?;
        for span in &mut spans {
            let first = self.scoring.first_visible(span) / BLOCK_TOKENS;
            let Span { positions, blocks, .. } = span;
            let used = blocks.get(..positions.end.div_ceil(BLOCK_TOKENS));
            *blocks = used.ok_or_else(|| format!("{} tokens are more than a table holds", positions.end))?;
            let biased = self.scoring.bias.map_or(usize::MAX, |bias| bias.width);
            require!(positions.end <= biased, "the bias covers only {biased} positions");
            check_indexes("block", blocks[first..].iter().copied(), self.cache.rows)?;
        }
        Ok(spans)
    }

    fn tile_of<const ROWS: usize>(&self, task: &Task) -> Tile<ROWS> {
        let seen = self.seen_by(task);
        let stride = seen.len().min(PARTITION_TOKENS).next_multiple_of(MAX_VECTORS * 16) + 16;
        Tile { places: std::array::from_fn(|row| self.place(task, row)), seen, stride }
    }
}

impl<S: Simd, E: Element> Attention<S, E> {
    /// Stores positions that lie in one block.
    #[inline(always)]
    fn write(&self, span: &Span, positions: Range<usize>) {
        let Shape { kv_heads, key_dim, value_dim, padded_dim, latent, paired, .. } = self.shape;
        let Some((new_keys, new_values)) = &self.new else { return };
        let shared_dim = if latent { value_dim } else { 0 };
        // SAFETY: `run` checked that no other task writes this block, and nothing reads it meanwhile.
        let block = unsafe { self.cache.row_mut(span.blocks[positions.start / BLOCK_TOKENS] as usize) };
        // Latent blocks are read whole, and an earlier sequence's NaN would survive a weight of zero.
        if latent && positions.start.is_multiple_of(BLOCK_TOKENS) {
            block.fill(E::narrow(0.0));
        }
        for position in positions {
            let (row, lane) = (span.first_row + position - span.positions.start, position % BLOCK_TOKENS);
            for kv_head in 0..kv_heads {
                let (keys, values) =
                    block[self.shape.head_offset(kv_head)..].split_at_mut(BLOCK_TOKENS * key_dim);
                let new_key = &new_keys.row(row)[kv_head * (key_dim - shared_dim)..];
                let new_value = &new_values.row(row)[kv_head * value_dim..][..value_dim];
                if paired {
                    let keys = keys.as_chunks_mut().0.as_chunks_mut::<BLOCK_TOKENS>().0;
                    for (lanes, pair) in keys.iter_mut().zip(new_key.as_chunks::<2>().0) {
                        lanes[lane] = pair.map(E::narrow);
                    }
                    let pairs = &mut values.as_chunks_mut().0[lane / 2 * padded_dim..];
                    for (pair, &value) in pairs.iter_mut().zip(new_value) {
                        // A pair is read whole, so no earlier sequence's NaN may stay in its second half.
                        *pair = match lane % 2 {
                            0 => [E::narrow(value), E::narrow(0.0)],
                            _ => [pair[0], E::narrow(value)],
                        };
                    }
                    continue;
                }
                let (shared, keys) = keys.as_chunks_mut::<BLOCK_TOKENS>().0.split_at_mut(shared_dim);
                keys.iter_mut().zip(new_key).for_each(|(lanes, &key)| lanes[lane] = E::narrow(key));
                if latent {
                    shared
                        .iter_mut()
                        .zip(new_value)
                        .for_each(|(lanes, &value)| lanes[lane] = E::narrow(value));
                } else {
                    let kept = &mut values[lane * padded_dim..];
                    kept.iter_mut().zip(new_value).for_each(|(kept, &value)| *kept = E::narrow(value));
                }
            }
        }
    }

    fn any_tile<const IN_LANE: usize>(
        &self,
        task: &Task,
        stream: &[*const E],
        scratch: &mut Scratch,
        deliver: Deliver,
    ) {
        match task.queries.len() {
            1 => self.tile::<1, IN_LANE>(task, stream, scratch, deliver),
            2 => self.tile::<2, IN_LANE>(task, stream, scratch, deliver),
            3 => self.tile::<3, IN_LANE>(task, stream, scratch, deliver),
            4 => self.tile::<4, IN_LANE>(task, stream, scratch, deliver),
            5 => self.tile::<5, IN_LANE>(task, stream, scratch, deliver),
            _ => self.tile::<6, IN_LANE>(task, stream, scratch, deliver),
        }
    }

    fn tile<const ROWS: usize, const IN_LANE: usize>(
        &self,
        task: &Task,
        stream: &[*const E],
        scratch: &mut Scratch,
        deliver: Deliver,
    ) {
        let (span, Shape { key_dim, padded_dim, .. }) = (task.span, self.shape);
        let Tile { places, seen, stride } = self.tile_of::<ROWS>(task);
        let floats = scratch.floats(ROWS * (stride + padded_dim + key_dim / IN_LANE));
        let (scores, rest) = floats.split_at_mut(ROWS * stride);
        let (results, queries) = rest.split_at_mut(ROWS * padded_dim);
        self.simd.enter(
            #[inline(always)]
            || self.gather::<IN_LANE>(span, &places, queries),
        );
        for (positions, history) in self.histories::<IN_LANE>(task, seen, stream) {
            let tokens = positions.len();
            self.simd.enter(
                #[inline(always)]
                || history.score::<ROWS>(tokens, queries, scores),
            );
            let mut softmaxes: [Option<Softmax>; ROWS] = [None; ROWS];
            self.simd.enter(
                #[inline(always)]
                || {
                    for (row, scores) in scores.chunks_exact_mut(stride).enumerate() {
                        let (scores, (token, head)) =
                            (&mut scores[..tokens.next_multiple_of(STRETCH)], places[row]);
                        let visible = self.scoring.visible(span, token);
                        softmaxes[row] =
                            self.scoring.weigh::<S, IN_LANE>(self.simd, scores, &positions, visible, head);
                    }
                },
            );
            if IN_LANE == 1 && self.shape.latent {
                self.simd.enter(
                    #[inline(always)]
                    || history.mix_keys::<ROWS>(tokens, scores, results),
                );
            } else {
                self.simd.enter(
                    #[inline(always)]
                    || history.mix::<ROWS>(tokens, scores, results),
                );
            }
            for (row, sums) in results.chunks_exact(padded_dim).enumerate() {
                if let Some(softmax) = softmaxes[row] {
                    deliver(row, softmax, sums);
                }
            }
        }
    }

    /// Fills a row of `queries` for each token and head, with the scale applied.
    #[inline(always)]
    fn gather<const IN_LANE: usize>(&self, span: &Span, places: &[(usize, usize)], queries: &mut [f32]) {
        let (key_dim, scale) = (self.shape.key_dim, self.scoring.scale);
        for (&(token, head), scaled) in places.iter().zip(queries.chunks_exact_mut(key_dim / IN_LANE)) {
            let query = &self.queries.row(span.first_row + token)[head * key_dim..][..key_dim];
            match IN_LANE {
                2 => narrow_pairs(query, scale, scaled),
                _ => scaled.iter_mut().zip(query).for_each(|(scaled, value)| *scaled = value * scale),
            }
        }
    }
}
