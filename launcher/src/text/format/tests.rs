//! Learnt formats against their templates: what a template writes is admitted and read back, and whatever the
//! grammar admits is read as valid calls.

use super::{CallEvent, Callable, ExpectedReply, Function, Origin, Symbol};
use crate::heap::tally::allocated_by;
use crate::text::{
    Decoder, Vocabulary,
    chat::{
        Chat, Ending, PromptOptions,
        tests::{chat_with, markers_in, template, templates, tool},
    },
    conversation::{Call, Conversation, Message, Part, Role},
    grammar::{Matcher, allows, tests::guide},
    schema::Source,
    specification::{AnswerFormat, Specification, Width},
    tests::with_added,
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{RngSeed, TestRunner},
};
use serde_json::{Value, json};
use std::sync::{Arc, LazyLock};

pub fn seeded<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Default::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        test(value);
        Ok(())
    });
    outcome.unwrap();
}

#[derive(Debug, Default, PartialEq)]
struct Reply {
    thought: String,
    text: String,
    calls: Vec<(String, Value)>,
}

fn reply(thought: &str, text: &str, calls: &[(&str, Value)]) -> Reply {
    let calls = calls.iter().map(|(name, arguments)| (name.to_string(), arguments.clone())).collect();
    Reply { thought: thought.into(), text: text.into(), calls }
}

fn parameters() -> Value {
    let item =
        json!({"type": "object", "properties": {"name": {"type": "string"}, "at": {"type": "number"}}});
    let properties = json!({
        "text": {"type": "string"},
        "unit": {"enum": ["km", "none", null]},
        "count": {"type": "integer"},
        "on": {"type": "boolean"},
        "list": {"type": "array", "items": item},
    });
    json!({"type": "object", "properties": properties, "required": ["text"]})
}

/// A model with a template, whose tokenizer has the template's markers as special tokens or not at all.
struct Model {
    name: String,
    chat: Chat,
    vocabulary: Arc<Vocabulary>,
}

impl Model {
    fn new(name: &str, source: &str, with_tokens: bool, declared: Option<&Value>) -> Self {
        // All share two vocabularies, since setting one up for grammars takes long.
        static VOCABULARIES: LazyLock<[Arc<Vocabulary>; 2]> = LazyLock::new(|| {
            let sources: String = templates(true).into_iter().map(|(_, source)| source).collect();
            [with_added(&[], &[]), with_added(&markers_in(&sources), &[])]
        });
        let vocabulary = VOCABULARIES[usize::from(with_tokens)].clone();
        Self {
            name: format!("{name}, {} tokens", if with_tokens { "with" } else { "without" }),
            chat: chat_with(source, &vocabulary, declared),
            vocabulary,
        }
    }

    fn all(published: bool) -> impl Iterator<Item = Self> {
        let both = |(name, source): (String, String)| {
            [false, true].map(|tokens| Self::new(&name, &source, tokens, None))
        };
        templates(published).into_iter().flat_map(both)
    }

    fn render(&self, replies: &[Message], ending: Ending) -> String {
        let tools = vec![tool("find", "Finds it", parameters()), tool("find_all", "Finds all", json!({}))];
        let messages = [&[Message::with_text(Role::User, "Hello")], replies].concat();
        let options = PromptOptions { ending, thinks: Some(true), ..Default::default() };
        self.chat.render(Conversation { messages, tools }, options).unwrap().text
    }

    fn expected(&self, is_required: bool) -> ExpectedReply {
        let function =
            |name: &str, schema| Function { name: name.into(), schema: Source::of_arguments(&schema, true) };
        let functions = vec![function("find", parameters()), function("find_all", json!({"properties": {}}))];
        let types = functions.iter().map(|function| function.schema.compile().unwrap().argument_types());
        let expected = ExpectedReply {
            argument_types: types.collect(),
            ..ExpectedReply::new(
                self.chat.format(true).clone(),
                Some(Callable::new(functions, is_required, true)),
            )
        };
        expected.after_prompt(&self.render(&[], Ending::NewTurn), None)
    }

