//! Logs and progress bars, all on stderr.

use crate::telemetry;
use bytesize::ByteSize;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use std::{
    io::{self, IsTerminal, Write},
    sync::{LazyLock, OnceLock},
    time::{Duration, Instant},
};
use tracing::{info, level_filters::LevelFilter};
use tracing_subscriber::EnvFilter;

static JSON: OnceLock<bool> = OnceLock::new();
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// `level` overrules the variable `LOG_LEVEL`.
pub fn start(json: bool, level: Option<String>) {
    JSON.get_or_init(|| json);
    let wanted = level.or(std::env::var("LOG_LEVEL").ok()).unwrap_or_default().to_lowercase();
    let directives = match wanted.as_str() {
        // A bare level means ours, not that of every library.
        "debug" | "trace" => format!("info,shardline={wanted}"),
        "success" => "info".into(),
        "warning" => "warn".into(),
        "critical" => "error".into(),
        _ => wanted,
    };
    let filter =
        EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).parse_lossy(directives);
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| AboveBars).with_target(false);
    let logs = logs.log_internal_errors(false);
    if json {
        logs.json().flatten_event(true).init();
    } else {
        logs.with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).init();
    }
}

pub fn is_json() -> bool {
    JSON.get() == Some(&true)
}

/// A line for each request is what a log collector wants, and would drown a person's terminal.
macro_rules! request_line {
    ($($fields:tt)+) => {
        if $crate::logging::is_json() { tracing::info!($($fields)+) } else { tracing::debug!($($fields)+) }
    };
}
pub(crate) use request_line;

/// Logs a Python process's record. `level` is on Python's scale.
pub fn forward(rank: Option<u32>, level: u32, message: &str) {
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
    text.chars().map(|c| if c.is_control() { c.escape_default().collect() } else { c.to_string() }).collect()
}

pub fn one_line(text: &str) -> String {
    printable(&text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" "))
}

struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A bar on a terminal; elsewhere, a log line every few seconds.
#[derive(Default)]
pub struct Progress {
    bar: Option<ProgressBar>,
    logged: Option<(Instant, u64)>,
}

impl Progress {
    const LOG_EVERY: Duration = Duration::from_secs(5);

    pub fn show(&mut self, label: &str, done: u64, total: u64) {
        metrics::gauge!(telemetry::LOADED_BYTES).set(done as f64);
        metrics::gauge!(telemetry::BYTES_TO_LOAD).set(total as f64);
        let layout =
            "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
        self.update(layout, label, done, total, || {
            format!("{}% of {}", 100 * done / total.max(1), size(total))
        });
    }

    /// Like [`Self::show`], for things that are not bytes.
    pub fn count(&mut self, label: &str, done: u64, total: u64) {
        self.update("{msg} {wide_bar} {pos}/{len}, {eta} left", label, done, total, || {
            format!("{done} of {total}")
        });
    }

    fn update(&mut self, layout: &str, label: &str, done: u64, total: u64, in_words: impl Fn() -> String) {
        if io::stderr().is_terminal() && !is_json() {
            let bar = self.bar.get_or_insert_with(|| {
                let style = ProgressStyle::with_template(layout).expect("the layout is valid");
                let bar = ProgressBar::new(total)
                    .with_position(done)
                    .with_style(style)
                    .with_finish(ProgressFinish::AndClear);
                BARS.add(bar.with_message(printable(label)))
            });
            bar.set_length(total);
            return bar.set_position(done);
        }
        let due =
            |(at, shown): (Instant, u64)| at.elapsed() > Self::LOG_EVERY || (done == total && shown != done);
        if self.logged.is_none_or(due) {
            self.logged = Some((Instant::now(), done));
            info!("{}: {}", printable(label), in_words());
        }
    }
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}
