//! The requests' share of memory. Work takes its bytes from the share before it starts, and waits if they are
//! not free.
//!
//! Each request has an [`Account`], and takes a [`Lease`] for each stage of its work. These rules decide who goes on:
//!
//! - A quarter of the share is for answers that have begun, and that grow.
//! - A new request must also leave a third of its own size free, so a much smaller one always fits.
//! - Answers that have begun come first, and then the oldest request. Others that fit may overtake it, but not for ever.
//! - If all who hold memory are waiting for more, the youngest of the large ones is refused.

use crate::heap;
use bytesize::ByteSize;
use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};
use tokio::sync::oneshot;

/// The account of memory that belongs to no request, and that nobody can wait for.
const STANDING: u64 = 0;
/// A request that has been overtaken so often leaves less free, and holds up all later ones but the tiny.
const MAX_OVERTAKES: usize = 128;
/// An answer that waits keeps its KV blocks, which the holders of the memory may in turn be waiting for.
const ANSWER_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shortage {
    /// The request would not fit even if it were alone.
    Never { needed: usize, limit: usize },
    /// Other requests hold the memory, and this one cannot wait for them.
    Crowded,
}

impl fmt::Display for Shortage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let size = |bytes: &usize| ByteSize(*bytes as u64).display().si();
        match self {
            Self::Never { needed, limit } => write!(
                formatter,
                "the request needs {} of memory, and one request may have {} of the requests' share. \
                 Ask for less, or raise `--max-cpu-memory` or `--max-request-memory`",
                size(needed),
                size(limit)
            ),
            Self::Crowded => {
                write!(formatter, "Model is overloaded: other requests hold all of `--max-request-memory`")
            }
        }
    }
}

#[derive(Clone)]
pub struct Share(Arc<Mutex<ShareState>>);

#[derive(Debug, PartialEq)]
pub struct Usage {
    pub capacity: usize,
    pub used: usize,
    pub waiters: usize,
}

/// One request's part of the share.
#[derive(Clone)]
pub struct Account(Arc<Holder>);

struct Holder {
    share: Share,
    id: u64,
}

/// Dropping it gives the bytes back, so it must outlive the memory that it stands for.
pub struct Lease {
    account: Account,
    bytes: usize,
    /// Whether it is for memory that serves all requests, which is granted as to an answer that has begun.
    is_common: bool,
}

#[derive(Default)]
struct ShareState {
    capacity: usize,
    max_waiters: usize,
    used: usize,
    /// What has been given back since the heap was last trimmed. The allocator may still hold it.
    untrimmed: usize,
    balances: HashMap<u64, Balance>,
    waiters: BTreeMap<Rank, Waiter>,
    last_id: u64,
}

#[derive(Default)]
struct Balance {
    held: usize,
    /// The part of `held` that no lease stands for, and that is given back when the account closes.
    kept: usize,
    waits: usize,
    /// How often later requests went ahead while it waited, over all its waits.
    overtakes: usize,
    is_answering: bool,
}

/// A place in the queue. The lowest comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_new: bool,
    account: u64,
    ticket: u64,
}

struct Waiter {
    bytes: usize,
    verdict: oneshot::Sender<Result<(), Shortage>>,
}

impl Share {
    pub fn new(capacity: usize, max_waiters: usize) -> Self {
        let balances = HashMap::from([(STANDING, Balance { is_answering: true, ..Balance::default() })]);
        Self(Arc::new(Mutex::new(ShareState { capacity, max_waiters, balances, ..ShareState::default() })))
    }

    pub fn set_capacity(&self, capacity: usize) {
        let mut state = self.state();
        state.capacity = capacity;
        state.settle();
    }

    pub fn set_max_waiters(&self, max_waiters: usize) {
        self.state().max_waiters = max_waiters;
    }

    pub fn open(&self) -> Account {
        let mut state = self.state();
        let id = state.next_id();
        state.balances.insert(id, Balance::default());
        Account(Arc::new(Holder { share: self.clone(), id }))
    }

    pub fn usage(&self) -> Usage {
        let state = self.state();
        Usage { capacity: state.capacity, used: state.used, waiters: state.waiters.len() }
    }

    fn state(&self) -> MutexGuard<'_, ShareState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Account {
    /// A lease of no bytes yet.
    pub fn lease(&self) -> Lease {
        Lease { account: self.clone(), bytes: 0, is_common: false }
    }

    /// Like [`Self::lease`], for one that is to become [standing](Lease::into_standing).
    pub fn common_lease(&self) -> Lease {
        Lease { account: self.clone(), bytes: 0, is_common: true }
    }

