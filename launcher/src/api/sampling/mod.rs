//! The sampling parameters of every route, HTTP and gRPC: their names, ranges, defaults and OpenAPI descriptions.
//!
//! They become the `Sampling` message of `shard.proto`, which the driver passes on unread. So in the launcher a new
//! parameter changes only this file.

mod bans;
pub mod token_rules;

use super::{
    Service, body,
    error::{ApiError, Result},
    validate::{self, within},
};
use crate::proto::{
    inference::GenerateRequest,
    shard::{Ban, Sampling},
};
pub use bans::{ModelBans, WithBans};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{collections::HashMap, ops::RangeInclusive, sync::Arc};
use utoipa::ToSchema;

/// The parameters that every route reads, for the table in `fields/table.rs`. `stop` has a row of its own there.
pub const NAMES: &str = "temperature top_k top_p min_p typical_p repetition_penalty frequency_penalty presence_penalty \
                         logit_bias seed";

/// Beyond these, a temperature or penalty would round to zero or infinity in the shard.
const FACTORS: RangeInclusive<f64> = 1e-30..=1e30;
const LONGEST_BIASED_TEXT: usize = 256;

/// The fields that mean the same on every route.
#[derive(Deserialize, ToSchema)]
#[schema(as = SamplingFields)]
pub struct SamplingParams {
    #[schema(minimum = 0)]
    temperature: Option<f64>,
    #[schema(minimum = -1, maximum = 2147483647)]
    top_k: Option<i64>,
    #[schema(minimum = 0, maximum = 1)]
    top_p: Option<f64>,
    #[schema(minimum = 0, maximum = 1)]
    min_p: Option<f64>,
    #[schema(exclusive_minimum = 0, maximum = 1)]
    typical_p: Option<f64>,
    #[schema(exclusive_minimum = 0)]
    repetition_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    frequency_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    presence_penalty: Option<f64>,
    /// Token ids, each with a number from -100 to 100 to add to its logit. llama.cpp's form works too
    #[schema(value_type = Option<HashMap<String, f32>>)]
    logit_bias: Option<Value>,
    /// -1 draws a new one, as leaving it out does
    #[schema(value_type = Option<i64>)]
    seed: Option<serde_json::Number>,
    /// A string or a list of them, at which the answer ends
    #[schema(value_type = Option<crate::api::openapi::Strings>)]
    stop: Option<Value>,
}

impl SamplingParams {
    /// Reads a body of OpenAI's or Anthropic's. `defaults` come from `generation_config.json`, and fill what the
    /// body leaves out.
    pub fn from_openai(body: &Value, defaults: &HashMap<String, f64>) -> Result<Self> {
        let given: Self = body::parse(body)?;
        let default = |name: &str| defaults.get(name).copied().filter(|_| body[name].is_null());
        let top_k = given.top_k.or(default("top_k").map(|top_k| top_k as i64));
        Ok(Self {
            temperature: given.temperature.or(default("temperature")),
            // Clients of other servers write "no limit" in these two ways.
            top_k: top_k.filter(|top_k| ![0, -1].contains(top_k)),
            top_p: given.top_p.or(default("top_p")),
            min_p: given.min_p.or(default("min_p")),
            typical_p: given.typical_p.or(default("typical_p")),
            repetition_penalty: given.repetition_penalty.or(default("repetition_penalty")),
            frequency_penalty: given.frequency_penalty.or(default("frequency_penalty")),
            presence_penalty: given.presence_penalty.or(default("presence_penalty")),
            ..given
        })
    }

    pub fn from_grpc(given: &GenerateRequest) -> Self {
        Self {
            temperature: given.temperature.map(f64::from),
            top_k: given.top_k.map(i64::from),
            top_p: given.top_p.map(f64::from),
            min_p: None,
            typical_p: given.typical_p.map(f64::from),
            repetition_penalty: given.repetition_penalty.map(f64::from),
            frequency_penalty: given.frequency_penalty.map(f64::from),
            presence_penalty: given.presence_penalty.map(f64::from),
            logit_bias: Some(json!(given.logit_bias)),
            seed: given.seed.map(Into::into),
            stop: Some(json!(given.stop)),
        }
    }

