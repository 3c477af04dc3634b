//! Rewrites a schema of any draft into one small dialect of draft 2020-12, which both the grammar and the
//! validator read.
//!
//! In the result every keyword is well-formed, annotations are gone, each `$ref` is `#/$defs/NUMBER` or a
//! meta-schema, and each subschema has its place in the original as its `$comment`.

use super::{formats::FORMATS, pattern::Pattern};
use serde_json::{Map, Value, json};
use std::collections::{HashMap, HashSet};

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
/// Keywords that bring other subschemas to bear on the same value.
const APPLICATORS: [&str; 8] =
    ["$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains", "not"];
const MAX_PLACE_BYTES: usize = 120;
/// For all the patterns that the validator compiles. A state takes some 64 bytes.
const MAX_PATTERN_STATES: usize = 200_000;
/// Stands for `pattern` where the validator's own engine would need too many states.
pub const LARGE_PATTERN: &str = "largePattern";

type Keywords = Map<String, Value>;
type Result<T> = std::result::Result<T, String>;

pub struct Normalized {
    pub schema: Value,
    pub patterns: HashMap<String, Pattern>,
}

/// A subschema of the original.
#[derive(Clone)]
struct Source<'a> {
    schema: &'a Value,
    place: String,
    /// The nearest schema around it that has an `$id`, from where its references count.
    resource: &'a Value,
}

impl<'a> Source<'a> {
    fn child(&self, step: &str, schema: &'a Value) -> Self {
        let resource =
            if identifier(schema).is_some_and(|id| !id.starts_with('#')) { schema } else { self.resource };
        Self { schema, place: shortened(&format!("{}/{step}", self.place)), resource }
    }
}

struct Normalizer<'a> {
    root: &'a Value,
    strict: bool,
    /// Up to draft 7, the keywords beside a `$ref` count for nothing.
    references_stand_alone: bool,
    /// Subschemas by their `#anchor`, or by the last segment of their `$id`.
    named: HashMap<String, &'a Value>,
    definitions: Vec<Source<'a>>,
    numbers: HashMap<*const Value, usize>,
    patterns: HashMap<String, Pattern>,
    /// How much more may be copied. References to parts of one another multiply those parts.
    bytes_left: usize,
    /// The patterns that the validator compiles, and the states that are left for more.
    compiled: HashSet<String>,
    states_left: usize,
}

/// If `strict`, what is malformed is an error. If not, it is left out.
pub fn normalize(root: &Value, bytes: usize, strict: bool) -> Result<Normalized> {
    let draft = root["$schema"].as_str().unwrap_or_default();
    let mut normalizer = Normalizer {
        root,
        strict,
        references_stand_alone: draft.contains("/draft-0"),
        named: HashMap::new(),
        definitions: Vec::new(),
        numbers: HashMap::new(),
        patterns: HashMap::new(),
        bytes_left: 8 * bytes + 1024,
        compiled: HashSet::new(),
        states_left: MAX_PATTERN_STATES,
    };
    normalizer.collect_names(root);
    let mut schema = normalizer.schema(&Source { schema: root, place: "#".into(), resource: root })?;
    let mut definitions = Map::new();
    while let Some(source) = normalizer.definitions.get(definitions.len()).cloned() {
        definitions.insert(definitions.len().to_string(), normalizer.schema(&source)?);
    }
    if !definitions.is_empty() {
        schema["$defs"] = definitions.into();
    }
    Ok(Normalized { schema, patterns: normalizer.patterns })
}

impl<'a> Normalizer<'a> {
    fn collect_names(&mut self, value: &'a Value) {
        let anchors =
            ["$anchor", "$dynamicAnchor"].map(|key| value[key].as_str().map(|name| format!("#{name}")));
        for name in anchors.into_iter().flatten().chain(identifier(value).map(|id| last_segment(id).into())) {
            self.named.entry(name).or_insert(value);
        }
        match value {
            Value::Object(parts) => parts.values().for_each(|part| self.collect_names(part)),
            Value::Array(parts) => parts.iter().for_each(|part| self.collect_names(part)),
            _ => {}
        }
    }

    /// Refuses a strict schema, and gives nothing for a lenient one.
    fn fault<T>(&self, keyword: &str, source: &Source, complaint: &str) -> Result<Option<T>> {
        if self.strict { Err(format!("`{keyword}` at `{}` {complaint}", source.place)) } else { Ok(None) }
    }

