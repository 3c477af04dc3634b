//! The grammar that holds a model to valid calls.

use super::{ARGUMENTS_MARKER, CLOSING_TAG, Style};
use crate::text::{Grammar, Vocabulary, schema::bounded};
use serde_json::{Value, json};

pub struct Function {
    pub name: String,
    /// A JSON Schema, as an object.
    pub parameters: Value,
    pub strict: bool,
}

pub struct Rules {
    pub style: Style,
    pub functions: Vec<Function>,
    pub must_call: bool,
    pub several: bool,
    /// The JSON Schema of an answer that calls nothing.
    pub answer: Option<Value>,
}

impl Rules {
    pub fn grammar(&self, vocabulary: &Vocabulary) -> Grammar {
        let Self { style, several, .. } = *self;
        let marker =
            |text: &str| vocabulary.special_id(text).map_or_else(|| quoted(text), |id| format!("<[{id}]>"));
        let opener = marker(style.opener());
        let repeated = |rule: &str| if several { format!("({rule})*") } else { String::new() };
        let mut rules = vec![match style {
            Style::Hermes => {
                let block = format!("GAP? call GAP? {}", marker(CLOSING_TAG));
                format!("opened: {block} {}", repeated(&format!("GAP? {opener} {block}")))
            }
            Style::Llama3 => format!("opened: call {}", repeated("/; ?/ call")),
            Style::Mistral => format!(r#"opened: GAP? "[" call {} "]""#, repeated("COMMA call")),
            Style::MistralArgs => format!("opened: call {}", repeated(&format!("{opener} call"))),
        }];
        let calls = format!("{opener}{} opened", if style == Style::Llama3 { "?" } else { "" });
        rules.push(match &self.answer {
            _ if self.must_call => format!("start: {calls}"),
            // Two grammars cannot both begin with a brace, so here even Llama 3's calls need their marker.
            Some(schema) => {
                format!("start: {opener} opened | answer\nanswer: %json {}", bounded(schema.clone(), false))
            }
            None if style == Style::Llama3 => format!(r"start: {calls} | /\s*[^\s{{](.|\n)*/"),
            None if vocabulary.special_id(style.opener()).is_some() => format!("start: TEXT ({calls})?"),
            None => format!("start: TEXT | lead opened\nlead[lazy]: TEXT {opener}"),
        });

        let mut alternatives = Vec::new();
        for (index, function) in self.functions.iter().enumerate() {
            let [name, key] = [&*function.name, style.arguments_key()].map(|text| quoted(&quoted(text)));
            alternatives.push(match style {
                Style::MistralArgs => {
                    format!("{} {} arguments_{index}", quoted(&function.name), marker(ARGUMENTS_MARKER))
                }
                _ => format!(r#""{{" "\"name\"" COLON {name} COMMA {key} COLON arguments_{index} "}}""#),
            });
            let schema = bounded(as_arguments(function.parameters.clone()), !function.strict);
            rules.push(format!("arguments_{index}: %json {schema}"));
        }
        rules.push(format!("call: {}", alternatives.join(" | ")));
        rules.extend([r"GAP: /[ \n]/", "COMMA: /, ?/", "COLON: /: ?/", r"TEXT: /(.|\n)*/"].map(String::from));
        Grammar::Lark(rules.join("\n"))
    }
}

/// Lark's strings are JSON's.
fn quoted(text: &str) -> String {
    json!(text).to_string()
}

/// Arguments are an object, and a function that lists none takes none.
fn as_arguments(mut schema: Value) -> Value {
    if schema["properties"] == json!({}) && schema.get("additionalProperties").is_none() {
        schema["additionalProperties"] = false.into();
    }
    schema["type"] = "object".into();
    schema
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::{grammar::tests::admits, tests::sentencepiece};

    fn rules(style: Style) -> Rules {
        let parameters = json!({"properties": {"n": {"type": "integer"}}, "required": ["n"]});
        let function =
            |name: &str| Function { name: name.into(), parameters: parameters.clone(), strict: true };
        Rules {
            style,
            functions: vec![function("f"), function("f\"2")],
            must_call: false,
            several: true,
            answer: None,
        }
    }

    fn calls(style: Style, names: &[&str], arguments: &str) -> String {
        let each = names
            .iter()
            .map(|name| format!(r#"{{"name": {}, "{}": {arguments}}}"#, quoted(name), style.arguments_key()));
        match style {
            Style::Hermes => {
                each.map(|call| format!("<tool_call>\n{call}\n</tool_call>")).collect::<Vec<_>>().join("\n")
            }
            Style::Llama3 => each.collect::<Vec<_>>().join("; "),
            Style::Mistral => format!("[TOOL_CALLS] [{}]", each.collect::<Vec<_>>().join(", ")),
            Style::MistralArgs => {
                names.iter().map(|name| format!("[TOOL_CALLS]{name}[ARGS]{arguments}")).collect()
            }
        }
    }

    #[test]
    fn each_style_admits_valid_calls_and_what_the_choice_allows() {
        for style in [Style::Hermes, Style::Llama3, Style::Mistral, Style::MistralArgs] {
            let [one, two, unknown] =
                [&["f"][..], &["f", "f\"2"], &["g"]].map(|names| calls(style, names, r#"{"n": 1}"#));
            let (mistyped, extra) =
                (calls(style, &["f"], r#"{"n": "1"}"#), calls(style, &["f"], r#"{"n": 1, "m": 2}"#));
            let texts = [&*one, &two, &unknown, &mistyped, &extra, "Hello <b>", r#"{"name": "x"}"#];
            let admitted =
                |rules: Rules| texts.map(|text| u8::from(admits(rules.grammar(&sentencepiece()), text)));
            let json_is_text = u8::from(style != Style::Llama3);
            assert_eq!(admitted(rules(style)), [1, 1, 0, 0, 0, 1, json_is_text], "{style:?}");
            assert_eq!(
                admitted(Rules { must_call: true, several: false, ..rules(style) }),
                [1, 0, 0, 0, 0, 0, 0]
            );
            let answer =
                json!({"type": "object", "properties": {"name": {"const": "x"}}, "required": ["name"]});
            let either = || Rules { answer: Some(answer.clone()), ..rules(style) };
            assert_eq!(admitted(either())[2..], [0, 0, 0, 0, 1], "{style:?}");
            let marked = style.opener().to_owned() + one.trim_start_matches(style.opener());
            assert!(admits(either().grammar(&sentencepiece()), &marked), "{style:?}");
        }
    }
}
