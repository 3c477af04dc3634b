//! Everything that clients talk to. It answers from the moment the port is open, long before the model is
//! loaded.

mod about;
mod activity;
mod adapters;
mod agents;
mod answer_size;
mod body;
mod body_size;
mod caller;
mod connections;
mod conversation;
mod cost;
mod error;
mod fields;
mod generation;
pub mod grpc;
mod images;
mod models;
mod openai;
mod openapi;
mod outgoing;
mod overflow;
mod pages;
mod pooling;
mod reason;
mod rebinding;
mod relay;
mod routes;
mod sampling;
mod service;
mod sse;
mod structure;
mod tgi;
mod tokenizing;
mod validate;
mod verdict;
mod workers;

use crate::{
    driver::{Image, Rejection},
    observe::{self, traces},
    proto::control::ListedAdapter,
    scheduler::{Refusal, Salt},
    share::{Account, Share},
    status::{SharedStatus, State, Status},
    text::Text,
};
pub use about::worker_router;
pub use adapters::MAX_RUNTIME_FILES;
use axum::{
    extract::Request,
    http::{HeaderMap, StatusCode},
};
use body::Body;
pub use caller::Keys;
use caller::Peer;
pub use connections::{Connections, Protocol};
use error::{ApiError, Result};
pub use images::ImageHosts;
use metrics_exporter_prometheus::PrometheusHandle;
pub use models::BASE_NAMES;
use models::Models;
pub use openai::{LineReply, answer_line, max_line_bytes};
pub use rebinding::guard;
pub use routes::router;
pub use sampling::ModelBans;
pub use service::{Options, Service};
use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};
use tokio::sync::watch;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};
use workers::Job;
pub use workers::Workers;

/// Until the plan is made, only probes are answered.
const SHARE_BEFORE_PLAN: usize = 24 << 20;
const REQUESTS_BEFORE_PLAN: usize = 128;

pub type App = Arc<AppState>;

pub struct AppState {
    pub model_id: String,
    pub options: Options,
    pub status: SharedStatus,
    pub models: OnceLock<Models>,
    /// The requests that a shutdown waits for.
    pub accepted: TaskTracker,
    metrics: PrometheusHandle,
    share: Share,
    max_connections: AtomicUsize,
    max_requests: AtomicUsize,
}

/// A request that the server has taken on. A shutdown waits until every clone is dropped.
#[derive(Clone)]
struct Accepted {
    service: Arc<Service>,
    status: SharedStatus,
    /// All that is done for the request takes its memory from here.
    account: Account,
    /// They keep the request to its caller's part of the prefix cache.
    salts: Vec<Salt>,
    given_images: Arc<[Arc<Image>]>,
    /// The request asks for no token, and only fills the prefix cache.
    prefill_only: bool,
    at: Instant,
    trace: traces::Request,
    /// Shared, since a token's own clone would count as another request.
    _token: Arc<TaskTrackerToken>,
}

impl AppState {
    pub fn new(model_id: String, options: Options) -> App {
        let requests = options.max_concurrent_requests.unwrap_or(REQUESTS_BEFORE_PLAN);
        Arc::new(Self {
            model_id,
            max_requests: requests.into(),
            status: watch::Sender::new(Status::default()),
            models: OnceLock::new(),
            accepted: TaskTracker::new(),
            metrics: observe::metrics::start(),
            share: Share::new(SHARE_BEFORE_PLAN, requests),
            max_connections: connections::limit(requests, SHARE_BEFORE_PLAN, 1, 0).into(),
            options,
        })
    }

    /// Divides the plan's share for requests between the connections and the work.
    pub fn grant(&self, requests: usize, bytes: usize, shards: usize, held_descriptors: usize) {
        self.max_requests.store(requests, Relaxed);
        self.share.set_max_waiters(requests);
        let connections = connections::limit(requests, bytes, shards, held_descriptors);
        self.max_connections.store(connections, Relaxed);
        self.share.set_capacity(bytes - connections * connections::CONNECTION_BYTES);
    }

    /// `--max-concurrent-requests`, whose default depends on the device that the plan finds.
    pub fn max_requests(&self) -> usize {
        self.max_requests.load(Relaxed)
    }

