//! Which models have shards, and which must give theirs up: for sleep, and for several models under one budget.
//!
//! Each model has a [`Tenancy`]. Its requests take [`Hold`]s, and its launch follows the phases:
//!
//! ```text
//! Out ─► Queued ─► Loading ─► Serving ─► Leaving ─► Out
//! ```
//!
//! A model leaves only once nobody holds it. New requests for one that must leave wait, and then bring it back.

use std::{collections::VecDeque, time::Duration};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

/// For this long a model that has failed is not loaded again, since each attempt may displace others.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// What a loaded model takes, or what all of them may take together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Footprint {
    pub ram: u64,
    /// On the fullest GPU.
    pub gpu: u64,
}

impl Footprint {
    fn plus(self, other: Self) -> Self {
        Self { ram: self.ram + other.ram, gpu: self.gpu + other.gpu }
    }

    fn is_within(self, room: Self) -> bool {
        self.ram <= room.ram && self.gpu <= room.gpu
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Out,
    Queued,
    Loading,
    Serving,
    Leaving,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Departure {
    Told,
    Idle,
    Displaced,
}

struct Tenant {
    phase: Phase,
    footprint: Footprint,
    holds: usize,
    /// Whether a request has come since it last served or failed.
    is_wanted: bool,
    last_used: Instant,
    is_told_to_sleep: bool,
    is_displaced: bool,
    departures: u64,
    /// The latest failure's time and cause.
    failure: Option<(Instant, String)>,
}

impl Tenant {
    fn takes_requests(&self) -> bool {
        !self.is_told_to_sleep && !self.is_displaced && self.phase != Phase::Leaving
    }

    fn go_out(&mut self) {
        self.phase = Phase::Out;
        self.is_told_to_sleep = false;
        self.is_displaced = false;
        self.departures += 1;
    }
}

#[derive(Default)]
struct Ledger {
    room: Footprint,
    tenants: Vec<Tenant>,
    /// The models that wait for room. They get it in this order.
    queue: VecDeque<usize>,
}

impl Ledger {
    /// Lets in whoever fits, and displaces those who stand in the way of the next.
    fn settle(&mut self) {
        let mut displaced = Vec::new();
        while let Some(&next) = self.queue.front() {
            if self.tenants[next].holds == 0 {
                self.tenants[next].go_out();
            } else if self.fits(next, |_| true) {
                self.tenants[next].phase = Phase::Loading;
            } else {
                displaced = self.in_the_way_of(next);
                break;
            }
            self.queue.pop_front();
        }
        for (index, tenant) in self.tenants.iter_mut().enumerate() {
            tenant.is_displaced = displaced.contains(&index);
        }
    }

    /// Whether it fits beside those who stay. A model always fits alone, since its plan was made for that.
    fn fits(&self, newcomer: usize, stays: impl Fn(usize) -> bool) -> bool {
        let present =
            self.tenants.iter().enumerate().filter(|&(index, tenant)| {
                !matches!(tenant.phase, Phase::Out | Phase::Queued) && stays(index)
            });
        let taken = present.map(|(_, tenant)| tenant.footprint).reduce(Footprint::plus);
        taken.is_none_or(|taken| taken.plus(self.tenants[newcomer].footprint).is_within(self.room))
    }

    /// The models that must leave, beside those that are leaving. It is empty if one that is loading must come first.
    fn in_the_way_of(&self, newcomer: usize) -> Vec<usize> {
        let fits_without = |gone: &[usize]| {
            self.fits(newcomer, |index| self.tenants[index].phase != Phase::Leaving && !gone.contains(&index))
        };
        let mut gone: Vec<_> =
            (0..self.tenants.len()).filter(|&index| self.tenants[index].phase == Phase::Serving).collect();
        if !fits_without(&gone) {
            return Vec::new();
        }
        // The one that has been idle longest comes first. A busy one that was chosen stays so, or none would drain.
        gone.sort_by_key(|&index| {
            let tenant = &self.tenants[index];
            (tenant.holds > 0, tenant.holds > 0 && tenant.takes_requests(), tenant.last_used)
        });
        // From the last on, each is spared if the room is made without it.
        for place in (0..gone.len()).rev() {
            let spared = gone.remove(place);
            if !fits_without(&gone) {
                gone.insert(place, spared);
            }
        }
        gone
    }
}

#[derive(Clone, Default)]
pub struct Residency(watch::Sender<Ledger>);

impl Residency {
    pub fn set_room(&self, room: Footprint) {
        self.0.send_modify(|ledger| {
            ledger.room = room;
            ledger.settle();
        });
    }

    pub fn add_model(&self) -> Tenancy {
        let index = self.0.borrow().tenants.len();
        let tenant = Tenant {
            phase: Phase::Out,
            footprint: Footprint::default(),
            holds: 0,
            is_wanted: false,
            last_used: Instant::now(),
            is_told_to_sleep: false,
            is_displaced: false,
            departures: 0,
            failure: None,
        };
        self.0.send_modify(|ledger| ledger.tenants.push(tenant));
        Tenancy { ledger: self.0.clone(), index }
    }
}

/// One model's place. A wait and the change that follows it are one step, since the runtime has one thread.
#[derive(Clone)]
pub struct Tenancy {
    ledger: watch::Sender<Ledger>,
    index: usize,
}

/// The model keeps its shards until this is dropped.
pub struct Hold(Tenancy);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.change(|tenant| {
            tenant.holds -= 1;
            tenant.last_used = Instant::now();
        });
    }
}

