//! Qwen's XML calls and GLM's. Each argument stands between tags, a string as it is and anything else as
//! JSON, so only the schema can tell `1` from `"1"`.

use super::{
    CLOSING_TAG, Style,
    shapes::{Fields, Result, Shapes, one_of, take_words, type_of},
};
use crate::text::lark::{Lark, TEXT, either, quoted};
use serde_json::Value;
use std::collections::HashMap;

/// With the start of the next tag, so that a value can mention the closing one.
const QWEN_VALUE_END: &str = "</parameter>\n<";
pub const GLM_MARKERS: [&str; 4] = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"];
/// Qwen's template prints these as Python does, and so its models learnt them.
const PYTHON_WORDS: [(&str, &str, &str); 3] =
    [("True", "true", "boolean"), ("False", "false", "boolean"), ("None", "null", "null")];

/// The types that a function's arguments may have.
#[derive(Default)]
pub struct Types {
    listed: HashMap<String, Vec<String>>,
    others: Vec<String>,
}

impl Types {
    pub fn of(shapes: &mut Shapes) -> Result<Self> {
        let mut types = Self::default();
        for Fields { listed, others, .. } in shapes.arguments()? {
            let mut named = |schema| {
                let variants = shapes.variants(&schema)?.into_iter();
                Ok::<_, String>(variants.filter_map(|variant| variant["type"].as_str().map(String::from)))
            };
            for (key, schema) in listed {
                types.listed.entry(key).or_default().extend(named(schema)?);
            }
            types.others.extend(others.map(named).transpose()?.into_iter().flatten());
        }
        Ok(types)
    }

    fn allows(&self, key: &str, kind: &str) -> bool {
        let allowed = self.listed.get(key).unwrap_or(&self.others);
        allowed.iter().any(|allowed| allowed == kind || (allowed == "number" && kind == "integer"))
    }

    /// The argument as JSON. What fits no other type of its key is a string.
    fn pair(&self, key: &str, written: &str) -> String {
        let word = PYTHON_WORDS.iter().find(|(python, ..)| *python == written);
        let json = word.map_or(written.trim(), |(_, json, _)| json);
        let fits = |value: Value| !value.is_string() && self.allows(key, type_of(&value));
        let is_typed = match self.allows(key, "string") {
            true => json.parse().is_ok_and(fits),
            false => serde_json::from_str::<&serde_json::value::RawValue>(json).is_ok(),
        };
        format!("{}: {}", quoted(key), if is_typed { json.into() } else { quoted(written) })
    }
}

/// What follows the opening tag: the name, the arguments as JSON, and the text that is left.
pub fn read<'a>(
    style: Style,
    text: &'a str,
    types: &HashMap<String, Types>,
) -> Option<(&'a str, String, &'a str)> {
    let is_qwen = style == Style::QwenXml;
    let (name, mut rest) = match is_qwen {
        true => text.trim_start().strip_prefix("<function=")?.split_once(">\n<")?,
        false => text.split_at([GLM_MARKERS[0], CLOSING_TAG].iter().filter_map(|tag| text.find(tag)).min()?),
    };
    let (name, unknown, mut pairs) = (name.trim(), Types::default(), Vec::new());
    let types = types.get(name).unwrap_or(&unknown);
    loop {
        if let Some(rest) = rest.strip_prefix(if is_qwen { "/function>" } else { CLOSING_TAG }) {
            let pairs: Vec<_> = pairs.into_iter().map(|(key, value)| types.pair(key, value)).collect();
            return Some((name, format!("{{{}}}", pairs.join(", ")), rest));
        }
        let (key, value, after) = if is_qwen { qwen_argument(rest)? } else { glm_argument(rest, types)? };
        pairs.push((key, value));
        rest = after;
    }
}

fn qwen_argument(text: &str) -> Option<(&str, &str, &str)> {
    let (key, rest) = text.strip_prefix("parameter=")?.split_once(">\n")?;
    let (value, rest) = rest.split_once(QWEN_VALUE_END)?;
    Some((key, value.strip_suffix('\n').unwrap_or(value), rest))
}

