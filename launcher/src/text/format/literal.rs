//! Turns one value in the notation of JSON, Python or Gemma into JSON, as it arrives.

use super::{
    Symbol,
    matcher::{Input, MAX_KEY, Outcome},
    pattern::Pattern,
};

const WORDS: [(&str, &str); 6] = [
    ("true", "true"),
    ("false", "false"),
    ("null", "null"),
    ("True", "true"),
    ("False", "false"),
    ("None", "null"),
];
/// What must follow a quote, after any spaces, for it to end a string whose quotes need no escape.
pub const AFTER_LOOSE_QUOTE: [char; 3] = [',', ')', '\n'];

#[derive(Clone, Default)]
pub struct LiteralReader {
    /// Gemma's marker on both sides of a string, which then has no escapes. Its keys need no quotes.
    fence: Option<Pattern>,
    /// Whether the value is a string that may hold its own quote unescaped.
    is_loose: bool,
    /// The brackets that are open.
    brackets: Vec<char>,
    string: Option<Delimiter>,
    expects_key: bool,
    has_begun: bool,
}

#[derive(Clone, Copy)]
enum Delimiter {
    Quote(char),
    Fence,
}

impl LiteralReader {
    pub fn fenced(fence: Pattern) -> Self {
        Self { fence: Some(fence), ..Self::default() }
    }

    pub fn loose() -> Self {
        Self { is_loose: true, ..Self::default() }
    }

    /// The JSON of a text that is one literal and nothing else.
    pub fn convert(text: &str) -> Option<String> {
        let symbols: Vec<_> = text.trim().chars().map(Symbol::Char).collect();
        let (mut input, mut reader) =
            (Input { symbols: &symbols, is_last: true, names: &[] }, Self::default());
        let mut json = String::new();
        while !reader.is_done() {
            let Outcome::Found(length) = reader.advance(input, &mut json) else { return None };
            input = input.skip(length);
        }
        input.symbols.is_empty().then_some(json)
    }

    /// Whether a text that begins like this could be a literal other than a string.
    pub fn may_begin(text: &str) -> bool {
        let text = text.trim_start();
        text.starts_with(|first: char| first.is_ascii_digit() || ['[', '{', '-'].contains(&first))
            || WORDS.iter().any(|(word, _)| word.starts_with(text.trim_end()))
    }

    pub fn is_done(&self) -> bool {
        self.has_begun && self.brackets.is_empty() && self.string.is_none()
    }

    /// Reads one piece, and gives how many symbols that took. `Absent` means that the value is malformed.
    pub fn advance(&mut self, input: Input, json: &mut String) -> Outcome<usize> {
        if input.symbols.is_empty() {
            return input.ran_out();
        }
        match self.string {
            Some(Delimiter::Quote(quote)) => self.in_quotes(quote, input, json),
            Some(Delimiter::Fence) => self.fence_at(input, json, None).or_else(|| {
                input.char_at(0).inspect(|&character| push_escaped(json, character));
                Outcome::Found(1)
            }),
            None => self
                .fence_at(input, json, Some(Delimiter::Fence))
                .or_else(|| self.outside_strings(input, json)),
        }
    }

    /// Opens or closes a string, if the fence comes next.
    fn fence_at(&mut self, input: Input, json: &mut String, string: Option<Delimiter>) -> Outcome<usize> {
        self.fence.as_ref().map_or(Outcome::Absent, |fence| input.find(fence)).map(|found| {
            (self.string, self.has_begun, self.expects_key) = (string, true, false);
            json.push('"');
            found.length
        })
    }

