//! Starts the model and keeps it alive, for `serve` and `generate`; or, on a worker, this host's part of it.

use super::check::{self, Inspection, Texts};
use crate::{
    api::{App, MAX_RUNTIME_FILES, ModelBans, Service, Workers},
    cli::Settings,
    driver,
    failure::{self, Failure, Name},
    grammars::Grammars,
    observe::traces::Exporter,
    proto::control::{Deployment, Findings, MemoryPlan},
    scheduler::Limits,
    status::State,
    supervisor::{self, Cluster, Processes, Roster, Sockets, Supervisor, Worker},
    text::chat::Chat,
};
use axum::http::HeaderValue;
use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Instant};
use tokio_util::sync::CancellationToken;
use tracing::info;

/// Call [`Self::stop`] on every path: it ends the processes first, and their files go after.
#[derive(Default)]
pub struct Launch {
    processes: Processes,
    sockets: Option<Sockets>,
    roster: Option<Roster>,
}

/// A model that has passed the check, and whose files are on this host.
pub struct Prepared {
    pub findings: Findings,
    pub deployment: Deployment,
    plan: MemoryPlan,
    pub texts: Texts,
    /// It is `--model-id`, unless that names an adapter.
    base_id: String,
    /// What other hosts must agree with, if there are any.
    terms: HashMap<String, String>,
}

impl Launch {
    /// Returns only to give up.
    pub async fn run(
        &mut self,
        settings: &Settings,
        app: &App,
        announce: impl FnOnce(&Service, &Sockets),
    ) -> Result<Infallible, Failure> {
        let prepared = self.check(settings, app).await?;
        let queue_limit = prepared.deployment.max_concurrent_requests as usize;
        self.serve(prepared, settings, app, queue_limit, announce).await
    }

    /// The first half of [`Self::run`], which starts no shard.
    pub async fn check(&mut self, settings: &Settings, app: &App) -> Result<Prepared, Failure> {
        if let Some(cluster) = &settings.cluster {
            self.roster = Some(Roster::open(cluster, &app.status).await?);
        }
        self.prepare(settings, app).await
    }

    pub async fn identify(&mut self, prepared: &Prepared) -> Result<HashMap<String, String>, Failure> {
        self.processes.identify(prepared.deployment.clone()).await
    }

    pub fn pinned_paths(&self) -> &HashMap<String, String> {
        self.processes.pinned_paths()
    }

