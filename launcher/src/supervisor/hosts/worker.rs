//! A host other than the leader. It decides nothing: it runs the shards that it is told to, and reports.

use super::{
    Cluster, REMINDER, TOKEN_VARIABLE,
    handshake::{self, HANDSHAKE},
    link::{Link, LinkError},
    network,
    terms::{self, Terms},
    tunnel::Tunnel,
};
use crate::{
    failure::{Failure, Name},
    observe::metrics::RESTARTS,
    proto::{
        control::{self, Deployment, Heartbeat, ShardJob, report::Report},
        hosts::{
            self, Forked, Hello, News, Order, RankNews, Start, dismissal::Reason, news, order, rank_news,
        },
    },
    status::{SharedStatus, State},
    supervisor::{
        Processes, Sockets,
        child::Event,
        oom::OomKills,
        ranks::{Ranks, SERVING, ranks_of},
        sockets::Socket,
    },
};
use std::{
    convert::Infallible,
    ops::Range,
    os::unix::process::ExitStatusExt,
    time::{Duration, Instant},
};
use tokio::{
    net::TcpStream,
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

const REDIAL: Duration = Duration::from_millis(250);

type LeaderLink = Link<News, Order>;

struct Running {
    generation: u32,
    ranks: Ranks,
    events: mpsc::UnboundedReceiver<(u32, Event)>,
    tunnel: Tunnel,
    oom_kills: OomKills,
}

pub struct Worker<'a> {
    processes: &'a mut Processes,
    deployment: Deployment,
    sockets: &'a Sockets,
    status: SharedStatus,
    running: Option<Running>,
    has_run: bool,
}

impl<'a> Worker<'a> {
    pub fn new(
        processes: &'a mut Processes,
        deployment: Deployment,
        sockets: &'a Sockets,
        status: SharedStatus,
    ) -> Self {
        Self { processes, deployment, sockets, status, running: None, has_run: false }
    }

    /// Joins the leader, and again whenever it is lost. Once `leaving`, it stays only while it is needed.
    pub async fn follow(
        mut self,
        cluster: &Cluster,
        terms: Terms,
        leaving: &CancellationToken,
    ) -> Result<(), Failure> {
        let hello =
            Hello { host: cluster.host, terms, deployment: Some(self.deployment.clone()), trouble: None };
        while let Some(link) = leaving.run_until_cancelled(dial(cluster, &self.status)).await {
            let mut link = link?;
            link.send(News { news: Some(news::News::Hello(hello.clone())), generation: 0 });
            match self.obey(&mut link, leaving).await {
                Ok(outcome) => return outcome,
                Err(lost) => warn!("Lost the leader at {cluster}: {lost}"),
            }
            drop(link);
            self.stop_ranks("the leader was lost").await;
            sleep(REDIAL).await;
        }
        Ok(())
    }

    /// Until this host's work ends, with that outcome; or until the link does.
    async fn obey(
        &mut self,
        link: &mut LeaderLink,
        leaving: &CancellationToken,
    ) -> Result<Result<(), Failure>, LinkError> {
        let mut has_asked_to_leave = false;
        loop {
            let (events, tunnel) =
                self.running.as_mut().map(|running| (&mut running.events, &mut running.tunnel)).unzip();
            let order = tokio::select! {
                order = link.receive() => order?.order,
                Some(event) = async { events?.recv().await } => {
                    self.pass_on(link, event).await;
                    None
                }
                Some(segment) = async { Some(tunnel?.outgoing().await) } => {
                    self.running.as_ref().expect("it has a tunnel").tell(link, news::News::Segment(segment));
                    None
                }
                () = leaving.cancelled(), if !has_asked_to_leave => {
                    has_asked_to_leave = true;
                    self.running.iter().for_each(|running| running.tell(link, news::News::Leaving(true)));
                    None
                }
            };
            match order {
                Some(order::Order::Dismissal(dismissal)) => return Ok(outcome_of(dismissal.reason)),
                Some(order::Order::Welcome(_)) => {
                    info!("Joined the leader as host {}", self.deployment.host);
                    self.status.send_modify(|status| status.reason = "waiting for the other hosts".into());
                }
                Some(order::Order::Start(start)) => {
                    let generation = start.generation;
                    let beating = beat_for(link, ranks_of(&self.deployment, self.deployment.host), &start);
                    let started = tokio::select! {
                        started = self.start_ranks(link, start.clone()) => started,
                        never = beating => match never {},
                    };
                    if let Err(failure) = started {
                        warn!("The shards cannot be started: {}", failure.cause);
                        // Some of them may have been forked.
                        self.processes.stop().await;
                        link.send(News { news: Some(news::News::Trouble((&failure).into())), generation });
                    }
                }
                Some(order::Order::Segment(segment)) => {
                    if let Some(running) = &mut self.running {
                        running.tunnel.deliver(segment);
                    }
                }
                Some(order::Order::Serving(serving)) => self.note_serving(&serving.weight_bytes),
                Some(order::Order::Stop(_)) => {
                    self.stop_ranks("the leader said so, and its log says why").await
                }
                None => {}
            }
            if has_asked_to_leave && self.running.is_none() {
                return Ok(Ok(()));
            }
        }
    }

