//! The one internal request that every route translates to, and the text that comes of it.

use super::{
    Accepted,
    error::{ApiError, Result},
};
use crate::{
    driver::Events,
    proto::shard::Sampling,
    scheduler::{End, Event, Request, Token},
    text::{Decoder, StopStrings},
};
use futures_util::{Stream, stream};
use metrics::{counter, histogram};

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
}

#[derive(Clone, Copy, PartialEq)]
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
    pub finish: Option<Finish>,
}

struct Generation {
    accepted: Accepted,
    events: Events,
    decoder: Decoder,
    stops: StopStrings,
    end_ids: Vec<u32>,
    generated: u32,
    ended: bool,
}

/// Queues the request. Dropping the stream cancels it.
pub async fn start(
    accepted: &Accepted,
    request: GenerationRequest,
) -> Result<impl Stream<Item = Result<Piece>> + use<>> {
    let service = &accepted.service;
    let GenerationRequest { prompt, max_new_tokens, score_prompt, .. } = request;
    let decoder =
        Decoder::new(service.text.vocabulary.clone(), if request.starts_afresh { &[] } else { &prompt });
    let end_ids = if request.ignore_eos { Vec::new() } else { service.text.end_ids.clone() };
    histogram!("tgi_request_input_length").record(prompt.len() as f64);
    histogram!("tgi_request_max_new_tokens").record(max_new_tokens as f64);
    let sequence = Request { prompt, max_new_tokens, end_ids: end_ids.clone(), score_prompt };
    let events = service.driver.submit(sequence, request.sampling).await?;
    accepted.outwait_recovery().await?;
    let stops = StopStrings::new(request.stops, request.keep_stop);
    let generation = Generation {
        accepted: accepted.clone(),
        events,
        decoder,
        stops,
        end_ids,
        generated: 0,
        ended: false,
    };
    Ok(stream::unfold(generation, |mut generation| async move {
        if generation.ended {
            return None;
        }
        let piece = generation.next().await;
        match &piece {
            Ok(piece) if piece.finish.is_some() => generation.succeed(),
            Ok(_) => {}
            Err(_) => generation.ended = true,
        }
        Some((piece, generation))
    }))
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
        self.generated += u32::from(token.is_some());
        let vocabulary = &self.accepted.service.text.vocabulary;
        let visible = token
            .as_ref()
            .filter(|token| !vocabulary.is_special(token.id) && !self.end_ids.contains(&token.id));
        let mut text = visible.map(|token| self.decoder.push(token.id)).unwrap_or_default();
        if end.is_some() {
            text += &self.decoder.flush();
        }
        let (mut text, stopped) = self.stops.push(&text);
        let finish = match end {
            _ if stopped => Some(Finish::StopString),
            Some(End::Length) => Some(Finish::Length),
            Some(End::EndToken) => Some(Finish::EndToken),
            None => None,
        };
        if finish.is_some() {
            text += &self.stops.release();
        }
        Ok(Piece { scored, token, text, finish })
    }

    fn succeed(&mut self) {
        self.ended = true;
        // The scheduler does not know of stop strings.
        self.events.cancel();
        counter!("tgi_request_success").increment(1);
        histogram!("tgi_request_duration").record(self.accepted.at.elapsed());
        histogram!("tgi_request_generated_tokens").record(self.generated);
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.ended {
            counter!("tgi_request_failure", "err" => "dropped").increment(1);
        }
    }
}