    /// From now on requests are served. Gives the service of those that name no model.
    pub fn open(&self, base: Service, adapters: &[ListedAdapter], their_texts: &[Arc<Text>]) -> &Service {
        &self.models.get_or_init(|| Models::new(&self.model_id, base, adapters, their_texts)).default
    }

    fn service(&self) -> Result<&Arc<Service>> {
        Ok(&self.models()?.default)
    }

    fn models(&self) -> Result<&Models> {
        if self.options.shards_only {
            let reason = "this server was started with `--shards-only`, and takes no requests itself";
            return Err(ApiError::new(StatusCode::NOT_FOUND, "route", reason));
        }
        self.models.get().ok_or_else(|| self.unavailable())
    }

    fn unavailable(&self) -> ApiError {
        ApiError::unavailable(self.status.borrow().unready_because().unwrap_or_default())
    }

    async fn accept(&self, request: Request) -> Result<(Accepted, Body)> {
        metrics::counter!("tgi_request_count").increment(1);
        let (head, content) = request.into_parts();
        let account: &Account = head.extensions.get().expect("every request has an account");
        // Read first: a client that stalls in its body must not hold a shutdown up.
        let body = Body::read(self, account, &head.headers, content).await?;
        if let Some(overflow::Streaming(streaming)) = head.extensions.get() {
            streaming.get_or_init(|| body.json["stream"] == true);
        }
        let route = fields::route_of(head.uri.path(), &body.json);
        let mut body = body.checked(self.service()?, route).await?;
        // Anthropic's way to warm the cache. The prompt is made and checked as for an answer of one token.
        let prefill_only = route == fields::MESSAGES && body.json["max_tokens"] == 0;
        if prefill_only {
            body.json["max_tokens"] = 1.into();
        }
        let caller = self.options.keys.caller(&head.headers, head.extensions.get::<Peer>())?;
        let (path, service) = (head.uri.path(), self.service_for(route, &body)?);
        let mut accepted = self.admit(service, path, &head.headers, account.clone(), body.salts(caller)?)?;
        let only_counts = path.ends_with("tokenize") || path.ends_with("count_tokens");
        let body = accepted.take_images(body, route, !only_counts).await?;
        Ok((Accepted { prefill_only, ..accepted }, body))
    }

    /// The model or the adapter that a body names.
    fn service_for(&self, route: fields::Routes, body: &Body) -> Result<Arc<Service>> {
        let given = conversation::Place::of(&body.json);
        let adapter_id = if route == fields::TGI {
            given.get("parameters").get("adapter_id")
        } else {
            given.get("adapter_id")
        };
        match adapter_id.text_or("")? {
            "" => self.models()?.named(given.get("model").text_or("")?),
            name => self.models()?.with_adapter_id(name),
        }
    }

    fn admit(
        &self,
        service: Arc<Service>,
        route: &str,
        headers: &HeaderMap,
        account: Account,
        salts: Vec<Salt>,
    ) -> Result<Accepted> {
        if self.status.borrow().state == State::Draining {
            return Err(self.unavailable());
        }
        // The scheduler counts generations too, but only once they have been tokenized.
        // Those that wait for memory have a limit of their own, so that they keep no small request out.
        if self.accepted.len() >= self.max_requests() + self.share.usage().waiters {
            return Err(Rejection::Refused(Refusal::Overloaded).into());
        }
        let trace = traces::Request::begin(route, headers);
        Ok(Accepted {
            service,
            status: self.status.clone(),
            account,
            salts,
            given_images: Arc::default(),
            prefill_only: false,
            at: Instant::now(),
            trace,
            _token: Arc::new(self.accepted.token()),
        })
    }
}

impl Accepted {
    /// While the shards restart, a new request waits, but only until `--recovery-timeout` has run out.
    async fn outwait_recovery(&self) -> Result<()> {
        let since = self.status.borrow().recovering_since;
        let Some((since, patience)) = since.zip(self.service.options.recovery_timeout) else { return Ok(()) };
        let mut status = self.status.subscribe();
        let recovered = status.wait_for(|status| status.recovering_since.is_none());
        match tokio::time::timeout_at(since + patience, recovered).await {
            Ok(_) => Ok(()),
            Err(_) => Err(ApiError::unavailable(self.status.borrow().unready_because().unwrap_or_default())),
        }
    }
}
