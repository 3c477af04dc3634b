//! Finds out what a chat template can take, by rendering marked samples and looking for every mark.

use super::{
    fit::{Abilities, TextBesideCalls},
    shape::{Ids, ImageForm, Inputs, Shape, ToolPlace},
    template::{ChatTemplate, Variables, is_raised},
};
use crate::text::{
    conversation::{Call, Message, Part, Role, Tool},
    format::marks,
};
use serde_json::{Map, json};
use tracing::warn;

const DESCRIPTION: &str = "SampleDescription";

/// An error says why the template is of no use.
pub fn probe(template: &ChatTemplate, source: &str) -> Result<(Shape, Abilities), String> {
    let mut probe = Probe { template, shape: Shape::default() };
    probe.find_content_shape()?;
    probe.try_shapes(
        &[false, true],
        |shape, &empty| shape.empty_thinking = empty,
        |probe| probe.keeps("uau"),
    );
    let history = probe.keeps_in_some_shape("assistant", "uau");
    let system = probe.keeps_in_some_shape("system", "su");
    let lists_tools = probe.find_tool_place();
    let calls = probe.find_call_shape();
    let call = if calls { "c" } else { "a" };
    // A template that prints any role would take a result too, but its model has never seen one.
    let knows =
        |role: &str| ['\'', '"'].iter().any(|quote| source.contains(&format!("{quote}{role}{quote}")));
    let results =
        (calls || lists_tools || knows("tool")) && probe.keeps_in_some_shape("tool", &format!("u{call}r"));
    let with_results = |sample: &str| !results || probe.keeps(&sample.replace('c', call));
    // Some templates list the tools beside a user's message, and so need one in its usual place.
    let with_tools = |sample: &str| {
        let prompt = probe.prompt(&sample.replace('c', call));
        !(results && lists_tools) || prompt.is_some_and(|prompt| prompt.contains(DESCRIPTION))
    };
    // DeepSeek-V3 drops the text beside a later call. Gemma 4 writes it after the results and ends the turn
    // there, so that the model's next reply would stand outside any turn.
    let has_text_first = |prompt: String| prompt.find(&mark(1)) < prompt.find(&mark(3));
    let text_beside_calls =
        match (calls && probe.prompt("ubrbr").is_some_and(has_text_first), calls && probe.keeps("uacrau")) {
            (true, _) => TextBesideCalls::Kept,
            (false, true) => TextBesideCalls::InOwnMessage,
            (false, false) => TextBesideCalls::Lost,
        };
    let abilities = Abilities {
        history,
        system,
        system_in_any_turn: with_results("sucr"),
        developer: knows("developer") && probe.keeps("du"),
        several_systems: probe.keeps("ssu") && (!knows("developer") || probe.keeps("sdu")),
        late_system: probe.keeps("suasu") && probe.keeps("usu") && with_results("ucrs"),
        repeated_roles: probe.keeps("uuaau"),
        assistant_first: probe.keeps("au"),
        assistant_first_with_tools: with_tools("cru"),
        without_user: probe.keeps("s") && with_tools("scr"),
        empty_answers: probe.keeps("ueu"),
        lists_tools,
        calls,
        calls_need_tools: calls && !probe.keeps_without_tools("ucr"),
        parallel_calls: probe.keeps("upRr"),
        text_beside_calls,
        thinking_beside_both: probe.keeps("utr"),
        results,
        user_after_result: with_results("ucru"),
    };
    Ok((probe.shape, abilities))
}

/// Whether the template writes an object of arguments as Python's `repr`, and their text as it is.
pub fn prints_arguments(template: &ChatTemplate, shape: &Shape) -> bool {
    let has_key = |text_arguments, quote: char| {
        let probe = Probe { template, shape: Shape { text_arguments, ..shape.clone() } };
        probe
            .prompt("ucr")
            .is_some_and(|prompt| prompt.contains(&format!("{quote}{}{quote}: {quote}Mark", marks::KEY)))
    };
    has_key(false, '\'') && has_key(true, '"')
}

