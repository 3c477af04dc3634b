//! Bounds how many grammars' processes are busy at once, so that slow ones hold up neither quick ones nor the shards.

use tokio::sync::{Semaphore, SemaphorePermit};

/// Work counts as slow from its first tick on.
pub struct Queues {
    quick_compiles: Semaphore,
    slow_compiles: Semaphore,
    /// For slow work on an answer that has begun. Quick masks wait for nothing.
    slow_masks: Semaphore,
}

/// A place in one of the queues, or in none.
pub struct Turn<'a> {
    queues: &'a Queues,
    queue: Option<&'a Semaphore>,
    permit: Option<SemaphorePermit<'a>>,
}

impl Queues {
    pub fn new(width: usize) -> Self {
        let queue = || Semaphore::new(width);
        Self { quick_compiles: queue(), slow_compiles: queue(), slow_masks: queue() }
    }

    pub async fn compile(&self, is_slow: bool) -> Turn<'_> {
        let queue = if is_slow { &self.slow_compiles } else { &self.quick_compiles };
        Turn { queues: self, queue: Some(queue), permit: queue.acquire().await.ok() }
    }

    pub fn mask(&self) -> Turn<'_> {
        Turn { queues: self, queue: None, permit: None }
    }
}

impl Turn<'_> {
    /// Moves to the queue for slow work. A compile that would have to wait there gets `false`: it should give its
    /// memory back, and begin again in its turn.
    pub async fn slow_down(&mut self) -> bool {
        let Queues { quick_compiles, slow_compiles, slow_masks } = self.queues;
        match self.queue {
            None => (self.queue, self.permit) = (Some(slow_masks), slow_masks.acquire().await.ok()),
            Some(queue) if std::ptr::eq(queue, quick_compiles) => {
                (self.queue, self.permit) = (Some(slow_compiles), slow_compiles.try_acquire().ok())
            }
            Some(_) => {}
        }
        self.permit.is_some()
    }

    /// Lets others go ahead during a wait for memory, which they may be holding.
    pub async fn step_aside<T, E>(&mut self, wait: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        self.permit = None;
        let outcome = wait.await?;
        if let Some(queue) = self.queue {
            self.permit = queue.acquire().await.ok();
        }
        Ok(outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    #[test]
    fn a_slow_compile_holds_up_neither_a_quick_one_nor_a_slow_mask() {
        let queues = Queues::new(1);
        let mut slow = queues.compile(false).now_or_never().unwrap();
        assert!(queues.compile(false).now_or_never().is_none());
        assert_eq!(slow.slow_down().now_or_never(), Some(true));
        let mut second = queues.compile(false).now_or_never().unwrap();
        assert_eq!(second.slow_down().now_or_never(), Some(false));
        assert_eq!(queues.mask().slow_down().now_or_never(), Some(true));
    }

    #[test]
    fn a_compile_that_waits_for_memory_lets_the_next_one_run() {
        let queues = Queues::new(1);
        let mut first = queues.compile(true).now_or_never().unwrap();
        assert!(first.step_aside(std::future::pending::<Result<(), ()>>()).now_or_never().is_none());
        assert!(queues.compile(true).now_or_never().is_some());
    }
}
