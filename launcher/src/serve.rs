//! `shardline serve`, from opening the port to the last process's end.

use crate::{
    api::{self, App, AppState, Service},
    check::{self, Inspection},
    cli::Settings,
    driver,
    failure::{Failure, Name},
    proto::control::Deployment,
    scheduler::{Limits, PoolSpec},
    status::{State, Status},
    supervisor::{Processes, Sockets, Supervisor},
    telemetry,
};
use std::{
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::{Semaphore, oneshot, watch},
    time::timeout,
};
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

/// How long clients get to read their last events before the process ends.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn serve(settings: Settings) -> Result<(), Failure> {
    let cannot_start = |error: io::Error| Failure::new(Name::WebserverCannotStart, error.to_string());
    let mut signals = Signals::listen().map_err(cannot_start)?;
    raise_open_file_limit();
    let listener = check::bind(settings.address).map_err(|problem| check::failure(&[problem]))?;
    let address = listener.local_addr().map_err(cannot_start)?;
    let app = Arc::new(AppState {
        model_id: settings.model_id.clone(),
        payload_limit: settings.options.payload_limit,
        status: watch::Sender::new(Status::default()),
        metrics: telemetry::start(),
        service: OnceLock::new(),
        accepted: TaskTracker::new(),
    });
    let (stop_http, stopped) = oneshot::channel();
    let http =
        axum::serve(listener, api::router(app.clone())).with_graceful_shutdown(async { _ = stopped.await });
    let http = tokio::spawn(http.into_future());
    info!("Listening on http://{address}");

    // These outlive `run`, so that every path ends the processes first and removes their files after.
    let (mut processes, mut sockets) = (Processes::default(), None);
    let outcome = tokio::select! {
        failure = run(&settings, &app, address, &mut processes, &mut sockets) => failure.map(|never| match never {}),
        () = drain(&mut signals, &app, settings.drain_timeout) => Ok(()),
    };
    app.status.send_modify(|status| status.enter(State::Draining));
    if let Some(service) = app.service.get() {
        let cause = outcome.as_ref().err().map_or("it was told to shut down", |failure| &failure.cause);
        service.driver.close(format!("The server stopped before this answer was complete: {cause}"));
    }
    let _ = stop_http.send(());
    let _ = tokio::join!(timeout(FLUSH_TIMEOUT, http), processes.stop());
    outcome.inspect(|()| info!("Stopped"))
}

/// Starts the model and keeps it alive. Returns only to give up.
async fn run(
    settings: &Settings,
    app: &App,
    address: SocketAddr,
    processes: &mut Processes,
    claimed: &mut Option<Sockets>,
) -> Result<std::convert::Infallible, Failure> {
    let launched = Instant::now();
    let begin = |activity: &str| app.status.send_modify(|status| status.reason = activity.into());
    begin("checking the model");
    let Inspection { findings, ready } = check::inspect(processes, settings).await?;
    let (Some((text, sockets)), Some(deployment), Some(plan)) = (ready, findings.deployment, findings.plan)
    else {
        return Err(check::failure(&findings.problems));
    };
    let sockets = claimed.insert(sockets);
    info!("Finished checking in {:.2} s", launched.elapsed().as_secs_f64());
    check::describe(&deployment, &plan).iter().for_each(|line| info!("Plan: {line}"));

    if findings.needs_download {
        begin("downloading the weights");
        let (began, mut source) = (Instant::now(), settings.probe.model.clone().unwrap_or_default());
        // The branch may have moved since it was checked.
        source.revision = findings.commit.clone();
        processes.download(source).await?;
        info!("Finished downloading in {:.2} s", began.elapsed().as_secs_f64());
    }

    begin("loading the weights");
    app.status.send_modify(|status| status.collective = Some(deployment.collective.clone()));
    let mut supervisor = Supervisor::new(
        processes,
        deployment.clone(),
        &findings.files,
        sockets,
        settings.policy,
        app.status.clone(),
    );
    let (links, pools) = supervisor.start().await?;
    let (driver, driving) = driver::spawn(limits(settings, &deployment, pools), app.status.clone());
    let (options, max_total_tokens) = (settings.options.clone(), deployment.max_total_tokens as usize);
    let example = example_request(address, text.chat.is_some());
    app.service.get_or_init(|| {
        Arc::new(Service {
            model_id: settings.model_id.clone(),
            commit: findings.commit,
            pipeline_tag: findings.pipeline_tag,
            dtype: deployment.dtype,
            max_input_tokens: options.max_input_tokens.unwrap_or(usize::MAX).min(max_total_tokens - 1),
            max_total_tokens,
            model_vocabulary: findings.vocabulary,
            text,
            driver: driver.clone(),
            workers: Arc::new(Semaphore::new(options.validation_workers)),
            options,
        })
    });
    info!("Ready at http://{address} after {:.2} s", launched.elapsed().as_secs_f64());
    info!("Try: {example}");
    Err(supervisor.keep_alive(&driver, links, driving).await)
}

fn limits(settings: &Settings, deployment: &Deployment, pools: Vec<PoolSpec>) -> Limits {
    Limits {
        requests: settings.options.max_concurrent_requests,
        sequences: deployment.max_sequences as usize,
        step_tokens: deployment.max_step_tokens as usize,
        pools,
    }
}

fn example_request(address: SocketAddr, can_chat: bool) -> String {
    let (route, input) = match can_chat {
        true => (
            "chat/completions",
            r#""messages": [{"role": "user", "content": "What is the capital of France?"}]"#,
        ),
        false => ("completions", r#""prompt": "Once upon a time""#),
    };
    let body = format!(r#"{{{input}, "max_tokens": 60, "temperature": 0, "stream": true}}"#);
    format!("curl -N http://{address}/v1/{route} -H 'Content-Type: application/json' -d '{body}'")
}

/// Waits for a signal, and then for the accepted requests, the deadline or a second signal.
async fn drain(signals: &mut Signals, app: &App, deadline: Duration) {
    let name = signals.next().await;
    app.status.send_modify(|status| status.enter(State::Draining));
    app.accepted.close();
    info!("Received {name}: finishing accepted requests, for at most {} s", deadline.as_secs_f64());
    tokio::select! {
        finished = timeout(deadline, app.accepted.wait()) => if finished.is_err() {
            warn!("`--graceful-termination-timeout` has passed: ending the open requests with an error");
        },
        name = signals.next() => warn!("Received {name} again: stopping at once"),
    }
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    fn listen() -> io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn next(&mut self) -> &'static str {
        tokio::select! {
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.interrupt.recv() => "SIGINT",
        }
    }
}

/// The usual soft limit of 1,024 would let idle connections crowd out a restart's sockets.
fn raise_open_file_limit() {
    use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Nofile).maximum;
    let _ = setrlimit(Nofile, Rlimit { current: maximum, maximum });
}
