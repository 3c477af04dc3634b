//! Reads `tools` and `tool_choice`.

use crate::{
    api::{
        Service,
        body::{self, excerpt},
        error::{ApiError, Result},
        structure::{self, Constraint},
    },
    text::{
        Grammar, Vocabulary,
        thinking::Thinking,
        tools::{CallParser, Function, Rules, Style},
    },
};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

const MOST_TOOLS: usize = 512;

#[derive(Deserialize)]
struct Offered {
    tools: Vec<Tool>,
}

#[derive(Deserialize)]
struct Tool {
    #[serde(rename = "type")]
    _kind: Option<Kind>,
    function: FunctionFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Function,
}

#[derive(Deserialize, ToSchema)]
pub struct FunctionFields {
    #[schema(min_length = 1)]
    name: String,
    #[expect(dead_code, reason = "only the chat template reads it")]
    description: Option<String>,
    /// A JSON Schema of the arguments
    #[serde(alias = "arguments")]
    #[schema(value_type = Option<Object>)]
    parameters: Option<Map<String, Value>>,
    /// Refuses a schema that cannot be enforced in full
    strict: Option<bool>,
}

pub struct Tools {
    /// As the chat template gets them.
    pub shown: Vec<Value>,
    rules: Rules,
}

fn refuse(field: &str, complaint: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(field, complaint).of_kind("tool_error")
}

fn unenforceable(cause: String) -> ApiError {
    ApiError::invalid("tools", format!("cannot be enforced: {cause}"))
}

impl Tools {
    /// `None` if nothing may be called.
    pub fn read(
        service: &Service,
        offered: Vec<Value>,
        choice: Option<Value>,
        several: bool,
        own_style: Option<Style>,
    ) -> Result<Option<Self>> {
        let choice = choice.unwrap_or_else(|| "auto".into());
        let (must_call, named) = match choice.as_str() {
            Some("none") => return Ok(None),
            Some("auto") if offered.is_empty() => return Ok(None),
            Some("auto") => (false, None),
            Some("required") => (true, None),
            // TGI also takes a bare name.
            name => {
                let forms = r#"must be "auto", "none", "required" or {"function": {"name": ...}}"#;
                (
                    true,
                    Some(
                        name.or(choice["function"]["name"].as_str())
                            .ok_or_else(|| refuse("tool_choice", forms))?,
                    ),
                )
            }
        };
        if offered.len() > MOST_TOOLS {
            return Err(refuse(
                "tools",
                format!("may hold {MOST_TOOLS} functions, and holds {}", offered.len()),
            ));
        }
        let offered = json!({"tools": offered});
        structure::check_allowed(service, "tools", offered["tools"].to_string().len())?;
        let mut functions = functions(body::parse::<Offered>(&offered)?.tools)?;
        let each = offered["tools"].as_array().into_iter().flatten().zip(&functions);
        let shown = each.map(|(tool, function)| shown(tool, function)).collect();
        functions.retain(|function| named.is_none_or(|name| name == function.name));
        if functions.is_empty() {
            let wanted = named.map_or("a call".into(), |name| format!("`{}`", excerpt(name)));
            return Err(refuse(
                "tool_choice",
                format!("asks for {wanted}, but `tools` has no such function"),
            ));
        }
        let (style, several) = (own_style.unwrap_or(Style::Hermes), several && named.is_none());
        Ok(Some(Self { shown, rules: Rules { style, functions, must_call, several, answer: None } }))
    }

    pub fn style(&self) -> Style {
        self.rules.style
    }

    pub fn parser(&self) -> Result<CallParser> {
        self.rules.parser().map_err(unenforceable)
    }

    /// `format` is that of an answer that calls nothing.
    pub fn constraint(
        mut self,
        vocabulary: &Vocabulary,
        format: Option<Constraint>,
        thinking: Option<Thinking>,
    ) -> Result<Constraint> {
        let field = if format.is_some() { "tools` or `response_format" } else { "tools" };
        self.rules.answer = match format.map(|format| format.grammar) {
            None => None,
            Some(Grammar::Json(schema)) => Some(schema),
            Some(_) => return Err(refuse("response_format", "must be JSON to go with `tools`")),
        };
        Ok(Constraint {
            field,
            grammar: self.rules.grammar(vocabulary, thinking).map_err(unenforceable)?,
            schema: self.rules.answer,
        })
    }
}

fn functions(tools: Vec<Tool>) -> Result<Vec<Function>> {
    let mut functions: Vec<Function> = Vec::new();
    for (index, Tool { function, .. }) in tools.into_iter().enumerate() {
        let FunctionFields { name, parameters, strict, .. } = function;
        if name.is_empty() || functions.iter().any(|earlier| earlier.name == name) {
            return Err(refuse(
                &format!("tools[{index}].function.name"),
                "must be a name that no other tool has",
            ));
        }
        let none = || json!({"type": "object", "properties": {}});
        let parameters = parameters.filter(|schema| !schema.is_empty()).map_or_else(none, Value::Object);
        functions.push(Function { name, parameters, strict: strict == Some(true) });
    }
    Ok(functions)
}

/// The tool as it was sent, with the keys that templates count on and without the nulls that some clients add.
fn shown(tool: &Value, function: &Function) -> Value {
    let mut described = tool["function"].as_object().cloned().unwrap_or_default();
    described.retain(|key, value| !value.is_null() && key != "arguments");
    described.entry("parameters").or_insert_with(|| function.parameters.clone());
    json!({"type": "function", "function": described})
}