    /// OpenAI's and Anthropic's routes sample unless the temperature is 0.
    pub fn for_openai(&self, service: &Service) -> Result<Sampling> {
        let sampling = self.validate(service)?;
        Ok(Sampling { temperature: self.temperature_or(1.0)?, ..sampling })
    }

    /// gRPC is greedy unless a temperature or a filter is given.
    pub fn for_grpc(&self, service: &Service) -> Result<Sampling> {
        let sampling = self.validate(service)?;
        let default = if self.has_filter() { 1.0 } else { 0.0 };
        Ok(Sampling { temperature: self.temperature_or(default)?, ..sampling })
    }

    /// TGI's routes are greedy unless `do_sample` is set, or a parameter would change the distribution.
    pub fn for_tgi(&self, service: &Service, do_sample: bool) -> Result<Sampling> {
        // Like a temperature of 0, TGI refuses a `top_p` of 0.
        fraction("top_p", self.top_p)?;
        let sampling = self.validate(service)?;
        let temperature = factor("temperature", self.temperature)?.unwrap_or(1.0);
        let samples = do_sample || temperature != 1.0 || self.filters_out_tokens();
        Ok(Sampling { temperature: if samples { temperature } else { 0.0 }, ..sampling })
    }

    pub fn stops(&self, service: &Service) -> Result<Arc<[String]>> {
        validate::stops(service, self.stop.as_ref())
    }

    /// Whether a parameter is given that only matters to sampling, whatever its value.
    pub fn implies_sampling(&self) -> bool {
        self.temperature.is_some() || self.has_filter()
    }

    pub fn fixed_seed(&self) -> Option<&serde_json::Number> {
        self.seed.as_ref().filter(|seed| seed.as_i64() != Some(-1))
    }

    fn has_filter(&self) -> bool {
        self.top_k.is_some() || [self.top_p, self.min_p, self.typical_p].iter().any(Option::is_some)
    }

    fn filters_out_tokens(&self) -> bool {
        self.top_k.is_some()
            || self.min_p.is_some_and(|share| share > 0.0)
            || [self.top_p, self.typical_p].iter().flatten().any(|&mass| mass < 1.0)
    }

    /// Checks each range, but for the temperature's, which differs between routes.
    fn validate(&self, service: &Service) -> Result<Sampling> {
        let top_k = within("top_k", self.top_k, 1..=i32::MAX.into())?.unwrap_or(0) as u32;
        // The smallest nucleus is the likeliest token.
        let (top_k, top_p) = if self.top_p == Some(0.0) { (1, None) } else { (top_k, self.top_p) };
        let (logit_bias, banned) = self.logit_bias(service)?;
        Ok(Sampling {
            top_k,
            top_p: within("top_p", top_p, 0.0..=1.0)?.map(|top_p| top_p as f32),
            min_p: within("min_p", self.min_p, 0.0..=1.0)?.unwrap_or(0.0) as f32,
            typical_p: fraction("typical_p", self.typical_p)?,
            repetition_penalty: factor("repetition_penalty", self.repetition_penalty)?,
            frequency_penalty: penalty("frequency_penalty", self.frequency_penalty)?,
            presence_penalty: penalty("presence_penalty", self.presence_penalty)?,
            logit_bias,
            bans: Vec::from_iter((!banned.is_empty()).then(|| Ban { ids: banned, ..Ban::default() })),
            seed: self.seed()?,
            ..Sampling::default()
        })
    }

    /// The temperature, on a route where 0 means greedy.
    fn temperature_or(&self, default: f32) -> Result<f32> {
        match self.temperature {
            Some(0.0) => Ok(0.0),
            given => Ok(factor("temperature", given)?.unwrap_or(default)),
        }
    }