    /// A reply as the model would write it after the prompt: its thinking as the format has it, and then the
    /// calls as the template itself writes them, where it does.
    fn writes(&self, thought: &str, calls: &[(&str, Value)]) -> String {
        let (format, expected) = (self.chat.format(true), self.expected(false));
        let calls =
            calls.iter().map(|(name, arguments)| Call::from_text("abcdefghi", name, &arguments.to_string()));
        let calls: Vec<_> = calls.collect();
        let thinking = format.thinking.as_ref().filter(|_| expected.may_think()).map(|span| {
            let open = if expected.reader().is_thinking() { String::new() } else { span.open.written() };
            format!("{open}\n{thought}\n{}", span.close.written())
        });
        let rendered = self.render(
            &[Message::new(Role::Assistant, calls.iter().cloned().map(Part::Call).collect())],
            Ending::Closed,
        );
        let rendered = rendered.rsplit_once("Hello").unwrap().1;
        let by_format = format.write_calls(&calls);
        let first = super::units::split(&self.vocabulary, &by_format).remove(0).text;
        let start = rendered.find("find").and_then(|name| rendered[..name + "find".len()].rfind(&first));
        let written = match start.filter(|_| format.calls_origin == Origin::ChatTemplate) {
            Some(start) => until_calls_end(self, &rendered[start..]),
            None => by_format,
        };
        thinking.unwrap_or_default() + &written
    }

    fn guide(&self, expected: &ExpectedReply, answer: Option<AnswerFormat>) -> Matcher {
        let specification = Specification { answer, reply: Some(expected.rules()) };
        guide(&self.vocabulary, specification.grammar(&self.vocabulary.special_ids, Width::Exact).unwrap().0)
    }

    /// How much of the text the grammar lets a model write, if not all of it and then its end token.
    fn refuses(&self, mut guide: Matcher, text: &str) -> Option<String> {
        let (ids, mut mask) = (self.vocabulary.encode(text, false).unwrap(), guide.mask());
        for (at, &id) in ids.iter().chain(&[END]).enumerate() {
            if !allows(&mask, id) {
                return Some(self.vocabulary.decode(&ids[..at]));
            } else if id != END {
                mask = guide.mask_after(id).unwrap();
            }
        }
        None
    }

    /// Reads the text token by token and whole, which must give the same.
    fn read(&self, expected: &ExpectedReply, text: &str) -> Reply {
        let mut decoder = Decoder::new(self.vocabulary.clone(), &[]);
        let tokens = self.vocabulary.encode(text, false).unwrap().into_iter().map(|id| {
            match self.vocabulary.is_special(id) {
                true => vec![Symbol::Token(id)],
                false => decoder.push(id).chars().map(Symbol::Char).collect(),
            }
        });
        let tokens: Vec<_> = tokens.collect();
        let streamed = read_pieces(expected, &tokens);
        assert_eq!(streamed, read_pieces(expected, &[tokens.concat()]), "{}: {text}", self.name);
        streamed
    }

    #[track_caller]
    fn assert_means(&self, text: &str, meant: &Reply) {
        let expected = self.expected(false);
        assert_eq!(self.refuses(self.guide(&expected, None), text), None, "{}: {text}", self.name);
        assert_eq!(&self.read(&expected, text), meant, "{}: {text}", self.name);
    }
}

const END: u32 = 257;

/// Cuts the end of the turn off a template's calls.
fn until_calls_end(model: &Model, rendered: &str) -> String {
    let mut expected = model.expected(false);
    expected.phase = super::expected::Phase::Between;
    let (mut reader, mut symbols, mut end) =
        (expected.reader(), Symbol::of_text(&model.vocabulary, rendered), 0);
    for (at, &symbol) in symbols.iter().enumerate() {
        if reader.push([symbol], false).calls.iter().any(|event| matches!(event, CallEvent::Ended { .. })) {
            end = at + 1;
        }
    }
    symbols.truncate(if end == 0 { symbols.len() } else { end });
    let spell = |symbol: Symbol| match symbol {
        Symbol::Char(character) => character.to_string(),
        Symbol::Token(id) => model.vocabulary.decode(&[id]),
    };
    symbols.into_iter().map(spell).collect()
}

fn read_pieces(expected: &ExpectedReply, pieces: &[Vec<Symbol>]) -> Reply {
    let (mut reader, mut all, mut streamed) = (expected.reader(), Reply::default(), String::new());
    for (piece, is_last) in pieces.iter().map(|piece| (&piece[..], false)).chain([(&[][..], true)]) {
        let reading = reader.push(piece.iter().copied(), is_last);
        all.thought += &reading.thought;
        all.text += &reading.text;
        for event in reading.calls {
            match event {
                CallEvent::Began { .. } => streamed.clear(),
                CallEvent::Arguments(more) => streamed += &more,
                CallEvent::Ended { name, arguments } => {
                    assert_eq!(streamed, arguments);
                    all.calls.push((name, arguments.parse().unwrap_or(Value::String(arguments))));
                }
                CallEvent::BrokeOff { text } => all.calls.push(("broke off".into(), text.into())),
            }
        }
    }
    all
}