    /// The second half of [`Self::run`]. `queue_limit` bounds the generations that are open at once.
    pub async fn serve(
        &mut self,
        prepared: Prepared,
        settings: &Settings,
        app: &App,
        queue_limit: usize,
        announce: impl FnOnce(&Service, &Sockets),
    ) -> Result<Infallible, Failure> {
        let Prepared { findings, deployment, plan, texts, base_id, terms } = prepared;
        let text = texts.base;
        text.chat.iter().for_each(Chat::log);
        let (sockets, roster) = (self.sockets.as_ref().expect("it was prepared"), self.roster.as_ref());
        roster.inspect(|roster| roster.admit_on(terms));
        let runtime_files = if settings.options.runtime_adapters { MAX_RUNTIME_FILES } else { 0 };
        let held_descriptors =
            findings.files.len() + runtime_files + self.roster.as_ref().map_or(0, Roster::max_callers);
        app.grant(
            deployment.max_concurrent_requests as usize,
            (plan.request_bytes + plan.spare_request_bytes) as usize,
            deployment.shards as usize,
            held_descriptors,
        );
        app.status.send_modify(|status| status.reason = "loading the weights".into());
        let mut supervisor = Supervisor::new(
            &mut self.processes,
            deployment,
            sockets,
            roster,
            settings.policy,
            app.status.clone(),
        );
        let (links, pools) = supervisor.start().await?;
        let deployment = supervisor.deployment.clone();
        let (adapters, pooling) = (deployment.adapters.clone().unwrap_or_default(), findings.pooling);
        let can_skip_prefixes = pooling.as_ref().is_none_or(|pooling| pooling.skips_prefixes);
        let limits = Limits {
            // A request for embeddings counts as one, however many inputs it has.
            requests: if pooling.is_some() { usize::MAX } else { queue_limit },
            adapters: adapters.slots as usize,
            sequences: deployment.max_sequences as usize,
            step_tokens: deployment.max_step_tokens as usize,
            pools,
            offloaded: !deployment.offloaded.is_empty(),
            queues_behind_chunks: deployment.device != "cpu",
            outputs: deployment.max_outputs as usize,
            max_decode_steps: max_decode_steps(&deployment, &plan),
            prefix_caching: settings.prefix_caching && !deployment.keeps_own_cache && can_skip_prefixes,
            speculation: driver::speculation(&deployment),
            rotary: findings.rotary_limit.map(driver::rotary_limit),
        };
        let rules = findings.generation_rules.unwrap_or_default();
        let model_stops = rules.stop_strings.clone();
        let model_bans = Arc::new(ModelBans { rules, end_ids: text.end_ids.clone() });
        // Under `--shards-only` it is never given a request, and only notices a link that breaks.
        let (driver, driving) = driver::spawn(limits, app.status.clone());
        let (options, max_total_tokens) = (app.options.clone(), supervisor.max_total_tokens as usize);
        // A prompt that is to be continued leaves room for one token.
        let longest_input = max_total_tokens - usize::from(pooling.is_none());
        let base = Service {
            model_id: base_id,
            commit: findings.listing.as_ref().map(|listing| listing.commit.clone()),
            pipeline_tag: findings.listing.and_then(|listing| listing.pipeline_tag),
            compute_type: compute_type(&deployment),
            dtype: deployment.dtype,
            shards: deployment.shards,
            speculates: deployment.speculation.is_some(),
            max_input_tokens: options.max_input_tokens.unwrap_or(usize::MAX).min(longest_input),
            max_total_tokens,
            max_requests: app.max_requests(),
            model_vocabulary: findings.vocabulary,
            model_stops,
            model_bans,
            grammars: Grammars::new(&text, findings.vocabulary, options.validation_workers),
            text,
            adapter: None,
            images: deployment.images.map(Arc::new),
            tower_left_out: deployment.tower_left_out,
            pooling: pooling.map(Arc::new),
            driver: driver.clone(),
            workers: Workers::new(options.validation_workers),
            options,
        };
        announce(app.open(base, &adapters.listed, &texts.of_adapters), sockets);
        Err(supervisor.keep_alive(&driver, links, driving).await)
    }

    /// Runs the shards that the leader orders, until it dismisses this host or `leaving` lets it go.
    pub async fn work(
        &mut self,
        settings: &Settings,
        cluster: &Cluster,
        app: &App,
        leaving: &CancellationToken,
    ) -> Result<(), Failure> {
        let Prepared { deployment, terms, .. } =
            match leaving.run_until_cancelled(self.prepare(settings, app)).await {
                Some(Ok(prepared)) => prepared,
                Some(Err(failure)) => {
                    supervisor::report_to_leader(cluster, &failure).await;
                    return Err(failure);
                }
                None => return Ok(()),
            };
        let sockets = self.sockets.as_ref().expect("it was prepared");
        let worker = Worker::new(&mut self.processes, deployment, sockets, app.status.clone());
        worker.follow(cluster, terms, leaving).await
    }

    async fn prepare(&mut self, settings: &Settings, app: &App) -> Result<Prepared, Failure> {
        let launched = Instant::now();
        let begin = |activity: &str| app.status.send_modify(|status| status.reason = activity.into());
        begin("checking the model");
        let Inspection { mut findings, asked, ready } = check::inspect(&mut self.processes, settings).await?;
        let (Some((texts, sockets)), Some(deployment), Some(plan)) =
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
        if settings.cluster.is_some() {
            begin("sampling the checkpoint");
            terms = self.processes.identify(deployment.clone()).await?;
            terms.extend(supervisor::terms::of(&settings.probe, &deployment));
        }
        app.status.send_modify(|status| status.collective = Some(deployment.collective.clone()));
        Ok(Prepared { findings, deployment, plan, texts, base_id, terms })
    }

    /// Ends the open requests with an error that gives this outcome's cause, and then the processes.
    pub async fn stop(&mut self, app: &App, outcome: &Result<(), Failure>) {
        app.status.send_modify(|status| status.enter(State::Draining));
        if let Some(models) = app.models.get() {
            let cause = outcome.as_ref().err().map_or("it was told to shut down", |failure| &failure.cause);
            models.stop(format!("The server stopped before this answer was complete: {cause}")).await;
        }
        if let Some(roster) = &self.roster {
            roster.dismiss_all(outcome).await;
        }
        self.processes.stop().await;
    }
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
