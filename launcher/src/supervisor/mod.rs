//! Spawns, watches, restarts and stops the Python processes.

mod blame;
mod child;
mod deadline;
mod fork_parent;
mod group;
mod hosts;
mod oom;
mod pinned;
mod private_folder;
mod processes;
mod quantizer;
mod ranks;
mod shortage;
mod sockets;
mod watchdog;

use crate::{
    driver::{self, Links},
    failure::{Failure, Name},
    observe::metrics::{RESTARTS, SLEEPS},
    proto::control::Deployment,
    residency::{Departure, Tenancy},
    scheduler::PoolSpec,
    status::{SharedStatus, State},
};
pub use fork_parent::{KEY_VARIABLES, no_python, python};
use group::{Group, Started};
pub use hosts::{Cluster, Roster, TOKEN_VARIABLE, Token, Worker, check_interface, report_to_leader, terms};
pub use processes::Processes;
pub use quantizer::{Quantizer, RESUME_HINT};
pub use ranks::ranks_of;
pub use sockets::Sockets;
use std::time::{Duration, Instant};
use tokio::task::JoinHandle;
use tracing::{info, warn};

/// A group that has served this long did not fail to start, even if nobody asked it anything.
const PROVEN_AFTER: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// How often a start is repeated for a cause that may pass by itself. The pauses add up to half a minute.
const PASSING_RETRIES: u32 = 7;

#[derive(Clone, Copy)]
pub struct Policy {
    pub max_restarts: u32,
    pub step_timeout: Duration,
    pub sleep_after: Option<Duration>,
}