    async fn start_ranks(&mut self, link: &LeaderLink, start: Start) -> Result<(), Failure> {
        self.stop_ranks("the leader said so, and its log says why").await;
        self.processes.files.verify().await?;
        self.sockets.renew()?;
        let job = ShardJob {
            deployment: Some(terms::localize(start.deployment.unwrap_or_default(), &self.deployment)),
            generation: start.generation,
            heartbeat_seconds: start.heartbeat_seconds,
            network: Some(network(link.own_address, self.sockets)?),
            ..ShardJob::default()
        };
        let ((sender, events), oom_kills) = (mpsc::unbounded_channel(), OomKills::new());
        let tunnel = self.tunnel()?;
        let ranks = Ranks::fork(&mut *self.processes.parent().await?, job, self.sockets, sender).await?;
        let is_restart = std::mem::replace(&mut self.has_run, true);
        metrics::counter!(RESTARTS).increment(is_restart.into());
        self.status.send_modify(|status| {
            status.restarts += u32::from(is_restart);
            (status.shards, status.reason) = (ranks.statuses.clone(), "loading the weights".into());
        });
        let running =
            self.running.insert(Running { generation: start.generation, ranks, events, tunnel, oom_kills });
        for shard in &running.ranks.statuses {
            let forked = Forked { pid: shard.pid.unwrap_or_default(), device: shard.device.clone() };
            running.tell_of(link, shard.rank, rank_news::Event::Forked(forked));
        }
        Ok(())
    }

    /// It leads from this host's socket to rank 0's store, and from the leader to this host's shards.
    fn tunnel(&self) -> Result<Tunnel, Failure> {
        let shards = ranks_of(&self.deployment, self.deployment.host).map(Socket::Shard);
        let targets = shards.map(|shard| (shard, self.sockets.path_of(shard))).collect();
        Ok(Tunnel::new(vec![(Socket::Store, self.sockets.listen(Socket::Store)?)], targets))
    }

    async fn stop_ranks(&mut self, reason: &str) {
        let Some(running) = self.running.take() else { return };
        info!("Stopping the shards, because {reason}");
        self.status.send_modify(|status| {
            status.enter(State::Recovering);
            (status.shards, status.reason) = (Vec::new(), reason.into());
        });
        self.processes.stop_unless_running().await;
        if !running.ranks.stop().await {
            self.processes.stop().await;
        }
    }

    async fn pass_on(&mut self, link: &LeaderLink, (rank, event): (u32, Event)) {
        let Some(running) = &mut self.running else { return };
        running.oom_kills.refresh();
        let ends_loading = match &event {
            Event::Report(report) => matches!(**report, Report::Listening(_)),
            // A file that is being written also makes shards fail.
            Event::Exit(_) => self.status.borrow().state != State::Ready,
        };
        if ends_loading && let Err(failure) = self.processes.files.confirm_untouched().await {
            return running.tell(link, news::News::Trouble((&failure).into()));
        }
        let event = match event {
            Event::Report(report) => {
                if let Report::Phase(phase) = &*report {
                    self.status.send_modify(|status| {
                        let shards = status.shards.iter_mut();
                        // The leader may say that it serves before we hear that it is warming up.
                        let mut starting = shards.filter(|shard| shard.phase != SERVING);
                        starting
                            .find(|shard| shard.rank == rank)
                            .into_iter()
                            .for_each(|shard| shard.phase = phase.clone());
                    });
                }
                rank_news::Event::Report(control::Report { report: Some(*report) })
            }
            Event::Exit(exit) => {
                warn!("Rank {rank} {}", exit.verb_phrase());
                rank_news::Event::Exit(hosts::Exit {
                    wait_status: exit.status.map(ExitStatusExt::into_raw),
                    fault: exit.fault,
                    last_output: exit.last_output,
                    oom_killed: running.oom_kills.happened_lately(),
                })
            }
        };
        running.tell_of(link, rank, event);
    }

