//! Structured output: which tokens may come next under a grammar, as llguidance works it out.
//!
//! Nothing here is bounded in time or memory, so the launcher runs it in the processes of [`crate::grammars`].

use super::{Vocabulary, lark::Definitions};
use llguidance::{
    ParserFactory,
    api::{ParserLimits, TopLevelGrammar},
    toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie},
};
use std::{cell::OnceCell, rc::Rc, sync::Arc};

/// Compiling a grammar recurses as deeply as its references go. Pages that are never touched cost nothing.
pub const STACK_BYTES: usize = 64 << 20;
const DEAD_END: &str = "no token of this model fits it";
const TOO_LARGE: &str = "its grammar is too large";
/// Sets of tokens that a mask allows at once, without trying each, wherever the lexer takes all that a set's
/// pattern matches. These are llguidance's own, less the quote that ends a string in Python.
pub const SLICES: [&str; 4] = [
    r"[\x20\x0A\x0D\x09]+",
    r#"[^"'\\\x00-\x1F\x7F]{1,10}"#,
    r#"[^"'\\\x00-\x1F\x7F]{1,30}"#,
    r#"[^"'\\\x00-\x1F\x7F]+"#,
];

pub enum Grammar {
    Regex(String),
    Lark(Definitions),
}

impl Grammar {
    pub fn has_fallback(&self) -> bool {
        matches!(self, Self::Lark(definitions) if definitions.has_fallback())
    }

    /// The grammar without the parts that can be too much for the lexer.
    pub fn widened(mut self) -> Self {
        if let Self::Lark(definitions) = &mut self {
            definitions.widen();
        }
        self
    }
}

/// A token's bytes as llguidance wants them. No pattern matches a marked token by its spelling.
pub fn spelling(vocabulary: &Vocabulary, end_ids: &[u32], id: u32) -> Vec<u8> {
    match vocabulary.is_special(id) || end_ids.contains(&id) {
        true => [&[TokTrie::SPECIAL_TOKEN_MARKER], &vocabulary.token_bytes(id)[..]].concat(),
        false => vocabulary.token_bytes(id),
    }
}

/// Compiles grammars for one vocabulary.
#[derive(Clone)]
pub struct Compiler(Arc<ParserFactory>);

impl Compiler {
    /// Each of the widest `slices` that it is to use takes two more copies of the vocabulary's trie. With fewer, masks
    /// inside strings are slower.
    pub fn new(spellings: Vec<Vec<u8>>, end_ids: &[u32], slices: usize) -> Result<Self, String> {
        let end = *end_ids.first().ok_or("this model has no end token to close an answer with")?;
        let trie = TokTrie::from(&TokRxInfo::new(spellings.len() as u32, end), &spellings);
        drop(spellings);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(end_ids)));
        drop(trie);
        let slices = &SLICES.map(String::from)[SLICES.len() - slices..];
        let mut factory =
            ParserFactory::new(&tokens, InferenceCapabilities::default(), slices).map_err(brief)?;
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
        Ok(Self(Arc::new(factory)))
    }

    pub fn compile(&self, grammar: Grammar) -> Result<Matcher, String> {
        let (first, mut fallback) = match grammar {
            Grammar::Regex(pattern) => {
                let parser = self.0.create_parser(TopLevelGrammar::from_regex(&pattern));
                (parser.map(|parser| Parser::new(Ok(parser))).map_err(brief), None)
            }
            Grammar::Lark(mut definitions) => {
                let rules = definitions.to_string();
                let fallback = definitions.has_fallback().then(|| {
                    definitions.widen();
                    Fallback {
                        compiler: self.clone(),
                        rules: definitions.to_string(),
                        parser: OnceCell::new(),
                    }
                });
                drop(definitions);
                (self.start(rules), fallback.map(Rc::new))
            }
        };
        let begun = first.and_then(|mut parser| Ok((mask(&mut parser)?, parser)));
        let (mask, parser) = begun.or_else(|cause| fallback.take().ok_or(cause)?.resume(&[]))?;
        Ok(Matcher { mask, parser, fallback, tokens: Vec::new() })
    }

    /// Starts on a grammar of our own making. The library's error would quote it.
    fn start(&self, rules: String) -> Result<Parser, String> {
        match self.0.create_parser(TopLevelGrammar::from_lark(rules)) {
            Ok(parser) => Ok(Parser::new(Ok(parser))),
            Err(error) if cfg!(test) => Err(error.to_string()),
            Err(_) => Err(TOO_LARGE.into()),
        }
    }
}