    fn schema(&mut self, source: &Source<'a>) -> Result<Value> {
        let keywords = match source.schema {
            Value::Object(keywords) => keywords,
            Value::Bool(_) => return Ok(source.schema.clone()),
            _ if self.strict => {
                return Err(format!("`{}` must be a schema, which is an object", source.place));
            }
            _ => return Ok(true.into()),
        };
        let mut out = Map::from_iter([("$comment".to_owned(), json!(source.place))]);
        let stands_alone = self.references_stand_alone && keywords.get("$ref").is_some_and(Value::is_string);
        for (keyword, value) in keywords.iter().filter(|(keyword, _)| !stands_alone || *keyword == "$ref") {
            let copied =
                if ["enum", "const", "required"].contains(&&**keyword) { value.to_string().len() } else { 0 };
            if self.spend(keyword.len() + copied, source)? {
                self.keyword(keyword, value, source, &mut out)?;
            }
        }
        // Draft 3 marks a required property in the property's own schema.
        let properties = source.schema["properties"].as_object().into_iter().flatten();
        for (key, _) in properties.filter(|(_, property)| property["required"] == true && !stands_alone) {
            out.entry("required").or_insert(json!([])).as_array_mut().expect("a list").push(json!(key));
        }
        if let Some(Value::Array(keys)) = out.get_mut("required") {
            deduplicate(keys);
        }
        if !APPLICATORS.iter().any(|keyword| out.contains_key(*keyword)) {
            for (from, to) in
                [("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")]
            {
                if let Some(schema) = out.shift_remove(from) {
                    out.entry(to).or_insert(schema);
                }
            }
        }
        Ok(out.into())
    }

    fn spend(&mut self, bytes: usize, source: &Source) -> Result<bool> {
        self.bytes_left = self.bytes_left.saturating_sub(bytes);
        if self.bytes_left == 0 {
            self.fault::<()>("$ref", source, "is one of too many references to parts of one another")?;
        }
        Ok(self.bytes_left > 0)
    }

