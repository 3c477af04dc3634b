//! `shardline check`, which `serve` also runs first: the probe's findings, and the launcher's own.

use crate::{
    cli::Settings,
    failure::{self, Failure},
    observe::logs::size,
    ports,
    proto::control::{
        self, Deployment, Findings, MemoryPlan, NamedAdapter, Pooling, Problem, Variant,
        speculation::Proposer,
    },
    supervisor::{self, Processes, Sockets},
    text::{Text, TextModel, format::FormatFlags},
};
use serde_json::{Value, json};
use std::{io::Write, sync::Arc};

pub struct Inspection {
    /// Holds every problem, the launcher's too.
    pub findings: Findings,
    /// What the probe was asked. Where `--model-id` is an adapter, this has its base model and lists the adapter.
    pub asked: control::Settings,
    /// Present if there is no problem.
    pub ready: Option<(Texts, Sockets)>,
}

pub struct Texts {
    pub base: Arc<Text>,
    /// One for each of `Findings.adapter_texts`.
    pub of_adapters: Vec<Arc<Text>>,
}

pub async fn inspect(processes: &mut Processes, settings: &Settings) -> Result<Inspection, Failure> {
    processes.step_timeout = Some(settings.policy.step_timeout);
    let mut asked = settings.probe.clone();
    let mut findings = processes.probe(asked.clone()).await?;
    if let Some(base) = findings.adapter_base.take() {
        let mut source = asked.model.replace(base);
        source.iter_mut().for_each(|source| source.listing = findings.listing.clone());
        asked.adapters.insert(0, NamedAdapter { name: settings.model_id.clone(), source });
        findings = processes.probe(asked.clone()).await?;
        if findings.adapter_base.is_some() {
            let message = "the adapter's base model is only an adapter too".into();
            let hint = "Give the model as `--model-id`, and the adapter in `--lora-adapters`".into();
            findings.problems.push(Problem {
                kind: "adapter".into(),
                subject: "--model-id".into(),
                message,
                hint,
            });
        }
    }
    let formats = settings.formats.clone();
    let load = move || (load_texts(&mut findings, &formats), findings);
    let (text, mut findings) = tokio::task::spawn_blocking(load).await.expect("loading does not panic");
    let text = text.map_err(|problems| findings.problems.extend(problems));
    findings.problems.extend(findings.deployment.as_ref().and_then(supervisor::check_interface));
    let shards = findings.deployment.as_ref().map_or(1, |deployment| deployment.shards.max(1));
    let sockets = Sockets::claim(settings.socket_prefix.as_deref(), shards)
        .map_err(|problem| findings.problems.push(problem));
    let ready = text.ok().zip(sockets.ok()).filter(|_| findings.problems.is_empty());
    Ok(Inspection { findings, asked, ready })
}

/// Takes the files out of the findings, since a tokenizer's can have tens of megabytes.
fn load_texts(findings: &mut Findings, formats: &FormatFlags) -> Result<Texts, Vec<Problem>> {
    let mut model = TextModel::from(&*findings);
    let base = Text::load(&findings.text.take().unwrap_or_default(), &model, formats)?.into();
    let pool = findings.deployment.as_ref().and_then(|deployment| deployment.adapters.as_ref());
    model.vocabulary += pool.map_or(0, |pool| pool.added_tokens);
    let of_adapters =
        findings.adapter_texts.drain(..).map(|files| Text::load(&files, &model, formats).map(Arc::new));
    Ok(Texts { base, of_adapters: of_adapters.collect::<Result<_, _>>()? })
}

pub async fn check(mut settings: Settings, as_json: bool) -> Result<(), Failure> {
    let mut processes = Processes::default();
    let findings = examine(&mut processes, &mut settings).await;
    processes.stop().await;
    let findings = findings?;
    print(if as_json { vec![format!("{:#}", json_report(&findings))] } else { report(&settings, &findings) });
    if findings.problems.is_empty() { Ok(()) } else { Err(failure::from_problems(&findings.problems)) }
}

/// Also tries the ports, and may plan for GPUs that this host lacks.
pub async fn examine(processes: &mut Processes, settings: &mut Settings) -> Result<Findings, Failure> {
    settings.probe.plan_only = true;
    let mut findings = inspect(processes, settings).await?.findings;
    let addresses = [(Some(settings.address), "--port"), (settings.grpc_address, "--grpc-port")];
    let opened = addresses.map(|(address, flag)| address.map(|address| ports::bind(address, flag)));
    findings.problems.extend(opened.into_iter().filter_map(|listener| listener?.err()));
    if let Some(cluster) = settings.cluster.as_ref().filter(|cluster| cluster.host == 0) {
        findings.problems.extend(cluster.listen().await.err());
    }
    Ok(findings)
}