fn glm_argument<'a>(text: &'a str, types: &Types) -> Option<(&'a str, &'a str, &'a str)> {
    let [key_start, key_end, value_start, value_end] = GLM_MARKERS;
    let (key, rest) = text.strip_prefix(key_start)?.split_once(key_end)?;
    let rest = rest.trim_start().strip_prefix(value_start)?;
    // A string inside JSON may hold the closing tag.
    let is_cut = |value: &str| {
        !types.allows(key, "string")
            && value.contains('"')
            && value.parse::<Value>().is_err_and(|e| e.is_eof())
    };
    let (end, _) = rest.match_indices(value_end).find(|&(end, _)| !is_cut(&rest[..end]))?;
    Some((key, &rest[..end], rest[end + value_end.len()..].trim_start()))
}

/// The rule for one function's call, from the opening tag's end to the closing tag's.
pub fn rule(style: Style, name: &str, shapes: &mut Shapes, lark: &mut Lark) -> Result<String> {
    let (is_qwen, closing) = (style == Style::QwenXml, lark.marker(CLOSING_TAG));
    let [key_start, key_end, value_start, _] = GLM_MARKERS.map(|marker| lark.marker(marker));
    let keyed = |key: &str, value: String| match is_qwen {
        true => format!(r#""parameter=" {key} ">\n" {value}"#),
        false => format!("{key_start} {key} {key_end} GAP? {value_start} {value} GAP?"),
    };
    let mut forms = Vec::new();
    for fields in shapes.arguments()? {
        let mut items = Vec::new();
        for (key, schema) in &fields.listed {
            let value = value_rule(is_qwen, schema, shapes, lark)?;
            items.push(lark.rule(keyed(&quoted(key), value)));
        }
        if let Some(schema) = &fields.others {
            let key = lark.terminal(fields.other_keys(r"/[^<>\n]{1,128}/"));
            let value = value_rule(is_qwen, schema, shapes, lark)?;
            items.push(lark.rule(keyed(&key, value)));
        }
        let end = if is_qwen { r#""/function>""# } else { &closing };
        forms.push(lark.any_order(&items, fields.required, fields.listed.len(), "", end));
    }
    let (name, arguments) = (quoted(name), one_of(&forms)?);
    Ok(match is_qwen {
        true => format!(r#"GAP? "<function=" {name} ">\n<" {arguments} GAP? {closing}"#),
        false => format!("{name} GAP? {arguments}"),
    })
}

/// A value and what ends it.
fn value_rule(is_qwen: bool, schema: &Value, shapes: &mut Shapes, lark: &mut Lark) -> Result<String> {
    let bare_end = if is_qwen { QWEN_VALUE_END } else { GLM_MARKERS[3] };
    let end = if is_qwen { &format!("\n{bare_end}") } else { bare_end };
    let (mut variants, mut others) = (shapes.variants(schema)?, Vec::new());
    let words = take_words(&mut variants).map(|words| lark.terminal(words));
    let mut texts = Vec::from_iter(words.map(|words| lark.until(&words, end)));
    for variant in variants {
        if variant["const"].is_number() {
            others.push(quoted(&variant["const"].to_string()));
        } else if variant["type"] == "string" {
            // Whatever else the value may be is also text, and the reader tells them apart.
            let Some(text) = shapes.as_text(&variant)? else { return Ok(lark.until(TEXT, bare_end)) };
            let text = lark.terminal(text);
            texts.push(lark.until(&text, end));
        } else {
            let is_open = is_qwen && variant.get("const").is_none();
            let words = PYTHON_WORDS.iter().filter(|(.., kind)| is_open && variant["type"] == *kind);
            others.extend(words.map(|(word, ..)| quoted(word)));
            others.push(lark.rule(shapes.as_json(variant)?));
        }
    }
    texts.extend((!others.is_empty()).then(|| format!("{} {}", either(&others), lark.marker(end))));
    one_of(&texts)
}
