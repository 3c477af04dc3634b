//! Compiles a JSON Schema to Lark rules, and checks a finished value against it.
//!
//! A schema passes through these stages:
//!
//! 1. [`dialect`] rewrites any draft into one, and refuses or drops what is malformed.
//! 2. [`nodes`] reads that as a Boolean formula, and [`expand`] multiplies it out into [`forms`].
//! 3. [`settle`] closes objects and removes choices that could not be completed.
//! 4. [`rules`] writes the forms in a [`Notation`].
//!
//! What the rules cannot express they allow, and the [`validator`] has the last word.

mod any_order;
mod decimal;
mod dialect;
mod expand;
mod formats;
mod forms;
mod nodes;
mod numbers;
mod pattern;
mod regex;
mod rules;
mod settle;
mod spelling;
#[cfg(test)]
mod tests;
mod validator;

use super::lark::Lark;
use expand::Expander;
use forms::Forms;
pub use forms::Types;
use nodes::{ANY, Id, NEVER, Node, Nodes};
use regex::{Automaton, Regex};
use rules::Writer;
use serde_json::{Value, json};
use settle::Settled;
use std::sync::OnceLock;

/// The work that a schema may cost, in steps such as copying one key. Past it, the rules allow any value.
const BASE_WORK: usize = 20_000;
const WORK_PER_BYTE: usize = 40;
/// Where the whole value stands among the settled ones.
const ROOT: Id = Id::MAX;

/// How a value is written.
#[derive(Clone, PartialEq, Eq, Debug)]
pub enum Notation {
    Json,
    /// As in a Python call, or as JSON. A string stands in single or double quotes, has JSON's escapes with
    /// `\'` and `\xNN`, and may hold raw line ends and tabs.
    Python,
    /// A string stands unescaped between two of these markers, and a key is bare or such a string. The only
    /// white space is an optional space after `,` and `:`. Python's `None`, `True` and `False` are allowed too.
    Fenced(String),
}

/// How a call's arguments are written one by one.
pub struct ArgumentLayout<'a> {
    pub notation: &'a Notation,
    /// An expression, which may be empty.
    pub separator: &'a str,
    /// An expression for what follows the last argument, which may be empty.
    pub end: &'a str,
    /// Makes the expression for one argument from those for its bare key and its value.
    pub argument: &'a dyn Fn(&mut Lark, &str, ValueRule) -> String,
    /// Whether an argument that is a string goes without quotes and escapes.
    pub bare_strings: bool,
}

pub enum ValueRule {
    /// An expression for the value in the notation.
    Written(String),
    /// The name of a terminal for a string without quotes or escapes.
    Bare(String),
}

pub struct Schema {
    settled: Settled,
    normalized: Value,
    bytes: usize,
    /// A lenient schema builds it at first use, since most tools are never called, and may lack one.
    validator: OnceLock<Option<jsonschema::Validator>>,
}

impl Schema {
    /// A `strict` schema is refused if it is malformed or no value fits it. In a lenient one such a part
    /// allows any value. An error names the keyword and its place.
    pub fn new(schema: &Value, strict: bool) -> Result<Self, String> {
        Self::compile(schema, strict, false)
    }

    /// The schema of a function's arguments, which are always an object. A function with no parameters, or
    /// with an empty list of `properties`, takes none.
    pub fn of_arguments(parameters: &Value, strict: bool) -> Result<Self, String> {
        let mut schema = match parameters.as_object().filter(|keywords| !keywords.is_empty()) {
            Some(_) => parameters.clone(),
            None => json!({"properties": {}}),
        };
        let asks_for_keys = ["additionalProperties", "$ref", "allOf", "anyOf", "oneOf", "minProperties"]
            .iter()
            .any(|keyword| schema.get(keyword).is_some());
        let requires_keys = schema["required"].as_array().is_some_and(|keys| !keys.is_empty());
        if schema["properties"] == json!({}) && !asks_for_keys && !requires_keys {
            schema["additionalProperties"] = false.into();
        }
        schema["type"] = "object".into();
        Self::compile(&schema, strict, true)
    }

