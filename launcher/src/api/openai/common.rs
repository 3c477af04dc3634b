//! The fields that chat and completions share.

use super::{
    prompt_logprobs::PromptScorer,
    reply::{Choice, Reply},
};
use crate::api::{
    Job, Service, body,
    cost::Input,
    error::{ApiError, Result},
    generation::{Delivery, GenerationRequest, Order},
    sampling::{SamplingParams, token_rules::TokenRules},
    structure::{Constraint, Structure},
    validate,
};
use crate::proto::shard::sampling::Logprobs;
use serde::Deserialize;
use serde_json::Value;
use std::collections::HashMap;
use utoipa::ToSchema;

#[derive(Deserialize, ToSchema)]
pub struct CommonFields {
    /// One of `/v1/models`. A server with one model, no adapters and no `--served-model-name` accepts any name. The reply names the model that answered
    #[expect(dead_code, reason = "it is read before the request is admitted")]
    model: Option<String>,
    /// By default, as many as fit
    #[schema(minimum = 0)]
    pub max_tokens: Option<i64>,
    /// Answers for each prompt
    #[schema(minimum = 1)]
    n: Option<i64>,
    pub stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    response_format: Option<Structure>,
    /// Goes on past end tokens
    ignore_eos: Option<bool>,
    /// Adds `token_ids` to each choice
    return_token_ids: Option<bool>,
    /// Keeps the stop string that matched in the text
    include_stop_str_in_output: Option<bool>,
    /// Gives each token of the prompt its log-probability, with so many alternatives, in vLLM's form
    #[schema(minimum = 0)]
    prompt_logprobs: Option<i64>,
}

#[derive(Default, Deserialize, ToSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
    /// Gives each chunk the usage so far
    continuous_usage_stats: Option<bool>,
}

pub struct Common {
    pub fields: CommonFields,
    /// The request still lacks its prompt and length.
    pub request: GenerationRequest,
    pub constraint: Option<Constraint>,
    pub input: Input,
    n: usize,
}

pub struct Translated<C> {
    pub order: Order,
    pub reply: Reply<C>,
    pub input: Input,
}

impl Common {
    /// Reads the shared fields. `defaults` are for the sampling parameters.
    pub fn read(job: &Job, body: &Value, defaults: &HashMap<String, f64>) -> Result<Self> {
        let service: &Service = job;
        validate::generates(service)?;
        let mut fields: CommonFields = body::parse(body)?;
        let params = SamplingParams::from_openai(body, defaults)?;
        let sampling = params.for_openai(service)?;
        let stops = params.stops(service)?;
        let ignore_eos = fields.ignore_eos == Some(true);
        let keep_stop = fields.include_stop_str_in_output == Some(true);
        let format = fields.response_format.take();
        let mut request = GenerationRequest { sampling, stops, keep_stop, ignore_eos, ..Default::default() };
        TokenRules::apply(job, body, &mut request)?;
        if fields.prompt_logprobs.is_some() && fields.stream == Some(true) {
            return Err(ApiError::invalid("prompt_logprobs", "cannot go with `stream`"));
        }
        validate::top_n(service, "prompt_logprobs", fields.prompt_logprobs)?;
        Ok(Self {
            request,
            constraint: format.map_or(Ok(None), |format| format.constraint(service, "response_format"))?,
            input: Input::default(),
            n: validate::copies("n", fields.n, "--max-choices", service.options.max_choices)?,
            fields,
        })
    }

    /// Refuses more answers than could ever be open at once.
    pub fn check_answers(&self, service: &Service, prompts: usize) -> Result<()> {
        let (asked, max_answers) = (self.n * prompts, service.max_requests);
        if asked > max_answers {
            let complaint =
                format!("makes {asked} answers at once, and `--max-concurrent-requests` is {max_answers}");
            return Err(ApiError::invalid(if self.n > 1 { "n" } else { "prompt" }, complaint));
        }
        Ok(())
    }

    /// Takes one request and choice for each prompt, and asks for `n` answers to each.
    pub fn finish<C: Choice>(self, service: &Service, prompts: Vec<(GenerationRequest, C)>) -> Translated<C> {
        let Self { fields, request, constraint, input, n } = self;
        let scored_top_n = fields.prompt_logprobs.map(|count| count as u32);
        let delivery = match scored_top_n {
            Some(_) => Delivery::Listed,
            None => Delivery::of(fields.stream == Some(true), &request.sampling),
        };
        let (mut requests, mut choices) = (Vec::new(), Vec::new());
        for (mut request, choice) in prompts {
            // OpenAI's frequency and presence penalties leave the prompt out.
            request.sampling.count_from = request.prompt.len() as u32;
            if let Some(top_n) = scored_top_n {
                request.score_prompt = true;
                request.sampling.set_logprobs(Logprobs::Raw);
                request.sampling.top_n = request.sampling.top_n.max(top_n);
            }
            requests.push(request);
            choices.extend(vec![choice; n]);
        }
        let mut reply = Reply::new(service.model_id.clone(), choices, input.tokens);
        reply.prompt_logprobs =
            scored_top_n.map(|top_n| PromptScorer::new(service.text.vocabulary.clone(), top_n));
        reply.copies = n;
        reply.return_token_ids = fields.return_token_ids == Some(true);
        let options = fields.stream_options.unwrap_or_default();
        reply.include_usage = options.include_usage == Some(true);
        reply.continuous_usage = options.continuous_usage_stats == Some(true);
        Translated { order: Order { requests, copies: n, constraint, delivery }, reply, input }
    }
}
