//! Why the launcher ends, and how it says so.

mod problems;

use crate::observe::logs;
pub use problems::from_problems;
use serde::Serialize;
use std::{io::Write, ops::Deref, process::ExitCode};

/// TGI's names, which people search their logs for, and from `Interrupted` on those of `generate` and `quantize`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Name {
    ArgumentValidation,
    #[serde(rename = "NotEnoughCUDADevices")]
    NotEnoughGpus,
    DownloadError,
    ShardCannotStart,
    ShardFailed,
    WebserverCannotStart,
    WebserverFailed,
    Interrupted,
    OutputError,
    InputChanged,
    RequestsFailed,
    QuantizeFailed,
}

#[derive(Clone, Debug, Serialize)]
pub struct Facts {
    pub name: Name,
    /// Often the only line that is seen, so it stands by itself.
    pub cause: String,
    pub details: Vec<String>,
    pub hint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<u32>,
    pub rank: Option<u32>,
    pub phase: Option<String>,
    pub signal: Option<String>,
    #[serde(skip)]
    pub status: u8,
    /// Starting the shards again cannot help.
    #[serde(skip)]
    pub permanent: bool,
    /// A whole host has gone, which is waited for and not counted.
    #[serde(skip)]
    pub host_is_lost: bool,
    /// The kernel that a shard was trying out as it crashed or hung. A start without it may succeed.
    #[serde(skip)]
    pub trial: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Failure(pub Box<Facts>);

impl Deref for Failure {
    type Target = Facts;

    fn deref(&self) -> &Facts {
        &self.0
    }
}

impl Failure {
    pub fn new(name: Name, cause: impl AsRef<str>) -> Self {
        Self(Box::new(Facts {
            name,
            cause: logs::one_line(cause.as_ref()),
            details: Vec::new(),
            hint: None,
            host: None,
            rank: None,
            phase: None,
            signal: None,
            status: 1,
            permanent: false,
            host_is_lost: false,
            trial: None,
        }))
    }

    pub fn with(mut self, change: impl FnOnce(&mut Facts)) -> Self {
        change(&mut self.0);
        self
    }

    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        self.with(|facts| facts.hint = Some(hint.into()).filter(|hint| !hint.is_empty()))
    }

    pub fn report(&self) -> ExitCode {
        let name = serde_json::json!(self.name);
        let last_line = format!("Error: {}: {}", name.as_str().unwrap_or_default(), self.cause);
        let mut lines: Vec<_> = self.details.iter().map(|line| logs::printable(line)).collect();
        lines.extend(self.hint.iter().map(|hint| format!("hint: {}", logs::one_line(hint))));
        let text = if logs::is_json() {
            let now = jiff::Timestamp::now().to_string();
            serde_json::json!({"timestamp": now, "level": "ERROR", "message": last_line, "error": self.0})
                .to_string()
        } else if lines.is_empty() {
            last_line.clone()
        } else {
            format!("{}\n\n{last_line}", lines.join("\n"))
        };
        logs::write(&(text + "\n"));
        self.write_termination_log(&last_line);
        ExitCode::from(self.status)
    }

    /// Kubernetes provides this file, and shows it in the pod's status.
    fn write_termination_log(&self, last_line: &str) {
        let path = std::env::var_os("SHARDLINE_TERMINATION_LOG").unwrap_or("/dev/termination-log".into());
        if let Ok(mut log) = std::fs::OpenOptions::new().write(true).truncate(true).open(path) {
            let hint = self.hint.iter().map(|hint| format!("hint: {hint}\n")).collect::<String>();
            let _ = writeln!(log, "{hint}{last_line}");
        }
    }
}
