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
mod argument_types;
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
pub use argument_types::ArgumentTypes;
use dialect::Normalized;
use expand::Expander;
use forms::Forms;
pub use forms::Types;
use nodes::{ANY, Id, NEVER, Node, Nodes};
use rules::Writer;
use serde::{Deserialize, Serialize};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};
use settle::Settled;
pub use validator::Validator;

/// The work that a schema may cost, in steps such as copying one key. Past it, the rules allow any value.
const BASE_WORK: usize = 20_000;
const WORK_PER_BYTE: usize = 40;
/// Where the whole value stands among the settled ones.
const ROOT: Id = Id::MAX;

/// How a value is written.
#[derive(Clone, PartialEq, Eq, Debug, Serialize, Deserialize)]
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

/// A schema as a request gave it. The launcher only passes it on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Source {
    json: Box<RawValue>,
    /// A strict schema is refused if it is malformed or no value fits it. In a lenient one such a part allows any value.
    pub strict: bool,
    /// Whether it describes a function's arguments, which are always an object.
    is_of_arguments: bool,
}

impl Source {
    pub fn of_text(json: Box<RawValue>) -> Self {
        Self { json, strict: true, is_of_arguments: false }
    }

    pub fn of_value(schema: &Value, strict: bool) -> Self {
        Self { strict, ..Self::of_text(to_raw_value(schema).expect("it is JSON")) }
    }

    /// A function with no parameters, or with an empty list of `properties`, takes none.
    pub fn of_arguments(parameters: &Value, strict: bool) -> Self {
        Self { is_of_arguments: true, ..Self::of_value(parameters, strict) }
    }

    /// The arguments of a function that takes any.
    pub fn any_arguments() -> Self {
        Self::of_arguments(&json!({"additionalProperties": true}), false)
    }

    /// The arguments with nothing but their types, which costs little however intricate the schema is.
    pub fn types_only(&self) -> Self {
        let schema = self.parse().unwrap_or_default();
        let properties = schema["properties"].as_object().into_iter().flatten();
        let properties: Value =
            properties.map(|(key, value)| (key, json!({"type": value["type"]}))).collect();
        Self::of_arguments(&json!({"properties": properties, "additionalProperties": true}), false)
    }

    fn parse(&self) -> Result<Value, String> {
        let mut schema: Value =
            self.json.get().parse().map_err(|error| format!("it is not valid JSON: {error}"))?;
        if !self.is_of_arguments {
            return Ok(schema);
        }
        if schema.as_object().is_none_or(|keywords| keywords.is_empty()) {
            schema = json!({"properties": {}});
        }
        let asks_for_keys = ["additionalProperties", "$ref", "allOf", "anyOf", "oneOf", "minProperties"]
            .iter()
            .any(|keyword| schema.get(keyword).is_some());
        let requires_keys = schema["required"].as_array().is_some_and(|keys| !keys.is_empty());
        if schema["properties"] == json!({}) && !asks_for_keys && !requires_keys {
            schema["additionalProperties"] = false.into();
        }
        schema["type"] = "object".into();
        Ok(schema)
    }

    fn normalize(&self) -> Result<Normalized, String> {
        dialect::normalize(&self.parse()?, self.json.get().len(), self.strict)
    }

    /// An error names the keyword and its place.
    pub fn compile(&self) -> Result<Schema, String> {
        let Self { strict, is_of_arguments, .. } = *self;
        let normalized = self.normalize()?;
        let (mut nodes, whole) = Nodes::new(&normalized);
        let types = nodes.add(Node::Types(if is_of_arguments { Types::OBJECT } else { Types::ALL }));
        let root = nodes.all([whole, types]);
        let mut expander = Expander::new(nodes, strict, BASE_WORK + WORK_PER_BYTE * self.json.get().len());
        let mut settled = expander.settle(root);
        if !settled.contains_key(&root) && strict {
            return Err(blame(&normalized.schema, &mut expander, &settled));
        }
        drop(expander);
        // Arguments stay an object, however much of their schema was relaxed.
        let forms = settled.get(&root).unwrap_or(&settled[&ANY]).clone();
        let forms =
            if is_of_arguments { Forms { objects: forms.objects, ..Forms::default() } } else { forms };
        settled.insert(ROOT, forms);
        if strict {
            // It is built again for a finished value. Until then the grammar has its memory.
            validator::build(normalized.schema)?;
        }
        Ok(Schema { settled })
    }

    /// If the library cannot read a lenient schema, the validator asks only for well-formed JSON.
    pub fn validator(&self) -> Validator {
        Validator(self.normalize().and_then(|normalized| validator::build(normalized.schema)).ok())
    }
}

pub struct Schema {
    settled: Settled,
}

impl Schema {
    pub fn argument_types(&self) -> ArgumentTypes {
        ArgumentTypes::new(&self.settled)
    }

    /// An expression for the whole value, with no white space before or after it.
    pub fn rule(&self, lark: &mut Lark, notation: &Notation) -> String {
        Writer::new(lark, &self.settled, notation).whole_value(ROOT)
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
