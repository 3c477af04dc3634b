//! Checks a finished value against the whole schema, including what the grammar could not enforce.

use super::{dialect::shortened, formats::FORMATS};
use jsonschema::{Draft, PatternOptions, Validator};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use std::{
    collections::HashSet,
    fmt,
    sync::{LazyLock, OnceLock},
};

/// Steps for one match of a pattern that looks around or refers back.
const MAX_BACKTRACKING: usize = 1_000_000;

/// The schema must be normalized, so that it refers to nothing outside itself.
pub fn build(schema: &Value) -> Result<Validator, String> {
    static MATCHERS: LazyLock<Vec<(&str, &str, OnceLock<regex::Regex>)>> = LazyLock::new(|| {
        FORMATS.iter().map(|(name, format)| (*name, &*format.source, OnceLock::new())).collect()
    });
    let mut options = jsonschema::options()
        .with_draft(Draft::Draft202012)
        .offline()
        .should_validate_formats(true)
        .with_pattern_options(PatternOptions::fancy_regex().backtrack_limit(MAX_BACKTRACKING));
    for (name, source, matcher) in MATCHERS.iter() {
        let compile = || regex::Regex::new(source).expect("a format's pattern is valid");
        options = options.with_format(*name, move |text: &str| matcher.get_or_init(compile).is_match(text));
    }
    options.build(schema).map_err(|error| {
        let path = error.instance_path().as_str();
        let (owner, keyword) = path.rsplit_once('/').unwrap_or(("", "$schema"));
        let (owner, keyword) = owner
            .strip_suffix("/patternProperties")
            .map_or((owner, keyword), |owner| (owner, "patternProperties"));
        let place = schema.pointer(owner).and_then(|owner| owner["$comment"].as_str()).unwrap_or("#");
        format!("`{}` at `{place}` is malformed, or too large to check", shortened(keyword))
    })
}

/// Why the text is no JSON value that fits. The reason quotes nothing of it but keys.
pub fn violation(validator: Option<&Validator>, json: &str) -> Option<String> {
    let Ok(value) = serde_json::from_str::<Value>(json) else {
        return Some("it is not JSON, or it is nested too deeply".into());
    };
    if serde_json::from_str::<DistinctKeys>(json).is_err() {
        return Some("an object has the same key twice".into());
    }
    let error = validator?.validate(&value).err()?;
    Some(format!(
        "`{}` does not hold at `#{}`",
        error.kind().keyword(),
        shortened(error.instance_path().as_str())
    ))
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
