//! The one internal request that every route translates to, and the text that comes of it.

use super::{
    Accepted,
    cost::Timing,
    error::{ApiError, Result},
    structure::Constraint,
    verdict::Verdict,
};
use crate::{
    driver::{Events, Times},
    proto::shard::Sampling,
    scheduler::{End, Event, Request, Token},
    text::{
        Decoder, Guide, StopStrings,
        format::{Budget, CallEvent, ExpectedReply, Reader, Reading, Symbol},
    },
    traces,
};
use futures_util::{
    StreamExt, TryStreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};
use metrics::{counter, histogram};
use std::{sync::Arc, time::Instant};

/// Validated.
#[derive(Clone, Default)]
pub struct GenerationRequest {
    pub prompt: Vec<u32>,
    pub max_new_tokens: usize,
    pub sampling: Sampling,
    pub stops: Vec<String>,
    pub keep_stop: bool,
    pub ignore_eos: bool,
    pub score_prompt: bool,
    /// The text begins a new message, rather than continuing the prompt's.
    pub starts_afresh: bool,
    /// Present for a conversation, whose reply is split into thinking, text and calls.
    pub expected: Option<ExpectedReply>,
}

impl GenerationRequest {
    /// The first keeps the seed. The others' are far from it, and so from those of the next seed's copies.
    pub fn copies(&self, count: usize) -> impl Iterator<Item = Self> {
        (0..count as u64).map(|index| {
            let mut copy = self.clone();
            copy.sampling.seed ^= index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            copy
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    Length,
    EndToken,
    StopString,
}

/// One token's worth of an answer. A whole answer is its pieces joined, streamed or not.
pub struct Piece {
    /// In the first piece: the prompt's tokens from the second on, if they were to be scored.
    pub scored: Vec<Token>,
    /// Absent only when no token was asked for.
    pub token: Option<Token>,
    /// What can be sent now, which may be less or more than the token's own text.
    pub text: String,
    /// Thinking, which comes before `text`. Stop strings do not apply to it.
    pub thought: String,
    /// What has come of calls, which follow `text`. Stop strings do not apply to them either.
    pub calls: Vec<CallEvent>,
    /// How many tokens, up to this one, have newly turned out to be thinking.
    pub thought_tokens: usize,
    /// These three are in the last piece.
    pub stop_string: Option<String>,
    pub finish: Option<Finish>,
    pub timing: Option<Timing>,
}

/// Dropping it cancels the generation.
pub type Pieces = BoxStream<'static, Result<Piece>>;

struct Generation {
    accepted: Accepted,
    events: Events,
    decoder: Decoder,
    reader: Option<Reader>,
    stops: StopStrings,
    end_ids: Vec<u32>,
    verdict: Verdict,
    times: Arc<Times>,
    trace: traces::Generation,
    generated: u32,
    ended: bool,
}

/// Queues all the requests of one call, or none.
pub async fn start(
    accepted: &Accepted,
    requests: Vec<GenerationRequest>,
    constraint: Option<Constraint>,
) -> Result<Vec<Pieces>> {
    let schema = constraint.as_ref().and_then(|constraint| constraint.schema.clone());
    let mut guides = match constraint {
        Some(constraint) if requests.iter().any(|request| request.ignore_eos) => {
            let complaint = format!("cannot go with `{}`, whose answers have an end", constraint.field);
            return Err(ApiError::invalid("ignore_eos", complaint));
        }
        Some(constraint) => constraint.compile(&accepted.service, requests.len()).await?,
        None => Vec::new(),
    };
    let submitted = requests.into_iter().map(|request| {
        let verdict = Verdict::new(schema.clone(), request.expected.clone());
        submit(accepted, request, guides.pop(), verdict)
    });
    let all = try_join_all(submitted).await?;
    accepted.outwait_recovery().await?;
    Ok(all)
}

pub async fn collect(generations: Vec<Pieces>) -> Result<Vec<Vec<Piece>>> {
    try_join_all(generations.into_iter().map(TryStreamExt::try_collect)).await
}

async fn submit(
    accepted: &Accepted,
    request: GenerationRequest,
    guide: Option<Guide>,
    verdict: Verdict,
) -> Result<Pieces> {
    let service = &accepted.service;
    let GenerationRequest { prompt, max_new_tokens, score_prompt, .. } = request;
    let max_new_tokens = if accepted.prefill_only { 0 } else { max_new_tokens };
    let decoder =
        Decoder::new(service.text.vocabulary.clone(), if request.starts_afresh { &[] } else { &prompt });
    let end_ids = if request.ignore_eos { Vec::new() } else { service.text.end_ids.clone() };
    histogram!("tgi_request_input_length").record(prompt.len() as f64);
    histogram!("tgi_request_max_new_tokens").record(max_new_tokens as f64);
    let (times, trace) = (Arc::new(Times::queued_now(accepted.at)), accepted.trace.generation(prompt.len()));
    let budget = request.expected.as_ref().and_then(Budget::of);
    let guide = guide.map(|guide| guide.within(budget));
    let mask = guide.as_ref().map(Guide::first_mask);
    let salts = accepted.salts.clone();
    let sequence = Request { prompt, salts, max_new_tokens, end_ids: end_ids.clone(), score_prompt, mask };
    times.trace_steps(trace.steps());
    let model_stops = if request.ignore_eos { &[] } else { &service.model_stops[..] };
    let generation = Generation {
        events: service.driver.submit(sequence, request.sampling, guide, times.clone()).await?,
        accepted: accepted.clone(),
        decoder,
        reader: request.expected.as_ref().map(ExpectedReply::reader),
        stops: StopStrings::new([&request.stops, model_stops].concat(), request.keep_stop),
        end_ids,
        verdict,
        times,
        trace,
        generated: 0,
        ended: false,
    };
    let pieces = stream::unfold(generation, |mut generation| async move {
        if generation.ended {
            return None;
        }
        let piece = generation.next().await;
        if let Err(error) = &piece {
            generation.ended = true;
            generation.trace.fail(error.kind);
        }
        Some((piece, generation))
    });
    Ok(pieces.boxed())
}

impl Generation {
    async fn next(&mut self) -> Result<Piece> {
        let mut scored = Vec::new();
        let (token, end) = loop {
            match self.events.next().await? {
                Event::Scored(tokens) => scored.extend(tokens),
                Event::Token(token) => break (Some(token), None),
                Event::Finished(token, end) => break (token, Some(end)),
                Event::Failed(cause) => return Err(ApiError::generation(&cause)),
            }
        };
        let (began, method) = (Instant::now(), if self.generated == 0 { "prefill" } else { "decode" });
        self.generated += u32::from(token.is_some());
        let (Reading { thought, text, calls, thought_tokens }, stopped) = self.read(token.as_ref(), end);
        self.verdict.follow(&text, &calls);
        let finish = match end {
            _ if stopped => Some(Finish::StopString),
            Some(End::Length) => Some(Finish::Length),
            Some(End::EndToken) => Some(Finish::EndToken),
            None => None,
        };
        histogram!("tgi_batch_decode_duration", "method" => method).record(began.elapsed());
        let finish = match finish {
            Some(Finish::EndToken) if !self.verdict.is_valid().await? => Some(Finish::Length),
            finish => finish,
        };
        let (stop_string, timing) = (self.stops.matched.take(), finish.map(|finish| self.succeed(finish)));
        Ok(Piece { scored, token, text, thought, calls, thought_tokens, stop_string, finish, timing })
    }

    /// Turns a token into what can be sent, and says whether a stop string has matched.
    fn read(&mut self, token: Option<&Token>, end: Option<End>) -> (Reading, bool) {
        let vocabulary = &self.accepted.service.text.vocabulary;
        let id = token.map(|token| token.id).filter(|id| !self.end_ids.contains(id));
        let (special, plain) =
            (id.filter(|&id| vocabulary.is_special(id)), id.filter(|&id| !vocabulary.is_special(id)));
        let mut text = plain.map(|id| self.decoder.push(id)).unwrap_or_default();
        if end.is_some() {
            text += &self.decoder.flush();
        }
        let mut reading = match &mut self.reader {
            Some(reader) => {
                reader.push(text.chars().map(Symbol::Char).chain(special.map(Symbol::Token)), end.is_some())
            }
            None => Reading { text, ..Reading::default() },
        };

        let (mut text, mut stopped) = self.stops.push(&reading.text);
        if let Some(id) = special.filter(|_| !stopped && reading.thought_tokens == 0) {
            let (released, matched) = self.stops.push_hidden(&vocabulary.decode(&[id]));
            text += &released;
            stopped = matched;
        }
        if stopped {
            reading.calls.clear();
        } else if end.is_some() || !reading.calls.is_empty() {
            text += &self.stops.release();
        }
        (Reading { text, ..reading }, stopped)
    }

    fn succeed(&mut self, finish: Finish) -> Timing {
        self.ended = true;
        // The scheduler does not know of stop strings.
        self.events.cancel();
        let timing = Timing::ending_now(&self.times, self.generated);
        timing.record();
        self.trace.succeed(self.generated, &format!("{finish:?}"), timing.queue);
        tracing::debug!("Generated {} tokens in {:.3} s", self.generated, timing.total.as_secs_f64());
        timing
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.ended {
            counter!("tgi_request_failure", "err" => "dropped").increment(1);
            self.trace.fail("dropped");
        }
    }
}
