//! Keeps the open connections within a limit, and knows which of them are idle.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until, timeout},
};

/// A connection is not closed for another before its client has had this long to send a request.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
struct State {
    requests: usize,
    /// Whether the connection is new, or a request's headers have begun to arrive.
    awaits_headers: bool,
    /// When it last began to be idle, or to await headers.
    since: Instant,
    is_evicted: bool,
}

#[derive(Default)]
pub struct Registry {
    open: Mutex<HashMap<u64, watch::Sender<State>>>,
    closed: Notify,
}

/// One open connection. It leaves the registry when it is dropped.
pub struct Connection {
    registry: Arc<Registry>,
    id: u64,
    pub activity: Activity,
}

#[derive(Clone)]
pub struct Activity(watch::Sender<State>);

/// A request is open on the connection until this is dropped.
pub struct Busy(Activity);

impl Registry {
    /// Waits until fewer than `limit()` connections are open, and closes the one that has been idle longest for that.
    pub async fn admit(self: &Arc<Self>, limit: impl Fn() -> usize) -> Connection {
        while self.open().len() >= limit() {
            self.evict_one();
            let _ = timeout(GRACE / 5, self.closed.notified()).await;
        }
        let state = State { requests: 0, awaits_headers: true, since: Instant::now(), is_evicted: false };
        let (id, state) = (fastrand::u64(..), watch::Sender::new(state));
        self.open().insert(id, state.clone());
        Connection { registry: self.clone(), id, activity: Activity(state) }
    }

    fn evict_one(&self) {
        let open = self.open();
        let idle = open.values().filter(|state| state.borrow().requests == 0);
        if let Some(oldest) = idle.min_by_key(|state| state.borrow().since)
            && oldest.borrow().since.elapsed() >= GRACE
        {
            oldest.send_modify(|state| state.is_evicted = true);
        }
    }

    fn open(&self) -> MutexGuard<'_, HashMap<u64, watch::Sender<State>>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Connection {
    /// Returns when the connection is to be closed. `timeouts` are for a request's headers, and for the wait
    /// between two requests.
    pub async fn expired(&self, timeouts: Option<(Duration, Duration)>) {
        let mut changes = self.activity.0.subscribe();
        loop {
            let State { requests, awaits_headers, since, is_evicted } = *changes.borrow_and_update();
            if is_evicted && requests == 0 {
                return;
            }
            let timeouts = timeouts.filter(|_| requests == 0);
            let deadline =
                timeouts.map(|(headers, idle)| since + if awaits_headers { headers } else { idle });
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep_until(deadline.unwrap_or(since)), if deadline.is_some() => return,
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.registry.open().remove(&self.id);
        self.registry.closed.notify_one();
    }
}

impl Activity {
    pub fn note_input(&self) {
        self.0.send_if_modified(|state| {
            let begins_request = state.requests == 0 && !state.awaits_headers;
            if begins_request {
                (state.awaits_headers, state.since) = (true, Instant::now());
            }
            begins_request
        });
    }

    pub fn begin_request(&self) -> Busy {
        self.0.send_modify(|state| {
            *state =
                State { requests: state.requests + 1, awaits_headers: false, is_evicted: false, ..*state }
        });
        Busy(self.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.0.send_modify(|state| (state.requests, state.since) = (state.requests - 1, Instant::now()));
    }
}
