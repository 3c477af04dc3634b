//! The signals that ask the launcher to stop.

use crate::failure::{Failure, Name};
use std::io;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// What [`Signals::next`] gives for the end of standard input.
pub const END_OF_STDIN: &str = "the end of standard input";

pub struct Signals {
    stdin_ended: CancellationToken,
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub fn listen() -> Result<Self, Failure> {
        let listen =
            |kind| signal(kind).map_err(|error| Failure::new(Name::WebserverCannotStart, error.to_string()));
        Ok(Self {
            stdin_ended: CancellationToken::new(),
            terminate: listen(SignalKind::terminate())?,
            interrupt: listen(SignalKind::interrupt())?,
        })
    }

    /// A program that holds the other end of that pipe then takes the launcher with it, however it ends.
    pub fn watch_stdin(&self) -> Result<(), Failure> {
        let ended = self.stdin_ended.clone();
        let watch = move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            ended.cancel();
        };
        let spawned = std::thread::Builder::new().name("stdin".into()).spawn(watch);
        spawned.map(drop).map_err(|error| Failure::new(Name::WebserverCannotStart, error.to_string()))
    }

    pub async fn next(&mut self) -> &'static str {
        tokio::select! {
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.interrupt.recv() => "SIGINT",
            () = self.stdin_ended.cancelled() => END_OF_STDIN,
        }
    }
}
