//! Gemma 4's calls: `call:name{key:value}`. Values are like JSON's, but keys are bare, and a string stands
//! unescaped between two `<|"|>`.

use super::shapes::{Fields, Result, Shapes, one_of, take_words};
use crate::text::lark::{Lark, TEXT, quoted};
use serde_json::{Value, json, value::RawValue};
use std::collections::HashMap;

pub const QUOTE: &str = "<|\"|>";
pub const CLOSER: &str = "<tool_call|>";
const DEEPEST_READ: usize = 100;
/// Below this, a schema is not followed.
const DEEPEST_RULE: usize = 16;
const MOST_ITEMS: u64 = 10_000;

/// What follows the opener: the name, the arguments as JSON, and the text that is left.
pub fn read(text: &str) -> Option<(&str, String, &str)> {
    let text = text.trim_start().strip_prefix("call:")?;
    let (name, rest) = text.split_at(text.find('{')?);
    // Spares a long call from being converted anew for each token.
    rest.contains(CLOSER).then_some(())?;
    let (arguments, rest) = read_value(rest, 0)?;
    Some((name.trim(), arguments, rest.trim_start().strip_prefix(CLOSER)?))
}

fn read_string(text: &str) -> Option<(String, &str)> {
    let (string, rest) = text.strip_prefix(QUOTE)?.split_once(QUOTE)?;
    Some((quoted(string), rest))
}

fn read_value(text: &str, depth: usize) -> Option<(String, &str)> {
    let text = text.trim_start();
    let (open, close) = match text.chars().next().filter(|_| depth < DEEPEST_READ)? {
        '{' => ('{', '}'),
        '[' => ('[', ']'),
        '<' => return read_string(text),
        _ => {
            let (word, rest) = text.split_at(text.find([',', '}', ']'])?);
            return Some((serde_json::from_str::<&RawValue>(word).ok()?.get().into(), rest));
        }
    };
    let (mut items, mut rest) = (Vec::new(), text[1..].trim_start());
    while !rest.starts_with(close) {
        if !items.is_empty() {
            rest = rest.strip_prefix(',')?.trim_start();
        }
        let (key, after) = if open == '{' { read_key(rest)? } else { (String::new(), rest) };
        let (value, after) = read_value(after, depth + 1)?;
        items.push(key + &value);
        rest = after.trim_start();
    }
    Some((format!("{open}{}{close}", items.join(", ")), &rest[1..]))
}

fn read_key(text: &str) -> Option<(String, &str)> {
    let (key, rest) = match text.starts_with(QUOTE) {
        true => read_string(text).and_then(|(key, rest)| Some((key, rest.strip_prefix(':')?)))?,
        false => text.split_once(':').map(|(key, rest)| (quoted(key), rest))?,
    };
    Some((key + ": ", rest))
}

