//! Each keyword, in JSON.

use super::*;

#[test]
fn a_string_may_be_written_with_any_escape() {
    let admitted = [r#""Z\u00fcrich""#, r#""\u0041\/\b\f\n\r\t\"\\""#, r#""\ud83d\uDE42""#, "\"é🙂\x7F'\""];
    check(json!({"type": "string"}), &admitted, &[r#""\ud83d""#, r#""\x41""#, "\"\n\"", r#""\ude42""#]);
    check(json!({"type": "string", "maxLength": 1}), &[r#""\ud83d\ude42""#, r#""\n""#], &[r#""\n\n""#]);
    let words = json!({"enum": ["Zürich", "a/b", "🙂", "<\"\x7F>"]});
    let admitted =
        [r#""Z\u00fcrich""#, r#""Z\u00FCrich""#, r#""a\/b""#, r#""\ud83d\ude42""#, r#""\u003c\"\u007f>""#];
    check(words, &admitted, &[r#""Z\u00fdrich""#, r#""\ud83d\ude43""#]);
    check(json!({"pattern": "^[à-ü]+/$"}), &[r#""\u00e0é\u00FC\/""#], &[r#""\u00fd/""#, r#""\u00df/""#]);
    check(json!({"pattern": r"^\S$"}), &[r#""\u001b""#], &[r#""\u00a0""#, r#""\u001e""#]);
    let keyed =
        json!({"properties": {"größe": {"type": "integer"}}, "additionalProperties": {"type": "null"}});
    check(keyed, &[r#"{"gr\u00f6\u00dfe": 1}"#, r#"{"gr\u00f6": null}"#], &[r#"{"\u0067r\u00f6ße": null}"#]);
}

#[test]
fn white_space_is_bounded_whatever_the_schema_asks_for() {
    let schema = json!({"type": "object", "x-guidance": {"whitespace_pattern": " +"}});
    let admitted = ["{\n  \"é\": [1, 2]\n}", "{\r\n\t\"a\" : [ ],\r\n\t\"b\":{}\r\n}", "{ }"];
    check(schema, &admitted, &["{  }", "{\n\n}", "{} ", " {}", "{", &format!("{{\n{}}}", " ".repeat(41))]);
}

#[test]
fn keys_come_in_any_order_and_once() {
    let inner = json!({"properties": {"x": {}, "y": {}}, "required": ["y"]});
    let schema = json!({"properties": {"a": {"type": "integer"}, "b": inner, "c": {}}, "required": ["b"]});
    let admitted = [r#"{"c": 1, "b": {"y": 1, "x": 2}, "a": 3}"#, r#"{"b": {"y": 1}}"#];
    let refused =
        [r#"{"a": 1}"#, r#"{"b": {"x": 1}}"#, r#"{"a": 1, "b": {"y": 1}, "a": 1}"#, r#"{"b": {"y": 1},}"#];
    check(schema, &admitted, &refused);
}

#[test]
fn unlisted_keys_are_ruled_out_unless_the_schema_asks_for_them() {
    let (listed, reference) = (json!({"properties": {"a": {}}}), json!({"$ref": "#/$defs/listed"}));
    let (both, other) = ([r#"{"a": 1, "b": 2}"#], [r#"{"a": 1, "b": 2, "z": 3}"#]);
    for closed in [json!({"anyOf": [reference], "$defs": {"listed": listed}}), listed.clone()] {
        check(closed, &[r#"{"a": 1}"#], &both);
    }
    for with_b in [
        json!({"properties": {"a": {}}, "required": ["b"]}),
        json!({"allOf": [reference, {"properties": {"b": {}}}], "$defs": {"listed": listed}}),
        json!({"$ref": "#/$defs/listed", "required": ["b"], "$defs": {"listed": listed}}),
        json!({"properties": {"a": {}}, "patternProperties": {"^b": {}}}),
        json!({"properties": {"c": {}}, "anyOf": [listed, {"properties": {"b": {}}}]}),
    ] {
        check(with_b, &both, &other);
    }
    for open in [
        json!({"properties": {"a": {}}, "additionalProperties": true}),
        json!({"properties": {"a": {}}, "minProperties": 2}),
        json!({"type": "object"}),
    ] {
        check(open, &other, &[]);
    }
}

#[test]
fn numbers_keep_their_bounds_in_every_notation_of_a_number() {
    let any = ["0", "-0.0", "1E5", "25e-2", "-1.5e+300", "12345678901234567890123"];
    check(json!({"type": "number"}), &any, &["01", "1.", ".5", "1e309", "+1"]);
    let unit = json!({"type": "number", "exclusiveMinimum": 0, "maximum": 1});
    check(
        unit,
        &["1", "1.000", "1e0", "1e-5", "2.5E-07", "0.999"],
        &["0", "0.0", "1.001", "2e0", "1e1", "-1e-5"],
    );
    let int64 = json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX});
    let (within, beyond) =
        (["-9223372036854775808", "9223372036854775807"], ["-9223372036854775809", "9223372036854775808"]);
    check(int64, &within, &beyond);
    check(json!({"type": "number", "minimum": f64::MIN, "maximum": f64::MAX}), &any, &[]);
    check(
        json!({"type": "number", "minimum": 5e-324, "maximum": 1e300}),
        &["1e-300", "1e300"],
        &["0", "1.1e300"],
    );
    check(json!({"minimum": 1, "exclusiveMinimum": true, "type": "integer"}), &["2"], &["1"]);
    check(json!({"enum": [1, 0.00001, -2.5]}), &["1", "1e-05", "0.000010", "-2.50"], &["1e-4", "2.5"]);
    check(json!({"type": "integer", "multipleOf": 7, "maximum": 50}), &["49", "-14"], &["48", "56"]);
    check(json!({"type": "number", "multipleOf": 0.25}), &["1.75", "2"], &["1.7"]);
}

#[test]
fn a_range_admits_exactly_the_numbers_in_it() {
    let values = [
        -1200.0, -10.0, -0.5, -0.031, 0.0, 0.0004, 0.03, 0.031, 0.5, 1.0, 9.0, 9.99, 10.0, 10.5, 1200.0, 1e10,
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..30 {
        let [low, high] = [0..8, 8..values.len()].map(|places| values[random.usize(places)]);
        let (min, max) =
            (random.choice(["minimum", "exclusiveMinimum"]), random.choice(["maximum", "exclusiveMaximum"]));
        let source = json!({"type": "number", min.unwrap(): low, max.unwrap(): high});
        let schema = Schema::new(&source, true).unwrap();
        let guide = guide_for(&schema, &Notation::Json, &BYTES);
        for text in values
            .iter()
            .flat_map(|value| [format!("{value}"), format!("{value:e}")])
            .filter(|text| text != "0e0")
        {
            assert_eq!(
                follows(&BYTES, guide.clone(), &text),
                schema.violation(&text).is_none(),
                "{source} with {text}"
            );
        }
    }
}

/// The validator's engine is the judge.
#[test]
fn a_pattern_admits_what_it_matches() {
    let exact = [
        r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@b$",
        r"\bab\b",
        r"a\B",
        r"^(?=.*a)(?=.*\.).{3,}$",
        r"^(?!-)[ab-]{1,3}(?<!-)$",
        r"(?<=a)b|^-$",
        r"(?<!a)b",
        r"(^|-)a($|\.)",
        r"^((?!ab).)*$",
        r"^(?:(?!-)[ab-]+(?<!-)\.)+$",
        r"^(a(?!b))?b?@",
        r"(?i)^AB?$",
        r"^[^\w]\W?$",
        "",
    ];
    let mut random = fastrand::Rng::with_seed(2);
    for pattern in exact.into_iter().chain([r"^(.)\1$", r"(a(?=\.)|b)+-"]) {
        let schema = Schema::new(&json!({"pattern": pattern}), true).unwrap();
        let guide = guide_for(&schema, &Notation::Json, &BYTES);
        let samples = (0..60)
            .map(|_| (0..random.usize(..5)).map(|_| random.choice(*b"aabb.-@ ").unwrap() as char).collect());
        for text in samples
            .chain(["a.a@b", "- ab", "ab.a-b."].map(String::from))
            .map(|text: String| json!(text).to_string())
        {
            let (is_admitted, fits) =
                (follows(&BYTES, guide.clone(), &text), schema.violation(&text).is_none());
            assert!(
                is_admitted == fits || (is_admitted && !exact.contains(&pattern)),
                "{pattern} with {text}"
            );
        }
    }
}

#[test]
fn formats_are_enforced_and_unknown_ones_passed_over() {
    let cases = [
        ("date", "2024-02-29", "2023-02-29"),
        ("date-time", "2000-02-29T23:59:01.5+01:00", "2024-01-01T24:00:00Z"),
        ("time", "08:30:00Z", "8:30:00Z"),
        ("duration", "P1Y2MT5M", "PT"),
        ("email", "a.b+c@example.org", "a..b@example.org"),
        ("hostname", "a-b.example", "-a.example"),
        ("ipv4", "192.0.2.1", "192.0.2.256"),
        ("ipv6", "2001:db8::192.0.2.1", "1::2::3"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://u@[2001:db8::1]:80/a%20b?c#d", "/a"),
        ("uri-reference", "../a?b", "a b"),
        ("json-pointer", "/a~1b", "a"),
    ];
    for (format, good, bad) in cases {
        check(json!({"format": format}), &[&json!(good).to_string()], &[&json!(bad).to_string()]);
    }
    check(json!({"type": "string", "format": "file-path"}), &[r#""a b""#], &["1"]);
}

#[test]
fn arrays_keep_their_limits() {
    let tuple = [json!({"type": "null"}), json!({"type": "boolean"})];
    for schema in [
        json!({"prefixItems": tuple, "items": {"const": 1}, "minItems": 1, "maxItems": 3}),
        json!({"items": tuple, "additionalItems": {"const": 1}, "minItems": 1, "maxItems": 3}),
    ] {
        check(schema, &["[null]", "[null, true, 1]"], &["[]", "[null, 1]", "[null, true, 1, 1]"]);
    }
    check(json!({"prefixItems": tuple, "items": false}), &["[]", "[null, true]"], &["[null, true, 1]"]);
    let set =
        json!({"items": {"enum": ["a", "b", 1, null]}, "uniqueItems": true, "minItems": 2, "maxItems": 3});
    check(
        set,
        &[r#"[1, "b"]"#, r#"[null, "a", 1]"#],
        &[r#"["a"]"#, r#"["a", "a"]"#, r#"["a", "b", 1, null]"#],
    );
    check(json!({"contains": {"const": 1}, "minContains": 2}), &["[1, 0, 1, 2]"], &["[]", "[1, 0]"]);
    check(json!({"const": [1, {"a": "b", "c": []}]}), &[r#"[1,{"c":[],"a":"b"}]"#], &[r#"[1,{"a":"b"}]"#]);
}

#[test]
fn objects_keep_their_limits() {
    let keys = json!({"a": {}, "b": {}, "c": {}});
    let sized = json!({"properties": keys, "required": ["c"], "minProperties": 2, "maxProperties": 2});
    check(sized, &[r#"{"a": 1, "c": 1}"#], &[r#"{"c": 1}"#, r#"{"a": 1, "b": 1, "c": 1}"#]);
    let patterns = json!({"^a": {"type": "integer"}, "b$": {"minimum": 5}});
    let patterned = json!({"patternProperties": patterns, "additionalProperties": false});
    check(patterned, &[r#"{"a": 1, "ab": 5, "b": "x"}"#], &[r#"{"ab": 1}"#, r#"{"c": 1}"#, r#"{"a": "x"}"#]);
    check(json!({"propertyNames": {"maxLength": 1}}), &[r#"{"é": 1}"#], &[r#"{"ab": 1}"#]);
    check(
        json!({"propertyNames": {"enum": ["a"]}}),
        &[r#"{"a": 1}"#],
        &[r#"{"a": 1, "a": 1}"#, r#"{"b": 1}"#],
    );
    for keyword in ["dependencies", "dependentRequired"] {
        let schema = json!({"properties": {"a": {}, "b": {}}, keyword: {"a": ["b"]}});
        check(schema, &["{}", r#"{"b": 1}"#, r#"{"a": 1, "b": 1}"#], &[r#"{"a": 1}"#]);
    }
}

#[test]
fn choices_and_conditions_are_enforced() {
    check(
        json!({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 2}]}),
        &["1", "2.5"],
        &["3", "1.5"],
    );
    let either =
        json!({"properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]});
    check(either, &[r#"{"a": 1}"#, r#"{"b": 1}"#], &["{}", r#"{"a": 1, "b": 1}"#]);
    let pet =
        |kind, key: &str| json!({"properties": {"kind": {"const": kind}, key: {}}, "required": ["kind"]});
    let pets = json!({"type": "object", "oneOf": [pet("cat", "lives"), pet("dog", "tricks")]});
    check(pets, &[r#"{"lives": 9, "kind": "cat"}"#], &[r#"{"lives": 9, "kind": "dog"}"#]);
    check(json!({"not": {"type": "string"}}), &["1", "{}"], &[r#""a""#]);
    check(
        json!({"type": "string", "not": {"enum": ["a"]}}),
        &[r#""ab""#, r#""""#],
        &[r#""a""#, r#""\u0061""#],
    );
    let conditional = json!({
        "properties": {"kind": {"enum": ["a", "b"]}, "n": {"type": "integer"}},
        "if": {"properties": {"kind": {"const": "a"}}},
        "then": {"properties": {"n": {"maximum": 0}}},
        "else": {"required": ["n"]},
    });
    let admitted = [r#"{"n": -1, "kind": "a"}"#, r#"{"n": 1, "kind": "b"}"#];
    check(conditional, &admitted, &[r#"{"n": 1, "kind": "a"}"#, r#"{"kind": "b"}"#, r#"{"n": 1}"#]);
}

#[test]
fn references_lead_anywhere_within_the_schema() {
    let (one, draft_4) = (json!({"const": 1}), "http://json-schema.org/draft-04/schema#");
    let embedded = json!({"$id": "https://example.org/a.json", "$defs": {"b": one}});
    for schema in [
        json!({"$ref": "#/definitions/a%20b~1c", "definitions": {"a b/c": one}}),
        json!({"$ref": "#one", "$defs": {"a": {"$anchor": "one", "const": 1}}}),
        json!({"$ref": "a.json#/$defs/b", "$defs": {"a": embedded}}),
        json!({"$schema": draft_4, "$ref": "#/a", "type": "string", "a": one}),
    ] {
        check(schema, &["1"], &["2"]);
    }
    let list =
        json!({"type": ["object", "null"], "properties": {"next": {"$ref": "#"}}, "required": ["next"]});
    check(list, &[r#"{"next": {"next": null}}"#], &[r#"{"next": {}}"#]);
    let of_schemas = Schema::new(&json!({"$ref": "http://json-schema.org/draft-07/schema#"}), true).unwrap();
    assert!(
        of_schemas.violation(r#"{"type": "null"}"#).is_none()
            && of_schemas.violation(r#"{"type": 1}"#).is_some()
    );
}

#[test]
fn a_violation_names_the_keyword_and_the_path_but_not_the_value() {
    let schema =
        json!({"properties": {"tags": {"uniqueItems": true}, "name": {"pattern": r"^[\p{L} ]{1,999}$"}}});
    let schema = Schema::new(&schema, true).unwrap();
    let cases = [
        (r#"{"tags": ["secret", "secret"]}"#, "`uniqueItems` does not hold at `#/tags`"),
        (r#"{"name": "secret 1"}"#, "`pattern` does not hold at `#/name`"),
        (r#"{"tags": [{"secret": 1, "secret": 2}]}"#, "an object has the same key twice"),
        (r#"{"tags": "secret"#, "it is not JSON, or it is nested too deeply"),
    ];
    for (text, expected) in cases {
        assert_eq!(schema.violation(text).as_deref(), Some(expected));
    }
    assert_eq!(schema.violation(r#"{"name": "Zoë B"}"#), None);
    let free = Schema::new(&json!({"additionalProperties": {"uniqueItems": true}}), true).unwrap();
    assert_eq!(free.violation(r#"{"secret": [1, 1]}"#).unwrap(), "`uniqueItems` does not hold at `#/*`");
}

#[test]
fn what_a_strict_schema_is_refused_for_is_any_value_in_a_lenient_one() {
    let endless = json!({"type": "array", "items": {"$ref": "#/properties/a"}, "minItems": 1});
    let cases = [
        (json!({"type": "town"}), "`type` at `#/properties/a` must be among"),
        (json!({"$ref": "#/nowhere"}), "`$ref` at `#/properties/a` leads to no part"),
        (json!({"$ref": "other.json"}), "`$ref` at `#/properties/a` leads to no part"),
        (json!({"pattern": "("}), "`pattern` at `#/properties/a` is not a valid"),
        (json!({"patternProperties": {"(": false}}), "`patternProperties` at `#/properties/a` has a key"),
        (json!({"maxLength": "9"}), "`maxLength` at `#/properties/a` must be a whole number"),
        (json!({"anyOf": []}), "`anyOf` at `#/properties/a` must be a list"),
        (json!("string"), "`#/properties/a` must be a schema"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "with `maximum` at `#/properties/a`"),
        (json!({"type": "string", "pattern": "^a$", "minLength": 2}), "no value fits `type` with `pattern`"),
        (json!({"type": "array", "enum": ["x"]}), "no value fits `type` with `enum`"),
        (endless, "no value fits"),
    ];
    for (part, expected) in cases {
        let source =
            json!({"type": "object", "properties": {"a": part, "b": {"type": "null"}}, "required": ["a"]});
        let refusal = Schema::new(&source, true).err().unwrap_or_default();
        assert!(refusal.contains(expected), "{source}: {refusal}");
        let lenient = guide_for(&Schema::of_arguments(&source, false).unwrap(), &Notation::Json, &BYTES);
        check_guide(
            &lenient,
            &BYTES,
            &source,
            &[r#"{"a": "b"}"#, r#"{"a": {"c": 1}}"#],
            &["1", r#"{"a": 1, "b": 1}"#],
        );
    }
    for nonsense in
        [json!({"not": {}}), json!({"$ref": "#"}), json!({"properties": 1, "required": 2}), json!([1])]
    {
        let lenient = guide_for(&Schema::of_arguments(&nonsense, false).unwrap(), &Notation::Json, &BYTES);
        check_guide(&lenient, &BYTES, &nonsense, &["{}"], &["1"]);
    }
}

#[test]
fn a_lenient_schema_may_name_types_as_python_does() {
    let properties = json!({"a": {"type": "List[str]"}, "b": {"type": "float", "required": true}});
    let source = json!({"type": "dict", "properties": properties});
    let guide = guide_for(&Schema::new(&source, false).unwrap(), &Notation::Json, &BYTES);
    check_guide(
        &guide,
        &BYTES,
        &source,
        &[r#"{"a": [], "b": 0.5}"#],
        &[r#"{"a": 1, "b": 1}"#, r#"{"a": []}"#],
    );
}