/// Its clones share one lexer, and so the states that any of them has built.
type Parser = llguidance::Matcher;

/// A wider grammar to go on with, should a schema's patterns be too much for the lexer.
struct Fallback {
    compiler: Compiler,
    rules: String,
    /// Compiled for the first answer that needs it.
    parser: OnceCell<Result<Parser, String>>,
}

impl Fallback {
    fn resume(&self, tokens: &[u32]) -> Result<(Arc<[u8]>, Parser), String> {
        let mut parser = self.parser.get_or_init(|| self.compiler.start(self.rules.clone())).clone()?;
        parser.consume_tokens(tokens).map_err(brief)?;
        Ok((mask(&mut parser)?, parser))
    }
}

/// One answer's place in its grammar.
pub struct Matcher {
    parser: Parser,
    /// For the token after `tokens`.
    mask: Arc<[u8]>,
    fallback: Option<Rc<Fallback>>,
    /// The answer so far.
    tokens: Vec<u32>,
}

impl Matcher {
    /// A matcher for another answer of the same request. The two share their lexer, which holds most of the memory.
    pub fn sibling(&self) -> Self {
        Self {
            parser: self.parser.clone(),
            mask: self.mask(),
            fallback: self.fallback.clone(),
            tokens: self.tokens.clone(),
        }
    }

    pub fn mask(&self) -> Arc<[u8]> {
        self.mask.clone()
    }

    /// Takes the next tokens of the answer, and gives the mask for the one after them.
    pub fn advance(&mut self, tokens: &[u32]) -> Result<Arc<[u8]>, String> {
        self.tokens.extend(tokens);
        let next = self.parser.consume_tokens(tokens).map_err(brief).and_then(|()| mask(&mut self.parser));
        self.mask = next.or_else(|cause| {
            let (mask, parser) = self.fallback.take().ok_or(cause)?.resume(&self.tokens)?;
            self.parser = parser;
            Ok::<_, String>(mask)
        })?;
        Ok(self.mask())
    }

    /// Gives the mask after each draft token, and stays in its place. It stops before an end token, and before a
    /// token that the grammar rules out. It never takes the fallback, which the answer itself may not need.
    pub fn masks_after_drafts(&self, drafts: &[u32]) -> impl Iterator<Item = Result<Arc<[u8]>, String>> {
        let (mut parser, mut latest) = (self.parser.clone(), self.mask());
        drafts.iter().map_while(move |&token| {
            let is_end = parser.tok_env().ok()?.tok_trie().eos_tokens().contains(&token);
            (allows(&latest, token) && !is_end).then(|| {
                parser.consume_token(token).map_err(brief)?;
                latest = mask(&mut parser)?;
                Ok(latest.clone())
            })
        })
    }
}

pub fn allows(mask: &[u8], id: u32) -> bool {
    mask.get(id as usize / 8).is_some_and(|bits| bits >> (id % 8) & 1 == 1)
}

fn mask(parser: &mut Parser) -> Result<Arc<[u8]>, String> {
    let allowed = parser.compute_mask_or_eos().map_err(brief)?;
    if allowed.is_zero() {
        return Err(DEAD_END.into());
    }
    Ok(allowed.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect())
}