pub fn json_report(findings: &Findings) -> Value {
    let Findings { problems, deployment, plan, variants, from_config, pooling, quantization, .. } = findings;
    let planned = deployment.as_ref().zip(plan.as_ref());
    let plan = planned.map(|(deployment, plan)| {
        let mut described = json!(plan);
        described["total_bytes"] = total_bytes(deployment, plan).into();
        described
    });
    let chosen = planned.map(|(chosen, _)| {
        json!({
            "device": chosen.device, "dtype": chosen.dtype, "kernels": chosen.kernels, "collective": chosen.collective,
            "quantization": Some(quantization).filter(|formats| !formats.is_empty()),
            "num_shard": chosen.shards, "max_total_tokens": chosen.max_total_tokens,
            "max_batch_prefill_tokens": chosen.max_step_tokens, "max_batch_size": chosen.max_sequences,
            "max_concurrent_requests": chosen.max_concurrent_requests,
            "max_loras": chosen.adapters.as_ref().map_or(0, |pool| pool.slots),
            "max_image_tokens": chosen.images.as_ref().map(|images| images.largest_image),
            "tower_left_out": Some(&chosen.tower_left_out).filter(|why| !why.is_empty()),
            "proposer": chosen.speculation.as_ref().map(|each| each.proposer().as_str_name().to_lowercase()),
            "pooling": pooling.as_ref().map(|pooling| &pooling.method),
        })
    });
    let mut report =
        json!({"ok": problems.is_empty(), "problems": problems, "settings": chosen, "plan": plan});
    if *from_config {
        report["from_config"] = true.into();
    }
    if !variants.is_empty() {
        report["variants"] = json!(variants);
    }
    report
}

pub fn report(settings: &Settings, findings: &Findings) -> Vec<String> {
    let Findings { problems, deployment, plan, variants, from_config, pooling, .. } = findings;
    let planned = deployment.as_ref().zip(plan.as_ref());
    let mut lines = describe_variants(variants);
    lines.extend(planned.into_iter().flat_map(|(deployment, plan)| describe(deployment, plan)));
    lines.extend(deployment.iter().flat_map(|deployment| describe_uses(deployment, pooling.as_ref())));
    if *from_config {
        lines.push("this plan is from the config alone: no weights were there to check".into());
    }
    let verdict = if *from_config { "would fit" } else { "would start" };
    lines.extend(problems.is_empty().then(|| format!("`{}` {verdict}.", settings.model_id.escape_debug())));
    lines
}

pub fn print(lines: Vec<String>) {
    for line in lines {
        // A reader that has seen enough may close the pipe; the exit status still tells.
        let _ = writeln!(std::io::stdout(), "{line}");
    }
}

fn describe_variants(variants: &[Variant]) -> Vec<String> {
    let width = variants.iter().map(|variant| variant.name.chars().count()).max().unwrap_or(0);
    let line = |variant: &Variant| {
        let verdict = match &variant.problem {
            Some(problem) => format!("cannot be served: {problem}"),
            None => format!(
                "{} on disk, needs {}: {}",
                size(variant.file_bytes),
                size(variant.needed_bytes),
                if variant.fits { "fits" } else { "does not fit" }
            ),
        };
        let chosen = if variant.chosen { " (chosen)" } else { "" };
        format!("{:width$}  {verdict}{chosen}", variant.name.escape_debug().to_string())
    };
    variants.iter().map(line).collect()
}

/// What counts against the budget when the cache is full: everything on a CPU, or the fullest GPU.
fn total_bytes(deployment: &Deployment, plan: &MemoryPlan) -> u64 {
    let ranks = plan
        .ranks
        .iter()
        .map(|rank| rank.weight_bytes + rank.cache_bytes + rank.workspace_bytes + rank.runtime_bytes);
    if deployment.device == "cpu" {
        plan.shared_bytes + plan.request_bytes + ranks.sum::<u64>()
    } else {
        ranks.max().unwrap_or(0)
    }
}