/// Keeps one group of shards alive.
pub struct Supervisor<'a> {
    processes: &'a mut Processes,
    /// Its limits are final once the shards have started.
    pub deployment: Deployment,
    sockets: &'a Sockets,
    roster: Option<&'a Roster>,
    policy: Policy,
    status: SharedStatus,
    group: Option<Group>,
    /// Whether a group failed to be forked whole, so that some of its shards may live.
    may_have_strays: bool,
    pools: Option<Vec<PoolSpec>>,
    /// The deployment's, or less if a GPU had less room than planned. It is known once the shards have started.
    pub max_total_tokens: u32,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        processes: &'a mut Processes,
        deployment: Deployment,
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
            policy,
            status,
            group: None,
            may_have_strays: false,
            pools: None,
            max_total_tokens: 0,
        }
    }

    /// The first start is not retried, unless a host was lost, a file touched, or a kernel crashed in its trial.
    /// What else fails now would fail again.
    pub async fn start(&mut self) -> Result<Links, Failure> {
        let mut started = self.start_patiently().await;
        while let Some(lost) = started.as_ref().err().filter(|failure| failure.host_is_lost) {
            warn!("The shards will start again when every host is back, because {}", lost.cause);
            started = self.restart_after(Duration::ZERO).await;
        }
        started.map_err(|failure| failure.with(|facts| facts.name = Name::ShardCannotStart))
    }

    /// Starts the shards for requests that are waiting, and so tries again as after any other death.
    pub async fn wake(&mut self) -> Result<Links, Failure> {
        let mut attempts = 0;
        loop {
            let failure = match self.start().await {
                Err(failure) if !failure.permanent && attempts < self.policy.max_restarts => failure,
                outcome => return outcome,
            };
            warn!("Starting the shards again, because {}", failure.cause);
            self.status.send_modify(|status| status.last_failure = Some(failure.cause.clone()));
            self.end_generation(attempts.checked_sub(1).map_or(Duration::ZERO, backoff)).await;
            attempts += 1;
        }
    }

    /// It is known once the shards have started.
    pub fn pools(&self) -> Vec<PoolSpec> {
        self.pools.clone().unwrap_or_default()
    }

    /// Serves through `links` and through those of every later group. It returns to give up, or once it has ended
    /// the shards for the model to sleep.
    pub async fn keep_alive(
        &mut self,
        driver: &driver::Handle,
        links: Links,
        driving: &mut JoinHandle<()>,
        tenancy: &Tenancy,
    ) -> Result<(), Failure> {
        let departure = unless_driver_ends(driving, self.serve_and_restart(driver, links, tenancy)).await?;
        driver.save_prefixes().await;
        driver.detach().await;
        self.stop_group().await;
        metrics::counter!(SLEEPS).increment(1);
        self.status.send_modify(|status| {
            status.enter(State::Sleeping);
            status.sleeps += 1;
        });
        let reason = match departure {
            Departure::Told => "`/sleep` was called",
            Departure::Idle => "`--sleep-after` has passed",
            Departure::Displaced => "another model needs the memory",
        };
        info!("Asleep, because {reason}. A request wakes the model");
        Ok(())
    }

    async fn serve_and_restart(
        &mut self,
        driver: &driver::Handle,
        links: Links,
        tenancy: &Tenancy,
    ) -> Result<Departure, Failure> {
        let (mut started, mut in_a_row) = (Ok(links), 0);
        let mut first_failure: Option<Failure> = None;
        loop {
            let began = Instant::now();
            let (failure, served) = match started {
                Ok(links) => match self.serve(driver, links, tenancy).await {
                    Ok(departure) => return Ok(departure),
                    Err(failure) => (failure, began.elapsed()),
                },
                Err(failure) => (failure, Duration::ZERO),
            };
            if self.policy.max_restarts == 0 && !failure.host_is_lost {
                return Err(failure);
            }
            self.status.send_modify(|status| {
                status.enter(State::Recovering);
                status.reason = failure.cause.clone();
                status.last_failure = Some(failure.cause.clone());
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
                return Err(give_up(failure, first_failure, in_a_row));
            }

            let pause = in_a_row.checked_sub(1).map_or(Duration::ZERO, backoff);
            in_a_row += 1;
            failure.details.iter().for_each(|line| warn!("{}", crate::observe::logs::printable(line)));
            let (cause, max_restarts) = (&failure.cause, self.policy.max_restarts);
            warn!(
                "Restarting the shards (attempt {in_a_row} of {max_restarts}, after {} ms), because {cause}",
                pause.as_millis()
            );
            first_failure.get_or_insert(failure);
            started = self.restart_after(pause).await;
        }
    }

    async fn restart_after(&mut self, pause: Duration) -> Result<Links, Failure> {
        self.end_generation(pause).await;
        self.start_patiently().await
    }

    async fn end_generation(&mut self, pause: Duration) {
        self.stop_group().await;
        tokio::time::sleep(pause).await;
        metrics::counter!(RESTARTS).increment(1);
        self.status.send_modify(|status| status.restarts += 1);
    }

    /// Tries again after a failure that is the host's and not the shards'. `--max-restarts` does not count these.
    async fn start_patiently(&mut self) -> Result<Links, Failure> {
        let mut retries = 0;
        loop {
            let failure = match self.start_group().await {
                Ok(links) => return Ok(links),
                Err(failure) => failure,
            };
            if let Some(trial) =
                failure.trial.as_ref().filter(|trial| !self.deployment.crashed_trials.contains_key(*trial))
            {
                failure.details.iter().for_each(|line| warn!("{}", crate::observe::logs::printable(line)));
                warn!(
                    "Starting the shards again without `{trial}`, because {} as it was tried",
                    failure.cause
                );
                self.deployment.crashed_trials.insert(trial.clone(), failure.cause.clone());
                self.end_generation(Duration::ZERO).await;
                continue;
            }
            let shortage = shortage::hint(&failure.cause).filter(|_| self.pools.is_some());
            if shortage.is_none() && !pinned::was_touched(&failure) {
                return Err(failure);
            }
            if retries == PASSING_RETRIES {
                return Err(failure.with(|facts| {
                    facts.permanent = true;
                    facts.hint =
                        facts.hint.take().filter(|hint| hint != blame::BUG_HINT).or(shortage.map(Into::into));
                }));
            }
            let pause = backoff(retries);
            retries += 1;
            warn!("Starting the shards again in {} ms, because {}", pause.as_millis(), failure.cause);
            self.status.send_modify(|status| status.reason = failure.cause.clone());
            self.end_generation(pause).await;
        }
    }

    async fn serve(
        &mut self,
        driver: &driver::Handle,
        links: Links,
        tenancy: &Tenancy,
    ) -> Result<Departure, Failure> {
        let broken = driver.attach(links);
        self.status.send_modify(|status| {
            if let Some(since) = status.recovering_since {
                info!("Serving again after {:.2} s", since.elapsed().as_secs_f64());
            }
            status.enter(State::Ready);
        });
        let sleep_after = self.policy.sleep_after;
        let work = async {
            tokio::select! {
                biased;
                // Without a sender the driver has died, which `unless_driver_ends` reports.
                Ok(broken) = broken => Err(broken),
                departure = tenancy.until_departure(sleep_after) => Ok(departure),
            }
        };
        self.group.as_mut().expect("links come with a group").supervise(work).await
    }

    async fn start_group(&mut self) -> Result<Links, Failure> {
        let workers = match self.roster {
            Some(roster) => roster.gather(&mut self.deployment, &self.status).await,
            None => Vec::new(),
        };
        self.processes.files.verify().await?;
        let mut parent = self.processes.parent().await?;
        self.may_have_strays = true;
        let group = Group::fork(
            &mut parent,
            &self.deployment,
            self.sockets,
            workers,
            self.policy.step_timeout,
            self.status.clone(),
        )
        .await?;
        drop(parent);
        self.may_have_strays = false;
        let started = self.group.insert(group).start(self.sockets, self.pools.as_deref()).await;
        // This comes first, since a file that is being written also makes shards fail.
        self.processes.files.confirm_untouched().await?;
        let Started { links, pools, max_total_tokens } = started?;
        if self.pools.replace(pools).is_none() {
            self.max_total_tokens = max_total_tokens;
            self.deployment.has_served = true;
        }
        let planned = self.deployment.max_total_tokens;
        if self.max_total_tokens < planned {
            let warning = format!(
                "Requests may have {} tokens, and not the {planned} of the plan: no more fit on the GPU",
                self.max_total_tokens
            );
            warn!("{warning}");
            self.status.send_modify(|status| status.warnings.push(warning));
        }
        Ok(links)
    }

    pub async fn stop_group(&mut self) {
        self.processes.stop_unless_running().await;
        let reaped = match self.group.take() {
            Some(group) => group.stop().await,
            None => !std::mem::take(&mut self.may_have_strays),
        };
        if !reaped {
            self.processes.stop().await;
        }
        self.status.send_modify(|status| status.shards.clear());
    }
}

