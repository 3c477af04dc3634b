//! The recurrent ops: the causal convolution, the gated delta rule and Mamba-2's scan. `shardline.graph.nodes`
//! defines them.
//!
//! Each goes through a sequence token by token and keeps its state in float32, so chunks change no bit.

use super::{
    Op, check_indexes,
    spans::{self, Span},
};
use crate::{
    Result,
    array::{Arguments, View},
    math,
    simd::Simd,
};
use std::ops::Range;

/// These are the first four arrays of each op: the states `[blocks, state size]`, the spans
/// `[sequences, 3]`, the block tables, whose first column names each slot's state, and `[rows, 1]`, the block
/// that gets a copy of the state after each row, unless that is 0.
struct States {
    states: View<f32>,
    spans: View<i32>,
    tables: View<i32>,
    copies: View<i32>,
}

impl States {
    fn take(arguments: &mut Arguments) -> Result<Self> {
        Ok(Self {
            states: arguments.state()?,
            spans: arguments.table(Some(3))?,
            tables: arguments.table(None)?,
            copies: arguments.input(Some(1))?,
        })
    }

    fn checked_spans(&self, rows: usize) -> Result<Vec<Span<'_>>> {
        let spans = spans::read(&self.spans, &self.tables, rows)?;
        let copies = (0..rows).map(|row| self.copies.row(row)[0]).filter(|&block| block != 0);
        let blocks: Vec<_> = spans.iter().map(|span| span.blocks[0]).chain(copies).collect();
        check_indexes("block", blocks.iter().copied(), self.states.rows)?;
        spans::check_distinct(blocks).map(|()| spans)
    }

    /// Returns these columns of the sequence's state before this step.
    ///
    /// # Safety
    /// Nothing else may touch that part meanwhile.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "threads write disjoint parts")]
    unsafe fn open(&self, span: &Span, part: Range<usize>) -> &mut [f32] {
        // SAFETY: the caller's promise.
        let state = unsafe { self.states.part_mut(span.blocks[0] as usize, part) };
        if span.positions.start == 0 {
            state.fill(0.0);
        }
        state
    }

    /// Makes this part of the copy that is wanted after the row, if any.
    ///
    /// # Safety
    /// Nothing else may touch that part meanwhile.
    #[inline(always)]
    unsafe fn copy_after(&self, row: usize, first: usize, state: &[f32]) {
        if let block @ 1.. = self.copies.row(row)[0] {
            // SAFETY: The caller has that part to itself.
            let copy = unsafe { self.states.part_mut(block as usize, first..first + state.len()) };
            copy.copy_from_slice(state);
        }
    }
}

/// Arrays: those of [`States`], out and x `[rows, width]`, taps `[1, kernel size × width]`, and optionally a
/// bias `[1, width]`. A state holds the last `kernel size - 1` rows of x. Numbers: whether SiLU follows.
pub fn convolve<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    const COLUMNS: usize = 512;
    let (kept, out) = (States::take(arguments)?, arguments.output::<f32>()?);
    let (x, width) = (arguments.input::<f32>(Some(out.width))?, out.width);
    let (taps, earlier) =
        (arguments.table::<f32>(Some(kept.states.width + width))?, kept.states.width / width);
    let (bias, is_activated) = (arguments.optional::<f32>(Some(width))?, arguments.flag()?);
    require!(kept.states.width.is_multiple_of(width), "the state does not hold whole rows");
    let strips = width.div_ceil(COLUMNS);
    Ok(Box::new(move |machine, rows| {
        let spans = kept.checked_spans(rows)?;
        machine.pool.run(spans.len() * strips, &|task, _| {
            let (span, first) = (&spans[task / strips], task % strips * COLUMNS);
            let columns = first..width.min(first + COLUMNS);
            // The state of one strip lies together.
            let own = first * earlier..columns.end * earlier;
            simd.enter(
                #[inline(always)]
                || {
                    // SAFETY: this task alone has these columns of this sequence.
                    let state = unsafe { kept.open(span, own) };
                    for row in span.rows() {
                        // SAFETY: as above.
                        let (out, new) =
                            (unsafe { out.part_mut(row, columns.clone()) }, &x.row(row)[columns.clone()]);
                        match &bias {
                            Some(bias) => out.copy_from_slice(&bias.row(0)[columns.clone()]),
                            None => out.fill(0.0),
                        }
                        for (tap, values) in state.chunks_exact(new.len()).chain([new]).enumerate() {
                            let weighted = values.iter().zip(&taps.row(0)[tap * width + first..]);
                            out.iter_mut()
                                .zip(weighted)
                                .for_each(|(out, (value, weight))| *out += value * weight);
                        }
                        if is_activated {
                            out.iter_mut().for_each(|out| *out = math::silu(*out));
                        }
                        state.copy_within(new.len().., 0);
                        state[(earlier - 1) * new.len()..].copy_from_slice(new);
                        // SAFETY: no two rows name one block, and this task alone has these columns.
                        unsafe { kept.copy_after(row, first * earlier, state) };
                    }
                },
            )
        });
        Ok(())
    }))
}

