//! Sees that no field of a request is passed over in silence: each is honoured, refused by name, or logged.
//!
//! This runs on the client's own body, before its route reads it. A route therefore reads only its own
//! name for a setting, and refuses no field that it does not read.

mod table;

use super::{
    body::excerpt,
    error::{ApiError, Result},
};
use serde_json::{Value, json};
use std::{
    collections::{HashMap, HashSet},
    sync::{LazyLock, Mutex, PoisonError},
};
pub use table::{BATCH_LINE, CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RERANK, RESPONSES, Routes, TGI};
use tracing::warn;

/// So many names of unknown fields are remembered and logged.
const MAX_LOGGED: usize = 256;
/// The members of a TGI body that do not belong in its `parameters`.
const TGI_ENVELOPE: [&str; 5] = ["model", "inputs", "parameters", "stream", "cache_salt"];

#[derive(Clone, Copy)]
enum Rule {
    /// The route reads it, with all that it holds.
    Read,
    /// An object whose members have rules of their own.
    Object,
    /// Another name for the field with this path.
    Alias(&'static str),
    /// An alias whose value this function converts. It gives null for one that asks for nothing.
    Converted(&'static str, fn(&Value) -> Value),
    /// The `value` of a `response_format` of this type.
    Format(&'static str),
    /// It cannot change the output.
    Inert,
    /// It has no effect, which the log says once.
    Logged,
    /// Refused, unless it has one of these values, which are written as JSON.
    Neutral(&'static [&'static str]),
    /// Refused, with this advice.
    Advice(&'static str),
    /// Refused, unless this holds for the value and the object around it. The text goes on from "except".
    Unless(fn(&Value, &Value) -> bool, &'static str),
}

static RULES: LazyLock<HashMap<&str, Vec<(Routes, Rule)>>> = LazyLock::new(|| {
    let mut rules = HashMap::<_, Vec<_>>::new();
    for &(routes, paths, rule) in table::FIELDS {
        paths.split(' ').for_each(|path| rules.entry(path).or_default().push((routes, rule)));
    }
    rules
});

fn rule(route: Routes, path: &str) -> Rule {
    let Some(rules) = RULES.get(path) else { return Rule::Logged };
    let own = rules.iter().find(|(routes, _)| routes & route != 0);
    own.map_or(Rule::Neutral(&[]), |&(_, rule)| rule)
}

/// Whether some route has a field, or a member of one, by this name.
pub fn is_name(name: &str) -> bool {
    RULES.keys().any(|path| path.split('.').any(|own| own == name))
}

/// The route whose fields a body that was sent to this path has.
pub fn route_of(path: &str, body: &Value) -> Routes {
    match path {
        "/v1/completions" => COMPLETIONS,
        "/v1/chat/completions" | "/chat_tokenize" => CHAT,
        "/v1/responses" => RESPONSES,
        "/v1/messages" | "/v1/messages/count_tokens" => MESSAGES,
        "/v1/embeddings" => EMBEDDINGS,
        "/v1/rerank" | "/v2/rerank" | "/rerank" => RERANK,
        "/v1/load_lora_adapter" | "/v1/unload_lora_adapter" => table::ADAPTERS,
        "/invocations" if body.get("inputs").is_none() => chat_or_completions(body),
        _ => TGI,
    }
}

pub fn chat_or_completions(body: &Value) -> Routes {
    if body["messages"].is_null() { COMPLETIONS } else { CHAT }
}

/// Refuses what the route cannot honour, and copies each alias's value to the field that the route reads.
pub fn check(route: Routes, body: &mut Value) -> Result<Renaming> {
    let mut aliases = Vec::new();
    check_members(route, body, "", &mut aliases)?;
    if route == TGI {
        check_members(route, &body["parameters"], "", &mut aliases)?;
    }
    let renaming = Renaming(aliases.iter().map(|alias| (alias.target.clone(), alias.path.clone())).collect());
    if route == TGI {
        let is_setting =
            |name| matches!(rule(TGI, name), Rule::Read | Rule::Object) && !TGI_ENVELOPE.contains(&name);
        let beside = body
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, value)| is_setting(name) && !value.is_null());
        aliases.splice(..0, beside.map(|(name, value)| Alias::new(name, name, value.clone())));
        aliases.iter_mut().for_each(|alias| alias.target.insert_str(0, "parameters."));
    }
    aliases.into_iter().try_for_each(|alias| alias.copy_into(body))?;
    Ok(renaming)
}

/// Each pair is a field that a route reads, and the alias that the client gave it by.
#[derive(Default)]
pub struct Renaming(Vec<(String, String)>);

impl Renaming {
    /// The route's error, with the client's own names.
    pub fn apply(&self, error: ApiError) -> ApiError {
        self.0.iter().fold(error, |error, (field, alias)| error.renamed(&[(field, alias)]))
    }
}

fn check_members(route: Routes, object: &Value, prefix: &str, aliases: &mut Vec<Alias>) -> Result<()> {
    for (name, value) in object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        let path = format!("{prefix}{}", excerpt(name));
        // A name with a dot in it would pass for a member of another field.
        let rule = if name.contains('.') { Rule::Logged } else { rule(route, &path) };
        let ending = match rule {
            Rule::Read | Rule::Inert => continue,
            Rule::Logged => {
                log_once(path);
                continue;
            }
            Rule::Object if value.is_object() => {
                check_members(route, value, &format!("{path}."), aliases)?;
                continue;
            }
            Rule::Object => return Err(ApiError::invalid(&path, "must be an object")),
            // An empty schema asks for any JSON.
            Rule::Format(kind) if !is_empty(value) || value.is_object() => {
                aliases.push(Alias::new(&path, "response_format", json!({"type": kind, "value": value})));
                continue;
            }
            _ if is_empty(value) => continue,
            Rule::Format(_) => continue,
            Rule::Converted(target, convert) => {
                let converted = Some(convert(value)).filter(|value| !value.is_null());
                aliases.extend(converted.map(|value| Alias::new(&path, target, value)));
                continue;
            }
            Rule::Alias(target) => {
                aliases.push(Alias::new(&path, target, value.clone()));
                continue;
            }
            Rule::Neutral(neutral) if neutral.iter().any(|json| equals(value, json)) => continue,
            Rule::Neutral([]) => String::new(),
            Rule::Neutral(neutral) => format!(", except as {}", neutral.join(" or ")),
            Rule::Advice(advice) => format!(": {advice}"),
            Rule::Unless(holds, _) if holds(value, object) => continue,
            Rule::Unless(_, exception) => format!(", except {exception}"),
        };
        let is_read_elsewhere =
            RULES[&*path].iter().any(|(_, rule)| matches!(rule, Rule::Read | Rule::Object));
        let place = if is_read_elsewhere { " on this route" } else { "" };
        let error = ApiError::invalid(&path, format!("is not supported{place}{ending}"));
        // TGI has an `error_type` for this one.
        return Err(if path == "suffix" { error.of_kind("suffix not supported") } else { error });
    }
    Ok(())
}

struct Alias {
    path: String,
    target: String,
    value: Value,
}

impl Alias {
    fn new(path: &str, target: &str, value: Value) -> Self {
        Self { path: path.into(), target: target.into(), value }
    }