    pub async fn take(&self, bytes: usize) -> Result<Lease, Shortage> {
        let mut lease = self.lease();
        lease.resize(bytes).await?;
        Ok(lease)
    }

    /// Takes bytes that stay taken until the reply has been sent.
    pub async fn keep(&self, bytes: usize) -> Result<(), Shortage> {
        self.take(bytes).await.map(Lease::keep)
    }

    /// Gives back what is kept beyond these bytes.
    pub fn keep_only(&self, bytes: usize) {
        let mut state = self.state();
        let balance = state.balance(self.0.id);
        let surplus = balance.kept.saturating_sub(bytes);
        balance.kept -= surplus;
        state.release(self.0.id, surplus);
    }

    /// From now on this request comes before those that are not being answered, and is the last to be refused.
    pub fn begin_answering(&self) {
        self.state().balance(self.0.id).is_answering = true;
    }

    /// Awaits something that may in turn wait for other requests. This one does not count as working meanwhile.
    pub async fn stalled<T>(&self, wait: impl Future<Output = T>) -> T {
        struct Stall<'a>(&'a Account);
        impl Drop for Stall<'_> {
            fn drop(&mut self) {
                self.0.state().balance(self.0.0.id).waits -= 1;
            }
        }
        self.state().balance(self.0.id).waits += 1;
        let _stall = Stall(self);
        self.state().settle();
        wait.await
    }

    /// The maximum that one request may hold before it is answered.
    pub fn limit(&self) -> usize {
        self.state().limit()
    }

    fn state(&self) -> MutexGuard<'_, ShareState> {
        self.0.share.state()
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        if self.id != STANDING {
            let mut state = self.share.state();
            let kept = state.balance(self.id).kept;
            state.release(self.id, kept);
            state.balances.remove(&self.id);
        }
    }
}

impl Lease {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Waits if it grows. Safe to cancel.
    pub async fn resize(&mut self, bytes: usize) -> Result<(), Shortage> {
        let Some(mut wait) = self.ask(bytes)? else { return Ok(()) };
        let verdict = if wait.rank.is_new {
            (&mut wait.verdict).await
        } else {
            tokio::time::timeout(ANSWER_PATIENCE, &mut wait.verdict).await.map_err(|_| Shortage::Crowded)?
        };
        verdict.expect("every waiter gets a verdict")?;
        self.bytes = bytes;
        Ok(())
    }

    /// Like [`Self::resize`], but the shortage is `Crowded` where that would wait.
    pub fn try_resize(&mut self, bytes: usize) -> Result<(), Shortage> {
        let Some(mut wait) = self.ask(bytes)? else { return Ok(()) };
        wait.verdict.try_recv().unwrap_or(Err(Shortage::Crowded))?;
        self.bytes = bytes;
        Ok(())
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        let surplus = self.bytes.saturating_sub(bytes);
        if surplus > 0 {
            self.bytes = bytes;
            self.account.state().release(self.account.0.id, surplus);
        }
    }

    /// Leaves the bytes taken until the account closes.
    pub fn keep(mut self) {
        self.account.state().balance(self.account.0.id).kept += std::mem::take(&mut self.bytes);
    }

    /// Makes it outlive the request that first needed the memory.
    pub fn into_standing(mut self) -> Self {
        let (Holder { share, id }, bytes) = (&*self.account.0, std::mem::take(&mut self.bytes));
        let mut state = share.state();
        state.balance(*id).held -= bytes;
        state.balance(STANDING).held += bytes;
        state.settle();
        Self {
            account: Account(Arc::new(Holder { share: share.clone(), id: STANDING })),
            bytes,
            is_common: true,
        }
    }

