//! Checks a finished value against the whole schema, including what the grammar could not enforce.

use super::{
    dialect::{LARGE_PATTERN, shortened},
    formats::FORMATS,
    pattern::Pattern,
    regex::{Automaton, Regex},
};
use jsonschema::{Draft, Keyword, PatternOptions, ValidationError, error::ValidationErrorKind};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, json};
use std::{
    collections::HashSet,
    fmt,
    sync::{LazyLock, OnceLock},
};

/// Steps for one match of a pattern that looks around or refers back.
const MAX_BACKTRACKING: usize = 200_000;
/// For one match of a large pattern.
const MAX_FUEL: u64 = 2_000_000;

/// The schema must be normalized, so that it refers to nothing outside itself.
pub fn build(mut schema: Value) -> Result<jsonschema::Validator, String> {
    static MATCHERS: LazyLock<Vec<(&str, &str, OnceLock<regex::Regex>)>> = LazyLock::new(|| {
        FORMATS.iter().map(|(name, format)| (*name, &*format.source, OnceLock::new())).collect()
    });
    let mut options = jsonschema::options()
        .with_draft(Draft::Draft202012)
        .offline()
        .should_validate_formats(true)
        .with_keyword(LARGE_PATTERN, |_, source, _| {
            let pattern = source.as_str().and_then(Pattern::new).expect("a normalized pattern");
            Ok(Box::new(LargePattern(pattern.regex)))
        })
        .with_pattern_options(PatternOptions::fancy_regex().backtrack_limit(MAX_BACKTRACKING));
    for (name, source, matcher) in MATCHERS.iter() {
        let compile = || regex::Regex::new(source).expect("a format's pattern is valid");
        options = options.with_format(*name, move |text: &str| matcher.get_or_init(compile).is_match(text));
    }
    silence_choices(&mut schema);
    options.build(&schema).map_err(|error| {
        let path = error.instance_path().as_str();
        let (owner, keyword) = path.rsplit_once('/').unwrap_or(("", "$schema"));
        let (owner, keyword) = owner
            .strip_suffix("/patternProperties")
            .map_or((owner, keyword), |owner| (owner, "patternProperties"));
        let place = schema.pointer(owner).and_then(|owner| owner["$comment"].as_str()).unwrap_or("#");
        format!("`{}` at `{place}` is malformed, or too large to check", shortened(keyword))
    })
}

/// Puts each `anyOf` and `oneOf` under an `if`. Otherwise the library explains why each branch failed, which
/// takes time and memory exponential in how deep the choices nest.
fn silence_choices(part: &mut Value) {
    // Only a subschema has a comment. Any other object here holds subschemas by their keys.
    let is_schema = part["$comment"].is_string();
    match part {
        Value::Array(parts) => parts.iter_mut().for_each(silence_choices),
        Value::Object(parts) => {
            let inner =
                parts.iter_mut().filter(|(key, _)| !is_schema || !["const", "enum"].contains(&key.as_str()));
            inner.for_each(|(_, part)| silence_choices(part));
            for keyword in ["anyOf", "oneOf"].into_iter().filter(|_| is_schema) {
                let Some(branches) = parts.shift_remove(keyword) else { continue };
                let mut silent = json!({"else": {"not": {"title": keyword}}});
                silent["if"][keyword] = branches;
                parts.entry("allOf").or_insert(json!([])).as_array_mut().expect("a list").push(silent);
            }
        }
        _ => {}
    }
}

pub struct Validator(pub(super) Option<jsonschema::Validator>);

impl Validator {
    /// Why the text is no JSON value that fits. The reason quotes nothing of it but keys.
    pub fn violation(&self, json: &str) -> Option<String> {
        let Ok(value) = serde_json::from_str::<Value>(json) else {
            return Some("it is not JSON, or it is nested too deeply".into());
        };
        if serde_json::from_str::<DistinctKeys>(json).is_err() {
            return Some("an object has the same key twice".into());
        }
        let error =
            self.0.as_ref().filter(|validator| !validator.is_valid(&value))?.validate(&value).err()?;
        let keyword = match error.kind() {
            ValidationErrorKind::Not { schema } => schema["title"].as_str().unwrap_or("not"),
            other if other.keyword() == LARGE_PATTERN => "pattern",
            other => other.keyword(),
        };
        // This goes to the log, and a key that the schema does not name is the answer's own text.
        let named = Vec::from_iter(error.evaluation_path().as_str().split('/'));
        let steps = error.instance_path().as_str().split('/');
        let is_shown = |step: &str| named.contains(&step) || (step.len() < 5 && step.parse::<u16>().is_ok());
        let place = Vec::from_iter(steps.map(|step| if is_shown(step) { step } else { "*" })).join("/");
        Some(format!("`{keyword}` does not hold at `#{}`", shortened(&place)))
    }
}

/// Matched by derivatives, which count repetitions and do not write them out.
struct LargePattern(Regex);

impl<'i> Keyword<'i> for LargePattern {
    fn validate(&self, instance: &'i Value) -> Result<(), ValidationError<'i>> {
        if self.is_valid(instance) { Ok(()) } else { Err(ValidationError::custom("no match")) }
    }

    fn is_valid(&self, instance: &'i Value) -> bool {
        instance.as_str().is_none_or(|text| Automaton::new(&self.0).matches(text, MAX_FUEL) == Some(true))
    }
}

/// Reads any value in which no object repeats a key. A [`Value`] would silently keep the last.
struct DistinctKeys;

impl<'de> Deserialize<'de> for DistinctKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident: $scalar:ty),*) => {
        $(fn $method<E>(self, _: $scalar) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for DistinctKeys {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("any value")
    }

    accept!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self, A::Error> {
        let mut keys = HashSet::new();
        while let Some((key, Self)) = members.next_entry::<String, Self>()? {
            if !keys.insert(key) {
                return Err(A::Error::custom("a repeated key"));
            }
        }
        Ok(self)
    }
}
