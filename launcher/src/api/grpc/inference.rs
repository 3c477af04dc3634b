//! The four calls.

use super::{intake::Measured, request};
use crate::{
    api::{
        Accepted, App, Named, Peer, about,
        caller::cache_salt,
        generation::{self, Delivery, Finish, Order, Piece, Pieces},
        tokenizing::Wanted,
    },
    observe::traces::request_log,
    proto::inference::{
        FinishReason, GenerateRequest, GenerateResponse, InfoRequest, InfoResponse, Span, Token,
        TokenizeRequest, TokenizeResponse, inference_server,
    },
    share::Account,
};
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use std::time::Duration;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout, timeout_at},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

type Result<T> = std::result::Result<T, Status>;

/// A token of `Tokenize`, in the response and in its encoding.
const PLACED_TOKEN_BYTES: usize = 64;

pub struct Inference(pub App);

/// What the last response says of the request.
struct Summary {
    prompt_tokens: u32,
    generated_tokens: u32,
    seed: Option<u64>,
}

#[tonic::async_trait]
impl inference_server::Inference for Inference {
    type GenerateStreamStream = BoxStream<'static, Result<GenerateResponse>>;

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<GenerateResponse>> {
        until(deadline(&request), async {
            let (pieces, mut summary) = self.start("Generate", request, Delivery::Listed).await?;
            Ok(Response::new(summary.response(pieces.try_collect().await?)))
        })
        .await
    }

    async fn generate_stream(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<Self::GenerateStreamStream>> {
        let deadline = deadline(&request);
        let (pieces, summary) =
            until(deadline, self.start("GenerateStream", request, Delivery::Streamed)).await?;
        let ((sender, responses), patience) = (mpsc::channel(1), self.0.options.client_timeout);
        // A task of its own, since HTTP/2 stops polling the stream of a client that has stopped reading.
        let forwarding = tokio::spawn(request_log::carry(async move {
            tokio::select! {
                outcome = until(deadline, forward(pieces, summary, &sender, patience)) => outcome.inspect_err(request_log::note_grpc),
                () = sender.closed() => Ok(()),
            }
        }));
        let failure = stream::once(forwarding).filter_map(async |ended| ended.ok()?.err().map(Err));
        Ok(Response::new(ReceiverStream::new(responses).map(Ok).chain(failure).boxed()))
    }

    async fn tokenize(&self, request: Request<TokenizeRequest>) -> Result<Response<TokenizeResponse>> {
        let (accepted, given) = self.accept("Tokenize", Named::default(), request).await?;
        let size = given.1.size;
        let placed = accepted.work(given, size, |job, (given, _)| {
            let tokens = job.place("text", &given.text, !given.skip_special_tokens, Wanted::All)?;
            job.keep(tokens.len() * PLACED_TOKEN_BYTES)?;
            let spans = tokens
                .into_iter()
                .map(|(id, span)| (id, Span { start: span.start as u32, stop: span.end as u32 }));
            Ok(spans.unzip())
        });
        let (ids, spans) = placed.await?;
        Ok(Response::new(TokenizeResponse { ids, spans }))
    }

    async fn info(&self, _: Request<InfoRequest>) -> Result<Response<InfoResponse>> {
        let facts = about::facts(&self.0, &self.0.models[0])?;
        Ok(Response::new(InfoResponse {
            model_id: facts.served_model_name.unwrap_or_default(),
            dtype: facts.model_dtype,
            shards: facts.num_shard,
            has_chat_template: facts.has_chat_template,
            max_input_tokens: facts.max_input_tokens as u32,
            max_total_tokens: facts.max_total_tokens as u32,
            max_concurrent_requests: facts.max_concurrent_requests as u32,
            version: env!("CARGO_PKG_VERSION").into(),
        }))
    }
}

impl Inference {
    /// The message comes with its memory.
    async fn accept<T>(
        &self,
        call: &str,
        named: Named,
        mut request: Request<T>,
    ) -> Result<(Accepted, (T, Measured))> {
        metrics::counter!("tgi_request_count").increment(1);
        let measured = request.extensions_mut().remove().expect("every message is measured");
        let account: Account = request.extensions_mut().remove().expect("every request has an account");
        let headers = request.metadata().as_ref();
        let caller = self.0.options.keys.caller(headers, request.extensions().get::<Peer>())?;
        let accepted = self.0.admit(&named, call, headers, account, vec![caller]).await?;
        Ok((accepted, (request.into_inner(), measured)))
    }

