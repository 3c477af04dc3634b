//! Deadlines that blame only who is at fault.
//!
//! Time passes in ticks, as in the watchdog, so a launcher that was itself paused by SIGSTOP or with its whole
//! machine loses at most one tick. And a process that is slow is told from one that is frozen by what the kernel
//! counts for it.

use std::{fs, time::Duration};
use tokio::time::sleep;

/// How long work that shows no progress may take: creating a CUDA context, or one read from a network disk.
pub const SILENT_WORK: Duration = Duration::from_secs(120);
const TICK: Duration = Duration::from_millis(250);
/// A profiler stops a process too, for a moment.
const MIN_STOP: Duration = Duration::from_secs(1);

/// `None` if `work` has not ended after the launcher has run for `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let ticks = limit.div_duration_f64(TICK).ceil().max(2.0) as u32;
    let expiry = async {
        for _ in 0..ticks {
            sleep(limit / ticks).await;
        }
    };
    tokio::select! {
        biased;
        done = work => Some(done),
        () = expiry => None,
    }
}

/// Returns once `progress` has given the same value for `limit`.
pub async fn standstill<T: PartialEq>(limit: Duration, progress: impl Fn() -> T) {
    let (mut last, mut waited) = (progress(), Duration::ZERO);
    while waited < limit {
        sleep(TICK).await;
        let now = progress();
        waited = if now == last { waited + TICK } else { Duration::ZERO };
        last = now;
    }
}

#[derive(Debug, PartialEq)]
pub enum Frozen {
    /// By a signal or a debugger.
    Stopped(Duration),
    /// It has neither run nor read anything.
    Idle(Duration),
}

/// Returns when this process counts as frozen. One that only works slowly never does.
/// `silent_work` is the longest that it may have reason to wait for something.
pub async fn frozen(pid: u32, step_timeout: Duration, silent_work: Duration) -> Frozen {
    let (stopped_for, idle_for) = (step_timeout.max(MIN_STOP), step_timeout.max(silent_work));
    // Any state but that one counts as progress.
    let unless_stopped = || (!is_stopped(pid)).then(std::time::Instant::now);
    tokio::select! {
        biased;
        () = standstill(stopped_for, unless_stopped) => Frozen::Stopped(stopped_for),
        () = standstill(idle_for, || activity(pid)) => Frozen::Idle(idle_for),
    }
}

pub fn is_stopped(pid: u32) -> bool {
    after_name(&read(pid, "stat")).starts_with(['T', 't'])
}

/// Counters that change whenever the process runs, takes a page fault, reads or wakes.
fn activity(pid: u32) -> String {
    let (stat, status) = (read(pid, "stat"), read(pid, "status"));
    // From `minflt` to `cstime`; see proc_pid_stat(5).
    let faults_and_times = after_name(&stat).split(' ').skip(7).take(8);
    let switches = status.lines().filter(|line| line.contains("ctxt_switches"));
    faults_and_times.chain(switches).chain([&*read(pid, "io")]).collect()
}

fn read(pid: u32, file: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

/// The name is in brackets, and may hold anything.
fn after_name(stat: &str) -> &str {
    stat.rsplit_once(") ").map_or("", |(_, fields)| fields)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::process::{Pid, Signal, kill_process};
    use std::{
        io::{Read, Write},
        process::{Command, Stdio},
    };

    #[tokio::test]
    async fn a_pause_of_the_launcher_is_not_held_against_the_work() {
        let limit = Duration::from_millis(100);
        let work = async {
            tokio::task::yield_now().await;
            // The only thread stands still past the limit, as under SIGSTOP.
            std::thread::sleep(2 * limit);
            sleep(limit / 10).await;
        };
        assert_eq!(within(limit, work).await, Some(()));
        assert_eq!(within(limit, std::future::pending::<()>()).await, None);
    }

    #[tokio::test]
    async fn a_process_that_reads_is_active_and_one_that_is_stopped_is_frozen() {
        let mut cat = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(frozen(cat.id(), Duration::ZERO, TICK).await, Frozen::Idle(TICK));
        let before = activity(cat.id());
        cat.stdin.as_mut().unwrap().write_all(b"x").unwrap();
        cat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let (after, was_stopped) = (activity(cat.id()), is_stopped(cat.id()));

        kill_process(Pid::from_child(&cat), Signal::STOP).unwrap();
        let verdict = frozen(cat.id(), Duration::ZERO, SILENT_WORK).await;
        cat.kill().unwrap();
        cat.wait().unwrap();
        assert!(before != after && !was_stopped);
        assert_eq!(verdict, Frozen::Stopped(MIN_STOP));
    }
}
