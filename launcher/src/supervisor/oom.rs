//! Recognises the kernel's out-of-memory kill, which looks like any other SIGKILL to the victim's parent.

use std::{
    fs,
    time::{Duration, Instant},
};

const REFRESH: Duration = Duration::from_secs(30);

pub struct OomKills {
    /// Two counts, so that the one compared with is old enough to predate a slow death.
    older: u64,
    newer: u64,
    refreshed: Instant,
}

impl OomKills {
    pub fn new() -> Self {
        let now = count();
        Self { older: now, newer: now, refreshed: Instant::now() }
    }

    /// Forgets kills of long ago, which were other programs'.
    pub fn refresh(&mut self) {
        if self.refreshed.elapsed() > REFRESH {
            *self = Self { older: self.newer, ..Self::new() };
        }
    }

    pub fn happened_lately(&self) -> bool {
        count() > self.older
    }
}

/// Kills in our cgroup where it keeps count, or else on the whole host.
fn count() -> u64 {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let cgroup_files =
        membership.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", place] => Some(format!("/sys/fs/cgroup{place}/memory.events")),
            [_, "memory", place] => Some(format!("/sys/fs/cgroup/memory{place}/memory.oom_control")),
            _ => None,
        });
    let read = |path| {
        fs::read_to_string(path).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    cgroup_files.chain(["/proc/vmstat".into()]).find_map(read).unwrap_or(0)
}
