//! What a request cost, as TGI's metrics and `x-` headers report it.

use super::{Service, generation::Piece};
use crate::driver::Times;
use axum::http::{HeaderMap, HeaderValue};
use metrics::{counter, histogram};
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Timing {
    pub total: Duration,
    pub queue: Duration,
    validation: Duration,
    inference: Duration,
    per_token: Duration,
    generated: u32,
    accepted_drafts: u32,
    pub cached_tokens: usize,
}

impl Timing {
    pub fn ending_now(times: &Times, generated: u32) -> Self {
        let inference = times.started().elapsed();
        Self {
            total: times.arrived.elapsed(),
            validation: times.queued - times.arrived,
            queue: times.started() - times.queued,
            inference,
            per_token: inference / generated.max(1),
            generated,
            accepted_drafts: times.accepted_drafts(),
            cached_tokens: times.cached_tokens(),
        }
    }

    pub fn record(&self) {
        counter!("tgi_request_success").increment(1);
        histogram!("tgi_request_duration").record(self.total);
        histogram!("tgi_request_validation_duration").record(self.validation);
        histogram!("tgi_request_queue_duration").record(self.queue);
        histogram!("tgi_request_inference_duration").record(self.inference);
        histogram!("tgi_request_mean_time_per_token_duration").record(self.per_token);
        histogram!("tgi_request_generated_tokens").record(self.generated);
        histogram!("tgi_request_skipped_tokens").record(self.accepted_drafts);
    }
}

/// The size of a request's prompts.
#[derive(Clone, Copy, Default)]
pub struct Input {
    pub characters: usize,
    pub tokens: usize,
}

impl Input {
    pub fn add(&mut self, text: &str, ids: &[u32]) {
        self.characters += text.chars().count();
        self.tokens += ids.len();
    }

    pub fn stream_headers(self, service: &Service) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert("x-compute-type", service.compute_type.clone());
        headers.insert("x-compute-characters", self.characters.into());
        headers
    }

    /// Answers are made side by side, so each time is that of the slowest.
    pub fn whole_headers(self, service: &Service, answers: &[Vec<Piece>]) -> HeaderMap {
        let timings = || answers.iter().filter_map(|pieces| pieces.last()?.timing);
        let longest = |of: fn(Timing) -> Duration| timings().map(of).max().unwrap_or_default();
        let millis = |of| HeaderValue::from(longest(of).as_millis() as u64);
        let seconds = longest(|timing| timing.total).as_secs_f64().to_string();
        let mut headers = self.stream_headers(service);
        headers.insert("x-compute-time", seconds.parse().expect("a number is a valid header"));
        headers.insert("x-prompt-tokens", self.tokens.into());
        headers.insert("x-generated-tokens", timings().map(|timing| timing.generated).sum::<u32>().into());
        headers.insert("x-total-time", millis(|timing| timing.total));
        headers.insert("x-validation-time", millis(|timing| timing.validation));
        headers.insert("x-queue-time", millis(|timing| timing.queue));
        headers.insert("x-inference-time", millis(|timing| timing.inference));
        headers.insert("x-time-per-token", millis(|timing| timing.per_token));
        headers
    }
}
