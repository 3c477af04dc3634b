//! Structured output: which tokens may come next under a grammar, as llguidance works it out.

use super::{
    Vocabulary,
    format::Budget,
    lark::{Definitions, Lark},
    schema::{Notation, Schema},
};
use llguidance::{
    Matcher, ParserFactory,
    api::{ParserLimits, TopLevelGrammar},
    toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie},
};
use std::sync::{Arc, OnceLock};

const DEAD_END: &str = "no token of this model fits it";
const TOO_LARGE: &str = "its grammar is too large";
/// Sets of tokens that a mask allows at once, without trying each, wherever the lexer takes all that a set's
/// pattern matches. These are llguidance's own, less the quote that ends a string in Python.
const SLICES: [&str; 4] = [
    r"[\x20\x0A\x0D\x09]+",
    r#"[^"'\\\x00-\x1F\x7F]{1,10}"#,
    r#"[^"'\\\x00-\x1F\x7F]{1,30}"#,
    r#"[^"'\\\x00-\x1F\x7F]+"#,
];

pub enum Grammar {
    Regex(String),
    Json(Arc<Schema>),
    Lark(Definitions),
}

impl Grammar {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Regex(pattern) => pattern.len(),
            Self::Json(schema) => schema.bytes(),
            Self::Lark(definitions) => definitions.bytes(),
        }
    }
}

/// Compiles grammars for one vocabulary.
pub struct Grammars {
    vocabulary: Arc<Vocabulary>,
    model_vocabulary: u32,
    end_ids: Vec<u32>,
    /// Built for the first grammar, since it takes time and memory that most servers never need.
    factory: OnceLock<Result<Arc<ParserFactory>, String>>,
}

impl Grammars {
    pub fn new(vocabulary: Arc<Vocabulary>, model_vocabulary: u32, end_ids: &[u32]) -> Self {
        let end_ids = end_ids.iter().copied().filter(|&id| id < model_vocabulary).collect();
        Self { vocabulary, model_vocabulary, end_ids, factory: OnceLock::new() }
    }

    /// May take long: call it away from the event loop.
    pub fn compile(&self, grammar: Grammar) -> Result<Guide, String> {
        let factory = self.factory.get_or_init(|| self.build_factory().map(Arc::new)).as_ref()?;
        let (first, fallback) = match grammar {
            Grammar::Regex(pattern) => {
                let parser = factory.create_parser(TopLevelGrammar::from_regex(&pattern));
                (parser.map(|parser| Matcher::new(Ok(parser))).map_err(brief), None)
            }
            Grammar::Json(schema) => {
                let mut lark = Lark::new(&self.vocabulary);
                let value = schema.rule(&mut lark, &Notation::Json)?;
                return self.compile(lark.finish(&value));
            }
            Grammar::Lark(definitions) => (start(factory, definitions.to_string()), definitions.fallback()),
        };
        let mut fallback = fallback.map(|rules| Fallback {
            factory: factory.clone(),
            rules: rules.into(),
            tokens: Vec::new(),
        });
        let begun = first.and_then(|mut matcher| Ok((mask(&mut matcher)?, matcher)));
        let (first_mask, matcher) = begun.or_else(|cause| fallback.take().ok_or(cause)?.resume())?;
        Ok(Guide { first_mask, matcher, fallback, budget: None })
    }

    fn build_factory(&self) -> Result<ParserFactory, String> {
        let end = *self.end_ids.first().ok_or("this model has no end token to close an answer with")?;
        // No pattern matches a marked token by its spelling.
        let spelling = |id| match self.vocabulary.is_special(id) || self.end_ids.contains(&id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], &self.vocabulary.token_bytes(id)[..]].concat(),
            false => self.vocabulary.token_bytes(id),
        };
        let spellings: Vec<_> = (0..self.model_vocabulary).map(spelling).collect();
        let trie = TokTrie::from(&TokRxInfo::new(self.model_vocabulary, end), &spellings);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&self.end_ids)));
        let slices = SLICES.map(String::from);
        let mut factory =
            ParserFactory::new(&tokens, InferenceCapabilities::default(), &slices).map_err(brief)?;
        // Its logs and verbose errors quote the answer.
        *factory.quiet().limits_mut() = ParserLimits {
            verbose_errors: false,
            // The schema compiler keeps within these, and a request's size is bounded before it gets here.
            max_items_in_row: 50_000,
            step_max_items: 2_000_000,
            initial_lexer_fuel: 10_000_000,
            step_lexer_fuel: 2_000_000,
            // It would try the whole vocabulary on each long key of each tool.
            precompute_large_lexemes: false,
            ..ParserLimits::default()
        };
        Ok(factory)
    }
}

/// Starts on a grammar of our own making. The library's error would quote it.
fn start(factory: &ParserFactory, rules: String) -> Result<Matcher, String> {
    match factory.create_parser(TopLevelGrammar::from_lark(rules)) {
        Ok(parser) => Ok(Matcher::new(Ok(parser))),
        Err(error) if cfg!(test) => Err(error.to_string()),
        Err(_) => Err(TOO_LARGE.into()),
    }
}

/// A wider grammar to go on with, should a schema's patterns be too much for the lexer.
#[derive(Clone)]
struct Fallback {
    factory: Arc<ParserFactory>,
    rules: Arc<str>,
    /// The answer so far.
    tokens: Vec<u32>,
}

