//! The rules that all generation routes share. Nothing reaches the scheduler without passing them.

use super::{
    Service,
    error::{ApiError, Result},
    overflow::Overflow,
};
use serde_json::Value;
use std::{fmt::Display, ops::RangeInclusive, sync::Arc};

const LONGEST_STOP_BYTES: usize = 1024;
/// TGI accepts any `max_new_tokens` as long as this many would fit, and callers depend on that.
const ASSURED_TOKENS: usize = 1024;

pub fn within<T: PartialOrd + Display + Copy>(
    field: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<Option<T>> {
    match value {
        Some(value) if !range.contains(&value) => {
            Err(ApiError::invalid(field, format!("must be from {} to {}", range.start(), range.end())))
        }
        _ => Ok(value),
    }
}

/// Refuses a request for text to a model that only embeds or reranks.
pub fn generates(service: &Service) -> Result<()> {
    let Some(pooling) = &service.pooling else { return Ok(()) };
    let (kind, route) =
        if pooling.reranks { ("a reranker", "rerank") } else { ("an embedding model", "embeddings") };
    Err(ApiError::invalid("model", format!("is {kind}, which generates no text: use /v1/{route}")))
}

/// The stop strings of a request, which gives one or a list of them.
pub fn stops(service: &Service, stop: Option<&Value>) -> Result<Arc<[String]>> {
    let given = match stop {
        None => &[],
        Some(Value::Array(given)) => &given[..],
        Some(one) => std::slice::from_ref(one),
    };
    let max_stops = service.options.max_stop_sequences;
    if given.len() > max_stops {
        let complaint = format!("holds {} strings, and `--max-stop-sequences` is {max_stops}", given.len());
        return Err(ApiError::invalid("stop", complaint));
    }
    let text = |stop: &Value| {
        stop.as_str().filter(|stop| (1..=LONGEST_STOP_BYTES).contains(&stop.len())).map(String::from)
    };
    let stops: Option<_> = given.iter().map(text).collect();
    stops.ok_or_else(|| {
        ApiError::invalid("stop", format!("must be strings of 1 to {LONGEST_STOP_BYTES} bytes"))
    })
}

pub fn top_n(service: &Service, field: &str, count: Option<i64>) -> Result<u32> {
    let max = service.options.max_top_n_tokens;
    match u32::try_from(count.unwrap_or(0)) {
        Ok(count) if count <= max => Ok(count),
        _ => Err(ApiError::invalid(field, format!("must be from 0 to {max}, which is `--max-top-n-tokens`"))),
    }
}

/// How many answers to make, where `flag` allows `max`.
pub fn copies(field: &str, asked: Option<i64>, flag: &str, max: usize) -> Result<usize> {
    match usize::try_from(asked.unwrap_or(1)) {
        Ok(copies) if (1..=max).contains(&copies) => Ok(copies),
        _ => Err(ApiError::invalid(field, format!("must be from 1 to {max}, which is `{flag}`"))),
    }
}

pub fn too_long(service: &Service, field: &str, about: &str, prompt_tokens: usize) -> ApiError {
    let (max_prompt_tokens, max_total_tokens) = (service.max_input_tokens, service.max_total_tokens);
    let flag = if max_prompt_tokens + usize::from(service.pooling.is_none()) < max_total_tokens {
        "--max-input-tokens"
    } else {
        "--max-total-tokens"
    };
    let complaint =
        format!("has {about}{prompt_tokens} tokens, and may have at most {max_prompt_tokens} under `{flag}`");
    let overflow = Overflow { prompt_tokens, max_prompt_tokens, max_total_tokens, new_tokens: None };
    ApiError { overflow: Some(overflow.into()), ..ApiError::invalid(field, complaint) }
}

pub fn prompt(service: &Service, field: &str, ids: &[u32]) -> Result<()> {
    let (max_tokens, vocabulary) = (service.max_input_tokens, service.model_vocabulary);
    if ids.is_empty() {
        Err(ApiError::invalid(field, "must not be empty"))
    } else if ids.len() > max_tokens {
        Err(too_long(service, field, "", ids.len()))
    } else if let Some(id) = ids.iter().find(|&&id| id >= vocabulary) {
        Err(ApiError::invalid(
            field,
            format!("holds the token {id}, and the model's ids are below {vocabulary}"),
        ))
    } else {
        Ok(())
    }
}

/// How many tokens to generate after a valid prompt: by default, as many as fit.
pub fn new_tokens(
    service: &Service,
    field: &str,
    asked: Option<i64>,
    min: i64,
    prompt_len: usize,
) -> Result<usize> {
    let total = service.max_total_tokens;
    let left = total - prompt_len;
    match asked {
        None => Ok(left),
        Some(asked) if asked < min => Err(ApiError::invalid(field, format!("must be at least {min}"))),
        Some(asked) if ASSURED_TOKENS.min(asked as usize) > left => {
            let complaint = format!(
                "is {asked}, but a prompt of {prompt_len} leaves room for {left} \
                 of the {total} tokens of `--max-total-tokens`"
            );
            let overflow = Overflow {
                prompt_tokens: prompt_len,
                max_prompt_tokens: total.saturating_sub(ASSURED_TOKENS.min(asked as usize)),
                max_total_tokens: total,
                new_tokens: Some(asked as usize),
            };
            Err(ApiError { overflow: Some(overflow.into()), ..ApiError::invalid(field, complaint) })
        }
        Some(asked) => Ok(left.min(asked as usize)),
    }
}
