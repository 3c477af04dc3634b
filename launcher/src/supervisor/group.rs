//! One generation of shards, from their fork to their first failure.

use super::{
    blame,
    child::{Child, Event, Exit},
    fork_parent::{ForkParent, REAPING},
    oom::OomKills,
    sockets::Sockets,
    watchdog::{Stall, Watchdog},
};
use crate::{
    driver::{self, BrokenLink, Links},
    failure::{Failure, Name},
    logging::Progress,
    proto::{
        control::{Deployment, Job, ShardJob, job, report::Report},
        shard::{InfoRequest, WarmupRequest, shard_client::ShardClient},
    },
    scheduler::PoolSpec,
    status::{ShardStatus, SharedStatus},
};
use futures_util::future::try_join_all;
use rustix::fs::{MemfdFlags, memfd_create};
use std::{
    os::fd::AsFd,
    time::{Duration, Instant},
};
use tokio::{
    sync::mpsc,
    time::{Interval, MissedTickBehavior, interval, timeout},
};
use tracing::info;

/// How long a symptom (a broken link, a failed collective) waits for the death that caused it.
const CAUSE_WAIT: Duration = Duration::from_secs(3);
/// Creating a CUDA context and NCCL's rings can be slow, and shows no progress.
const JOINING_PATIENCE: Duration = Duration::from_secs(120);

const LOADED: &str = "loaded";
const SERVING: &str = "serving";

struct Shard {
    child: Child,
    phase: String,
    phase_began: Instant,
    /// Bytes read, and to read.
    loading: (u64, u64),
    exited: bool,
}

pub struct Group {
    generation: u32,
    shards: Vec<Shard>,
    events: mpsc::UnboundedReceiver<(u32, Event)>,
    watchdog: Watchdog,
    ticks: Interval,
    step_timeout: Duration,
    oom_kills: OomKills,
    progress: Progress,
    /// Whether an exit came without a status, which means that the fork parent is dead or frozen.
    lost_parent: bool,
    status: SharedStatus,
}

impl Group {
    pub async fn fork(
        parent: &mut ForkParent,
        deployment: &Deployment,
        sockets: &Sockets,
        step_timeout: Duration,
        status: SharedStatus,
    ) -> Result<Self, Failure> {
        let generation = status.borrow().restarts;
        let watchdog = Watchdog::new(deployment.shards, step_timeout);
        let oom_kills = OomKills::new();
        // Nameless, so it goes with the last shard that holds it.
        let memory = (deployment.collective == "shm").then(|| memfd_create("shardline", MemfdFlags::CLOEXEC));
        let memory = memory
            .transpose()
            .map_err(|error| Failure::new(Name::ShardFailed, format!("no shared memory: {error}")))?;
        let (sender, events) = mpsc::unbounded_channel();
        let mut shards = Vec::new();
        sockets.clear();
        metrics::gauge!(crate::telemetry::LOADED_BYTES).set(0);
        for rank in 0..deployment.shards {
            let gpu = rank.checked_rem(deployment.gpus);
            let job = ShardJob {
                deployment: Some(deployment.clone()),
                rank,
                generation,
                socket_path: sockets.path(rank),
                rendezvous_path: sockets.rendezvous(generation),
                heartbeat_seconds: watchdog.period().as_secs_f64(),
                gpu: gpu.unwrap_or(0),
            };
            let job = Job { job: Some(job::Job::Shard(job)) };
            let child = parent.fork(job, memory.as_ref().map(AsFd::as_fd), sender.clone()).await?;
            let (pid, phase) = (child.pid, String::from("starting"));
            let device = gpu.map_or_else(|| deployment.device.clone(), |gpu| format!("cuda:{gpu}"));
            status.send_modify(|status| {
                status.shards.push(ShardStatus { rank, pid, device, phase: phase.clone(), weight_bytes: 0 })
            });
            shards.push(Shard { child, phase, phase_began: Instant::now(), loading: (0, 0), exited: false });
        }
        let mut ticks = interval(watchdog.period());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let progress = Progress::default();
        Ok(Self {
            generation,
            shards,
            events,
            watchdog,
            ticks,
            step_timeout,
            oom_kills,
            progress,
            lost_parent: false,
            status,
        })
    }