    /// Adds what the keyword means to `out`.
    fn keyword(
        &mut self,
        keyword: &str,
        value: &'a Value,
        source: &Source<'a>,
        out: &mut Keywords,
    ) -> Result<()> {
        let (inner, schema) = (source.child(keyword, value), source.schema);
        let (name, normal) = match (keyword, value) {
            ("enum", Value::Array(values)) if values.is_empty() && !self.strict => return Ok(()),
            ("const", _) | ("enum", Value::Array(_)) | ("uniqueItems", Value::Bool(_)) => {
                (keyword, Some(value.clone()))
            }
            // Some clients write every keyword that they know, with null for those that are not set.
            (_, Value::Null) | ("required", Value::Bool(_)) => return Ok(()),
            ("enum", _) => (keyword, self.fault(keyword, source, "must be a list")?),
            ("uniqueItems", _) => (keyword, self.fault(keyword, source, "must be true or false")?),
            ("type", _) => (keyword, self.types(value, source)?),
            ("$ref" | "$dynamicRef" | "$recursiveRef", _) => match self.reference(keyword, value, source)? {
                Some(reference) => ("$ref", Some(reference)),
                // Nothing is known of the keys that the missing part lists.
                None if out.contains_key("additionalProperties") => return Ok(()),
                None => ("additionalProperties", Some(true.into())),
            },
            ("minimum", Value::Number(_)) if schema["exclusiveMinimum"] == true => {
                ("exclusiveMinimum", Some(value.clone()))
            }
            ("maximum", Value::Number(_)) if schema["exclusiveMaximum"] == true => {
                ("exclusiveMaximum", Some(value.clone()))
            }
            ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(_)) => return Ok(()),
            ("minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum", _) => match value {
                Value::Number(_) => (keyword, Some(value.clone())),
                _ => (keyword, self.fault(keyword, source, "must be a number")?),
            },
            ("multipleOf", _) if value.as_f64().is_some_and(|divisor| divisor > 0.0) => {
                (keyword, Some(value.clone()))
            }
            ("multipleOf", _) => (keyword, self.fault(keyword, source, "must be a number above 0")?),
            ("minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties", _)
            | ("minContains" | "maxContains", _) => match value.as_f64() {
                Some(count) if count >= 0.0 && count.fract() == 0.0 => (keyword, Some(json!(count as u32))),
                _ => (keyword, self.fault(keyword, source, "must be a whole number, 0 or more")?),
            },
            ("pattern", Value::String(pattern)) if self.is_pattern(pattern) => {
                match self.is_affordable(pattern) {
                    true => (keyword, Some(value.clone())),
                    false if self.patterns[pattern].is_exact => (LARGE_PATTERN, Some(value.clone())),
                    false => (keyword, self.fault(keyword, source, "repeats too much to be checked")?),
                }
            }
            ("pattern", _) => (keyword, self.fault(keyword, source, "is not a valid regular expression")?),
            ("format", Value::String(name)) if FORMATS.contains_key(&**name) => {
                (keyword, Some(value.clone()))
            }
            ("required", _) => (keyword, self.keys(keyword, value, source)?),
            ("items", Value::Array(_)) => ("prefixItems", self.list(keyword, &inner, source)?),
            ("additionalItems", _) if schema["items"].is_array() => ("items", Some(self.schema(&inner)?)),
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", _) => {
                (keyword, self.list(keyword, &inner, source)?)
            }
            (
                "items"
                | "contains"
                | "additionalProperties"
                | "propertyNames"
                | "not"
                | "if"
                | "then"
                | "else",
                _,
            )
            | ("unevaluatedItems" | "unevaluatedProperties", _) => match value {
                Value::Object(_) | Value::Bool(_) => (keyword, Some(self.schema(&inner)?)),
                _ => (keyword, self.fault(keyword, source, "must be a schema, which is an object")?),
            },
            (
                "properties" | "patternProperties" | "dependencies" | "dependentRequired"
                | "dependentSchemas",
                _,
            ) => {
                return self.map(keyword, &inner, source, out);
            }
            _ => return Ok(()),
        };
        out.extend(normal.map(|normal| (name.to_owned(), normal)));
        Ok(())
    }

    fn types(&self, value: &Value, source: &Source) -> Result<Option<Value>> {
        let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let known = |name: &Value| match name.as_str() {
            Some(name) if TYPES.contains(&name) => Some(json!(name)),
            _ if self.strict => None,
            name => type_in_python(name.unwrap_or("none")).map(Value::from),
        };
        match names.iter().map(known).collect::<Option<Vec<_>>>().filter(|types| !types.is_empty()) {
            Some(mut types) => {
                deduplicate(&mut types);
                Ok(Some(types.into()))
            }
            None if *value == "any" => Ok(None),
            None => self.fault("type", source, &format!("must be among {}", TYPES.join(", "))),
        }
    }

    fn keys(&self, keyword: &str, value: &Value, source: &Source) -> Result<Option<Value>> {
        match value.as_array().filter(|keys| keys.iter().all(Value::is_string)) {
            Some(keys) => {
                let mut keys = keys.clone();
                deduplicate(&mut keys);
                Ok(Some(keys.into()))
            }
            None => self.fault(keyword, source, "must be a list of strings"),
        }
    }

    fn list(&mut self, keyword: &str, list: &Source<'a>, source: &Source) -> Result<Option<Value>> {
        match list.schema.as_array() {
            Some(schemas) if !schemas.is_empty() => {
                let each =
                    schemas.iter().enumerate().map(|(index, schema)| list.child(&index.to_string(), schema));
                each.map(|child| self.schema(&child)).collect::<Result<_>>().map(Some)
            }
            Some(_) if !["anyOf", "oneOf"].contains(&keyword) => Ok(None),
            _ => self.fault(keyword, source, "must be a list of one or more schemas"),
        }
    }

    /// A keyword that has an entry for each key or pattern.
    fn map(&mut self, keyword: &str, map: &Source<'a>, source: &Source, out: &mut Keywords) -> Result<()> {
        let Some(entries) = map.schema.as_object() else {
            return self.fault::<()>(keyword, source, "must be an object").map(drop);
        };
        if keyword == "properties" {
            out.insert(keyword.into(), json!({}));
        }
        for (key, value) in entries {
            let dependent = keyword.starts_with("dependen");
            let (name, key, normal) = match value {
                _ if !self.spend(key.len(), source)? => break,
                Value::Array(_) if dependent => {
                    ("dependentRequired", &**key, self.keys(keyword, value, source)?)
                }
                // Draft 3 lets one key stand for a list of one.
                Value::String(_) if dependent => ("dependentRequired", &**key, Some(json!([value]))),
                _ if keyword == "patternProperties" && !(self.is_pattern(key) && self.is_affordable(key)) => {
                    self.fault::<()>(
                        keyword,
                        source,
                        "has a key that is not a valid regular expression, or too large",
                    )?;
                    // Any key may be one that it was meant for.
                    self.is_pattern("(?:)");
                    (keyword, "(?:)", Some(true.into()))
                }
                _ => {
                    let name = if dependent { "dependentSchemas" } else { keyword };
                    (name, &**key, Some(self.schema(&map.child(key, value))?))
                }
            };
            if let Some(normal) = normal {
                out.entry(name).or_insert(json!({}))[key] = normal;
            }
        }
        Ok(())
    }

    fn is_pattern(&mut self, source: &str) -> bool {
        if !self.patterns.contains_key(source) {
            self.patterns.extend(Pattern::new(source).map(|pattern| (source.to_owned(), pattern)));
        }
        self.patterns.contains_key(source)
    }

    /// Whether the validator may compile this valid pattern too.
    fn is_affordable(&mut self, source: &str) -> bool {
        let states = self.patterns[source].states.saturating_add(64);
        if states <= self.states_left / 2 && self.compiled.insert(source.into()) {
            self.states_left -= states;
        }
        self.compiled.contains(source)
    }

    fn reference(&mut self, keyword: &str, value: &Value, source: &Source<'a>) -> Result<Option<Value>> {
        let Some(target) = value.as_str().and_then(|reference| self.resolve(reference, source.resource))
        else {
            if value.as_str().is_some_and(is_meta_schema) {
                return Ok(Some(value.clone()));
            }
            return self.fault(keyword, source, "leads to no part of this schema, and no other file is read");
        };
        let number = *self.numbers.entry(target.schema).or_insert(self.definitions.len());
        if number == self.definitions.len() {
            self.definitions.push(target);
        }
        Ok(Some(format!("#/$defs/{number}").into()))
    }

    fn resolve(&self, reference: &str, own_resource: &'a Value) -> Option<Source<'a>> {
        let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let fragment = percent_encoding::percent_decode_str(fragment).decode_utf8().ok()?;
        let resources = match address {
            // Many schemas give their parts an `id` and still count from the root.
            "" => [own_resource, self.root],
            _ => {
                let named = *self.named.get(last_segment(address))?;
                let (id, address) =
                    (identifier(named)?.trim_end_matches('#'), address.trim_start_matches("./"));
                [(id.ends_with(address) || address.ends_with(id)).then_some(named)?; 2]
            }
        };
        resources.into_iter().find_map(|resource| {
            let schema =
                resource.pointer(&fragment).or_else(|| self.named.get(&format!("#{fragment}")).copied())?;
            let resource =
                if identifier(schema).is_some_and(|id| !id.starts_with('#')) { schema } else { resource };
            Some(Source { schema, place: shortened(reference), resource })
        })
    }
}

