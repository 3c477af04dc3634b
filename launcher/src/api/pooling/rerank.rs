//! The body and the reply of `/v1/rerank`, in the shape that Cohere's and Jina's clients use.

use super::{
    Input, Render, Usage,
    inputs::{InputFields, Side, Tokenizer, check_count},
    normalize,
};
use crate::{
    api::{
        Job, body,
        error::{ApiError, Result},
        tokenizing::Wanted,
        validate,
    },
    proto::control::Pooling,
    text::{
        json_line,
        pair::{Frame, PairForm, PairTemplate, longest_first},
    },
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

/// A returned document is kept, escaped and written.
const DOCUMENT_COPIES: usize = 8;

#[derive(ToSchema)]
#[schema(examples(json!({"query": "What do cats eat?", "documents": ["Cats eat fish.", "It rains."]})))]
#[expect(dead_code, reason = "it is only described")]
pub struct RerankRequest {
    /// The name of an adapter, if any
    model: Option<String>,
    #[serde(flatten)]
    own: RerankFields,
    #[serde(flatten)]
    inputs: InputFields,
}

#[derive(Deserialize, ToSchema)]
struct RerankFields {
    query: String,
    documents: Vec<GivenDocument>,
    /// Gives only so many results. By default, or with 0, it gives all
    #[schema(minimum = 0)]
    top_n: Option<i64>,
    /// Whether each result repeats its document. By default it does
    return_documents: Option<bool>,
    /// Leaves out the model's sigmoid, if it has one
    raw_scores: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or an object with a `text`")]
enum GivenDocument {
    Text(String),
    Object(Document),
}

#[derive(Deserialize, Serialize, ToSchema)]
struct Document {
    text: String,
}

#[derive(Serialize, ToSchema)]
pub struct Ranking {
    id: String,
    model: String,
    results: Vec<Ranked>,
    usage: Usage,
}

#[derive(Serialize, ToSchema)]
struct Ranked {
    index: usize,
    /// A reranker's score, or the cosine of an embedding model's two embeddings
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

pub fn read(job: &Job, pooling: &Pooling, body: &Value) -> Result<(Vec<Input>, Render)> {
    let (fields, input_fields): (RerankFields, InputFields) = (body::parse(body)?, body::parse(body)?);
    check_count(job, "documents", fields.documents.len())?;
    let top_n = validate::within("top_n", fields.top_n, 0..=i32::MAX.into())?.filter(|&count| count > 0);
    let mut documents: Vec<_> = (fields.documents.into_iter())
        .map(|(GivenDocument::Text(text) | GivenDocument::Object(Document { text }))| text)
        .collect();
    let inputs = inputs(&Tokenizer::new(job, pooling, &input_fields)?, &fields.query, &documents)?;
    if fields.return_documents == Some(false) {
        documents.clear();
    }
    job.keep(documents.iter().map(|text| DOCUMENT_COPIES * text.len()).sum())?;

    let (model, reranks) = (job.model_id.clone(), pooling.reranks);
    let takes_sigmoid = pooling.takes_sigmoid && fields.raw_scores != Some(true);
    let render = move |results: Vec<Vec<f32>>, usage| {
        let score =
            |result: Vec<f32>| if takes_sigmoid { 1.0 / (1.0 + (-result[0]).exp()) } else { result[0] };
        let scores = if reranks { results.into_iter().map(score).collect() } else { cosines(results) };
        let mut documents = documents.into_iter().map(|text| Document { text });
        let ranked = |(index, relevance_score)| Ranked { index, relevance_score, document: documents.next() };
        let mut results: Vec<_> = scores.into_iter().enumerate().map(ranked).collect();
        results.sort_by(|one, other| other.relevance_score.total_cmp(&one.relevance_score));
        results.truncate(top_n.map_or(usize::MAX, |count| count as usize));
        json_line(&Ranking { id: format!("rerank-{:032x}", fastrand::u128(..)), model, results, usage })
    };
    Ok((inputs, Box::new(render)))
}

/// A reranker gets a pair for each document. An embedding model gets the query, and then each document.
fn inputs(tokenizer: &Tokenizer, query: &str, documents: &[String]) -> Result<Vec<Input>> {
    let prompt = tokenizer.prompt(Some(Side::Query));
    let documents = documents.iter().enumerate().map(|(index, text)| (format!("documents[{index}]"), text));
    match &tokenizer.job.text.pair_form {
        Some(PairForm::Framed(frame)) => {
            let query = tokenizer.plain_ids("query", &[prompt, query].concat())?;
            documents.map(|(field, text)| framed(tokenizer, frame, &query, &field, text)).collect()
        }
        Some(PairForm::Templated(template)) => documents
            .map(|(field, text)| templated(tokenizer, template, &field, [prompt, query, text]))
            .collect(),
        None => {
            let documents =
                documents.map(|(field, text)| tokenizer.input(&field, tokenizer.document_prompt(), text));
            [tokenizer.input("query", prompt, query)].into_iter().chain(documents).collect()
        }
    }
}

fn framed(tokenizer: &Tokenizer, frame: &Frame, query: &[u32], field: &str, text: &str) -> Result<Input> {
    let document = tokenizer.plain_ids(field, text)?;
    let (of_query, of_document) = longest_first(query.len(), document.len(), tokenizer.room(frame.tokens())?);
    let (ids, second_from) = frame.join(&query[..of_query], &document[..of_document]);
    tokenizer.checked(field, Input { ids, second_from, ..Input::default() })
}

/// Only the two texts are ever cut, since the end of the prompt is what asks for the answer.
fn templated(tokenizer: &Tokenizer, template: &PairTemplate, field: &str, texts: [&str; 3]) -> Result<Input> {
    let (job, [instruction, mut query, mut document]) = (tokenizer.job, texts);
    let _copies = job.reserve(job.size.rendering)?;
    let ids = |query: &str, document: &str, wanted| {
        let prompt = template.render(instruction, query, document).map_err(|cause| {
            ApiError::invalid(field, format!("is refused by the chat template: {}", body::excerpt(&cause)))
        })?;
        let tokens = job.tokenize(field, &prompt.text, wanted, |span| template.encode(&prompt.part(span)))?;
        Ok::<Vec<_>, ApiError>(tokens.into_iter().map(|(id, _)| id).collect())
    };
    let Some(cut_to) = tokenizer.cut_to else {
        return tokenizer
            .checked(field, Input { ids: ids(query, document, Wanted::Prompt)?, ..Input::default() });
    };
    let mut room = tokenizer.room(ids("", "", Wanted::All)?.len())?;
    loop {
        let [in_query, in_document] =
            [query, document].map(|text| job.place(field, text, false, Wanted::First(cut_to)));
        let (in_query, in_document) = (in_query?, in_document?);
        let (of_query, of_document) = longest_first(in_query.len(), in_document.len(), room);
        query = &query[..in_query.get(of_query).map_or(query.len(), |(_, span)| span.start)];
        document = &document[..in_document.get(of_document).map_or(document.len(), |(_, span)| span.start)];
        let ids = ids(query, document, Wanted::All)?;
        // A text may have more tokens inside the prompt than by itself.
        match ids.len().saturating_sub(cut_to) {
            excess if excess == 0 || room == 0 => {
                return tokenizer.checked(field, Input { ids, ..Input::default() });
            }
            excess => room = (of_query + of_document).saturating_sub(excess),
        }
    }
}

/// The first embedding is the query's.
fn cosines(mut embeddings: Vec<Vec<f32>>) -> Vec<f32> {
    embeddings.iter_mut().for_each(|embedding| normalize(embedding));
    let with_query =
        |document: &Vec<f32>| document.iter().zip(&embeddings[0]).map(|(one, other)| one * other).sum();
    embeddings[1..].iter().map(with_query).collect()
}