pub fn every_role() -> Vec<Message> {
    sample("sucrau").0
}

pub fn sample_tools() -> Vec<Tool> {
    let key = json!({"type": "string", "description": "Its key"});
    let parameters = json!({"type": "object", "properties": {marks::KEY: key}, "required": [marks::KEY]});
    let tool = |name: &str| {
        let definition =
            [("name", json!(name)), ("description", json!(DESCRIPTION)), ("parameters", parameters.clone())];
        Tool::new(name, definition.into_iter().map(|(key, value)| (key.into(), value)).collect())
    };
    vec![tool(marks::NAME), tool(marks::SECOND_NAME)]
}

fn mark(index: usize) -> String {
    format!("Mark{index}x")
}

/// A conversation with a letter for each message, and the marks that must show in its prompt.
///
/// `s`, `d`, `u` and `a` are the system, the developer, the user and the assistant, and `e` is an empty answer.
/// `c` is a call, `p` two calls, `b` both text and a call, and `t` the same after some thinking. `r` is the result
/// of the first call, and `R` that of the second.
fn sample(letters: &str) -> (Vec<Message>, Vec<String>) {
    let mut marks_made = Vec::new();
    let mut mark = || {
        marks_made.push(mark(marks_made.len()));
        marks_made[marks_made.len() - 1].clone()
    };
    let call = |id, value: String| {
        Part::Call(Call::new(id, marks::NAME, Map::from_iter([(marks::KEY.into(), value.into())])))
    };
    let result = |id: &str, text: String| Message {
        extra: Map::from_iter([("name".into(), marks::NAME.into())]),
        ..Message::with_text(Role::Tool { call_id: id.into() }, text)
    };
    let message = |letter| match letter {
        's' => Message::with_text(Role::System, mark()),
        'd' => Message::with_text(Role::Developer, mark()),
        'u' => Message::with_text(Role::User, mark()),
        'r' => result(marks::ID, mark()),
        'R' => result(marks::SECOND_ID, mark()),
        _ => Message::new(
            Role::Assistant,
            match letter {
                'a' => vec![Part::Text(mark())],
                'c' => vec![call(marks::ID, mark())],
                'p' => vec![call(marks::SECOND_ID, mark()), call(marks::ID, mark())],
                'b' => vec![Part::Text(mark()), call(marks::ID, mark())],
                't' => {
                    vec![Part::Thinking(marks::THOUGHT.into()), Part::Text(mark()), call(marks::ID, mark())]
                }
                _ => Vec::new(),
            },
        ),
    };
    (letters.chars().map(message).collect(), marks_made)
}

struct Probe<'a> {
    template: &'a ChatTemplate,
    shape: Shape,
}

