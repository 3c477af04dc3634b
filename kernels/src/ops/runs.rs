//! Ops over runs of columns, such as the groups of a norm. A shard may hold only a part of a run.
//!
//! Both take two numbers first: the length of a run, and which column of the whole row is the first here.

use super::{
    Op,
    rowwise::{each_row, row_op},
};
use crate::{Result, array::Arguments, simd::Simd};
use std::ops::Range;

#[derive(Clone, Copy)]
struct Runs {
    length: usize,
    first: usize,
    width: usize,
}

impl Runs {
    fn take(arguments: &mut Arguments, width: usize, runs: usize) -> Result<Self> {
        let (length, first) = (arguments.count()?, arguments.count()?);
        require!(first + width <= runs * length, "{runs} runs of {length} do not hold these columns");
        Ok(Self { length, first, width })
    }

    /// Gives a run's local columns, which may be none.
    #[inline(always)]
    fn columns(self, run: usize) -> Range<usize> {
        let local = |run: usize| (run * self.length).saturating_sub(self.first).min(self.width);
        local(run)..local(run + 1)
    }
}

/// Arrays: out `[rows, runs]`, a and b `[rows, width]`.
pub fn dot_runs<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let (out, a) = (arguments.output()?, arguments.input::<f32>(None)?);
    let (b, runs) = (arguments.input::<f32>(Some(a.width))?, Runs::take(arguments, a.width, out.width)?);
    row_op!(simd, |row, out| for (run, out) in out.iter_mut().enumerate() {
        let mut strands = [0.0; 16];
        let (a, b) = (&a.row(row)[runs.columns(run)], &b.row(row)[runs.columns(run)]);
        for (a, b) in a.chunks(strands.len()).zip(b.chunks(strands.len())) {
            strands.iter_mut().zip(a.iter().zip(b)).for_each(|(strand, (a, b))| *strand += a * b);
        }
        *out = strands.iter().sum();
    })
}

/// Applies RMSNorm to each run, given its sum of squares.
///
/// Arrays: out and x `[rows, width]`, the sums `[rows, runs]`, weight `[1, width]`. A third number: epsilon.
pub fn norm_runs<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let out = arguments.output()?;
    let (x, squares) = (arguments.input::<f32>(Some(out.width))?, arguments.input::<f32>(None)?);
    let weight = arguments.table::<f32>(Some(out.width))?;
    let (runs, epsilon) = (Runs::take(arguments, out.width, squares.width)?, arguments.number()? as f32);
    row_op!(simd, |row, out| for (run, sum) in squares.row(row).iter().enumerate() {
        let (columns, scale) = (runs.columns(run), 1.0 / (sum / runs.length as f32 + epsilon).sqrt());
        let weighted = x.row(row)[columns.clone()].iter().zip(&weight.row(0)[columns.clone()]);
        out[columns].iter_mut().zip(weighted).for_each(|(out, (x, weight))| *out = x * scale * weight);
    })
}
