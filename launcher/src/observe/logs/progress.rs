//! Progress: a bar on a terminal, and elsewhere a log line every few seconds.

use super::{is_json, printable, queue, size};
use crate::observe::metrics::{BYTES_TO_LOAD, LOADED_BYTES};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};
use tracing::info;

#[derive(Default)]
pub struct Progress {
    bar_id: Option<u64>,
    logged: Option<(Instant, u64)>,
}

#[derive(Clone)]
pub(super) struct Bar {
    layout: &'static str,
    label: String,
    done: u64,
    total: u64,
}

impl Progress {
    const LOG_EVERY: Duration = Duration::from_secs(5);

    pub fn show(&mut self, label: &str, done: u64, total: u64) {
        metrics::gauge!(LOADED_BYTES).set(done as f64);
        metrics::gauge!(BYTES_TO_LOAD).set(total as f64);
        let layout =
            "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
        self.update(Bar { layout, label: printable(label), done, total }, || {
            format!("{}% of {}", 100 * done / total.max(1), size(total))
        });
    }

    /// Like [`Self::show`], for things that are not bytes.
    pub fn count(&mut self, label: &str, done: u64, total: u64) {
        let layout = "{msg} {wide_bar} {pos}/{len}, {eta} left";
        self.update(Bar { layout, label: printable(label), done, total }, || format!("{done} of {total}"));
    }

    fn update(&mut self, bar: Bar, in_words: impl Fn() -> String) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        if io::stderr().is_terminal() && !is_json() {
            let id = *self.bar_id.get_or_insert_with(|| NEXT_ID.fetch_add(1, Relaxed));
            return queue().set_bar(id, Some(bar));
        }
        let Bar { label, done, total, .. } = bar;
        let due =
            |(at, shown): (Instant, u64)| at.elapsed() > Self::LOG_EVERY || (done == total && shown != done);
        if self.logged.is_none_or(due) {
            self.logged = Some((Instant::now(), done));
            info!("{label}: {}", in_words());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(id) = self.bar_id {
            queue().set_bar(id, None);
        }
    }
}

/// The bars as they are drawn. Drawing can block, so only the queue's thread has one of these.
#[derive(Default)]
pub(super) struct Screen {
    all: MultiProgress,
    drawn: BTreeMap<u64, ProgressBar>,
}

impl Screen {
    pub fn show(&mut self, bars: BTreeMap<u64, Bar>) {
        self.drawn.retain(|id, _| bars.contains_key(id));
        for (id, Bar { layout, label, done, total }) in bars {
            let drawn = self.drawn.entry(id).or_insert_with(|| {
                let style = ProgressStyle::with_template(layout).expect("the layout is valid");
                let bar = ProgressBar::hidden().with_position(done).with_style(style).with_message(label);
                self.all.add(bar.with_finish(ProgressFinish::AndClear))
            });
            drawn.set_length(total);
            drawn.set_position(done);
        }
    }

    /// `MultiProgress::suspend` would panic on a terminal that has hung up.
    pub fn without_bars(&self, write: impl FnOnce()) {
        if !self.drawn.is_empty() {
            let _ = self.all.clear();
        }
        write();
        self.drawn.values().for_each(ProgressBar::force_draw);
    }
}