    /// Joins the queue, unless the lease need not grow.
    fn ask(&mut self, total: usize) -> Result<Option<Wait>, Shortage> {
        if total <= self.bytes {
            self.shrink_to(total);
            return Ok(None);
        }
        let (account, bytes) = (self.account.0.id, total - self.bytes);
        let mut state = self.account.state();
        let Balance { held, is_answering, .. } = *state.balance(account);
        let is_new = !is_answering && !self.is_common;
        let (needed, limit) =
            (held.saturating_add(bytes), if is_new { state.limit() } else { state.capacity });
        if needed > limit {
            return Err(Shortage::Never { needed, limit });
        }
        let rank = Rank { is_new, account, ticket: state.next_id() };
        let (sender, verdict) = oneshot::channel();
        state.balance(account).waits += 1;
        state.waiters.insert(rank, Waiter { bytes, verdict: sender });
        state.settle();
        if rank.is_new && state.waiters.len() > state.max_waiters && state.waiters.contains_key(&rank) {
            state.decide(rank, Err(Shortage::Crowded));
        }
        Ok(Some(Wait { account: self.account.clone(), rank, bytes, verdict }))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// Dropping it leaves the queue, or gives back a grant that was never seen.
struct Wait {
    account: Account,
    rank: Rank,
    bytes: usize,
    verdict: oneshot::Receiver<Result<(), Shortage>>,
}

impl Drop for Wait {
    fn drop(&mut self) {
        let mut state = self.account.state();
        if state.waiters.contains_key(&self.rank) {
            state.decide(self.rank, Err(Shortage::Crowded));
            state.settle();
        } else if self.verdict.try_recv() == Ok(Ok(())) {
            state.release(self.rank.account, self.bytes);
        }
    }
}

impl ShareState {
    fn limit(&self) -> usize {
        (self.capacity / 2).min(self.unclaimed() / 4 * 3)
    }

    /// What the standing leases leave for requests.
    fn unclaimed(&self) -> usize {
        self.capacity.saturating_sub(self.balances[&STANDING].held)
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn balance(&mut self, account: u64) -> &mut Balance {
        self.balances.get_mut(&account).expect("the account is open")
    }

    fn release(&mut self, account: u64, bytes: usize) {
        self.balance(account).held -= bytes;
        self.used -= bytes;
        self.untrimmed += bytes;
        self.settle();
    }

    /// Grants what fits, and breaks a deadlock.
    fn settle(&mut self) {
        let (mut passed_over, mut is_barred) = (Vec::<Rank>::new(), false);
        for rank in Vec::from_iter(self.waiters.keys().copied()) {
            let (bytes, balance) = (self.waiters[&rank].bytes, &self.balances[&rank.account]);
            let (size, is_overdue) = (balance.held + bytes, balance.overtakes >= MAX_OVERTAKES);
            let for_smaller = size / if is_overdue { 16 } else { 3 };
            let left_free = if rank.is_new { self.unclaimed() / 4 + for_smaller } else { 0 };
            let is_tiny = size <= self.capacity / 64;
            if self.used + bytes + left_free <= self.capacity && (is_tiny || !is_barred) {
                self.decide(rank, Ok(()));
                for earlier in &passed_over {
                    self.balance(earlier.account).overtakes += 1;
                }
            } else {
                passed_over.push(rank);
                is_barred |= is_overdue;
            }
        }
        let Some(&last) = passed_over.last() else { return };
        let is_working =
            |(&id, balance): (&u64, &Balance)| id != STANDING && balance.held > 0 && balance.waits == 0;
        if self.balances.iter().any(is_working) {
            return;
        }
        // Nobody is going to give anything back.
        let fitting = passed_over.iter().find(|rank| self.used + self.waiters[rank].bytes <= self.capacity);
        let youngest_holder = passed_over.iter().rfind(|rank| self.balances[&rank.account].held > 0);
        // Refusing a small request would free too little to be of use.
        let is_large = |rank: &&Rank| rank.is_new && self.balances[&rank.account].held > self.capacity / 16;
        match (fitting, passed_over.iter().rfind(is_large).or(youngest_holder)) {
            (Some(&rank), _) => self.decide(rank, Ok(())),
            (None, Some(&rank)) => self.decide(rank, Err(Shortage::Crowded)),
            // What stands leaves too little for any of them.
            (None, None) => {
                self.decide(last, Err(Shortage::Crowded));
                self.settle();
            }
        }
    }

    fn decide(&mut self, rank: Rank, verdict: Result<(), Shortage>) {
        let waiter = self.waiters.remove(&rank).expect("it is waiting");
        self.balance(rank.account).waits -= 1;
        if verdict.is_ok() {
            self.balance(rank.account).held += waiter.bytes;
            self.used += waiter.bytes;
            if self.used + self.untrimmed > self.capacity {
                heap::trim();
                self.untrimmed = 0;
            }
        }
        let _ = waiter.verdict.send(verdict);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::{FutureExt, future::join_all};
    use std::{cell::Cell, pin::pin};
    use tokio::task::yield_now;

    fn taken(share: &Share, bytes: usize) -> Lease {
        share.open().take(bytes).now_or_never().expect("it need not wait").unwrap()
    }

    #[test]
    fn what_cannot_fit_alone_is_refused_at_once_with_both_sizes() {
        let refused = Share::new(1000, 8).open().take(501).now_or_never().unwrap();
        assert_eq!(refused.err(), Some(Shortage::Never { needed: 501, limit: 500 }));
    }

    #[test]
    fn a_large_request_waits_and_a_small_one_goes_past_it() {
        let share = Share::new(1000, 8);
        let (first, account) = (taken(&share, 400), share.open());
        let mut second = pin!(account.take(400));
        assert!(second.as_mut().now_or_never().is_none());
        drop((taken(&share, 100), first));
        assert_eq!(second.now_or_never().unwrap().unwrap().bytes(), 400);
        assert_eq!(share.usage().used, 0);
    }

    #[test]
    fn a_request_that_grows_in_steps_is_not_overtaken_for_ever() {
        for other_bytes in [10, 100] {
            let share = Share::new(1000, 8);
            let _steady = taken(&share, 150);
            let mut large = share.open().lease();
            let mut growing = pin!(async {
                for bytes in [470, 480, 490, 500] {
                    large.resize(bytes).await.unwrap();
                }
            });
            let mut overtakes = 0;
            while growing.as_mut().now_or_never().is_none() {
                drop(taken(&share, other_bytes));
                overtakes += 1;
                assert!(overtakes <= MAX_OVERTAKES);
            }
            assert_eq!(overtakes, MAX_OVERTAKES);
        }
    }

    #[tokio::test]
    async fn an_answer_can_grow_when_new_requests_have_filled_the_share() {
        let share = Share::new(1000, 8);
        let answering = share.open();
        answering.keep(10).await.unwrap();
        answering.begin_answering();
        let _others: Vec<_> = std::iter::from_fn(|| share.open().take(10).now_or_never()).collect();
        assert_eq!(answering.keep(250).now_or_never(), Some(Ok(())));
    }

    #[test]
    fn a_deadlock_costs_the_youngest_request_only() {
        let share = Share::new(1000, 8);
        let [mut oldest, mut middle, mut youngest] = [200; 3].map(|bytes| taken(&share, bytes));
        let standing = share.open().take(110).now_or_never().unwrap().unwrap().into_standing();
        let (mut first, mut second) = (pin!(oldest.resize(500)), pin!(middle.resize(500)));
        assert!(first.as_mut().now_or_never().is_none() && second.as_mut().now_or_never().is_none());
        assert_eq!(youngest.resize(500).now_or_never(), Some(Err(Shortage::Crowded)));
        drop(youngest);
        assert_eq!(first.now_or_never(), Some(Ok(())));
        assert!(second.now_or_never().is_none());
        drop(standing);
    }

    #[test]
    fn a_deadlock_spares_a_small_request() {
        let share = Share::new(1000, 8);
        let (mut large, mut small) = ([170; 4].map(|bytes| taken(&share, bytes)), taken(&share, 10));
        let mut waits = large.each_mut().map(|lease| Box::pin(lease.resize(500)));
        assert!(waits.iter_mut().all(|wait| wait.now_or_never().is_none()));
        assert!(small.resize(400).now_or_never().is_none());
        let verdicts = waits.each_mut().map(|wait| wait.now_or_never());
        assert_eq!(verdicts, [None, None, None, Some(Err(Shortage::Crowded))]);
    }

    #[test]
    fn the_queue_is_bounded() {
        let share = Share::new(1000, 1);
        let (_running, account) = (taken(&share, 500), share.open());
        let mut waiting = pin!(account.take(500));
        assert!(waiting.as_mut().now_or_never().is_none());
        assert_eq!(share.open().take(500).now_or_never().unwrap().err(), Some(Shortage::Crowded));
    }

    #[tokio::test]
    async fn any_traffic_ends_within_the_capacity_and_gives_everything_back() {
        for seed in 0..200 {
            let (share, served) = (Share::new(1000, 16), Cell::new(0));
            let request = async |number: u64| {
                let (mut random, account) = (fastrand::Rng::with_seed(seed * 100 + number), share.open());
                let mut lease = account.lease();
                for _ in 0..4 {
                    let bytes = random.usize(..1 << random.clone().u32(2..10));
                    match random.u8(..8) {
                        0 => _ = lease.resize(bytes).now_or_never(),
                        1 => _ = lease.try_resize(bytes),
                        2 => account.keep(bytes).await?,
                        3 => account.begin_answering(),
                        _ => lease.resize(bytes).await?,
                    }
                    assert!(share.usage().used <= 1000);
                    yield_now().await;
                }
                served.set(served.get() + 1);
                Ok::<_, Shortage>(())
            };
            join_all((0..24).map(request)).await;
            assert!(served.get() > 0);
            assert_eq!(share.usage(), Usage { capacity: 1000, used: 0, waiters: 0 });
        }
    }
}
