//! Keeps users' text from becoming control tokens in a chat prompt.
//!
//! Before a template sees a user's text, a guard character is put after each character of it that could begin
//! a control token. So no control token is spelled by that text, however the template cuts, joins or edits
//! it, and every one that the rendered prompt spells is the template's. The guards are then taken out, and
//! the tokenizer is held to those tokens.

use super::Vocabulary;
use aho_corasick::{AhoCorasick, MatchKind};
use serde_json::{Map, Value};
use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};
use tokenizers::{
    Model, NormalizedString, Normalizer, OffsetType, PreTokenizedString, PreTokenizer, Token, Tokenizer,
    normalizer,
};

/// A Unicode noncharacter. One that the text itself holds is doubled.
pub const GUARD: char = '\u{fdd0}';

/// A token, and the bytes of the text that it stands for.
pub type PlacedId = (u32, Range<usize>);

/// Finds a set of tokens by their spellings.
pub struct Spellings {
    automaton: AhoCorasick,
    ids: Vec<u32>,
}

impl Spellings {
    pub fn new<'a>(tokens: impl Iterator<Item = (u32, &'a str)>) -> Self {
        let (ids, spellings): (Vec<_>, Vec<_>) =
            tokens.filter(|(_, spelling)| !spelling.trim().is_empty()).unzip();
        let automaton = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings);
        Self { automaton: automaton.expect("a vocabulary is far below the automaton's limits"), ids }
    }

    pub fn find<'a>(&'a self, text: &'a str) -> impl Iterator<Item = PlacedId> + 'a {
        self.automaton.find_iter(text).map(|found| (self.ids[found.pattern()], found.range()))
    }
}

/// The special tokens, and the other added tokens that the template uses as markers. DeepSeek's `<｜User｜>`
/// and Qwen's `<tool_response>` are of the second kind.
pub struct ControlTokens {
    spellings: Spellings,
    by_id: HashMap<u32, String>,
    /// The punctuation that control tokens begin with. It is guarded wherever it stands.
    first_characters: HashSet<char>,
}

/// A rendered prompt.
#[derive(Default)]
pub struct Prompt {
    pub text: String,
    /// The control tokens that the template wrote.
    controls: Vec<PlacedId>,
    /// Which of the request's images it has, in order.
    pub images: Vec<usize>,
}

impl ControlTokens {
    /// `template_text` holds all that the template and the model's format are known to write.
    pub fn new(vocabulary: &Vocabulary, template_text: &str) -> Self {
        // Tokenizers also add runs of white space, words and HTML tags, which are ordinary text.
        let is_marker = |spelling: &str| {
            spelling.chars().count() > 2
                && spelling.contains(char::is_alphabetic)
                && spelling
                    .starts_with(|first: char| !first.is_ascii_alphanumeric() && !first.is_whitespace())
                && template_text.contains(spelling)
        };
        let by_id: HashMap<_, _> = (vocabulary.tokenizer.get_added_tokens_decoder().into_iter())
            .filter(|(_, token)| {
                !token.content.trim().is_empty() && (token.special || is_marker(&token.content))
            })
            .map(|(id, token)| (id, token.content))
            .collect();
        let first_characters = by_id.values().filter_map(|spelling| spelling.chars().next());
        Self {
            spellings: Spellings::new(by_id.iter().map(|(&id, spelling)| (id, spelling.as_str()))),
            first_characters: first_characters
                .filter(|first| !first.is_alphanumeric() && !first.is_whitespace())
                .collect(),
            by_id,
        }
    }

