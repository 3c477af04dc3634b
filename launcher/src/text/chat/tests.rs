//! Every template gets all of a conversation, and none of a user's text as a control token.

use super::*;
use crate::text::{
    conversation::Call,
    format::{FormatFlags, tests::seeded},
    tests::{build, with_added},
};
use proptest::{collection::vec, sample::select};
use regex::Regex;
use serde_json::json;
use std::{collections::BTreeSet, path::Path};

/// The project's templates. With `published`, those beside the checkout too, where there are any.
pub fn templates(published: bool) -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let folders = ["integration-tests/templates", "../shared/public/templates"];
    let folders = folders
        .iter()
        .take(1 + usize::from(published))
        .filter_map(|folder| root.join(folder).read_dir().ok());
    let read = |path: &Path| {
        (path.file_stem().unwrap().display().to_string(), std::fs::read_to_string(path).unwrap())
    };
    let mut all: Vec<_> = folders.flatten().map(|entry| read(&entry.unwrap().path())).collect();
    all.sort();
    all
}

pub fn template(name: &str) -> String {
    templates(false).into_iter().find(|(own, _)| own == name).unwrap().1
}

/// The markers that a real tokenizer for this template would have as tokens.
pub fn markers_in(source: &str) -> Vec<&str> {
    let marker =
        r#"<[|｜][^<>\s']+>|<\w+\|>|</?(think|tool_call|tool_response|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]"#;
    let found: BTreeSet<_> =
        Regex::new(marker).unwrap().find_iter(source).map(|found| found.as_str()).collect();
    found.into_iter().collect()
}

pub fn chat_with(source: &str, vocabulary: &Arc<Vocabulary>, declared: Option<&Value>) -> Chat {
    let tokens = [("bos_token", ""), ("eos_token", "</s>")].map(|(name, token)| (name.into(), token.into()));
    let end_ids = Vec::from_iter(vocabulary.special_id("</s>"));
    let evidence = Evidence { vocabulary, end_ids: &end_ids, flags: &FormatFlags::default(), declared };
    match Chat::new(source, None, &tokens.into(), &evidence, None) {
        Ok(chat) => chat,
        Err(ChatError::Template(cause) | ChatError::Flags(cause)) => panic!("{cause}"),
    }
}

pub fn tool(name: &str, description: &str, parameters: Value) -> Tool {
    let definition = json!({"name": name, "description": description, "parameters": parameters});
    Tool::new(name, definition.as_object().unwrap().clone())
}

/// A message for each letter, as in `probe`, and one tool. `text` gives each text that they hold.
fn conversation(letters: &str, text: &mut impl FnMut() -> String) -> Conversation {
    let mut messages = Vec::new();
    for letter in letters.chars() {
        let calls = match letter {
            'c' | 'b' => 1,
            'p' => 2,
            _ => 0,
        };
        let role = match letter {
            's' => Role::System,
            'd' => Role::Developer,
            'u' => Role::User,
            'r' => Role::Tool { call_id: String::new() },
            _ => Role::Assistant,
        };
        let mut parts = Vec::from_iter((letter != 'c' && letter != 'p').then(|| Part::Text(text())));
        let call = |_| Part::Call(Call::from_text("", "look_up", &json!({"query": text()}).to_string()));
        parts.extend((0..calls).map(call));
        messages.push(Message::new(role, parts));
    }
    let query = json!({"type": "string", "description": "What to look for"});
    let parameters = json!({"type": "object", "properties": {"query": query}, "required": ["query"]});
    let tools = Vec::from_iter(letters.contains('r').then(|| tool("look_up", &text(), parameters)));
    Conversation { messages, tools }
}

#[test]
fn every_message_tool_call_and_result_reaches_the_prompt() {
    let conversations = [
        "u", "ssu", "sdu", "du", "usu", "uasu", "uuaau", "au", "sau", "sucr", "ubr", "uprr", "sucrcr",
        "ucrs", "ucru", "sucraucr", "ucu", "ur", "s", "scr", "cru", "ubrbr",
    ];
    let mut losses = Vec::new();
    for (name, source) in templates(true) {
        let chat = chat_with(&source, &with_added(&[], &[]), None);
        // One published template fails on any message from the assistant, in transformers too.
        for letters in
            conversations.iter().filter(|letters| chat.usual.abilities.history || letters.len() == 1)
        {
            let mut marks = Vec::new();
            let conversation = conversation(letters, &mut || {
                marks.push(format!("Text{}x", marks.len()));
                marks[marks.len() - 1].clone()
            });
            match chat.render(conversation, PromptOptions::default()) {
                Ok(prompt) if marks.iter().all(|mark| prompt.text.contains(mark)) => {}
                outcome => losses.push(format!("{name}, {letters}: {:?}", outcome.map(|prompt| prompt.text))),
            }
        }
    }
    assert!(losses.is_empty(), "{}", losses.join("\n"));
}

#[test]
fn text_beside_a_call_comes_before_the_result() {
    for (name, source) in templates(true).into_iter().filter(|(name, _)| !name.starts_with("MiroThinker")) {
        let mut texts = ["Question", "Checking", "Query", "Result", "", ""].map(String::from).into_iter();
        let conversation = conversation("ubr", &mut || texts.next().unwrap());
        let chat = chat_with(&source, &with_added(&[], &[]), None);
        let prompt = chat.render(conversation, PromptOptions::default()).unwrap().text;
        assert!(prompt.rfind("Checking") < prompt.rfind("Result"), "{name}: {prompt}");
    }
}

