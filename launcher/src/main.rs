//! The `shardline` binary, called the launcher. `docs/architecture.md` follows a request through its modules.
//!
//! `cli` parses the flags and `commands` acts on them. A request enters through `api`, becomes tokens in `text`, and
//! goes to the `driver`, which sends the `scheduler`'s steps to the shards that the `supervisor` keeps alive.
//! No two of these modules import each other, which `integration-tests/test_launcher_layers.py` checks.

mod api;
mod cli;
mod commands;
mod driver;
mod failure;
mod grammars;
mod heap;
mod observe;
mod ports;
mod proto;
mod residency;
mod scheduler;
mod share;
mod signals;
mod status;
mod supervisor;
mod text;

use cli::Command;
use commands::{check, download, generate, quantize, serve, several};
use failure::{Failure, Name};
use observe::logs;
use std::{io::Write, os::unix::process::CommandExt, process::ExitCode};

/// A chat template may recurse deeply. Pages that are never touched cost nothing.
const WORKER_STACK_BYTES: usize = 64 << 20;

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|argument| argument == grammars::PARENT_ARGUMENT) {
        return grammars::parent::run().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    heap::configure();
    // The log is flushed after a panic too, which it then explains.
    let status = std::panic::catch_unwind(|| match cli::parse().and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => cli::name_variables(failure).report(),
    });
    logs::flush();
    status.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn run(command: Command) -> Result<(), Failure> {
    raise_open_file_limit();
    // One thread: a token then passes from shard to client with no hand-over, and children, which die
    // with the thread that spawned them, are spawned from one that lasts. Long work is sent elsewhere.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_stack_size(WORKER_STACK_BYTES)
        .build()
        .map_err(|error| Failure::new(Name::WebserverCannotStart, format!("no event loop: {error}")))?;
    let outcome = match command {
        Command::Serve(settings) if settings.is_worker() => runtime.block_on(serve::work(settings)),
        Command::Serve(settings) => runtime.block_on(serve::serve(vec![settings], false)),
        Command::ServeSeveral(models) => runtime.block_on(serve::serve(models, true)),
        Command::CheckSeveral { models, json } => runtime.block_on(several::check(models, json)),
        Command::Check { settings, json } => runtime.block_on(check::check(settings, json)),
        Command::Generate { settings, files } => runtime.block_on(generate::generate(settings, files)),
        Command::Wait => runtime.block_on(async {
            signals::Signals::listen()?.next().await;
            Ok(())
        }),
        Command::Print(text) => {
            // A reader that has seen enough may close the pipe.
            let _ = std::io::stdout().write_all(text.as_bytes());
            Ok(())
        }
        Command::DownloadWeights(source) => runtime.block_on(download::download(source)),
        Command::Quantize(job) => runtime.block_on(quantize::quantize(job)),
        Command::Python(module, arguments) => {
            let mut python = supervisor::python(module);
            logs::flush();
            let error = python.args(arguments).exec();
            Err(supervisor::no_python(&python, &error))
        }
    };
    runtime.shutdown_background();
    outcome
}

/// The usual soft limit of 1,024 is little for clients' connections and a large checkpoint's files together.
fn raise_open_file_limit() {
    use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Nofile).maximum;
    let _ = setrlimit(Nofile, Rlimit { current: maximum, maximum });
}
