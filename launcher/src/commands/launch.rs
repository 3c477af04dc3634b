//! Starts the model and keeps it alive, for `serve` and `generate`; or, on a worker, this host's part of it.

use super::check::{self, Inspection, Texts};
use crate::{
    api::{App, MAX_RUNTIME_FILES, ModelBans, ServedModel, Service},
    cli::Settings,
    driver,
    failure::{self, Failure, Name},
    grammars::Grammars,
    heap,
    observe::{logs::printable, traces::Exporter},
    proto::control::{Deployment, Findings, MemoryPlan},
    residency::Footprint,
    scheduler::{Limits, PoolSpec},
    status::State,
    supervisor::{self, Cluster, Processes, Roster, Sockets, Supervisor, Worker},
    text::chat::Chat,
};
use axum::http::HeaderValue;
use std::{collections::HashMap, sync::Arc, time::Instant};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

/// Call [`Self::stop`] on every path: it ends the processes first, and their files go after.
pub struct Launch {
    pub model: Arc<ServedModel>,
    pub processes: Processes,
    sockets: Option<Sockets>,
    roster: Option<Roster>,
}

/// A model that has passed the check, and whose files are on this host.
pub struct Prepared {
    pub findings: Findings,
    pub deployment: Deployment,
    pub plan: MemoryPlan,
    pub texts: Texts,
    /// It is `--model-id`, unless that names an adapter.
    base_id: String,
    /// What other hosts must agree with, if there are any.
    terms: HashMap<String, String>,
}

impl Launch {
    pub fn new(model: Arc<ServedModel>, processes: Processes) -> Self {
        Self { model, processes, sockets: None, roster: None }
    }

    /// Runs a server's only model, and returns only to give up.
    pub async fn run(
        &mut self,
        settings: &Settings,
        app: &App,
        announce: impl FnOnce(&Service, &Sockets),
    ) -> Result<(), Failure> {
        let prepared = self.check(settings).await?;
        let queue_limit = prepared.deployment.max_concurrent_requests as usize;
        self.serve(prepared, settings, app, queue_limit, announce).await
    }

    /// The first half of [`Self::run`], which starts no shard.
    pub async fn check(&mut self, settings: &Settings) -> Result<Prepared, Failure> {
        if let Some(cluster) = &settings.cluster {
            self.roster = Some(Roster::open(cluster, &self.model.status).await?);
        }
        self.prepare(settings).await
    }

    pub async fn identify(&mut self, prepared: &Prepared) -> Result<HashMap<String, String>, Failure> {
        Ok(self.processes.identify(prepared.deployment.clone()).await?.identity)
    }

    pub fn pinned_paths(&self) -> &HashMap<String, String> {
        self.processes.pinned_paths()
    }

    /// The second half of [`Self::run`]. `queue_limit` bounds the generations that are open at once.
    ///
    /// A server's only model sleeps and wakes in here. For one of several it returns once the shards are gone.
    pub async fn serve(
        &mut self,
        prepared: Prepared,
        settings: &Settings,
        app: &App,
        queue_limit: usize,
        announce: impl FnOnce(&Service, &Sockets),
    ) -> Result<(), Failure> {
        let Prepared { findings, deployment, plan, texts, base_id, terms } = prepared;
        let (model, text) = (&self.model, texts.base);
        model.describe(&findings, &deployment, &text);
        text.chat.iter().for_each(Chat::log);
        let (sockets, roster) = (self.sockets.as_ref().expect("it was prepared"), self.roster.as_ref());
        roster.inspect(|roster| roster.admit_on(terms));
        if !app.has_several {
            let runtime_files = if settings.options.runtime_adapters { MAX_RUNTIME_FILES } else { 0 };
            app.grant(
                deployment.max_concurrent_requests as usize,
                (plan.request_bytes + plan.spare_request_bytes) as usize,
                deployment.shards as usize,
                findings.files.len() + runtime_files + roster.map_or(0, Roster::max_callers),
            );
        }
        model.status.send_modify(|status| status.reason = "loading the weights".into());
        let mut supervisor = Supervisor::new(
            &mut self.processes,
            deployment,
            sockets,
            roster,
            settings.policy,
            model.status.clone(),
        );
        let started = if app.has_several { supervisor.wake().await } else { supervisor.start().await };
        if app.has_several && started.is_err() {
            supervisor.stop_group().await;
        }
        let mut links = started?;

        let deployment = supervisor.deployment.clone();
        let limits = limits(settings, &findings, &deployment, &plan, supervisor.pools(), queue_limit);
        // Under `--shards-only` it is never given a request, and only notices a link that breaks.
        let (driver, mut driving) = driver::spawn(limits, model.status.clone());
        let rules = findings.generation_rules.unwrap_or_default();
        let (options, max_total_tokens) = (model.options.clone(), supervisor.max_total_tokens as usize);
        let base = Service {
            model_id: base_id,
            label: model.label.clone(),
            pipeline_tag: findings.listing.and_then(|listing| listing.pipeline_tag),
            compute_type: compute_type(&deployment),
            shards: deployment.shards,
            speculates: deployment.speculation.is_some(),
            max_input_tokens: options.longest_input(max_total_tokens, findings.pooling.is_none()),
            max_total_tokens,
            max_requests: deployment.max_concurrent_requests as usize,
            model_vocabulary: findings.vocabulary,
            model_stops: rules.stop_strings.clone(),
            model_bans: Arc::new(ModelBans { rules, end_ids: text.end_ids.clone() }),
            grammars: Grammars::new(&text, findings.vocabulary, options.validation_workers),
            text,
            adapter: None,
            images: deployment.images.map(Arc::new),
            tower_left_out: deployment.tower_left_out,
            pooling: findings.pooling.map(Arc::new),
            driver: driver.clone(),
            workers: app.workers.clone(),
            options,
        };
        let service = model.open(base, &deployment.adapters.unwrap_or_default().listed, &texts.of_adapters);
        log_facts(model);
        announce(&service, sockets);
        loop {
            model.tenancy.begin_serving();
            let served = supervisor.keep_alive(&driver, links, &mut driving, &model.tenancy).await;
            if app.has_several {
                model.tenancy.begin_leaving();
                supervisor.stop_group().await;
                return served;
            }
            served?;
            model.tenancy.leave(None);
            links = sleep_until_wanted(model, &mut supervisor).await?;
        }
    }