    /// Waits for the shards to load, and warms them up. After a restart the cache must be as `earlier`.
    pub async fn start(
        &mut self,
        sockets: &Sockets,
        earlier: Option<&[PoolSpec]>,
    ) -> Result<(Links, Vec<PoolSpec>), Failure> {
        while self.shards.iter().any(|shard| shard.phase != LOADED) {
            self.handle_next().await?;
        }
        self.progress = Progress::default();

        let ranks = 0..self.shards.len() as u32;
        let broken = |rank, error: &dyn std::fmt::Display| BrokenLink { rank, cause: error.to_string() };
        let connections = try_join_all(ranks.clone().map(|rank| async move {
            let client = ShardClient::connect(format!("unix://{}", sockets.path(rank))).await;
            let mut client =
                client.map_err(|error| broken(rank, &error))?.max_decoding_message_size(usize::MAX);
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

        let room = driver::pools(&infos);
        let pools = earlier.unwrap_or(&room).to_vec();
        if let Some((had, has)) = pools.iter().zip(&room).find(|(had, has)| has.blocks < had.blocks) {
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
        Ok((Links::open(self.generation, clients), pools))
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
                event = Self::next(&mut self.events, &mut self.ticks) => self.handle(event).await?,
                outcome = &mut work => match outcome {
                    Ok(value) => return Ok(value),
                    Err(broken) => break broken,
                },
            }
        };
        let BrokenLink { rank, cause } = broken;
        let phase = self.shards[rank as usize].phase.clone();
        let symptom =
            Failure::new(Name::ShardFailed, format!("the link to rank {rank} broke while {phase}: {cause}"));
        Err(self.cause_of(symptom.with(|facts| (facts.rank, facts.phase) = (Some(rank), Some(phase)))).await)
    }

    /// Kills every rank and waits for it. Returns whether the fork parent saw to them all.
    pub async fn stop(mut self) -> bool {
        self.shards.iter().filter(|shard| !shard.exited).for_each(|shard| shard.child.kill());
        let reap = async {
            while let Some((_, event)) = self.events.recv().await {
                self.lost_parent |= matches!(event, Event::Exit(Exit { status: None, .. }));
            }
        };
        timeout(REAPING, reap).await.is_ok() && !self.lost_parent
    }

    /// The next event, or `None` for a tick.
    async fn next(
        events: &mut mpsc::UnboundedReceiver<(u32, Event)>,
        ticks: &mut Interval,
    ) -> Option<(u32, Event)> {
        tokio::select! {
            biased;
            Some(event) = events.recv() => Some(event),
            _ = ticks.tick() => None,
        }
    }

    async fn handle_next(&mut self) -> Result<(), Failure> {
        let event = Self::next(&mut self.events, &mut self.ticks).await;
        self.handle(event).await
    }

    async fn handle(&mut self, event: Option<(u32, Event)>) -> Result<(), Failure> {
        match event {
            None => return self.tick(),
            Some((rank, Event::Report(report))) => self.hear(rank, *report),
            Some((rank, Event::Exit(exit))) => {
                let failure = self.failure_of(rank, &exit);
                return Err(if is_knock_on(&exit) { self.cause_of(failure).await } else { failure });
            }
        }
        Ok(())
    }

    fn hear(&mut self, rank: u32, report: Report) {
        match report {
            Report::Heartbeat(heartbeat) => self.watchdog.hear(rank, heartbeat),
            // The launcher may have seen the warm-up end before it hears that it began.
            Report::Phase(phase) if self.shards[rank as usize].phase != SERVING => self.enter(rank, &phase),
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
        if !["starting", LOADED].contains(&&*ended) && self.shards.iter().all(|shard| shard.phase != ended) {
            info!("Finished {} in {:.2} s", ended.replace('_', " "), took.as_secs_f64());
        }
        self.watchdog.note_progress();
        self.status.send_modify(|status| status.shards[rank as usize].phase = phase.into());
    }

    fn tick(&mut self) -> Result<(), Failure> {
        self.oom_kills.refresh();
        let stepping = self.status.borrow().step_in_flight;
        let phase_of = |rank: u32| self.shards[rank as usize].phase.as_str();
        let all_loaded = self.shards.iter().all(|shard| shard.phase == LOADED);
        let working = |rank| match phase_of(rank) {
            LOADED => all_loaded,
            SERVING => stepping,
            _ => true,
        };
        let joining = self.shards.iter().any(|shard| shard.phase == "joining");
        let patience = if joining { self.step_timeout.max(JOINING_PATIENCE) } else { self.step_timeout };
        match self.watchdog.tick(working, patience) {
            Some(stall @ (Stall::Silent(rank) | Stall::Stuck(rank))) => {
                Err(blame::stall(&stall, phase_of(rank), patience))
            }
            Some(stall) => Err(blame::stall(&stall, phase_of(0), patience)),
            None => {
                self.status.send_modify(|status| status.worry = self.watchdog.worry());
                Ok(())
            }
        }
    }

    /// The first death that is no knock-on; failing that, the first that is; or else the symptom itself.
    async fn cause_of(&mut self, symptom: Failure) -> Failure {
        let symptom_is_death = self.shards.iter().any(|shard| shard.exited);
        let mut knock_on = None;
        let deadline = tokio::time::Instant::now() + CAUSE_WAIT;
        while let Ok(Some((rank, event))) = tokio::time::timeout_at(deadline, self.events.recv()).await {
            if let Event::Exit(exit) = event {
                let failure = self.failure_of(rank, &exit);
                if !is_knock_on(&exit) {
                    return failure;
                }
                knock_on.get_or_insert(failure);
            }
        }
        knock_on.filter(|_| !symptom_is_death).unwrap_or(symptom)
    }

    fn failure_of(&mut self, rank: u32, exit: &Exit) -> Failure {
        let shard = &mut self.shards[rank as usize];
        shard.exited = true;
        self.lost_parent |= exit.status.is_none();
        let phase = if shard.phase == LOADED { "loading" } else { &shard.phase };
        blame::exit(&format!("rank {rank}"), phase, exit, self.oom_kills.happened_lately())
            .with(|facts| facts.rank = Some(rank))
    }
}

fn is_knock_on(exit: &Exit) -> bool {
    exit.fault.as_ref().is_some_and(|fault| fault.knock_on)
}
