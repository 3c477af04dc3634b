//! The tokens that the model's generation config rules out, on every route.

use crate::{
    driver::SequenceSampling,
    proto::{
        control::GenerationRules,
        shard::{Ban, Sampling},
    },
};
use std::sync::Arc;

/// An item of a list takes as much of a shard's memory as so many tokens.
const TOKENS_PER_ITEM: usize = 8;

pub struct ModelBans {
    pub rules: GenerationRules,
    pub end_ids: Vec<u32>,
}

/// A request's sampling under the model's bans. These may be long, so they are copied only for an admission.
pub struct WithBans {
    pub sampling: Sampling,
    pub bans: Arc<ModelBans>,
    /// The request's `min_tokens`, and the tokens that end its answer.
    pub min_tokens: u32,
    pub end_ids: Vec<u32>,
}

impl SequenceSampling for WithBans {
    fn size_in_tokens(&self) -> usize {
        let rules = &self.bans.rules;
        let items = super::item_count(&self.sampling) + rules.bad_words_ids.len();
        TOKENS_PER_ITEM * items + rules.suppress_tokens.len()
    }

    /// Under a grammar the later bans are the first to give way.
    fn message(&self, prompt_len: u32) -> Sampling {
        let ModelBans { rules, end_ids } = &*self.bans;
        let until = |ids: &[u32], until| Ban { ids: ids.into(), after: Vec::new(), until };
        let bad_words = rules.bad_words_ids.iter().filter_map(|word| word.ids.split_last());
        let min_length = rules.min_length.max(prompt_len.saturating_add(rules.min_new_tokens));

        let mut sampling = self.sampling.clone();
        sampling.bans.push(until(&rules.suppress_tokens, 0));
        sampling.bans.extend(bad_words.map(|(&id, after)| Ban {
            ids: vec![id],
            after: after.into(),
            until: 0,
        }));
        sampling.bans.push(until(&rules.begin_suppress_tokens, prompt_len + 1));
        sampling.bans.extend((min_length > prompt_len).then(|| until(end_ids, min_length)));
        sampling
            .bans
            .extend((self.min_tokens > 0).then(|| until(&self.end_ids, prompt_len + self.min_tokens)));
        sampling.bans.retain(|ban| !ban.ids.is_empty());
        sampling.no_repeat_ngram_size = rules.no_repeat_ngram_size;
        sampling
    }
}
