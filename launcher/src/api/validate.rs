//! The rules that all generation routes share. Nothing reaches the scheduler without passing them.

use super::{
    Service,
    error::{ApiError, Result},
    overflow::Overflow,
};
use crate::proto::shard::Sampling;
use serde::Deserialize;
use serde_json::Value;
use std::{collections::HashMap, fmt::Display, ops::RangeInclusive, sync::Arc};
use utoipa::ToSchema;

/// Beyond these, a temperature or penalty would round to zero or infinity in the shard.
const FACTORS: RangeInclusive<f64> = 1e-30..=1e30;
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

pub fn factor(field: &str, value: Option<f64>) -> Result<Option<f32>> {
    match value {
        Some(value) if !FACTORS.contains(&value) => {
            Err(ApiError::invalid(field, "must be positive, from 1e-30 to 1e30"))
        }
        _ => Ok(value.map(|value| value as f32)),
    }
}

pub fn share(field: &str, value: Option<f64>) -> Result<Option<f32>> {
    match value {
        Some(value) if !(value > 0.0 && value <= 1.0) => {
            Err(ApiError::invalid(field, "must be above 0 and at most 1"))
        }
        _ => Ok(value.map(|value| value as f32)),
    }
}

/// The fields that mean the same on every route.
#[derive(Default, Deserialize, ToSchema)]
pub struct SamplingFields {
    #[schema(minimum = 0)]
    pub temperature: Option<f64>,
    #[schema(minimum = -1, maximum = 2147483647)]
    pub top_k: Option<i64>,
    #[schema(minimum = 0, maximum = 1)]
    pub top_p: Option<f64>,
    #[schema(exclusive_minimum = 0, maximum = 1)]
    pub typical_p: Option<f64>,
    #[schema(exclusive_minimum = 0)]
    pub repetition_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    pub frequency_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    pub presence_penalty: Option<f64>,
    /// Token ids, each with a number from -100 to 100 to add to its logit
    #[schema(value_type = Option<HashMap<String, f32>>)]
    pub logit_bias: Option<Value>,
    /// -1 draws a new one, as leaving it out does
    #[schema(value_type = Option<i64>)]
    pub seed: Option<serde_json::Number>,
    /// A string or a list of them, at which the answer ends
    #[schema(value_type = Option<super::openapi::Strings>)]
    pub stop: Option<Value>,
}

impl SamplingFields {
    /// Fills what the request left out.
    pub fn complete_from(&mut self, defaults: &HashMap<String, f64>) {
        let fields = [
            ("temperature", &mut self.temperature),
            ("top_p", &mut self.top_p),
            ("typical_p", &mut self.typical_p),
            ("repetition_penalty", &mut self.repetition_penalty),
            ("frequency_penalty", &mut self.frequency_penalty),
            ("presence_penalty", &mut self.presence_penalty),
        ];
        for (name, field) in fields {
            *field = field.or(defaults.get(name).copied());
        }
        self.top_k = self.top_k.or(defaults.get("top_k").map(|&top_k| top_k as i64));
    }

