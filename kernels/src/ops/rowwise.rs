//! Ops that treat each row by itself: RMSNorm, LayerNorm, activations, RoPE, sums and copies.

use super::{Op, check_indexes};
use crate::{
    Result,
    array::{Arguments, View},
    machine::Machine,
    math::{sigmoid, sum_of},
    simd::Simd,
};

/// Less work than this is not worth handing to another thread.
const FLOATS_PER_TASK: usize = 4096;

/// Calls `work` for each of `rows` rows of about `width` floats, compiled for the instruction set.
#[inline(always)]
pub fn spread<S: Simd>(
    simd: S,
    machine: &mut Machine,
    rows: usize,
    width: usize,
    work: impl Fn(usize) + Sync,
) {
    let rows_per_task = FLOATS_PER_TASK.div_ceil(width);
    machine.pool.run(rows.div_ceil(rows_per_task), &|task, _| {
        simd.enter(
            #[inline(always)]
            || {
                for row in task * rows_per_task..rows.min((task + 1) * rows_per_task) {
                    work(row);
                }
            },
        )
    });
}

/// Calls `fill` for each of the first `rows` rows of `out`, which must be an op's own output.
#[inline(always)]
pub fn each_row<S: Simd>(
    simd: S,
    machine: &mut Machine,
    out: View<f32>,
    rows: usize,
    fill: impl Fn(usize, &mut [f32]) + Sync,
) {
    spread(
        simd,
        machine,
        rows,
        out.width,
        #[inline(always)]
        // SAFETY: one task alone has this row, and an output overlaps no input.
        |row| fill(row, unsafe { out.row_mut(row) }),
    );
}

/// Builds an op that fills each row of `$out` with `$body`, compiled for the instruction set.
macro_rules! row_op {
    ($simd:ident, |$row:ident, $out:ident| $body:expr) => {
        row_op!($simd, |_rows| Ok::<(), String>(()), |$row, $out| $body)
    };
    ($simd:ident, |$rows:ident| $check:expr, |$row:ident, $out:ident| $body:expr) => {
        Ok(Box::new(move |machine, $rows| {
            $check?;
            each_row(
                $simd,
                machine,
                $out,
                $rows,
                #[inline(always)]
                |$row, $out| $body,
            );
            Ok(())
        }))
    };
}

pub(super) use row_op;

/// Arrays: out, a and b, all `[rows, width]`.
pub fn add<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let out = arguments.output()?;
    let (a, b) = (arguments.input::<f32>(Some(out.width))?, arguments.input::<f32>(Some(out.width))?);
    row_op!(simd, |row, out| for ((out, a), b) in out.iter_mut().zip(a.row(row)).zip(b.row(row)) {
        *out = a + b;
    })
}

/// Multiplies `x` by a number, and by a factor for each column if they are given.
///
/// Arrays: out and x `[rows, width]`, and optionally the factors `[1, width]`. Numbers: the number.
pub fn scale<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let out = arguments.output()?;
    let (x, factors) =
        (arguments.input::<f32>(Some(out.width))?, arguments.optional::<f32>(Some(out.width))?);
    let number = arguments.number()? as f32;
    row_op!(simd, |row, out| {
        out.iter_mut().zip(x.row(row)).for_each(|(out, x)| *out = x * number);
        if let Some(factors) = &factors {
            out.iter_mut().zip(factors.row(0)).for_each(|(out, factor)| *out *= factor);
        }
    })
}

/// Multiplies each row by `1 + growth × ln(1 + (position + shift) / period)`, where the quotient is whole.
///
/// Arrays: out and x `[rows, width]`, positions `[rows, 1]` of `i32`. Numbers: growth, period and shift.
pub fn scale_by_position<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let out = arguments.output()?;
    let (x, positions) = (arguments.input::<f32>(Some(out.width))?, arguments.input::<i32>(Some(1))?);
    let (growth, period, shift) = (arguments.number()? as f32, arguments.count()?, arguments.count()?);
    require!(period > 0, "the period is 0");
    row_op!(simd, |row, out| {
        let periods = (positions.row(row)[0] as u32 as usize + shift) / period;
        let factor = 1.0 + growth * (periods as f32).ln_1p();
        out.iter_mut().zip(x.row(row)).for_each(|(out, x)| *out = x * factor);
    })
}

