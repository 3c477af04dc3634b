//! Loops that do nothing but read or multiply, for measuring a machine's limits.

use crate::{Result, array::Arguments, ops::Op, pool::Pool, simd::Simd};
use std::hint::black_box;

/// Reads `memory`, in four streams a thread, which is faster than one.
pub fn read<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    const STREAMS: usize = 4;
    let memory = arguments.input::<f32>(None)?;
    require!(memory.width.is_multiple_of(STREAMS * 16), "rows must be whole cache lines for each stream");
    Ok(Box::new(move |machine, rows| {
        machine.pool.run(rows, &|row, _| {
            simd.enter(
                #[inline(always)]
                || {
                    let (row, length) = (memory.row(row), memory.width / STREAMS);
                    let mut sums = [simd.splat(0.0); STREAMS];
                    for line in (0..length).step_by(16) {
                        for (stream, sum) in sums.iter_mut().enumerate() {
                            let at = &row[stream * length + line..][..16];
                            simd.prefetch(at.as_ptr().wrapping_add(256).cast());
                            // SAFETY: `at` holds 16 floats, and no vector is wider.
                            *sum = simd.mul_add(unsafe { simd.load(at.as_ptr()) }, simd.splat(0.5), *sum);
                        }
                    }
                    black_box(sums);
                },
            )
        });
        Ok(())
    }))
}

/// Runs the instruction that matmuls of bf16 or of `bytes` are made of, and returns the operations done.
pub fn spend_flops<S: Simd>(simd: S, pool: &mut Pool, bytes: bool) -> u64 {
    let tasks = 16 * pool.threads();
    #[cfg(target_arch = "x86_64")]
    if let Some(amx) = simd.amx().filter(|_| bytes) {
        pool.run(tasks, &|_, _| {
            let tiles = amx.configure(16, 64);
            (0..ROUNDS / 4).for_each(|_| tiles.repeat());
        });
        return (tasks * ROUNDS / 4 * 2 * 16 * 16 * 64 * 2) as u64;
    }
    pool.run(tasks, &|_, _| match (bytes, simd.has_vnni()) {
        (true, true) => simd.enter_vnni(
            #[inline(always)]
            || {
                repeat(
                    simd,
                    #[inline(always)]
                    // SAFETY: the CPU has VNNI.
                    |a, b, sum| unsafe { simd.dot_vnni(a, b, sum) },
                )
            },
        ),
        (true, false) => simd.enter(
            #[inline(always)]
            || {
                repeat(
                    simd,
                    #[inline(always)]
                    |a, b, sum| simd.dot_nibbles(sum, a, b),
                )
            },
        ),
        _ if S::PAIR_DOT => simd.enter(
            #[inline(always)]
            || {
                repeat(
                    simd,
                    #[inline(always)]
                    |a, b, sum| simd.dot_pairs(a, b, sum),
                )
            },
        ),
        _ => simd.enter(
            #[inline(always)]
            || {
                repeat(
                    simd,
                    #[inline(always)]
                    |a, b, sum| simd.mul_add(a, sum, b),
                )
            },
        ),
    });
    let products = if bytes { 4 } else { 1 + usize::from(S::PAIR_DOT) };
    (tasks * ROUNDS * CHAINS * S::LANES * 2 * products) as u64
}

const CHAINS: usize = 12;
const ROUNDS: usize = 200_000;

#[inline(always)]
fn repeat<S: Simd>(simd: S, step: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector) {
    let (a, b) = black_box((simd.splat(1e-3), simd.splat(1e-3)));
    let mut sums = black_box([simd.splat(1.0); CHAINS]);
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = step(a, b, *sum);
        }
    }
    black_box(sums);
}