#[test]
fn what_each_template_writes_is_admitted_and_read_back() {
    let arguments =
        json!({"on": true, "text": "a \"b\".py\n<é> c's", "list": [{"at": 0.5, "name": "x"}], "count": -2});
    // One published template fails on any message from the assistant, in transformers too.
    for model in Model::all(true).filter(|model| !model.name.starts_with("MiroThinker")) {
        let calls = [("find", arguments.clone()), ("find_all", json!({}))];
        let format = model.chat.format(true);
        let shows_two = format.calls.separator.is_some()
            && !model.name.to_lowercase().contains("llama3")
            && !model.name.contains("Llama-3");
        let calls = &calls[..1 + usize::from(shows_two)];
        let thought = if model.expected(false).may_think() { "Hm {é}.\n\nA find may help." } else { "" };
        model.assert_means(&model.writes(thought, calls), &reply(thought, "", calls));
    }
}

#[test]
fn awkward_strings_survive_every_format_that_can_hold_them() {
    let pieces =
        ["a", "é日", " ", "\n", "<", "</", "<|", "{", "}", "\"", "\\", "1", "null", ",", ":", ")", "'"];
    for model in Model::all(false).filter(|model| !model.name.starts_with("pythonic")) {
        seeded(3, vec(select(pieces.to_vec()), 0..8), |pieces| {
            let calls = [(
                "find",
                json!({"text": pieces.concat(), "list": [{"name": pieces.concat()}], "unit": null}),
            )];
            model.assert_means(&model.writes("", &calls), &reply("", "", &calls));
        });
    }
}

#[test]
fn whatever_the_grammar_admits_is_read_as_valid_calls() {
    let liked = with_added(&[], &[]).encode("\"'<>/{}[](),:= \n", false).unwrap();
    let validator = |name: &str| {
        Source::of_arguments(&if name == "find" { parameters() } else { json!({}) }, true).validator()
    };
    for model in Model::all(false) {
        let mut expected = model.expected(true);
        expected.phase = super::expected::Phase::Between;
        let example = model.writes("", &[("find", json!({"text": "", "on": true}))]);
        let example = model.vocabulary.encode(&example, false).unwrap();
        let (guide, mut random, mut finished) =
            (model.guide(&expected, None), fastrand::Rng::with_seed(1), 0);
        for _ in 0..12 {
            let (mut guide, mut ids) = (guide.clone(), Vec::new());
            let mut mask = guide.mask();
            while ids.len() < 400 && !allows(&mask, END) {
                // Where the model is free it would never stop, so there it writes a piece of a real call.
                let allowed: Vec<_> = (0..8 * mask.len() as u32).filter(|&id| allows(&mask, id)).collect();
                let is_liked = |id: &u32| *id > END || liked.contains(id);
                let wishes = match random.u8(..4) {
                    0 | 1 if allowed.len() > 100 => example[random.usize(..example.len())..].to_vec(),
                    2 => Vec::from_iter(
                        random.choice(Vec::from_iter(allowed.iter().copied().filter(is_liked))),
                    ),
                    _ => Vec::from_iter(random.choice(allowed)),
                };
                for id in wishes {
                    if !allows(&mask, id) {
                        break;
                    }
                    ids.push(id);
                    mask = guide.mask_after(id).unwrap_or_else(|cause| panic!("{}: {cause}", model.name));
                }
            }
            if allows(&mask, END) {
                let text = model.vocabulary.decode(&ids);
                let Reply { calls, text: said, .. } = model.read(&expected, &text);
                assert!(!calls.is_empty() && said.is_empty(), "{}: {text:?} {said:?}", model.name);
                for (name, arguments) in calls {
                    assert!(name.starts_with("find"), "{}: {text:?}", model.name);
                    assert_eq!(
                        validator(&name).violation(&arguments.to_string()),
                        None,
                        "{}: {text:?} {arguments}",
                        model.name
                    );
                }
                finished += 1;
            }
        }
        assert!(finished > 0, "{}", model.name);
    }
}

