//! Bounds on what callers of `--master-port` can take from the leader before they have shown the token.

use super::{REMINDER, link::LinkError};
use rustix::process::{Resource, getrlimit};
use std::{
    collections::{HashMap, HashSet},
    mem::{Discriminant, discriminant},
    net::IpAddr,
    sync::Mutex,
    time::Instant,
};
use tokio::sync::oneshot;
use tracing::{debug, warn};

const MAX_WAITING: usize = 64;
/// Each caller takes a file descriptor, and a lobby gets at most one in so many of those that we may open.
const DESCRIPTOR_SHARE: usize = 16;
/// In each period of `REMINDER`.
const MAX_WARNINGS: usize = 10;

/// The callers in one stage of the handshake, oldest first. Dropping a caller's sender turns it out.
pub struct Lobby {
    pub capacity: usize,
    waiting: Mutex<Vec<(IpAddr, oneshot::Sender<()>)>>,
}

impl Default for Lobby {
    fn default() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
        Self { capacity: (descriptors / DESCRIPTOR_SHARE).clamp(1, MAX_WAITING), waiting: Mutex::default() }
    }
}

impl Lobby {
    /// Runs `stage`, unless later callers crowd this one out. Refusing newcomers instead would let a few idle
    /// connections keep every worker away.
    pub async fn run<T>(
        &self,
        caller: IpAddr,
        stage: impl Future<Output = Result<T, LinkError>>,
    ) -> Result<T, LinkError> {
        let turned_out = self.enter(caller);
        tokio::select! {
            biased;
            outcome = stage => outcome,
            _ = turned_out => Err(LinkError::CrowdedOut),
        }
    }

    /// When the lobby is full, the address with the most callers loses its oldest.
    fn enter(&self, caller: IpAddr) -> oneshot::Receiver<()> {
        let (place, turned_out) = oneshot::channel();
        let mut waiting = self.waiting.lock().expect("no holder panics");
        waiting.retain(|(_, place)| !place.is_closed());
        waiting.push((caller, place));
        if waiting.len() > self.capacity {
            let mut counts = HashMap::<IpAddr, usize>::new();
            waiting.iter().for_each(|(address, _)| *counts.entry(*address).or_default() += 1);
            let max_count = counts.values().max();
            let oldest = waiting.iter().position(|(address, _)| counts.get(address) == max_count);
            waiting.remove(oldest.expect("some address has the most"));
        }
        turned_out
    }
}

/// Warns of each caller and reason once in a while, so that a flood of callers is no flood of lines.
#[derive(Default)]
pub struct RefusalLog(Mutex<RecentWarnings>);

#[derive(Default)]
struct RecentWarnings {
    since: Option<Instant>,
    given: HashSet<(IpAddr, Discriminant<LinkError>)>,
}

impl RefusalLog {
    pub fn note(&self, caller: IpAddr, error: &LinkError) {
        // A probe of the port just hangs up.
        if !matches!(error, LinkError::Closed) && self.is_news(caller, error, Instant::now()) {
            warn!("Refused a caller from {caller}: {error}");
        } else {
            debug!("Refused a caller from {caller}: {error}");
        }
    }

    fn is_news(&self, caller: IpAddr, error: &LinkError, now: Instant) -> bool {
        let mut recent = self.0.lock().expect("no holder panics");
        if recent.since.is_none_or(|since| now - since >= REMINDER) {
            *recent = RecentWarnings { since: Some(now), given: HashSet::new() };
        }
        recent.given.len() < MAX_WARNINGS && recent.given.insert((caller, discriminant(error)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use oneshot::error::TryRecvError;

    fn address(last: u8) -> IpAddr {
        [192, 0, 2, last].into()
    }

    fn is_waiting(caller: &mut oneshot::Receiver<()>) -> bool {
        caller.try_recv() == Err(TryRecvError::Empty)
    }

    #[test]
    fn a_flood_crowds_out_its_own_oldest_callers_and_no_other_address() {
        let lobby = Lobby::default();
        let mut worker = lobby.enter(address(1));
        let mut flood: Vec<_> = (0..1000).map(|_| lobby.enter(address(2))).collect();
        assert!(is_waiting(&mut worker));
        let (old, new) = flood.split_at_mut(1000 - (lobby.capacity - 1));
        assert!(!old.iter_mut().any(is_waiting) && new.iter_mut().all(is_waiting));
    }

    #[test]
    fn a_caller_that_is_done_leaves_its_place() {
        let lobby = Lobby::default();
        let mut slow = lobby.enter(address(1));
        (0..1000).for_each(|_| drop(lobby.enter(address(1))));
        assert!(is_waiting(&mut slow));
    }

    #[test]
    fn warnings_are_bounded_and_come_again_later() {
        let (log, now) = (RefusalLog::default(), Instant::now());
        let warns = |last, error, at| log.is_news(address(last), &error, at);
        assert!(warns(0, LinkError::Stranger, now) && !warns(0, LinkError::Stranger, now));
        assert!(warns(0, LinkError::WrongToken, now));
        assert_eq!((1..200).filter(|last| warns(*last, LinkError::Stranger, now)).count(), MAX_WARNINGS - 2);
        assert!(warns(0, LinkError::Stranger, now + REMINDER));
    }
}
