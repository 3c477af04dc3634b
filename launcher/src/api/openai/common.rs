//! The fields that chat and completions share.

use super::reply::{Choice, Reply};
use crate::api::{
    Service, body,
    cost::Input,
    error::{ApiError, Result},
    generation::{Delivery, GenerationRequest, Order},
    sampling::SamplingParams,
    structure::{Constraint, Structure},
    validate,
};
use serde::Deserialize;
use serde_json::Value;
use std::collections::HashMap;
use utoipa::ToSchema;

#[derive(Deserialize, ToSchema)]
pub struct CommonFields {
    /// One of `/v1/models`. A server without adapters accepts any name. The reply names the model that answered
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
    pub fn read(service: &Service, body: &Value, defaults: &HashMap<String, f64>) -> Result<Self> {
        validate::generates(service)?;
        let mut fields: CommonFields = body::parse(body)?;
        let params = SamplingParams::from_openai(body, defaults)?;
        let sampling = params.for_openai(service)?;
        let stops = params.stops(service)?;
        let ignore_eos = fields.ignore_eos == Some(true);
        let keep_stop = fields.include_stop_str_in_output == Some(true);
        let format = fields.response_format.take();
        Ok(Self {
            request: GenerationRequest { sampling, stops, keep_stop, ignore_eos, ..Default::default() },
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
        let delivery = Delivery::of(fields.stream == Some(true), &request.sampling);
        let (mut requests, mut choices) = (Vec::new(), Vec::new());
        for (mut request, choice) in prompts {
            // OpenAI's frequency and presence penalties leave the prompt out.
            request.sampling.count_from = request.prompt.len() as u32;
            requests.push(request);
            choices.extend(vec![choice; n]);
        }
        let mut reply = Reply::new(service.model_id.clone(), choices, input.tokens);
        reply.copies = n;
        reply.return_token_ids = fields.return_token_ids == Some(true);
        let options = fields.stream_options.unwrap_or_default();
        reply.include_usage = options.include_usage == Some(true);
        reply.continuous_usage = options.continuous_usage_stats == Some(true);
        Translated { order: Order { requests, copies: n, constraint, delivery }, reply, input }
    }
}
