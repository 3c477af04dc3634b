//! Puts a shard's end into words: who, how, in which phase, and what to do about it.

use super::{child::Exit, deadline::Frozen, watchdog::Stall};
use crate::{
    failure::{Failure, Name},
    proto::control::Fault,
};
use std::time::Duration;

pub const OOM_HINT: &str =
    "Give the container or host more memory, or set `--max-cpu-memory` to what is really free";
const KILL_HINT: &str =
    "Another program sent this signal: look for a process manager, a time limit or a person";
pub const CRASH_HINT: &str =
    "This is a fault in native code or in the hardware; `--kernels reference` may avoid it";
const STOP_HINT: &str = "Look for whatever stopped the process: SIGSTOP, a debugger, or a frozen cgroup";
pub const BUG_HINT: &str = "This may be a bug in Shardline: please report it, with the lines above";

const CRASH_SIGNALS: [&str; 5] = ["SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT"];

/// Whether what the shard was doing ended it, and not a refusal of its own or a signal from outside.
pub fn is_crash(exit: &Exit) -> bool {
    match &exit.fault {
        Some(fault) => !fault.permanent,
        None => exit.signal().is_some_and(|signal| CRASH_SIGNALS.contains(&signal.as_str())),
    }
}

pub fn exit(who: &str, phase: &str, exit: &Exit, oom_killed: bool) -> Failure {
    let signal = exit.signal();
    let mut cause = format!("{who} {} while {}", exit.verb_phrase(), phase.replace('_', " "));
    let hint = match (&exit.fault, signal.as_deref()) {
        (Some(fault), _) => {
            cause += &format!(": {}", fault.cause);
            if fault.hint.is_empty() && !fault.permanent { BUG_HINT } else { &fault.hint }
        }
        (None, Some("SIGKILL")) if oom_killed => {
            cause += ": the kernel ran out of memory and chose it";
            OOM_HINT
        }
        (None, Some(signal)) if CRASH_SIGNALS.contains(&signal) => CRASH_HINT,
        (None, None) if exit.status.is_some() => {
            cause.extend((!exit.last_output.is_empty()).then(|| format!(": {}", exit.last_output)));
            BUG_HINT
        }
        (None, _) => KILL_HINT,
    };
    Failure::new(Name::ShardFailed, cause).with_hint(hint).with(|facts| {
        facts.details = exit.fault.as_ref().map(details).unwrap_or_default();
        facts.permanent = exit.fault.as_ref().is_some_and(|fault| fault.permanent);
        (facts.phase, facts.signal) = (Some(phase.into()), signal);
    })
}

pub fn details(fault: &Fault) -> Vec<String> {
    fault.details.iter().cloned().chain(fault.traceback.lines().map(String::from)).collect()
}

/// For the fork parent and the helpers, which send no heartbeat.
pub fn frozen(who: &str, phase: &str, frozen: &Frozen) -> Failure {
    let (how, waited, hint) = match frozen {
        Frozen::Stopped(waited) => ("was frozen, and made no progress", waited, STOP_HINT),
        Frozen::Idle(waited) => (
            "made no progress",
            waited,
            "Check the disks that hold Python and the model, the hub and the GPU driver; if one is only slow, \
             raise `--step-timeout`",
        ),
    };
    Failure::new(Name::ShardCannotStart, format!("{who} {how} for {} s while {phase}", waited.as_secs_f64()))
        .with_hint(hint)
}

/// `who` is the rank that the stall names.
pub fn stall(stall: &Stall, who: &str, phase: &str, waited: Duration) -> Failure {
    let when = format!("for {} s while {}", waited.as_secs_f64(), phase.replace('_', " "));
    let (rank, cause, hint) = match *stall {
        Stall::Silent(rank) => {
            (Some(rank), format!("{who} was frozen, and made no progress {when}"), STOP_HINT)
        }
        Stall::Stuck(rank) => (
            Some(rank),
            format!("{who} made no progress {when}"),
            "Check its device and the model's storage; if it is only slow, raise `--step-timeout`",
        ),
        Stall::Collective => (
            None,
            format!("every rank waited in the collective, with no progress {when}"),
            "Check the links between the devices, or try `--collective gloo`",
        ),
    };
    Failure::new(Name::ShardFailed, cause)
        .with_hint(hint)
        .with(|facts| (facts.rank, facts.phase) = (rank, Some(phase.into())))
}
