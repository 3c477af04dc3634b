//! Paged attention over an integer KV cache.
//!
//! Each token's key and value are rotated by a Hadamard transform, and quantized with a scale each for every KV
//! head. No token's codes depend on another's. Queries are rotated alike, and results are rotated back.
//!
//! A block holds these 32-bit words for each KV head:
//! - keys, `[words of a key, 16 tokens]`, where a word's fields are neighbouring dimensions
//! - scales, `[16 tokens]`, each the key's and the value's in bf16
//! - values, `[words for 16 tokens, value_dim padded to 16]`, where a word's fields are neighbouring tokens

mod codes;
mod matmuls;

use super::{
    Attention, BLOCK_TOKENS, Shape, Tile,
    scoring::{STRETCH, Softmax},
    tasks::{Compute, Deliver, Task},
};
use crate::{
    Result,
    array::Arguments,
    ops::{Op, spans::Span},
    pool::Scratch,
    simd::Simd,
};
use codes::{Codes, GROUP, SIGN, hadamard, hadamard_size};
use std::ops::Range;

/// Works as [`super::attend`], for a cache of `i32` that is not latent. Two numbers come before the others:
/// the bits of a key's codes (6 or 8), and of a value's (4 or 8).
pub fn attend<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let (key_bits, value_bits) = (arguments.count()?, arguments.count()?);
    let is_known = matches!((key_bits, value_bits), (6 | 8, 4 | 8));
    require!(is_known, "keys of {key_bits} bits and values of {value_bits} are not supported");
    let attention = Attention::new(simd, arguments, |shape| {
        shape.values_offset = BLOCK_TOKENS * (shape.key_dim.next_multiple_of(GROUP) * key_bits / 32 + 1);
        shape.head_elements = shape.values_offset + BLOCK_TOKENS * value_bits / 32 * shape.padded_dim;
    })?;
    require!(!attention.shape.latent, "a latent cache cannot hold integers");
    let op = IntegerAttention { attention, keys: Codes::new(key_bits), values: Codes::new(value_bits) };
    Ok(Box::new(move |machine, rows| {
        let write = |span: &Span, positions: Range<usize>| {
            simd.enter(
                #[inline(always)]
                || op.write(span, positions),
            )
        };
        let compute: &Compute<i32> = &|task, stream, scratch, deliver| match task.queries.len() {
            1 => op.tile::<1>(task, stream, scratch, deliver),
            2 => op.tile::<2>(task, stream, scratch, deliver),
            3 => op.tile::<3>(task, stream, scratch, deliver),
            4 => op.tile::<4>(task, stream, scratch, deliver),
            5 => op.tile::<5>(task, stream, scratch, deliver),
            _ => op.tile::<6>(task, stream, scratch, deliver),
        };
        op.attention.run(machine, rows, &write, compute, &|sums, total| op.finish(sums, total))
    }))
}

struct IntegerAttention<S> {
    attention: Attention<S, i32>,
    keys: Codes,
    values: Codes,
}

