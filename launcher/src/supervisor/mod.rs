//! Spawns, watches, restarts and stops the Python processes.

mod blame;
mod child;
mod fork_parent;
mod group;
mod hosts;
mod oom;
mod processes;
mod ranks;
mod sockets;
mod stamps;
mod watchdog;

use crate::{
    driver::{self, Links},
    failure::{Failure, Name},
    proto::control::Deployment,
    scheduler::PoolSpec,
    status::{SharedStatus, State},
    telemetry,
};
pub use fork_parent::{no_python, python};
use group::Group;
pub use hosts::{Cluster, Roster, TOKEN_VARIABLE, Token, Worker, check_interface, report_to_leader, terms};
pub use processes::{Processes, download_weights};
pub use ranks::ranks_of;
pub use sockets::Sockets;
use stamps::Stamps;
use std::{
    convert::Infallible,
    time::{Duration, Instant},
};
use tokio::task::JoinHandle;
use tracing::{info, warn};

/// A group that has served this long did not fail to start, even if nobody asked it anything.
const PROVEN_AFTER: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Policy {
    pub max_restarts: u32,
    pub step_timeout: Duration,
}

/// Keeps one group of shards alive.
pub struct Supervisor<'a> {
    processes: &'a mut Processes,
    /// Its limits are final once the shards have started.
    pub deployment: Deployment,
    sockets: &'a Sockets,
    roster: Option<&'a Roster>,
    stamps: Stamps,
    policy: Policy,
    status: SharedStatus,
    group: Option<Group>,
    pools: Option<Vec<PoolSpec>>,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        processes: &'a mut Processes,
        deployment: Deployment,
        files: &[String],
        sockets: &'a Sockets,
        roster: Option<&'a Roster>,
        policy: Policy,
        status: SharedStatus,
    ) -> Self {
        Self {
            processes,
            deployment,
            sockets,
            roster,
            stamps: Stamps::take(files),
            policy,
            status,
            group: None,
            pools: None,
        }
    }

    /// The first start is not retried, unless a host was lost: what else fails now would fail again.
    pub async fn start(&mut self) -> Result<(Links, Vec<PoolSpec>), Failure> {
        let mut started = self.start_group().await;
        while let Some(lost) = started.as_ref().err().filter(|failure| failure.host_is_lost) {
            warn!("The shards will start again when every host is back, because {}", lost.cause);
            started = self.restart_after(Duration::ZERO).await;
        }
        let links = started.map_err(|failure| failure.with(|facts| facts.name = Name::ShardCannotStart))?;
        Ok((links, self.pools.clone().unwrap_or_default()))
    }

    /// Serves through `links` and through those of every later group, and returns only to give up.
    pub async fn keep_alive(
        &mut self,
        driver: &driver::Handle,
        links: Links,
        driving: JoinHandle<()>,
    ) -> Failure {
        unless_driver_ends(driving, self.serve_and_restart(driver, links)).await
    }

    async fn serve_and_restart(&mut self, driver: &driver::Handle, links: Links) -> Failure {
        let (mut started, mut in_a_row) = (Ok(links), 0);
        // If restarts fail too, the failure that began it all is the one to report.
        let mut first_failure: Option<Failure> = None;
        loop {
            let began = Instant::now();
            let (failure, served) = match started {
                Ok(links) => (self.serve(driver, links).await, began.elapsed()),
                Err(failure) => (failure, Duration::ZERO),
            };
            if self.policy.max_restarts == 0 && !failure.host_is_lost {
                return failure;
            }
            self.status.send_modify(|status| {
                status.enter(State::Recovering);
                status.reason = failure.cause.clone();
            });
            // The time that it took to notice a stall was not spent serving.
            if driver.detach().await || served > PROVEN_AFTER + self.policy.step_timeout {
                (in_a_row, first_failure) = (0, None);
            }
            if failure.host_is_lost {
                warn!("The shards will restart when every host is back, because {}", failure.cause);
                started = self.restart_after(Duration::ZERO).await;
                continue;
            }
            if failure.permanent || in_a_row == self.policy.max_restarts {
                return give_up(failure, first_failure, in_a_row);
            }

            let pause = in_a_row
                .checked_sub(1)
                .map_or(Duration::ZERO, |doublings| FIRST_BACKOFF * (1 << doublings.min(16)));
            let pause = pause.min(LONGEST_BACKOFF);
            in_a_row += 1;
            failure.details.iter().for_each(|line| warn!("{}", crate::logging::printable(line)));
            let (cause, most) = (&failure.cause, self.policy.max_restarts);
            warn!(
                "Restarting the shards (attempt {in_a_row} of {most}, after {} ms), because {cause}",
                pause.as_millis()
            );
            first_failure.get_or_insert(failure);
            started = self.restart_after(pause).await;
        }
    }

    async fn restart_after(&mut self, pause: Duration) -> Result<Links, Failure> {
        self.stop_group().await;
        tokio::time::sleep(pause).await;
        metrics::counter!(telemetry::RESTARTS).increment(1);
        self.status.send_modify(|status| status.restarts += 1);
        self.start_group().await
    }

    async fn serve(&mut self, driver: &driver::Handle, links: Links) -> Failure {
        let broken = driver.attach(links);
        self.status.send_modify(|status| {
            if let Some(since) = status.recovering_since {
                info!("Serving again after {:.2} s", since.elapsed().as_secs_f64());
            }
            status.enter(State::Ready);
        });
        let until_broken = async {
            match broken.await {
                Ok(broken) => Err::<Infallible, _>(broken),
                // The driver has died, which `unless_driver_ends` reports.
                Err(_) => std::future::pending().await,
            }
        };
        let Err(failure) =
            self.group.as_mut().expect("links come with a group").supervise(until_broken).await;
        failure
    }

    async fn start_group(&mut self) -> Result<Links, Failure> {
        let workers = match self.roster {
            Some(roster) => roster.gather(&mut self.deployment, &self.status).await,
            None => Vec::new(),
        };
        self.stamps.check()?;
        let parent = self.processes.parent().await?;
        let group = Group::fork(
            parent,
            &self.deployment,
            self.sockets,
            workers,
            self.policy.step_timeout,
            self.status.clone(),
        );
        let (links, pools) =
            self.group.insert(group.await?).start(self.sockets, self.pools.as_deref()).await?;
        // Again, since the files may have changed while they were being read.
        self.stamps.check()?;
        self.pools = Some(pools);
        Ok(links)
    }

    async fn stop_group(&mut self) {
        let reaped = match self.group.take() {
            Some(group) => group.stop().await,
            None => false,
        };
        if !reaped {
            self.processes.stop().await;
        }
        self.status.send_modify(|status| status.shards.clear());
    }
}