/// This is what the delta rule and the scan share.
struct Recurrence {
    kept: States,
    out: View<f32>,
    qkv: View<f32>,
    gates: View<f32>,
    rates: View<f32>,
    offsets: View<f32>,
    group: usize,
    skipped: usize,
}

impl Recurrence {
    /// Arrays: those of [`States`], out `[rows, heads × value_dim]`, qkv
    /// `[rows, 2 × key heads × key_dim + heads × value_dim]`, gates `[rows, gates_of_a_head × heads]`, rates
    /// and offsets `[1, heads]`. A state is `[heads, key_dim, value_dim]`. Numbers: value heads per key head,
    /// and how many of the first key head's belong to another shard.
    fn take(arguments: &mut Arguments, gates_of_a_head: usize) -> Result<Self> {
        let (kept, out, qkv) =
            (States::take(arguments)?, arguments.output::<f32>()?, arguments.input::<f32>(None)?);
        let (gates, rates) = (arguments.input::<f32>(None)?, arguments.table::<f32>(None)?);
        let (heads, offsets) = (rates.width, arguments.table::<f32>(Some(rates.width))?);
        let (group, skipped) = (arguments.count()?, arguments.count()?);
        require!(skipped < group, "{skipped} heads of a group of {group} cannot be skipped");
        let (key_dim, value_dim) = (kept.states.width / out.width, out.width / heads);
        let keys_width = (skipped + heads).div_ceil(group) * key_dim;
        let widths = [kept.states.width, out.width, qkv.width, gates.width];
        let expected = [
            heads * key_dim * value_dim,
            heads * value_dim,
            2 * keys_width + out.width,
            gates_of_a_head * heads,
        ];
        require!(widths == expected, "the widths are {widths:?}, not {expected:?}");
        Ok(Self { kept, out, qkv, gates, rates, offsets, group, skipped })
    }

    /// `step` is given a head, its token, its state and its columns of `out`.
    fn into_op<S: Simd>(
        self,
        simd: S,
        step: impl Fn(usize, Token, &mut [f32], &mut [f32]) + Sync + 'static,
    ) -> Op {
        let Self { kept, out, qkv, gates, rates, offsets, group, skipped } = self;
        let (heads, keys_width) = (rates.width, (qkv.width - out.width) / 2);
        let (key_dim, value_dim) = (kept.states.width / out.width, out.width / heads);
        Box::new(move |machine, rows| {
            let spans = kept.checked_spans(rows)?;
            machine.pool.run(spans.len() * heads, &|task, _| {
                let (span, head, size) = (&spans[task / heads], task % heads, key_dim * value_dim);
                let (first_key, columns) =
                    ((skipped + head) / group * key_dim, head * value_dim..(head + 1) * value_dim);
                simd.enter(
                    #[inline(always)]
                    || {
                        // SAFETY: this task alone has this head of this sequence.
                        let state = unsafe { kept.open(span, head * size..(head + 1) * size) };
                        for row in span.rows() {
                            let (qkv, gates) = (qkv.row(row), gates.row(row));
                            let token = Token {
                                query: &qkv[first_key..][..key_dim],
                                key: &qkv[keys_width + first_key..][..key_dim],
                                value: &qkv[2 * keys_width..][columns.clone()],
                                first_gate: gates[head],
                                pace: math::softplus(
                                    gates[gates.len() - heads + head] + offsets.row(0)[head],
                                ),
                                rate: rates.row(0)[head],
                            };
                            // SAFETY: as above.
                            step(head, token, state, unsafe { out.part_mut(row, columns.clone()) });
                            // SAFETY: no two rows name one block, and this task alone has this head.
                            unsafe { kept.copy_after(row, head * size, state) };
                        }
                    },
                )
            });
            Ok(())
        })
    }
}

