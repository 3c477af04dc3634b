//! Works out the next mask of each sequence that is under a grammar, while the shards run its forward pass.

use crate::{
    grammars::Guide,
    scheduler::{Mask, SequenceId},
};
use std::time::Duration;
use tokio::{task::JoinSet, time::Instant};

/// A step waits for its masks for three quarters of the time that the last step took, which costs nothing while its
/// forward pass runs, but at least this long. A mask that is later still costs only its own sequence a step.
const MIN_PATIENCE: Duration = Duration::from_millis(10);

pub type Done = (SequenceId, Guide, Result<Mask, String>);

#[derive(Default)]
pub struct Masks {
    working: JoinSet<Done>,
    pub last_step_took: Duration,
    /// Present while a step waits for masks.
    deadline: Option<Instant>,
}

impl Masks {
    pub fn start(&mut self, id: SequenceId, mut guide: Guide, token: u32) {
        self.working.spawn(async move {
            let mask = guide.mask_after(token).await;
            (id, guide, mask)
        });
    }

    /// Starts a step's wait for its masks, unless it has started. Returns whether there is patience left.
    pub fn keep_waiting(&mut self) -> bool {
        let now = Instant::now();
        // A wait is part of a step's time. With all of that time as patience, waits would never get shorter.
        let patience = MIN_PATIENCE.max(self.last_step_took * 3 / 4);
        now < *self.deadline.get_or_insert(now + patience)
    }

    pub fn stop_waiting(&mut self) {
        self.deadline = None;
    }

    /// The next mask, or `None` when patience runs out. Safe to cancel.
    pub async fn next(&mut self) -> Option<Done> {
        let deadline = self.deadline;
        tokio::select! {
            biased;
            Some(done) = self.working.join_next() => Some(done.expect("a guide does not panic")),
            () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => None,
            else => std::future::pending().await,
        }
    }

    /// A mask that is ready now.
    pub fn try_next(&mut self) -> Option<Done> {
        self.working.try_join_next().map(|done| done.expect("a guide does not panic"))
    }
}
