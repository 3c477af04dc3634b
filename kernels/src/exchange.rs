//! All-reduce and all-gather for tensor parallelism between the shards of one host, through shared memory.
//!
//! In each round every rank writes its local array, all wait at a barrier, and every rank reads the whole.
//! Rounds use two areas in turn: a rank can be one round ahead of another, but never two.

use crate::{
    Result,
    array::View,
    machine::WAITING,
    simd::Simd,
    wait::{Counter, poll_briefly},
};
use std::{slice, sync::atomic::Ordering::Relaxed};

const HEADER_BYTES: usize = 4096;
const FLOATS_PER_RANK: usize = 1 << 18;

pub struct Exchange {
    memory: *mut u8,
    rank: usize,
    ranks: usize,
    /// Shards outnumber cores, so waiting awake would only delay the rank we wait for.
    crowded: bool,
    rounds: u32,
}

impl Exchange {
    pub fn bytes(ranks: usize) -> usize {
        HEADER_BYTES + 2 * ranks * FLOATS_PER_RANK * size_of::<f32>()
    }

    /// # Safety
    /// `memory` must be `bytes` long, start out as zeros, outlive the result, and be used only by one
    /// exchange for each rank, all of which run the same collectives in the same order.
    pub unsafe fn new(
        memory: *mut u8,
        bytes: usize,
        rank: usize,
        ranks: usize,
        crowded: bool,
    ) -> Result<Self> {
        require!(rank < ranks, "rank {rank} is not one of {ranks}");
        require!(bytes >= Self::bytes(ranks), "{bytes} bytes of shared memory are too few for {ranks} ranks");
        require!(!memory.is_null() && memory.cast::<Counter>().is_aligned(), "shared memory is misaligned");
        Ok(Self { memory, rank, ranks, crowded, rounds: 0 })
    }

    /// Adds up the ranks' `local` arrays, `[rows, width]`, in rank order, so that every rank gets the same
    /// bits. A `residual` is added last, as an op of its own would add it.
    pub fn all_reduce<S: Simd>(
        &mut self,
        simd: S,
        total: View<f32>,
        local: View<f32>,
        residual: Option<View<f32>>,
        rows: usize,
    ) -> Result<()> {
        let width = local.width;
        require!(width <= FLOATS_PER_RANK, "rows of {width} are too wide to sum");
        let rows_per_round = FLOATS_PER_RANK / width;
        for first in (0..rows).step_by(rows_per_round) {
            let batch = first..rows.min(first + rows_per_round);
            let area = self.area();
            let place =
                |rank: usize, row: usize| area.wrapping_add(rank * FLOATS_PER_RANK + (row - first) * width);
            for row in batch.clone() {
                // SAFETY: this lies in this rank's share of the area, which nobody reads before the barrier.
                unsafe { slice::from_raw_parts_mut(place(self.rank, row), width) }
                    .copy_from_slice(local.row(row));
            }
            self.barrier();
            let part = |rank: usize, row: usize| {
                if rank == self.rank {
                    return local.row(row);
                }
                // SAFETY: all ranks have written this area, and none writes it before the next barrier.
                unsafe { slice::from_raw_parts(place(rank, row), width) }
            };
            simd.enter(
                #[inline(always)]
                || {
                    for row in batch {
                        let parts = (0..self.ranks).map(|rank| part(rank, row));
                        // SAFETY: this thread alone writes `total`, which overlaps no input.
                        sum(
                            unsafe { total.row_mut(row) },
                            parts.chain(residual.as_ref().map(|x| x.row(row))),
                        );
                    }
                },
            );
        }
        Ok(())
    }

    /// Lays the ranks' `local` arrays side by side in `whole`. This rank's starts at column `start`.
    pub fn all_gather(
        &mut self,
        whole: View<f32>,
        local: View<f32>,
        start: usize,
        rows: usize,
    ) -> Result<()> {
        let width = whole.width;
        require!(start + local.width <= width, "a part lies outside the whole");
        require!(width <= self.ranks * FLOATS_PER_RANK, "rows of {width} are too wide to gather");
        let rows_per_round = self.ranks * FLOATS_PER_RANK / width;
        for first in (0..rows).step_by(rows_per_round) {
            let batch = first..rows.min(first + rows_per_round);
            let area = self.area();
            let place = |row: usize| area.wrapping_add((row - first) * width);
            for row in batch.clone() {
                // SAFETY: these are this rank's columns of the area, which nobody reads before the barrier.
                unsafe { slice::from_raw_parts_mut(place(row).add(start), local.width) }
                    .copy_from_slice(local.row(row));
            }
            self.barrier();
            for row in batch {
                // SAFETY: as in `all_reduce`.
                unsafe { whole.row_mut(row).copy_from_slice(slice::from_raw_parts(place(row), width)) };
            }
        }
        Ok(())
    }

    /// Returns the start of the coming round's `ranks * FLOATS_PER_RANK` floats.
    fn area(&self) -> *mut f32 {
        let first = self.memory.wrapping_add(HEADER_BYTES).cast::<f32>();
        first.wrapping_add(self.rounds as usize % 2 * self.ranks * FLOATS_PER_RANK)
    }

    fn barrier(&mut self) {
        // SAFETY: the memory starts with space for an aligned counter, and zeros are a valid one.
        let arrivals = unsafe { &*self.memory.cast::<Counter>() };
        self.rounds = self.rounds.wrapping_add(1);
        let goal = self.rounds.wrapping_mul(self.ranks as u32);
        let reached = |count: u32| count.wrapping_sub(goal) as i32 >= 0;
        if reached(arrivals.advance()) {
            return arrivals.wake_sleepers();
        }
        WAITING.store(true, Relaxed);
        if self.crowded || !poll_briefly(|| reached(arrivals.get())) {
            arrivals.sleep_until(reached);
        }
        WAITING.store(false, Relaxed);
    }
}

/// Adds the `terms` from first to last. The first three share one pass, so that their reads overlap.
#[inline(always)]
fn sum<'a>(total: &mut [f32], mut terms: impl Iterator<Item = &'a [f32]>) {
    match (terms.next(), terms.next(), terms.next()) {
        (Some(a), Some(b), Some(c)) => {
            total.iter_mut().zip(a).zip(b).zip(c).for_each(|(((total, a), b), c)| *total = a + b + c);
        }
        (Some(a), Some(b), None) => total.iter_mut().zip(a).zip(b).for_each(|((total, a), b)| *total = a + b),
        (Some(a), None, _) => total.copy_from_slice(a),
        (None, ..) => total.fill(0.0),
    }
    for term in terms {
        total.iter_mut().zip(term).for_each(|(total, term)| *total += term);
    }
}
