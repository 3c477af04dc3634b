//! One generation of shards, from their fork to their first failure.

use super::{
    blame,
    child::{Event, Exit},
    deadline::{SILENT_WORK, within},
    fork_parent::ForkParent,
    hosts::{self, HostEvent, Member},
    oom::OomKills,
    ranks::{self, Ranks, SERVING},
    sockets::Sockets,
    watchdog::{Stall, Watchdog},
};
use crate::{
    driver::{self, BrokenLink, Links},
    failure::{Failure, Name},
    observe::logs::Progress,
    proto::{
        control::{Deployment, ShardJob, report::Report},
        hosts::Start,
        shard::{InfoRequest, WarmupRequest, shard_client::ShardClient},
    },
    scheduler::PoolSpec,
    status::SharedStatus,
};
use futures_util::future::try_join_all;
use std::time::{Duration, Instant};
use tokio::{
    sync::mpsc,
    time::{Interval, MissedTickBehavior, interval},
};
use tracing::info;

/// How long a symptom (a broken link, a failed collective) waits for the death that caused it.
const CAUSE_WAIT: Duration = Duration::from_secs(3);

const JOINING: &str = "joining";
const LOADED: &str = "loaded";

struct Shard {
    phase: String,
    phase_began: Instant,
    /// Bytes read, and to read.
    loading: (u64, u64),
    /// The kernel that it is trying out, or nothing.
    trial: String,
    exited: bool,
}

struct Death {
    failure: Failure,
    /// It is probably the echo of another.
    is_knock_on: bool,
}

enum Happening {
    Tick,
    Here(u32, Event),
    Elsewhere(HostEvent),
}

struct Inbox {
    here: mpsc::UnboundedReceiver<(u32, Event)>,
    elsewhere: mpsc::UnboundedReceiver<HostEvent>,
    ticks: Interval,
}

impl Inbox {
    async fn next(&mut self) -> Happening {
        tokio::select! {
            biased;
            Some((rank, event)) = self.here.recv() => Happening::Here(rank, event),
            Some(event) = self.elsewhere.recv() => Happening::Elsewhere(event),
            _ = self.ticks.tick() => Happening::Tick,
        }
    }
}

pub struct Started {
    pub links: Links,
    pub pools: Vec<PoolSpec>,
    /// The longest sequence that every rank has room for.
    pub max_total_tokens: u32,
}

pub struct Group {
    generation: u32,
    /// Of all hosts.
    shards: Vec<Shard>,
    own: Ranks,
    /// Hosts 1 and up.
    workers: Vec<Member>,
    /// Those of them that were told to shut down.
    leaving: Vec<u32>,
    inbox: Inbox,
    watchdog: Watchdog,
    step_timeout: Duration,
    oom_kills: OomKills,
    progress: Progress,
    status: SharedStatus,
}

