//! Attention over listed entries, with an online softmax.

use super::{
    entries::{Entries, Place},
    products::{self, BATCH, HEADS, PADDING},
};
use crate::{
    Result,
    array::{Arguments, View},
    math,
    ops::Op,
    pool::Scratch,
    simd::Simd,
};
use std::ops::Range;

/// Up to this many query heads share one read of the entries.
const MAX_HEADS: usize = 32;

struct Attention<S> {
    simd: S,
    out: View<f32>,
    queries: View<f32>,
    sinks: Option<View<f32>>,
    key_dim: usize,
    value_dim: usize,
    /// An entry's values start at this column. At 0 they are the keys' first dimensions.
    values_at: usize,
    scale: f32,
}

/// Arrays: out `[rows, heads × value_dim]`, queries `[rows, heads × key_dim]`, then as the first three
/// numbers say: the chosen entries of the first cache `[rows, any]`, sinks `[1, heads]`, and those of
/// [`Entries::take`] for each cache.
///
/// Numbers: whether entries are chosen, whether there are sinks, how many caches there are, the query heads,
/// query heads per KV head, how many of the first KV head's belong to another shard, the scale, whether the
/// values are the keys' first dimensions, and those of [`Entries::take`] for each cache.
pub fn attend_sparse<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let (out, queries) = (arguments.output::<f32>()?, arguments.input::<f32>(None)?);
    let chosen = arguments.flag()?.then(|| arguments.input::<f32>(None)).transpose()?;
    let sinks = arguments.flag()?.then(|| arguments.table::<f32>(None)).transpose()?;
    let (caches, heads, group) = (arguments.count()?, arguments.count()?, arguments.count()?);
    let (skipped, scale, latent) = (arguments.count()?, arguments.number()? as f32, arguments.flag()?);
    let caches = (0..caches).map(|_| Entries::take(simd, arguments)).collect::<Result<Vec<_>>>()?;
    require!(heads > 0 && skipped < group, "{skipped} heads of a group of {group} cannot be skipped");
    let (key_dim, value_dim) = (queries.width / heads, out.width / heads);
    let kv_heads = (skipped + heads).div_ceil(group);
    let width = kv_heads * (key_dim + if latent { 0 } else { value_dim });
    let fits = [queries.width, out.width] == [heads * key_dim, heads * value_dim]
        && (!latent || (kv_heads == 1 && value_dim <= key_dim))
        && sinks.is_none_or(|sinks| sinks.width == heads)
        && caches.iter().all(|cache| cache.width() == width);
    require!(fits, "the arrays do not fit {heads} heads over entries of {width}");
    let values_at = if latent { 0 } else { kv_heads * key_dim };
    let attention = Attention { simd, out, queries, sinks, key_dim, value_dim, values_at, scale };
    Ok(Box::new(move |machine, rows| {
        let tokens = caches.iter().map(|cache| cache.store(rows)).collect::<Result<Vec<_>>>()?;
        let at_once = (heads * rows).div_ceil(machine.pool.threads()).next_multiple_of(HEADS).min(MAX_HEADS);
        let mut shares = Vec::new();
        for kv_head in 0..kv_heads {
            let end = heads.min((kv_head + 1) * group - skipped);
            let firsts = ((kv_head * group).saturating_sub(skipped)..end).step_by(at_once);
            shares.extend(firsts.map(|first| (kv_head, first..end.min(first + at_once))));
        }
        machine.pool.run(rows * shares.len(), &|task, scratch| {
            let (row, (kv_head, own_heads)) = (task / shares.len(), shares[task % shares.len()].clone());
            let lists = caches.iter().zip(&tokens).enumerate().map(|(index, (cache, tokens))| {
                let (visible, place) =
                    (cache.visible(&tokens[row]), |entry| cache.place(&tokens[row], entry));
                let Some(chosen) = chosen.as_ref().filter(|_| index == 0) else {
                    return (cache, visible.map(place).collect());
                };
                let entries = chosen.row(row).iter().map(|&entry| entry as isize as usize);
                (cache, entries.filter(|entry| visible.contains(entry)).map(place).collect())
            });
            attention.attend(row, kv_head, own_heads, &lists.collect::<Vec<_>>(), scratch);
        });
        Ok(())
    }))
}

impl<S: Simd> Attention<S> {
    fn attend(
        &self,
        row: usize,
        kv_head: usize,
        heads: Range<usize>,
        lists: &[(&Entries, Vec<Place>)],
        scratch: &mut Scratch,
    ) {
        let Self { simd, key_dim, value_dim, .. } = *self;
        let [key_stride, value_stride] = [key_dim, value_dim].map(|dim| dim.next_multiple_of(PADDING));
        let all_heads = heads.len().next_multiple_of(HEADS);
        let floats = scratch.floats((all_heads + BATCH) * (key_stride + value_stride) + all_heads * BATCH);
        let (queries, rest) = floats.split_at_mut(all_heads * key_stride);
        let (results, rest) = rest.split_at_mut(all_heads * value_stride);
        let (keys, rest) = rest.split_at_mut(BATCH * key_stride);
        let (own_values, scores) = rest.split_at_mut(BATCH * value_stride);
        let scores = scores.as_chunks_mut::<BATCH>().0;
        let own_queries = &self.queries.row(row)[heads.start * key_dim..heads.end * key_dim];
        products::gather_queries(own_queries, key_dim, self.scale, queries);
        results.fill(0.0);
        // A sink is one more key, whose value is zero.
        let (mut highest, mut totals, mut kept) = ([f32::MIN; MAX_HEADS], [0.0; MAX_HEADS], [0.0; MAX_HEADS]);
        if let Some(sinks) = &self.sinks {
            highest[..heads.len()].copy_from_slice(&sinks.row(0)[heads.clone()]);
            totals.fill(1.0);
        }
        for (cache, places) in lists {
            for first in (0..places.len()).step_by(BATCH) {
                let (places, count) = (&places[first..], BATCH.min(places.len() - first));
                cache.read(places, kv_head * key_dim..(kv_head + 1) * key_dim, keys, key_stride);
                let mut values = (&keys[..count * key_stride], key_stride);
                if self.values_at > 0 {
                    let start = self.values_at + kv_head * value_dim;
                    cache.read(places, start..start + value_dim, own_values, value_stride);
                    values = (&own_values[..count * value_stride], value_stride);
                }
                simd.enter(
                    #[inline(always)]
                    || products::score(simd, queries, keys, scores),
                );
                simd.enter(
                    #[inline(always)]
                    || {
                        for (head, scores) in scores.iter_mut().enumerate() {
                            scores[count..].fill(f32::NEG_INFINITY);
                            let higher = highest[head].max(math::max(scores));
                            scores.iter_mut().for_each(|score| *score = math::exp(*score - higher));
                            kept[head] = math::exp(highest[head] - higher);
                            totals[head] = totals[head] * kept[head] + math::sum_of(scores, |weight| weight);
                            highest[head] = higher;
                        }
                    },
                );
                simd.enter(
                    #[inline(always)]
                    || products::mix(simd, (scores, &kept), values, results),
                );
            }
        }
        for ((head, results), total) in heads.zip(results.chunks_exact(value_stride)).zip(totals) {
            // SAFETY: this task alone has this row's head.
            let out = unsafe { self.out.part_mut(row, head * value_dim..(head + 1) * value_dim) };
            let share = if total == 0.0 { 0.0 } else { 1.0 / total };
            out.iter_mut().zip(results).for_each(|(out, result)| *out = result * share);
        }
    }
}
