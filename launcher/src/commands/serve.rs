//! `shardline serve`, from opening the ports to the last process's end.

use super::launch::{Launch, start_traces};
use crate::{
    api::{self, App, AppState, Connections, Protocol, Service},
    cli::Settings,
    failure::{self, Failure, Name},
    heap, ports,
    signals::Signals,
    status::State,
    supervisor::Sockets,
};
use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};
use tokio::{net::TcpListener, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

/// How long clients get to read their last events before the process ends.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn serve(settings: Settings) -> Result<(), Failure> {
    let (launched, mut signals) = (Instant::now(), Signals::listen()?);
    let (listener, address) = open(settings.address, "--port")?;
    let grpc = settings.grpc_address.map(|address| open(address, "--grpc-port")).transpose()?;
    let exporter = start_traces(&settings)?;
    let (app, connections) =
        (AppState::new(settings.model_id.clone(), settings.options.clone()), Connections::default());
    let routes = api::guard(api::router(app.clone()), &app, address);
    connections.serve(listener, Protocol::Http, routes, app.clone());
    if let Some((listener, address)) = grpc {
        connections.serve(listener, Protocol::Grpc, api::grpc::router(app.clone()), app.clone());
        info!("Listening for gRPC on {address}");
    }
    info!("Listening on http://{address}");
    let accepted = app.accepted.clone();
    tokio::spawn(heap::trim_while(move || accepted.is_empty()));

    let announce = |service: &Service, sockets: &Sockets| {
        info!("Ready at http://{address} after {:.2} s", launched.elapsed().as_secs_f64());
        if service.options.shards_only {
            (0..service.shards)
                .for_each(|rank| info!("Rank {rank} takes steps on unix:{}", sockets.path(rank)));
        } else {
            if service.pooling.is_none() {
                info!("Open http://{address}/ui in a browser");
            }
            info!("Try: {}", example_request(address, service));
        }
    };
    let mut launch = Launch::default();
    let outcome = tokio::select! {
        failure = launch.run(&settings, &app, announce) => failure.map(|never| match never {}),
        () = drain(&mut signals, &app, settings.drain_timeout, || ()) => Ok(()),
    };
    let _ = tokio::join!(biased; launch.stop(&app, &outcome), timeout(FLUSH_TIMEOUT, connections.close()));
    exporter.flush().await;
    outcome.inspect(|()| info!("Stopped"))
}

/// `serve` on a host other than the leader.
pub async fn work(settings: Settings) -> Result<(), Failure> {
    let (mut signals, leaving) = (Signals::listen()?, CancellationToken::new());
    let cluster = settings.cluster.as_ref().expect("a worker has one");
    let (listener, address) = open(settings.address, "--port")?;
    let (app, connections) =
        (AppState::new(settings.model_id.clone(), settings.options.clone()), Connections::default());
    let routes = api::guard(api::worker_router(app.clone()), &app, address);
    connections.serve(listener, Protocol::Http, routes, app.clone());
    info!("Listening on http://{address}, for probes and metrics only");

    let leave = async {
        // It stands for the leader's requests, which end only when the work does.
        let _needed = app.accepted.token();
        drain(&mut signals, &app, settings.drain_timeout, || leaving.cancel()).await;
    };
    let mut launch = Launch::default();
    let outcome = tokio::select! {
        outcome = launch.work(&settings, cluster, &app, &leaving) => outcome,
        () = leave => Ok(()),
    };
    launch.stop(&app, &outcome).await;
    outcome.inspect(|()| info!("Stopped"))
}

fn open(address: SocketAddr, flag: &str) -> Result<(TcpListener, SocketAddr), Failure> {
    let listener = ports::bind(address, flag).map_err(|problem| failure::from_problems(&[problem]))?;
    let address =
        listener.local_addr().map_err(|error| Failure::new(Name::WebserverCannotStart, error.to_string()))?;
    Ok((listener, address))
}

fn example_request(address: SocketAddr, service: &Service) -> String {
    let streamed = |input| format!(r#"{{{input}, "max_tokens": 60, "temperature": 0, "stream": true}}"#);
    let (route, body) = match (&service.pooling, &service.text.chat) {
        (Some(pooling), _) if pooling.reranks => (
            "rerank",
            r#"{"query": "What do cats eat?", "documents": ["Cats eat fish.", "It rains."]}"#.into(),
        ),
        (Some(_), _) => ("embeddings", r#"{"input": "Cats eat fish."}"#.into()),
        (None, Some(_)) => (
            "chat/completions",
            streamed(r#""messages": [{"role": "user", "content": "What is the capital of France?"}]"#),
        ),
        (None, None) => ("completions", streamed(r#""prompt": "Once upon a time""#)),
    };
    let key =
        if service.options.keys.are_required() { r#" -H "Authorization: Bearer $API_KEY""# } else { "" };
    format!("curl -N http://{address}/v1/{route}{key} -H 'Content-Type: application/json' -d '{body}'")
}

/// Waits for a signal, and then for the accepted requests, the deadline or a second signal.
async fn drain(signals: &mut Signals, app: &App, deadline: Duration, on_signal: impl FnOnce()) {
    let name = signals.next().await;
    on_signal();
    app.status.send_modify(|status| status.enter(State::Draining));
    app.accepted.close();
    info!("Received {name}: finishing accepted requests, for at most {} s", deadline.as_secs_f64());
    tokio::select! {
        finished = timeout(deadline, app.accepted.wait()) => if finished.is_err() {
            warn!("`--graceful-termination-timeout` has passed: stopping, though requests are open");
        },
        name = signals.next() => warn!("Received {name} again: stopping at once"),
    }
}
