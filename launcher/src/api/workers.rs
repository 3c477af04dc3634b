//! Runs a request's slow work away from the event loop, on a bounded number of threads and within its memory.

use super::{
    Accepted, Service,
    body_size::BodySize,
    error::{ApiError, Result},
};
use crate::{
    driver::Image,
    share::{Lease, Shortage},
};
use axum::http::StatusCode;
use std::{
    cell::{Cell, RefCell},
    ops::Deref,
    sync::Arc,
};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

/// A body of more bytes than this takes milliseconds to parse and tokenize.
pub const LONG_BODY: usize = 32 << 10;

/// Three queues, each with `--validation-workers` threads, so that quick work never waits behind slow.
#[derive(Clone)]
pub struct Workers {
    short_bodies: Queue,
    long_bodies: Queue,
    pub replies: Queue,
}

#[derive(Clone)]
pub struct Queue(Arc<Semaphore>);

impl Workers {
    pub fn new(threads: usize) -> Self {
        let queue = || Queue(Arc::new(Semaphore::new(threads)));
        Self { short_bodies: queue(), long_bodies: queue(), replies: queue() }
    }

    pub fn for_body(&self, bytes: usize) -> &Queue {
        if bytes > LONG_BODY { &self.long_bodies } else { &self.short_bodies }
    }
}

impl Queue {
    /// Work that has begun runs to its end, so it must own the lease of its memory.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let permit = self.0.clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        done.await
            .map_err(|panic| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", panic.to_string()))
    }

    /// Work that is not long costs less than a hand-over, and is done on the spot.
    pub async fn run_if<T: Send + 'static>(
        &self,
        is_long: bool,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        if is_long { self.run(work).await } else { Ok(work()) }
    }
}

/// The validating and tokenizing of one request. It asks for memory as it learns how much it needs.
pub struct Job {
    service: Arc<Service>,
    pub size: BodySize,
    /// The request's own.
    pub given_images: Arc<[Arc<Image>]>,
    lease: RefCell<Lease>,
    reserved: Cell<usize>,
    kept: Cell<usize>,
    /// What the lease could not grow to without waiting.
    wanted: Cell<Option<usize>>,
    abandoned: CancellationToken,
}

/// Memory that a job may use until this is dropped.
#[must_use]
pub struct Reserved<'a>(&'a Job, usize);

impl Deref for Job {
    type Target = Service;

    fn deref(&self) -> &Service {
        &self.service
    }
}

impl Job {
    /// It also fails once the client has left.
    pub fn reserve(&self, bytes: usize) -> Result<Reserved<'_>> {
        if self.abandoned.is_cancelled() {
            return Err(ApiError::unavailable("the client has left"));
        }
        let (total, mut lease) = (self.reserved.get().saturating_add(bytes), self.lease.borrow_mut());
        if total > lease.bytes() {
            lease.try_resize(total).inspect_err(|&shortage| {
                self.wanted.set((shortage == Shortage::Crowded).then_some(total));
            })?;
        }
        self.reserved.set(total);
        Ok(Reserved(self, bytes))
    }

    /// Takes memory for what outlives the job, until the reply has been sent.
    pub fn keep(&self, bytes: usize) -> Result<()> {
        std::mem::forget(self.reserve(bytes)?);
        self.kept.set(self.kept.get() + bytes);
        Ok(())
    }
}

impl Drop for Reserved<'_> {
    fn drop(&mut self) {
        self.0.reserved.set(self.0.reserved.get() - self.1);
    }
}

impl Accepted {
    /// Runs `work` on a parsed body, which is then dropped. A thread never waits for memory: a job that finds too
    /// little ends, and is run again once it has that much.
    pub(super) async fn work<B: Send + 'static, T: Send + 'static>(
        &self,
        body: B,
        size: BodySize,
        work: impl Fn(&Job, &B) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let abandoned = CancellationToken::new();
        let _on_leaving = abandoned.clone().drop_guard();
        let (mut task, mut lease) = ((body, work), self.account.lease());
        loop {
            let job = Job {
                service: self.service.clone(),
                size,
                given_images: self.given_images.clone(),
                lease: lease.into(),
                reserved: 0.into(),
                kept: 0.into(),
                wanted: None.into(),
                abandoned: abandoned.clone(),
            };
            let attempt = move || {
                let outcome = job.keep(size.kept).and_then(|()| (task.1)(&job, &task.0));
                let mut lease = job.lease.into_inner();
                if let Some(wanted) = job.wanted.get() {
                    return Err((task, wanted));
                }
                lease.shrink_to(job.kept.get());
                lease.keep();
                Ok(outcome)
            };
            let wanted;
            (task, wanted) = match self.service.workers.for_body(size.bytes).run(attempt).await? {
                Ok(outcome) => return outcome,
                Err(unfinished) => unfinished,
            };
            // A job's needs grow in small steps. Asking for more than the next one keeps the attempts few.
            lease = match self.account.take(wanted + wanted / 2).await {
                Err(Shortage::Never { .. }) => self.account.take(wanted).await?,
                taken => taken?,
            };
        }
    }
}
