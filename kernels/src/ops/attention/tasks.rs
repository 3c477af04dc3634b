//! How attention is shared among threads.
//!
//! As in flash-decoding, the keys are cut into partitions. Each has a softmax of its own, and these are merged
//! in order. The cuts lie at fixed positions, so it changes no bit whether one thread takes them all.

use super::{
    Attention, BLOCK_TOKENS, TILE_ROWS,
    matmuls::{AHEAD, History},
    scoring::Softmax,
};
use crate::{
    element::Scalar,
    ops::spans::Span,
    pool::{Pool, Scratch},
    simd::Simd,
};
use std::{ops::Range, sync::OnceLock};

pub const PARTITION_TOKENS: usize = 1024;
/// A task is split if it is more than one in so many parts of a thread's share.
const TASKS_PER_THREAD: usize = 8;
/// The results that wait to be merged take at most 4 MiB.
const MAX_WAITING_FLOATS: usize = 1 << 20;

/// A task is some of the queries that one span puts to one KV head, counted by token and then by head.
#[derive(Clone)]
pub struct Task<'a> {
    pub span: &'a Span<'a>,
    pub kv_head: usize,
    pub queries: Range<usize>,
    /// It attends to no position outside these. They are all of the span's, or one partition.
    pub keys: Range<usize>,
}

/// Takes one partition's result for one of a task's queries: its row, its softmax and its weighted values.
pub type Deliver<'a> = &'a mut dyn FnMut(usize, Softmax, &[f32]);
/// Computes a task's partitions in order, given what to prefetch.
pub type Compute<'a, E> = dyn Fn(&Task, &[*const E], &mut Scratch, Deliver) + Sync + 'a;
/// Turns one query's weighted values into its output, given the sum of the weights.
pub type Finish<'a> = dyn Fn(&mut [f32], f32) + Sync + 'a;

fn partitions(Range { start, end }: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    (start / PARTITION_TOKENS..end.div_ceil(PARTITION_TOKENS))
        .map(move |index| start.max(index * PARTITION_TOKENS)..end.min((index + 1) * PARTITION_TOKENS))
        .filter(|partition| !partition.is_empty())
}

impl<S: Simd, E: Scalar> Attention<S, E> {
    pub(super) fn attend(&self, pool: &mut Pool, spans: &[Span], compute: &Compute<E>, finish: &Finish) {
        let (mut tasks, long) = self.tasks(spans, pool.threads());
        // Each long task gives way to one for each of its partitions, and these come last.
        let whole = tasks.len();
        let mut places = Vec::new();
        for task in &long {
            let first = tasks.len() - whole;
            tasks.extend(partitions(task.keys.clone()).map(|keys| Task { keys, ..task.clone() }));
            places.push(first..tasks.len() - whole);
        }
        let waiting: Vec<_> = tasks[whole..].iter().map(|_| OnceLock::new()).collect();
        pool.run(tasks.len(), &|index, scratch| {
            let task = &tasks[index];
            let stream = self.stream(task, tasks.get(index + 1));
            if index < whole {
                return self.merge(task, finish, |deliver| compute(task, &stream, scratch, deliver));
            }
            waiting[index - whole].get_or_init(|| {
                let mut results = Vec::with_capacity(task.queries.len());
                compute(task, &stream, scratch, &mut |row, softmax, sums| {
                    results.push((row, softmax, sums.to_vec()));
                });
                results
            });
        });
        pool.run(long.len(), &|index, _| {
            let results = waiting[places[index].clone()].iter().filter_map(OnceLock::get).flatten();
            self.merge(&long[index], finish, |deliver| {
                results.for_each(|(row, softmax, sums)| deliver(*row, *softmax, sums));
            });
        });
    }

