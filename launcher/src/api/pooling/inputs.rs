//! Makes token ids of a text, as sentence-transformers does, but cuts none unless the request asks for that.

use super::Input;
use crate::{
    api::{
        Job,
        body::excerpt,
        error::{ApiError, Result},
        tokenizing::Wanted,
        validate,
    },
    proto::control::Pooling,
};
use serde::Deserialize;
use std::borrow::Cow;
use utoipa::ToSchema;

/// The names that models give their prompt for documents, in sentence-transformers' order.
const DOCUMENT_PROMPTS: [&str; 3] = ["document", "passage", "corpus"];

#[derive(Deserialize, ToSchema)]
pub struct InputFields {
    /// Cuts the end off an input that is too long. Without this it is refused
    truncate: Option<bool>,
    /// Cuts each input to so many tokens, or with -1 to as many as fit
    #[schema(minimum = -1)]
    truncate_prompt_tokens: Option<i64>,
    /// One of the prompts in the model's `config_sentence_transformers.json`, in place of its default prompt
    prompt_name: Option<String>,
    /// A prompt of your own, which goes in front of each input or of the query
    instruction: Option<String>,
}

pub struct Tokenizer<'a> {
    pub job: &'a Job,
    pooling: &'a Pooling,
    /// The length that inputs are cut to, if they may be.
    pub cut_to: Option<usize>,
    /// The prompt that the request asks for.
    pub asked_prompt: Option<&'a str>,
}

#[derive(Clone, Copy)]
pub enum Side {
    Query,
    Document,
}

impl<'a> Tokenizer<'a> {
    pub fn new(job: &'a Job, pooling: &'a Pooling, fields: &'a InputFields) -> Result<Self> {
        let longest = job.max_input_tokens;
        let cut_to = match fields.truncate_prompt_tokens {
            None => (fields.truncate == Some(true)).then_some(longest),
            Some(-1) => Some(longest),
            asked => validate::within("truncate_prompt_tokens", asked, 1..=longest as i64)?
                .map(|kept| kept as usize),
        };
        let asked_prompt = match (&fields.instruction, &fields.prompt_name) {
            (Some(_), Some(_)) => {
                return Err(ApiError::invalid("instruction", "cannot go with `prompt_name`"));
            }
            (None, Some(name)) => {
                Some(pooling.prompts.get(name).ok_or_else(|| unknown_prompt(pooling, name))?)
            }
            (instruction, None) => instruction.as_ref(),
        };
        Ok(Self { job, pooling, cut_to, asked_prompt: asked_prompt.map(String::as_str) })
    }

    /// The prompt that the request asks for, or else the model's for such a text, or else its default.
    pub fn prompt(&self, side: Option<Side>) -> &'a str {
        let names: &[&str] = match side {
            Some(Side::Query) => &["query"],
            Some(Side::Document) => &DOCUMENT_PROMPTS,
            None => &[],
        };
        self.asked_prompt.unwrap_or_else(|| self.model_prompt(names))
    }

    /// The prompt of documents that are held against a query, to which the request's own prompt belongs.
    pub fn document_prompt(&self) -> &'a str {
        self.model_prompt(&DOCUMENT_PROMPTS)
    }

    fn model_prompt(&self, names: &[&str]) -> &'a str {
        names.iter().find_map(|&name| self.pooling.prompts.get(name)).unwrap_or(&self.pooling.default_prompt)
    }

    /// A text's own tokens: all of them, or enough of the first where it may be cut.
    pub fn plain_ids(&self, field: &str, text: &str) -> Result<Vec<u32>> {
        let _copy = self.job.reserve(2 * text.len())?;
        let text = if self.pooling.lowers_case { text.to_lowercase().into() } else { Cow::from(text) };
        let wanted = self.cut_to.map_or(Wanted::Prompt, Wanted::First);
        let tokens = self.job.place(field, &text, false, wanted).map_err(with_advice)?;
        Ok(tokens.into_iter().map(|(id, _)| id).collect())
    }

    /// One text to embed, behind its prompt.
    pub fn input(&self, field: &str, prompt: &str, text: &str) -> Result<Input> {
        let _copy = self.job.reserve(prompt.len() + text.len())?;
        let mut own = self.plain_ids(field, &[prompt, text].concat())?;
        let (start, closing) = self.job.text.vocabulary.frame();
        own.truncate(self.room(start.len() + closing.len())?);
        let mut input = Input { ids: [start, &own, closing].concat(), ..Input::default() };
        if self.pooling.leaves_prompt_out && !prompt.is_empty() {
            input.pool_from = start.len() + self.plain_ids(field, prompt)?.len();
        }
        self.checked(field, input)
    }

    /// How many tokens the texts may keep beside these fixed ones.
    pub fn room(&self, fixed: usize) -> Result<usize> {
        let room =
            self.cut_to.map_or(Some(usize::MAX), |kept| kept.checked_sub(fixed).filter(|&room| room > 0));
        room.ok_or_else(|| {
            ApiError::invalid(
                "truncate_prompt_tokens",
                format!("must be above the {fixed} tokens that the model adds"),
            )
        })
    }

    pub fn checked(&self, field: &str, input: Input) -> Result<Input> {
        validate::prompt(self.job, field, &input.ids).map_err(with_advice)?;
        self.job.keep(size_of::<Input>() + size_of_val(&input.ids[..]))?;
        Ok(input)
    }
}

/// Refuses more inputs than one request may have.
pub fn check_count(job: &Job, field: &str, count: usize) -> Result<()> {
    let max = job.options.max_client_batch_size;
    match count {
        0 => Err(ApiError::invalid(field, "must not be empty")),
        _ if count > max => {
            let complaint = format!("holds {count} texts, and `--max-client-batch-size` is {max}");
            Err(ApiError::invalid(field, complaint).of_kind("batch size exceeded"))
        }
        _ => Ok(()),
    }
}

fn with_advice(mut error: ApiError) -> ApiError {
    if error.overflow.is_some() {
        error.message += ". Split it, or ask for its end to be cut off with `truncate`";
    }
    error
}

fn unknown_prompt(pooling: &Pooling, name: &str) -> ApiError {
    let mut names: Vec<_> = pooling.prompts.keys().map(String::as_str).collect();
    names.sort_unstable();
    let known = if names.is_empty() { "none".into() } else { names.join(", ") };
    ApiError::invalid("prompt_name", format!("is `{}`, and the model's prompts are: {known}", excerpt(name)))
}
