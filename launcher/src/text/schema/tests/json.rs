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