fn give_up(last: Failure, first: Option<Failure>, restarts: u32) -> Failure {
    let failure = match first {
        Some(first) if last.permanent => last.with(|facts| {
            facts.details.push(format!("The shards were being restarted, because {}.", first.cause));
        }),
        Some(first) => first.with(|facts| {
            facts.details.push(format!("The last restart ended when {}.", last.cause));
            facts.cause += &format!(" ({restarts} of {restarts} restarts made no progress)");
        }),
        None => last,
    };
    failure.with(|facts| facts.name = Name::ShardFailed)
}

/// The scheduler holds the only copy of every request, so its death cannot be recovered from.
async fn unless_driver_ends(driving: JoinHandle<()>, work: impl Future<Output = Failure>) -> Failure {
    tokio::select! {
        biased;
        ended = driving => {
            let how = ended.err().map_or_else(|| "it returned".into(), |panic| panic.to_string());
            Failure::new(Name::WebserverFailed, format!("the scheduler stopped: {how}")).with_hint(blame::BUG_HINT)
        }
        failure = work => failure,
    }
}

#[tokio::test]
async fn a_dead_scheduler_is_fatal() {
    let driving = tokio::spawn(async { panic!("a block was lost") });
    let failure = unless_driver_ends(driving, std::future::pending()).await;
    assert_eq!(failure.name, Name::WebserverFailed);
    assert!(failure.cause.contains("a block was lost"), "{}", failure.cause);
}
