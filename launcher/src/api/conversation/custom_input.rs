//! A custom tool takes free text. The model sees it as a function whose one argument is that text.

use crate::text::conversation::Call;
use serde_json::{Map, Value, json};

const ARGUMENT: &str = "input";

/// The schema of the arguments. The model is shown the tool's grammar, if it has one.
pub fn parameters(grammar: Option<&str>) -> Value {
    let description = match grammar {
        Some(grammar) => format!("The tool's input, as plain text in this grammar:\n{grammar}"),
        None => "The tool's input, as plain text".into(),
    };
    let properties = json!({ARGUMENT: {"type": "string", "description": description}});
    json!({"type": "object", "properties": properties, "required": [ARGUMENT]})
}

pub fn custom_call(id: &str, name: &str, input: &str) -> Call {
    Call::new(id, name, Map::from_iter([(ARGUMENT.into(), input.into())]))
}

/// Takes the text out of the arguments while they arrive.
#[derive(Clone, Default)]
pub struct CustomInput {
    /// The JSON that is still to be decoded.
    pending: String,
    has_begun: bool,
    has_ended: bool,
}

impl CustomInput {
    pub fn of(arguments: &str) -> String {
        Self::default().push(arguments)
    }

    /// The text that these arguments add.
    pub fn push(&mut self, arguments: &str) -> String {
        self.pending += arguments;
        if !self.has_begun {
            let value = self.pending.split_once(':').and_then(|(_, value)| value.split_once('"'));
            let Some((_, text)) = value else { return String::new() };
            (self.pending, self.has_begun) = (text.into(), true);
        }
        // Closing the string shows whether it is whole up to here: in the middle of an escape it is not.
        let closed = format!("\"{}\"", self.pending);
        let mut strings = serde_json::Deserializer::from_str(&closed).into_iter::<String>();
        let Some(Ok(text)) = strings.next().filter(|_| !self.has_ended) else { return String::new() };
        self.has_ended = strings.byte_offset() < closed.len();
        self.pending.clear();
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_comes_out_whole_wherever_the_arguments_are_cut() {
        let arguments = r#"{ "input" : "a\"\n\u00fc\ud83d\ude42 é" }"#;
        for width in 1..=arguments.len() {
            let (characters, mut input) = (Vec::from_iter(arguments.chars()), CustomInput::default());
            let text: String =
                characters.chunks(width).map(|piece| input.push(&String::from_iter(piece))).collect();
            assert_eq!(text, "a\"\nü🙂 é");
        }
    }
}
