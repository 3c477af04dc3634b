//! The tokens that the model's generation config rules out, on every route.

use crate::proto::{
    control::GenerationRules,
    shard::{Ban, Sampling},
};

pub struct ModelBans {
    pub rules: GenerationRules,
    pub end_ids: Vec<u32>,
}

impl ModelBans {
    /// A request's settings with the bans added. Under a grammar the later bans are the first to give way.
    pub(super) fn added_to(&self, sampling: &Sampling, prompt_len: u32) -> Sampling {
        let rules = &self.rules;
        let until = |ids: &[u32], until| Ban { ids: ids.into(), after: Vec::new(), until };
        let bad_words = rules.bad_words_ids.iter().filter_map(|word| word.ids.split_last());
        let min_length = rules.min_length.max(prompt_len.saturating_add(rules.min_new_tokens));

        let mut sampling = sampling.clone();
        sampling.bans.push(until(&rules.suppress_tokens, 0));
        sampling.bans.extend(bad_words.map(|(&id, after)| Ban {
            ids: vec![id],
            after: after.into(),
            until: 0,
        }));
        sampling.bans.push(until(&rules.begin_suppress_tokens, prompt_len + 1));
        sampling.bans.extend((min_length > prompt_len).then(|| until(&self.end_ids, min_length)));
        sampling.bans.retain(|ban| !ban.ids.is_empty());
        sampling.no_repeat_ngram_size = rules.no_repeat_ngram_size;
        sampling
    }
}
