//! Sampling a token from a row of logits: greedy, or with temperature, top-k, top-p and typical-p.
//! `shardline.backends.reference.sampler` defines the result, and this reaches it without sorting the
//! vocabulary.

use super::Op;
use crate::{Result, array::Arguments, math, pool::Scratch, simd::Simd};

/// This token is given to a row that holds NaN or has no finite maximum.
const NO_TOKEN: i32 = -1;

/// Arrays: tokens `[rows, 1]` of `i32`, logits `[rows, vocabulary]`, settings `[rows, 6]` of `f64`. A row of
/// settings is temperature (0 for greedy), top-k, top-p, typical-p and two 32-bit keys. A sampled row's
/// logits are left as they were sampled from: shifted, scaled, and minus infinity where a filter removed the
/// token.
pub fn sample<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let (tokens, logits) = (arguments.output::<i32>()?, arguments.output::<f32>()?);
    let settings = arguments.input::<f64>(Some(6))?;
    Ok(Box::new(move |machine, rows| {
        machine.pool.run(rows, &|row, scratch| {
            // SAFETY: this task alone has this row of both outputs.
            let (token, logits) = unsafe { (&mut tokens.row_mut(row)[0], logits.row_mut(row)) };
            *token = simd.enter(
                #[inline(always)]
                || sample_row(logits, settings.row(row), scratch),
            );
        });
        Ok(())
    }))
}

#[inline(always)]
fn sample_row(logits: &mut [f32], settings: &[f64], scratch: &mut Scratch) -> i32 {
    let &[temperature, top_k, top_p, typical_p, first_key, second_key] = settings else { return NO_TOKEN };
    let highest = math::max(logits);
    if !highest.is_finite() || logits.iter().fold(false, |found, logit| found | logit.is_nan()) {
        return NO_TOKEN;
    }
    if temperature == 0.0 {
        return first_place_of(highest, logits);
    }

    let (weights, distances) = scratch.floats(2 * logits.len()).split_at_mut(logits.len());
    for ((logit, weight), distance) in logits.iter_mut().zip(&mut *weights).zip(&mut *distances) {
        *logit = (*logit - highest) / temperature as f32;
        *weight = math::exp(*logit);
        *distance = -*logit;
    }
    if top_k > 0.0 && top_k < logits.len() as f64 {
        keep_within(cutoff(distances, |_| 1.0, |_| top_k), distances, logits, weights);
    }
    if top_p < 1.0 {
        keep_within(
            cutoff(distances, |token| weights[token], |total| top_p * total),
            distances,
            logits,
            weights,
        );
    }
    if typical_p < 1.0 {
        // A token's surprisal differs from the entropy as its logit differs from the mean logit.
        for ((product, &logit), &weight) in distances.iter_mut().zip(&*logits).zip(&*weights) {
            *product = if weight > 0.0 { weight * logit } else { 0.0 };
        }
        let mean = math::sum_of(distances, |product| product) / math::sum_of(weights, |weight| weight);
        for (distance, logit) in distances.iter_mut().zip(&*logits) {
            *distance = (logit - mean).abs();
        }
        let limit = cutoff(distances, |token| weights[token], |total| typical_p * total);
        keep_within(limit, distances, logits, weights);
    }
    exponential_race(weights, first_key as u32, second_key as u32)
}

#[inline(always)]
fn first_place_of(wanted: f32, values: &[f32]) -> i32 {
    const CHUNK: usize = 64;
    for (index, chunk) in values.chunks(CHUNK).enumerate() {
        if chunk.iter().fold(false, |found, &value| found | (value == wanted)) {
            return (index * CHUNK + chunk.iter().take_while(|&&value| value != wanted).count()) as i32;
        }
    }
    NO_TOKEN
}

/// Returns the minimum distance within which the tokens' weights add up to `goal(their total)`. A histogram
/// finds the neighbourhood, and only that is sorted.
#[inline(always)]
fn cutoff(distances: &[f32], weight: impl Fn(usize) -> f32, goal: impl Fn(f64) -> f64) -> f32 {
    const BINS: usize = 1024;
    const BINS_PER_UNIT: f32 = 16.0;
    let bin_of = |distance: f32| (distance * BINS_PER_UNIT).min((BINS - 1) as f32) as u32 as usize % BINS;
    let mut bins = [0f64; BINS];
    for (token, &distance) in distances.iter().enumerate() {
        let weight = weight(token);
        if weight > 0.0 {
            bins[bin_of(distance)] += f64::from(weight);
        }
    }
    let goal = goal(bins.iter().sum());
    let mut gathered = 0.0;
    for (bin, &mass) in bins.iter().enumerate() {
        if mass == 0.0 || gathered + mass < goal {
            gathered += mass;
            continue;
        }
        let start = bin as f32 / BINS_PER_UNIT;
        let end = if bin == BINS - 1 { f32::INFINITY } else { (bin + 1) as f32 / BINS_PER_UNIT };
        let mut members = Vec::new();
        for (token, &distance) in distances.iter().enumerate() {
            if (start <= distance) & (distance < end) && weight(token) > 0.0 {
                members.push((distance, weight(token)));
            }
        }
        members.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let enough = members.iter().find(|(_, weight)| {
            gathered += f64::from(*weight);
            gathered >= goal
        });
        return enough.map_or(end, |(distance, _)| *distance);
    }
    f32::INFINITY
}

#[inline(always)]
fn keep_within(limit: f32, distances: &[f32], logits: &mut [f32], weights: &mut [f32]) {
    for ((&distance, logit), weight) in distances.iter().zip(logits).zip(weights) {
        (*logit, *weight) = if distance > limit { (f32::NEG_INFINITY, 0.0) } else { (*logit, *weight) };
    }
}

/// Gives each token an exponential waiting time, from its id and the keys, and returns the one with the
/// highest weight over time. Unlike a walk along the cumulative sum, this rarely changes its mind when
/// the logits change in their last bits.
#[inline(always)]
fn exponential_race(weights: &[f32], first_key: u32, second_key: u32) -> i32 {
    const CHUNK: usize = 32;
    const UNIT: f64 = 1.0 / 4_294_967_296.0;
    let noise = |token: usize| scramble(scramble((token as u32).wrapping_add(first_key)) ^ second_key);
    let (mut winner, mut best) = (NO_TOKEN, 0.0);
    for (index, chunk) in weights.chunks(CHUNK).enumerate() {
        // A time -ln(1 - u) exceeds u, which rules most tokens out without a logarithm.
        let bar = (best * UNIT * 1.999) as f32;
        let may_win = |token: usize, weight: f32| weight > bar * (noise(token) >> 1) as i32 as f32;
        let tokens = chunk.iter().enumerate().map(|(place, &weight)| (index * CHUNK + place, weight));
        if !tokens.clone().fold(false, |any, (token, weight)| any | may_win(token, weight)) {
            continue;
        }
        for (token, weight) in tokens.filter(|&(token, weight)| may_win(token, weight)) {
            let speed = f64::from(weight) / -(-(f64::from(noise(token)) + 0.5) * UNIT).ln_1p();
            if speed > best {
                (winner, best) = (token as i32, speed);
            }
        }
    }
    winner
}

/// A bijection on 32 bits in which every input bit affects every output bit. The multipliers are below
/// 2^31 so that torch, which has only signed integers, can compute it too.
#[inline(always)]
fn scramble(mut bits: u32) -> u32 {
    bits = (bits ^ bits >> 16).wrapping_mul(0x21f0_aaad);
    bits = (bits ^ bits >> 15).wrapping_mul(0x735a_2d97);
    bits ^ bits >> 15
}