/// Takes the arguments of [`Recurrence::take`], with two gates for each head.
pub fn recur<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    Ok(Recurrence::take(arguments, 2)?.into_op(
        simd,
        #[inline(always)]
        |_, token, state, out| {
            let unit = |values| 1.0 / (math::sum_of(values, |value| value * value) + 1e-6).sqrt();
            let update = Update {
                decay: math::exp(-token.rate * token.pace),
                strength: math::sigmoid(token.first_gate),
                query_scale: unit(token.query) / (token.key.len() as f32).sqrt(),
                key_scale: unit(token.key),
            };
            token.apply::<true>(update, state, out)
        },
    ))
}

/// Takes the arguments of [`Recurrence::take`], with one gate for each head. Then the skips `[1, heads]`, and
/// the least and the most that a time step may be.
pub fn scan<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let recurrence = Recurrence::take(arguments, 1)?;
    let skips = arguments.table::<f32>(Some(recurrence.rates.width))?;
    let (least, most) = (arguments.number()? as f32, arguments.number()? as f32);
    require!(least.le(&most), "no time step is from {least} to {most}");
    Ok(recurrence.into_op(
        simd,
        #[inline(always)]
        move |head, token, state, out| {
            let strength = token.pace.clamp(least, most);
            let decay = math::exp(-token.rate * strength);
            token.apply::<false>(Update { decay, strength, query_scale: 1.0, key_scale: 1.0 }, state, out);
            out.iter_mut().zip(token.value).for_each(|(out, value)| *out += skips.row(0)[head] * value);
        },
    ))
}

/// These are one head's inputs for one token.
struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    first_gate: f32,
    /// This is the softplus of the last gate and its offset.
    pace: f32,
    rate: f32,
}

#[derive(Clone, Copy)]
struct Update {
    decay: f32,
    strength: f32,
    query_scale: f32,
    key_scale: f32,
}

impl Token<'_> {
    /// Under the `DELTA` rule, the state gains only what it does not yet recall for the key.
    #[inline(always)]
    fn apply<const DELTA: bool>(&self, update: Update, state: &mut [f32], out: &mut [f32]) {
        let whole = out.len() / 64 * 64;
        for first in (0..whole).step_by(64) {
            self.apply_to::<DELTA, 64>(first, update, state, out);
        }
        let vectors = out.len() / 16 * 16;
        for first in (whole..vectors).step_by(16) {
            self.apply_to::<DELTA, 16>(first, update, state, out);
        }
        for first in vectors..out.len() {
            self.apply_to::<DELTA, 1>(first, update, state, out);
        }
    }

    /// The state's columns do not depend on each other, so a few at a time keep their sums in registers.
    #[inline(always)]
    fn apply_to<const DELTA: bool, const COLUMNS: usize>(
        &self,
        first: usize,
        update: Update,
        state: &mut [f32],
        out: &mut [f32],
    ) {
        let Update { decay, strength, query_scale, key_scale } = update;
        let (mut recalled, mut result) = ([0.0; COLUMNS], [0.0; COLUMNS]);
        if DELTA {
            for (row, key) in state.chunks_exact(out.len()).zip(self.key) {
                let row = &row[first..][..COLUMNS];
                (0..COLUMNS).for_each(|at| recalled[at] += row[at] * key);
            }
        }
        let value = &self.value[first..][..COLUMNS];
        let change: [f32; COLUMNS] = std::array::from_fn(|at| {
            (value[at] - recalled[at] * (decay * key_scale)) * (strength * key_scale)
        });
        for ((row, key), query) in state.chunks_exact_mut(out.len()).zip(self.key).zip(self.query) {
            let row = &mut row[first..][..COLUMNS];
            let new: [f32; COLUMNS] = std::array::from_fn(|at| row[at] * decay + key * change[at]);
            row.copy_from_slice(&new);
            (0..COLUMNS).for_each(|at| result[at] += new[at] * query);
        }
        out[first..].iter_mut().zip(result).for_each(|(out, result)| *out = result * query_scale);
    }
}
