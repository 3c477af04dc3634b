//! The grammar that holds a model to valid calls.

use super::{
    ARGUMENTS_MARKER, CLOSING_TAG, CallParser, Style, gemma,
    shapes::{Result, Shapes},
    tagged::{self, Types},
};
use crate::text::{
    Grammar, Vocabulary,
    lark::{Lark, TEXT, either, quoted},
    schema::{Notation, Schema, bounded},
    thinking::{Thinking, harmony},
};
use serde_json::{Value, json};

pub struct Function {
    pub name: String,
    /// A JSON Schema, as an object.
    pub parameters: Value,
    pub strict: bool,
}

impl Function {
    /// Arguments are an object, and a function that lists none takes none.
    pub(super) fn arguments(&self) -> Value {
        let mut schema = self.parameters.clone();
        if schema["properties"] == json!({}) && schema.get("additionalProperties").is_none() {
            schema["additionalProperties"] = false.into();
        }
        schema["type"] = "object".into();
        schema
    }

    fn blamed(&self, cause: String) -> String {
        format!("in `{}`, {cause}", &self.name[..self.name.floor_char_boundary(80)])
    }
}

pub struct Rules {
    pub style: Style,
    pub functions: Vec<Function>,
    pub must_call: bool,
    pub several: bool,
    /// The JSON Schema of an answer that calls nothing.
    pub answer: Option<std::sync::Arc<Schema>>,
}

impl Rules {
    pub fn parser(&self) -> Result<CallParser> {
        let typed = |function: &Function| {
            let types = match self.style {
                Style::QwenXml | Style::Glm => Types::of(&mut self.shapes(function)),
                _ => Ok(Types::default()),
            };
            Ok((function.name.clone(), types.map_err(|cause| function.blamed(cause))?))
        };
        Ok(CallParser::new(self.style, self.functions.iter().map(typed).collect::<Result<_>>()?))
    }

    /// Harmony's calls need Harmony's thinking.
    pub fn grammar(&self, vocabulary: &Vocabulary, thinking: Option<Thinking>) -> Result<Grammar> {
        let mut lark = Lark::new(vocabulary);
        let each =
            |function| self.call(function, &mut lark).map_err(|cause| Function::blamed(function, cause));
        let calls: Vec<_> = self.functions.iter().map(each).collect::<Result<_>>()?;
        let call = lark.rule(either(&calls));
        let format =
            self.answer.as_ref().map(|schema| schema.rule(&mut lark, &Notation::Json)).transpose()?;
        let start = match thinking {
            Some(thinking) if self.style == Style::Harmony => {
                let answer = (!self.must_call).then(|| format.as_deref().unwrap_or(TEXT));
                thinking.then_messages(&mut lark, answer, Some(&call))
            }
            _ => {
                let answer = self.answer(&call, format, &mut lark);
                thinking.map(|thinking| thinking.then_answer(&mut lark, &answer)).unwrap_or(answer)
            }
        };
        Ok(lark.finish(&start))
    }

    fn shapes(&self, function: &Function) -> Shapes {
        Shapes::new(function, self.functions.len())
    }

    fn answer(&self, call: &str, format: Option<String>, lark: &mut Lark) -> String {
        let (style, opener) = (self.style, lark.marker(self.style.opener()));
        let repeated = |rule: String| if self.several { format!("({rule})*") } else { String::new() };
        let opened = match style {
            Style::Llama3 => format!("{call} {}", repeated(format!("/; ?/ {call}"))),
            Style::Mistral => format!(r#"GAP? "[" {call} {} "]""#, repeated(format!("COMMA {call}"))),
            Style::MistralArgs => format!("{call} {}", repeated(format!("{opener} {call}"))),
            _ => format!("{call} {}", repeated(format!("GAP? {opener} {call}"))),
        };
        let calls = format!("{opener}{} {opened}", if style == Style::Llama3 { "?" } else { "" });
        match format {
            _ if self.must_call => calls,
            // Two grammars cannot both begin with a brace, so here even Llama 3's calls need their marker.
            Some(format) => format!("{opener} {opened} | {format}"),
            None if style == Style::Llama3 => format!(r"{calls} | /\s*[^\s{{](.|\n)*/"),
            None if lark.is_special(style.opener()) => format!("{TEXT} ({calls})?"),
            None => format!("{TEXT} | {} {opened}", lark.until(TEXT, style.opener())),
        }
    }

    /// One call of this function, after the style's opener.
    fn call(&self, function: &Function, lark: &mut Lark) -> Result<String> {
        let (style, name) = (self.style, quoted(&function.name));
        let arguments =
            |lark: &mut Lark| lark.rule(format!("%json {}", bounded(function.arguments(), !function.strict)));
        let as_object = |lark: &mut Lark| {
            let [name, key] = [&*function.name, style.arguments_key()].map(|text| quoted(&quoted(text)));
            format!(r#""{{" "\"name\"" COLON {name} COMMA {key} COLON {} "}}""#, arguments(lark))
        };
        Ok(match style {
            Style::Hermes => format!("GAP? {} GAP? {}", as_object(lark), lark.marker(CLOSING_TAG)),
            Style::Llama3 | Style::Mistral => as_object(lark),
            Style::MistralArgs => format!("{name} {} {}", lark.marker(ARGUMENTS_MARKER), arguments(lark)),
            Style::QwenXml | Style::Glm => {
                tagged::rule(style, &function.name, &mut self.shapes(function), lark)?
            }
            Style::Gemma4 => gemma::rule(&function.name, &mut self.shapes(function), lark)?,
            Style::Harmony => {
                let [channel, constrain, message] =
                    [harmony::CHANNEL, harmony::CONSTRAIN, harmony::MESSAGE].map(|text| lark.marker(text));
                let recipient = format!(r#"" " {} {name}"#, quoted(harmony::RECIPIENT));
                let channel = format!(r#"{channel} ("commentary" | "analysis")"#);
                let kind = format!(r#"(" " "json" | " "? {constrain} "json")?"#);
                format!(
                    "({channel} {recipient} | {recipient} {channel}) {kind} {message} {}",
                    arguments(lark)
                )
            }
        })
    }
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
            _ => names.iter().map(|name| format!("[TOOL_CALLS]{name}[ARGS]{arguments}")).collect(),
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
            let admitted = |rules: Rules| {
                texts.map(|text| u8::from(admits(rules.grammar(&sentencepiece(), None).unwrap(), text)))
            };
            let json_is_text = u8::from(style != Style::Llama3);
            assert_eq!(admitted(rules(style)), [1, 1, 0, 0, 0, 1, json_is_text], "{style:?}");
            assert_eq!(
                admitted(Rules { must_call: true, several: false, ..rules(style) }),
                [1, 0, 0, 0, 0, 0, 0]
            );
            let answer =
                json!({"type": "object", "properties": {"name": {"const": "x"}}, "required": ["name"]});
            let either =
                || Rules { answer: Some(Schema::new(&answer, true).unwrap().into()), ..rules(style) };
            assert_eq!(admitted(either())[2..], [0, 0, 0, 0, 1], "{style:?}");
            let marked = style.opener().to_owned() + one.trim_start_matches(style.opener());
            assert!(admits(either().grammar(&sentencepiece(), None).unwrap(), &marked), "{style:?}");
        }
    }
}