    fn outside_strings(&mut self, input: Input, json: &mut String) -> Outcome<usize> {
        let Some(character) = input.char_at(0) else { return Outcome::Absent };
        if character.is_whitespace() {
            json.extend(self.has_begun.then_some(character));
            return Outcome::Found(1);
        } else if self.expects_key && self.fence.is_some() && character != '}' {
            return self.bare_key(input, json);
        }
        match character {
            '{' | '[' => self.brackets.push(character),
            '}' | ']' if self.brackets.pop().is_some() => {}
            ',' | ':' if self.has_begun => {}
            '"' | '\'' => self.string = Some(Delimiter::Quote(character)),
            _ => {
                return scalar(input).map(|(length, text)| {
                    *json += &text;
                    self.has_begun = true;
                    length
                });
            }
        }
        json.push(if character == '\'' { '"' } else { character });
        self.expects_key = ['{', ','].contains(&character) && self.brackets.last() == Some(&'{');
        self.has_begun = true;
        Outcome::Found(1)
    }

    fn bare_key(&mut self, input: Input, json: &mut String) -> Outcome<usize> {
        match input.symbols.iter().take(MAX_KEY).position(|&symbol| symbol == Symbol::Char(':')) {
            Some(length) => {
                *json += &serde_json::Value::from(input.text(0..length)).to_string();
                self.expects_key = false;
                Outcome::Found(length)
            }
            None if input.symbols.len() < MAX_KEY => input.ran_out(),
            None => Outcome::Absent,
        }
    }

    fn in_quotes(&mut self, quote: char, input: Input, json: &mut String) -> Outcome<usize> {
        let after_spaces = || (1..).find(|&at| !matches!(input.char_at(at), Some(' ' | '\t'))).unwrap_or(1);
        match input.char_at(0) {
            Some('\\') => return escape(input, json),
            Some(character) if character != quote => push_escaped(json, character),
            Some(_)
                if !self.is_loose
                    || input
                        .char_at(after_spaces())
                        .is_some_and(|next| AFTER_LOOSE_QUOTE.contains(&next)) =>
            {
                json.push('"');
                self.string = None;
            }
            Some(_) if input.symbols.len() == after_spaces() => return input.ran_out(),
            Some(_) => push_escaped(json, quote),
            None => {}
        }
        Outcome::Found(1)
    }
}

/// Adds a character to a JSON string.
pub fn push_escaped(json: &mut String, character: char) {
    if matches!(character, '"' | '\\' | '\0'..' ') {
        let quoted = serde_json::Value::from(character.to_string()).to_string();
        *json += &quoted[1..quoted.len() - 1];
    } else {
        json.push(character);
    }
}

/// The input begins with a backslash. As in Python, one that begins no escape stands for itself.
fn escape(input: Input, json: &mut String) -> Outcome<usize> {
    let digits = match input.char_at(1) {
        Some('u') => 4,
        Some('x') => 2,
        _ => 0,
    };
    let are_hex = (2..2 + digits)
        .map_while(|at| input.symbols.get(at))
        .all(|symbol| symbol.as_char().is_some_and(|digit| digit.is_ascii_hexdigit()));
    if are_hex && input.symbols.len() < 2 + digits {
        return input.ran_out();
    }
    let (length, text) = match input.char_at(1) {
        Some('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u') if are_hex => {
            (2 + digits, input.text(0..2 + digits))
        }
        Some('x') if are_hex => (4, format!("\\u00{}", input.text(2..4))),
        Some('\'') => (2, "'".into()),
        _ => (1, "\\\\".into()),
    };
    *json += &text;
    Outcome::Found(length)
}

/// A number or a word, with its length.
fn scalar(input: Input) -> Outcome<(usize, String)> {
    let word = |outcome: Outcome<_>, (word, json): &(&str, &str)| {
        outcome.or_else(|| input.literal(word).map(|length| (length, json.to_string())))
    };
    WORDS.iter().fold(Outcome::Absent, word).or_else(|| {
        let is_part =
            |symbol: &&Symbol| matches!(symbol.as_char(), Some('0'..='9' | '-' | '+' | '.' | 'e' | 'E'));
        let run = input.symbols.iter().take_while(is_part).count();
        if run == input.symbols.len() && !input.is_last {
            return Outcome::Undecided;
        }
        // Where no comma follows, the next key may begin with an `e`.
        let number = input.text(0..run).trim_end_matches(['e', 'E']).to_owned();
        if number.is_empty() { Outcome::Absent } else { Outcome::Found((number.len(), number)) }
    })
}