    /// Guards a text, but for the markers in `except`, which need not be tokens.
    pub fn guard(&self, text: &str, except: &[String]) -> String {
        let mut tokens = self.spellings.find(text).peekable();
        let mut guarded = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            guarded.push(character);
            let needs_guard = match tokens.next_if(|(_, span)| span.start == at) {
                Some((id, _)) => !except.contains(&self.by_id[&id]),
                None => {
                    self.first_characters.contains(&character)
                        && !except.iter().any(|marker| text[at..].starts_with(marker))
                }
            };
            if needs_guard || character == GUARD {
                guarded.push(GUARD);
            }
        }
        guarded
    }

    pub fn guard_value(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.guard(text, &[]),
            Value::Array(items) => items.iter_mut().for_each(|item| self.guard_value(item)),
            Value::Object(members) => self.guard_members(members),
            _ => {}
        }
    }

    pub fn guard_members(&self, members: &mut Map<String, Value>) {
        for (key, mut value) in std::mem::take(members) {
            self.guard_value(&mut value);
            members.insert(self.guard(&key, &[]), value);
        }
    }

    /// Takes the guards out of what a template has rendered.
    pub fn prompt(&self, rendered: &str) -> Prompt {
        let mut prompt = Prompt { text: String::with_capacity(rendered.len()), ..Prompt::default() };
        let mut done = 0;
        for (id, span) in self.spellings.find(rendered) {
            // A guard cannot break a token of one character, and follows it instead.
            if rendered[span.end..].chars().take_while(|&next| next == GUARD).count() % 2 == 1 {
                continue;
            }
            prompt.text += &unguard(&rendered[done..span.start]);
            prompt.controls.push((id, prompt.text.len()..prompt.text.len() + span.len()));
            prompt.text += &rendered[span.clone()];
            done = span.end;
        }
        prompt.text += &unguard(&rendered[done..]);
        prompt
    }

    /// The prompt's tokens. They are the tokenizer's own, unless it finds a control token in a user's text.
    pub fn encode(&self, vocabulary: &Vocabulary, prompt: &Prompt) -> Result<Vec<PlacedId>, String> {
        let tokens = vocabulary.encode_with_offsets(&prompt.text)?;
        let is_forged = |token: &PlacedId| self.by_id.contains_key(&token.0) && !prompt.has_control(token);
        if !tokens.iter().any(|token| is_forged(token) && !vocabulary.is_unknown(token, &prompt.text)) {
            return Ok(tokens);
        }
        // The tokenizer's span of a control token is the better one, as it may include stripped white space.
        let added = vocabulary.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let is_kept = |token: &PlacedId| added.contains_key(&token.0) && !is_forged(token);
        let mut kept: Vec<_> = tokens.into_iter().filter(is_kept).chain(prompt.controls.clone()).collect();
        kept.sort_by_key(|(_, span)| span.start);
        kept.dedup_by(|(_, later), (_, earlier)| later.start < earlier.end);
        self.encode_around(&vocabulary.tokenizer, &prompt.text, &kept).map_err(|error| error.to_string())
    }

    /// Runs the tokenizer's own stages, with `added` in place of its search for added tokens.
    fn encode_around(
        &self,
        tokenizer: &Tokenizer,
        text: &str,
        added: &[PlacedId],
    ) -> tokenizers::Result<Vec<PlacedId>> {
        let mut pieces = PreTokenizedString::from(text);
        pieces.split(|_, whole| Ok(split_at_tokens(&whole, added)))?;
        if let Some(normalizer) = tokenizer.get_normalizer() {
            pieces.normalize(|piece| normalizer.normalize(piece))?;
        }
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| self.tokenize_as_text(tokenizer.get_model(), piece.get()))?;
        let encoding = pieces.into_encoding(None, 0, OffsetType::Byte)?;
        let spans = encoding.get_offsets().iter().map(|&(start, end)| start..end);
        Ok(encoding.get_ids().iter().copied().zip(spans).collect())
    }

    /// Some vocabularies also hold their control tokens as ordinary pieces. Those are spelled out.
    fn tokenize_as_text(&self, model: &impl Model, word: &str) -> tokenizers::Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            let (start, end) = token.offsets;
            let spelling =
                self.by_id.get(&token.id).filter(|&spelling| word.get(start..end) == Some(spelling));
            let Some(spelling) = spelling else {
                tokens.push(token);
                continue;
            };
            for (at, character) in spelling.char_indices() {
                let offsets = (start + at, start + at + character.len_utf8());
                let letters = model.tokenize(&character.to_string())?.into_iter();
                tokens.extend(letters.map(|letter| Token { offsets, ..letter }));
            }
        }
        Ok(tokens)
    }
}

impl Prompt {
    /// These bytes of it, as a prompt of their own.
    pub fn part(&self, span: Range<usize>) -> Self {
        let first = self.controls.partition_point(|(_, own)| own.start < span.start);
        let inside = self.controls[first..].iter().take_while(|(_, own)| own.end <= span.end);
        let controls = inside.map(|(id, own)| (*id, own.start - span.start..own.end - span.start)).collect();
        Self { text: self.text[span].into(), controls, images: Vec::new() }
    }

    /// Whether the template wrote this token at this place.
    fn has_control(&self, (id, span): &PlacedId) -> bool {
        let first_inside = self.controls.partition_point(|(_, own)| own.end <= span.start);
        self.controls.get(first_inside).is_some_and(|(own_id, own)| own_id == id && own.end <= span.end)
    }
}

fn unguard(text: &str) -> String {
    let between_literals = text.split("\u{fdd0}\u{fdd0}").map(|piece| piece.replace(GUARD, ""));
    between_literals.collect::<Vec<_>>().join("\u{fdd0}")
}

fn split_at_tokens(
    whole: &NormalizedString,
    added: &[PlacedId],
) -> Vec<(NormalizedString, Option<Vec<Token>>)> {
    let slice = |span: Range<usize>| whole.slice(normalizer::Range::Original(span));
    let (mut pieces, mut done) = (Vec::new(), 0);
    for (id, span) in added {
        pieces.extend(slice(done..span.start).map(|text| (text, None)));
        let token = Token::new(*id, String::new(), (0, span.len()));
        pieces.extend(slice(span.clone()).map(|text| (text, Some(vec![token]))));
        done = span.end;
    }
    pieces.extend(slice(done..whole.len()).map(|text| (text, None)));
    pieces
}
