//! Reads what an answer must look like, in TGI's words or OpenAI's, and compiles it before admission.

use super::{
    Service,
    body::excerpt,
    error::{ApiError, Result},
};
use crate::text::{Grammar, Guide, Schema};
use serde::Deserialize;
use serde_json::{Value, json};
use std::sync::Arc;
use utoipa::ToSchema;

/// TGI's `grammar`, or OpenAI's `response_format`.
#[derive(Deserialize, ToSchema)]
pub struct Structure {
    /// `text`, `regex`, `json`, `json_object` or `json_schema`
    #[schema(pattern = "^(text|regex|json|json_object|json_schema)$")]
    r#type: String,
    /// As in TGI: a regular expression, a JSON Schema, or `{"schema": ...}` for `json_schema`
    value: Option<Value>,
    /// As in OpenAI's API
    json_schema: Option<NamedSchema>,
}

#[derive(Deserialize, ToSchema)]
struct NamedSchema {
    schema: Option<Value>,
}

/// A grammar, and the field to blame if it does not compile.
pub struct Constraint {
    pub field: &'static str,
    pub grammar: Grammar,
    /// That of a JSON format, which the finished answer must fit.
    pub schema: Option<Arc<Schema>>,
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
            ("json", None) => json!({}),
            ("json_object", None) => any_object(),
            ("json" | "json_object", Some(schema)) => schema,
            ("json_schema", Some(mut named)) if named.get("schema").is_some() => named["schema"].take(),
            ("json_schema", _) => match self.json_schema {
                Some(named) => named.schema.unwrap_or_else(any_object),
                None => return Err(ApiError::invalid(field, r#"needs a `json_schema`: {"schema": ...}"#)),
            },
            (other, _) => {
                let known = "text, regex, json, json_object and json_schema";
                return Err(ApiError::invalid(
                    field,
                    format!("has the type `{}`; there are {known}", excerpt(other)),
                ));
            }
        };
        json_schema(service, field, schema).map(Some)
    }
}

pub fn regex(service: &Service, field: &'static str, pattern: String) -> Result<Constraint> {
    check_allowed(service, field, pattern.len())?;
    Ok(Constraint { field, grammar: Grammar::Regex(pattern), schema: None })
}

/// The schema may also be given as its text.
pub fn json_schema(service: &Service, field: &'static str, given: Value) -> Result<Constraint> {
    let schema = match given {
        Value::String(text) => {
            text.parse().map_err(|error| ApiError::invalid(field, format!("is not valid JSON: {error}")))?
        }
        schema => schema,
    };
    let schema = if schema == true { json!({}) } else { schema };
    if !schema.is_object() {
        return Err(ApiError::invalid(field, "must hold a JSON Schema, which is an object"));
    }
    check_allowed(service, field, schema.to_string().len())?;
    let schema = Arc::new(Schema::new(&schema, true).map_err(|cause| unenforceable(field, &cause))?);
    Ok(Constraint { field, grammar: Grammar::Json(schema.clone()), schema: Some(schema) })
}

pub fn unenforceable(field: &str, cause: &str) -> ApiError {
    ApiError::invalid(field, format!("cannot be enforced: {cause}"))
}

pub fn check_allowed(service: &Service, field: &str, bytes: usize) -> Result<()> {
    let most = service.options.max_grammar_bytes;
    if !service.options.grammars {
        Err(ApiError::invalid(field, "needs a grammar, and the server has `--disable-grammar-support`"))
    } else if bytes > most {
        Err(ApiError::invalid(field, format!("has {bytes} bytes, and `--max-grammar-bytes` is {most}")))
    } else {
        Ok(())
    }
}

impl Constraint {
    /// One guide for each of `count` answers.
    pub async fn compile(self, service: &Arc<Service>, count: usize) -> Result<Vec<Guide>> {
        let Self { field, grammar, .. } = self;
        let refuse = move |cause: String| unenforceable(field, &cause);
        let (queue, service) = (service.workers.for_body(grammar.bytes()), service.clone());
        queue.run(move || Ok(vec![service.text.grammars.compile(grammar).map_err(refuse)?; count])).await?
    }
}