    fn copy_into(self, body: &mut Value) -> Result<()> {
        let (Self { path, target, value }, mut place) = (self, body);
        for name in target.split('.') {
            if !(place.is_object() || place.is_null()) {
                return Err(ApiError::invalid(
                    &path,
                    format!("stands for `{target}`, which is in no object"),
                ));
            }
            place = &mut place[name];
        }
        if !is_empty(place) && *place != value && *place != json!({"type": "text"}) {
            return Err(ApiError::invalid(&path, format!("and `{target}` are one setting, and differ")));
        }
        *place = value;
        Ok(())
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

fn equals(value: &Value, json: &str) -> bool {
    let neutral: Value = json.parse().expect("neutral values are JSON");
    *value == neutral || value.as_f64().is_some_and(|number| Some(number) == neutral.as_f64())
}

/// The name is the client's text, so it is logged with escapes. The value never is.
pub fn log_once(path: String) {
    static LOGGED: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);
    let mut logged = LOGGED.lock().unwrap_or_else(PoisonError::into_inner);
    if logged.len() < MAX_LOGGED && !logged.contains(&path) {
        warn!("A request has the field `{}`, which has no effect here", path.escape_debug());
        logged.insert(path);
        if logged.len() == MAX_LOGGED {
            warn!("Requests have had {MAX_LOGGED} fields without effect, and no more will be logged");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checked(route: Routes, mut body: Value) -> Result<Value, String> {
        check(route, &mut body).map(|_| body).map_err(|error| error.message)
    }

    #[test]
    fn every_alias_names_a_field_that_its_route_reads_and_every_neutral_value_passes() {
        for route in [COMPLETIONS, CHAT, RESPONSES, MESSAGES, TGI, EMBEDDINGS, RERANK] {
            for &path in RULES.keys() {
                match rule(route, path) {
                    Rule::Alias(target) | Rule::Converted(target, _) => {
                        let outer = target.split('.').next().unwrap();
                        let is_read = |path| matches!(rule(route, path), Rule::Read);
                        assert!(
                            is_read(target) || is_read(outer) || target == "response_format",
                            "{path} on {route}"
                        );
                    }
                    Rule::Neutral(neutral) if !path.contains('.') => {
                        for value in neutral.iter().chain(&["null", "[]"]) {
                            checked(route, json!({path: value.parse::<Value>().unwrap()})).unwrap();
                        }
                        assert!(checked(route, json!({path: 7})).unwrap_err().contains(&format!("`{path}`")));
                    }
                    _ => {}
                }
            }
        }
    }

    #[test]
    fn an_alias_may_repeat_its_field_but_not_contradict_it() {
        assert_eq!(
            checked(CHAT, json!({"stop": [], "stop_sequences": ["a"]})).unwrap()["stop"],
            json!(["a"])
        );
        assert!(checked(COMPLETIONS, json!({"max_tokens": 2, "max_completion_tokens": 2})).is_ok());
        assert!(checked(COMPLETIONS, json!({"n_predict": -1})).unwrap()["max_tokens"].is_null());
        for body in [json!({"max_tokens": 2, "n_predict": 3}), json!({"regex": "a", "json_schema": {}})] {
            assert!(checked(CHAT, body).unwrap_err().contains("are one setting"));
        }
        assert!(checked(CHAT, json!({"enable_thinking": false, "chat_template_kwargs": 1})).is_err());
    }

    #[test]
    fn anthropics_thinking_is_understood_on_chat() {
        let body = checked(CHAT, json!({"thinking": {"type": "enabled", "budget_tokens": 9}})).unwrap();
        assert_eq!(body["chat_template_kwargs"], json!({"enable_thinking": true}));
        assert_eq!(body["thinking_token_budget"], 9);
        let body = checked(CHAT, json!({"thinking": {"type": "disabled"}})).unwrap();
        assert_eq!(body["chat_template_kwargs"], json!({"enable_thinking": false}));
    }

    #[test]
    fn a_setting_beside_tgis_parameters_joins_them() {
        let body = json!({"inputs": "a", "model": "m", "top_k": 2, "parameters": {"max_tokens": 3}});
        let parameters = json!({"max_tokens": 3, "max_new_tokens": 3, "top_k": 2});
        assert_eq!(checked(TGI, body).unwrap()["parameters"], parameters);
        // Without `parameters` TGI samples, so nothing needless may make them.
        assert!(checked(TGI, json!({"inputs": "a", "model": "m"})).unwrap()["parameters"].is_null());
    }
}
