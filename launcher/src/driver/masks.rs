//! Works out the masks of the sequences that are under a grammar, while the shards run their forward pass: the one
//! for the next token, and those after draft tokens.

use crate::{
    grammars::Guide,
    scheduler::{Mask, SequenceId},
};
use futures_util::future::{BoxFuture, join_all};
use std::time::Duration;
use tokio::{task::JoinSet, time::Instant};

/// A step waits for its masks for three quarters of the time that the last step took, which costs nothing while its
/// forward pass runs, but at least this long. A mask that is later still costs only its own sequence a step.
const MIN_PATIENCE: Duration = Duration::from_millis(10);

pub type Done = (SequenceId, Result<Mask, String>);
/// By slot, the masks after its first so many draft tokens.
pub type Runs = Vec<(u32, Vec<Mask>)>;

#[derive(Default)]
pub struct Masks {
    working: JoinSet<Done>,
    pub last_step_took: Duration,
    /// Present while a step waits for masks.
    deadline: Option<Instant>,
}

impl Masks {
    pub fn start(&mut self, id: SequenceId, guide: &Guide, tokens: Vec<u32>) {
        let mask = guide.mask_after(tokens);
        self.working.spawn(async move { (id, mask.await) });
    }

    /// Starts on the masks after each slot's draft tokens. The step has `spent` some time on drawing those.
    pub fn after_drafts<'a>(
        &self,
        drafts: impl Iterator<Item = (u32, &'a Guide, Vec<u32>)>,
        spent: Duration,
    ) -> BoxFuture<'static, Runs> {
        let due = Instant::now() + patience(self.last_step_took.saturating_sub(spent));
        let runs = drafts.map(|(slot, guide, tokens)| {
            let masks = guide.masks_after_drafts(tokens, due);
            async move { (slot, masks.await) }
        });
        Box::pin(join_all(runs))
    }

    /// Starts a step's wait for its masks, unless it has started. Returns whether there is patience left.
    pub fn keep_waiting(&mut self) -> bool {
        let now = Instant::now();
        now < *self.deadline.get_or_insert(now + patience(self.last_step_took))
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

/// A wait is part of a step's time. With all of that time as patience, waits would never get shorter.
fn patience(expected: Duration) -> Duration {
    MIN_PATIENCE.max(expected * 3 / 4)
}