impl Group {
    pub async fn fork(
        parent: &mut ForkParent,
        deployment: &Deployment,
        sockets: &Sockets,
        workers: Vec<Member>,
        step_timeout: Duration,
        status: SharedStatus,
    ) -> Result<Self, Failure> {
        let generation = status.borrow().restarts + status.borrow().sleeps;
        let watchdog = Watchdog::new(deployment.shards, step_timeout);
        let (heartbeat_seconds, oom_kills) = (watchdog.period().as_secs_f64(), OomKills::new());
        let network =
            workers.first().map(|worker| hosts::network(worker.sees_leader_at, sockets)).transpose()?;
        let deployed = Some(deployment.clone());
        let start = Start { generation, deployment: deployed.clone(), heartbeat_seconds };
        let job =
            ShardJob { deployment: deployed, generation, heartbeat_seconds, network, ..Default::default() };
        let ((own_events, here), (host_events, elsewhere)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        metrics::gauge!(crate::observe::metrics::LOADED_BYTES).set(0);
        sockets.renew()?;
        let own = Ranks::fork(parent, job, sockets, own_events).await?;
        status.send_modify(|status| {
            status.shards = own.statuses.clone();
            let others = own.statuses.len() as u32..deployment.shards;
            status.shards.extend(others.map(|rank| ranks::status_of(deployment, rank)));
        });
        let tunnels = workers.iter().map(|worker| worker.tunnel(sockets)).collect::<Result<Vec<_>, _>>()?;
        for (worker, tunnel) in workers.iter().zip(tunnels) {
            worker.start(start.clone(), tunnel, host_events.clone());
        }

        let starting = |_| Shard {
            phase: ranks::STARTING.into(),
            phase_began: Instant::now(),
            loading: (0, 0),
            trial: String::new(),
            exited: false,
        };
        let mut ticks = interval(watchdog.period());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            generation,
            shards: (0..deployment.shards).map(starting).collect(),
            own,
            workers,
            leaving: Vec::new(),
            inbox: Inbox { here, elsewhere, ticks },
            watchdog,
            step_timeout,
            oom_kills,
            progress: Progress::default(),
            status,
        })
    }

    /// Waits for the shards to load, and warms them up. After a restart the cache must be as `earlier`.
    pub async fn start(
        &mut self,
        sockets: &Sockets,
        earlier: Option<&[PoolSpec]>,
    ) -> Result<Started, Failure> {
        while self.shards.iter().any(|shard| shard.phase != LOADED) {
            let happening = self.inbox.next().await;
            self.handle(happening).await?;
        }
        self.progress = Progress::default();

        let ranks = 0..self.shards.len() as u32;
        let broken = |rank, error: &dyn std::fmt::Display| BrokenLink { rank, cause: error.to_string() };
        // The socket of another host's rank is the near end of a tunnel.
        let connections = try_join_all(ranks.clone().map(|rank| async move {
            let client = ShardClient::connect(format!("unix://{}", sockets.path(rank))).await;
            let mut client = client
                .map_err(|error| broken(rank, root_cause(&error)))?
                .max_decoding_message_size(usize::MAX);
            let info = client.info(InfoRequest {}).await.map_err(|status| broken(rank, &status.message()))?;
            Ok((client, info.into_inner()))
        }));
        let (clients, infos): (Vec<_>, Vec<_>) = self.supervise(connections).await?.into_iter().unzip();
        self.status.send_modify(|status| {
            status.kernels = infos[0].kernels.clone().into_iter().collect();
            status.warnings = infos[0].warnings.clone();
            status
                .shards
                .iter_mut()
                .zip(&infos)
                .for_each(|(shard, info)| shard.weight_bytes = info.weight_bytes);
        });

        let available = driver::pools(&infos);
        let pools = earlier.unwrap_or(&available).to_vec();
        if let Some((had, has)) = pools.iter().zip(&available).find(|(had, has)| has.blocks < had.blocks) {
            let cause = format!(
                "the cache had {} blocks, and now there is memory for only {}",
                had.blocks, has.blocks
            );
            return Err(
                Failure::new(Name::ShardFailed, cause).with_hint("Another program may have taken the GPU")
            );
        }
        let request = &WarmupRequest { blocks: pools.iter().map(|pool| pool.blocks as u32).collect() };
        let warm_ups =
            try_join_all(ranks.clone().zip(clients.clone()).map(|(rank, mut client)| async move {
                client.warmup(request.clone()).await.map_err(|status| broken(rank, &status.message()))
            }));
        self.supervise(warm_ups).await?;
        ranks.for_each(|rank| self.enter(rank, SERVING));
        let weight_bytes: Vec<_> = infos.iter().map(|info| info.weight_bytes).collect();
        self.workers.iter().for_each(|worker| worker.announce_serving(weight_bytes.clone()));
        let max_total_tokens = infos.iter().map(|info| info.max_total_tokens).min().unwrap_or(0);
        Ok(Started { links: Links::open(self.generation, clients), pools, max_total_tokens })
    }

    /// Watches the shards while `work` runs.
    pub async fn supervise<T>(
        &mut self,
        work: impl Future<Output = Result<T, BrokenLink>>,
    ) -> Result<T, Failure> {
        let mut work = std::pin::pin!(work);
        let broken = loop {
            tokio::select! {
                biased;
                happening = self.inbox.next() => self.handle(happening).await?,
                outcome = &mut work => match outcome {
                    Ok(value) => return Ok(value),
                    Err(broken) => break broken,
                },
            }
        };
        let BrokenLink { rank, cause } = broken;
        let phase = self.shards[rank as usize].phase.clone();
        let cause = format!("the link to {} broke while {phase}: {cause}", self.name(rank));
        let symptom = Failure::new(Name::ShardFailed, cause).with(|facts| facts.phase = Some(phase));
        Err(self.cause_of(self.pin_on(rank, symptom)).await)
    }

    /// Kills every rank, and waits for this host's. Returns whether the fork parent saw to them all.
    pub async fn stop(self) -> bool {
        self.workers.iter().for_each(Member::stop);
        self.own.stop().await
    }

    async fn handle(&mut self, happening: Happening) -> Result<(), Failure> {
        if let Happening::Tick = happening {
            return self.tick();
        }
        match self.note(happening) {
            Some(Death { failure, is_knock_on: true }) => Err(self.cause_of(failure).await),
            Some(Death { failure, .. }) => Err(failure),
            None => Ok(()),
        }
    }

    fn note(&mut self, happening: Happening) -> Option<Death> {
        use Happening::{Elsewhere, Here, Tick};
        match happening {
            Tick => {}
            Here(rank, Event::Report(report)) | Elsewhere(HostEvent::Report(rank, report)) => {
                self.hear(rank, *report)
            }
            Here(rank, Event::Exit(exit)) => {
                return Some(self.death(rank, &exit, self.oom_kills.happened_lately()));
            }
            Elsewhere(HostEvent::Exit { rank, exit, oom_killed }) => {
                return Some(self.death(rank, &exit, oom_killed));
            }
            Elsewhere(HostEvent::Failed(failure)) => return Some(Death { failure, is_knock_on: false }),
            Elsewhere(HostEvent::Leaving(host)) => self.leaving.push(host),
            Elsewhere(HostEvent::Forked(rank, forked)) => self.status.send_modify(|status| {
                let shard = &mut status.shards[rank as usize];
                (shard.pid, shard.device) = (Some(forked.pid), forked.device);
            }),
        }
        None
    }

    fn hear(&mut self, rank: u32, report: Report) {
        match report {
            Report::Heartbeat(heartbeat) => self.watchdog.hear(rank, heartbeat),
            // The launcher may have seen the warm-up end before it hears that it began.
            Report::Phase(phase) if self.shards[rank as usize].phase != SERVING => self.enter(rank, &phase),
            Report::Trial(trial) => self.shards[rank as usize].trial = trial,
            Report::Listening(_) => self.enter(rank, LOADED),
            Report::Transfer(transfer) => {
                self.shards[rank as usize].loading = (transfer.done_bytes, transfer.total_bytes);
                if self.shards.iter().all(|shard| shard.loading.1 > 0) {
                    let (done, total) = self
                        .shards
                        .iter()
                        .fold((0, 0), |sum, shard| (sum.0 + shard.loading.0, sum.1 + shard.loading.1));
                    self.progress.show(&transfer.label, done, total);
                }
            }
            _ => {}
        }
    }

    fn enter(&mut self, rank: u32, phase: &str) {
        let shard = &mut self.shards[rank as usize];
        let ended = std::mem::replace(&mut shard.phase, phase.into());
        let took = std::mem::replace(&mut shard.phase_began, Instant::now()).elapsed();
        // The last rank to leave a phase is the one that the group waited for.
        if ![ranks::STARTING, LOADED].contains(&&*ended)
            && self.shards.iter().all(|shard| shard.phase != ended)
        {
            info!("Finished {} in {:.2} s", ended.replace('_', " "), took.as_secs_f64());
        }
        self.watchdog.note_progress();
        self.status.send_modify(|status| status.shards[rank as usize].phase = phase.into());
    }

    fn tick(&mut self) -> Result<(), Failure> {
        self.oom_kills.refresh();
        self.release_leavers();
        let stepping = self.status.borrow().step_in_flight;
        let phase_of = |rank: u32| self.shards[rank as usize].phase.as_str();
        let all_loaded = self.shards.iter().all(|shard| shard.phase == LOADED);
        let working = |rank| match phase_of(rank) {
            LOADED => all_loaded,
            SERVING => stepping,
            _ => true,
        };
        let joining = self.shards.iter().any(|shard| shard.phase == JOINING);
        // Creating a CUDA context and NCCL's rings can be slow, and shows no progress.
        let patience = if joining { self.step_timeout.max(SILENT_WORK) } else { self.step_timeout };
        match self.watchdog.tick(working, patience) {
            Some(stall @ (Stall::Silent(rank) | Stall::Stuck(rank))) => {
                let failure =
                    self.pin_on(rank, blame::stall(&stall, &self.name(rank), phase_of(rank), patience));
                // A shard that is silent was stopped from outside.
                Err(if matches!(stall, Stall::Stuck(_)) { self.blame_trial(rank, failure) } else { failure })
            }
            Some(stall) => {
                Err(self.blame_trial(0, self.blame_network(blame::stall(&stall, "", phase_of(0), patience))))
            }
            None => {
                let leaving = self.leaving.first().map(|host| format!("host {host} is shutting down"));
                let worry = self.watchdog.worry(|rank| self.name(rank)).or(leaving);
                self.status.send_modify(|status| status.worry = worry);
                Ok(())
            }
        }
    }

    /// A host that is shutting down stays for as long as a request needs its shards.
    fn release_leavers(&self) {
        let status = self.status.borrow();
        if status.kv_blocks.in_use == 0 && !status.step_in_flight {
            self.leaving.iter().for_each(|host| self.workers[*host as usize - 1].release());
        }
    }

    /// The first death that is no knock-on; failing that, the first that is; or else the symptom itself.
    async fn cause_of(&mut self, symptom: Failure) -> Failure {
        let symptom_is_death = self.shards.iter().any(|shard| shard.exited);
        let mut knock_on = None;
        let first_death = async {
            loop {
                let happening = self.inbox.next().await;
                match self.note(happening) {
                    Some(Death { failure, is_knock_on: false }) => return failure,
                    Some(Death { failure, .. }) => _ = knock_on.get_or_insert(failure),
                    None => {}
                }
            }
        };
        within(CAUSE_WAIT, first_death).await.or(knock_on.filter(|_| !symptom_is_death)).unwrap_or(symptom)
    }

    fn death(&mut self, rank: u32, exit: &Exit, oom_killed: bool) -> Death {
        self.shards[rank as usize].exited = true;
        let phase = Some(&*self.shards[rank as usize].phase).filter(|phase| *phase != LOADED);
        let failure = blame::exit(&self.name(rank), phase.unwrap_or("loading"), exit, oom_killed);
        let is_knock_on = exit.fault.as_ref().is_some_and(|fault| fault.knock_on);
        let failure = if is_knock_on { self.blame_network(failure) } else { failure };
        let failure = if blame::is_crash(exit) { self.blame_trial(rank, failure) } else { failure };
        Death { failure: self.pin_on(rank, failure), is_knock_on }
    }

    fn blame_trial(&self, rank: u32, failure: Failure) -> Failure {
        let trial = &self.shards[rank as usize].trial;
        failure.with(|facts| facts.trial = (!trial.is_empty()).then(|| trial.clone()))
    }

    fn host_of(&self, rank: u32) -> u32 {
        rank / self.own.statuses.len() as u32
    }

    fn worker_of(&self, rank: u32) -> Option<&Member> {
        self.workers.get(self.host_of(rank).checked_sub(1)? as usize)
    }

    /// A collective that fails as several hosts' ranks first meet points to the network, and not to a bug.
    fn blame_network(&self, failure: Failure) -> Failure {
        match !self.workers.is_empty() && failure.phase.as_deref() == Some(JOINING) {
            true => failure.with_hint(hosts::UNREACHABLE_HINT),
            false => failure,
        }
    }

    fn name(&self, rank: u32) -> String {
        match self.worker_of(rank) {
            Some(worker) => format!("rank {rank} on {worker}"),
            None if self.workers.is_empty() => format!("rank {rank}"),
            None => format!("rank {rank} on host 0"),
        }
    }

    fn pin_on(&self, rank: u32, failure: Failure) -> Failure {
        let host = (!self.workers.is_empty()).then(|| self.host_of(rank));
        failure.with(|facts| (facts.host, facts.rank) = (host, Some(rank)))
    }
}

/// tonic's own error says only "transport error".
fn root_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a dyn std::fmt::Display {
    error.source().map_or(error, root_cause)
}