impl Fallback {
    fn resume(self) -> Result<(Arc<[u8]>, Matcher), String> {
        let mut matcher = start(&self.factory, self.rules.to_string())?;
        matcher.consume_tokens(&self.tokens).map_err(brief)?;
        Ok((mask(&mut matcher)?, matcher))
    }
}

/// One sequence's place in its grammar.
pub struct Guide {
    matcher: Matcher,
    first_mask: Arc<[u8]>,
    fallback: Option<Fallback>,
    budget: Option<Budget>,
}

impl Guide {
    pub fn within(self, budget: Option<Budget>) -> Self {
        Self { budget, ..self }
    }

    pub fn first_mask(&self) -> Arc<[u8]> {
        self.first_mask.clone()
    }

    pub fn mask_after(&mut self, token: u32) -> Result<Arc<[u8]>, String> {
        self.fallback.iter_mut().for_each(|fallback| fallback.tokens.push(token));
        let next = self.matcher.consume_token(token).map_err(brief).and_then(|()| mask(&mut self.matcher));
        let mask = next.or_else(|cause| {
            let (mask, matcher) = self.fallback.take().ok_or(cause)?.resume()?;
            self.matcher = matcher;
            Ok::<_, String>(mask)
        })?;
        Ok(match &mut self.budget {
            Some(budget) => budget.narrow(token, mask),
            None => mask,
        })
    }
}

impl Clone for Guide {
    /// A plain clone would share one lexer behind a lock.
    fn clone(&self) -> Self {
        Self {
            matcher: self.matcher.deep_clone(),
            first_mask: self.first_mask(),
            fallback: self.fallback.clone(),
            budget: self.budget.clone(),
        }
    }
}

fn mask(matcher: &mut Matcher) -> Result<Arc<[u8]>, String> {
    let allowed = matcher.compute_mask_or_eos().map_err(brief)?;
    if allowed.is_zero() {
        return Err(DEAD_END.into());
    }
    Ok(allowed.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect())
}

/// The library's errors can quote a whole grammar.
fn brief(error: impl ToString) -> String {
    let text = crate::logging::one_line(&error.to_string()).replace(" <non-verbose/>", "");
    let text = text.replace("NoExtensionBias", DEAD_END);
    text[..text.floor_char_boundary(300)].into()
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::text::tests::{sentencepiece, with_special};
    use serde_json::json;
    use std::{collections::BTreeMap, sync::Mutex};

    /// The vocabulary must come from `with_special`.
    pub fn guide(vocabulary: &Arc<Vocabulary>, grammar: Grammar) -> Guide {
        // Setting a vocabulary up takes far longer than a grammar does.
        static KNOWN: Mutex<BTreeMap<String, Arc<Grammars>>> = Mutex::new(BTreeMap::new());
        let end = vocabulary.special_id("</s>").unwrap();
        let size = vocabulary.tokenizer.get_vocab_size(true) as u32;
        let new = || Arc::new(Grammars::new(vocabulary.clone(), size, &[end]));
        let specials = vocabulary.decode(&Vec::from_iter(end..size));
        let grammars = KNOWN.lock().unwrap().entry(specials).or_insert_with(new).clone();
        grammars.compile(grammar).unwrap_or_else(|cause| panic!("{cause}"))
    }

    pub fn allows(mask: &[u8], id: u32) -> bool {
        mask[id as usize / 8] >> (id % 8) & 1 == 1
    }

    /// Whether the grammar lets a model write this text and then end.
    pub fn follows(vocabulary: &Vocabulary, mut guide: Guide, text: &str) -> bool {
        let end = vocabulary.special_id("</s>").unwrap();
        let mut mask = guide.first_mask();
        for id in vocabulary.encode(text, false).unwrap() {
            if !allows(&mask, id) {
                return false;
            }
            mask = guide.mask_after(id).unwrap();
        }
        allows(&mask, end)
    }

    #[test]
    fn a_mask_inside_a_string_allows_most_tokens_without_trying_them() {
        let vocabulary = with_special(&[]);
        for limits in [json!({}), json!({"minLength": 1, "maxLength": 5000})] {
            for (notation, beginning) in
                [(Notation::Json, "\"a"), (Notation::Python, "\"a"), (Notation::Python, "'a")]
            {
                let mut lark = Lark::new(&vocabulary);
                let value = Schema::new(&limits, true).unwrap().rule(&mut lark, &notation).unwrap();
                let mut guide = guide(&vocabulary, lark.finish(&value));
                for id in vocabulary.encode(beginning, false).unwrap() {
                    guide.matcher.consume_token(id).unwrap();
                }
                mask(&mut guide.matcher).unwrap();
                assert!(
                    guide.matcher.last_step_stats().unwrap().slices_applied > 0,
                    "{limits} after {beginning}"
                );
            }
        }
    }

    #[test]
    fn a_special_token_cannot_spell_part_of_a_pattern() {
        let grammars = Grammars::new(sentencepiece(), 261, &[1]);
        let mask = grammars.compile(Grammar::Regex("<s>".into())).unwrap().first_mask();
        assert_eq!(mask.iter().map(|byte| byte.count_ones()).sum::<u32>(), 1);
        assert_eq!(mask[0], 0);
    }
}
