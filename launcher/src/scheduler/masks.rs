//! A sequence under a grammar is planned before its next mask is known. The mask follows the step, and the
//! shards apply it just before they sample.

use super::{Mask, Scheduler, SequenceId, Step};

impl Scheduler {
    /// Gives a sequence under a grammar the mask for its next token.
    pub fn allow(&mut self, id: SequenceId, mask: Mask) {
        let sequence = match self.running.get_mut(&id) {
            Some(running) => Some(&mut running.sequence),
            None => self.waiting.sequence_mut(id),
        };
        if let Some(sequence) = sequence {
            sequence.mask = Some(mask);
        }
        if let Some(awaited) = &mut self.awaited_masks {
            awaited.remove(&id);
        }
    }

    /// Whether the oldest step in flight cannot end before `settle_masks` has been called for it.
    pub fn masks_are_due(&self) -> bool {
        self.awaited_masks.is_some() && self.in_flight() == 1
    }

    pub fn has_all_masks(&self) -> bool {
        self.awaited_masks.as_ref().is_none_or(|awaited| awaited.is_empty())
    }

    /// Puts the masks that are due into their entries. An entry whose mask is late no longer samples: the
    /// shards keep its logits, and a later step samples from them. One whose sequence has ended samples
    /// with no mask, so that nothing is kept for it.
    pub fn settle_masks(&mut self, step: &mut Step) {
        assert!(self.masks_are_due() && step.number == self.planned_steps);
        self.awaited_masks = None;
        for entry in step.entries.iter_mut().filter(|entry| entry.mask_follows) {
            let Some(running) = self.running.get_mut(&entry.sequence) else { continue };
            entry.mask = running.sequence.mask.clone();
            if entry.mask.is_none() {
                entry.sample = false;
                running.keep_logits();
                self.late_masks += 1;
            }
        }
    }
}
