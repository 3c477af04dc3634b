//! Some tokens attend to later ones too: all of an encoder's, and an image's in Gemma. Such a run is computed in
//! one step, so neither a chunk nor a cached prefix may end inside it.

use std::ops::Range;

/// The positions of each run, in order.
#[derive(Clone, Debug, Default)]
pub struct TwoWayRuns(Vec<Range<usize>>);

impl FromIterator<Range<usize>> for TwoWayRuns {
    fn from_iter<Runs: IntoIterator<Item = Range<usize>>>(runs: Runs) -> Self {
        Self(runs.into_iter().collect())
    }
}

impl TwoWayRuns {
    /// The latest place to stop that is no later than `end`.
    pub fn floor(&self, end: usize) -> usize {
        self.holding(end).map_or(end, |run| run.start)
    }

    /// The length of the run that begins at this position, or 0.
    pub(super) fn length_from(&self, position: usize) -> usize {
        self.holding(position).map_or(0, |run| run.end - position)
    }

    pub(super) fn longest(&self) -> usize {
        self.0.iter().map(Range::len).max().unwrap_or(0)
    }

    fn holding(&self, position: usize) -> Option<&Range<usize>> {
        self.0.get(self.0.partition_point(|run| run.end <= position)).filter(|run| run.start <= position)
    }
}
