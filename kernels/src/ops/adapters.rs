//! LoRA adapters, many in one step. `shardline.graph.adapter_parts` gives the layout and the formula.
//!
//! Rows with the same adapter share a pass over its weights. Each row has sums of its own, added in a fixed
//! order, so its bits do not depend on the others.

use super::{Op, rowwise::each_row};
use crate::{
    Result,
    array::{Arguments, View},
    element::{Element, Scalar},
    simd::Simd,
};
use std::ops::Range;

const RECORD_FIELDS: usize = 7;
const TILE_ROWS: usize = 4;
/// So many rows of `A` meet a tile at once.
const TILE_RANKS: usize = 2;
/// So many vectors of outputs are held while the rows of `B` go by.
const TILE_VECTORS: usize = 2;
const LINE_BYTES: usize = 64;

/// One record of the directory, whose arrays are known to lie within the slot.
#[derive(Clone)]
struct Part<'a, E> {
    /// A matmul's outputs, or an embedding's tokens.
    changed: Range<usize>,
    /// `None` if the part replaces the base's weights.
    rank: Option<usize>,
    a: &'a [E],
    b: &'a [E],
    gain: Option<&'a [E]>,
    offset: Option<&'a [E]>,
}

enum Input {
    Activations(View<f32>),
    Tokens(View<i32>),
}

struct Adapt<S, E> {
    simd: S,
    pool: View<E>,
    directory: View<i32>,
    out: View<f32>,
    input: Input,
    site: usize,
}

/// Arrays: the pool `[slots, elements]` in the model's type, the directory `[slots + 1, any]` of `i32`, out
/// `[rows, width]`, slots `[rows, 1]`, x `[rows, inputs]` or token ids `[rows, 1]` of `i32`, and optionally y
/// `[rows, width]`. Numbers: the site, and what stands for y if that is absent.
pub fn adapt<S: Simd, E: Element>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let (pool, directory) = (arguments.table::<E>(None)?, arguments.table::<i32>(None)?);
    let (out, slots) = (arguments.output::<f32>()?, arguments.input::<f32>(Some(1))?);
    let input = match arguments.next_dtype() == Some(i32::CODE) {
        true => Input::Tokens(arguments.input(Some(1))?),
        false => Input::Activations(arguments.input(None)?),
    };
    let y = arguments.next_dtype().map(|_| arguments.input::<f32>(Some(out.width))).transpose()?;
    let (site, blank) = (arguments.count()?, arguments.number()? as f32);
    require!(directory.rows == pool.rows + 1 && site + 1 < directory.width, "the directory lacks the site");
    let op = Adapt { simd: simd.plain(), pool, directory, out, input, site };
    Ok(Box::new(move |machine, rows| {
        each_row(op.simd, machine, out, rows, |row, out| match &y {
            Some(y) => out.copy_from_slice(y.row(row)),
            None => out.fill(blank),
        });
        let slot_of = |row: &usize| slots.row(*row)[0] as usize;
        let mut adapted: Vec<_> = (0..rows).filter(|row| slot_of(row) > 0).collect();
        adapted.sort_by_key(slot_of);
        let mut tasks = Vec::new();
        for rows in adapted.chunk_by(|a, b| slot_of(a) == slot_of(b)) {
            for part in op.parts(slot_of(&rows[0]))? {
                tasks.extend(rows.chunks(TILE_ROWS).map(|tile| (part.clone(), tile)));
            }
        }
        machine.pool.run(tasks.len(), &|task, scratch| {
            let (part, rows) = &tasks[task];
            let sums = scratch.floats(TILE_ROWS * part.rank.unwrap_or(part.changed.len()).max(1));
            match (&op.input, rows) {
                (Input::Tokens(ids), _) => {
                    rows.iter().for_each(|&row| op.embed(part, row, ids.row(row)[0], sums))
                }
                (Input::Activations(x), &&[a]) => op.multiply(part, [a], x, sums),
                (Input::Activations(x), &&[a, b]) => op.multiply(part, [a, b], x, sums),
                (Input::Activations(x), &&[a, b, c]) => op.multiply(part, [a, b, c], x, sums),
                (Input::Activations(x), rows) => {
                    op.multiply(part, [rows[0], rows[1], rows[2], rows[3]], x, sums)
                }
            }
        });
        Ok(())
    }))
}