    async fn start(
        &self,
        call: &str,
        request: Request<GenerateRequest>,
        delivery: Delivery,
    ) -> Result<(Pieces, Summary)> {
        let named = Named { model: request.get_ref().model.clone(), ..Named::default() };
        let (mut accepted, (given, measured)) = self.accept(call, named, request).await?;
        accepted.salts.extend((!given.cache_salt.is_empty()).then(|| cache_salt(&given.cache_salt)));
        accepted.receive_images(request::images(&given)?, true).await?;
        let size = measured.size;
        let (request, constraint) =
            accepted.work((given, measured), size, |job, (given, _)| request::translate(job, given)).await?;
        let seed = (request.sampling.temperature > 0.0).then_some(request.sampling.seed);
        let summary = Summary { prompt_tokens: request.prompt.len() as u32, generated_tokens: 0, seed };
        let order = Order { requests: vec![request], copies: 1, constraint, delivery };
        Ok((generation::start(&accepted, order).await?.remove(0), summary))
    }
}

async fn forward(
    mut pieces: Pieces,
    mut summary: Summary,
    sender: &mpsc::Sender<GenerateResponse>,
    patience: Duration,
) -> Result<()> {
    while let Some(piece) = pieces.try_next().await? {
        if timeout(patience, sender.send(summary.response(vec![piece]))).await.is_err() {
            let seconds = patience.as_secs_f64();
            return Err(Status::aborted(format!(
                "the stream was not read for `--client-timeout`, {seconds} s"
            )));
        }
    }
    Ok(())
}

impl Summary {
    fn response(&mut self, pieces: Vec<Piece>) -> GenerateResponse {
        let mut response = GenerateResponse::default();
        for Piece { token, text, finish, .. } in pieces {
            self.generated_tokens += 1;
            response.text += &text;
            response.tokens.extend(token.map(|token| {
                let (top_ids, top_logprobs) = token.top.into_iter().unzip();
                Token { id: token.id, logprob: token.logprob, top_ids, top_logprobs }
            }));
            let Some(finish) = finish else { continue };
            response.set_finish_reason(match finish {
                Finish::Length => FinishReason::Length,
                Finish::EndToken => FinishReason::EndToken,
                Finish::StopString => FinishReason::StopString,
            });
            (response.prompt_tokens, response.generated_tokens) = (self.prompt_tokens, self.generated_tokens);
            response.seed = self.seed;
        }
        response
    }
}

/// tonic keeps its own reading of this header private, and applies it only until a stream begins.
fn deadline<T>(request: &Request<T>) -> Option<Instant> {
    let text = request.metadata().get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let units = [
        ("n", 1),
        ("u", 1_000),
        ("m", 1_000_000),
        ("S", 1_000_000_000),
        ("M", 60_000_000_000),
        ("H", 3_600_000_000_000),
    ];
    let (_, nanoseconds) = units.into_iter().find(|&(name, _)| name == unit)?;
    Instant::now().checked_add(Duration::from_nanos(count.parse::<u64>().ok()?.checked_mul(nanoseconds)?))
}

async fn until<T>(deadline: Option<Instant>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let Some(deadline) = deadline else { return work.await };
    timeout_at(deadline, work)
        .await
        .unwrap_or_else(|_| Err(Status::deadline_exceeded("the call's deadline has passed")))
}