/// Applies RMSNorm to each head, or to the whole row if the weight is that wide.
///
/// Arrays: out and x `[rows, heads × head_dim]`, weight `[1, head_dim]`. Numbers: epsilon.
pub fn rms_norm<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let out = arguments.output()?;
    let (x, weight) = (arguments.input::<f32>(Some(out.width))?, arguments.table::<f32>(None)?);
    require!(out.width.is_multiple_of(weight.width), "the weight does not fit the heads");
    let epsilon = arguments.number()? as f32;
    row_op!(simd, |row, out| {
        for (out, x) in out.chunks_exact_mut(weight.width).zip(x.row(row).chunks_exact(weight.width)) {
            let scale = 1.0 / (sum_of(x, |x| x * x) / x.len() as f32 + epsilon).sqrt();
            for ((out, x), weight) in out.iter_mut().zip(x).zip(weight.row(0)) {
                *out = x * scale * weight;
            }
        }
    })
}

/// Arrays: out and x `[rows, width]`, weight and bias `[1, width]`. Numbers: epsilon.
pub fn layer_norm<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let out = arguments.output()?;
    let x = arguments.input::<f32>(Some(out.width))?;
    let (weight, bias) = (arguments.table::<f32>(Some(out.width))?, arguments.table::<f32>(Some(out.width))?);
    let epsilon = arguments.number()? as f32;
    row_op!(simd, |row, out| {
        let x = x.row(row);
        let mean = sum_of(x, |x| x) / x.len() as f32;
        let scale = 1.0 / (sum_of(x, |x| (x - mean) * (x - mean)) / x.len() as f32 + epsilon).sqrt();
        for (((out, x), weight), bias) in out.iter_mut().zip(x).zip(weight.row(0)).zip(bias.row(0)) {
            *out = (x - mean) * scale * weight + bias;
        }
    })
}

/// Computes `function(x)`, times a factor if one is given. A lone column of `x` is broadcast over the factor.
///
/// Arrays: out `[rows, width]`, x `[rows, width]` or `[rows, 1]`, and optionally the factor `[rows, width]`.
pub fn activate<S: Simd>(
    simd: S,
    arguments: &mut Arguments,
    function: impl Fn(f32) -> f32 + Sync + 'static,
) -> Result<Op> {
    let out = arguments.output()?;
    let x = arguments.input::<f32>(None)?;
    let factor = arguments.next_dtype().map(|_| arguments.input::<f32>(Some(out.width))).transpose()?;
    let fits = x.width == out.width || (x.width == 1 && factor.is_some());
    require!(fits, "an array is {} wide, not {}", x.width, out.width);
    row_op!(simd, |row, out| match &factor {
        Some(factor) if x.width == 1 => {
            let gate = function(x.row(row)[0]);
            out.iter_mut().zip(factor.row(row)).for_each(|(out, factor)| *out = gate * factor);
        }
        Some(factor) => {
            for ((out, &x), factor) in out.iter_mut().zip(x.row(row)).zip(factor.row(row)) {
                *out = function(x) * factor;
            }
        }
        None => {
            for (out, &x) in out.iter_mut().zip(x.row(row)) {
                *out = function(x);
            }
        }
    })
}

/// Computes a clamped SwiGLU.
///
/// Arrays: out, x and factor, all `[rows, width]`. Numbers: the slope, the limit and the factor's offset.
pub fn clamped<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let out = arguments.output()?;
    let (x, factor) = (arguments.input::<f32>(Some(out.width))?, arguments.input::<f32>(Some(out.width))?);
    let (slope, limit) = (arguments.number()? as f32, arguments.number()? as f32);
    let offset = arguments.number()? as f32;
    require!((0.0..).contains(&limit), "the limit is {limit}");
    row_op!(simd, |row, out| for ((out, x), factor) in out.iter_mut().zip(x.row(row)).zip(factor.row(row)) {
        let x = x.clamp(f32::NEG_INFINITY, limit);
        *out = x * sigmoid(slope * x) * (factor.clamp(-limit, limit) + offset);
    })
}

