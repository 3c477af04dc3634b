//! The one internal request that every route translates to, and the text that comes of it.

use super::{
    Accepted,
    answer_size::{AnswerSize, mask_bytes, piece_bytes, token_bytes},
    cost::Timing,
    error::{ApiError, Result},
    relay::Relay,
    sampling::WithBans,
    structure::Constraint,
    verdict::Verdict,
};
use crate::{
    driver::{Conditioning, PlacedImage, Times},
    grammars::{Compiled, Guide},
    observe::traces,
    proto::shard::{Sampling, sampling::Logprobs},
    scheduler::{End, Event, Request, Token},
    text::{
        Decoder, StopStrings,
        format::{Budget, CallEvent, ExpectedReply, Reader, Reading, Symbol},
    },
};
use futures_util::{
    StreamExt, TryStreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};
use metrics::{counter, histogram};
use std::{sync::Arc, time::Instant};

/// A reply that lists more tokens than this would hold the event loop up.
const TOKENS_RENDERED_AT_ONCE: usize = 16;
/// A reply that outgrows its memory takes more in steps of this size.
const REPLY_STEP_BYTES: usize = 32 << 10;

/// One prompt to continue. Its fields have been validated.
#[derive(Clone, Default)]
pub struct GenerationRequest {
    pub prompt: Vec<u32>,
    pub images: Arc<[PlacedImage]>,
    pub max_new_tokens: usize,
    pub sampling: Sampling,
    pub stops: Arc<[String]>,
    pub stop_ids: Arc<[u32]>,
    /// Whether the stop string or the stop token stays in the text.
    pub keep_stop: bool,
    pub min_tokens: usize,
    pub ignore_eos: bool,
    pub score_prompt: bool,
    /// The length of the prompt's text, if the reply repeats it.
    pub echoed_bytes: usize,
    /// The text begins a new message, rather than continuing the prompt's.
    pub starts_afresh: bool,
    /// Present for a conversation, whose reply is split into thinking, text and calls.
    pub expected: Option<ExpectedReply>,
}

