//! Between the scheduler's types and the shard protocol's.

use super::{Conditioning, SequenceSampling, masks::Runs};
use crate::{
    proto::{control, shard},
    scheduler::{
        Entry, Expectation, Kind, Lookahead, Mask, Outcome, PoolSpec, Produced, RotaryLimit, Speculation,
        Step, Token,
    },
};

pub fn entry(entry: &Entry, sampling: &dyn SequenceSampling, conditioning: &Conditioning) -> shard::Entry {
    let admission = entry.admission.as_ref().map(|admission| shard::Admission {
        tokens: admission.tokens.clone(),
        sampling: Some(sampling.message(admission.prompt_len as u32)),
        score_from: admission.scored.start as u32,
        score_until: admission.scored.end as u32,
        rotary_length: admission.rotary_length as u32,
        ..conditioning.admission(entry.positions.start)
    });
    let mut message = shard::Entry {
        allowed: entry.mask.as_deref().unwrap_or_default().into(),
        mask_follows: entry.mask_follows,
        slot: entry.slot,
        admission,
        new_blocks: entry.new_blocks.iter().map(|ids| shard::Blocks { ids: ids.clone() }).collect(),
        start: entry.positions.start as u32,
        count: entry.positions.len() as u32,
        sample: entry.sample,
        restore_state: entry.restore,
        save_state: entry.save,
        ..Default::default()
    };
    match &entry.lookahead {
        Lookahead::None => {}
        Lookahead::Draft(tokens) => message.guesses.clone_from(tokens),
        Lookahead::Propose(count) => message.propose = *count as u32,
        Lookahead::MultiStep(extra_steps) => message.further = *extra_steps as u32,
    }
    message
}

/// The masks that follow a step, once the scheduler has settled them.
pub fn masks(step: &Step) -> shard::Masks {
    let sampling = step.entries.iter().filter(|entry| entry.mask_follows && entry.sample);
    let allowed = sampling.map(|entry| (entry.slot, entry.mask.as_deref().unwrap_or_default().into()));
    shard::Masks { allowed: allowed.collect() }
}

pub fn draft_masks(runs: Runs) -> shard::DraftMasks {
    let run = |masks: Vec<Mask>| shard::draft_masks::Run {
        allowed: masks.iter().map(|mask| mask[..].into()).collect(),
    };
    shard::DraftMasks { runs: runs.into_iter().map(|(slot, masks)| (slot, run(masks))).collect() }
}

pub fn outcome(outcome: shard::Outcome) -> Outcome {
    // `into_iter` would reuse the message's larger buffer, and a scored prompt's tokens are kept for long.
    let tokens = |mut tokens: Vec<shard::Token>| tokens.drain(..).map(token).collect();
    match outcome.error.is_empty() {
        true => Ok(Produced {
            scored: tokens(outcome.scored),
            sampled: tokens(outcome.tokens),
            pooled: outcome.pooled,
            proposed: outcome.proposed as usize,
            accepted: outcome.accepted as usize,
            rejected: outcome.rejected,
        }),
        false => Err(outcome.error),
    }
}

fn token(token: shard::Token) -> Token {
    Token {
        id: token.id,
        logprob: token.logprob,
        top: token.top_ids.into_iter().zip(token.top_logprobs).collect(),
    }
}

pub fn rotary_limit(limit: control::RotaryLimit) -> RotaryLimit {
    let tokens = limit.tokens as usize;
    if limit.recomputes { RotaryLimit::Longrope(tokens) } else { RotaryLimit::Dynamic(tokens) }
}

pub fn speculation(deployment: &control::Deployment) -> Option<Speculation> {
    use control::speculation::Proposer;
    let chosen = deployment.speculation.as_ref()?;
    let is_offloaded = !deployment.offloaded.is_empty();
    Some(Speculation {
        max_tokens: chosen.max_tokens as usize,
        in_shards: chosen.proposer() != Proposer::Ngrams,
        tuning: chosen.is_adaptive.then_some(Expectation {
            acceptance: if chosen.proposer() == Proposer::Self_ { 0.92 } else { 0.7 },
            proposer_cost: chosen.cost,
            free_rows: if deployment.device == "cpu" && !is_offloaded { 12.0 } else { 64.0 },
            plain_samples: if is_offloaded { 1 } else { 4 },
        }),
    })
}

/// Each pool is as large as the smallest that any rank can hold.
pub fn pools(ranks: &[shard::InfoResponse]) -> Vec<PoolSpec> {
    let pool = |(index, cache): (usize, &shard::CacheGroup)| PoolSpec {
        kind: match cache.kind() {
            shard::cache_group::Kind::Full => Kind::Full,
            shard::cache_group::Kind::Windowed => Kind::Windowed(cache.window as usize),
            shard::cache_group::Kind::Recurrent => Kind::Recurrent,
        },
        block_tokens: ranks[0].block_tokens as usize,
        blocks: ranks.iter().map(|rank| rank.caches[index].blocks).min().unwrap_or(0) as usize,
    };
    ranks[0].caches.iter().enumerate().map(pool).collect()
}
