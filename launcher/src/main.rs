//! The `shardline` binary. `docs/architecture.md` follows a request through these modules.

mod api;
mod check;
mod cli;
mod driver;
mod failure;
mod logging;
mod proto;
mod scheduler;
mod serve;
mod status;
mod supervisor;
mod telemetry;
mod text;

use cli::Command;
use failure::{Failure, Name};
use std::{os::unix::process::CommandExt, process::ExitCode};

fn main() -> ExitCode {
    match cli::parse().and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn run(command: Command) -> Result<(), Failure> {
    // One thread: a token then passes from shard to client with no hand-over, and children, which die
    // with the thread that spawned them, are spawned from one that lasts. Long work is sent elsewhere.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| Failure::new(Name::WebserverCannotStart, format!("no event loop: {error}")))?;
    let outcome = match command {
        Command::Serve(settings) => runtime.block_on(serve::serve(settings)),
        Command::Check { settings, json } => runtime.block_on(check::check(settings, json)),
        Command::DownloadWeights(source) => runtime.block_on(supervisor::download_weights(source)),
        Command::Bench(arguments) => {
            let mut python = supervisor::python("shardline.bench");
            let error = python.args(arguments).exec();
            Err(supervisor::no_python(&python, &error))
        }
    };
    runtime.shutdown_background();
    outcome
}