impl<S: Simd> IntegerAttention<S> {
    /// Stores positions that lie in one block.
    #[inline(always)]
    fn write(&self, span: &Span, positions: Range<usize>) {
        let Attention { cache, new: Some((new_keys, new_values)), shape, .. } = &self.attention else {
            return;
        };
        let Shape { key_dim, value_dim, padded_dim, values_offset, head_elements, .. } = *shape;
        // SAFETY: `run` checked that no other task writes this block, and nothing reads it meanwhile.
        let block = unsafe { cache.row_mut(span.blocks[positions.start / BLOCK_TOKENS] as usize) };
        let padded_key = key_dim.next_multiple_of(GROUP);
        let (mut rotated, mut codes) =
            (vec![0.0; key_dim.max(value_dim)], vec![0; padded_key.max(value_dim)]);
        for (kv_head, head) in block.chunks_exact_mut(head_elements).enumerate() {
            let (lines, values) = head.split_at_mut(values_offset);
            let Some((scales, keys)) = lines.as_chunks_mut::<BLOCK_TOKENS>().0.split_last_mut() else {
                return;
            };
            // Scales are read a block at a time, and an earlier sequence's NaN would survive a weight of zero.
            if positions.start.is_multiple_of(BLOCK_TOKENS) {
                scales.fill(0);
            }
            for position in positions.clone() {
                let (row, lane) = (span.first_row + position - span.positions.start, position % BLOCK_TOKENS);
                rotated[..key_dim].copy_from_slice(&new_keys.row(row)[kv_head * key_dim..][..key_dim]);
                let key_scale = self.keys.quantize(&mut rotated[..key_dim], &mut codes);
                for (group, lines) in
                    codes.as_chunks().0.iter().zip(keys.chunks_exact_mut(GROUP * self.keys.bits / 32))
                {
                    for (word, lanes) in lines.iter_mut().enumerate() {
                        lanes[lane] = self.keys.pack(group, word) as i32;
                    }
                }

                rotated[..value_dim]
                    .copy_from_slice(&new_values.row(row)[kv_head * value_dim..][..value_dim]);
                let value_scale = self.values.quantize(&mut rotated[..value_dim], &mut codes);
                let masks = self.values.masks();
                let (word, field) = (lane / masks.len(), lane % masks.len());
                let (mask, shift) = (masks[field], field * self.values.bits);
                for (word, code) in values[word * padded_dim..][..value_dim].iter_mut().zip(&codes) {
                    *word = (*word as u32 & !mask | (code << shift ^ SIGN) & mask) as i32;
                }
                scales[lane] = (u32::from(key_scale.0) | u32::from(value_scale.0) << 16) as i32;
            }
        }
    }

    fn tile<const ROWS: usize>(
        &self,
        task: &Task,
        stream: &[*const i32],
        scratch: &mut Scratch,
        deliver: Deliver,
    ) {
        let (simd, Shape { key_dim, padded_dim, values_offset, .. }) =
            (self.attention.simd, self.attention.shape);
        let Tile { places, seen, stride } = self.attention.tile_of::<ROWS>(task);
        let (steps, padded_key) =
            ((values_offset / BLOCK_TOKENS - 1) * self.keys.masks().len(), key_dim.next_multiple_of(GROUP));
        let floats = scratch.floats(ROWS * (stride + padded_dim + steps) + stride + padded_key);
        let (scores, rest) = floats.split_at_mut(ROWS * stride);
        let (value_scales, rest) = rest.split_at_mut(stride);
        let (results, rest) = rest.split_at_mut(ROWS * padded_dim);
        let (query, factors) = rest.split_at_mut(padded_key);
        let mut constants = [0.0; ROWS];
        for (row, factors) in factors.chunks_exact_mut(steps).enumerate() {
            constants[row] = self.prepare_query(task.span, places[row], query, factors);
        }
        for (positions, history) in self.attention.histories::<1>(task, seen, stream) {
            let tokens = positions.len();
            simd.enter(
                #[inline(always)]
                || {
                    history.score_codes::<ROWS>(
                        &self.keys,
                        tokens,
                        (factors, constants),
                        scores,
                        value_scales,
                    )
                },
            );
            let mut weighed = [None; ROWS];
            for (row, scores) in scores.chunks_exact_mut(stride).enumerate() {
                let (token, head) = places[row];
                let scales = &value_scales[..tokens.next_multiple_of(BLOCK_TOKENS)];
                let visible = self.attention.scoring.visible(task.span, token);
                weighed[row] = self.weigh(scores, scales, &positions, visible, head);
            }
            simd.enter(
                #[inline(always)]
                || history.mix_codes::<ROWS>(&self.values, tokens, scores, results),
            );
            for (row, sums) in results.chunks_exact_mut(padded_dim).enumerate() {
                if let Some((softmax, constant)) = weighed[row] {
                    sums.iter_mut().for_each(|sum| *sum += constant);
                    deliver(row, softmax, sums);
                }
            }
        }
    }

