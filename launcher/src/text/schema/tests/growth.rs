//! Ten times the schema costs about ten times the work. The work is counted in allocated bytes.

use super::*;
use crate::heap::tally::allocated_by;

fn list(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..count).map(item).collect()
}

fn keyed(count: usize, value: impl Fn(usize) -> Value) -> Value {
    (0..count).map(|index| (format!("p{index:05}"), value(index))).collect()
}

fn schemas(count: usize) -> Vec<(&'static str, Value)> {
    let object = |properties| json!({"type": "object", "properties": properties});
    let key = |index: usize| format!("p{index:05}");
    let one_key = |index| object(json!({key(index): {"type": "integer"}}));
    let reference = |index| json!({"$ref": format!("#/$defs/{}", key(index))});
    let words = list(count, |index| json!(key(index)));
    vec![
        ("keys", object(keyed(count, |_| json!({})))),
        (
            "required keys",
            json!({"properties": keyed(count, |_| json!({"type": "string"})), "required": words}),
        ),
        (
            "keys among others",
            json!({"properties": keyed(count, |_| json!({})), "additionalProperties": true}),
        ),
        ("different values", object(keyed(count, |index| json!({"const": key(index)})))),
        ("words", json!({"enum": words})),
        ("numbers", json!({"enum": list(count, |index| json!(10_000 + index))})),
        ("references", json!({"properties": keyed(count, reference), "$defs": keyed(count, one_key)})),
        (
            "references to one enum",
            json!({"properties": keyed(count, |_| reference(0)), "$defs": {key(0): {"enum": words}}}),
        ),
        ("anyOf", json!({"anyOf": list(count, one_key)})),
        ("oneOf", json!({"oneOf": list(count, |index| json!({"const": key(index)}))})),
        ("allOf", json!({"allOf": list(count, one_key)})),
        (
            "patterns",
            object(keyed(
                count,
                |index| json!({"type": "string", "pattern": format!("^{}[a-z]+$", key(index))}),
            )),
        ),
        ("a long pattern", json!({"type": "string", "pattern": format!("^{}$", "[ab]c".repeat(count))})),
        (
            "alternatives in a pattern",
            json!({"type": "string", "pattern": format!("^({})$", Vec::from_iter((0..count).map(key)).join("|"))}),
        ),
    ]
}

/// To write the rules, and to compile them and make the first masks.
fn work(source: &Value) -> [usize; 2] {
    let (mut lark, mut value) = (Lark::new(&BYTES.special_ids), String::new());
    let source = Source::of_value(source, true);
    let writing = allocated_by(|| value = source.compile().unwrap().rule(&mut lark, &Notation::Json));
    let compiling = allocated_by(|| {
        let mut matcher = guide(&BYTES, lark.finish(&value));
        BYTES.encode("{\"p0", false).unwrap().into_iter().all(|id| matcher.mask_after(id).is_ok());
    });
    [writing, compiling]
}

#[test]
fn ten_times_the_schema_costs_about_ten_times_the_work() {
    // The libraries build their tables at first use.
    work(&json!({"pattern": "a"}));
    let mut steep = Vec::new();
    for ((label, small), (_, large)) in schemas(50).into_iter().zip(schemas(500)) {
        let (small, large) = (work(&small), work(&large));
        // A buffer that doubles may be nearly full for the one, and half empty for the other.
        steep.extend((0..2).any(|stage| large[stage] > 15 * small[stage]).then_some((label, small, large)));
    }
    assert_eq!(steep, []);
}
