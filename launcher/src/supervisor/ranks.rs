//! The shards that this host runs in one generation. Each is one rank of the tensor parallel group: it holds a slice
//! of every layer's weights, and runs every step together with the others.

use super::{
    child::{Child, Events},
    deadline::within,
    fork_parent::{ForkParent, REAPING},
    sockets::{Socket, Sockets},
};
use crate::{
    failure::{Failure, Name},
    proto::control::{Deployment, ShardJob, job},
    status::ShardStatus,
};
use futures_util::future::join_all;
use rustix::fs::{MemfdFlags, memfd_create};
use std::{ops::Range, os::fd::AsFd};

pub const STARTING: &str = "starting";
pub const SERVING: &str = "serving";

fn ranks_per_host(deployment: &Deployment) -> u32 {
    deployment.shards / deployment.hosts.max(1)
}

pub fn ranks_of(deployment: &Deployment, host: u32) -> Range<u32> {
    host * ranks_per_host(deployment)..(host + 1) * ranks_per_host(deployment)
}

/// Before it has been forked.
pub fn status_of(deployment: &Deployment, rank: u32) -> ShardStatus {
    let (host, device) = (rank / ranks_per_host(deployment), deployment.device.clone());
    ShardStatus { rank, host, pid: None, device, phase: STARTING.into(), weight_bytes: 0 }
}

pub struct Ranks {
    children: Vec<Child>,
    /// As they were when forked.
    pub statuses: Vec<ShardStatus>,
}

impl Ranks {
    /// `job` holds what the ranks have in common.
    pub async fn fork(
        parent: &mut ForkParent,
        job: ShardJob,
        sockets: &Sockets,
        events: Events,
    ) -> Result<Self, Failure> {
        let deployment = job.deployment.as_ref().expect("a job has one");
        // Nameless, so it goes with the last shard that holds it.
        let memory = (deployment.collective == "shm").then(|| memfd_create("shardline", MemfdFlags::CLOEXEC));
        let memory = memory
            .transpose()
            .map_err(|error| Failure::new(Name::ShardFailed, format!("no shared memory: {error}")))?;
        let mut ranks = Self { children: Vec::new(), statuses: Vec::new() };
        for (place, rank) in (0u32..).zip(ranks_of(deployment, deployment.host)) {
            let gpu = place.checked_rem(deployment.gpus);
            let job = ShardJob {
                rank,
                socket_path: sockets.path(rank),
                rendezvous_path: sockets.rendezvous(job.generation),
                gpu: gpu.unwrap_or(0),
                ..job.clone()
            };
            // It is opened here, so that a rank which is quicker than rank 0 finds it listening.
            let store =
                (rank == 0 && job.network.is_some()).then(|| sockets.listen(Socket::Store)).transpose()?;
            let inherited = memory.as_ref().map(AsFd::as_fd).or(store.as_ref().map(AsFd::as_fd));
            let child = parent.fork(job::Job::Shard(job), inherited, events.clone()).await?;
            let device = gpu.map_or_else(|| deployment.device.clone(), |gpu| format!("cuda:{gpu}"));
            ranks.statuses.push(ShardStatus { pid: Some(child.pid), device, ..status_of(deployment, rank) });
            ranks.children.push(child);
        }
        Ok(ranks)
    }

    /// Kills them and waits. Returns whether the fork parent saw to them all.
    pub async fn stop(self) -> bool {
        self.children.iter().for_each(Child::kill);
        let reaped = within(REAPING, join_all(self.children.into_iter().map(Child::reaped))).await;
        reaped.is_some_and(|reaped| !reaped.contains(&false))
    }
}