impl<S: Simd, E: Element> Adapt<S, E> {
    /// The parts come in the order of what they change, and no two change the same.
    fn parts(&self, slot: usize) -> Result<Vec<Part<'_, E>>> {
        const BROKEN: &str = "an adapter's record lies outside its slot";
        require!(slot <= self.pool.rows, "slot {slot} is past the {} there are", self.pool.rows);
        let (directory, weights) = (self.directory.row(slot), self.pool.row(slot - 1));
        let records = directory.get(directory[self.site] as usize..directory[self.site + 1] as usize);
        let (mut parts, mut done) = (Vec::new(), 0);
        for &[first, count, rank, a, b, gain, offset] in records.ok_or(BROKEN)?.as_chunks::<RECORD_FIELDS>().0
        {
            let (first, count) = (first as u32 as usize, count as u32 as usize);
            let rank = usize::try_from(rank).ok();
            let (a_len, width, end) = match &self.input {
                Input::Activations(x) => (rank.unwrap_or(count) * x.width, count, self.out.width),
                Input::Tokens(_) => (count * rank.unwrap_or(self.out.width), self.out.width, usize::MAX),
            };
            require!(
                done <= first && first + count <= end,
                "an adapter's parts overlap, or pass the outputs"
            );
            done = first + count;
            let array = |start: i32, len: usize| match usize::try_from(start) {
                Ok(start) => weights.get(start..start + len).map(Some).ok_or(BROKEN),
                Err(_) => Ok(None),
            };
            let needed = |start, len| if len == 0 { Ok(&[][..]) } else { array(start, len)?.ok_or(BROKEN) };
            let (a, b) = (needed(a, a_len)?, needed(b, rank.unwrap_or(0) * width)?);
            let (gain, offset) = (array(gain, width)?, array(offset, width)?);
            parts.push(Part { changed: first..done, rank, a, b, gain, offset });
        }
        Ok(parts)
    }

    fn embed(&self, part: &Part<E>, row: usize, token: i32, sums: &mut [f32]) {
        let token = token as usize;
        if !part.changed.contains(&token) {
            return;
        }
        // SAFETY: parts do not share tokens, so this task alone has the row.
        let out = unsafe { self.out.row_mut(row) };
        let width = part.rank.unwrap_or(out.len());
        let own = &part.a[(token - part.changed.start) * width..][..width];
        match part.rank {
            None => out.iter_mut().zip(own).for_each(|(out, value)| *out = value.widen()),
            Some(rank) => {
                sums.iter_mut().zip(own).for_each(|(sum, value)| *sum = value.widen());
                self.simd.enter(
                    #[inline(always)]
                    || self.expand(part, [out], &sums[..rank]),
                );
            }
        }
    }

    fn multiply<const ROWS: usize>(
        &self,
        part: &Part<E>,
        rows: [usize; ROWS],
        x: &View<f32>,
        sums: &mut [f32],
    ) {
        let sums = &mut sums[..ROWS * part.rank.unwrap_or(part.changed.len())];
        // SAFETY: parts do not share outputs, nor tiles rows.
        let outs = rows.map(|row| unsafe { self.out.part_mut(row, part.changed.clone()) });
        self.simd.enter(
            #[inline(always)]
            || {
                self.shrink(part, rows.map(|row| x.row(row)), sums);
                if part.rank.is_some() {
                    return self.expand(part, outs, sums);
                }
                for (row, out) in outs.into_iter().enumerate() {
                    for (column, out) in out.iter_mut().enumerate() {
                        let offset = part.offset.map_or(0.0, |offset| offset[column].widen());
                        *out = sums[column * ROWS + row] + offset;
                    }
                }
            },
        );
    }

    /// Fills `sums`, `[rows of A, ROWS]`, with the dot products.
    #[inline(always)]
    fn shrink<const ROWS: usize>(&self, part: &Part<E>, x: [&[f32]; ROWS], sums: &mut [f32]) {
        let (simd, inputs, ranks) = (self.simd, x[0].len(), sums.len() / ROWS);
        let whole = inputs - inputs % S::LANES;
        for first in (0..ranks).step_by(TILE_RANKS) {
            // Past the last row of A, a tile repeats it.
            let a: [_; TILE_RANKS] =
                std::array::from_fn(|at| &part.a[(first + at).min(ranks - 1) * inputs..][..inputs]);
            let mut lanes = [[simd.splat(0.0); ROWS]; TILE_RANKS];
            for at in (0..whole).step_by(S::LANES) {
                for rank in 0..TILE_RANKS {
                    // B follows A, so the last rows of A fetch its first.
                    simd.prefetch_far(a[rank].as_ptr().wrapping_add(2 * TILE_RANKS * inputs + at).cast());
                    // SAFETY: all these rows have `inputs` elements.
                    let weights = unsafe { E::load(simd, a[rank].as_ptr().add(at)) };
                    for row in 0..ROWS {
                        // SAFETY: as above.
                        let x = unsafe { simd.load(x[row].as_ptr().add(at)) };
                        lanes[rank][row] = simd.mul_add(weights, x, lanes[rank][row]);
                    }
                }
            }
            for rank in 0..TILE_RANKS.min(ranks - first) {
                for row in 0..ROWS {
                    let sum = simd.fold(
                        lanes[rank][row],
                        #[inline(always)]
                        |a, b| simd.add(a, b),
                    );
                    let rest = (whole..inputs).map(|at| a[rank][at].widen() * x[row][at]);
                    sums[(first + rank) * ROWS + row] = rest.fold(sum, |sum, product| sum + product);
                }
            }
        }
    }

    /// Applies the gain, and adds `sums`, `[rank, ROWS]`, times B, and the offset.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds are what keeps the sums in registers")]
    fn expand<const ROWS: usize>(&self, part: &Part<E>, mut outs: [&mut [f32]; ROWS], sums: &[f32]) {
        let (simd, width, sums) = (self.simd, outs[0].len(), sums.as_chunks::<ROWS>().0);
        for out in &mut outs {
            if let Some(gain) = part.gain {
                out.iter_mut().zip(gain).for_each(|(out, gain)| *out += *out * gain.widen());
            }
            if let Some(offset) = part.offset {
                out.iter_mut().zip(offset).for_each(|(out, offset)| *out += offset.widen());
            }
        }
        let step = TILE_VECTORS * S::LANES;
        let whole = width - width % step;
        for first in (0..whole).step_by(step) {
            let mut lanes = [[simd.splat(0.0); ROWS]; TILE_VECTORS];
            for (rank, sums) in sums.iter().enumerate() {
                let b = &part.b[rank * width + first..][..step];
                simd.prefetch_far(b.as_ptr().wrapping_byte_add(8 * LINE_BYTES).cast());
                for vector in 0..TILE_VECTORS {
                    // SAFETY: `b` was just cut to hold these vectors.
                    let weights = unsafe { E::load(simd, b.as_ptr().add(vector * S::LANES)) };
                    for row in 0..ROWS {
                        lanes[vector][row] = simd.mul_add(weights, simd.splat(sums[row]), lanes[vector][row]);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..TILE_VECTORS {
                    let out = outs[row][first + vector * S::LANES..][..S::LANES].as_mut_ptr();
                    // SAFETY: `out` was just cut to hold a vector.
                    unsafe { simd.store(out, simd.add(simd.load(out), lanes[vector][row])) };
                }
            }
        }
        for (row, out) in outs.into_iter().enumerate() {
            for column in whole..width {
                let products = sums
                    .iter()
                    .enumerate()
                    .map(|(rank, sums)| part.b[rank * width + column].widen() * sums[row]);
                out[column] += products.sum::<f32>();
            }
        }
    }
}
