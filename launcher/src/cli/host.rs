//! `--env`: what a bug report needs to know of the build and the host.

use crate::{observe::logs::printable, supervisor};
use std::process::Command;
use tracing::info;

pub fn log() {
    let (version, architecture) = (env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    info!("Shardline {version} for {architecture}, on Linux {}", kernel.trim());
    info!("Python: {}", supervisor::python("shardline").get_program().display());
    match Command::new("nvidia-smi").env_remove(supervisor::TOKEN_VARIABLE).output() {
        Ok(done) => String::from_utf8_lossy(&done.stdout)
            .lines()
            .for_each(|line| info!("nvidia-smi: {}", printable(line))),
        Err(error) => info!("nvidia-smi cannot be run: {error}"),
    }
}
