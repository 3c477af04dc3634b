//! Puts a grammar together in llguidance's dialect of Lark. The methods return expressions.

use super::{Grammar, SpecialIds};
use regex::Regex;
use serde_json::json;
use std::{collections::HashMap, fmt, sync::LazyLock};

/// Any text. It holds no special token.
pub const TEXT: &str = "TEXT";
/// For terminals: an expression that matches nothing, and one that matches even what is not UTF-8.
pub const NOTHING: &str = r"/[^\s\S]/";
pub const ANY_BYTES: &str = r"~/[^\s\S]/";
const TERMINALS: &str = "TEXT: /(.|\\n)*/";

pub struct Lark<'a> {
    special_ids: &'a SpecialIds,
    rules: Vec<String>,
    names: HashMap<(&'static str, String), String>,
    count: usize,
    bytes: usize,
    /// Wider definitions for some of the rules, by their index.
    fallbacks: Vec<(usize, String)>,
}

/// A finished grammar.
pub struct Definitions {
    lines: Vec<String>,
    fallbacks: Vec<(usize, String)>,
}

impl Definitions {
    pub fn has_fallback(&self) -> bool {
        !self.fallbacks.is_empty()
    }

    /// Replaces the parts that can be too much for the lexer. The grammar then admits all that it did, and more.
    pub fn widen(&mut self) {
        for (index, line) in self.fallbacks.drain(..) {
            self.lines[index] = line;
        }
    }
}

impl fmt::Display for Definitions {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.lines.iter().try_for_each(|line| writeln!(out, "{line}"))
    }
}

/// Lark's strings are JSON's, but for one more control character.
pub fn quoted(text: &str) -> String {
    json!(text).to_string().replace('\x7F', r"\u007f")
}

pub fn either(alternatives: &[String]) -> String {
    format!("({})", alternatives.join(" | "))
}

impl<'a> Lark<'a> {
    pub fn new(special_ids: &'a SpecialIds) -> Self {
        Self {
            special_ids,
            rules: Vec::new(),
            names: HashMap::new(),
            count: 0,
            bytes: 0,
            fallbacks: Vec::new(),
        }
    }

    pub fn finish(mut self, start: &str) -> Grammar {
        self.rules.extend([format!("start: {start}"), TERMINALS.into()]);
        Grammar::Lark(Definitions { lines: self.rules, fallbacks: self.fallbacks })
    }

    /// The size of the rules and terminals so far.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many rules and terminals have a name so far.
    pub fn names(&self) -> usize {
        self.count
    }

    pub fn is_special(&self, marker: &str) -> bool {
        self.special_ids.contains_key(marker)
    }

    /// The special token that is spelled so, or else the spelling.
    pub fn marker(&self, text: &str) -> String {
        self.special_ids.get(text).map_or_else(|| quoted(text), |id| format!("<[{id}]>"))
    }

    /// Text that fits the terminal, up to and with the first `marker`.
    pub fn until(&mut self, terminal: &str, marker: &str) -> String {
        if self.is_special(marker) {
            return format!("{terminal} {}", self.marker(marker));
        }
        let mut body = format!("{terminal} {}", quoted(marker));
        if terminal != TEXT {
            // A text that does not fit yet must not run on past a marker.
            body += &format!(r#" & ~({ANY_BYTES} {} ~"")"#, quoted(marker));
        }
        self.lazy(body)
    }

    /// A lexeme that ends at its first match.
    pub fn lazy(&mut self, body: String) -> String {
        self.shared("rule", "[lazy]", body)
    }

    pub fn rule(&mut self, body: String) -> String {
        let body = self.with_shared_lexemes(&body);
        self.shared("rule", "", body)
    }

    /// A rule that gives way to the terminal `fallback` if the lexer runs out of fuel.
    pub fn rule_with_fallback(&mut self, body: String, fallback: &str) -> String {
        let fallback = self.terminal(fallback.into());
        self.with_fallback("rule", body, &fallback)
    }

    /// A terminal that gives way to the wider `fallback` if the lexer runs out of fuel.
    pub fn terminal_with_fallback(&mut self, body: String, fallback: &str) -> String {
        // The parentheses keep it apart from a terminal with the same body and no fallback.
        self.with_fallback("TERMINAL", format!("(({body}))"), fallback)
    }

    fn with_fallback(&mut self, stem: &'static str, body: String, fallback: &str) -> String {
        let index = self.rules.len();
        let name = self.shared(stem, "", body);
        if index < self.rules.len() {
            self.fallbacks.push((index, format!("{name}: {fallback}")));
        }
        name
    }

    /// Puts each string, pattern, token and terminal behind a rule. llguidance makes a symbol for each use of
    /// those, and only one for a rule.
    fn with_shared_lexemes(&mut self, body: &str) -> String {
        static LEXEME: LazyLock<Regex> = LazyLock::new(|| {
            let source = r#""(\\.|[^"\\])*"i?|/(\\.|[^/\\])+/[imsux]*|<\[[^\]]*\]>|(?-u:\b)[A-Z][A-Z0-9_]*"#;
            Regex::new(source).expect("a valid pattern")
        });
        if ["%json", "%lark", "%regex", "~"].iter().any(|syntax| body.contains(syntax)) {
            return body.into();
        }
        let shared = |found: &regex::Captures| match &found[0] {
            r#""""# => found[0].to_owned(),
            lexeme => self.shared("rule", "", lexeme.into()),
        };
        LEXEME.replace_all(body, shared).into()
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
        let is_terminal = name.starts_with(|first: char| first.is_ascii_uppercase());
        let body = if is_terminal { body.into() } else { self.with_shared_lexemes(body) };
        self.push(format!("{name}: {body}"));
    }

    fn push(&mut self, definition: String) {
        self.bytes += definition.len();
        self.rules.push(definition);
    }

    fn shared(&mut self, stem: &'static str, attributes: &str, body: String) -> String {
        let key = (stem, format!("{attributes}: {body}"));
        if !self.names.contains_key(&key) {
            let name = self.new_name(stem);
            self.push(format!("{name}{}", key.1));
            self.names.insert(key.clone(), name);
        }
        self.names[&key].clone()
    }
}
