//! The flags for several hosts, checked against each other.

use super::{
    flags::ServeFlags,
    settings::{invalid, unbracketed},
};
use crate::{
    failure::Failure,
    supervisor::{Cluster, TOKEN_VARIABLE, Token},
};
use std::os::unix::ffi::OsStrExt;
use tracing::warn;

/// torchrun's.
const DEFAULT_LEADER: (&str, u16) = ("127.0.0.1", 29500);

pub fn cluster(flags: &ServeFlags) -> Result<Option<Cluster>, Failure> {
    let (hosts, host) = (flags.nnodes, flags.node_rank);
    if host >= hosts {
        return Err(invalid(format!("`--node-rank` is {host}, but must be below `--nnodes` ({hosts})")));
    }
    if hosts == 1 {
        let given =
            [("master-addr", flags.master_addr.is_some()), ("master-port", flags.master_port.is_some())];
        for (name, _) in given.iter().filter(|(_, is_given)| *is_given) {
            warn!("`--{name}` is ignored: without `--nnodes`, the shards meet through a private file");
        }
        return Ok(None);
    }
    if let Some(cause) = contradiction(flags) {
        return Err(invalid(cause));
    }
    let secret = std::env::var_os(TOKEN_VARIABLE).unwrap_or_default();
    let token = Token::new(secret.as_bytes()).ok_or_else(|| {
        invalid(format!("`--nnodes {hosts}` needs a secret in the variable `{TOKEN_VARIABLE}`"))
            .with_hint("Make one with `openssl rand -hex 32`, and give every host the same")
    })?;
    let leader = unbracketed(flags.master_addr.as_deref().unwrap_or(DEFAULT_LEADER.0));
    let port = flags.master_port.unwrap_or(DEFAULT_LEADER.1);
    Ok(Some(Cluster { hosts, host, leader: leader.into(), port, token, step_timeout: flags.step_timeout }))
}

fn contradiction(flags: &ServeFlags) -> Option<String> {
    let hosts = flags.nnodes;
    let has_port = |leader: &&str| leader.matches(':').count() == 1 || leader.contains("]:");
    Some(if let Some(shards) = flags.num_shard.filter(|shards| shards % hosts != 0) {
        format!(
            "`--num-shard` ({shards}) counts all hosts' shards, so it must be a multiple of `--nnodes` ({hosts})"
        )
    } else if flags.sharded == Some(false) && flags.num_shard.is_none() {
        format!("`--sharded false` contradicts `--nnodes {hosts}`")
    } else if flags.collective == "shm" {
        "`--collective shm` works within one host, and cannot go with `--nnodes`".into()
    } else if flags.shards_only {
        "`--shards-only` offers the sockets of one host, and cannot go with `--nnodes`".into()
    } else if let Some(leader) =
        flags.master_addr.as_deref().filter(|leader| leader.is_empty() || has_port(leader))
    {
        format!("`--master-addr` is `{leader}`, but must be a name or an address, without a port")
    } else if flags.node_rank > 0 && flags.master_port == Some(0) {
        "`--master-port` is 0, but this host must be told the port that the leader took".into()
    } else {
        return None;
    })
}
