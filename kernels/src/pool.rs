//! The kernels' thread pool.
//!
//! Each thread owns a run of consecutive tasks, so that it streams through consecutive weights, and
//! steals from the back of the others' runs. A job ends when its tasks are done, not when all threads
//! have turned up: one that lost its core to the launcher holds nobody up.

use crate::{
    machine::PROGRESS,
    wait::{Counter, poll_briefly},
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::*},
    },
    thread::JoinHandle,
};

type Job<'a> = &'a (dyn Fn(usize, &mut Scratch) + Sync);

/// Memory that is kept between tasks. Its contents are left over from earlier ones.
#[derive(Default)]
pub struct Scratch(Vec<f32>);

impl Scratch {
    /// `count` floats that start on a cache line.
    pub fn floats(&mut self, count: usize) -> &mut [f32] {
        if self.0.len() < count + 16 {
            self.0.resize(count + 16, 0.0);
        }
        let skipped = self.0.as_ptr().align_offset(64).min(16);
        &mut self.0[skipped..skipped + count]
    }
}

/// The unclaimed tasks of one thread: the first in the low half, the end in the high half.
#[derive(Default)]
#[repr(align(128))]
struct Run(AtomicU64);

impl Run {
    fn claim(&self, from_front: bool) -> Option<usize> {
        let shrink = |run: u64| {
            let remains = run & 0xffff_ffff < run >> 32;
            remains.then(|| if from_front { run + 1 } else { run - (1 << 32) })
        };
        let run = self.0.fetch_update(AcqRel, Acquire, shrink).ok()?;
        Some(if from_front { run & 0xffff_ffff } else { (run >> 32) - 1 } as usize)
    }
}

#[derive(Default)]
struct Shared {
    runs: Vec<Run>,
    /// Points to the current `Job`, while `unfinished` is above zero.
    job: AtomicPtr<()>,
    unfinished: AtomicUsize,
    jobs_posted: Counter,
    closed: AtomicBool,
}

impl Shared {
    fn work(&self, thread: usize, scratch: &mut Scratch) {
        let mut finished = 0;
        for offset in 0..self.runs.len() {
            while let Some(task) = self.runs[(thread + offset) % self.runs.len()].claim(offset == 0) {
                // SAFETY: the job was stored before its tasks were, and `Pool::run` keeps it alive
                // until this task has been subtracted from `unfinished`, below.
                let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                job(task, scratch);
                finished += 1;
                // One thread's word is enough, and keeps the counter's cache line to itself.
                if thread == 0 {
                    PROGRESS.fetch_add(1, Relaxed);
                }
            }
        }
        if finished > 0 {
            self.unfinished.fetch_sub(finished, Release);
        }
    }

    fn serve(&self, thread: usize) {
        let mut scratch = Scratch::default();
        loop {
            let seen = self.jobs_posted.get();
            if self.closed.load(SeqCst) {
                return;
            }
            self.work(thread, &mut scratch);
            if !poll_briefly(|| self.jobs_posted.get() != seen) {
                self.jobs_posted.sleep_until(|posted| posted != seen);
            }
        }
    }
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
}

impl Pool {
    /// The calling thread counts as one of `threads`.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let runs = (0..threads.max(1)).map(|_| Run::default()).collect();
        let shared = Arc::new(Shared { runs, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), scratch: Scratch::default() };
        for thread in 1..threads {
            let shared = pool.shared.clone();
            let builder = std::thread::Builder::new().name(format!("kernels-{thread}"));
            pool.workers.push(builder.spawn(move || shared.serve(thread))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.runs.len()
    }

    /// Calls `job` once for each task in `0..tasks`, and returns when all are done.
    pub fn run(&mut self, tasks: usize, job: Job) {
        if tasks <= 1 || self.workers.is_empty() {
            for task in 0..tasks {
                job(task, &mut self.scratch);
                PROGRESS.fetch_add(1, Relaxed);
            }
            return;
        }
        assert!(u32::try_from(tasks).is_ok());
        let shared = &*self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(tasks, Relaxed);
        let bound = |thread: usize| (tasks * thread).div_ceil(shared.runs.len()) as u64;
        for (thread, run) in shared.runs.iter().enumerate() {
            run.0.store(bound(thread) | bound(thread + 1) << 32, Release);
        }
        shared.jobs_posted.advance();
        shared.jobs_posted.wake_sleepers();
        shared.work(0, &mut self.scratch);
        while !poll_briefly(|| shared.unfinished.load(Acquire) == 0) {}
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.shared.jobs_posted.advance();
        self.shared.jobs_posted.wake_sleepers();
        for worker in self.workers.drain(..) {
            // A worker that panicked has printed why.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_exactly_once() {
        for threads in [1, 2, 7] {
            let mut pool = Pool::new(threads).unwrap();
            for job in 0..3000 {
                let runs: Vec<_> = (0..job % 23).map(|_| AtomicUsize::new(0)).collect();
                pool.run(runs.len(), &|task, _| _ = runs[task].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn tasks_run_side_by_side() {
        let together = std::sync::Barrier::new(3);
        let leaders = AtomicUsize::new(0);
        Pool::new(3)
            .unwrap()
            .run(3, &|_, _| _ = leaders.fetch_add(together.wait().is_leader().into(), Relaxed));
        assert_eq!(leaders.into_inner(), 1);
    }
}