/// Applies RoPE, the rotary position embedding: it rotates pairs of each head's dimensions, and copies the
/// others. A row of the table is one position's cosines, then its sines.
///
/// Arrays: out and x `[rows, heads × head_dim]`, positions `[rows, 1]` of `i32`, table
/// `[positions, rotary_dim]`. Numbers: `head_dim`, the first rotated dimension, whether pairs are neighbours
/// (interleaved) rather than `rotary_dim / 2` apart, how many positions earlier the angles are taken, and
/// whether it turns backwards.
pub fn rotate<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let out = arguments.output()?;
    let (x, positions) = (arguments.input::<f32>(Some(out.width))?, arguments.input::<i32>(Some(1))?);
    let table = arguments.table::<f32>(None)?;
    let (head, first, adjacent) = (arguments.count()?, arguments.count()?, arguments.flag()?);
    let (shift, sign) = (arguments.count()?, if arguments.flag()? { -1.0 } else { 1.0 });
    let half = table.width / 2;
    require!(
        table.width == 2 * half && first + table.width <= head && out.width.is_multiple_of(head),
        "the table does not fit the heads"
    );
    row_op!(
        simd,
        |rows| check_indexes("position", (0..rows).map(|row| positions.row(row)[0]), table.rows),
        |row, out| {
            let (cos, sin) = table.row((positions.row(row)[0] as usize).saturating_sub(shift)).split_at(half);
            if table.width < head {
                out.copy_from_slice(x.row(row));
            }
            for (out, x) in out.chunks_exact_mut(head).zip(x.row(row).chunks_exact(head)) {
                let (out, x) = (&mut out[first..][..2 * half], &x[first..][..2 * half]);
                if adjacent {
                    for (i, (out, [low, high])) in
                        out.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0).enumerate()
                    {
                        let sin = sign * sin[i];
                        *out = [low * cos[i] - high * sin, high * cos[i] + low * sin];
                    }
                    continue;
                }
                let ((low_out, high_out), (low, high)) = (out.split_at_mut(half), x.split_at(half));
                // The compiler's own vector loop needs more pairs than a head has.
                let whole = half - half % 16;
                for first in (0..whole).step_by(16) {
                    let lanes = |x: &[f32]| -> [f32; 16] { x[first..].as_chunks().0[0] };
                    let (low, high, cos, sin) = (lanes(low), lanes(high), lanes(cos), lanes(sin));
                    let (mut new_low, mut new_high) = ([0.0; 16], [0.0; 16]);
                    for i in 0..16 {
                        let sin = sign * sin[i];
                        new_low[i] = low[i] * cos[i] - high[i] * sin;
                        new_high[i] = high[i] * cos[i] + low[i] * sin;
                    }
                    low_out[first..][..16].copy_from_slice(&new_low);
                    high_out[first..][..16].copy_from_slice(&new_high);
                }
                for i in whole..half {
                    let sin = sign * sin[i];
                    low_out[i] = low[i] * cos[i] - high[i] * sin;
                    high_out[i] = high[i] * cos[i] + low[i] * sin;
                }
            }
        }
    )
}

/// Holds each value between two bounds.
///
/// Arrays: out and x `[rows, width]`, the bounds `[1, 2]`.
pub fn clamp<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let out = arguments.output()?;
    let (x, bounds) = (arguments.input::<f32>(Some(out.width))?, arguments.table::<f32>(Some(2))?);
    row_op!(simd, |row, out| {
        let (low, high) = (bounds.row(0)[0], bounds.row(0)[1]);
        out.iter_mut().zip(x.row(row)).for_each(|(out, x)| *out = x.max(low).min(high));
    })
}

/// Copies the chosen rows, such as those whose logits are wanted.
///
/// Arrays: out `[rows, width]`, x `[any, width]`, the indexes `[rows, 1]` of `i32`.
pub fn select_rows<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let out = arguments.output()?;
    let (x, chosen) = (arguments.table::<f32>(Some(out.width))?, arguments.input::<i32>(Some(1))?);
    row_op!(simd, |rows| check_indexes("row", (0..rows).map(|row| chosen.row(row)[0]), x.rows), |row, out| {
        out.copy_from_slice(x.row(chosen.row(row)[0] as usize))
    })
}
