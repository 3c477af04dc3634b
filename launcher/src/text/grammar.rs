//! Structured output: which tokens may come next under a grammar, as llguidance works it out.

use super::{Vocabulary, schema::bounded, thinking::Budget};
use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::Value;
use std::sync::{Arc, OnceLock};

const DEAD_END: &str = "no token of this model fits it";

pub enum Grammar {
    Regex(String),
    /// A JSON Schema, which must be an object.
    Json(Value),
    /// In llguidance's dialect of Lark.
    Lark(String),
}

impl Grammar {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Regex(text) | Self::Lark(text) => text.len(),
            Self::Json(schema) => schema.to_string().len(),
        }
    }
}

/// Compiles grammars for one vocabulary.
pub struct Grammars {
    vocabulary: Arc<Vocabulary>,
    model_vocabulary: u32,
    end_ids: Vec<u32>,
    /// Built for the first grammar, since it takes time and memory that most servers never need.
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Grammars {
    pub fn new(vocabulary: Arc<Vocabulary>, model_vocabulary: u32, end_ids: &[u32]) -> Self {
        let end_ids = end_ids.iter().copied().filter(|&id| id < model_vocabulary).collect();
        Self { vocabulary, model_vocabulary, end_ids, factory: OnceLock::new() }
    }

    /// May take long: call it away from the event loop.
    pub fn compile(&self, grammar: Grammar) -> Result<Guide, String> {
        let factory = self.factory.get_or_init(|| self.build_factory()).as_ref()?;
        let parser = factory.create_parser(match grammar {
            Grammar::Regex(pattern) => TopLevelGrammar::from_regex(&pattern),
            Grammar::Json(schema) => TopLevelGrammar::from_json_schema(bounded(schema, false)),
            Grammar::Lark(rules) => TopLevelGrammar::from_lark(rules),
        });
        let mut matcher = Matcher::new(Ok(parser.map_err(brief)?));
        Ok(Guide { first_mask: mask(&mut matcher)?, matcher, budget: None })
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
        let mut factory = ParserFactory::new_simple(&tokens).map_err(brief)?;
        // Its logs and verbose errors quote the answer.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

/// One sequence's place in its grammar.
pub struct Guide {
    matcher: Matcher,
    first_mask: Arc<[u8]>,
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
        self.matcher.consume_token(token).map_err(brief)?;
        let mask = mask(&mut self.matcher)?;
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

    /// Whether the grammar lets a model write this text and then end.
    pub fn admits(grammar: Grammar, text: &str) -> bool {
        admits_in(&with_special(&[]), grammar, text)
    }

    /// The vocabulary must come from [`with_special`].
    pub fn admits_in(vocabulary: &Arc<Vocabulary>, grammar: Grammar, text: &str) -> bool {
        // Setting a vocabulary up takes far longer than a grammar does.
        static KNOWN: Mutex<BTreeMap<String, Arc<Grammars>>> = Mutex::new(BTreeMap::new());
        let end = vocabulary.special_id("</s>").unwrap();
        let size = vocabulary.tokenizer.get_vocab_size(true) as u32;
        let new = || Arc::new(Grammars::new(vocabulary.clone(), size, &[end]));
        let specials = vocabulary.decode(&Vec::from_iter(end..size));
        let grammars = KNOWN.lock().unwrap().entry(specials).or_insert_with(new).clone();
        let mut guide = grammars.compile(grammar).unwrap();
        let allows = |mask: &[u8], id: u32| mask[id as usize / 8] >> (id % 8) & 1 == 1;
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
    fn white_space_is_bounded_whatever_the_schema_asks_for() {
        let schema = json!({"type": "object", "x-guidance": {"whitespace_pattern": " +"}});
        let admitted = |text: &str| admits(Grammar::Json(schema.clone()), text);
        assert!(admitted("{\n  \"é\": [1, 2]\n}"));
        assert!(!admitted("{  }") && !admitted("{\n\n}") && !admitted("{} ") && !admitted("{"));
    }

    #[test]
    fn a_special_token_cannot_spell_part_of_a_pattern() {
        let grammars = Grammars::new(sentencepiece(), 261, &[1]);
        let mask = grammars.compile(Grammar::Regex("<s>".into())).unwrap().first_mask();
        assert_eq!(mask.iter().map(|byte| byte.count_ones()).sum::<u32>(), 1);
        assert_eq!(mask[0], 0);
    }
}
