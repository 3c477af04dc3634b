//! Scripted answers in every style: the grammar admits them, and they read alike wherever they are cut.

use super::{
    Decoder, Vocabulary,
    grammar::tests::admits_in,
    lark::quoted,
    tests::with_special,
    thinking::{self, Reader, Thinking},
    tools::{Function, Part, Rules, Style},
};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Map, Value, json};
use std::sync::Arc;

const THINK: thinking::Style = thinking::Style::Think;
const STYLES: [(thinking::Style, Style); 8] = [
    (THINK, Style::Hermes),
    (THINK, Style::Llama3),
    (THINK, Style::Mistral),
    (THINK, Style::MistralArgs),
    (THINK, Style::QwenXml),
    (THINK, Style::Glm),
    (thinking::Style::Gemma4, Style::Gemma4),
    (thinking::Style::Harmony, Style::Harmony),
];
const WITHOUT_JSON: [Style; 3] = [Style::QwenXml, Style::Glm, Style::Gemma4];
const AWKWARD: &[&str] =
    &["a", "é日", " ", "\n", "<", "</", "<|", "{", "}", "\"", "\\", "1", "null", ",", ":"];

#[derive(Debug, Default, PartialEq)]
struct Answer {
    thought: String,
    said: String,
    calls: Vec<Value>,
}

fn parameters() -> Value {
    let properties = json!({
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "on": {"type": "boolean"},
        "list": {"type": "array", "items": {"$ref": "#/$defs/item"}},
    });
    let item = json!({"type": "object", "properties": {"name": {"type": "string"}}});
    json!({"properties": properties, "required": ["text"], "$defs": {"item": item}})
}

fn rules(style: Style, parameters: Value) -> Rules {
    let functions = vec![Function { name: "f".into(), parameters, strict: true }];
    Rules { style, functions, must_call: false, several: true, answer: None }
}

fn vocabularies((thinking, style): (thinking::Style, Style)) -> [Arc<Vocabulary>; 2] {
    let mut markers = [thinking.markers(), style.markers()].concat();
    markers.sort_unstable();
    markers.dedup();
    [with_special(&[]), with_special(&markers)]
}

fn gemma_value(value: &Value) -> String {
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", items.iter().map(gemma_value).collect::<Vec<_>>().join(",")),
        Value::Object(pairs) => {
            let pairs: Vec<_> =
                pairs.iter().map(|(key, value)| format!("{key}:{}", gemma_value(value))).collect();
            format!("{{{}}}", pairs.join(","))
        }
        _ => value.to_string(),
    }
}