    /// Everything but the temperature and the log-probabilities, which the routes treat differently.
    pub fn sampling(&self, service: &Service) -> Result<Sampling> {
        let penalty =
            |field, value| within(field, value, -2.0..=2.0).map(|value| value.unwrap_or(0.0) as f32);
        let seed = self
            .fixed_seed()
            .map_or(Some(fastrand::u64(..)), |seed| seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)));
        let top_k = within("top_k", self.top_k, 1..=i32::MAX.into())?.unwrap_or(0) as u32;
        // The smallest nucleus is the likeliest token.
        let (top_k, top_p) = if self.top_p == Some(0.0) { (1, None) } else { (top_k, self.top_p) };
        Ok(Sampling {
            top_k,
            top_p: within("top_p", top_p, 0.0..=1.0)?.map(|top_p| top_p as f32),
            typical_p: share("typical_p", self.typical_p)?,
            repetition_penalty: factor("repetition_penalty", self.repetition_penalty)?,
            frequency_penalty: penalty("frequency_penalty", self.frequency_penalty)?,
            presence_penalty: penalty("presence_penalty", self.presence_penalty)?,
            logit_bias: self.logit_bias(service.model_vocabulary)?,
            seed: seed.ok_or_else(|| ApiError::invalid("seed", "must be a 64-bit integer"))?,
            ..Sampling::default()
        })
    }

    pub fn fixed_seed(&self) -> Option<&serde_json::Number> {
        self.seed.as_ref().filter(|seed| seed.as_i64() != Some(-1))
    }

    /// Where a temperature of 0 means greedy.
    pub fn temperature_or(&self, default: f32) -> Result<f32> {
        match self.temperature {
            Some(0.0) => Ok(0.0),
            given => Ok(factor("temperature", given)?.unwrap_or(default)),
        }
    }

    pub fn stops(&self, service: &Service) -> Result<Arc<[String]>> {
        let given = match &self.stop {
            None => &[],
            Some(Value::Array(given)) => &given[..],
            Some(one) => std::slice::from_ref(one),
        };
        let most = service.options.max_stop_sequences;
        if given.len() > most {
            return Err(ApiError::invalid(
                "stop",
                format!("holds {} strings, and `--max-stop-sequences` is {most}", given.len()),
            ));
        }
        let text = |stop: &Value| {
            stop.as_str().filter(|stop| (1..=LONGEST_STOP_BYTES).contains(&stop.len())).map(String::from)
        };
        let stops: Option<_> = given.iter().map(text).collect();
        stops.ok_or_else(|| {
            ApiError::invalid("stop", format!("must be strings of 1 to {LONGEST_STOP_BYTES} bytes"))
        })
    }

    fn logit_bias(&self, vocabulary: u32) -> Result<HashMap<u32, f32>> {
        let wrong = || {
            ApiError::invalid(
                "logit_bias",
                format!("must map token ids below {vocabulary} to numbers from -100 to 100"),
            )
        };
        let entry = |(id, bias): (&String, &Value)| {
            let id = id.parse().ok().filter(|&id| id < vocabulary)?;
            Some((id, bias.as_f64().filter(|bias| bias.abs() <= 100.0)? as f32))
        };
        match &self.logit_bias {
            None => Ok(HashMap::new()),
            Some(Value::Array(list)) if list.is_empty() => Ok(HashMap::new()),
            Some(Value::Object(biases)) => biases.iter().map(entry).collect::<Option<_>>().ok_or_else(wrong),
            Some(_) => Err(wrong()),
        }
    }
}

pub fn top_n(service: &Service, field: &str, count: Option<i64>) -> Result<u32> {
    let max = service.options.max_top_n_tokens;
    match u32::try_from(count.unwrap_or(0)) {
        Ok(count) if count <= max => Ok(count),
        _ => Err(ApiError::invalid(field, format!("must be from 0 to {max}, which is `--max-top-n-tokens`"))),
    }
}

/// How many answers to make, where `flag` allows `most`.
pub fn copies(field: &str, asked: Option<i64>, flag: &str, most: usize) -> Result<usize> {
    match usize::try_from(asked.unwrap_or(1)) {
        Ok(copies) if (1..=most).contains(&copies) => Ok(copies),
        _ => Err(ApiError::invalid(field, format!("must be from 1 to {most}, which is `{flag}`"))),
    }
}

pub fn too_long(service: &Service, field: &str, about: &str, prompt_tokens: usize) -> ApiError {
    let (max_prompt_tokens, max_total_tokens) = (service.max_input_tokens, service.max_total_tokens);
    let flag =
        if max_prompt_tokens + 1 < max_total_tokens { "--max-input-tokens" } else { "--max-total-tokens" };
    let complaint =
        format!("has {about}{prompt_tokens} tokens, and may have at most {max_prompt_tokens} under `{flag}`");
    let overflow = Overflow { prompt_tokens, max_prompt_tokens, max_total_tokens, new_tokens: None };
    ApiError { overflow: Some(overflow.into()), ..ApiError::invalid(field, complaint) }
}

pub fn prompt(service: &Service, field: &str, ids: &[u32]) -> Result<()> {
    let (most, vocabulary) = (service.max_input_tokens, service.model_vocabulary);
    if ids.is_empty() {
        Err(ApiError::invalid(field, "must not be empty"))
    } else if ids.len() > most {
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
    least: i64,
    prompt_len: usize,
) -> Result<usize> {
    let (total, room) = (service.max_total_tokens, service.max_total_tokens - prompt_len);
    match asked {
        None => Ok(room),
        Some(asked) if asked < least => Err(ApiError::invalid(field, format!("must be at least {least}"))),
        Some(asked) if ASSURED_TOKENS.min(asked as usize) > room => {
            let complaint = format!(
                "is {asked}, but a prompt of {prompt_len} leaves room for {room} \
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
        Some(asked) => Ok(room.min(asked as usize)),
    }
}
