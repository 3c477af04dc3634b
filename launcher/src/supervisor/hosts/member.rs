//! The leader's view of one worker that has joined: orders go out, and its shards' events come in.

use super::{
    link::{Link, LinkError},
    tunnel::Tunnel,
};
use crate::{
    failure::{Failure, Name},
    proto::{
        control::{Deployment, report::Report},
        hosts::{Dismissal, Forked, News, Order, RankNews, Serving, Start, news, order, rank_news},
    },
    supervisor::{
        child::Exit,
        ranks_of,
        sockets::{Socket, Sockets},
    },
};
use std::{fmt, net::IpAddr, os::unix::process::ExitStatusExt, process::ExitStatus, sync::Arc};
use tokio::sync::mpsc;

pub enum HostEvent {
    Forked(u32, Forked),
    Report(u32, Box<Report>),
    Exit {
        rank: u32,
        exit: Exit,
        oom_killed: bool,
    },
    /// The host as a whole has failed, or is lost.
    Failed(Failure),
    Leaving(u32),
}

type HostEvents = mpsc::UnboundedSender<HostEvent>;

/// What the relay needs while one generation of the worker's shards runs.
struct Running {
    tunnel: Tunnel,
    events: HostEvents,
}

/// `Running` comes with `Start`.
type Command = (order::Order, Option<Running>);

#[derive(Clone)]
pub struct Member {
    pub host: u32,
    pub address: IpAddr,
    pub sees_leader_at: IpAddr,
    /// As its own check planned it.
    pub(super) deployment: Arc<Deployment>,
    commands: mpsc::UnboundedSender<Command>,
}

impl fmt::Display for Member {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "host {} ({})", self.host, self.address)
    }
}

impl Member {
    /// The future relays until the link ends, and says how it did.
    pub(super) fn new(
        host: u32,
        deployment: Deployment,
        link: Link<Order, News>,
    ) -> (Self, impl Future<Output = String>) {
        let (commands, received) = mpsc::unbounded_channel();
        let (address, sees_leader_at) = (link.peer_address, link.own_address);
        let member = Self { host, address, sees_leader_at, deployment: Arc::new(deployment), commands };
        (member.clone(), member.relay(link, received))
    }

    /// It leads from this host's sockets to the worker's shards, and from those to rank 0's store.
    pub fn tunnel(&self, sockets: &Sockets) -> Result<Tunnel, Failure> {
        let shards = ranks_of(&self.deployment, self.host).map(Socket::Shard);
        let listeners =
            shards.map(|shard| Ok((shard, sockets.listen(shard)?))).collect::<Result<_, Failure>>()?;
        Ok(Tunnel::new(listeners, [(Socket::Store, sockets.path_of(Socket::Store))].into()))
    }

    pub fn start(&self, start: Start, tunnel: Tunnel, events: HostEvents) {
        let running = Running { tunnel, events: events.clone() };
        if self.commands.send((order::Order::Start(start), Some(running))).is_err() {
            let _ = events.send(self.lost(&LinkError::Closed.to_string()));
        }
    }

    pub fn announce_serving(&self, weight_bytes: Vec<u64>) {
        self.order(order::Order::Serving(Serving { weight_bytes }));
    }

    pub fn stop(&self) {
        self.order(order::Order::Stop(true));
    }

    /// Lets a host go that has asked to.
    pub fn release(&self) {
        self.order(order::Order::Dismissal(Dismissal::default()));
    }

    pub(super) fn is_linked(&self) -> bool {
        !self.commands.is_closed()
    }

    pub(super) fn order(&self, order: order::Order) {
        // If the link has ended, `relay` has said so.
        let _ = self.commands.send((order, None));
    }

    async fn relay(
        self,
        mut link: Link<Order, News>,
        mut commands: mpsc::UnboundedReceiver<Command>,
    ) -> String {
        let (mut generation, mut running) = (0, None::<Running>);
        let (ending, last_words) = loop {
            tokio::select! {
                Some((order, started)) = commands.recv() => {
                    match &order {
                        order::Order::Start(start) => (generation, running) = (start.generation, started),
                        order::Order::Stop(_) => running = None,
                        order::Order::Dismissal(_) => break ("it was shut down".into(), Some(order)),
                        _ => {}
                    }
                    link.send(Order { order: Some(order) });
                }
                Some(segment) = async { Some(running.as_mut()?.tunnel.outgoing().await) } => {
                    link.send(Order { order: Some(order::Order::Segment(segment)) });
                }
                news = link.receive() => match (news, &mut running) {
                    (Ok(news), Some(running)) if news.generation == generation => self.hear(news, running),
                    // What an earlier generation had still to say is dropped.
                    (Ok(_), _) => {}
                    (Err(error), _) => break (error.to_string(), None),
                },
            }
        };
        commands.close();
        let unserved = std::iter::from_fn(|| commands.try_recv().ok()).filter_map(|(_, started)| started);
        running.into_iter().chain(unserved).for_each(|running| _ = running.events.send(self.lost(&ending)));
        if last_words.is_some() {
            link.close_with(Order { order: last_words }).await;
        }
        ending
    }

    fn hear(&self, news: News, running: &mut Running) {
        match news.news {
            Some(news::News::Segment(segment)) => running.tunnel.deliver(segment),
            other => {
                if let Some(event) = other.and_then(|news| self.event(news)) {
                    let _ = running.events.send(event);
                }
            }
        }
    }

    fn event(&self, news: news::News) -> Option<HostEvent> {
        let is_its_own = |rank| ranks_of(&self.deployment, self.host).contains(&rank);
        Some(match news {
            news::News::Rank(RankNews { rank, event }) if is_its_own(rank) => match event? {
                rank_news::Event::Forked(forked) => HostEvent::Forked(rank, forked),
                rank_news::Event::Report(report) => HostEvent::Report(rank, Box::new(report.report?)),
                rank_news::Event::Exit(told) => {
                    let status = told.wait_status.map(ExitStatus::from_raw);
                    let exit = Exit { status, fault: told.fault, last_output: told.last_output };
                    HostEvent::Exit { rank, exit, oom_killed: told.oom_killed }
                }
            },
            news::News::Trouble(trouble) => {
                let failure =
                    trouble.into_failure(Name::ShardFailed, format_args!("{self} cannot start its shards"));
                HostEvent::Failed(failure.with(|facts| facts.host = Some(self.host)))
            }
            news::News::Leaving(_) => HostEvent::Leaving(self.host),
            news::News::Hello(_) | news::News::Rank(_) | news::News::Segment(_) => return None,
        })
    }

    fn lost(&self, how: &str) -> HostEvent {
        let ranks = ranks_of(&self.deployment, self.host);
        let ranks = match ranks.len() {
            1 => format!("rank {}", ranks.start),
            _ => format!("ranks {} to {}", ranks.start, ranks.end - 1),
        };
        let failure = Failure::new(Name::ShardFailed, format!("{self} was lost with {ranks}: {how}"));
        HostEvent::Failed(failure.with(|facts| (facts.host, facts.host_is_lost) = (Some(self.host), true)))
    }
}