    /// Returns the tasks that one thread takes whole, and those so long that they would leave others idle.
    fn tasks<'a>(&self, spans: &'a [Span], threads: usize) -> (Vec<Task<'a>>, Vec<Task<'a>>) {
        let mut tasks = Vec::new();
        for span in spans {
            let keys = self.scoring.first_visible(span)..span.positions.end;
            for kv_head in 0..self.shape.kv_heads {
                let count = span.positions.len() * self.shape.heads_of(kv_head).len();
                let tiles = (0..count).step_by(TILE_ROWS).map(|first| first..count.min(first + TILE_ROWS));
                tasks.extend(tiles.map(|queries| Task { span, kv_head, queries, keys: keys.clone() }));
            }
        }
        let share = tasks.iter().map(|task| task.keys.len()).sum::<usize>() / threads;
        let longest = PARTITION_TOKENS.max(share / TASKS_PER_THREAD);
        let mut floats = 0;
        let is_long = |task: &mut Task| {
            if threads == 1 || task.keys.len() <= longest {
                return false;
            }
            floats += partitions(task.keys.clone()).count() * task.queries.len() * self.shape.padded_dim;
            floats <= MAX_WAITING_FLOATS
        };
        let long = tasks.extract_if(.., is_long).collect();
        (tasks, long)
    }

    /// Writes a task's outputs from the results that `partitions` delivers.
    fn merge(&self, task: &Task, finish: &Finish, partitions: impl FnOnce(Deliver)) {
        let value_dim = self.shape.value_dim;
        let mut rows: [(Softmax, &mut [f32]); TILE_ROWS] = Default::default();
        let rows = &mut rows[..task.queries.len()];
        for (row, (softmax, out)) in rows.iter_mut().enumerate() {
            let (token, head) = self.place(task, row);
            let columns = head * value_dim..(head + 1) * value_dim;
            // SAFETY: this task alone has this token's head.
            *out = unsafe { self.out.part_mut(task.span.first_row + token, columns) };
            out.fill(0.0);
            *softmax = self.scoring.before_any_key(head);
        }
        partitions(&mut |row, other, other_sums| {
            let (softmax, sums) = &mut rows[row];
            self.simd.enter(
                #[inline(always)]
                || softmax.merge(sums, other, other_sums),
            )
        });
        rows.iter_mut().for_each(|(softmax, sums)| finish(sums, softmax.total));
    }

    /// Returns a row's token within the span, and its query head.
    #[inline(always)]
    pub(super) fn place(&self, task: &Task, row: usize) -> (usize, usize) {
        let (heads, query) = (self.shape.heads_of(task.kv_head), task.queries.start + row);
        (query / heads.len(), heads.start + query % heads.len())
    }

    /// Returns the task's keys that any of its queries sees, from the start of a block.
    pub(super) fn seen_by(&self, task: &Task) -> Range<usize> {
        let tokens = self.place(task, 0).0..=self.place(task, task.queries.len() - 1).0;
        let (start, end) = tokens.fold((usize::MAX, 0), |(start, end), token| {
            let visible = self.scoring.visible(task.span, token);
            (start.min(visible.start), end.max(visible.end))
        });
        start.max(task.keys.start) / BLOCK_TOKENS * BLOCK_TOKENS..end.min(task.keys.end)
    }

    /// Returns the positions and the history of each partition of `seen`.
    pub(super) fn histories<'a, const IN_LANE: usize>(
        &'a self,
        task: &Task<'a>,
        seen: Range<usize>,
        mut rest: &'a [*const E],
    ) -> impl Iterator<Item = (Range<usize>, History<'a, S, E, IN_LANE>)> {
        let (Task { span, kv_head, .. }, Self { simd, cache, shape, .. }) = (task.clone(), self);
        partitions(seen).map(move |positions| {
            let (blocks, stream) = (&span.blocks[positions.start / BLOCK_TOKENS..], rest);
            rest = rest.get(2 * positions.len().div_ceil(BLOCK_TOKENS)..).unwrap_or_default();
            (positions, History { simd: *simd, cache: *cache, blocks, kv_head, shape: *shape, stream })
        })
    }

    /// Lists what to prefetch, for [`History::stream`]. A head's later tasks find it in the CPU's caches.
    fn stream(&self, task: &Task, next: Option<&Task>) -> Vec<*const E> {
        let mut stream = Vec::new();
        let mut list = |task: &Task, positions: Range<usize>, skipped: usize| {
            let blocks =
                &task.span.blocks[positions.start / BLOCK_TOKENS..positions.end.div_ceil(BLOCK_TOKENS)];
            let offset = self.shape.head_offset(task.kv_head) + skipped;
            let start = |&block: &i32| self.cache.row_ptr(block as usize).wrapping_add(offset).cast_const();
            stream.extend(blocks.iter().map(start));
        };
        if task.queries.start == 0 {
            for positions in partitions(self.seen_by(task)) {
                list(task, positions.clone(), 0);
                list(task, positions, self.shape.values_offset);
            }
            if let Some(next) = next.filter(|next| next.queries.start == 0)
                && let Some(Range { start, end }) = partitions(self.seen_by(next)).next()
            {
                list(next, start..end.min(start + AHEAD * BLOCK_TOKENS), 0);
            }
        }
        stream
    }
}
