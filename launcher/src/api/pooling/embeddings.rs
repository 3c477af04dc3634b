//! The body and the reply of `/v1/embeddings`.

use super::{
    Input, Render, Usage,
    inputs::{InputFields, Side, Tokenizer, check_count},
    normalize, token_ids,
};
use crate::{
    api::{
        Job, body,
        error::{ApiError, Result},
        openapi::Prompts,
        validate,
    },
    proto::control::Pooling,
    text::json_line,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

#[derive(ToSchema)]
#[schema(examples(json!({"input": "Cats eat fish."})))]
#[expect(dead_code, reason = "it is only described")]
pub struct EmbeddingRequest {
    /// The name of an adapter, if any
    model: Option<String>,
    /// Texts, or token ids
    input: Prompts,
    #[serde(flatten)]
    own: EmbeddingFields,
    #[serde(flatten)]
    inputs: InputFields,
}

#[derive(Deserialize, ToSchema)]
struct EmbeddingFields {
    encoding_format: Option<Encoding>,
    /// Keeps only so many first dimensions, before any normalizing. It suits models that were trained for that
    #[schema(minimum = 1)]
    dimensions: Option<i64>,
    /// By default, as the model's `modules.json` says
    normalize: Option<bool>,
    /// Chooses the model's prompt for queries or for documents, if it has one
    input_type: Option<InputType>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    Float,
    /// Of little-endian float32
    Base64,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum InputType {
    #[serde(alias = "search_query")]
    Query,
    #[serde(alias = "search_document", alias = "passage")]
    Document,
}

#[derive(Serialize, ToSchema)]
pub struct Embeddings {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    usage: Usage,
}

#[derive(Serialize, ToSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

pub fn read(job: &Job, pooling: &Pooling, body: &Value) -> Result<(Vec<Input>, Render)> {
    if pooling.reranks {
        return Err(ApiError::invalid("model", "is a reranker, which gives no embeddings: use /v1/rerank"));
    }
    let (fields, input_fields): (EmbeddingFields, InputFields) = (body::parse(body)?, body::parse(body)?);
    let width = i64::from(pooling.dimensions);
    let dimensions = validate::within("dimensions", fields.dimensions, 1..=width)?.unwrap_or(width) as usize;
    let side = fields.input_type.map(|kind| match kind {
        InputType::Query => Side::Query,
        InputType::Document => Side::Document,
    });
    let inputs = inputs(&Tokenizer::new(job, pooling, &input_fields)?, side, &body["input"])?;

    let (model, normalizes) = (job.model_id.clone(), fields.normalize.unwrap_or(pooling.normalizes));
    let embedding = move |(index, mut vector): (usize, Vec<f32>)| {
        vector.truncate(dimensions);
        if normalizes {
            normalize(&mut vector);
        }
        let embedding = match fields.encoding_format {
            Some(Encoding::Base64) => Vector::Base64(
                BASE64_STANDARD.encode(Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes))),
            ),
            _ => Vector::Floats(vector),
        };
        Embedding { object: "embedding", index, embedding }
    };
    let render = move |results: Vec<_>, usage| {
        let data = results.into_iter().enumerate().map(embedding).collect();
        json_line(&Embeddings { object: "list", data, model, usage })
    };
    Ok((inputs, Box::new(render)))
}

fn inputs(tokenizer: &Tokenizer, side: Option<Side>, given: &Value) -> Result<Vec<Input>> {
    let (job, prompt) = (tokenizer.job, tokenizer.prompt(side));
    let is_list = given.as_array().is_some_and(|items| !items.first().is_some_and(Value::is_number));
    let items = given.as_array().filter(|_| is_list).map_or(std::slice::from_ref(given), Vec::as_slice);
    check_count(job, "input", items.len())?;
    let field = |index: usize| if is_list { format!("input[{index}]") } else { "input".into() };
    if let Some(texts) = items.iter().map(Value::as_str).collect::<Option<Vec<_>>>() {
        return texts
            .iter()
            .enumerate()
            .map(|(index, text)| tokenizer.input(&field(index), prompt, text))
            .collect();
    }
    let lists: Vec<Vec<u32>> =
        items.iter().map(Vec::deserialize).collect::<Result<_, _>>().map_err(|_| {
            ApiError::invalid("input", "must be a string, a list of token ids, or a list of either")
        })?;
    let are_the_models = token_ids::are_the_models(job, &lists)?;
    if are_the_models && !prompt.is_empty() && (side.is_some() || tokenizer.asked_prompt.is_some()) {
        return Err(ApiError::invalid("input", "holds the model's own token ids, which take no prompt"));
    }
    let input = |(index, mut ids): (usize, Vec<u32>)| {
        if !are_the_models {
            return tokenizer.input(&field(index), prompt, &token_ids::openai_text(job, &ids)?);
        }
        let (start, closing) = job.text.vocabulary.frame();
        let kept = start.len().saturating_add(tokenizer.room(start.len() + closing.len())?);
        let own_end = ids.len() - closing.len();
        ids.drain(kept.min(own_end)..own_end);
        tokenizer.checked(&field(index), Input { ids, ..Input::default() })
    };
    lists.into_iter().enumerate().map(input).collect()
}