    fn note_serving(&self, weight_bytes: &[u64]) {
        info!("Ready: this host's shards are serving");
        self.status.send_modify(|status| {
            status.enter(State::Ready);
            for shard in &mut status.shards {
                shard.phase = SERVING.into();
                shard.weight_bytes = weight_bytes.get(shard.rank as usize).copied().unwrap_or(0);
            }
        });
    }
}

impl Running {
    fn tell(&self, link: &LeaderLink, news: news::News) {
        link.send(News { news: Some(news), generation: self.generation });
    }

    fn tell_of(&self, link: &LeaderLink, rank: u32, event: rank_news::Event) {
        self.tell(link, news::News::Rank(RankNews { rank, event: Some(event) }));
    }
}

/// Sends heartbeats for ranks that are not forked yet. A new fork parent may take minutes, which the leader would
/// take for frozen shards. Every wait before the fork has a deadline on this host.
async fn beat_for(link: &LeaderLink, ranks: Range<u32>, start: &Start) -> Infallible {
    let mut progress = 0;
    loop {
        sleep(Duration::from_secs_f64(start.heartbeat_seconds)).await;
        progress += 1;
        for rank in ranks.clone() {
            let report = Some(Report::Heartbeat(Heartbeat { progress, in_collective: false }));
            let event = Some(rank_news::Event::Report(control::Report { report }));
            link.send(News {
                news: Some(news::News::Rank(RankNews { rank, event })),
                generation: start.generation,
            });
        }
    }
}

fn outcome_of(dismissal: Option<Reason>) -> Result<(), Failure> {
    match dismissal {
        Some(Reason::Refusal(why)) => {
            Err(why.into_failure(Name::ShardCannotStart, "the leader refused this host"))
        }
        Some(Reason::Failure(why)) => Err(why.into_failure(Name::ShardFailed, "the leader gave up")),
        None => {
            info!("The leader has dismissed this host");
            Ok(())
        }
    }
}

/// A leader that is not there yet is no failure, however long it takes.
async fn dial(cluster: &Cluster, status: &SharedStatus) -> Result<LeaderLink, Failure> {
    let mut said_at = None::<Instant>;
    loop {
        let refused = |error, hint| {
            let cause = format!("the leader at {cluster} cannot be joined: {error}");
            Err(Failure::new(Name::ShardCannotStart, cause).with_hint(hint))
        };
        match connect(cluster).await {
            Ok(link) => return Ok(link),
            Err(error @ LinkError::WrongToken) => {
                return refused(error, format!("Give every host the same `{TOKEN_VARIABLE}`"));
            }
            Err(error @ LinkError::OtherVersion) => {
                return refused(error, "Install the same version of Shardline on every host".into());
            }
            Err(error @ LinkError::Stranger) => {
                return refused(error, "Check `--master-addr` and `--master-port`".into());
            }
            Err(error) => {
                status.send_modify(|status| {
                    status.reason = format!("waiting for the leader at {cluster}: {error}")
                });
                if said_at.is_none_or(|at| at.elapsed() > REMINDER) {
                    said_at = Some(Instant::now());
                    info!("Waiting for the leader at {cluster}: {error}");
                }
            }
        }
        sleep(REDIAL).await;
    }
}

async fn connect(cluster: &Cluster) -> Result<LeaderLink, LinkError> {
    let addresses =
        timeout(HANDSHAKE, cluster.addresses()).await.map_err(|_| LinkError::Silent(HANDSHAKE))??;
    let mut first_error = None;
    // Each address has its own deadline, since the packets of one family may vanish.
    for address in addresses {
        let error = match timeout(HANDSHAKE, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => {
                return Link::new(handshake::connect(stream, &cluster.token).await?, cluster.patience());
            }
            Ok(Err(error)) => error.into(),
            Err(_) => LinkError::Silent(HANDSHAKE),
        };
        first_error.get_or_insert(error);
    }
    Err(first_error.unwrap_or(LinkError::Closed))
}

/// Tells the leader, if it is there to be told, why this host will not be joining.
pub async fn report_to_leader(cluster: &Cluster, failure: &Failure) {
    if let Ok(link) = connect(cluster).await {
        let hello = Hello { host: cluster.host, trouble: Some(failure.into()), ..Hello::default() };
        link.close_with(News { news: Some(news::News::Hello(hello)), generation: 0 }).await;
    }
}
