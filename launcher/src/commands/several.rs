//! `--models`: checks every model at the start, and then loads each whenever it is asked for. [`crate::residency`]
//! decides which must make room.

use super::{
    check::{self, Inspection},
    launch::Launch,
};
use crate::{
    api::{App, ServedModel},
    cli::Settings,
    failure::{self, Failure, Name},
    heap,
    observe::logs::{self, size},
    proto::control::{Findings, MemoryPlan, SharedBudget},
    residency::Footprint,
    status::{Blocks, State},
    supervisor::Processes,
};
use futures_util::future::join_all;
use serde_json::{Map, json};
use std::time::Instant;
use tracing::{Instrument, Span, error, error_span, info};

/// A model is checked again before each load. The probe takes about this much at most, however small the model.
const PROBE_BYTES: u64 = 128 << 20;

/// A model, as the check at the start has left it.
struct Checked {
    settings: Settings,
    footprint: Footprint,
}

/// It returns only if no model passes the check.
pub async fn run(
    launches: &mut [Launch],
    models: &[Settings],
    app: &App,
    announce: impl FnOnce(),
) -> Result<(), Failure> {
    app.status.send_modify(|status| status.reason = "checking the models".into());
    let mut budget = SharedBudget { models: models.len() as u32, ..SharedBudget::default() };
    let (mut all, mut failures) = (Vec::new(), Vec::new());
    let (mut requests, mut shards, mut files) = (0, 0, 0);
    for (launch, settings) in launches.iter_mut().zip(models) {
        let mut checked = Checked { settings: settings.clone(), footprint: Footprint::default() };
        let span = span_of(&launch.model);
        match checked.inspect(launch, &mut budget).instrument(span.clone()).await {
            Ok(findings) => {
                let deployment = findings.deployment.unwrap_or_default();
                requests += deployment.max_concurrent_requests as usize;
                shards += deployment.shards as usize;
                files += findings.files.len();
            }
            Err(failure) => {
                span.in_scope(|| note_failure(&launch.model, &failure));
                failures.push((launch.model.name().to_owned(), failure));
            }
        }
        all.push(checked);
        heap::trim();
    }
    if failures.len() == models.len() {
        return Err(failure_of(failures));
    }
    let room = room_in(&budget);
    let on_gpus = if room.gpu > 0 { format!(", and {} of each GPU", size(room.gpu)) } else { String::new() };
    info!("Plan: the loaded models may take {} of RAM together{on_gpus}", size(room.ram));
    app.residency.set_room(room);
    app.grant(requests, budget.request_bytes as usize, shards, files);
    app.status.send_modify(|status| status.enter(State::Ready));
    announce();
    let keep = launches.iter_mut().zip(all).map(|(launch, mut checked)| {
        checked.settings.probe.shared_budget = Some(budget);
        let (label, span) = (launch.model.label.clone(), span_of(&launch.model));
        label.during(checked.keep(launch, app)).instrument(span)
    });
    join_all(keep).await;
    Ok(())
}

impl Checked {
    /// The first model's probe measures the budget, and the others get that.
    async fn inspect(&mut self, launch: &mut Launch, budget: &mut SharedBudget) -> Result<Findings, Failure> {
        self.settings.probe.shared_budget = Some(*budget);
        let Inspection { findings, asked, ready } =
            check::inspect(&mut launch.processes, &self.settings).await?;
        *budget = findings.shared_budget.unwrap_or(*budget);
        let (Some((texts, _)), Some(deployment), Some(plan)) = (ready, &findings.deployment, &findings.plan)
        else {
            return Err(failure::from_problems(&findings.problems));
        };
        // Later loads do not ask the hub again, so they get the same commit.
        if let Some(source) =
            self.settings.probe.model.as_mut().filter(|own| Some(&**own) == asked.model.as_ref())
        {
            source.listing.clone_from(&findings.listing);
        }
        self.footprint = footprint_of(plan);
        launch.model.describe(&findings, deployment, &texts.base);
        launch.model.status.send_modify(|status| status.enter(State::Sleeping));
        info!("Plan: {}", describe_footprint(plan));
        Ok(findings)
    }

    /// Loads the model whenever it is wanted, and never returns.
    async fn keep(mut self, launch: &mut Launch, app: &App) {
        let model = launch.model.clone();
        loop {
            model.tenancy.until_wanted().await;
            let outcome = self.load_and_serve(launch, app).await;
            let cause = outcome.as_ref().err().map(|failure| failure.cause.clone());
            launch.unload(cause.as_deref().unwrap_or("it went to sleep")).await;
            match &outcome {
                Ok(()) => model.status.send_modify(|status| status.enter(State::Sleeping)),
                Err(failure) => note_failure(&model, failure),
            }
            model.status.send_modify(|status| status.kv_blocks = Blocks::default());
            model.tenancy.leave(cause);
        }
    }