/// What requests call.
impl Tenancy {
    /// Whether [`Self::hold`] would return at once, with a hold.
    pub fn is_open(&self) -> bool {
        self.read(|tenant| tenant.phase == Phase::Serving && tenant.takes_requests())
    }

    /// Has the model loaded if it is not, and waits for that. The error is the cause of its failure.
    pub async fn hold(&self) -> Result<Hold, String> {
        self.until(Tenant::takes_requests).await;
        let earlier = self.read(|tenant| tenant.failure.clone());
        if let Some((_, cause)) = earlier.as_ref().filter(|(at, _)| at.elapsed() < PAUSE_AFTER_FAILURE) {
            return Err(cause.clone());
        }
        self.change(|tenant| {
            tenant.holds += 1;
            tenant.is_wanted |= tenant.phase != Phase::Serving;
        });
        let hold = Hold(self.clone());
        self.until(|tenant| tenant.phase == Phase::Serving || tenant.failure != earlier).await;
        match self.read(|tenant| tenant.failure.clone()) {
            Some((_, cause)) => Err(cause),
            None => Ok(hold),
        }
    }

    /// Returns once the requests that it has are answered, and its shards are gone.
    pub async fn sleep(&self) {
        if self.read(|tenant| tenant.phase == Phase::Out) {
            return;
        }
        let departures = self.read(|tenant| tenant.departures);
        self.change(|tenant| tenant.is_told_to_sleep = true);
        self.until(|tenant| tenant.departures > departures).await;
    }
}

/// What the model's launch calls.
impl Tenancy {
    pub async fn until_wanted(&self) {
        self.until(|tenant| tenant.is_wanted && tenant.holds > 0).await;
    }

    /// Waits for this much room, in place of what it has. It is false if all its requests have left meanwhile.
    pub async fn claim(&self, footprint: Footprint) -> bool {
        self.ledger.send_modify(|ledger| {
            let tenant = &mut ledger.tenants[self.index];
            let had_its_turn = tenant.phase == Phase::Loading;
            if !(had_its_turn && footprint.is_within(tenant.footprint)) {
                tenant.phase = Phase::Queued;
                ledger.queue.insert(if had_its_turn { 0 } else { ledger.queue.len() }, self.index);
            }
            tenant.footprint = footprint;
            ledger.settle();
        });
        self.until(|tenant| tenant.phase != Phase::Queued).await;
        self.read(|tenant| tenant.phase == Phase::Loading)
    }

    pub fn begin_serving(&self) {
        self.change(|tenant| {
            tenant.phase = Phase::Serving;
            tenant.is_wanted = false;
            tenant.failure = None;
            tenant.last_used = Instant::now();
        });
    }

    /// Returns when the shards are to go, after which no request gets a hold until [`Self::leave`]. Safe to cancel.
    pub async fn until_departure(&self, max_idle: Option<Duration>) -> Departure {
        let mut changes = self.ledger.subscribe();
        loop {
            changes.mark_unchanged();
            let deadline =
                self.read(|tenant| Some(tenant.last_used + max_idle.filter(|_| tenant.holds == 0)?));
            let departure = self.read(|tenant| match tenant.holds {
                1.. => None,
                _ if tenant.is_told_to_sleep => Some(Departure::Told),
                _ if tenant.is_displaced => Some(Departure::Displaced),
                _ => deadline.filter(|&deadline| deadline <= Instant::now()).map(|_| Departure::Idle),
            });
            if let Some(departure) = departure {
                self.begin_leaving();
                return departure;
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
            }
        }
    }