    fn seed(&self) -> Result<u64> {
        let Some(seed) = self.fixed_seed() else { return Ok(fastrand::u64(..)) };
        let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
        bits.ok_or_else(|| ApiError::invalid("seed", "must be a 64-bit integer"))
    }

    /// Also gives the tokens that are banned. llama.cpp has a list of pairs, in which a text stands for each of its
    /// tokens, and `false` for a ban.
    fn logit_bias(&self, service: &Service) -> Result<(HashMap<u32, f32>, Vec<u32>)> {
        let vocabulary = service.model_vocabulary;
        let (mut biases, mut banned) = (HashMap::new(), Vec::new());
        let mut add = |id: u64, bias: &Value| {
            let id = u32::try_from(id).ok().filter(|&id| id < vocabulary)?;
            match bias {
                Value::Bool(false) => banned.push(id),
                _ => _ = biases.insert(id, bias.as_f64().filter(|bias| bias.abs() <= 100.0)? as f32),
            }
            Some(())
        };
        let read = match &self.logit_bias {
            None => Some(()),
            Some(Value::Object(given)) => given.iter().try_for_each(|(id, bias)| add(id.parse().ok()?, bias)),
            Some(Value::Array(pairs)) => pairs.iter().try_for_each(|pair| match &pair.as_array()?[..] {
                [Value::String(text), bias] if text.len() <= LONGEST_BIASED_TEXT => {
                    let ids = service.text.vocabulary.encode(text, false).ok()?;
                    ids.into_iter().try_for_each(|id| add(id.into(), bias))
                }
                [id, bias] => add(id.as_u64()?, bias),
                _ => None,
            }),
            Some(_) => None,
        };
        let complaint = || format!("must map token ids below {vocabulary} to numbers from -100 to 100");
        read.map(|()| (biases, banned)).ok_or_else(|| ApiError::invalid("logit_bias", complaint()))
    }
}

/// How many items the parameters of varying size hold. Each copy of a request takes memory for them.
pub fn item_count(sampling: &Sampling) -> usize {
    let bans = sampling.bans.iter().map(|ban| 4 + ban.ids.len() + ban.after.len());
    sampling.logit_bias.len() + bans.sum::<usize>() + sampling.allowed.len() / 8
}

fn factor(field: &str, value: Option<f64>) -> Result<Option<f32>> {
    match value {
        Some(value) if !FACTORS.contains(&value) => {
            Err(ApiError::invalid(field, "must be positive, from 1e-30 to 1e30"))
        }
        _ => Ok(value.map(|value| value as f32)),
    }
}

fn fraction(field: &str, value: Option<f64>) -> Result<Option<f32>> {
    match value {
        Some(value) if !(value > 0.0 && value <= 1.0) => {
            Err(ApiError::invalid(field, "must be above 0 and at most 1"))
        }
        _ => Ok(value.map(|value| value as f32)),
    }
}

fn penalty(field: &str, value: Option<f64>) -> Result<f32> {
    Ok(within(field, value, -2.0..=2.0)?.unwrap_or(0.0) as f32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use utoipa::PartialSchema;

    #[test]
    fn the_routes_read_exactly_the_parameters_that_openapi_describes() {
        let schema = json!(SamplingParams::schema());
        let described: Vec<_> =
            schema["properties"].as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(described, NAMES.split(' ').chain(["stop"]).collect::<Vec<_>>());
    }

    #[test]
    fn the_models_defaults_fill_only_what_a_request_leaves_out() {
        let defaults = [("top_k", 5.0), ("top_p", 0.5), ("min_p", 0.25)];
        let defaults = defaults.map(|(name, value)| (name.to_owned(), value)).into();
        let read = |body: Value| {
            let params =
                SamplingParams::from_openai(&body, &defaults).map_err(|error| error.message).unwrap();
            (params.top_k, params.top_p, params.min_p)
        };
        assert_eq!(read(json!({"top_p": null})), (Some(5), Some(0.5), Some(0.25)));
        assert_eq!(read(json!({"top_k": -1, "top_p": 0.75, "min_p": 0})), (None, Some(0.75), Some(0.0)));
    }
}