    /// Frees what one of several models still holds once its shards are gone.
    pub async fn unload(&mut self, cause: &str) {
        self.model.close(format!("The model stopped before this answer was complete: {cause}")).await;
        self.model.forget();
        self.sockets = None;
        self.processes.unpin_files();
        // The driver's task holds the scheduler, and ends now that nothing can reach it.
        tokio::task::yield_now().await;
        heap::trim();
    }

    /// Runs the shards that the leader orders, until it dismisses this host or `leaving` lets it go.
    pub async fn work(
        &mut self,
        settings: &Settings,
        cluster: &Cluster,
        leaving: &CancellationToken,
    ) -> Result<(), Failure> {
        let Prepared { deployment, terms, .. } =
            match leaving.run_until_cancelled(self.prepare(settings)).await {
                Some(Ok(prepared)) => prepared,
                Some(Err(failure)) => {
                    supervisor::report_to_leader(cluster, &failure).await;
                    return Err(failure);
                }
                None => return Ok(()),
            };
        let sockets = self.sockets.as_ref().expect("it was prepared");
        let worker = Worker::new(&mut self.processes, deployment, sockets, self.model.status.clone());
        worker.follow(cluster, terms, leaving).await
    }

    async fn prepare(&mut self, settings: &Settings) -> Result<Prepared, Failure> {
        let launched = Instant::now();
        let status = self.model.status.clone();
        let begin = |activity: &str| status.send_modify(|status| status.reason = activity.into());
        begin("checking the model");
        let Inspection { mut findings, asked, ready } = check::inspect(&mut self.processes, settings).await?;
        let (Some((texts, sockets)), Some(mut deployment), Some(plan)) =
            (ready, findings.deployment.take(), findings.plan.take())
        else {
            return Err(failure::from_problems(&findings.problems));
        };
        self.sockets = Some(sockets);
        info!("Finished checking in {:.2} s", launched.elapsed().as_secs_f64());
        let uses = check::describe_uses(&deployment, findings.pooling.as_ref());
        check::describe(&deployment, &plan).iter().chain(&uses).for_each(|line| info!("Plan: {line}"));
        let mut source = asked.model.unwrap_or_default();
        let base_id = source.model_id.clone();

        if findings.needs_download {
            begin("downloading the weights");
            let began = Instant::now();
            // The branch may have moved since it was checked.
            source.listing = findings.listing.clone();
            self.processes.download(source).await?;
            info!("Finished downloading in {:.2} s", began.elapsed().as_secs_f64());
        }
        if let Some(draft) = findings.draft_download.take() {
            begin("downloading the draft model");
            self.processes.download(draft).await?;
        }
        self.processes.pin_files(&findings).await?;
        let mut terms = HashMap::new();
        if settings.cluster.is_some() || deployment.block_store.is_some() {
            begin("sampling the checkpoint");
            let identified = self.processes.identify(deployment.clone()).await?;
            if let Some(store) = &mut deployment.block_store {
                store.model_key = identified.cache_key;
            }
            terms = identified.identity;
            terms.extend(supervisor::terms::of(&settings.probe, &deployment));
        }
        status.send_modify(|status| status.collective = Some(deployment.collective.clone()));
        Ok(Prepared { findings, deployment, plan, texts, base_id, terms })
    }

    pub async fn stop(&mut self, app: &App, outcome: &Result<(), Failure>) {
        self.end_requests(app, outcome).await;
        self.end_processes(outcome).await;
    }