impl GenerationRequest {
    /// The first copy keeps the seed. The others' seeds are far from it, and so from those of the next seed's copies.
    pub fn seed_of_copy(&self, index: usize) -> u64 {
        self.sampling.seed ^ (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    fn copy(&self, index: usize) -> Self {
        let mut copy = self.clone();
        copy.sampling.seed = self.seed_of_copy(index);
        copy
    }
}

/// All that one call asks for.
pub struct Order {
    /// A request for each prompt. They differ in nothing but the prompt and its lengths.
    pub requests: Vec<GenerationRequest>,
    /// How many answers each request gets.
    pub copies: usize,
    pub constraint: Option<Constraint>,
    pub delivery: Delivery,
}

/// How an answer reaches its client, and so how much of it is kept.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Streamed,
    /// It is sent at its end, with no more than the ids of its tokens.
    Whole,
    /// It is sent at its end, with a list of its tokens and their log-probabilities.
    Listed,
}

impl Delivery {
    pub fn of(streaming: bool, sampling: &Sampling) -> Self {
        match sampling.logprobs() {
            _ if streaming => Self::Streamed,
            Logprobs::None => Self::Whole,
            _ => Self::Listed,
        }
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
    /// The token is absent only when none was asked for.
    pub token: Option<Token>,
    /// In a whole answer that lists no tokens: those of the earlier pieces that have been joined to this one.
    earlier_ids: Vec<u32>,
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

impl Piece {
    pub fn ids(&self) -> impl Iterator<Item = u32> {
        self.earlier_ids.iter().copied().chain(self.token.as_ref().map(|token| token.id))
    }

    /// Whether the two as one piece still have their thinking, text and calls in that order.
    fn can_join(&self, later: &Self) -> bool {
        let has_text = !later.text.is_empty();
        let has_thought = !later.thought.is_empty();
        (self.calls.is_empty() || !(has_text || has_thought)) && (self.text.is_empty() || !has_thought)
    }

    fn join(&mut self, later: Self) {
        if let Some(earlier) = &self.token {
            self.earlier_ids.push(earlier.id);
        }
        self.token = later.token;
        self.thought += &later.thought;
        self.text += &later.text;
        self.calls.extend(later.calls);
        self.thought_tokens += later.thought_tokens;
        self.stop_string = later.stop_string;
        self.finish = later.finish;
        self.timing = later.timing;
    }
}

/// The pieces of one answer. Dropping the stream cancels the generation.
pub type Pieces = BoxStream<'static, Result<Piece>>;

/// Turns one sequence's events into pieces.
struct Generation {
    accepted: Accepted,
    events: Relay,
    decoder: Decoder,
    reader: Option<Reader>,
    stops: StopStrings,
    /// The tokens that end the answer, and are no part of its text.
    unwritten_ids: Vec<u32>,
    min_tokens: usize,
    verdict: Verdict,
    times: Arc<Times>,
    trace: traces::Generation,
    delivery: Delivery,
    /// What is left of the memory that has been taken for the reply.
    reply_reserve: usize,
    generated: u32,
    ended: bool,
}

/// Takes the memory for all the answers of one call, and then queues all of them or none. The copies of a request
/// follow each other.
pub async fn start(accepted: &Accepted, order: Order) -> Result<Vec<Pieces>> {
    let Order { requests, copies, constraint, delivery } = order;
    if let Some(short) = requests.iter().find(|request| request.max_new_tokens < request.min_tokens) {
        let complaint =
            format!("is {}, and the answer may have only {} tokens", short.min_tokens, short.max_new_tokens);
        return Err(ApiError::invalid("min_tokens", complaint));
    }
    let account = &accepted.account;
    let count = requests.len() * copies;
    let listing_limit = account.limit() / 4 / count.max(1);
    let sizes: Vec<_> = requests
        .iter()
        .map(|request| AnswerSize::of(&accepted.service, request, delivery, listing_limit))
        .collect();
    let masks = if constraint.is_some() { mask_bytes(&accepted.service) } else { 0 };
    let bytes_of_one_copy: usize = sizes.iter().map(|size| size.sequence + size.reply + masks).sum();
    account.keep(copies * bytes_of_one_copy).await?;

    let has_schema = constraint.as_ref().is_some_and(Constraint::has_schema);
    let grammar = match constraint {
        Some(constraint) => Some(compile_grammar(accepted, constraint, &requests, count).await?),
        None => None,
    };

    let Some(first) = requests.first() else { return Ok(Vec::new()) };
    let model_stops = if first.ignore_eos { &[] } else { &accepted.service.model_stops[..] };
    let stops = StopStrings::new(first.stops.iter().chain(model_stops), first.keep_stop);
    account.begin_answering();
    let submitted = (0..count).map(|index| {
        let prompt_index = index / copies;
        let mut request = requests[prompt_index].copy(index % copies);
        if let Some(expected) = &mut request.expected
            && let Some(grammar) = &grammar
        {
            expected.argument_types = grammar.argument_types.clone();
        }
        let budget = request.expected.as_ref().and_then(Budget::of);
        let guide = grammar.as_ref().map(|grammar| grammar.guide(index, budget));
        let verdict = Verdict::new(grammar.clone(), has_schema);
        submit(accepted, request, guide, verdict, stops.clone(), delivery, sizes[prompt_index].reply)
    });
    let all = try_join_all(submitted).await?;
    accepted.outwait_recovery().await?;
    Ok(all)
}

async fn compile_grammar(
    accepted: &Accepted,
    constraint: Constraint,
    requests: &[GenerationRequest],
    answers: usize,
) -> Result<Arc<Compiled>> {
    if requests.iter().any(|request| request.ignore_eos) {
        let complaint = format!("cannot go with `{}`, whose answers have an end", constraint.field);
        return Err(ApiError::invalid("ignore_eos", complaint));
    }
    if requests.iter().any(|request| !request.sampling.allowed.is_empty()) {
        let complaint =
            format!("cannot go with `{}`, which chooses the allowed tokens itself", constraint.field);
        return Err(ApiError::invalid("allowed_token_ids", complaint));
    }
    Ok(Arc::new(constraint.compile(accepted, answers).await?))
}

/// Waits for the pieces of whole answers. Where no token is listed, they are joined to a few.
pub async fn collect(generations: Vec<Pieces>) -> Result<Vec<Vec<Piece>>> {
    let add = async |mut pieces: Vec<Piece>, mut piece: Piece| {
        // A whole reply holds only finished calls.
        piece.calls.retain(|event| matches!(event, CallEvent::Ended { .. } | CallEvent::BrokeOff { .. }));
        let is_listed = piece.token.as_ref().is_some_and(|token| token.logprob.is_some());
        match pieces.last_mut() {
            Some(last) if !is_listed && last.can_join(&piece) => last.join(piece),
            _ => pieces.push(piece),
        }
        Ok(pieces)
    };
    try_join_all(generations.into_iter().map(|pieces| pieces.try_fold(Vec::new(), add))).await
}

impl Accepted {
    /// Writes the reply to whole answers, on another thread if that takes long.
    pub(super) async fn render<T: Send + 'static>(
        &self,
        answers: Vec<Vec<Piece>>,
        render: impl FnOnce(Vec<Vec<Piece>>) -> T + Send + 'static,
    ) -> Result<T> {
        let tokens: usize = answers.iter().flatten().map(|piece| 1 + piece.scored.len()).sum();
        let account = self.account.clone();
        let with_memory = move || {
            let reply = render(answers);
            // The request's memory stays taken until here, even if its client has left.
            drop(account);
            reply
        };
        self.service.workers.replies.run_if(tokens > TOKENS_RENDERED_AT_ONCE, with_memory).await
    }
}

/// Queues one answer with the driver.
async fn submit(
    accepted: &Accepted,
    request: GenerationRequest,
    guide: Option<Guide>,
    verdict: Verdict,
    stops: StopStrings,
    delivery: Delivery,
    reply_reserve: usize,
) -> Result<Pieces> {
    let service = &accepted.service;
    let token_bytes = token_bytes(service, &request);
    let GenerationRequest { prompt, max_new_tokens, score_prompt, .. } = request;
    let max_new_tokens = if accepted.prefill_only { 0 } else { max_new_tokens };
    let preceding_tokens = if request.starts_afresh { &[] } else { &prompt[..] };
    let decoder = Decoder::new(service.text.vocabulary.clone(), preceding_tokens);
    let model_end_ids = if request.ignore_eos { &[] } else { &service.text.end_ids[..] };
    let end_ids = [model_end_ids, &request.stop_ids].concat();
    let unwritten_ids = if request.keep_stop { model_end_ids.into() } else { end_ids.clone() };
    service.label.apply(|| {
        histogram!("tgi_request_input_length").record(prompt.len() as f64);
        histogram!("tgi_request_max_new_tokens").record(max_new_tokens as f64);
    });
    let times = Arc::new(Times::queued_now(accepted.at));
    let trace = accepted.trace.generation(prompt.len());
    times.trace_steps(trace.steps());

    let mask = guide.as_ref().map(Guide::first_mask);
    let conditioning =
        Conditioning { adapter: service.adapter.clone(), images: request.images, ..Default::default() };
    let has_two_way_images = service.images.as_ref().is_some_and(|images| images.two_way);
    let sequence = Request {
        prompt,
        salts: accepted.salts.iter().copied().chain(conditioning.image_salts()).collect(),
        max_new_tokens,
        end_ids: end_ids.clone(),
        score_prompt,
        mask,
        adapter: conditioning.adapter_salt(),
        two_way: if has_two_way_images { conditioning.image_runs() } else { Default::default() },
    };
    let sampling = Box::new(WithBans {
        sampling: request.sampling,
        bans: service.model_bans.clone(),
        min_tokens: request.min_tokens as u32,
        end_ids,
    });
    let events = service.driver.submit(sequence, sampling, conditioning, guide, times.clone()).await?;

    let generation = Generation {
        events: Relay::new(events, accepted.account.clone(), max_new_tokens, token_bytes),
        accepted: accepted.clone(),
        decoder,
        reader: request.expected.as_ref().map(ExpectedReply::reader),
        stops,
        delivery,
        reply_reserve,
        unwritten_ids,
        min_tokens: request.min_tokens,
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
    /// Waits for the sequence's next token, and makes a piece of it.
    async fn next(&mut self) -> Result<Piece> {
        let mut scored = Vec::new();
        let (token, end) = loop {
            match self.events.next().await? {
                Event::Scored(tokens) => scored.extend(tokens),
                Event::Pooled(_) => return Err(ApiError::generation("this model generates no text")),
                Event::Token(token) => break (Some(token), None),
                Event::Finished(token, end) => break (token, Some(end)),
                Event::Failed(cause) => return Err(ApiError::generation(&cause)),
            }
        };
        let began = Instant::now();
        let method = if self.generated == 0 { "prefill" } else { "decode" };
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
            Some(Finish::EndToken) if !self.verdict.is_valid().await => Some(Finish::Length),
            finish => finish,
        };
        let piece = Piece {
            scored,
            token,
            earlier_ids: Vec::new(),
            text,
            thought,
            calls,
            thought_tokens,
            stop_string: self.stops.matched.take(),
            finish,
            timing: None,
        };
        self.charge_reply(piece_bytes(&piece, self.delivery, &self.accepted.service.text.vocabulary)).await?;
        Ok(Piece { timing: finish.map(|finish| self.succeed(finish)), ..piece })
    }

    /// Takes memory for more of the reply. While this waits, later tokens gather in the memory kept for them.
    async fn charge_reply(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.reply_reserve {
            let more = bytes - self.reply_reserve + REPLY_STEP_BYTES;
            self.accepted.account.keep(more).await?;
            self.reply_reserve += more;
        }
        self.reply_reserve -= bytes;
        Ok(())
    }

    /// Turns a token into what can be sent, and says whether a stop string has matched.
    fn read(&mut self, token: Option<&Token>, end: Option<End>) -> (Reading, bool) {
        let vocabulary = &self.accepted.service.text.vocabulary;
        let id = token.map(|token| token.id).filter(|id| !self.unwritten_ids.contains(id));
        let special = id.filter(|&id| vocabulary.is_special(id));
        let plain = id.filter(|&id| !vocabulary.is_special(id));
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

        if self.generated as usize <= self.min_tokens {
            return (reading, false);
        }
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
        self.accepted.service.label.apply(|| timing.record());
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
