//! Logs and progress bars, all on stderr. Nothing here waits for stderr's reader, except [`flush`].

mod progress;
mod queue;

use bytesize::ByteSize;
pub use progress::Progress;
use queue::Queue;
use serde_json::json;
use std::{
    backtrace::{Backtrace, BacktraceStatus},
    io::{self, IsTerminal, Write},
    panic::PanicHookInfo,
    sync::{Once, OnceLock},
    time::Duration,
};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

/// How long a process that is ending waits for a reader that takes nothing.
const FLUSH_PATIENCE: Duration = Duration::from_secs(3);
const MAX_FORWARDED_BYTES: usize = 64 << 10;

static JSON: OnceLock<bool> = OnceLock::new();
static QUEUE: OnceLock<Queue> = OnceLock::new();

fn queue() -> &'static Queue {
    static WRITER: Once = Once::new();
    let queue = QUEUE.get_or_init(Queue::default);
    WRITER.call_once(|| {
        let writer = std::thread::Builder::new().name("log".into());
        if let Err(error) = writer.spawn(|| queue.write_to(io::stderr())) {
            let _ = writeln!(io::stderr(), "Nothing can be logged, since no thread can be started: {error}");
        }
    });
    queue
}

/// `level` overrules the variable `LOG_LEVEL`.
pub fn start(json: bool, level: Option<String>) {
    JSON.get_or_init(|| json);
    let wanted = level.or(std::env::var("LOG_LEVEL").ok()).unwrap_or_default().to_lowercase();
    let directives = match wanted.as_str() {
        // A bare level means Shardline's, not that of every library.
        "debug" | "trace" => format!("info,shardline={wanted}"),
        "success" => "info".into(),
        "warning" => "warn".into(),
        "critical" => "error".into(),
        _ => wanted,
    };
    let filter =
        EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).parse_lossy(directives);
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| Queued).with_target(false);
    let logs = logs.log_internal_errors(false);
    if json {
        logs.json().flatten_event(true).init();
    } else {
        logs.with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).init();
    }
    std::panic::set_hook(Box::new(log_panic));
}

/// Writes whole lines as they are, after those that were logged before.
pub fn write(lines: &str) {
    queue().push(lines.as_bytes());
}

/// Call it before the process ends or becomes another program.
pub fn flush() {
    if let Some(queue) = QUEUE.get() {
        queue.flush(FLUSH_PATIENCE);
    }
}

/// Rust's own report would wait for stderr. A formatted message may quote a prompt, so it is left out unless
/// `RUST_BACKTRACE` is set.
fn log_panic(panic: &PanicHookInfo) {
    let (place, backtrace) = (panic.location().map(ToString::to_string), Backtrace::capture());
    let detail = match (backtrace.status(), panic.payload().downcast_ref::<&str>()) {
        (BacktraceStatus::Captured, _) => {
            format!("{}\n{backtrace}", printable(panic.payload_as_str().unwrap_or_default()))
        }
        (_, Some(fixed)) => printable(fixed),
        (_, None) => "set `RUST_BACKTRACE=1` to log its message".into(),
    };
    tracing::error!("A thread panicked at {}: {detail}", place.unwrap_or_default());
}

/// It stands where the lines are missing, and so cannot go through the queue.
fn drop_notice(dropped_lines: u64) -> String {
    let now = format!("{:.6}", jiff::Timestamp::now());
    let message = format!("Dropped {dropped_lines} log lines here, since stderr did not take them");
    if is_json() {
        let line =
            json!({"timestamp": now, "level": "WARN", "message": message, "dropped_lines": dropped_lines});
        format!("{line}\n")
    } else {
        format!("{now}  WARN {message}\n")
    }
}

pub fn is_json() -> bool {
    JSON.get() == Some(&true)
}

/// A line for each request is what a log collector wants, and would drown a person's terminal.
macro_rules! request_line {
    ($($fields:tt)+) => {
        if $crate::observe::logs::is_json() { tracing::info!($($fields)+) } else { tracing::debug!($($fields)+) }
    };
}
pub(crate) use request_line;

/// Logs a Python process's record. `level` is on Python's scale.
pub fn forward(rank: Option<u32>, level: u32, message: &str) {
    let message = &message[..message.floor_char_boundary(MAX_FORWARDED_BYTES)];
    let (rank, message) = match rank {
        _ if is_json() => (rank, message.to_owned()),
        Some(rank) => (None, format!("[rank {rank}] {}", printable(message))),
        None => (None, printable(message)),
    };
    match level {
        ..10 => tracing::trace!(rank, "{message}"),
        10..20 => tracing::debug!(rank, "{message}"),
        20..30 => tracing::info!(rank, "{message}"),
        30..40 => tracing::warn!(rank, "{message}"),
        40.. => tracing::error!(rank, "{message}"),
    }
}

/// Escapes control characters, so that a file's or tensor's name cannot drive a terminal or forge a line.
pub fn printable(text: &str) -> String {
    let is_unsafe = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().collect() } else { c.to_string() }).collect()
}

pub fn one_line(text: &str) -> String {
    printable(&text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" "))
}

/// `tracing` writes each event in one call.
struct Queued;

impl Write for Queued {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        queue().push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}