    fn compile(schema: &Value, strict: bool, only_objects: bool) -> Result<Self, String> {
        let bytes = schema.to_string().len();
        let normalized = dialect::normalize(schema, bytes, strict)?;
        let (mut nodes, whole) = Nodes::new(&normalized);
        let types = nodes.add(Node::Types(if only_objects { Types::OBJECT } else { Types::ALL }));
        let root = nodes.all([whole, types]);
        let mut expander = Expander::new(nodes, strict, BASE_WORK + WORK_PER_BYTE * bytes);
        let mut settled = expander.settle(root);
        if !settled.contains_key(&root) && strict {
            return Err(blame(&normalized.schema, &mut expander, &settled));
        }
        // Arguments stay an object, however much of their schema was relaxed.
        let forms = settled.get(&root).unwrap_or(&settled[&ANY]).clone();
        let forms = if only_objects { Forms { objects: forms.objects, ..Forms::default() } } else { forms };
        settled.insert(ROOT, forms);
        let validator =
            if strict { Some(validator::build(&normalized.schema)?).into() } else { OnceLock::new() };
        Ok(Self { settled, normalized: normalized.schema, bytes, validator })
    }

    /// The size of its JSON.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Why a finished value does not fit: the keyword and the path, but none of the value's own text.
    pub fn violation(&self, json: &str) -> Option<String> {
        validator::violation(
            self.validator.get_or_init(|| validator::build(&self.normalized).ok()).as_ref(),
            json,
        )
    }

    /// The types that this argument may have, or all of them if the schema allows no such key.
    pub fn argument_types(&self, key: &str) -> Types {
        let matches =
            |keys: &Regex| keys.is_any() || Automaton::new(keys).matches(key, 100_000) != Some(false);
        let values = self.settled[&ROOT].objects.iter().filter_map(|object| {
            let unlisted = || object.unlisted.iter().find(|(keys, _)| matches(keys)).map(|(_, value)| value);
            object.properties.get(key).or_else(unlisted)
        });
        values.map(|value| self.settled[value].types()).reduce(|all, own| all | own).unwrap_or(Types::ALL)
    }

    /// An expression for the whole value, with no white space before or after it.
    pub fn rule(&self, lark: &mut Lark, notation: &Notation) -> Result<String, String> {
        Ok(Writer::new(lark, &self.settled, notation).whole_value(ROOT))
    }

    /// An expression for the arguments in any order, with no braces, and then the layout's end.
    pub fn arguments_rule(&self, lark: &mut Lark, layout: &ArgumentLayout) -> Result<String, String> {
        if self.settled[&ROOT].objects.is_empty() {
            return Err("`type` at `#` allows no object".into());
        }
        Ok(Writer::new(lark, &self.settled, layout.notation).arguments(ROOT, layout))
    }
}

/// Names the innermost subschema that no value fits and that the root depends on.
fn blame(root: &Value, expander: &mut Expander, settled: &Settled) -> String {
    let mut culprit = root;
    for _ in 0..32 {
        let listed = |keyword| culprit[keyword].as_array().into_iter().flatten();
        let required = listed("required").filter_map(|key| culprit["properties"].get(key.as_str()?));
        let target = culprit["$ref"]
            .as_str()
            .and_then(dialect::definition_number)
            .map(|number| &root["$defs"][number.to_string()]);
        let items = culprit.get("items").filter(|_| culprit["minItems"].as_u64() > Some(0));
        let mut parts =
            required.chain(target).chain(listed("allOf")).chain(items).filter(|part| part.is_object());
        let is_impossible = |part: &&Value| {
            let id = expander.nodes.read(part);
            id == NEVER || (!settled.contains_key(&id) && !expander.settle(id).contains_key(&id))
        };
        match parts.find(is_impossible) {
            Some(part) => culprit = part,
            None => break,
        }
    }
    let keywords = culprit.as_object().into_iter().flat_map(|keywords| keywords.keys());
    let keywords: Vec<_> = keywords
        .filter(|key| !["$comment", "$defs"].contains(&key.as_str()))
        .map(|key| format!("`{key}`"))
        .collect();
    match culprit["$comment"].as_str() {
        Some(place) => format!("no value fits {} at `{place}`", keywords.join(" with ")),
        None => "no value fits the schema `false`".into(),
    }
}
