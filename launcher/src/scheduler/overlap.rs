//! Overlap scheduling: when a second step may be planned while the first is still in flight.
//!
//! With a step queued on the shards, they never idle through a round trip. But that step is planned without the
//! first one's tokens, so whatever depends on those tokens must wait.

use super::{Scheduler, sequence::Running};

const MAX_IN_FLIGHT: u64 = 2;

impl Scheduler {
    /// Whether the steps in flight, if there are any, allow another to be planned.
    pub(super) fn may_plan(&self) -> bool {
        self.in_flight() == 0 || self.may_overlap()
    }

    fn may_overlap(&self) -> bool {
        // A step that is planned early misses whoever arrives meanwhile, and offloaded steps are long.
        let max_in_flight = if self.limits.offloaded { 1 } else { MAX_IN_FLIGHT };
        self.in_flight() < max_in_flight
            // Until its masks are settled, nobody knows which entries of the step in flight will sample.
            && self.awaited_masks.is_none()
            // Multi-step decoding takes the place of overlap.
            && self.decode_steps() == 1
            && !self.running.values().any(|running| self.must_await_its_step(running))
            // A crash is only a suspect's own if no other step is in flight.
            && !self.waiting.oldest().is_some_and(|oldest| oldest.sequence.is_quarantined())
    }

    fn must_await_its_step(&self, running: &Running) -> bool {
        // Nobody knows where a step with a lookahead ends, and a draft starts from the latest token.
        if running.has_lookahead_in_flight || running.awaits_draft() {
            return true;
        }
        let Some(chunk_end) = running.end_of_chunk_in_flight() else { return false };
        // Past a sliding window, the next chunk needs the blocks that the one in flight is about to free.
        !self.limits.queues_behind_chunks || self.pools.is_past_a_window(chunk_end)
    }
}
