//! From TGI's `{inputs, parameters}` to generation requests.

use super::reply::Reply;
use crate::{
    api::{
        Job, Service, body,
        cost::Input,
        error::{ApiError, Result},
        generation::{Delivery, GenerationRequest, Order},
        sampling::SamplingParams,
        structure::Structure,
        tokenizing::Wanted,
        validate,
    },
    proto::shard::sampling::Logprobs,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    /// `POST /`, where the body says whether to stream.
    Root,
    Whole,
    Stream,
}

#[derive(Deserialize)]
pub struct Body {
    pub inputs: String,
    parameters: Option<Map<String, Value>>,
    stream: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
pub struct Parameters {
    /// Also implied by a temperature other than 1, `top_k`, `top_p` or `typical_p`
    do_sample: Option<bool>,
    /// By default, as many as fit
    #[schema(minimum = 1)]
    max_new_tokens: Option<i64>,
    /// Keeps only the prompt's last so many tokens
    #[schema(minimum = 1)]
    truncate: Option<i64>,
    /// Puts the prompt in front of the answer
    return_full_text: Option<bool>,
    details: Option<bool>,
    /// Fills `details.prefill`, under `--enable-prefill-logprobs`
    decoder_input_details: Option<bool>,
    #[schema(minimum = 0)]
    top_n_tokens: Option<i64>,
    /// Samples so many answers, and gives the one with the highest mean log-probability
    #[schema(minimum = 1)]
    best_of: Option<i64>,
    grammar: Option<Structure>,
    /// One of the LoRA adapters in `/v1/models`
    #[expect(dead_code, reason = "it is read before the request is admitted")]
    adapter_id: Option<String>,
}

pub struct Translated {
    pub order: Order,
    pub reply: Reply,
    pub input: Input,
}

pub fn translate(job: &Job, body: &Value, route: Route) -> Result<Translated> {
    validate::generates(job)?;
    let Body { inputs, parameters, stream } = body::parse(body)?;
    let streaming = route == Route::Stream || (route == Route::Root && stream == Some(true));
    // TGI samples when there are no parameters at all, and is greedy when they are merely empty.
    let given = parameters.map_or(json!({"do_sample": true}), Value::Object);
    let parameters: Parameters = body::parse(&given)?;
    let sampling_params: SamplingParams = body::parse(&given)?;

    let do_sample = parameters.do_sample == Some(true) || parameters.best_of > Some(1);
    let mut sampling = sampling_params.for_tgi(job, do_sample)?;
    sampling.top_n = validate::top_n(job, "top_n_tokens", parameters.top_n_tokens)?;
    let best_of = best_of(job, &parameters, &sampling_params, streaming)?;
    let prompt_details = parameters.decoder_input_details == Some(true);
    if prompt_details && streaming {
        return Err(ApiError::invalid("decoder_input_details", "cannot be streamed"));
    }
    let details = prompt_details || parameters.details == Some(true);
    if details || streaming || best_of > 1 {
        sampling.set_logprobs(Logprobs::Processed);
    }
    let stops = sampling_params.stops(job)?;
    let constraint = parameters.grammar.map_or(Ok(None), |grammar| grammar.constraint(job, "grammar"))?;
    let truncate = validate::within("truncate", parameters.truncate, 1..=job.max_input_tokens as i64)?;

    let wanted = truncate.map_or(Wanted::Prompt, |kept| Wanted::Last(kept as usize));
    let mut prompt = job.encode("inputs", &job.with_image_tokens(&inputs)?, true, wanted)?;
    prompt.drain(..truncate.map_or(0, |kept| prompt.len().saturating_sub(kept as usize)));
    validate::prompt(job, "inputs", &prompt)?;
    let max_new_tokens =
        validate::new_tokens(job, "max_new_tokens", parameters.max_new_tokens, 1, prompt.len())?;
    let mut input = Input::default();
    input.add(&inputs, &prompt);
    let score_prompt = prompt_details && job.options.prefill_logprobs;
    let echoes = route == Route::Root && job.pipeline_tag.as_ref().is_none_or(|tag| tag == "text-generation");
    let text = if parameters.return_full_text.unwrap_or(echoes) { inputs } else { String::new() };
    job.keep(text.len())?;
    let delivery = Delivery::of(streaming, &sampling);
    let request = GenerationRequest {
        images: job.place_images("inputs", 0..job.given_images.len(), prompt.iter().copied())?,
        prompt,
        max_new_tokens,
        sampling,
        stops,
        keep_stop: true,
        score_prompt,
        echoed_bytes: text.len(),
        ..Default::default()
    };
    let reply = Reply::new(job.text.vocabulary.clone(), &request, best_of, text, details);
    Ok(Translated {
        order: Order { requests: vec![request], copies: best_of, constraint, delivery },
        reply,
        input,
    })
}

fn best_of(
    service: &Service,
    parameters: &Parameters,
    sampling_params: &SamplingParams,
    streaming: bool,
) -> Result<usize> {
    let max_best_of = service.options.max_best_of.min(service.max_requests);
    let best_of = validate::copies("best_of", parameters.best_of, "--max-best-of", max_best_of)?;
    let asks_to_sample = parameters.do_sample == Some(true) || sampling_params.implies_sampling();
    let complaint = match best_of {
        1 => return Ok(1),
        _ if streaming => "cannot be streamed",
        _ if !asks_to_sample => "needs `do_sample`",
        _ if sampling_params.fixed_seed().is_some() => "cannot go with `seed`",
        _ => return Ok(best_of),
    };
    Err(ApiError::invalid("best_of", format!("above 1 {complaint}")))
}
