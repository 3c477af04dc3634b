//! Takes a function's JSON Schema apart, for the styles that do not write their arguments as JSON.

use super::Function;
use crate::text::{
    lark::{MOST_TRACKED, either, quoted},
    schema::bounded,
};
use serde_json::{Map, Value, json};

/// An error goes on from "cannot be enforced: ".
pub type Result<T> = std::result::Result<T, String>;

const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
const CONDITIONS: [&str; 5] = ["not", "if", "dependencies", "dependentRequired", "dependentSchemas"];
const ANNOTATIONS: [&str; 4] = ["title", "description", "default", "examples"];
/// References can multiply a schema. Each function may grow by a factor, and all share these bytes besides.
const ROOM: usize = 16 << 20;

pub struct Shapes {
    root: Value,
    strict: bool,
    room: usize,
}

/// An object's keys.
pub struct Fields {
    /// The required ones come first.
    pub listed: Vec<(String, Value)>,
    pub required: usize,
    /// The schema of any other key's value, if there may be others.
    pub others: Option<Value>,
}

impl Fields {
    /// A terminal's body for the keys that fit the pattern and are not listed.
    pub fn other_keys(&self, pattern: &str) -> String {
        let listed: Vec<_> = self.listed.iter().map(|(key, _)| quoted(key)).collect();
        if listed.is_empty() { pattern.into() } else { format!("{pattern} & ~{}", either(&listed)) }
    }
}

pub fn one_of(alternatives: &[String]) -> Result<String> {
    if alternatives.is_empty() { Err("no value fits a part of it".into()) } else { Ok(either(alternatives)) }
}

impl Shapes {
    pub fn new(function: &Function, functions: usize) -> Self {
        let root = bounded(function.arguments(), !function.strict);
        Self { room: ROOM / functions + 64 * root.to_string().len(), root, strict: function.strict }
    }

    /// Each form that the arguments may take.
    pub fn arguments(&mut self) -> Result<Vec<Fields>> {
        let forms = self.variants(&self.root.clone())?;
        forms.iter().filter(|form| form["type"] == "object").map(|form| self.fields(form)).collect()
    }

    /// Schemas of which a value must fit one. Each has one `type`, and no reference or choice on top.
    pub fn variants(&mut self, schema: &Value) -> Result<Vec<Value>> {
        let (mut open, mut done) = (Vec::from_iter(self.merged(&Map::new(), schema)?), Vec::new());
        while let Some(mut schema) = open.pop() {
            match self.branches(&mut schema)? {
                Some(branches) => {
                    for branch in branches.iter().rev() {
                        open.extend(self.merged(&schema, branch)?);
                    }
                }
                None => done.extend(typed(schema)),
            }
        }
        Ok(done)
    }

    /// Takes one choice out of the schema, if it has any left.
    fn branches(&self, schema: &mut Map<String, Value>) -> Result<Option<Vec<Value>>> {
        let each = |key: &str, values: Value| {
            Some(values.as_array().into_iter().flatten().map(|value| json!({key: value})).collect())
        };
        if let Some(reference) = schema.remove("$ref") {
            let target = reference.as_str().and_then(|text| self.root.pointer(text.strip_prefix('#')?));
            return Ok(Some(vec![target.ok_or("a `$ref` leads to no part of the schema")?.clone()]));
        }
        for key in ["anyOf", "oneOf"] {
            if let Some(Value::Array(branches)) = schema.remove(key) {
                return if key == "oneOf" { self.pass_over(key) } else { Ok(()) }.map(|()| Some(branches));
            }
        }
        if let Some(part) = schema.get_mut("allOf").and_then(|parts| parts.as_array_mut()?.pop()) {
            return Ok(Some(vec![part]));
        }
        schema.remove("allOf");
        if let Some(values) = schema.remove("enum") {
            return Ok(each("const", values));
        }
        Ok(match schema.get("type") {
            Some(Value::Array(_)) => schema.remove("type").and_then(|types| each("type", types)),
            Some(_) => None,
            None if schema.contains_key("const") => None,
            None if schema.contains_key("properties") => each("type", json!(["object"])),
            None if schema.contains_key("items") => each("type", json!(["array"])),
            None => each("type", json!(TYPES)),
        })
    }

    /// A schema that asks for both, or `None` if nothing fits `more`.
    fn merged(&mut self, schema: &Map<String, Value>, more: &Value) -> Result<Option<Map<String, Value>>> {
        let mut both = schema.clone();
        let is_own = |key: &str| !(ANNOTATIONS.contains(&key) || ["$defs", "definitions"].contains(&key));
        for (key, value) in more.as_object().into_iter().flatten().filter(|(key, _)| is_own(key)) {
            match (key.as_str(), both.get_mut(key), value) {
                ("required" | "allOf", Some(Value::Array(all)), Value::Array(more)) => {
                    all.extend(more.clone())
                }
                ("properties", Some(Value::Object(all)), Value::Object(more)) => {
                    if more.keys().any(|key| all.contains_key(key)) {
                        self.pass_over(key)?;
                    }
                    all.extend(more.clone());
                }
                (_, Some(earlier), _) if earlier != value => self.pass_over(key)?,
                _ => _ = both.insert(key.clone(), value.clone()),
            }
        }
        self.spend(json!(both).to_string().len())?;
        Ok((*more != false).then_some(both))
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        let left = self.room.checked_sub(bytes.max(64));
        self.room = left.ok_or("its references and choices multiply without end")?;
        Ok(())
    }

