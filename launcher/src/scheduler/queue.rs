//! The sequences that wait for admission. No operation walks the queue.

use super::{blocks::Pools, sequence::Sequence, step::SequenceId};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Bound,
};

/// How many tokens a sequence has left to compute, and its id. The lowest goes first.
pub type Turn = (usize, SequenceId);

pub struct Waiting {
    pub sequence: Sequence,
    /// The tokens that the prefix cache lacked when it was last asked.
    pub uncached: usize,
    /// Present if the sequence did not fit when it was last tried.
    pub shortage: Option<Shortage>,
    /// Present once its turn has come and it could not be admitted. Running sequences with a higher id than
    /// this have overtaken it since.
    pub last_ahead: Option<SequenceId>,
}

/// Spares a long prompt that does not fit from being looked up in the prefix cache at every step.
pub struct Shortage {
    /// The blocks that it needs of each pool.
    pub needs: Vec<usize>,
    /// How many more times `needs` is believed. It falls when another sequence computes a common prefix.
    pub trusted_for: usize,
}

/// A sequence that waits for a running one, its leader, to compute their common prefix.
struct Follower {
    sequence: Sequence,
    leader: SequenceId,
    common_blocks: usize,
}

#[derive(Default)]
pub struct Queue {
    /// All but the followers, oldest first.
    ready: BTreeMap<SequenceId, Waiting>,
    turns: BTreeSet<Turn>,
    followers: HashMap<SequenceId, Follower>,
    /// Each follower's leader, common blocks and own id.
    by_leader: BTreeSet<(SequenceId, usize, SequenceId)>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.ready.len() + self.followers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A sequence that comes back takes its old place, since ids rise in the order of arrival.
    pub fn push(&mut self, sequence: Sequence, pools: &Pools) {
        let uncached = sequence.tokens_after(sequence.cached(pools).len());
        self.turns.insert((uncached, sequence.id));
        self.ready.insert(sequence.id, Waiting { sequence, uncached, shortage: None, last_ahead: None });
    }

    pub fn remove(&mut self, id: SequenceId) -> Option<Sequence> {
        if let Some(follower) = self.followers.remove(&id) {
            self.by_leader.remove(&(follower.leader, follower.common_blocks, id));
            return Some(follower.sequence);
        }
        let waiting = self.ready.remove(&id)?;
        self.turns.remove(&(waiting.uncached, id));
        Some(waiting.sequence)
    }

    pub fn sequence_mut(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        match self.ready.get_mut(&id) {
            Some(waiting) => Some(&mut waiting.sequence),
            None => self.followers.get_mut(&id).map(|follower| &mut follower.sequence),
        }
    }

    /// The sequence must not be a follower.
    pub fn ready(&self, id: SequenceId) -> &Waiting {
        &self.ready[&id]
    }

    pub fn ready_mut(&mut self, id: SequenceId) -> &mut Waiting {
        self.ready.get_mut(&id).expect("the sequence is ready")
    }

    pub fn oldest(&self) -> Option<&Waiting> {
        self.ready.values().next()
    }

    /// The first turn after `after`, or the first of all.
    pub fn next_turn(&self, after: Option<Turn>) -> Option<Turn> {
        self.turns.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)).next().copied()
    }

    /// Sets the sequence aside until the leader has published so many blocks, or has left.
    pub fn follow(&mut self, id: SequenceId, leader: SequenceId, common_blocks: usize) {
        if let Some(sequence) = self.remove(id) {
            self.by_leader.insert((leader, common_blocks, id));
            self.followers.insert(id, Follower { sequence, leader, common_blocks });
        }
    }

    /// Takes back the followers that wait for no more than the leader's first `published` blocks.
    pub fn wake_followers(&mut self, leader: SequenceId, published: usize, pools: &Pools) {
        let served = (leader, 0, 0)..=(leader, published, SequenceId::MAX);
        while let Some(&(.., id)) = self.by_leader.range(served.clone()).next() {
            let sequence = self.remove(id).expect("a follower is in the queue");
            self.push(sequence, pools);
        }
    }
}