    /// They get an error that gives this outcome's cause.
    pub async fn end_requests(&self, app: &App, outcome: &Result<(), Failure>) {
        app.status.send_modify(|status| status.enter(State::Draining));
        let cause = outcome.as_ref().err().map_or("it was told to shut down", |failure| &failure.cause);
        let reason = format!("The server stopped before this answer was complete: {cause}");
        self.model.tenancy.leave(Some(reason.clone()));
        self.model.close(reason).await;
    }

    pub async fn end_processes(&mut self, outcome: &Result<(), Failure>) {
        if let Some(roster) = &self.roster {
            roster.dismiss_all(outcome).await;
        }
        self.processes.stop().await;
    }
}

/// Gives the shards that a request has woken. Another program may hold the memory meanwhile, so a failure to wake
/// ends only the requests that were waiting.
async fn sleep_until_wanted(
    model: &ServedModel,
    supervisor: &mut Supervisor<'_>,
) -> Result<driver::Links, Failure> {
    loop {
        model.tenancy.until_wanted().await;
        if !model.tenancy.claim(Footprint::default()).await {
            continue;
        }
        let began = Instant::now();
        model.status.send_modify(|status| status.enter(State::Waking));
        let failure = match supervisor.wake().await {
            Ok(links) => {
                info!("Awake after {:.2} s", began.elapsed().as_secs_f64());
                return Ok(links);
            }
            Err(failure) if failure.permanent => return Err(failure),
            Err(failure) => failure,
        };
        warn!("The model sleeps on, because {}", failure.cause);
        supervisor.stop_group().await;
        model.status.send_modify(|status| {
            status.enter(State::Sleeping);
            status.sleeps += 1;
            status.last_failure = Some(failure.cause.clone());
        });
        model.tenancy.leave(Some(failure.cause.clone()));
    }
}

fn limits(
    settings: &Settings,
    findings: &Findings,
    deployment: &Deployment,
    plan: &MemoryPlan,
    pools: Vec<PoolSpec>,
    queue_limit: usize,
) -> Limits {
    let can_skip_prefixes = findings.pooling.as_ref().is_none_or(|pooling| pooling.skips_prefixes);
    Limits {
        // A request for embeddings counts as one, however many inputs it has.
        requests: if findings.pooling.is_some() { usize::MAX } else { queue_limit },
        adapters: deployment.adapters.as_ref().map_or(0, |pool| pool.slots as usize),
        sequences: deployment.max_sequences as usize,
        step_tokens: deployment.max_step_tokens as usize,
        pools,
        offloaded: !deployment.offloaded.is_empty(),
        queues_behind_chunks: deployment.device != "cpu",
        outputs: deployment.max_outputs as usize,
        max_decode_steps: max_decode_steps(deployment, plan),
        prefix_caching: settings.prefix_caching && !deployment.keeps_own_cache && can_skip_prefixes,
        keeps_prefixes_on_disk: deployment.block_store.is_some(),
        speculation: driver::speculation(deployment),
        rotary: findings.rotary_limit.map(driver::rotary_limit),
    }
}

fn log_facts(model: &ServedModel) {
    let Some(facts) = model.facts() else { return };
    let model_id = facts.model_id.unwrap_or_default();
    let alias = if model.name() == model_id { String::new() } else { format!(" as `{}`", model.name()) };
    let weights =
        facts.quantization.map_or("not quantized".into(), |formats| format!("quantized as {formats}"));
    let shards = if facts.num_shard == 1 { "1 shard".into() } else { format!("{} shards", facts.num_shard) };
    let line = format!(
        "Serving `{model_id}`{alias}: {}, {weights}, with a context of {} tokens, in {shards} on {}",
        facts.model_dtype, facts.max_total_tokens, facts.device
    );
    info!("{}", printable(&line));
}

/// Starts exporting traces, if `--otlp-endpoint` is given.
pub fn start_traces(settings: &Settings) -> Result<Exporter, Failure> {
    Exporter::start(settings.collector.as_ref()).map_err(|error| {
        Failure::new(Name::ArgumentValidation, format!("`--otlp-endpoint` cannot be used: {error}"))
    })
}

/// How far multi-step decoding may go. On a CPU a step's round trip takes about a millisecond from the kernels'
/// own cores. A small model's tokens share one, and then arrive together: at most some 50 ms apart.
fn max_decode_steps(deployment: &Deployment, plan: &MemoryPlan) -> usize {
    const BYTES_A_STEP: u64 = 1_400_000_000;
    let weights: u64 = plan.ranks.iter().map(|rank| rank.weight_bytes).sum();
    // Between hosts the collectives take the time, however small the model.
    let applies = deployment.multi_step_decoding && deployment.offloaded.is_empty() && deployment.hosts <= 1;
    if applies { (BYTES_A_STEP / weights.max(1)).clamp(1, 4) as usize } else { 1 }
}

fn compute_type(deployment: &Deployment) -> HeaderValue {
    let named =
        std::env::var("COMPUTE_TYPE").ok().filter(|name| !name.is_empty()).and_then(|name| name.parse().ok());
    named.unwrap_or_else(|| {
        format!("{}-{}", deployment.shards, deployment.device).parse().expect("it is plain text")
    })
}
