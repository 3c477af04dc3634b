//! Python's literals, fenced strings, and arguments that are written one by one.

use super::*;
use crate::text::lark::quoted;

fn sample() -> Value {
    let properties = json!({
        "city": {"enum": ["Zürich", "it's"]},
        "note": {"type": "string", "minLength": 2},
        "flags": {"type": "array", "items": {"type": ["boolean", "null"]}},
        "more": {"type": "object"},
        "limit": {"type": ["string", "null"], "minLength": 9},
    });
    json!({"type": "object", "properties": properties, "required": ["city"]})
}

#[test]
fn python_has_its_own_spellings_and_those_of_json() {
    let guide = guide_for(&Schema::new(&sample(), true).unwrap(), &Notation::Python, &BYTES);
    let admitted = [
        r#"{'flags': [True, false, None], "city": 'it\'s'}"#,
        "{'city': \"it's\", 'note': 'a\n\"b\"\\x41'}",
        r#"{'city': 'Z\xfcrich', 'more': {'a': [1.5e3, "b"]}}"#,
    ];
    check_guide(
        &guide,
        &BYTES,
        &sample(),
        &admitted,
        &["{'city': 'it's'}", "{'city': \"it's'}", "{city: 'Zürich'}"],
    );
}

#[test]
fn a_fenced_string_ends_at_its_marker_whether_that_is_special_or_not() {
    let (schema, quote) = (Schema::new(&sample(), true).unwrap(), r#"<|"|>"#);
    for vocabulary in [BYTES.clone(), with_special(&[quote])] {
        let guide = guide_for(&schema, &Notation::Fenced(quote.into()), &vocabulary);
        let texts = [
            "{note:§a \"b\\\n<§,city:§Zürich§}",
            "{§city§: §it's§, more:{a b:[1,§§],§:§:{}},flags:[true, null]}",
            "{city:§Zürich§,note:§a§bc§}",
            "{city:§Bern§}",
            "{city:§Zürich§,city:§Zürich§}",
        ];
        let texts = texts.map(|text| text.replace('§', quote));
        let texts = texts.each_ref().map(String::as_str);
        check_guide(&guide, &vocabulary, &sample(), &texts[..2], &texts[2..]);
    }
}

pub fn tagged_arguments(schema: &Schema, lark: &mut Lark) -> String {
    let argument = |lark: &mut Lark, key: &str, value| match value {
        ValueRule::Written(value) => format!(r#""<" {key} ">" {value} "</>""#),
        ValueRule::Bare(text) => format!(r#""<" {key} ">" {}"#, lark.until(&text, "</>")),
    };
    let layout = ArgumentLayout {
        notation: &Notation::Json,
        separator: "",
        end: r#"";""#,
        argument: &argument,
        bare_strings: true,
    };
    schema.arguments_rule(lark, &layout).unwrap()
}

#[test]
fn tagged_arguments_come_in_any_order_with_their_strings_bare() {
    let schema = Schema::of_arguments(&sample(), true).unwrap();
    let mut lark = Lark::new(&BYTES.special_ids);
    let arguments = tagged_arguments(&schema, &mut lark);
    let admitted = [
        "<note>a \"b\"\n</><flags>[true]</><city>it's</>;",
        "<city>Zürich</><limit>null</>;",
        "<limit>long enough</><city>Zürich</>;",
    ];
    let refused = [";", "<city>Bern</>;", "<city>it's</><city>it's</>;", "<city>it's</><note>a</>b</>;"];
    check_guide(&guide(&BYTES, lark.finish(&arguments)), &BYTES, &sample(), &admitted, &refused);

    assert!(schema.argument_types().of("city").only_string());
    let limit = schema.argument_types().of("limit");
    assert!(limit.allows_string() && limit.allows(&Value::Null) && !limit.allows(&json!(1)));
}

#[test]
fn keyword_arguments_may_be_none_or_unlisted() {
    let open = json!({"properties": {"n": {"type": "integer"}}, "additionalProperties": {"type": "string"}});
    let cases: [(_, &[_], &[_]); 3] = [
        (open, &["", "n=1", "a='x', n=1, nn=\"y\""], &["n='x'", "n=1, n=2", "n=1, ", "a=1"]),
        (json!({"type": "object", "properties": {}}), &[""], &["a=1"]),
        (Value::Null, &[""], &["a=1"]),
    ];
    for (parameters, admitted, refused) in cases {
        let argument = |_: &mut Lark, key: &str, value| match value {
            ValueRule::Written(value) => format!(r#"{key} "=" {value}"#),
            ValueRule::Bare(_) => unreachable!("the layout has no bare strings"),
        };
        let (notation, separator) = (&Notation::Python, &quoted(", "));
        let layout =
            ArgumentLayout { notation, separator, end: "", argument: &argument, bare_strings: false };
        let mut lark = Lark::new(&BYTES.special_ids);
        let arguments =
            Schema::of_arguments(&parameters, true).unwrap().arguments_rule(&mut lark, &layout).unwrap();
        check_guide(&guide(&BYTES, lark.finish(&arguments)), &BYTES, &parameters, admitted, refused);
    }
}

#[test]
fn a_marker_that_is_added_but_not_special_is_text() {
    let vocabulary = crate::text::tests::with_added(&[], &["<call>"]);
    assert_eq!(vocabulary.encode("<call>", false).unwrap().len(), 1);
    let (mut lark, source) = (Lark::new(&vocabulary.special_ids), json!({"type": "string"}));
    let value = Schema::new(&source, true).unwrap().rule(&mut lark, &Notation::Json);
    let start = format!("{} {value} {}", lark.until("TEXT", "<call>"), lark.marker("<call>"));
    let guide = guide(&vocabulary, lark.finish(&start));
    check_guide(&guide, &vocabulary, &source, &[r#"a<call>"b<call>"<call>"#], &[r#"a<call>"</s>"<call>"#]);
}

#[test]
fn the_types_of_unlisted_arguments_reach_the_launcher() {
    let by_pattern = json!({"^n_": {"type": "integer"}, "^s_": {"type": "string"}});
    let parameters = json!({"properties": {"a": {"type": "boolean"}}, "patternProperties": by_pattern});
    let sent =
        serde_json::to_string(&Schema::of_arguments(&parameters, true).unwrap().argument_types()).unwrap();
    let types: ArgumentTypes = serde_json::from_str(&sent).unwrap();
    assert_eq!(
        ["a", "n_1", "s_1"].map(|key| types.of(key)),
        ["boolean", "integer", "string"].map(Types::named)
    );
}