    pub fn pass_over(&self, keyword: &str) -> Result<()> {
        if self.strict {
            Err(format!("`{keyword}` cannot be kept in this model's style of calls"))
        } else {
            Ok(())
        }
    }

    pub fn pass_over_any(&self, variant: &Value, keywords: &[&str]) -> Result<()> {
        let mut present = keywords.iter().chain(&CONDITIONS).filter(|keyword| variant.get(keyword).is_some());
        present.try_for_each(|keyword| self.pass_over(keyword))
    }

    pub fn fields(&self, object: &Value) -> Result<Fields> {
        let beyond_us = [
            "const",
            "patternProperties",
            "propertyNames",
            "minProperties",
            "maxProperties",
            "unevaluatedProperties",
        ];
        self.pass_over_any(object, &beyond_us)?;
        let (mut listed, properties) = (Map::new(), &object["properties"]);
        for key in object["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
            listed.insert(key.into(), properties.get(key).cloned().unwrap_or(json!({})));
        }
        let required = listed.len();
        listed.extend(properties.as_object().cloned().unwrap_or_default());
        listed.retain(|_, schema| *schema != false);
        if required > MOST_TRACKED {
            self.pass_over("required")?;
        }
        let others = match object.get("additionalProperties") {
            Some(schema) => Some(schema.clone()).filter(|schema| *schema != false),
            None => (listed.is_empty() || object.get("patternProperties").is_some()).then(|| json!({})),
        };
        Ok(Fields { required: required.min(listed.len()), listed: listed.into_iter().collect(), others })
    }

    /// A rule's body for the variant, written as JSON.
    pub fn as_json(&mut self, mut variant: Value) -> Result<String> {
        if variant.to_string().contains(r#""$ref":"#) {
            variant["$defs"] = json!({"root": self.root});
        }
        let text = bounded(variant, !self.strict).to_string();
        self.spend(text.len())?;
        Ok(format!("%json {}", text.replace(r##""$ref":"#"##, r##""$ref":"#/$defs/root"##)))
    }

    /// A terminal's body for a string that is written without quotes or escapes, unless any text will do.
    pub fn as_text(&self, string: &Value) -> Result<Option<String>> {
        self.pass_over_any(string, &["format"])?;
        let [least, most] =
            ["minLength", "maxLength"].map(|key| string[key].as_u64().map(|n| n.min(1 << 24)));
        let most = most.map(|most| most.to_string());
        let length = (least.is_some() || most.is_some())
            .then(|| format!("/(?s:.{{{},{}}})/", least.unwrap_or(0), most.unwrap_or_default()));
        let pattern = string["pattern"].as_str().map(whole_match);
        if pattern == Some(None) {
            self.pass_over("pattern")?;
        }
        Ok(length
            .into_iter()
            .chain(pattern.flatten())
            .reduce(|length, pattern| format!("{length} & {pattern}")))
    }
}

/// Takes the constant strings out, as one terminal's body: a long `enum` is then one choice, not many.
pub fn take_words(variants: &mut Vec<Value>) -> Option<String> {
    let words = variants.extract_if(.., |variant| variant["const"].is_string());
    let words: Vec<_> = words.map(|variant| variant["const"].to_string()).collect();
    one_of(&words).ok()
}

pub fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Gives a constant its type, or `None` if it has another than is asked for.
fn typed(schema: Map<String, Value>) -> Option<Value> {
    let mut schema = Value::Object(schema);
    if let Some(own) = schema.get("const").map(type_of) {
        let asked = schema["type"].as_str().unwrap_or(own);
        if asked != own && ![asked, own].iter().all(|kind| ["integer", "number"].contains(kind)) {
            return None;
        }
        schema["type"] = own.into();
    }
    Some(schema)
}

/// A schema's pattern may match anywhere, and a terminal must match the whole. `None` if it has anchors
/// inside, looks around or refers back.
fn whole_match(pattern: &str) -> Option<String> {
    const ANY: &str = "(?s:.*)";
    let (before, pattern) = pattern.strip_prefix('^').map_or((ANY, pattern), |rest| ("", rest));
    let (after, pattern) = pattern
        .strip_suffix('$')
        .filter(|rest| !rest.ends_with('\\'))
        .map_or((ANY, pattern), |rest| ("", rest));
    let bare =
        [r"\\", r"\$", r"\^", "[^"].iter().fold(pattern.to_owned(), |text, part| text.replace(part, ""));
    let is_plain = !["^", "$", r"\b", r"\B", r"\A", r"\z"].iter().any(|anchor| bare.contains(anchor));
    (is_plain && regex::Regex::new(pattern).is_ok())
        .then(|| format!("/{before}(?:{}){after}/", llguidance::regex_to_lark(pattern, "dw")))
}