#[test]
fn the_slips_that_models_make_lose_no_call() {
    let (call, json) = (("find", json!({"text": "x"})), r#"{"name": "find", "arguments": {"text": "x"}}"#);
    let (one, two) = (std::slice::from_ref(&call), &[call.clone(), call.clone()]);
    let xml = "<function=find>\n<parameter=text>\nx\n</parameter>\n</function>";
    let cases = [
        ("qwen", format!("<tool_call>[{json}, {json}]</tool_call>"), reply("", "", two)),
        ("qwen", format!("<tool_call>{json}\n{json}"), reply("", "", two)),
        ("qwen", format!("{json}\n</tool_call>"), reply("", "", one)),
        (
            "qwen",
            r#"So<tool_call>{"parameters":{"text":"x"},"name":"find"}</tool_call>"#.into(),
            reply("", "So", one),
        ),
        ("qwen_xml", format!("Hm\n<tool_call>\n{xml}\n</tool_call>"), reply("Hm", "", one)),
        ("qwen_xml", format!("Hm\n<tool_call>\n{xml}\n</tool_call>\n</think>\n"), reply("Hm", "", one)),
        (
            "qwen_xml",
            format!("Hm</think>Let me see.\n\n{xml}\n</tool_call>"),
            reply("Hm", "Let me see.", one),
        ),
        (
            "qwen_xml",
            "</think><tool_call><function=find><parameter=text>x</parameter></function>".into(),
            reply("", "", one),
        ),
        (
            "glm",
            "<tool_call> find <arg_key>text</arg_key><arg_value>x</arg_value> </tool_call>".into(),
            reply("", "", one),
        ),
        ("llama3", format!("{json}; {json}"), reply("", "", two)),
        ("llama3", json.replacen('{', r#"{"type": "function", "#, 1), reply("", "", one)),
        ("mistral", format!("[TOOL_CALLS]{json}"), reply("", "", one)),
        ("pythonic", "One moment. [find(\n  text='x',\n)]".into(), reply("", "One moment.", one)),
        ("gemma4", r#"call:find{text: <|"|>x<|"|>}"#.into(), reply("", "", one)),
        (
            "harmony",
            r#"<|channel|>analysis to=functions.find<|message|>{"text": "x"}"#.into(),
            reply("", "", one),
        ),
    ];
    for (name, text, meant) in cases {
        for with_tokens in [false, true] {
            Model::new(name, &template(name), with_tokens, None).assert_means(&text, &meant);
        }
    }
}

#[test]
fn text_that_only_speaks_of_calls_stays_text() {
    let cases = [
        ("qwen", "", "Write <tool_call> like so. \n"),
        ("qwen", "", r#"{"name": "Ada", "born": 1815}"#),
        ("qwen", "", r#"Like {"name": "find", "arguments": {}}"#),
        ("glm", "A <tool_call> may help, or <tool_call>finding it.", "Is <think> a tag?"),
        ("pythonic", "", "[find more](here), or [1, 2]"),
    ];
    for (name, thought, text) in cases {
        let written =
            if thought.is_empty() { text.into() } else { format!("<think>{thought}</think>\n{text}") };
        Model::new(name, &template(name), false, None).assert_means(&written, &reply(thought, text, &[]));
    }
}

#[test]
fn a_string_may_mention_its_closing_tag_and_arguments_stream_before_the_call_ends() {
    for (name, text) in [
        ("qwen_xml", "</parameter> ends it"),
        ("qwen_xml", "<p>\n <parameter>1</parameter>\n <parameter a>\n </parameter></p>"),
        ("glm", "</arg_value> too"),
        ("gemma4", "}<tool_call|>"),
    ] {
        let (model, calls) =
            (Model::new(name, &template(name), false, None), [("find", json!({"text": text}))]);
        let written = model.writes("", &calls);
        model.assert_means(&written, &reply("", "", &calls));
        let begun = Symbol::of_text(&model.vocabulary, &written[..written.find(text).unwrap() + text.len()]);
        let events = model.expected(false).reader().push(begun, false).calls;
        assert!(
            matches!(&events[..], [CallEvent::Began { .. }, CallEvent::Arguments(json)] if json.ends_with(text.lines().last().unwrap()))
        );
    }
}

#[test]
fn a_format_holds_from_where_the_thinking_ends() {
    let analysis = "<|channel|>analysis<|message|>{ Hm<|end|><|start|>assistant<|channel|>final<|message|>";
    let cases = [
        ("glm", "\n<think>\n{ Hm\n</think>\n\n", "", true),
        ("glm", "", "", true),
        ("glm", "Hm</think>", "", false),
        ("qwen_xml", "{ Hm</think>", "", true),
        ("qwen_xml", "", "", false),
        ("gemma4", "<|channel>thought\n{ Hm<channel|>", "", true),
        ("harmony", analysis, "", true),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>", "", true),
        ("typed_tags", "<x:ponder>Hm</x:ponder>\n<x:reply>", "</x:reply>", true),
        ("recipients", " to=itself<|says|>Hm<|more|><|from|>model to=user<|says|>", "", true),
    ];
    for (name, before, after, is_admitted) in cases {
        for with_tokens in [false, true] {
            let model = Model::new(name, &template(name), with_tokens, None);
            let expected = ExpectedReply { callable: None, ..model.expected(false) };
            let array = || AnswerFormat::Json(Source::of_value(&json!({"type": "array"}), true));
            for (grammar, right, wrong) in
                [(array(), "[1]", "a/1"), (AnswerFormat::Regex(r"^a/\d$".into()), "a/1", "[1]")]
            {
                let (guide, text) =
                    (model.guide(&expected, Some(grammar)), format!("{before}{right}{after}"));
                assert_eq!(
                    model.refuses(guide.clone(), &text).is_none(),
                    is_admitted,
                    "{}: {text}",
                    model.name
                );
                assert!(model.refuses(guide, &format!("{before}{wrong}{after}")).is_some());
                assert!(!is_admitted || model.read(&expected, &text).text == right, "{}: {text}", model.name);
            }
        }
    }
}

#[test]
fn only_the_end_of_a_prompt_says_where_the_reply_begins() {
    use super::expected::Phase::*;
    let cases = [
        ("user: what is <think>?\nassistant:", None, Start),
        ("assistant\n<think>\n", None, Thinking),
        ("assistant\n<think>\n\n</think>\n\n", None, Between),
        ("assistant\n<think>Well", Some("<think>Well"), Thinking),
        ("assistant\n<think>\nWell", Some("Well"), Thinking),
        ("assistant\nWrite <think>", Some("Write <think>"), Content),
    ];
    let model = Model::new("glm", &template("glm"), false, None);
    for (prompt, continued, phase) in cases {
        assert_eq!(model.expected(false).after_prompt(prompt, continued).phase, phase, "{prompt}");
    }
}

#[test]
fn thinking_is_learnt_behind_an_effort_and_where_every_message_has_its_closer() {
    let thinking =
        Model::new("cdata", &template("cdata"), false, None).chat.format(true).summary().thinking.unwrap();
    assert_eq!((&*thinking.example, thinking.source), ("<x:mull>...</x:mull>", Origin::ChatTemplate));

    let source = "{% for m in messages %}{% if m.reasoning %}<|idea|>{{ m.reasoning }}<|over|>{% endif %}\
        <|{{ m.role }}|>{{ m.content }}<|over|>{% endfor %}";
    let model = Model::new("one closer", source, false, None);
    model.assert_means("<|idea|>Hm<|over|><|assistant|>So", &reply("Hm", "So", &[]));
}

#[test]
fn a_format_that_the_tokenizer_declares_is_used() {
    let thinking = json!({"open": "<muse>\n", "close": "</muse>"});
    let tags = json!({"tag_pattern": r"<set (?P<key>\w+)>\s*(?P<value>.*?)\s*</set>"});
    let transform = json!({"function": {"name": "{tool}", "arguments": "{input}"}});
    let cases = [
        (
            json!({"open_pattern": r"\s*<do>", "close": "</do>", "repeats": true, "content": "json"}),
            r#"<do>{"name": "find", "arguments": {"text": "x"}}</do>"#,
        ),
        (
            json!({"open": "<do>", "close": "</do>", "content": "json", "transform_each": true, "transform": transform}),
            r#"<do>[{"tool": "find", "input": {"text": "x"}}]</do>"#,
        ),
        (
            json!({"open_pattern": r"<do (?P<name>[^>]+)>", "close_pattern": r"\s*</do>", "content": "xml-inline", "content_args": tags}),
            "<do find>\n<set text>\nx\n</set>\n</do>",
        ),
        (
            json!({"open_pattern": r"@@(?P<name>\w+)", "close": "@@", "content": "json", "content_args": {"string_delims": [["^^", "^^"]]}}),
            "@@find{text:^^x^^}@@",
        ),
        (
            json!({"open": "<do>", "close": "</do>", "content": "python-call-list"}),
            "<do>[find(text='x')]</do>",
        ),
    ];
    for (calls, text) in cases {
        let declared = json!({"fields": {"thinking": thinking, "tool_calls": calls}});
        let model = Model::new("declared", &template("qwen"), false, Some(&declared));
        assert_eq!(model.chat.format(true).calls_origin, Origin::TokenizerConfig);
        model.assert_means(
            &format!("<muse>Hm</muse>{text}"),
            &reply("Hm", "", &[("find", json!({"text": "x"}))]),
        );
    }
}

#[test]
fn a_strings_length_is_held_to_between_tags() {
    for name in ["qwen_xml", "glm"] {
        let model = Model::new(name, &template(name), false, None);
        let parameters =
            json!({"properties": {"text": {"type": "string", "minLength": 3, "maxLength": 1000}}});
        let function = Function { name: "find".into(), schema: Source::of_arguments(&parameters, true) };
        let expected = ExpectedReply {
            callable: Some(Callable::new(vec![function], true, true).into()),
            ..model.expected(false)
        };
        for (length, fits) in [(1000, true), (1001, false)] {
            let value = String::from_iter("é <b>\n</ ".chars().cycle().take(length));
            let text = model.writes("", &[("find", json!({"text": value}))]);
            assert_eq!(model.refuses(model.guide(&expected, None), &text).is_none(), fits, "{name}");
        }
    }
}

#[test]
fn ten_times_the_functions_cost_about_ten_times_the_work() {
    for name in ["qwen", "qwen_xml"] {
        let model = Model::new(name, &template(name), false, None);
        let call = model.chat.format(true).write_calls([&Call::from_text("", "find0001", r#"{"n1": 1}"#)]);
        let work = |count: usize| {
            let function = |at| Function {
                name: format!("find{at:04}"),
                schema: Source::of_arguments(
                    &json!({"properties": {format!("n{at}"): {"type": "integer"}}}),
                    false,
                ),
            };
            let callable = Some(Callable::new((0..count).map(function).collect(), false, true).into());
            let expected = ExpectedReply { callable, ..model.expected(false) };
            allocated_by(|| {
                assert_eq!(model.refuses(model.guide(&expected, None), &format!("</think>{call}")), None)
            })
        };
        // The first run also sets the vocabulary up.
        let [_, few, many] = [2, 40, 400].map(work);
        assert!(many < 12 * few, "{name}: {few} and {many} bytes");
    }
}

#[test]
fn the_widest_grammar_admits_any_arguments_for_a_lenient_tool_alone_and_keeps_their_types() {
    let model = Model::new("qwen_xml", &template("qwen_xml"), false, None);
    let parameters = json!({"properties": {"zip": {"type": "string", "maxLength": 2}}});
    let function = |name: &str, strict| Function {
        name: name.into(),
        schema: Source::of_arguments(&parameters, strict),
    };
    let callable = Callable::new(vec![function("find", false), function("find_all", true)], true, true);
    let expected = ExpectedReply { callable: Some(callable.into()), ..model.expected(false) };
    let specification = Specification { answer: None, reply: Some(expected.rules()) };
    let (grammar, types) = specification.grammar(&model.vocabulary.special_ids, Width::AnyArguments).unwrap();
    let (guide, expected) =
        (guide(&model.vocabulary, grammar), ExpectedReply { argument_types: types.into(), ..expected });
    for (name, is_admitted) in [("find", true), ("find_all", false)] {
        let calls = [(name, json!({"zip": "8001"}))];
        let text = model.writes("", &calls);
        assert_eq!(model.refuses(guide.clone(), &text).is_none(), is_admitted, "{name}");
        assert_eq!(model.read(&expected, &text), reply("", "", &calls));
    }
}

#[test]
fn many_functions_compile_in_every_kind_of_format() {
    for name in ["qwen", "qwen_xml", "pythonic"] {
        let model = Model::new(name, &template(name), false, None);
        let schema = |at| {
            Source::of_arguments(&json!({"properties": {"n": {"type": "integer", "maximum": at}}}), true)
        };
        let functions = (0..512).map(|at| Function { name: format!("find{at}"), schema: schema(at) });
        let expected = ExpectedReply {
            callable: Some(Callable::new(functions.collect(), false, true).into()),
            ..model.expected(false)
        };
        let call = Call::from_text("", "find51", r#"{"n": 51}"#);
        let text = format!("</think>So{}", model.chat.format(true).write_calls([&call, &call]));
        assert_eq!(model.refuses(model.guide(&expected, None), &text), None, "{name}");
        assert_eq!(model.read(&expected, &text).calls.len(), 2, "{name}");
    }
}