/// Which of the `$defs` a normalized reference leads to, unless it is a meta-schema.
pub fn definition_number(reference: &str) -> Option<usize> {
    reference.strip_prefix("#/$defs/")?.parse().ok()
}

fn identifier(schema: &Value) -> Option<&str> {
    schema["$id"].as_str().or(schema["id"].as_str())
}

/// The validator has these built in.
fn is_meta_schema(reference: &str) -> bool {
    let address = reference.split('#').next().unwrap_or_default();
    let drafts = [
        "http://json-schema.org/draft-04",
        "http://json-schema.org/draft-06",
        "http://json-schema.org/draft-07",
        "https://json-schema.org/draft/2019-09",
        "https://json-schema.org/draft/2020-12",
    ];
    address.strip_suffix("/schema").is_some_and(|draft| drafts.contains(&draft))
}

fn last_segment(id: &str) -> &str {
    let id = id.trim_end_matches('#');
    if id.starts_with('#') { id } else { id.rsplit('/').next().unwrap_or(id) }
}

/// Keeps the end of a long place.
pub fn shortened(place: &str) -> String {
    match place.len().checked_sub(MAX_PLACE_BYTES + 3) {
        Some(excess @ 1..) => format!("...{}", &place[place.ceil_char_boundary(excess + 3)..]),
        _ => place.into(),
    }
}

fn deduplicate(strings: &mut Vec<Value>) {
    strings.sort_by(|a, b| a.as_str().cmp(&b.as_str()));
    strings.dedup();
}

/// The JSON type for a name as tools that are made from Python's annotations have it, such as `List[str]`.
fn type_in_python(name: &str) -> Option<&'static str> {
    let bare = name.split('[').next()?.trim().to_lowercase();
    match &*bare {
        "str" => Some("string"),
        "int" | "long" => Some("integer"),
        "float" | "double" => Some("number"),
        "bool" => Some("boolean"),
        "list" | "tuple" | "set" => Some("array"),
        "dict" => Some("object"),
        "none" | "nonetype" => Some("null"),
        _ => TYPES.into_iter().find(|known| *known == bare),
    }
}
