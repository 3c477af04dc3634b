//! Puts a grammar together in llguidance's dialect of Lark. The methods return expressions.

use super::{Grammar, Vocabulary};
use serde_json::json;
use std::collections::HashMap;

/// Any text. It holds no special token.
pub const TEXT: &str = "TEXT";
const TERMINALS: &str = "TEXT: /(.|\\n)*/\nGAP: /[ \\n]/\nCOMMA: /, ?/\nCOLON: /: ?/";
/// A rule's parameter has a bit for each item.
pub const MOST_TRACKED: usize = 64;

pub struct Lark<'a> {
    vocabulary: &'a Vocabulary,
    rules: Vec<String>,
    names: HashMap<(&'static str, String), String>,
    count: usize,
}

/// Lark's strings are JSON's.
pub fn quoted(text: &str) -> String {
    json!(text).to_string()
}

pub fn either(alternatives: &[String]) -> String {
    format!("({})", alternatives.join(" | "))
}

impl<'a> Lark<'a> {
    pub fn new(vocabulary: &'a Vocabulary) -> Self {
        Self { vocabulary, rules: Vec::new(), names: HashMap::new(), count: 0 }
    }

    pub fn finish(self, start: &str) -> Grammar {
        Grammar::Lark(format!("start: {start}\n{}\n{TERMINALS}", self.rules.join("\n")))
    }

    pub fn is_special(&self, marker: &str) -> bool {
        self.vocabulary.special_id(marker).is_some()
    }

    /// The special token that is spelled so, or else the spelling.
    pub fn marker(&self, text: &str) -> String {
        self.vocabulary.special_id(text).map_or_else(|| quoted(text), |id| format!("<[{id}]>"))
    }

    /// Text that fits the terminal, up to and with the first `marker`.
    pub fn until(&mut self, terminal: &str, marker: &str) -> String {
        match self.is_special(marker) {
            true => format!("{terminal} {}", self.marker(marker)),
            false => self.shared("rule", "[lazy]", format!("{terminal} {}", quoted(marker))),
        }
    }

    pub fn rule(&mut self, body: String) -> String {
        self.shared("rule", "", body)
    }

    pub fn terminal(&mut self, body: String) -> String {
        self.shared("TERMINAL", "", body)
    }

    /// For a rule that refers to itself.
    pub fn new_name(&mut self, stem: &str) -> String {
        self.count += 1;
        format!("{stem}_{}", self.count)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.rules.push(format!("{name}: {body}"));
    }

    fn shared(&mut self, stem: &'static str, attributes: &str, body: String) -> String {
        let key = (stem, format!("{attributes}: {body}"));
        if !self.names.contains_key(&key) {
            let name = self.new_name(stem);
            self.rules.push(format!("{name}{}", key.1));
            self.names.insert(key.clone(), name);
        }
        self.names[&key].clone()
    }

    /// The items in any order, then `end`. The first `required` must come. Each of the first `distinct`
    /// comes at most once, as far as [`MOST_TRACKED`] goes.
    pub fn any_order(
        &mut self,
        items: &[String],
        required: usize,
        distinct: usize,
        separator: &str,
        end: &str,
    ) -> String {
        let (required, distinct) = (required.min(MOST_TRACKED), distinct.min(MOST_TRACKED));
        if items.is_empty() {
            return end.into();
        } else if distinct == 0 {
            return format!("({0} ({separator} {0})*)? {end}", either(items));
        }
        let rest = self.new_name("rest");
        let (mut first, mut later) = match required {
            0 => (vec![end.to_owned()], vec![end.to_owned()]),
            _ => (Vec::new(), vec![format!("{end} %if is_ones([0:{required}])")]),
        };
        for (bit, item) in items.iter().enumerate() {
            if bit < distinct {
                first.push(format!("{item} {rest}::{:#x}", 1u64 << bit));
                later.push(format!("{separator} {item} {rest}::set_bit({bit}) %if bit_clear({bit})"));
            } else {
                first.push(format!("{item} {rest}::0x0"));
                later.push(format!("{separator} {item} {rest}::_"));
            }
        }
        self.define(&format!("{rest}::_ "), &later.join(" | "));
        self.rule(first.join(" | "))
    }
}
