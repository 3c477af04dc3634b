//! Works out the next mask of each sequence that is under a grammar, on threads of its own.

use crate::{
    scheduler::{Mask, SequenceId},
    text::Guide,
};
use std::time::Duration;
use tokio::{task::JoinSet, time::Instant};

/// Most masks take microseconds, and one that misses a step waits for a whole step. A slow one must not
/// hold the others up, though.
const PATIENCE: Duration = Duration::from_millis(2);

pub type Done = (SequenceId, Guide, Result<Mask, String>);

#[derive(Default)]
pub struct Masks {
    working: JoinSet<Done>,
    /// The sequences that the next step waits for, and until when.
    awaited: Vec<SequenceId>,
    deadline: Option<Instant>,
}

impl Masks {
    pub fn start(&mut self, id: SequenceId, mut guide: Guide, token: u32) {
        self.awaited.push(id);
        self.deadline.get_or_insert_with(|| Instant::now() + PATIENCE);
        self.working.spawn_blocking(move || {
            let mask = guide.mask_after(token);
            (id, guide, mask)
        });
    }

    pub fn are_worth_waiting_for(&self) -> bool {
        self.deadline.is_some()
    }

    /// The next mask, or `None` when patience runs out. Safe to cancel.
    pub async fn next(&mut self) -> Option<Done> {
        let deadline = self.deadline;
        let done = tokio::select! {
            biased;
            Some(done) = self.working.join_next() => Some(done.expect("a guide catches its own panics")),
            () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => None,
            else => std::future::pending().await,
        };
        self.awaited.retain(|awaited| done.as_ref().is_some_and(|(id, ..)| id != awaited));
        self.deadline.take_if(|_| self.awaited.is_empty());
        done
    }
}