/// The rule for one function's call, from the opener's end to the closer's.
pub fn rule(name: &str, shapes: &mut Shapes, lark: &mut Lark) -> Result<String> {
    let (arguments, closer) = (shapes.arguments()?, lark.marker(CLOSER));
    let mut writer = Writer { quote: lark.marker(QUOTE), shapes, lark, known: HashMap::new() };
    let forms: Vec<_> = arguments.iter().map(|fields| writer.object(fields, 0)).collect::<Result<_>>()?;
    Ok(format!(r#""call:" {} {} {closer}"#, quoted(name), one_of(&forms)?))
}

struct Writer<'a, 'v> {
    shapes: &'a mut Shapes,
    lark: &'a mut Lark<'v>,
    quote: String,
    /// Each schema's rule, which ends the descent into one that refers to itself.
    known: HashMap<String, String>,
}

impl Writer<'_, '_> {
    fn value(&mut self, schema: &Value, depth: usize) -> Result<String> {
        let any = json!({});
        let schema = if schema.is_object() { schema } else { &any };
        if let Some(name) = self.known.get(&schema.to_string()) {
            return Ok(name.clone());
        } else if depth > DEEPEST_RULE && *schema != any {
            self.shapes.pass_over("properties")?;
            return self.value(&any, depth);
        }
        let name = self.lark.new_name("value");
        self.known.insert(schema.to_string(), name.clone());
        let mut variants = self.shapes.variants(schema)?;
        let words = take_words(&mut variants).map(|words| self.lark.terminal(words));
        let mut forms = Vec::from_iter(words.map(|words| self.string(&words)));
        for variant in variants {
            forms.push(self.variant(variant, depth + 1)?);
        }
        self.lark.define(&name, &one_of(&forms)?);
        Ok(name)
    }

    fn variant(&mut self, variant: Value, depth: usize) -> Result<String> {
        if let Some(constant) = variant.get("const") {
            return Ok(self.constant(constant));
        }
        match variant["type"].as_str() {
            Some("string") => {
                let text =
                    self.shapes.as_text(&variant)?.map_or(TEXT.into(), |text| self.lark.terminal(text));
                Ok(self.string(&text))
            }
            Some("array") => self.array(&variant, depth),
            Some("object") => self.object(&self.shapes.fields(&variant)?, depth),
            _ => Ok(self.lark.rule(self.shapes.as_json(variant)?)),
        }
    }

    fn string(&mut self, terminal: &str) -> String {
        format!("{} {}", self.quote, self.lark.until(terminal, QUOTE))
    }

    fn constant(&mut self, value: &Value) -> String {
        match value {
            Value::String(text) => self.string(&quoted(text)),
            Value::Array(items) => {
                let items: Vec<_> = items.iter().map(|item| self.constant(item)).collect();
                format!(r#""[" {} "]""#, items.join(r#" "," "#))
            }
            Value::Object(pairs) => {
                let pair = |(key, value): (&String, _)| format!("{} {}", self.key(key), self.constant(value));
                format!(r#""{{" {} "}}""#, pairs.iter().map(pair).collect::<Vec<_>>().join(r#" "," "#))
            }
            _ => quoted(&value.to_string()),
        }
    }

    fn key(&mut self, key: &str) -> String {
        let is_bare = !key.contains([':', '}', '<']) && !key.starts_with(char::is_whitespace);
        format!(r#"{} ":""#, if is_bare { quoted(key) } else { self.string(&quoted(key)) })
    }

    fn array(&mut self, array: &Value, depth: usize) -> Result<String> {
        self.shapes.pass_over_any(array, &["prefixItems", "uniqueItems", "contains", "unevaluatedItems"])?;
        let (least, most) = (array["minItems"].as_u64().unwrap_or(0), array["maxItems"].as_u64());
        let most = most.map(|most| most.min(MOST_ITEMS));
        if least > most.unwrap_or(MOST_ITEMS) {
            return Err("`minItems` is too large".into());
        }
        // `items` speaks only of those after the `prefixItems`.
        let schema = if array.get("prefixItems").is_some() { &Value::Null } else { &array["items"] };
        let item = self.value(schema, depth)?;
        let (further, more) = (least.saturating_sub(1), format!(r#"("," {item})"#));
        let items = match most {
            Some(0) => return Ok(r#""[" "]""#.into()),
            Some(1) => item,
            Some(most) => format!("{item} {more}{{{further},{}}}", most - 1),
            None => format!("{item} {more}{{{further},}}"),
        };
        Ok(format!(r#""[" ({items}){} "]""#, if least == 0 { "?" } else { "" }))
    }

    fn object(&mut self, fields: &Fields, depth: usize) -> Result<String> {
        let mut items = Vec::new();
        for (key, schema) in &fields.listed {
            items.push(format!("{} {}", self.key(key), self.value(schema, depth)?));
        }
        if let Some(schema) = &fields.others {
            let key = self.lark.terminal(fields.other_keys(r"/[^:,{}<\s][^:{}<\n]{0,127}/"));
            items.push(format!(r#"{key} ":" {}"#, self.value(schema, depth)?));
        }
        let rest = self.lark.any_order(&items, fields.required, fields.listed.len(), r#"",""#, r#""}""#);
        Ok(format!(r#""{{" {rest}"#))
    }
}
