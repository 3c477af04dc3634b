//! Schemas that are wide, deep or multiply, up to the size that a request may have.

use super::{walks::walk, *};
use crate::text::lark::{either, quoted};

fn keyed(count: usize, value: impl Fn(usize) -> Value) -> Value {
    (0..count).map(|index| (format!("p{index}"), value(index))).collect()
}

/// With the stack of a grammar's process.
fn on_worker(work: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new()
        .stack_size(crate::text::grammar::STACK_BYTES)
        .spawn(work)
        .unwrap()
        .join()
        .unwrap();
}

#[test]
fn hundreds_of_optional_keys_come_in_any_order() {
    let properties = keyed(700, |index| json!({"type": "integer", "maximum": index % 40}));
    let admitted = [r#"{"p699": 19, "p0": 0, "p350": 1, "p77": 2}"#];
    let refused = [
        r#"{"p699": 20, "p77": 2}"#,
        r#"{"p700": 0, "p77": 2}"#,
        r#"{"p1": 0}"#,
        r#"{"p0": 0, "p0": 0, "p77": 2}"#,
    ];
    check(json!({"properties": properties, "required": ["p77"]}), &admitted, &refused);
}

#[test]
fn more_required_keys_than_can_be_tracked_all_have_to_come() {
    let required: Vec<_> = (0..100).rev().map(|index| format!("p{index}")).collect();
    let object = |keys: &[String]| Value::from_iter(keys.iter().map(|key| (key, 0))).to_string();
    let schema = json!({"properties": keyed(110, |_| json!({"type": "integer"})), "required": required});
    check(schema, &[&object(&required)], &[&object(&required[1..]), &object(&required[..99])]);
}

#[test]
fn an_object_may_have_thousands_of_unlisted_keys() {
    let schema = json!({"properties": {"a": {}}, "additionalProperties": true, "minProperties": 2});
    let mut guide = guide_for(&Schema::new(&schema, true).unwrap(), &Notation::Json, &BYTES);
    for id in BYTES.encode(&keyed(2100, |_| json!(0)).to_string(), false).unwrap() {
        guide.mask_after(id).unwrap();
    }
}

#[test]
fn hundreds_of_tools_share_one_grammar() {
    on_worker(|| {
        let mut lark = Lark::new(&BYTES.special_ids);
        let call = |tool: usize| {
            let properties: Value =
                (0..20).map(|key| (format!("k{tool}_{key}"), json!({"type": "string"}))).collect();
            let schema = Schema::of_arguments(&json!({"properties": properties}), false).unwrap();
            format!("{} {}", quoted(&format!("f{tool}:")), notations::tagged_arguments(&schema, &mut lark))
        };
        let calls: Vec<_> = (0..512).map(call).collect();
        let guide = guide(&BYTES, lark.finish(&either(&calls)));
        let admitted = ["f0:<k0_19>a</><k0_0>b</>;", "f511:<k511_3>a</>;"];
        check_guide(&guide, &BYTES, &json!("512 tools"), &admitted, &["f0:<k1_0>a</>;"]);
    });
}

#[test]
fn an_answer_goes_on_under_the_fallback_when_the_lexer_gives_up() {
    let mut lark = Lark::new(&BYTES.special_ids);
    // To see that nothing fits after an `x`, the lexer would have to visit a million states.
    let costly = r#"/ab/ | /ax/ (/[ab]*a[ab]{20}/ & ~/[ab]*a[ab]{20}c?/)"#;
    let start = lark.terminal_with_fallback(costly.into(), "/[a-z]+/");
    check_guide(&guide(&BYTES, lark.finish(&start)), &BYTES, &json!(costly), &["ab", "ac"], &["ba", "a1"]);
}

fn next(index: usize) -> Value {
    json!({"$ref": format!("#/$defs/p{}", index + 1)})
}

/// Definitions that each refer to the [`next`], down to an integer.
fn chain(length: usize, link: &dyn Fn(usize) -> Value) -> Value {
    let mut links = keyed(length, link);
    links[format!("p{length}")] = json!({"type": "integer"});
    json!({"$ref": "#/$defs/p0", "$defs": links})
}

fn unwieldy_schemas() -> Vec<(&'static str, Value)> {
    let list = |count, item: &dyn Fn(usize) -> Value| Value::from_iter((0..count).map(item));
    let object = |properties| json!({"type": "object", "properties": properties});
    let key = |index: usize| format!("p{index}");
    let range = |index: usize| json!({"type": "number", "minimum": index, "maximum": index * 1000 + 7});
    let choice = |index| json!({"oneOf": [{"required": [key(index)]}, {"required": [key(index + 99)]}]});
    let ideograph = |index: usize| char::from_u32(0x4E00 + index as u32).unwrap();
    vec![
        ("a long enum", json!({"enum": list(12_000, &|index| json!(format!("Zone/{index} é")))})),
        ("an enum of many letters", json!({"enum": list(5000, &|index| json!(ideograph(index)))})),
        ("an enum of numbers", json!({"enum": list(2000, &|index| json!(index as f64 / 2.0))})),
        ("a long oneOf", json!({"oneOf": list(2000, &|index| json!({"const": key(index)}))})),
        (
            "many ranges",
            object(keyed(700, |index| json!({"type": "number", "maximum": index, "multipleOf": 3}))),
        ),
        (
            "many patterns",
            object(keyed(100, |index| json!({"pattern": format!(r"^\p{{L}}{{90}}\b{index}")}))),
        ),
        (
            "many keys among others",
            json!({"properties": keyed(10_000, |_| json!({})), "additionalProperties": true}),
        ),
        ("a choice of ranges", json!({"anyOf": list(2000, &range)})),
        ("many objects", json!({"anyOf": list(2000, &|index| object(json!({key(index): {}})))})),
        ("a long tuple", json!({"type": "array", "prefixItems": list(10_000, &|_| json!({}))})),
        ("nested objects", chain(2500, &|index| object(json!({"a": next(index)})))),
        ("nested choices", chain(3000, &|index| json!({"anyOf": [next(index), {"type": "null"}]}))),
        ("doubling choices", chain(60, &|index| json!({"anyOf": [next(index), {"allOf": [next(index)]}]}))),
        (
            "doubling conditions",
            chain(60, &|index| json!({"allOf": [next(index), {"not": {"not": next(index)}}]})),
        ),
        ("a product of choices", json!({"type": "object", "allOf": list(60, &choice)})),
        (
            "overlapping keys",
            json!({"type": "object", "patternProperties": keyed(300, |index| json!({"maximum": index}))}),
        ),
        ("many boundaries", json!({"type": "string", "pattern": r"(a|-)?\b".repeat(3000)})),
        (
            "many states",
            json!({"type": "string", "pattern": "^(?=.*[a-m].{20}$)(?!.*[g-z].{19}$)", "maxLength": 60_000}),
        ),
        (
            "huge counts",
            json!({"type": "array", "items": {"type": "string", "maxLength": 1e30}, "maxItems": u64::MAX}),
        ),
    ]
}

#[test]
fn slow_unwieldy_schemas_compile_and_never_fail_in_mid_answer() {
    on_worker(|| {
        for (label, source) in unwieldy_schemas() {
            let schema = Schema::new(&source, true).unwrap_or_else(|cause| panic!("{label}: {cause}"));
            walk(guide_for(&schema, &Notation::Json, &BYTES), &mut fastrand::Rng::with_seed(3), 60, label);
        }
    });
}

#[test]
fn a_violation_is_found_without_trying_every_path_through_the_schema() {
    for keyword in ["anyOf", "oneOf", "allOf"] {
        let doubling =
            chain(60, &|index| json!({keyword: [next(index), {"allOf": [next(index)], "minimum": 0}]}));
        let schema = json!({"prefixItems": [next(0), {"type": "null"}], "$defs": doubling["$defs"]});
        let schema = Schema::new(&schema, true).unwrap();
        assert!(schema.violation("[1, 1]").is_some() && schema.violation("[null]").is_some());
    }
    let branch = |max: u32| json!({"type": "array", "items": {"$ref": "#"}, "maxItems": max});
    let schema = Schema::new(&json!({"anyOf": [branch(2), branch(3)]}), true).unwrap();
    let nested = format!("{}1{}", "[".repeat(60), "]".repeat(60));
    assert_eq!(schema.violation(&nested).as_deref(), Some("`anyOf` does not hold at `#`"));
}