impl Probe<'_> {
    fn render(&self, messages: &[Message], tools: &[Tool]) -> Result<String, minijinja::Error> {
        let (variables, images) = (&Variables::new(), ImageForm::Parts);
        let inputs = Inputs { messages, tools, variables, add_generation_prompt: true, images };
        self.shape.render(self.template, inputs)
    }

    /// The sample's prompt, if it has every mark. Tools are offered if the sample uses any.
    fn prompt(&self, letters: &str) -> Option<String> {
        let (messages, marks) = sample(letters);
        let with_tools = letters.contains('r').then(|| self.render(&messages, &sample_tools()).ok());
        let prompt = with_tools.flatten().or_else(|| self.render(&messages, &[]).ok())?;
        marks.iter().all(|mark| prompt.contains(mark)).then_some(prompt)
    }

    fn keeps(&self, letters: &str) -> bool {
        self.prompt(letters).is_some()
    }

    fn keeps_without_tools(&self, letters: &str) -> bool {
        let (messages, marks) = sample(letters);
        self.render(&messages, &[]).is_ok_and(|prompt| marks.iter().all(|mark| prompt.contains(mark)))
    }

    /// Keeps the first of these changes to the shape under which `works`, or else none.
    fn try_shapes<T>(
        &mut self,
        choices: &[T],
        change: impl Fn(&mut Shape, &T),
        works: impl Fn(&Self) -> bool,
    ) -> bool {
        let before = self.shape.clone();
        for choice in choices {
            change(&mut self.shape, choice);
            if works(self) {
                return true;
            }
            self.shape = before.clone();
        }
        false
    }

    fn find_content_shape(&mut self) -> Result<(), String> {
        let shapes = [(false, false), (true, false), (false, true), (true, true)];
        let change = |shape: &mut Shape, &(parts, empty_tool_list): &(bool, bool)| {
            shape.roles_with_parts =
                if parts { vec!["system", "user", "assistant", "tool"] } else { Vec::new() };
            shape.empty_tool_list = empty_tool_list;
        };
        if self.try_shapes(&shapes, change, |probe| probe.keeps("u")) {
            return Ok(());
        }
        let has_other_use = self.try_shapes(&shapes, change, |probe| probe.keeps("su") || probe.keeps("ucr"));
        match self.render(&sample("u").0, &[]) {
            Err(error) if is_raised(&error) || has_other_use => {
                warn!("The chat template refuses a lone user message: {error}")
            }
            Err(error) => return Err(error.to_string()),
            Ok(text) if text.trim().is_empty() => return Err("it renders nothing".into()),
            Ok(_) => return Err("it leaves the user's message out of the prompt".into()),
        }
        Ok(())
    }

    /// A template may read one role's content as a string, and another's as parts.
    fn keeps_in_some_shape(&mut self, role: &'static str, letters: &str) -> bool {
        let change = |shape: &mut Shape, &flips: &bool| match shape.roles_with_parts.contains(&role) {
            true => shape.roles_with_parts.retain(|other| !flips || *other != role),
            false => shape.roles_with_parts.extend(flips.then_some(role)),
        };
        self.try_shapes(&[false, true], change, |probe| probe.keeps(letters))
    }

    fn find_tool_place(&mut self) -> bool {
        let (question, mut tools) = (sample("u").0, sample_tools());
        let lists =
            |probe: &Self| probe.render(&question, &tools).is_ok_and(|prompt| prompt.contains(DESCRIPTION));
        let places = [ToolPlace::Variable, ToolPlace::VariableWithSystem, ToolPlace::SystemMessage];
        let lists_tools = self.try_shapes(&places, |shape, &place| shape.tools_in = place, lists);
        tools[0].definition.remove("description");
        self.shape.described_tools = lists_tools && self.render(&question, &tools).is_err();
        lists_tools
    }

    fn find_call_shape(&mut self) -> bool {
        let shapes = [(false, false), (true, false), (false, true), (true, true)];
        let change = |shape: &mut Shape, &(text, null): &(bool, bool)| {
            (shape.text_arguments, shape.null_content) = (text, null)
        };
        let (messages, marks_made) = sample("ucr");
        let prompt_with = |probe: &Self, change: &dyn Fn(&mut Call)| {
            let mut messages = messages.clone();
            messages[1].calls_mut().for_each(change);
            let call_id = messages[1].calls().map(|call| call.id.clone()).collect();
            messages[2].role = Role::Tool { call_id };
            probe
                .render(&messages, &sample_tools())
                .or_else(|_| probe.render(&messages, &[]))
                .unwrap_or_default()
        };
        if !self.try_shapes(&shapes, change, |probe| prompt_with(probe, &|_| {}).contains(&marks_made[1])) {
            return false;
        }
        let takes_id = |id: &str| !prompt_with(self, &|call| call.id = id.into()).is_empty();
        if !prompt_with(self, &|call| call.name = "unlisted_name".into()).contains("unlisted_name") {
            self.shape.ids = Ids::Named;
        } else if !takes_id("a") || !takes_id(&Ids::Any.new_id()) {
            self.shape.ids = Ids::Short;
        }
        true
    }
}