    pub fn begin_leaving(&self) {
        self.change(|tenant| tenant.phase = Phase::Leaving);
    }

    /// Its memory is free. With a cause, the requests that wait for it fail.
    pub fn leave(&self, failure: Option<String>) {
        self.ledger.send_modify(|ledger| {
            ledger.queue.retain(|&queued| queued != self.index);
            let tenant = &mut ledger.tenants[self.index];
            tenant.go_out();
            if let Some(cause) = failure {
                tenant.failure = Some((Instant::now(), cause));
                tenant.is_wanted = false;
            }
            ledger.settle();
        });
    }
}

impl Tenancy {
    fn read<T>(&self, read: impl FnOnce(&Tenant) -> T) -> T {
        read(&self.ledger.borrow().tenants[self.index])
    }

    fn change(&self, change: impl FnOnce(&mut Tenant)) {
        self.ledger.send_modify(|ledger| {
            change(&mut ledger.tenants[self.index]);
            ledger.settle();
        });
    }

    async fn until(&self, holds: impl Fn(&Tenant) -> bool) {
        let _ = self.ledger.subscribe().wait_for(|ledger| holds(&ledger.tenants[self.index])).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;
    use std::pin::pin;

    fn ram(ram: u64) -> Footprint {
        Footprint { ram, gpu: 0 }
    }

    fn models<const N: usize>(room: u64) -> [Tenancy; N] {
        let residency = Residency::default();
        residency.set_room(ram(room));
        std::array::from_fn(|_| residency.add_model())
    }

    async fn load(model: &Tenancy, bytes: u64) -> Hold {
        let launch = async {
            model.until_wanted().await;
            assert!(model.claim(ram(bytes)).await);
            model.begin_serving();
        };
        tokio::join!(model.hold(), launch).0.unwrap()
    }

    fn departs(model: &Tenancy) -> bool {
        model.until_departure(None).now_or_never().is_some()
    }

    #[tokio::test]
    async fn room_is_made_by_bytes_from_the_longest_idle_and_no_model_goes_for_nothing() {
        let [small, older, newer, newcomer] = models(100);
        for (model, bytes) in [(&small, 5), (&older, 45), (&newer, 45)] {
            load(model, bytes).await;
        }
        let mut loading = pin!(load(&newcomer, 50));
        assert!(loading.as_mut().now_or_never().is_none());
        assert_eq!([&small, &older, &newer].map(departs), [false, true, false]);
        assert!(loading.as_mut().now_or_never().is_none());
        older.leave(None);
        loading.await;
    }

    #[tokio::test]
    async fn a_busy_model_finishes_its_answers_and_its_later_requests_wait_their_turn() {
        let [busy, newcomer] = models(100);
        let answer = load(&busy, 60).await;
        let (mut loading, mut later) = (pin!(load(&newcomer, 60)), pin!(busy.hold()));
        assert!(loading.as_mut().now_or_never().is_none() && later.as_mut().now_or_never().is_none());
        assert!(!departs(&busy));
        drop(answer);
        assert!(departs(&busy));
        busy.leave(None);
        let _answer = loading.await;
        assert!(later.as_mut().now_or_never().is_none() && busy.until_wanted().now_or_never().is_some());
    }

    #[tokio::test]
    async fn a_model_that_is_loading_is_not_displaced() {
        let [first, second] = models(100);
        let mut waiting = pin!(first.hold());
        assert!(waiting.as_mut().now_or_never().is_none() && first.claim(ram(60)).await);
        let mut loading = pin!(load(&second, 60));
        assert!(loading.as_mut().now_or_never().is_none());
        assert!(first.read(Tenant::takes_requests));
    }

    #[tokio::test]
    async fn a_failure_ends_the_waits_and_is_not_tried_again_at_once() {
        let [model] = models(100);
        let mut waiting = pin!(model.hold());
        assert!(waiting.as_mut().now_or_never().is_none() && model.claim(ram(60)).await);
        model.leave(Some("broken".into()));
        assert!(model.until_wanted().now_or_never().is_none());
        assert_eq!([waiting.await.err(), model.hold().await.err()], [(); 2].map(|()| Some("broken".into())));
    }
}
