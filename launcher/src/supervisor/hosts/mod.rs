//! One model across hosts. Host 0, the leader, decides everything; each other host, a worker, forks and
//! kills its own shards on the leader's orders and passes on what they report. See `proto/hosts.proto`.

mod handshake;
mod interface;
mod link;
mod member;
mod roster;
mod strangers;
pub mod terms;
mod tunnel;
mod worker;

use super::sockets::{Socket, Sockets};
use crate::{
    failure::{Failure, Name},
    ports,
    proto::{
        control::{Network, Problem},
        hosts::Trouble,
    },
};
pub use handshake::Token;
pub use interface::{UNREACHABLE_HINT, check_interface};
pub use member::{HostEvent, Member};
pub use roster::Roster;
use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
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

    /// The leader's addresses, in the order in which it and the workers try them.
    async fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let mut found: Vec<_> = lookup_host((&*self.leader, self.port)).await?.collect();
        found.sort_by_key(SocketAddr::is_ipv6);
        Ok(found)
    }

    pub async fn listen(&self) -> Result<TcpListener, Problem> {
        let hint =
            "`--master-addr` must name the host with `--node-rank 0`, and `--master-port` a free port there";
        let address =
            ports::first_local(self.addresses().await.unwrap_or_default()).ok_or_else(|| Problem {
                kind: UNRESOLVED.into(),
                subject: "--master-addr".into(),
                message: format!("`--master-addr {}` is neither an IP address nor a known name", self.leader),
                hint: hint.into(),
            })?;
        ports::bind(address, "--master-port").map_err(|problem| Problem { hint: hint.into(), ..problem })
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

/// What this host's shards need to find the others. `own` is its address on the link between the launchers.
pub fn network(own: IpAddr, sockets: &Sockets) -> Result<Network, Failure> {
    let store_path = sockets.path_of(Socket::Store).display().to_string();
    Ok(Network { interface: interface::with_address(own)?, store_path })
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
