//! `/v1/embeddings` and `/v1/rerank`. Each input is a sequence that samples no token, and whose result is pooled.

mod embeddings;
mod inputs;
mod rerank;
mod token_ids;

use super::{
    Accepted, App, Service,
    answer_size::{ANSWER_BYTES, sequence_token_bytes},
    body::Body,
    cost::Timing,
    error::{ApiError, Result},
    fields::{self, Routes},
    openapi::OpenAiErrors,
};
use crate::{
    driver::{Conditioning, SequenceSampling, Times},
    proto::shard,
    scheduler::{self, Event},
};
use axum::{
    extract::{Request, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use metrics::histogram;
use serde::Serialize;
use std::sync::Arc;
use utoipa::ToSchema;

/// So many of a request's inputs are with the scheduler at once. They fill its steps, and leave room for others.
const OPEN_INPUTS: usize = 256;
/// A number of a result, and its text in a reply that grows by doubling.
const NUMBER_BYTES: usize = 4 + 2 * 16;
const RESULT_BYTES: usize = 256;

/// One sequence to compute.
#[derive(Default)]
struct Input {
    ids: Vec<u32>,
    /// See `Admission` in `shard.proto` for these two.
    pool_from: usize,
    second_from: usize,
}

/// Writes the reply's JSON, from a result for each input.
type Render = Box<dyn FnOnce(Vec<Vec<f32>>, Usage) -> String + Send>;

#[derive(Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
}

/// Embed one or more texts
#[utoipa::path(post, path = "/v1/embeddings", tag = "OpenAI", request_body = embeddings::EmbeddingRequest, responses(
    (status = OK, description = "An embedding for each input, in order", body = embeddings::Embeddings),
    OpenAiErrors,
))]
pub async fn embeddings(State(app): State<App>, request: Request) -> Response {
    respond(app, request, fields::EMBEDDINGS).await
}

/// Order documents by how well they answer a query
///
/// Also at `/rerank` and `/v2/rerank`.
#[utoipa::path(post, path = "/v1/rerank", tag = "OpenAI", request_body = rerank::RerankRequest, responses(
    (status = OK, description = "The documents' scores, the highest first", body = rerank::Ranking),
    OpenAiErrors,
))]
pub async fn rerank(State(app): State<App>, request: Request) -> Response {
    respond(app, request, fields::RERANK).await
}

async fn respond(app: App, request: Request, route: Routes) -> Response {
    let json = async {
        let (accepted, body) = app.accept(request).await?;
        answer(accepted, body, route).await
    };
    match json.await {
        Ok(json) => ([(CONTENT_TYPE, "application/json")], json).into_response(),
        Err(error) => error.counted().with_makers_status().into_openai_response(),
    }
}

/// Gives the reply's JSON, on one line.
pub(super) async fn answer(accepted: Accepted, mut body: Body, route: Routes) -> Result<String> {
    let Some(pooling) = accepted.service.pooling.clone() else {
        let message = "This model generates text. Embeddings and scores need an embedding model or a reranker, \
            or a server that is started with `--pooling`";
        return Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "validation", message));
    };
    let read = if route == fields::RERANK { rerank::read } else { embeddings::read };
    let (renaming, size, dimensions) =
        (std::mem::take(&mut body.renaming), body.size, pooling.dimensions as usize);
    let read = accepted.work(body, size, move |job, body| read(job, &pooling, &body.json));
    let (inputs, render) = read.await.map_err(|error| renaming.apply(error))?;

    let prompt_tokens: usize = inputs.iter().map(|input| input.ids.len()).sum();
    let results_bytes = inputs.len() * (RESULT_BYTES + dimensions * NUMBER_BYTES);
    accepted.account.keep(open_bytes(&accepted.service, &inputs) + results_bytes).await?;
    accepted.account.begin_answering();
    accepted.outwait_recovery().await?;
    let (times, mut trace) =
        (Arc::new(Times::queued_now(accepted.at)), accepted.trace.generation(prompt_tokens));
    times.trace_steps(trace.steps());
    let mut results = vec![Vec::new(); inputs.len()];
    let (accepted, times) = (&accepted, &times);
    let mut computed = stream::iter(inputs.into_iter().enumerate())
        .map(|(index, input)| async move {
            compute(accepted, input, times.clone()).await.map(|result| (index, result))
        })
        .buffer_unordered(OPEN_INPUTS);
    while let Some((index, result)) = computed.try_next().await.inspect_err(|error| trace.fail(error.kind))? {
        results[index] = result;
    }
    let timing = Timing::ending_now(times, 0);
    accepted.service.label.apply(|| timing.record());
    trace.succeed(0, "Pooled", timing.queue);

    let (usage, account) = (Usage { prompt_tokens, total_tokens: prompt_tokens }, accepted.account.clone());
    let is_long = results.len() * dimensions > 4096;
    // The request's memory stays taken until the reply is written, even if its client has left.
    accepted.service.workers.replies.run_if(is_long, move || (render(results, usage), account).0).await
}

/// What the inputs that are with the scheduler can take.
fn open_bytes(service: &Service, inputs: &[Input]) -> usize {
    let mut lengths: Vec<_> = inputs.iter().map(|input| input.ids.len()).collect();
    lengths.sort_unstable();
    lengths
        .iter()
        .rev()
        .take(OPEN_INPUTS)
        .map(|length| ANSWER_BYTES + length * sequence_token_bytes(service))
        .sum()
}

struct NoSampling;

impl SequenceSampling for NoSampling {
    fn message(&self, _prompt_len: u32) -> shard::Sampling {
        shard::Sampling::default()
    }

    fn size_in_tokens(&self) -> usize {
        0
    }
}

async fn compute(accepted: &Accepted, input: Input, times: Arc<Times>) -> Result<Vec<f32>> {
    let (service, Input { ids, pool_from, second_from }) = (&accepted.service, input);
    service.label.apply(|| histogram!("tgi_request_input_length").record(ids.len() as f64));
    let conditioning =
        Conditioning { adapter: service.adapter.clone(), pool_from, second_from, ..Default::default() };
    let is_two_way = service.pooling.as_ref().is_some_and(|pooling| pooling.two_way);
    let request = scheduler::Request {
        two_way: is_two_way.then_some(0..ids.len()).into_iter().collect(),
        prompt: ids,
        salts: accepted.salts.clone(),
        adapter: conditioning.adapter_salt(),
        ..Default::default()
    };
    let mut events = service.driver.submit(request, Box::new(NoSampling), conditioning, None, times).await?;
    match events.next().await? {
        Event::Pooled(result) => Ok(result),
        Event::Failed(cause) => Err(ApiError::generation(&cause)),
        _ => Err(ApiError::generation("the shards gave no result")),
    }
}

/// Scales it to the length 1, as sentence-transformers does.
fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|&each| f64::from(each).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|each| *each = (f64::from(*each) / length) as f32);
}
