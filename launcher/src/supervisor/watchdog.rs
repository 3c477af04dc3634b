//! Tells frozen shards from slow ones, and names the rank at fault.
//!
//! Time passes only in ticks, so a launcher that was itself suspended accuses nobody when it wakes.

use crate::proto::control::Heartbeat;
use std::time::Duration;

/// After this long without a heartbeat the server is unready, however patient the step timeout is.
const UNREADY_AFTER_SILENCE: Duration = Duration::from_secs(3);
/// Likewise without progress. This is longer, since a GPU shows none until its step ends.
const UNREADY_AFTER_STANDSTILL: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub enum Stall {
    /// Not even its heartbeat thread runs.
    Silent(u32),
    /// It makes no progress, and is not waiting for anyone.
    Stuck(u32),
    /// Every rank waits for the others.
    Collective,
}

#[derive(Clone, Default)]
struct Pulse {
    last: Heartbeat,
    silence: Duration,
}

pub struct Watchdog {
    timeout: Duration,
    pulses: Vec<Pulse>,
    /// How long there has been work without any rank getting on with it.
    standstill: Duration,
}

impl Watchdog {
    pub fn new(ranks: u32, timeout: Duration) -> Self {
        Self { timeout, pulses: vec![Pulse::default(); ranks as usize], standstill: Duration::ZERO }
    }

    /// The time between heartbeats, and between ticks.
    pub fn period(&self) -> Duration {
        (self.timeout / 4).min(Duration::from_millis(500))
    }

    pub fn hear(&mut self, rank: u32, heartbeat: Heartbeat) {
        let pulse = &mut self.pulses[rank as usize];
        if heartbeat.progress != pulse.last.progress {
            self.note_progress();
        }
        self.pulses[rank as usize] = Pulse { last: heartbeat, silence: Duration::ZERO };
    }

    pub fn note_progress(&mut self) {
        self.standstill = Duration::ZERO;
    }

    /// `working` says which ranks have work, and `patience` how long it may show no progress.
    pub fn tick(&mut self, working: impl Fn(u32) -> bool, patience: Duration) -> Option<Stall> {
        let period = self.period();
        self.pulses.iter_mut().for_each(|pulse| pulse.silence += period);
        let mut at_work = (0..).zip(&self.pulses).filter(|(rank, _)| working(*rank)).peekable();
        self.standstill = if at_work.peek().is_some() { self.standstill + period } else { Duration::ZERO };
        if let Some(rank) = self.silent_for(patience) {
            return Some(Stall::Silent(rank));
        }
        if self.standstill <= patience {
            return None;
        }
        // A frozen rank's last heartbeat may claim that it is waiting.
        let silent = self.silent_for(2 * period).map(Stall::Silent);
        let stuck = at_work.find(|(_, pulse)| !pulse.last.in_collective).map(|(rank, _)| Stall::Stuck(rank));
        silent.or(stuck).or(Some(Stall::Collective))
    }

    /// What is wrong already, though it is too early for a restart.
    pub fn worry(&self, name: impl Fn(u32) -> String) -> Option<String> {
        let silent = self
            .silent_for(UNREADY_AFTER_SILENCE)
            .map(|rank| format!("{} has stopped answering", name(rank)));
        let standing = self.standstill > UNREADY_AFTER_STANDSTILL.min(self.timeout / 2);
        silent.or(standing.then(|| "a step is making no progress".into()))
    }

    fn silent_for(&self, limit: Duration) -> Option<u32> {
        (0..).zip(&self.pulses).find(|(_, pulse)| pulse.silence > limit).map(|(rank, _)| rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    /// Runs for a minute, with each rank's heartbeat given by `beat(rank, tick)`.
    fn verdict(working: bool, beat: impl Fn(u32, u64) -> Option<(u64, bool)>) -> Option<Stall> {
        let mut watchdog = Watchdog::new(3, TIMEOUT);
        (0..120).find_map(|tick| {
            for rank in 0..3 {
                if let Some((progress, in_collective)) = beat(rank, tick) {
                    watchdog.hear(rank, Heartbeat { progress, in_collective });
                }
            }
            watchdog.tick(|_| working, TIMEOUT)
        })
    }

    #[test]
    fn slow_and_idle_are_not_dead() {
        assert_eq!(
            verdict(true, |rank, tick| Some((if rank == 1 { tick / 15 } else { 0 }, rank != 1))),
            None
        );
        assert_eq!(verdict(false, |_, _| Some((7, false))), None);
    }

    #[test]
    fn the_rank_that_the_others_wait_for_is_named() {
        assert_eq!(verdict(true, |rank, _| Some((7, rank != 2))), Some(Stall::Stuck(2)));
        assert_eq!(verdict(true, |_, _| Some((7, true))), Some(Stall::Collective));
    }

    #[test]
    fn a_frozen_rank_is_named_even_if_it_froze_while_waiting_or_idle() {
        let frozen = |rank, tick| (rank != 1 || tick < 5).then_some((7, true));
        assert_eq!(verdict(true, frozen), Some(Stall::Silent(1)));
        assert_eq!(verdict(false, frozen), Some(Stall::Silent(1)));
    }
}
