//! Everything that clients talk to. It answers from the moment the port is open, long before the model is
//! loaded.

mod about;
mod activity;
mod adapters;
mod agents;
mod answer_size;
mod batch;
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
mod loaded;
mod openai;
mod openapi;
mod outgoing;
mod overflow;
mod pages;
mod pooling;
mod query;
mod reason;
mod rebinding;
mod relay;
mod routes;
mod sampling;
mod served;
mod service;
mod sleep;
mod sse;
mod structure;
mod tgi;
mod tokenizing;
mod validate;
mod verdict;
mod workers;

use crate::{
    driver::{Image, Rejection},
    observe::{self, model_label::ModelLabel, traces},
    residency::{Hold, Residency},
    scheduler::{Refusal, Salt},
    share::{Account, Share},
    status::{SharedStatus, State, Status},
};
pub use about::worker_router;
pub use adapters::MAX_RUNTIME_FILES;
use axum::{
    extract::Request,
    http::{HeaderMap, StatusCode},
};
pub use batch::{LineError, LineReply, answer_line, max_line_bytes};
use body::Body;
pub use caller::Keys;
use caller::Peer;
pub use connections::{Connections, Protocol};
use error::{ApiError, Result};
pub use images::ImageHosts;
pub use loaded::BASE_NAMES;
use loaded::Named;
use metrics_exporter_prometheus::PrometheusHandle;
pub use rebinding::guard;
pub use routes::router;
pub use sampling::ModelBans;
pub use served::ServedModel;
pub use service::{Options, Service};
use std::{
    sync::{
        Arc,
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
    /// What concerns the whole server is read here, and the rest in each model's own.
    pub options: Options,
    /// Without `--models`, it is the model's.
    pub status: SharedStatus,
    /// The first answers a request that names none.
    pub models: Vec<Arc<ServedModel>>,
    /// Whether they come from `--models`, and so are loaded when they are asked for.
    pub has_several: bool,
    pub residency: Residency,
    pub workers: Workers,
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
    _held: Arc<(TaskTrackerToken, Hold)>,
}

impl AppState {
    /// Each model comes with its `--model-id`.
    pub fn new(models: Vec<(String, Options)>, has_several: bool) -> App {
        let options = models[0].1.clone();
        let requests = options.max_concurrent_requests.unwrap_or(REQUESTS_BEFORE_PLAN);
        let (status, residency) = (watch::Sender::new(Status::default()), Residency::default());
        let served = |(model_id, options): (String, Options)| {
            let (status, label) = match has_several {
                true => (SharedStatus::default(), ModelLabel::of(&options.served_names[0])),
                false => (status.clone(), ModelLabel::default()),
            };
            Arc::new(ServedModel::new(model_id, options, status, residency.add_model(), label))
        };
        Arc::new(Self {
            models: models.into_iter().map(served).collect(),
            has_several,
            residency,
            workers: Workers::new(options.validation_workers),
            max_requests: requests.into(),
            status,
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

    /// Fails until the server takes requests.
    fn check_open(&self) -> Result<()> {
        if self.options.shards_only {
            let reason = "this server was started with `--shards-only`, and takes no requests itself";
            return Err(ApiError::new(StatusCode::NOT_FOUND, "route", reason));
        }
        let is_open = match self.has_several {
            true => self.status.borrow().state != State::Starting,
            false => self.models[0].loaded().is_some(),
        };
        if is_open { Ok(()) } else { Err(self.unavailable()) }
    }

    /// It wakes nothing, so that a wrong name costs nothing.
    fn model_for(&self, named: &Named) -> Result<&Arc<ServedModel>> {
        let first = &self.models[0];
        if !self.has_several {
            first.loaded().map(|loaded| loaded.service_for(named)).transpose()?;
            return Ok(first);
        }
        let (field, name) = match named {
            Named { adapter_id, .. } if !adapter_id.is_empty() => ("adapter_id", adapter_id),
            Named { model, .. } => ("model", model),
        };
        let has_the_name = |model: &&Arc<ServedModel>| {
            name.is_empty()
                || model.options.served_names.contains(name)
                || model.options.adapter_names.contains(name)
        };
        self.models.iter().find(has_the_name).ok_or_else(|| loaded::unknown(field, name))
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
        if let Some(overflow::Streaming(streaming)) = head.extensions.get()
            && body.json["stream"] == true
        {
            let model = self.model_for(&body.named(fields::RESPONSES)?).unwrap_or(&self.models[0]);
            streaming.get_or_init(|| model.name().into());
        }
        let route = fields::route_of(head.uri.path(), &body.json);
        let mut body = body.checked(self, route).await?;
        // Anthropic's way to warm the cache. The prompt is made and checked as for an answer of one token.
        let prefill_only = route == fields::MESSAGES && body.json["max_tokens"] == 0;
        if prefill_only {
            body.json["max_tokens"] = 1.into();
        }
        let caller = self.options.keys.caller(&head.headers, head.extensions.get::<Peer>())?;
        let (path, named) = (head.uri.path(), body.named(route)?);
        let mut accepted =
            self.admit(&named, path, &head.headers, account.clone(), body.salts(caller)?).await?;
        let only_counts = path.ends_with("tokenize") || path.ends_with("count_tokens");
        let body = accepted.take_images(body, route, !only_counts).await?;
        Ok((Accepted { prefill_only, ..accepted }, body))
    }

    /// Waits for the model, if it sleeps.
    async fn admit(
        &self,
        named: &Named,
        route: &str,
        headers: &HeaderMap,
        account: Account,
        salts: Vec<Salt>,
    ) -> Result<Accepted> {
        self.check_open()?;
        let model = self.model_for(named)?;
        if self.status.borrow().state == State::Draining {
            return Err(self.unavailable());
        }
        // The scheduler counts generations too, but only once they have been tokenized.
        // Those that wait for memory have a limit of their own, so that they keep no small request out.
        if self.accepted.len() >= self.max_requests() + self.share.usage().waiters {
            return Err(Rejection::Refused(Refusal::Overloaded).into());
        }
        let (trace, token, at) =
            (traces::Request::begin(route, headers), self.accepted.token(), Instant::now());
        let (hold, loaded) = model.hold(&account).await?;
        Ok(Accepted {
            service: loaded.service_for(named)?,
            status: model.status.clone(),
            account,
            salts,
            given_images: Arc::default(),
            prefill_only: false,
            at,
            trace,
            _held: Arc::new((token, hold)),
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