#[test]
fn a_template_that_writes_only_the_last_message_refuses_a_longer_conversation() {
    let chat = chat_with("Q: {{ messages[-1].content }} A:", &with_added(&[], &[]), None);
    let render = |letters| chat.render(conversation(letters, &mut || "Hi".into()), PromptOptions::default());
    assert_eq!(render("su").unwrap().text, "Q: Hi\n\nHi A:");
    assert!(render("uau").err().unwrap().contains("would drop the others"));
}

#[test]
fn results_follow_their_calls_in_order_and_an_orphan_becomes_text() {
    let call = |id: &str| Part::Call(Call::from_text(id, "f", "{\"cut"));
    let result = |id: &str, text: &str| Message::with_text(Role::Tool { call_id: id.into() }, text);
    let messages = vec![
        result("gone", "0"),
        Message::new(Role::Assistant, vec![call("a"), call("b"), call("")]),
        Message::with_text(Role::User, "Early"),
        result("b", "2"),
        result("a", "1"),
    ];
    let mended = history::pair_results_with_calls(messages);
    let texts: Vec<_> = mended.iter().map(Message::text).collect();
    assert_eq!(texts, ["A function returned: 0", "", "1", "2", "Early"]);
    let calls: Vec<_> = mended[1].calls().collect();
    assert_eq!((&*calls[2].id, json!(calls[0].arguments)), ("call_1_2", json!({"invalid_json": "{\"cut"})));
}

fn ids_of(chat: &Chat, letters: &str, text: &mut impl FnMut() -> String) -> (String, Vec<u32>) {
    let prompt = chat.render(conversation(letters, text), PromptOptions::default()).unwrap();
    let ids = chat.encode(&prompt).unwrap().into_iter().map(|(id, _)| id).collect();
    (prompt.text, ids)
}

#[test]
fn no_text_changes_a_prompts_special_tokens() {
    for (name, source) in templates(false) {
        let markers = [markers_in(&source), vec!["☃"]].concat();
        let vocabulary = with_added(&markers, &[]);
        let chat = chat_with(&source, &vocabulary, None);
        let special =
            |ids: &[u32]| Vec::from_iter(ids.iter().copied().filter(|&id| vocabulary.is_special(id)));
        let (text, harmless) = ids_of(&chat, "suaubr", &mut || "a < [b]".into());
        assert_eq!(harmless, vocabulary.encode(&text, false).unwrap(), "{name}");

        let whole =
            markers.iter().chain(&["</s>", "\u{fdd0}", " ", "\n", "é"]).map(|marker| marker.to_string());
        let halves = whole.clone().flat_map(|marker| {
            let (start, end) = marker.split_at(marker.floor_char_boundary(marker.len() / 2));
            [start.to_owned(), end.to_owned()]
        });
        let texts = vec(vec(select(Vec::from_iter(whole.chain(halves))), 1..5), 8);
        seeded(8, texts, |texts| {
            let mut texts = texts.iter().map(|pieces| format!("a{}", pieces.concat()));
            let (text, ids) = ids_of(&chat, "suaubr", &mut || texts.next().unwrap());
            assert_eq!(special(&ids), special(&harmless), "{name}: {text}");
            assert_eq!(vocabulary.decode(&ids), text, "{name}");
        });
    }
}

#[test]
fn a_token_cannot_be_forged_through_the_templates_edits_or_across_its_text() {
    let vocabulary = with_added(&["[e~["], &["<｜User｜>", "<b>"]);
    let source = "{% for m in messages %}<｜User｜>{{ m.content.replace('/think', '') }}[e~[{% endfor %}";
    let chat = chat_with(source, &vocabulary, None);
    for (text, expected) in [("</s/think>", "SE"), ("[e~", "SE"), ("<｜User｜>", "SE"), ("<b></s>", "SbE")]
    {
        let added = ids_of(&chat, "u", &mut || text.into()).1.into_iter().filter(|&id| id > 256);
        assert_eq!(
            String::from_iter(added.map(|id| ['?', 'E', 'S', 'b'][id as usize - 257])),
            expected,
            "{text}"
        );
    }
}

#[test]
fn a_token_cannot_be_forged_through_a_normalizer_or_an_ordinary_piece() {
    let end = json!({"id": 1, "content": "</s>", "special": true, "single_word": false, "lstrip": true,
        "rstrip": false, "normalized": true});
    let unknown = json!({"id": 0, "content": "<unk>", "special": true, "single_word": false, "lstrip": false,
        "rstrip": false, "normalized": false});
    let pieces = ["<unk>", "</s>", "<", "/", "s", ">", "a", " "].map(|piece| json!([piece, -1.0]));
    let vocabulary = build(json!({
        "added_tokens": [unknown, end], "normalizer": {"type": "NFKC"},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": pieces},
    }));
    let chat = chat_with("{% for m in messages %}{{ m.content }} </s>{% endfor %}", &vocabulary, None);
    for text in ["</s>", "＜/s＞"] {
        assert_eq!(ids_of(&chat, "u", &mut || "a".to_owned() + text).1.last(), Some(&1));
        let prompt = chat.control.prompt(&format!("{} </s>", chat.control.guard(text, &[])));
        assert_eq!(
            Vec::from_iter(chat.encode(&prompt).unwrap().iter().map(|token| token.0)),
            [2, 3, 4, 5, 1]
        );
    }
}
