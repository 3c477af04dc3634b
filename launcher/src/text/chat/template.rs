//! Renders chat templates as transformers does.

use crate::text::control::GUARD;
use minijinja::{
    Environment, Error, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use regex::Regex;
use serde::Serialize;
use serde_json::ser::Formatter;
use std::{collections::HashMap, io};

const NAME: &str = "chat template";
/// Instructions that one rendering may run: far more than any conversation needs, yet finite.
const FUEL: u64 = 50_000_000;

pub type Variables = serde_json::Map<String, serde_json::Value>;

pub struct ChatTemplate {
    environment: Environment<'static>,
}

/// A template's own `raise_exception`, as opposed to a fault in it.
#[derive(Debug, thiserror::Error)]
#[error("raised by the template")]
struct Raised;

impl ChatTemplate {
    pub fn new(source: &str, special_tokens: &HashMap<String, String>) -> Result<Self, String> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(|error| error.to_string())?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // The library's own differ from Jinja's, and templates tell the shapes of their input by them.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
        environment.add_filter("tojson", to_json);
        environment.add_filter("indent", indent);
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
        Ok(Self { environment })
    }

    pub fn render(
        &self,
        messages: &[serde_json::Value],
        tools: Option<&[serde_json::Value]>,
        variables: &Variables,
        add_generation_prompt: bool,
    ) -> Result<String, Error> {
        let (messages, tools) = (Serde(messages), Serde(tools));
        let context =
            minijinja::context! { messages, add_generation_prompt, tools, ..Value::from(Serde(variables)) };
        self.environment.get_template(NAME)?.render(context)
    }
}

/// Whether the template refused its input on purpose.
pub fn is_raised(error: &Error) -> bool {
    std::error::Error::source(error).is_some_and(|source| source.is::<Raised>())
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// Rewrites what the library lacks. Jinja reads every kind of line end as `\n`, the `generation` tag only marks
/// text for training, and some templates keep a queue in a namespace's list, which here cannot change in place.
fn plain_jinja(source: &str) -> String {
    let rewrites = [
        (r"\r\n?", "\n"),
        (r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})", "${1}${2}with${3}"),
        (r"set _ = (\w+\.\w+)\.append\((.*?)\)(\s*-?%\})", "set $1 = $1 + [$2]$3"),
        (r"set (\w+) = (\w+\.\w+)\.pop\(0\)", "set $1 = $2[0] %}{% set $2 = $2[1:]"),
    ];
    rewrites.iter().fold(source.into(), |source, (pattern, replacement)| {
        Regex::new(pattern).expect("the pattern is valid").replace_all(&source, *replacement).into()
    })
}

/// Jinja's `indent`. The library's own drops a line end at the end of the text.
fn indent(text: &str, width: Option<usize>, first: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indentation = " ".repeat(width.or(options.get("width")?).unwrap_or(4).min(64));
    let first = first.or(options.get("first")?).unwrap_or(false);
    let blank = options.get::<Option<bool>>("blank")?.unwrap_or(false);
    options.assert_all_used()?;
    let indent_line = |(index, line): (usize, &str)| {
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        format!("{}{line}", if is_indented { &indentation } else { "" })
    };
    Ok(Vec::from_iter(text.split('\n').enumerate().map(indent_line)).join("\n"))
}

/// JSON as Python's `json.dumps` writes it, which is how models have seen it.
pub fn python_json(value: &impl Serialize) -> String {
    let mut text = Vec::new();
    write_json(value, &mut text, Separators { item: ", ", key: ": " }).expect("JSON values can be written");
    String::from_utf8_lossy(&text).into()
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
    let escape = |c: char| match ascii_only && !c.is_ascii() && c != GUARD {
        true => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
        false => c.to_string(),
    };
    Ok(String::from_utf8_lossy(&text).chars().map(escape).collect())
}

fn write_json(
    value: &impl Serialize,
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
    /// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
    fn write_f64<W: io::Write + ?Sized>(&mut self, writer: &mut W, value: f64) -> io::Result<()> {
        let text = format!("{value:?}");
        match text
            .split_once('e')
            .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
        {
            Some((digits, exponent)) => write!(writer, "{digits}e{exponent:+03}"),
            None => writer.write_all(text.as_bytes()),
        }
    }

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