fn call_text(style: Style, arguments: &Value) -> String {
    let tagged = |pair: fn(&str, &str) -> String| -> String {
        let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        arguments.as_object().unwrap().iter().map(|(key, value)| pair(key, &plain(value))).collect()
    };
    let object = |key| format!(r#"{{"name": "f", {}: {arguments}}}"#, quoted(key));
    match style {
        Style::Hermes => format!("<tool_call>\n{}\n</tool_call>", object("arguments")),
        Style::Llama3 => object("parameters"),
        Style::Mistral => object("arguments"),
        Style::MistralArgs => format!("[TOOL_CALLS]f[ARGS]{arguments}"),
        Style::QwenXml => {
            let pairs = tagged(|key, value| format!("<parameter={key}>\n{value}\n</parameter>\n"));
            format!("<tool_call>\n<function=f>\n{pairs}</function>\n</tool_call>")
        }
        Style::Glm => {
            let pairs =
                tagged(|key, value| format!("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"));
            format!("<tool_call>f\n{pairs}</tool_call>")
        }
        Style::Gemma4 => format!("<|tool_call>call:f{}<tool_call|>", gemma_value(arguments)),
        Style::Harmony if arguments.get("on").is_some() => {
            format!(" to=functions.f<|channel|>commentary json<|message|>{arguments}")
        }
        Style::Harmony => {
            format!("<|channel|>commentary to=functions.f <|constrain|>json<|message|>{arguments}")
        }
    }
}

/// As a model of this style writes the answer.
fn written(style: Style, Answer { thought, said, calls }: &Answer) -> String {
    let each: Vec<_> = calls.iter().map(|arguments| call_text(style, arguments)).collect();
    let message = |channel, text| format!("<|channel|>{channel}<|message|>{text}<|end|><|start|>assistant");
    let thinking = match style {
        _ if thought.is_empty() => String::new(),
        Style::Gemma4 => format!("<|channel>thought\n{thought}\n<channel|>"),
        Style::Harmony => message("analysis", thought),
        _ => format!("<think>\n{thought}\n</think>\n\n"),
    };
    let answer = match style {
        Style::Harmony if calls.is_empty() => format!("<|channel|>final<|message|>{said}"),
        Style::Harmony if !said.is_empty() => message("commentary", said) + &each[0],
        Style::Llama3 => said.clone() + &each.join("; "),
        Style::Mistral if !calls.is_empty() => format!("{said}[TOOL_CALLS][{}]", each.join(", ")),
        Style::Hermes | Style::QwenXml | Style::Glm => said.clone() + &each.join("\n"),
        _ => said.clone() + &each.concat(),
    };
    thinking + &answer
}

fn read(thinking: thinking::Style, rules: &Rules, pieces: &[String]) -> Answer {
    let (mut reader, mut parser) =
        (Reader::new(Thinking::after(thinking, "", None)), rules.parser().unwrap());
    let mut answer = Answer::default();
    for (piece, last) in pieces.iter().map(|piece| (piece.as_str(), false)).chain([("", true)]) {
        let split = reader.push(piece, last);
        answer.thought += &split.thought;
        for part in parser.push(&split.answer, last) {
            match part {
                Part::Text(text) => answer.said += &text,
                Part::Call { arguments, .. } => answer.calls.push(arguments.parse().unwrap()),
            }
        }
    }
    answer
}

fn cut(text: &str, widths: &[usize]) -> Vec<String> {
    let mut rest = text.chars();
    let pieces = widths.iter().cycle().map(|&width| rest.by_ref().take(width).collect::<String>());
    pieces.take_while(|piece| !piece.is_empty()).collect()
}

fn awkward() -> impl Strategy<Value = String> {
    vec(select(AWKWARD), 0..6).prop_map(|parts| parts.concat())
}

fn answers(style: Style) -> impl Strategy<Value = Answer> {
    let arguments = (awkward(), any::<Option<i16>>(), any::<Option<bool>>(), vec(awkward(), 0..3)).prop_map(
        |(text, count, on, names)| {
            let list: Vec<_> = names.iter().map(|name| json!({"name": name})).collect();
            let mut all: Map<_, _> =
                json!({"text": text, "count": count, "on": on, "list": list}).as_object().cloned().unwrap();
            all.retain(|_, value| !value.is_null());
            Value::Object(all)
        },
    );
    let calls = vec(arguments, 0..if style == Style::Harmony { 2 } else { 3 });
    (awkward(), awkward(), any::<bool>(), calls).prop_map(move |(thought, said, speaks, calls)| {
        let speaks = calls.is_empty() || (speaks && style != Style::Llama3);
        let said = if speaks { format!("So{}", said.trim_end()) } else { String::new() };
        Answer { thought: thought.trim().into(), said, calls }
    })
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let outcome = proptest::test_runner::TestRunner::new(seeded(cases)).run(&strategy, |value| {
        test(value);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_scripted_answer_cut_at_any_token_reads_as_it_does_whole() {
    for (thinking, style) in STYLES {
        let (rules, vocabularies) = (rules(style, parameters()), vocabularies((thinking, style)));
        check(40, (answers(style), vec(1..9usize, 1..4)), |(answer, widths)| {
            let text = written(style, &answer);
            assert_eq!(read(thinking, &rules, std::slice::from_ref(&text)), answer, "{text}");
            assert_eq!(read(thinking, &rules, &cut(&text, &widths)), answer, "{text}");
            for vocabulary in &vocabularies {
                let mut decoder = Decoder::new(vocabulary.clone(), &[]);
                let ids = vocabulary.encode(&text, false).unwrap();
                let tokens: Vec<_> = ids.into_iter().map(|id| decoder.push(id)).collect();
                assert_eq!(read(thinking, &rules, &tokens), answer, "{text}");
                // An answer that runs out of tokens may end anywhere.
                let begun = &tokens[..tokens.len() * widths[0] / 9];
                assert_eq!(
                    read(thinking, &rules, begun),
                    read(thinking, &rules, &[begun.concat()]),
                    "{text}"
                );
            }
        });
    }
}

#[test]
fn markers_in_any_disorder_read_alike_wherever_they_are_cut() {
    for (thinking, style) in STYLES {
        let call = call_text(style, &json!({"text": "a", "count": 1}));
        let (head, tail) = call.split_at(call.len() / 2);
        let words =
            [&call, head, tail, "thought", "analysis", "final", " to=functions.f", "a", " ", "\n", "<"];
        let fragments = [&words[..], &thinking.markers(), &style.markers()].concat();
        let fragments: Vec<_> = fragments.into_iter().map(String::from).collect();
        let rules = rules(style, parameters());
        check(400, (vec(select(fragments), 0..9), vec(1..9usize, 1..4)), |(fragments, widths)| {
            let text = fragments.concat();
            assert_eq!(
                read(thinking, &rules, &cut(&text, &widths)),
                read(thinking, &rules, std::slice::from_ref(&text)),
                "{text}"
            );
        });
    }
}

#[test]
fn each_styles_grammar_admits_its_scripted_answers_and_a_forced_call_waits_for_the_thinking() {
    for (thinking, style) in STYLES {
        for vocabulary in vocabularies((thinking, style)) {
            check(3, answers(style), |answer| {
                let text = written(style, &answer);
                let admits = |must_call| {
                    let rules = Rules { must_call, ..rules(style, parameters()) };
                    let grammar = rules.grammar(&vocabulary, Some(Thinking::after(thinking, "", None)));
                    admits_in(&vocabulary, grammar.unwrap(), &text)
                };
                assert_eq!([admits(false), admits(true)], [true, answer.said.is_empty()], "{text}");
            });
        }
    }
}

#[test]
fn arguments_that_are_not_json_are_held_to_their_schema_and_typed_by_it() {
    let properties = json!({
        "id": {"type": "string", "pattern": r"^\d+$", "maxLength": 3},
        "unit": {"anyOf": [{"enum": ["km", ""]}, {"type": "null"}]},
        "size": {"type": ["string", "integer"]},
        "low": {"type": "number", "maximum": 5},
        "pair": {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 2},
        "tree": {"$ref": "#/$defs/tree"},
    });
    let tree = json!({"type": "object", "properties": {"left": {"$ref": "#/$defs/tree"}}});
    let mut schema = json!({"properties": properties, "required": ["id"], "$defs": {"tree": tree}});
    schema["additionalProperties"] = json!({"type": "boolean"});
    let valid = [
        json!({"id": "007"}),
        json!({"unit": null, "low": 1.5, "id": "1", "size": 12}),
        json!({"id": "1", "unit": "", "size": "1.5", "more": true, "identity": false}),
        json!({"tree": {"left": {"left": {}}}, "pair": ["a", "b"], "unit": "km", "id": "1"}),
    ];
    let wrong = [
        json!({"id": "1234"}),
        json!({"id": "a"}),
        json!({"unit": "mi"}),
        json!({"low": 6}),
        json!({"low": true}),
        json!({"pair": ["a"]}),
        json!({"tree": {"right": {}}}),
        json!({"more": 1}),
    ];
    for styles @ (thinking, style) in STYLES.into_iter().filter(|(_, style)| WITHOUT_JSON.contains(style)) {
        let rules = Rules { must_call: true, ..rules(style, schema.clone()) };
        for vocabulary in vocabularies(styles) {
            let admits = |arguments: &Value| {
                admits_in(
                    &vocabulary,
                    rules.grammar(&vocabulary, None).unwrap(),
                    &call_text(style, arguments),
                )
            };
            for arguments in &valid {
                assert!(admits(arguments), "{style:?} {arguments}");
                assert_eq!(
                    read(thinking, &rules, &[call_text(style, arguments)]).calls,
                    std::slice::from_ref(arguments)
                );
            }
            for mut arguments in wrong.clone() {
                arguments.as_object_mut().unwrap().entry("id").or_insert("1".into());
                assert!(!admits(&arguments), "{style:?} {arguments}");
            }
            assert!(!admits(&json!({"low": 1})), "{style:?}");
        }
    }
}

#[test]
fn a_value_may_mention_its_closing_tag_and_qwen_may_write_python() {
    let cases = [
        (Style::QwenXml, json!({"text": "</parameter> ends it"})),
        (Style::Glm, json!({"text": "a", "list": [{"name": "</arg_value>"}]})),
        (Style::Gemma4, json!({"text": "}<tool_call|>"})),
    ];
    for (style, arguments) in cases {
        let pieces = cut(&call_text(style, &arguments), &[1]);
        assert_eq!(read(THINK, &rules(style, parameters()), &pieces).calls, [arguments]);
    }
    let (rules, vocabulary) = (rules(Style::QwenXml, parameters()), with_special(&[]));
    let text = call_text(Style::QwenXml, &json!({"text": "True", "on": "True"}));
    assert!(admits_in(&vocabulary, rules.grammar(&vocabulary, None).unwrap(), &text));
    assert_eq!(read(THINK, &rules, &[text]).calls, [json!({"text": "True", "on": true})]);
}

#[test]
fn what_cannot_be_kept_is_named_if_the_function_is_strict_and_endless_schemas_end() {
    let vocabulary = with_special(&[]);
    let dated = json!({"properties": {"day": {"type": "string", "format": "date"}}});
    let endless = json!({"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}], "examples": []}}});
    for style in WITHOUT_JSON {
        let mut rules = rules(style, dated.clone());
        assert!(
            rules.grammar(&vocabulary, None).err().unwrap().starts_with("in `f`, `format` cannot be kept")
        );
        rules.functions[0].strict = false;
        let text = call_text(style, &json!({"day": "soon"}));
        assert!(admits_in(&vocabulary, rules.grammar(&vocabulary, None).unwrap(), &text));
        rules.functions = (0..512)
            .map(|at| Function { name: format!("f{at}"), parameters: endless.clone(), strict: false })
            .collect();
        assert!(rules.grammar(&vocabulary, None).err().unwrap().contains("without end"));
    }
}

#[test]
fn many_functions_many_keys_and_long_lists_of_words_compile() {
    let vocabulary = with_special(&[]);
    let mut properties: Map<_, _> =
        (0..70).map(|key| (format!("k{key}"), json!({"type": "string"}))).collect();
    properties["k0"] = json!({"enum": (0..600).map(|word| format!("w{word}")).collect::<Vec<_>>()});
    let other = |at: i32| {
        let parameters = json!({"properties": {"n": {"type": "integer", "maximum": at}}});
        Function { name: format!("f{at}"), parameters, strict: true }
    };
    for style in WITHOUT_JSON {
        let mut rules = rules(style, json!({"properties": properties}));
        rules.functions.extend((0..511).map(other));
        let text = call_text(style, &json!({"k69": "a", "k0": "w599", "k63": "b"}));
        assert!(admits_in(&vocabulary, rules.grammar(&vocabulary, None).unwrap(), &text), "{style:?}");
    }
}
