//! Narrows a JSON Schema, so that an answer comes to an end. What fits the result also fits the original.

use serde_json::{Value, json};

/// One line end and a deep indent. Left unbounded, a model can write white space until its tokens run out.
const WHITE_SPACE: &str = r"\x20|\x0A[\x20\x09]{0,20}";
/// Each of these may ask for keys that `properties` does not list.
const SAYS_MORE: [&str; 6] = ["patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"];

/// The schema must be an object. A `lenient` one may have keywords that cannot be enforced.
pub fn bounded(mut schema: Value, lenient: bool) -> Value {
    let stand_alone = !combines(&schema);
    for definitions in ["$defs", "definitions"].into_iter().filter(|_| stand_alone) {
        children(&mut schema, definitions).into_iter().for_each(close);
    }
    close(&mut schema);
    schema["x-guidance"] =
        json!({"whitespace_pattern": WHITE_SPACE, "lenient": lenient, "coerce_one_of": lenient});
    schema
}

/// JSON Schema allows keys that it does not list, and a model would make some up. As in TGI, it may not.
fn close(schema: &mut Value) {
    if is_combined(schema) {
        return;
    }
    let lists_keys = schema["properties"].as_object().is_some_and(|listed| !listed.is_empty());
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let is_complete = required.all(|key| schema["properties"].get(key).is_some());
    if lists_keys && is_complete && schema.get("additionalProperties").is_none() {
        schema["additionalProperties"] = false.into();
    }
    for key in ["properties", "prefixItems", "anyOf"] {
        children(schema, key).into_iter().for_each(close);
    }
    for key in ["items", "additionalProperties"] {
        schema.get_mut(key).into_iter().for_each(close);
    }
}

/// Whether a value must fit several parts of this schema at once, or exactly one. Closing one part could
/// then rule everything out, or let in what the whole forbids.
fn is_combined(schema: &Value) -> bool {
    let has = |key: &&str| schema.get(key).is_some();
    let shapes = SAYS_MORE.iter().chain(&["properties", "required"]).filter(|key| has(key)).count();
    let is_plain = !SAYS_MORE.iter().any(has);
    !is_plain && (shapes > 1 || has(&"allOf") || has(&"oneOf"))
}

fn combines(schema: &Value) -> bool {
    match schema {
        Value::Object(parts) => is_combined(schema) || parts.values().any(combines),
        Value::Array(parts) => parts.iter().any(combines),
        _ => false,
    }
}

fn children<'a>(schema: &'a mut Value, key: &str) -> Vec<&'a mut Value> {
    match schema.get_mut(key) {
        Some(Value::Object(named)) => named.values_mut().collect(),
        Some(Value::Array(listed)) => listed.iter_mut().collect(),
        _ => Vec::new(),
    }
}
