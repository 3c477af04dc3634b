//! Reads what an answer must look like, in TGI's words or OpenAI's, and compiles it before admission.

use super::{
    Accepted, Service,
    body::excerpt,
    error::{ApiError, Result},
};
use crate::{
    grammars::{Compiled, Stop, json_bytes},
    share::Shortage,
    text::{
        schema::Source,
        specification::{AnswerFormat, Flaw, Specification},
    },
};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use utoipa::ToSchema;

/// TGI's `grammar`, or OpenAI's `response_format`.
#[derive(Deserialize, ToSchema)]
pub struct Structure {
    /// `text`, `regex`, `choice`, `grammar`, `json`, `json_object` or `json_schema`
    #[schema(pattern = "^(text|regex|choice|grammar|json|json_object|json_schema)$")]
    r#type: String,
    /// As in TGI: a regular expression, a JSON Schema, or `{"schema": ...}` for `json_schema`. A `choice` has a list
    /// of strings, and a `grammar` is in GBNF
    value: Option<Value>,
    /// As in OpenAI's API
    json_schema: Option<NamedSchema>,
}

#[derive(Deserialize, ToSchema)]
struct NamedSchema {
    schema: Option<Value>,
}

/// What a reply is held to, and the fields to blame if that cannot be enforced.
pub struct Constraint {
    pub field: &'static str,
    /// The field with the answer's format, if there is one.
    pub format_field: &'static str,
    pub specification: Specification,
}

impl Structure {
    pub fn constraint(self, service: &Service, field: &'static str) -> Result<Option<Constraint>> {
        let any_object = || json!({"type": "object"});
        let schema = match (self.r#type.as_str(), self.value) {
            ("text", _) => return Ok(None),
            ("regex", Some(Value::String(pattern))) => return regex(service, field, pattern).map(Some),
            ("regex", _) => {
                return Err(ApiError::invalid(field, "needs a regular expression as its `value`"));
            }
            ("choice", choices) => return regex(service, field, one_of(field, choices)?).map(Some),
            ("grammar", Some(Value::String(grammar))) => {
                check_allowed(service, field, grammar.len())?;
                return Ok(Some(Constraint::of_format(field, AnswerFormat::Gbnf(grammar))));
            }
            ("grammar", _) => return Err(ApiError::invalid(field, "needs a grammar in GBNF, as a string")),
            ("json", None) => json!({}),
            ("json_object", None) => any_object(),
            ("json" | "json_object", Some(schema)) => schema,
            ("json_schema", Some(mut named)) if named.get("schema").is_some() => named["schema"].take(),
            ("json_schema", _) => match self.json_schema {
                Some(named) => named.schema.unwrap_or_else(any_object),
                None => return Err(ApiError::invalid(field, r#"needs a `json_schema`: {"schema": ...}"#)),
            },
            (other, _) => {
                let known = "text, regex, choice, grammar, json, json_object and json_schema";
                return Err(ApiError::invalid(
                    field,
                    format!("has the type `{}`; there are {known}", excerpt(other)),
                ));
            }
        };
        json_schema(service, field, schema).map(Some)
    }
}

/// The regular expression for one of these strings.
fn one_of(field: &str, choices: Option<Value>) -> Result<String> {
    let choices =
        choices.and_then(|choices| Vec::<String>::deserialize(choices).ok()).filter(|all| !all.is_empty());
    let choices =
        choices.ok_or_else(|| ApiError::invalid(field, "needs a list of strings to choose from"))?;
    Ok(Vec::from_iter(choices.iter().map(|choice| regex::escape(choice))).join("|"))
}

pub fn regex(service: &Service, field: &'static str, pattern: String) -> Result<Constraint> {
    check_allowed(service, field, pattern.len())?;
    Ok(Constraint::of_format(field, AnswerFormat::Regex(pattern)))
}

/// The schema may also be given as its text, which is not parsed here.
pub fn json_schema(service: &Service, field: &'static str, given: Value) -> Result<Constraint> {
    check_allowed(service, field, given.as_str().map_or_else(|| json_bytes(&given), str::len))?;
    let text = match given {
        Value::String(text) => text,
        schema => schema.to_string(),
    };
    let text = if text.trim() == "true" { "{}".into() } else { text };
    let schema = RawValue::from_string(text)
        .map_err(|error| ApiError::invalid(field, format!("is not valid JSON: {error}")))?;
    if !schema.get().starts_with('{') {
        return Err(ApiError::invalid(field, "must hold a JSON Schema, which is an object"));
    }
    Ok(Constraint::of_format(field, AnswerFormat::Json(Source::of_text(schema))))
}

pub fn check_allowed(service: &Service, field: &str, bytes: usize) -> Result<()> {
    let max_bytes = service.options.max_grammar_bytes;
    if !service.options.grammars {
        Err(ApiError::invalid(field, "needs a grammar, and the server has `--disable-grammar-support`"))
    } else if bytes > max_bytes {
        Err(ApiError::invalid(field, format!("has {bytes} bytes, and `--max-grammar-bytes` is {max_bytes}")))
    } else {
        Ok(())
    }
}

impl Constraint {
    fn of_format(field: &'static str, format: AnswerFormat) -> Self {
        Self {
            field,
            format_field: field,
            specification: Specification { answer: Some(format), reply: None },
        }
    }

    /// Whether an answer that calls nothing has a schema to fit.
    pub fn has_schema(&self) -> bool {
        self.specification.source(None).is_some()
    }

    pub(super) async fn compile(self, accepted: &Accepted, answers: usize) -> Result<Compiled> {
        let Self { field, format_field, specification } = self;
        let compiled = accepted.service.grammars.compile(&accepted.account, specification, answers).await;
        compiled.map_err(|stop| {
            let field = match stop {
                Stop::Shortage(crowded @ Shortage::Crowded) => return crowded.into(),
                Stop::Unavailable(cause) => return ApiError::unavailable(cause),
                Stop::Flaw(Flaw::InAnswerFormat(_)) => format_field,
                Stop::Flaw(Flaw::InTools(_)) => "tools",
                _ => field,
            };
            ApiError::invalid(field, format!("cannot be enforced: {stop}"))
        })
    }
}
