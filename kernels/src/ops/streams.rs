//! Hyper-connections, under which the residual is several streams side by side.

use super::{
    Op,
    rowwise::{each_row, row_op},
};
use crate::{Result, array::Arguments, math, simd::Simd};

/// Each stream of `out` is a weighted sum of those of `x`.
///
/// Arrays: out `[rows, m × dim]`, x `[rows, n × dim]`, and optionally the weights `[rows, m × n]`, which are
/// otherwise ones. Numbers: `dim`.
pub fn mix_streams<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let (out, x, dim) = (arguments.output::<f32>()?, arguments.input::<f32>(None)?, arguments.count()?);
    require!(out.width.is_multiple_of(dim) && x.width.is_multiple_of(dim), "the streams are not whole");
    let (sources, pairs) = (x.width / dim, x.width / dim * (out.width / dim));
    let weights = arguments.next_dtype().map(|_| arguments.input::<f32>(Some(pairs))).transpose()?;
    row_op!(simd, |row, out| for (target, out) in out.chunks_exact_mut(dim).enumerate() {
        out.fill(0.0);
        for (source, x) in x.row(row).chunks_exact(dim).enumerate() {
            let weight = weights.as_ref().map_or(1.0, |weights| weights.row(row)[target * sources + source]);
            out.iter_mut().zip(x).for_each(|(out, x)| *out += weight * x);
        }
    })
}

/// Computes `StreamWeights` of `shardline.graph.nodes`.
///
/// Arrays: out and logits `[rows, n]` or `[rows, (2 + n) × n]`, and their scales and bases `[1, that width]`.
/// Numbers: `n`, the Sinkhorn iterations, and epsilon.
pub fn stream_weights<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let out = arguments.output::<f32>()?;
    let (logits, width) = (arguments.input::<f32>(Some(out.width))?, Some(out.width));
    let (scales, bases) = (arguments.table::<f32>(width)?, arguments.table::<f32>(width)?);
    let (streams, iterations, epsilon) = (arguments.count()?, arguments.count()?, arguments.number()? as f32);
    require!(
        [streams, (2 + streams) * streams].contains(&out.width),
        "the logits are not of {streams} streams"
    );
    row_op!(simd, |row, out| {
        for (at, out) in out.iter_mut().enumerate() {
            *out = logits.row(row)[at] * scales.row(0)[at] + bases.row(0)[at];
        }
        let (reads, rest) = out.split_at_mut(streams);
        reads.iter_mut().for_each(|weight| *weight = math::sigmoid(*weight) + epsilon);
        if let Some((writes, mixing)) = rest.split_at_mut_checked(streams) {
            writes.iter_mut().for_each(|weight| *weight = 2.0 * math::sigmoid(*weight));
            sinkhorn(mixing, streams, iterations, epsilon);
        }
    })
}

/// Turns `[source, target]` logits into `[target, source]` weights whose rows and columns sum to about 1.
fn sinkhorn(matrix: &mut [f32], size: usize, iterations: usize, epsilon: f32) {
    let normalize_rows = |matrix: &mut [f32], epsilon: f32| {
        for row in matrix.chunks_exact_mut(size) {
            let total = row.iter().sum::<f32>() + epsilon;
            row.iter_mut().for_each(|value| *value /= total);
        }
    };
    let transpose = |matrix: &mut [f32]| {
        for row in 0..size {
            (0..row).for_each(|column| matrix.swap(row * size + column, column * size + row));
        }
    };
    for row in matrix.chunks_exact_mut(size) {
        let highest = math::max(row);
        row.iter_mut().for_each(|value| *value = math::exp(*value - highest));
    }
    normalize_rows(matrix, 0.0);
    matrix.iter_mut().for_each(|value| *value += epsilon);
    // The targets are normalized first and last, and the sources in between.
    for _ in 0..(2 * iterations).max(2) - 1 {
        transpose(matrix);
        normalize_rows(matrix, epsilon);
    }
}