    async fn load_and_serve(&mut self, launch: &mut Launch, app: &App) -> Result<(), Failure> {
        let (model, began) = (launch.model.clone(), Instant::now());
        model.status.send_modify(|status| status.enter(State::Waking));
        if !model
            .tenancy
            .claim(Footprint { ram: self.footprint.ram.max(PROBE_BYTES), ..self.footprint })
            .await
        {
            return Ok(());
        }
        let prepared = match launch.check(&self.settings).await {
            // A probe that was killed says nothing about the model.
            Err(failure) if failure.signal.is_some() => launch.check(&self.settings).await?,
            outcome => outcome?,
        };
        // The model's files may have changed since they were last checked.
        self.footprint = footprint_of(&prepared.plan);
        if !model.tenancy.claim(self.footprint).await {
            return Ok(());
        }
        let queue_limit = prepared.deployment.max_concurrent_requests as usize;
        let announce = |_: &_, _: &_| info!("Awake after {:.2} s", began.elapsed().as_secs_f64());
        launch.serve(prepared, &self.settings, app, queue_limit, announce).await
    }
}

/// `shardline check --models`.
pub async fn check(models: Vec<Settings>, as_json: bool) -> Result<(), Failure> {
    let mut budget = SharedBudget { models: models.len() as u32, ..SharedBudget::default() };
    let (mut processes, mut failures) = (Processes::default(), Vec::new());
    let (mut reports, mut lines) = (Map::new(), Vec::new());
    for mut settings in models {
        settings.probe.shared_budget = Some(budget);
        let name = settings.options.served_names[0].clone();
        let findings = match check::examine(&mut processes, &mut settings).await {
            Ok(findings) => findings,
            Err(failure) => {
                processes.stop().await;
                return Err(failure_of(vec![(name, failure)]));
            }
        };
        budget = findings.shared_budget.unwrap_or(budget);
        lines.push(format!("[{}]", name.escape_debug()));
        lines.extend(findings.plan.as_ref().map(describe_footprint));
        lines.extend(check::report(&settings, &findings));
        reports.insert(name.clone(), check::json_report(&findings));
        failures.extend(
            (!findings.problems.is_empty()).then(|| (name, failure::from_problems(&findings.problems))),
        );
    }
    processes.stop().await;
    let room = room_in(&budget);
    lines.push(format!("The loaded models may take {} of RAM together.", size(room.ram)));
    let room = json!({"ram_bytes": room.ram, "gpu_bytes": room.gpu});
    let whole = json!({"ok": failures.is_empty(), "room": room, "models": reports});
    check::print(if as_json { vec![format!("{whole:#}")] } else { lines });
    if failures.is_empty() { Ok(()) } else { Err(failure_of(failures)) }
}

fn room_in(budget: &SharedBudget) -> Footprint {
    let ram = budget.ram_bytes.saturating_sub(budget.resting_bytes + budget.request_bytes);
    Footprint { ram, gpu: budget.gpu_bytes }
}

fn footprint_of(plan: &MemoryPlan) -> Footprint {
    Footprint { ram: plan.own_ram_bytes, gpu: plan.own_gpu_bytes }
}

fn describe_footprint(plan: &MemoryPlan) -> String {
    let on_gpus = match plan.own_gpu_bytes {
        0 => String::new(),
        bytes => format!(", and {} of each GPU", size(bytes)),
    };
    format!("while it is loaded, it takes {} of RAM{on_gpus}", size(plan.own_ram_bytes))
}

/// It is of the highest level, so that it names the model in every line whatever `LOG_LEVEL` is.
fn span_of(model: &ServedModel) -> Span {
    error_span!("model", name = model.name())
}

fn note_failure(model: &ServedModel, failure: &Failure) {
    failure.details.iter().for_each(|line| error!("{}", logs::printable(line)));
    let hint =
        failure.hint.as_ref().map_or(String::new(), |hint| format!(". Hint: {}", logs::one_line(hint)));
    error!("The model cannot be served: {}{hint}", failure.cause);
    model.status.send_modify(|status| {
        status.enter(State::Failed);
        status.reason.clone_from(&failure.cause);
        status.last_failure = Some(failure.cause.clone());
    });
}

fn failure_of(failures: Vec<(String, Failure)>) -> Failure {
    let causes: Vec<_> =
        failures.iter().map(|(name, failure)| format!("`{name}`: {}", failure.cause)).collect();
    let name = failures.first().map_or(Name::ShardCannotStart, |(_, first)| first.name);
    let hint = failures.into_iter().find_map(|(_, failure)| failure.hint.clone());
    Failure::new(name, causes.join("; ")).with_hint(hint.unwrap_or_default())
}
