//! One model across hosts. Host 0, the leader, decides everything; each other host, a worker, forks and
//! kills its own shards on the leader's orders and passes on what they report. See `proto/hosts.proto`.

mod link;
mod member;
mod roster;
pub mod terms;
mod worker;

use crate::{
    check,
    failure::{Failure, Name},
    proto::{
        control::{Network, Problem},
        hosts::Trouble,
    },
};
pub use link::Token;
pub use member::{HostEvent, Member};
pub use roster::Roster;
use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
    time::Duration,
};
use tokio::net::{TcpListener, lookup_host};
pub use worker::{Worker, report_to_leader};

pub const TOKEN_VARIABLE: &str = "SHARDLINE_CLUSTER_TOKEN";
/// How often a host that is waiting says so again.
const REMINDER: Duration = Duration::from_secs(30);
/// The kind of problem that a name is when it does not resolve.
const UNRESOLVED: &str = "arguments";

#[derive(Clone)]
pub struct Cluster {
    pub hosts: u32,
    /// This one.
    pub host: u32,
    pub leader: String,
    pub port: u16,
    pub token: Token,
    pub step_timeout: Duration,
}

impl Cluster {
    /// How long another host may be silent. It must count as lost before its shards count as frozen.
    fn patience(&self) -> Duration {
        (self.step_timeout / 2).clamp(Duration::from_secs(1), Duration::from_secs(10))
    }

    pub async fn listen(&self) -> Result<TcpListener, Problem> {
        let hint =
            "`--master-addr` must name the host with `--node-rank 0`, and `--master-port` a free port there";
        let found = lookup_host((&*self.leader, self.port)).await.ok();
        let address =
            found.and_then(|found| found.min_by_key(SocketAddr::is_ipv6)).ok_or_else(|| Problem {
                kind: UNRESOLVED.into(),
                subject: "--master-addr".into(),
                message: format!("`--master-addr {}` is neither an IP address nor a known name", self.leader),
                hint: hint.into(),
            })?;
        check::bind(address, "--master-port").map_err(|problem| Problem { hint: hint.into(), ..problem })
    }
}

/// Where the leader is.
impl fmt::Display for Cluster {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.leader.contains(':') {
            true => write!(out, "[{}]:{}", self.leader, self.port),
            false => write!(out, "{}:{}", self.leader, self.port),
        }
    }
}

/// A port of its own for each generation, so that no rank meets a dead one.
pub fn open_rendezvous(worker: &Member) -> Result<(Network, OwnedFd), Failure> {
    let own = worker.sees_leader_at;
    let opened =
        std::net::TcpListener::bind((own, 0)).and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) = opened.map_err(|error| {
        Failure::new(
            Name::ShardFailed,
            format!("no port on {own} can be opened for the shards to meet: {error}"),
        )
    })?;
    Ok((network(own, own, address.port().into())?, listener.into()))
}

/// The shards talk through the interface that their launchers found each other by.
fn network(own: IpAddr, leader: IpAddr, rendezvous_port: u32) -> Result<Network, Failure> {
    let has_address = |interface: &if_addrs::Interface| {
        interface.ip() == own || (interface.is_loopback() && own.is_loopback())
    };
    let found = if_addrs::get_if_addrs().unwrap_or_default().into_iter().find(has_address);
    let interface = found.ok_or_else(|| {
        Failure::new(Name::ShardFailed, format!("no interface has the address {own} any more"))
    })?;
    Ok(Network {
        address: own.to_string(),
        interface: interface.name,
        leader: leader.to_string(),
        rendezvous_port,
    })
}

impl From<&Failure> for Trouble {
    fn from(failure: &Failure) -> Self {
        let hint = failure.hint.clone().unwrap_or_default();
        Self { cause: failure.cause.clone(), hint, permanent: failure.permanent }
    }
}

impl Trouble {
    /// `lead_in` comes before the other host's own words.
    fn into_failure(self, name: Name, lead_in: impl fmt::Display) -> Failure {
        Failure::new(name, format!("{lead_in}: {}", self.cause))
            .with_hint(self.hint)
            .with(|facts| facts.permanent = self.permanent)
    }
}
