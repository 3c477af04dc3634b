//! Renders chat templates as transformers does.

use minijinja::{
    Environment, Error, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use serde::Serialize;
use serde_json::{json, ser::Formatter};
use std::{collections::HashMap, io};
use tracing::warn;

const NAME: &str = "chat template";
/// Instructions that one rendering may run: far more than any conversation needs, yet finite.
const FUEL: u64 = 50_000_000;
/// Marks where a message that is to be continued ends.
const CONTINUE_HERE: &str = "SHARDLINE_CONTINUES_HERE ";

type Variables = serde_json::Map<String, serde_json::Value>;

pub struct ChatTemplate {
    environment: Environment<'static>,
}

/// A template's own `raise_exception`, as opposed to a fault in it.
#[derive(Debug, thiserror::Error)]
#[error("raised by the template")]
struct Raised;

impl ChatTemplate {
    /// Compiles the template, and tries it on a short conversation with these tools.
    pub fn new(
        source: &str,
        special_tokens: &HashMap<String, String>,
        tools: &[serde_json::Value],
    ) -> Result<Self, String> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(|error| error.to_string())?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // The library's own differ from Jinja's, and templates tell the shapes of their input by them.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
        environment.add_filter("tojson", to_json);
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now())
                .map_err(|error| invalid(error.to_string()))
        });
        environment.add_function("raise_exception", |message: String| {
            Err::<Value, _>(invalid(message).with_source(Raised))
        });
        environment.add_global("documents", ());
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), token.as_str());
        }
        environment.add_template_owned(NAME, plain_jinja(source)).map_err(|error| error.to_string())?;

        let template = Self { environment };
        match template.run(&[json!({"role": "user", "content": "Hello"})], tools, &Variables::new(), true) {
            Err(error) if std::error::Error::source(&error).is_some_and(|source| source.is::<Raised>()) => {
                warn!("The chat template refuses a lone user message: {error}");
            }
            Err(error) => return Err(error.to_string()),
            Ok(text) if text.trim().is_empty() => return Err("it renders nothing".into()),
            Ok(_) => {}
        }
        Ok(template)
    }

    /// The prompt for the next reply. As in TGI, a last message from the assistant is continued instead.
    pub fn render(
        &self,
        mut messages: Vec<serde_json::Value>,
        tools: &[serde_json::Value],
        variables: &Variables,
    ) -> Result<String, String> {
        let unfinished = messages.last_mut().filter(|last| is_unfinished(last));
        let Some(serde_json::Value::String(content)) = unfinished.and_then(|last| last.get_mut("content"))
        else {
            return self.run(&messages, tools, variables, true).map_err(|error| error.to_string());
        };
        *content += CONTINUE_HERE;
        let text = self.run(&messages, tools, variables, false).map_err(|error| error.to_string())?;
        let end = text.rfind(CONTINUE_HERE.trim_end()).ok_or("it drops the assistant's last message")?;
        // A template that trims the marker's space would have trimmed the message's too.
        Ok(if text[end..].starts_with(CONTINUE_HERE) { &text[..end] } else { text[..end].trim_end() }.into())
    }

    fn run(
        &self,
        messages: &[serde_json::Value],
        tools: &[serde_json::Value],
        variables: &Variables,
        add_generation_prompt: bool,
    ) -> Result<String, Error> {
        let tools = Serde((!tools.is_empty()).then_some(tools));
        let context = minijinja::context! { messages => Serde(messages), add_generation_prompt, tools, ..Value::from(Serde(variables)) };
        self.environment.get_template(NAME)?.render(context)
    }
}

/// Whether the reply goes on from this last message, rather than answering it.
pub fn is_unfinished(last: &serde_json::Value) -> bool {
    last["role"] == "assistant" && last.get("tool_calls").is_none()
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// Jinja reads every kind of line end as `\n`. The `generation` tag only marks text for training.
fn plain_jinja(source: &str) -> String {
    let tags =
        regex::Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("the pattern is valid");
    tags.replace_all(&source.replace("\r\n", "\n").replace('\r', "\n"), "${1}${2}with${3}").into()
}

/// Python's `json.dumps`, with transformers' default of not escaping non-ASCII text.
fn to_json(value: &Value, indent: Option<usize>, options: Kwargs) -> Result<String, Error> {
    let indent = indent.or(options.get("indent")?).map(|width: usize| " ".repeat(width.min(64)));
    let separators: Option<Vec<String>> = options.get("separators")?;
    let ascii_only = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let mut value = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    options.assert_all_used()?;

    let mut text = Vec::new();
    let written = match (&indent, separators.as_deref().unwrap_or(&[", ".into(), ": ".into()])) {
        (Some(indent), _) => {
            write_json(&value, &mut text, serde_json::ser::PrettyFormatter::with_indent(indent.as_bytes()))
        }
        (None, [item, key]) => write_json(&value, &mut text, Separators { item, key }),
        _ => return Err(invalid("`separators` must be a pair".into())),
    };
    written.map_err(|error| invalid(error.to_string()))?;
    let escape = |c: char| match ascii_only && !c.is_ascii() {
        true => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
        false => c.to_string(),
    };
    Ok(String::from_utf8_lossy(&text).chars().map(escape).collect())
}

fn write_json(
    value: &serde_json::Value,
    text: &mut Vec<u8>,
    formatter: impl Formatter,
) -> serde_json::Result<()> {
    value.serialize(&mut serde_json::Serializer::with_formatter(text, formatter))
}

struct Separators<'a> {
    item: &'a str,
    key: &'a str,
}

impl Formatter for Separators<'_> {
    fn begin_array_value<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { self.item.as_bytes() })
    }

    fn begin_object_key<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(self.key.as_bytes())
    }
}