/// What the model does beside continuing text, or in place of that.
pub fn describe_uses(deployment: &Deployment, pooling: Option<&Pooling>) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(pool) = deployment.adapters.as_ref().filter(|pool| pool.slots > 0) {
        lines.push(format!(
            "LoRA adapters: {} listed, and room for {} in memory",
            pool.listed.len(),
            pool.slots
        ));
    }
    if let Some(speculation) = &deployment.speculation {
        let proposer = match speculation.proposer() {
            Proposer::Ngrams => "n-gram lookup",
            Proposer::DraftModel => "the draft model",
            Proposer::Mtp => "the checkpoint's MTP head",
            Proposer::Assistant => "the assistant",
            Proposer::Self_ => "a 4-bit copy of the model",
        };
        let tuned = if speculation.is_adaptive { ", as far as they pay" } else { "" };
        lines.push(format!("{proposer} drafts up to {} tokens in a step{tuned}", speculation.max_tokens));
    }
    if let Some(store) = &deployment.block_store {
        let folder = store.folder.escape_debug();
        lines.push(format!("the prefix cache is also kept in `{folder}`, within {}", size(store.max_bytes)));
    }
    if let Some(images) = &deployment.images {
        let (pixels, tokens) = (images.max_pixels as f64 / 1e6, images.largest_image);
        lines.push(format!("an image may have {pixels} megapixels, and becomes at most {tokens} tokens"));
    } else if !deployment.tower_left_out.is_empty() {
        lines.push(format!(
            "the vision tower is left out, so images are refused: {}",
            deployment.tower_left_out
        ));
    }
    lines.extend(pooling.map(|Pooling { reranks, dimensions, method, .. }| match reranks {
        true => format!("it reranks, with {method} pooling"),
        false => format!("it embeds in {dimensions} dimensions, with {method} pooling"),
    }));
    lines
}

pub fn describe(deployment: &Deployment, plan: &MemoryPlan) -> Vec<String> {
    let Deployment { device, dtype, kernels, collective, shards, max_total_tokens, .. } = deployment;
    let group = if *shards == 1 { "1 shard".into() } else { format!("{shards} shards over {collective}") };
    let mut lines = vec![format!("{group} on {device}, in {dtype}, with {kernels} kernels")];
    let ranks = supervisor::ranks_of(deployment, deployment.host);
    if deployment.hosts > 1 {
        lines.push(format!(
            "this is host {} of {}, and the rest is its share",
            deployment.host, deployment.hosts
        ));
    }
    for (rank, planned) in ranks.zip(&plan.ranks) {
        let [weights, cache, workspace, runtime] =
            [planned.weight_bytes, planned.cache_bytes, planned.workspace_bytes, planned.runtime_bytes]
                .map(size);
        lines.push(format!(
            "rank {rank}: weights {weights}, KV cache {cache}, workspace {workspace}, runtime {runtime}"
        ));
    }
    let (total, budget) = (size(total_bytes(deployment, plan)), size(plan.budget_bytes));
    lines.push(match device.as_str() {
        "cpu" => format!(
            "with {} for launcher and interpreter and {} for requests: {total}, of a budget of {budget}",
            size(plan.shared_bytes),
            size(plan.request_bytes)
        ),
        _ => format!("at most {total} per GPU, of a budget of {budget}"),
    });
    if deployment.host == 0 {
        let share = size(plan.request_bytes + plan.spare_request_bytes);
        lines.push(format!("with what that leaves, requests may take a share of {share} of RAM"));
    }
    lines.push(format!(
        "the KV cache holds {} tokens, and one request may have {max_total_tokens}",
        plan.cache_tokens
    ));
    lines.push(match plan.full_requests {
        1 => "1 request of that length fits at once".into(),
        count => format!("{count} requests of that length fit at once"),
    });
    for placed in &plan.placement {
        let tier = match placed.tier.as_str() {
            "gpu" => "on the GPU",
            "ram" => "in RAM",
            "cpu" => "in RAM, and computed on the CPU",
            _ => "on disk",
        };
        lines.push(format!("{tier}: {} ({})", placed.weights, size(placed.bytes)));
    }
    if plan.seconds_a_step > 0.0 {
        lines.push(format!(
            "expect about {:.2} steps a second, at the {:.1} GB/s from disk and {:.0} GB/s from RAM that were \
             measured here{}; a step gives each stream a token{}",
            1.0 / plan.seconds_a_step,
            plan.disk_rate / 1e9,
            plan.memory_rate / 1e9,
            if device == "cpu" { "" } else { ", and an assumed 12 GB/s to a GPU" },
            if deployment.speculation.is_some() { ", and its accepted draft tokens" } else { "" },
        ));
    }
    lines
}