    /// Rotates and scales one query in `query`, and works as [`Codes::spread`] on it.
    #[inline(never)]
    fn prepare_query(
        &self,
        span: &Span,
        (token, head): (usize, usize),
        query: &mut [f32],
        factors: &mut [f32],
    ) -> f32 {
        let Attention { simd, queries, scoring, shape: Shape { key_dim, .. }, .. } = &self.attention;
        let own = &queries.row(span.first_row + token)[head * key_dim..][..*key_dim];
        let scale = scoring.scale / hadamard_size(*key_dim) as f32;
        simd.enter(
            #[inline(always)]
            || {
                query[*key_dim..].fill(0.0);
                query.iter_mut().zip(own).for_each(|(scaled, value)| *scaled = value * scale);
                hadamard(&mut query[..*key_dim]);
                self.keys.spread(query, factors)
            },
        )
    }

    /// Turns one row's scores into what multiplies each token's masked field. Returns the softmax, and
    /// the constant that each dimension of the result then lacks.
    #[inline(never)]
    fn weigh(
        &self,
        scores: &mut [f32],
        value_scales: &[f32],
        positions: &Range<usize>,
        visible: Range<usize>,
        head: usize,
    ) -> Option<(Softmax, f32)> {
        // Adding this and taking it away turns the tiniest weights to zero, before they can become subnormal.
        const FLUSH: f32 = 1.0 / (1u64 << 40) as f32;
        let (simd, fields) = (self.attention.simd, self.values.masks().len());
        let scores = &mut scores[..value_scales.len().next_multiple_of(STRETCH)];
        simd.enter(
            #[inline(always)]
            || {
                let softmax = self.attention.scoring.weigh::<S, 1>(simd, scores, positions, visible, head)?;
                let (mut units, mut offsets) = ([0.0; BLOCK_TOKENS], [-self.values.center(); BLOCK_TOKENS]);
                for token in 0..BLOCK_TOKENS {
                    // The number of fields is a power of two.
                    let field = token & (fields - 1);
                    units[token] = self.values.unit(field);
                    offsets[token] += if field == fields - 1 { SIGN as f32 * units[token] } else { 0.0 };
                }
                let mut constant = simd.splat(0.0);
                let blocks = scores.as_chunks_mut::<BLOCK_TOKENS>().0.iter_mut();
                for (weights, scales) in blocks.zip(value_scales.as_chunks::<BLOCK_TOKENS>().0) {
                    for at in (0..BLOCK_TOKENS).step_by(S::LANES) {
                        // SAFETY: all four arrays hold 16 floats, and `LANES` divides 16.
                        unsafe {
                            let weight = simd.add(simd.load(weights.as_ptr().add(at)), simd.splat(FLUSH));
                            let scaled = simd.mul(
                                simd.add(weight, simd.splat(-FLUSH)),
                                simd.load(scales.as_ptr().add(at)),
                            );
                            constant = simd.mul_add(scaled, simd.load(offsets.as_ptr().add(at)), constant);
                            simd.store(
                                weights.as_mut_ptr().add(at),
                                simd.mul(scaled, simd.load(units.as_ptr().add(at))),
                            );
                        }
                    }
                }
                let constant = simd.fold(
                    constant,
                    #[inline(always)]
                    |a, b| simd.add(a, b),
                );
                Some((softmax, constant))
            },
        )
    }

    /// Normalizes one row's result, and rotates it back.
    #[inline(never)]
    fn finish(&self, sums: &mut [f32], total: f32) {
        let share = 1.0 / (total * hadamard_size(sums.len()) as f32);
        self.attention.simd.enter(
            #[inline(always)]
            || {
                sums.iter_mut().for_each(|sum| *sum *= share);
                hadamard(sums);
            },
        );
    }
}