fn backoff(doublings: u32) -> Duration {
    (FIRST_BACKOFF * (1 << doublings.min(16))).min(LONGEST_BACKOFF)
}

/// What kept the last restart from working is why the server ends. `first` began the restarts.
fn give_up(last: Failure, first: Option<Failure>, restarts: u32) -> Failure {
    last.with(|facts| {
        facts.name = Name::ShardFailed;
        let Some(first) = first else { return };
        if facts.permanent {
            facts.details.push(format!("The shards were being restarted, because {}.", first.cause));
        } else {
            let origin =
                if first.cause == facts.cause { String::new() } else { format!(", after {}", first.cause) };
            facts.cause += &format!(" ({restarts} of {restarts} restarts made no progress{origin})");
        }
    })
}

/// The scheduler holds the only copy of every request, so its death cannot be recovered from.
async fn unless_driver_ends<T>(
    driving: &mut JoinHandle<()>,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    tokio::select! {
        biased;
        ended = driving => {
            let how = ended.err().map_or_else(|| "it returned".into(), |panic| panic.to_string());
            Err(Failure::new(Name::WebserverFailed, format!("the scheduler stopped: {how}")).with_hint(blame::BUG_HINT))
        }
        outcome = work => outcome,
    }
}

#[tokio::test]
async fn a_dead_scheduler_is_fatal() {
    let mut driving = tokio::spawn(async { panic!("a block was lost") });
    let failure = unless_driver_ends::<()>(&mut driving, std::future::pending()).await.unwrap_err();
    assert_eq!(failure.name, Name::WebserverFailed);
    assert!(failure.cause.contains("a block was lost"), "{}", failure.cause);
}
