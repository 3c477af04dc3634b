//! `shardline serve`, from opening the ports to the last process's end.

use super::{
    launch::{Launch, start_traces},
    several,
};
use crate::{
    api::{self, App, AppState, Connections, Protocol, Service},
    cli::Settings,
    failure::{self, Failure, Name},
    heap, ports,
    signals::{self, Signals},
    status::State,
    supervisor::{Processes, Sockets},
};
use futures_util::future::join_all;
use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};
use tokio::{net::TcpListener, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

/// How long clients get to read their last events before the process ends.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// There are settings for each model, which agree in all that concerns the server. `has_several` is for `--models`.
pub async fn serve(models: Vec<Settings>, has_several: bool) -> Result<(), Failure> {
    let (settings, launched, mut signals) = (&models[0], Instant::now(), Signals::listen()?);
    if settings.ends_with_stdin {
        signals.watch_stdin()?;
    }
    let (listener, address) = open(settings.address, "--port")?;
    let grpc = settings.grpc_address.map(|address| open(address, "--grpc-port")).transpose()?;
    let exporter = start_traces(settings)?;
    let app = AppState::new(models.iter().map(Settings::for_api).collect(), has_several);
    let connections = Connections::default();
    let routes = api::guard(api::router(app.clone()), &app, address);
    connections.serve(listener, Protocol::Http, routes, app.clone());
    if let Some((listener, address)) = grpc {
        connections.serve(listener, Protocol::Grpc, api::grpc::router(app.clone()), app.clone());
        info!("Listening for gRPC on {address}");
    }
    info!("Listening on http://{address}");
    let accepted = app.accepted.clone();
    tokio::spawn(heap::trim_while(move || accepted.is_empty()));

    let log_readiness = || info!("Ready at http://{address} after {:.2} s", launched.elapsed().as_secs_f64());
    let announce = |service: &Service, sockets: &Sockets| {
        log_readiness();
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
    let processes = Processes::default();
    let mut launches: Vec<_> =
        app.models.iter().map(|model| Launch::new(model.clone(), processes.sibling())).collect();
    let running = async {
        if !has_several {
            return launches[0].run(settings, &app, announce).await;
        }
        let announce = || {
            log_readiness();
            info!("Open http://{address}/ui in a browser. Each model is loaded when a request names it");
        };
        several::run(&mut launches, &models, &app, announce).await
    };
    let outcome = tokio::select! {
        outcome = running => outcome,
        () = drain(&mut signals, &app, settings.drain_timeout, || ()) => Ok(()),
    };
    let stopping = async {
        // The models share their fork parent, so no shard may end before all have saved their prefixes.
        join_all(launches.iter().map(|launch| launch.end_requests(&app, &outcome))).await;
        join_all(launches.iter_mut().map(|launch| launch.end_processes(&outcome))).await;
    };
    let _ = tokio::join!(biased; stopping, timeout(FLUSH_TIMEOUT, connections.close()));
    exporter.flush().await;
    outcome.inspect(|()| info!("Stopped"))
}

/// `serve` on a host other than the leader.
pub async fn work(settings: Settings) -> Result<(), Failure> {
    let (mut signals, leaving) = (Signals::listen()?, CancellationToken::new());
    let cluster = settings.cluster.as_ref().expect("a worker has one");
    let (listener, address) = open(settings.address, "--port")?;
    let (app, connections) = (AppState::new(vec![settings.for_api()], false), Connections::default());
    let routes = api::guard(api::worker_router(app.clone()), &app, address);
    connections.serve(listener, Protocol::Http, routes, app.clone());
    info!("Listening on http://{address}, for probes and metrics only");

    let leave = async {
        // It stands for the leader's requests, which end only when the work does.
        let _needed = app.accepted.token();
        drain(&mut signals, &app, settings.drain_timeout, || leaving.cancel()).await;
    };
    let mut launch = Launch::new(app.models[0].clone(), Processes::default());
    let outcome = tokio::select! {
        outcome = launch.work(&settings, cluster, &leaving) => outcome,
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
    if name == signals::END_OF_STDIN {
        return info!("Stopping at once, since standard input has ended");
    }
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
