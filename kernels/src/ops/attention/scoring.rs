//! Attention's softmax, with soft capping, ALiBi, the causal mask, the sliding window and sinks.

use crate::{array::View, math, ops::spans::Span, simd::Simd};
use std::{
    f32::consts::{LN_2, LOG2_E},
    ops::Range,
};

/// Scores are padded to this, so that they can be narrowed a line at a time.
pub const STRETCH: usize = 32;

/// This is a softmax over some keys, not yet normalized. A key weighs `exp(score - highest)`.
#[derive(Clone, Copy, Default)]
pub struct Softmax {
    highest: f32,
    pub total: f32,
}

impl Softmax {
    /// Takes in further keys. Each side's `sums` are its weighted values.
    #[inline(always)]
    pub fn merge(&mut self, sums: &mut [f32], other: Self, other_sums: &[f32]) {
        let highest = self.highest.max(other.highest);
        let (ours, theirs) = (math::exp(self.highest - highest), math::exp(other.highest - highest));
        sums.iter_mut().zip(other_sums).for_each(|(sum, other)| *sum = *sum * ours + other * theirs);
        *self = Self { highest, total: self.total * ours + other.total * theirs };
    }
}

pub struct Scoring {
    pub scale: f32,
    pub window: usize,
    /// Whether the window starts at the latest multiple of its size, rather than sliding.
    pub chunked: bool,
    pub cap: f32,
    pub bias: Option<View<f32>>,
    pub sinks: Option<View<f32>>,
    /// For each row of the step: how many later keys it sees, and how many earlier ones at most.
    pub ahead: Option<View<i32>>,
    pub behind: Option<View<i32>>,
}

impl Scoring {
    /// The positions that this token of the span sees.
    #[inline(always)]
    pub fn visible(&self, span: &Span, token: usize) -> Range<usize> {
        let position = span.positions.start + token;
        let of_row = |reach: &Option<View<i32>>| {
            reach.map(|reach| reach.row(span.first_row + token)[0] as u32 as usize)
        };
        let window = if self.chunked { position % self.window + 1 } else { self.window };
        let seen = of_row(&self.behind).map_or(window, |behind| window.min(behind + 1));
        (position + 1).saturating_sub(seen)
            ..span.positions.end.min(position + 1 + of_row(&self.ahead).unwrap_or(0))
    }

    /// No token of the span sees an earlier position.
    pub fn first_visible(&self, span: &Span) -> usize {
        let position = span.positions.start;
        (position + 1).saturating_sub(if self.chunked { position % self.window + 1 } else { self.window })
    }

    /// A sink takes weight as a key does, and has no value.
    pub fn before_any_key(&self, head: usize) -> Softmax {
        match &self.sinks {
            Some(sinks) => Softmax { highest: sinks.row(0)[head], total: 1.0 },
            None => Softmax { highest: f32::NEG_INFINITY, total: 0.0 },
        }
    }

    /// Turns the scores of these positions into weights, unless none is visible. With two `IN_LANE` they are
    /// left as pairs of bf16, in the first half.
    ///
    /// A lane sums the positions that are equal modulo the lanes, and the first is a multiple of those.
    #[inline(always)]
    pub fn weigh<S: Simd, const IN_LANE: usize>(
        &self,
        simd: S,
        scores: &mut [f32],
        positions: &Range<usize>,
        visible: Range<usize>,
        head: usize,
    ) -> Option<Softmax> {
        let (first, visible) =
            (positions.start, visible.start.max(positions.start)..visible.end.min(positions.end));
        if visible.is_empty() {
            return None;
        }
        if self.cap > 0.0 {
            scores.iter_mut().for_each(|score| *score = self.cap * math::tanh(*score / self.cap));
        }
        if let Some(bias) = &self.bias {
            scores.iter_mut().zip(&bias.row(head)[first..]).for_each(|(score, bias)| *score += bias);
        }
        scores[..visible.start - first].fill(f32::NEG_INFINITY);
        scores[visible.end - first..].fill(f32::NEG_INFINITY);
        // SAFETY: a stretch holds a whole number of vectors.
        let load = |stretch: &[f32; STRETCH], at: usize| unsafe { simd.load(stretch.as_ptr().add(at)) };

        let mut highest = [simd.splat(f32::NEG_INFINITY); 2];
        for stretch in scores.as_chunks().0 {
            for (turn, at) in (0..STRETCH).step_by(S::LANES).enumerate() {
                highest[turn % 2] = simd.max(load(stretch, at), highest[turn % 2]);
            }
        }
        let highest = simd.fold(
            simd.max(highest[0], highest[1]),
            #[inline(always)]
            |a, b| simd.max(a, b),
        );
        let (lowering, mut total) = (simd.splat(-highest), simd.splat(0.0));
        for index in 0..scores.len() / STRETCH {
            let mut stretch = scores.as_chunks().0[index];
            for at in (0..STRETCH).step_by(S::LANES) {
                let weights = exp::<S, IN_LANE>(simd, simd.add(load(&stretch, at), lowering));
                total = simd.add(total, weights);
                // SAFETY: as for `load`.
                unsafe { simd.store(stretch.as_mut_ptr().add(at), weights) };
            }
            match IN_LANE {
                2 => scores.as_chunks_mut().0[index] = simd.narrow_line(&stretch),
                _ => scores.as_chunks_mut().0[index] = stretch,
            }
        }
        let total = simd.fold(
            total,
            #[inline(always)]
            |a, b| simd.add(a, b),
        );
        Some(Softmax { highest, total })
    }
}

/// Returns e^x for x up to 0, and exactly 0 below -88. It is within 2e-7, or 6e-5 where it is then rounded to
/// bf16.
#[inline(always)]
fn exp<S: Simd, const IN_LANE: usize>(simd: S, x: S::Vector) -> S::Vector {
    // Adding 1.5 × 2^23 rounds to an integer and leaves that in the low bits, here as a float's exponent.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    /// These are the terms of the Taylor series of 2^x.
    const TERMS: [f32; 7] = {
        let (mut terms, mut power) = ([1.0; 7], 1);
        while power < terms.len() {
            terms[power] = terms[power - 1] * LN_2 / power as f32;
            power += 1;
        }
        terms
    };
    let doublings = simd.max(simd.splat(-127.0), simd.mul(x, simd.splat(LOG2_E)));
    let rounded = simd.add(doublings, simd.splat(ROUNDER));
    let rest = simd.mul_add(simd.add(rounded, simd.splat(-ROUNDER)), simd.splat(-1.0), doublings);
    let degree = if IN_LANE == 2 { 4 } else { 6 };
    let mut series = simd.splat(TERMS[degree]);
    for power in (0..degree).rev() {
        series = simd.mul_add(series, rest, simd.splat(TERMS[power]));
    }
    simd.mul(series, simd.shift_left(rounded, 23))
}