/// The library's errors can quote a whole grammar.
fn brief(error: impl ToString) -> String {
    let text = crate::observe::logs::one_line(&error.to_string()).replace(" <non-verbose/>", "");
    let text = text.replace("NoExtensionBias", DEAD_END);
    text[..text.floor_char_boundary(300)].into()
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::text::{
        lark::Lark,
        schema::{Notation, Source},
        tests::{sentencepiece, with_special},
    };
    use serde_json::json;
    use std::{collections::BTreeMap, sync::Mutex};

    impl Matcher {
        pub fn mask_after(&mut self, token: u32) -> Result<Arc<[u8]>, String> {
            self.advance(&[token])
        }
    }

    impl Clone for Matcher {
        /// With a lexer of its own, so that one case of a test cannot exhaust it for the next.
        fn clone(&self) -> Self {
            Self { parser: self.parser.deep_clone(), ..self.sibling() }
        }
    }

    fn compiler(vocabulary: &Vocabulary, size: u32, end: u32) -> Compiler {
        let spellings = (0..size).map(|id| spelling(vocabulary, &[end], id));
        Compiler::new(spellings.collect(), &[end], SLICES.len()).unwrap()
    }

    /// The vocabulary must come from `with_special`.
    pub fn guide(vocabulary: &Arc<Vocabulary>, grammar: Grammar) -> Matcher {
        // Setting a vocabulary up takes far longer than a grammar does.
        static KNOWN: Mutex<BTreeMap<String, Compiler>> = Mutex::new(BTreeMap::new());
        let end = vocabulary.special_id("</s>").unwrap();
        let size = vocabulary.tokenizer.get_vocab_size(true) as u32;
        let specials = vocabulary.decode(&Vec::from_iter(end..size));
        let new = || compiler(vocabulary, size, end);
        let compiler = KNOWN.lock().unwrap().entry(specials).or_insert_with(new).clone();
        compiler.compile(grammar).unwrap_or_else(|cause| panic!("{cause}"))
    }

    /// Whether the grammar lets a model write this text and then end.
    pub fn follows(vocabulary: &Vocabulary, mut guide: Matcher, text: &str) -> bool {
        let end = vocabulary.special_id("</s>").unwrap();
        let mut mask = guide.mask();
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
                let mut lark = Lark::new(&vocabulary.special_ids);
                let value = Source::of_value(&limits, true).compile().unwrap().rule(&mut lark, &notation);
                let mut guide = guide(&vocabulary, lark.finish(&value));
                for id in vocabulary.encode(beginning, false).unwrap() {
                    guide.parser.consume_token(id).unwrap();
                }
                mask(&mut guide.parser).unwrap();
                assert!(
                    guide.parser.last_step_stats().unwrap().slices_applied > 0,
                    "{limits} after {beginning}"
                );
            }
        }
    }

    #[test]
    fn siblings_keep_their_own_places_and_a_replay_gives_the_same_mask() {
        let vocabulary = with_special(&[]);
        let start = guide(&vocabulary, Grammar::Regex("(a+x|b+y)z".into()));
        let [a, b] = ["aaa", "bby"].map(|text| vocabulary.encode(text, false).unwrap());
        let (mut first, mut second) = (start.sibling(), start.sibling());
        for length in 1..=3 {
            for (matcher, ids) in [(&mut first, &a), (&mut second, &b)] {
                assert_eq!(matcher.mask_after(ids[length - 1]), start.clone().advance(&ids[..length]));
            }
        }
    }

    #[test]
    fn the_masks_after_drafts_are_those_that_the_answer_would_get() {
        let vocabulary = with_special(&[]);
        let mut matcher = guide(&vocabulary, Grammar::Regex("a{1,3}b?".into()));
        let [a, b] = ["a", "b"].map(|text| vocabulary.encode(text, false).unwrap()[0]);
        let end = vocabulary.special_id("</s>").unwrap();
        matcher.mask_after(a).unwrap();
        let cases: [(&[u32], usize); 5] =
            [(&[a, a, b], 3), (&[a, a, a, b], 2), (&[b, end, end], 1), (&[end], 0), (&[u32::MAX], 0)];
        for (drafts, count) in cases {
            let mut walker = matcher.clone();
            let expected: Vec<_> = drafts[..count].iter().map(|&id| walker.mask_after(id)).collect();
            assert_eq!(matcher.masks_after_drafts(drafts).collect::<Vec<_>>(), expected);
        }
        assert!(allows(&matcher.mask_after(a).unwrap(), a), "the drafts have not moved it");
    }

    #[test]
    fn a_special_token_cannot_spell_part_of_a_pattern() {
        let mask = compiler(&sentencepiece(), 261, 1).compile(Grammar::Regex("<s>".into())).unwrap().mask();
        assert_eq!(mask.iter().map(|byte| byte.count_ones()).sum::<u32>(), 1);
        assert_eq!(mask[0], 0);
    }
}
