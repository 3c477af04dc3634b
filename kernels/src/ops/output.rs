//! A matmul's epilogue: it deals the tiles to threads, and fuses the bias, a gate or a residual into the
//! store.
//!
//! A gate or a residual gives the same bits here as in an op of its own, and spares a pass over memory.

use super::{matrix::GROUP, tiles::Tiling};
use crate::{
    Result,
    array::{Arguments, View},
    math,
    pool::Pool,
    simd::Simd,
};
use std::ops::Range;

/// This many bytes of activations meet every group of outputs before moving on. They stay in a second-level
/// cache.
const CHUNK_BYTES: usize = 192 << 10;

/// Takes the sums of some rows, `[rows, GROUP]`. Call it for one tile at a time: its stores miss the cache,
/// and then drain behind the next tile.
pub type Deliver<'a> = &'a dyn Fn(&[f32], Range<usize>);
/// Is given some tiles, a group of outputs, and space for `[rows, GROUP]` sums.
type Multiply<'a> = &'a (dyn Fn(Range<usize>, usize, &mut [f32], Deliver) + Sync);

#[derive(Clone, Copy)]
enum Epilogue {
    Plain,
    Add(View<f32>),
    /// The result is the first half of the outputs, activated, times the second half.
    Silu,
    GeluTanh,
}

pub struct Output {
    out: View<f32>,
    bias: Option<View<f32>>,
    epilogue: Epilogue,
}

impl Output {
    /// A task multiplies at most this many tiles.
    pub const MAX_TILES: usize = 16;

    /// Takes a matmul's output and epilogue, and returns x too.
    ///
    /// Arrays: out `[rows, outputs]` (half as wide with a gate), x `[rows, inputs]`, a residual
    /// `[rows, outputs]` if the epilogue is `add`, and optionally a bias `[1, outputs]`. Numbers: optionally
    /// the epilogue, which is 1 for `add`, 2 for `silu` and 3 for `gelu_tanh`.
    pub fn take(arguments: &mut Arguments) -> Result<(Self, View<f32>)> {
        let (out, x) = (arguments.output::<f32>()?, arguments.input::<f32>(None)?);
        let epilogue = match arguments.count().unwrap_or(0) {
            0 => Epilogue::Plain,
            1 => Epilogue::Add(arguments.input(Some(out.width))?),
            2 => Epilogue::Silu,
            3 => Epilogue::GeluTanh,
            other => return Err(format!("there is no finish {other}")),
        };
        let mut output = Self { out, bias: None, epilogue };
        require!(!output.is_gated() || out.width.is_multiple_of(GROUP), "a gate needs whole groups");
        output.bias = arguments.optional(Some(output.outputs()))?;
        Ok((output, x))
    }

    /// Returns the matrix's number of outputs, which with a gate is twice the width of `out`.
    pub fn outputs(&self) -> usize {
        self.out.width * (1 + usize::from(self.is_gated()))
    }

    fn is_gated(&self) -> bool {
        matches!(self.epilogue, Epilogue::Silu | Epilogue::GeluTanh)
    }

    pub fn fill<S: Simd>(
        &self,
        simd: S,
        pool: &mut Pool,
        tiling: Tiling,
        row_floats: usize,
        multiply: Multiply,
    ) {
        let tile_bytes = tiling.rows.div_ceil(tiling.tiles) * row_floats * size_of::<f32>();
        let chunks = tiling.tiles.div_ceil((CHUNK_BYTES / tile_bytes).clamp(8, Self::MAX_TILES));
        let groups = self.out.width.div_ceil(GROUP);
        pool.run(chunks * groups, &|task, scratch| {
            let (chunk, group) = (task / groups, task % groups);
            let tiles = chunk * tiling.tiles / chunks..(chunk + 1) * tiling.tiles / chunks;
            let all = tiling.rows_of(tiles.clone());
            let (sums, gates) = scratch.floats(2 * all.len() * GROUP).split_at_mut(all.len() * GROUP);
            if self.is_gated() {
                multiply(tiles.clone(), group, gates, &|_, _| ());
            }
            multiply(tiles, group + usize::from(self.is_gated()) * groups, sums, &|sums, rows| {
                let gates = &gates[(rows.start - all.start) * GROUP..];
                simd.enter(
                    #[inline(always)]
                    || self.deliver(simd, sums.as_chunks().0, gates.as_chunks().0, rows, group),
                )
            });
        });
    }

    #[inline(always)]
    fn deliver<S: Simd>(
        &self,
        simd: S,
        sums: &[[f32; GROUP]],
        gates: &[[f32; GROUP]],
        rows: Range<usize>,
        group: usize,
    ) {
        let columns = group * GROUP..self.out.width.min((group + 1) * GROUP);
        for ((row, &sums), &gates) in rows.zip(sums).zip(gates) {
            // This thread's next task is usually the next group.
            for at in (columns.end..self.out.width.min(columns.end + GROUP)).step_by(16) {
                simd.prefetch_to_write(self.out.row_ptr(row).wrapping_add(at).cast());
                if let Epilogue::Add(residual) = &self.epilogue {
                    simd.prefetch_far(residual.row_ptr(row).wrapping_add(at).cast());
                }
            }
            let mut values = self.biased(sums, columns.start + self.outputs() - self.out.width);
            match &self.epilogue {
                Epilogue::Plain => {}
                Epilogue::Add(residual) => add(&mut values, &residual.row(row)[columns.start..]),
                Epilogue::Silu => gate(&mut values, self.biased(gates, columns.start), math::silu),
                Epilogue::GeluTanh => gate(&mut values, self.biased(gates, columns.start), math::gelu_tanh),
            }
            // SAFETY: `fill` gave these rows and columns to this task alone.
            let out = unsafe { self.out.part_mut(row, columns.clone()) };
            match out.first_chunk_mut() {
                Some(whole) => *whole = values,
                None => out.copy_from_slice(&values[..columns.len()]),
            }
        }
    }

    #[inline(always)]
    fn biased(&self, mut sums: [f32; GROUP], first: usize) -> [f32; GROUP] {
        if let Some(bias) = &self.bias {
            add(&mut sums, &bias.row(0)[first..]);
        }
        sums
    }
}

#[inline(always)]
fn add(values: &mut [f32; GROUP], others: &[f32]) {
    match others.first_chunk::<GROUP>() {
        Some(whole) => values.iter_mut().zip(whole).for_each(|(value, other)| *value += other),
        None => values.iter_mut().zip(others).for_each(|(value, other)| *value += other),
    }
}

#[inline(always)]
fn gate(values: &mut [f32; GROUP], gates: [f32; GROUP], function: impl Fn(f32) -> f32) {
    for at in 0..GROUP {
        values[at] *= function(gates[at]);
    }
}
