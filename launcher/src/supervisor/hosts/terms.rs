//! What hosts must agree on. Settings must be equal; limits that follow from free memory are shared out.

use crate::proto::{
    control::{Deployment, ModelOptions, Settings},
    hosts::Trouble,
};
use std::collections::{BTreeSet, HashMap};

pub type Terms = HashMap<String, String>;

const VERSION: &str = "Shardline's version";
const UNSET: &str = "unset";

/// The names are those that a refusal uses.
pub fn of(asked: &Settings, chosen: &Deployment) -> Terms {
    let or_unset = |value: Option<String>| value.filter(|value| !value.is_empty()).unwrap_or(UNSET.into());
    let limit = |limit: Option<u32>| or_unset(limit.map(|limit| limit.to_string()));
    let graphs = asked.cuda_graphs.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let terms = [
        (VERSION, env!("CARGO_PKG_VERSION").into()),
        ("`--nnodes`", chosen.hosts.to_string()),
        ("`--num-shard`", chosen.shards.to_string()),
        ("`--device`", chosen.device.clone()),
        ("`--dtype`", chosen.dtype.clone()),
        ("`--kernels`", chosen.kernels.clone()),
        ("`--collective`", chosen.collective.clone()),
        ("`--cuda-graphs`", or_unset(Some(graphs))),
        ("`--offload`", if chosen.offloaded.is_empty() { "unused" } else { "in use" }.into()),
        ("`--kv-cache-dir`", if chosen.block_store.is_some() { "given" } else { UNSET }.into()),
        ("`--max-loras`", limit(chosen.adapters.as_ref().map(|pool| pool.slots).filter(|slots| *slots > 0))),
        ("`--speculate`", limit(chosen.speculation.as_ref().map(|each| each.max_tokens))),
        (
            "the proposer of draft tokens",
            or_unset(chosen.speculation.as_ref().map(|each| each.proposer().as_str_name().to_lowercase())),
        ),
        ("`--max-image-tokens`", limit(chosen.images.as_ref().map(|images| images.max_tokens))),
        ("`--max-image-pixels`", limit(chosen.images.as_ref().map(|images| images.max_pixels))),
        ("`--max-input-tokens`", limit(asked.max_input_tokens)),
        ("`--max-total-tokens`", limit(asked.max_total_tokens)),
        ("`--max-batch-prefill-tokens`", limit(asked.max_step_tokens)),
        ("`--max-batch-total-tokens`", limit(asked.max_cache_tokens)),
        (
            "`--max-batch-size` or `--max-concurrent-requests`",
            limit(Some(asked.max_sequences).filter(|asked| *asked > 0)),
        ),
    ];
    let mut terms: Terms = terms.into_iter().map(|(name, value)| (name.into(), value)).collect();
    for (field, value) in chosen.model_options.iter().flat_map(ModelOptions::given) {
        terms.insert(
            ModelOptions::flag(&field),
            value.as_str().map_or_else(|| value.to_string(), String::from),
        );
    }
    terms
}

pub(super) fn compare(leader: &Terms, worker: &Terms, host: u32) -> Result<(), Trouble> {
    let differs = |name: &&str| leader.get(*name) != worker.get(*name);
    // Another version may have other terms, or mean something else by them.
    let names: BTreeSet<_> = match differs(&VERSION) {
        true => [VERSION].into(),
        false => leader.keys().chain(worker.keys()).map(String::as_str).filter(differs).collect(),
    };
    let describe = |name: &&str| {
        let [on_worker, on_leader] =
            [worker, leader].map(|terms| terms.get(*name).map_or(UNSET, String::as_str));
        format!("{name} is {on_worker} on host {host} and {on_leader} on the leader")
    };
    let cause = names.iter().map(describe).collect::<Vec<_>>().join("; ");
    let hint = "Give every host the same version, checkpoint and flags; only `--node-rank` must differ";
    if names.is_empty() { Ok(()) } else { Err(Trouble { cause, hint: hint.into(), permanent: true }) }
}

/// Lowers the leader's limits to what a worker has memory for.
pub(super) fn fit(agreed: &mut Deployment, worker: &Deployment) {
    agreed.max_total_tokens = agreed.max_total_tokens.min(worker.max_total_tokens);
    agreed.max_step_tokens = agreed.max_step_tokens.min(worker.max_step_tokens);
    agreed.max_sequences = agreed.max_sequences.min(worker.max_sequences);
    agreed.max_outputs = agreed.max_outputs.min(worker.max_outputs);
    agreed.cache_blocks = agreed.cache_blocks.min(worker.cache_blocks);
    agreed.graph_batches.iter_mut().for_each(|batch| *batch = agreed.max_sequences.min(*batch));
    agreed.graph_batches.dedup();
}

/// Open requests count on the agreed limits. Free memory wavers, so a host may come back a tenth short.
pub(super) fn check_capacity(agreed: &Deployment, worker: &Deployment, host: u32) -> Result<(), Trouble> {
    let limits = [
        ("tokens in a request", agreed.max_total_tokens, worker.max_total_tokens),
        ("tokens in a step", agreed.max_step_tokens, worker.max_step_tokens),
        ("blocks in the cache", agreed.cache_blocks, worker.cache_blocks),
    ];
    match limits.into_iter().find(|(_, needs, has)| *has < needs - needs / 10) {
        Some((what, needs, has)) => Err(Trouble {
            cause: format!("host {host} has memory for {has} {what}, and the running server has {needs}"),
            hint: "Free some memory on that host, or start every host again".into(),
            permanent: true,
        }),
        None => Ok(()),
    }
}

/// The agreed deployment, with what is a host's own business.
pub(super) fn localize(agreed: Deployment, own: &Deployment) -> Deployment {
    let own = own.clone();
    Deployment {
        host: own.host,
        config_folder: own.config_folder,
        weights_path: own.weights_path,
        is_gguf: own.is_gguf,
        cores: own.cores,
        gpus: own.gpus,
        gpu_budget_bytes: own.gpu_budget_bytes,
        offloaded: own.offloaded,
        expert_cache_bytes: own.expert_cache_bytes,
        speculation: own.speculation,
        offload_dir: own.offload_dir,
        block_store: own.block_store,
        warnings: own.warnings,
        adapters: own.adapters,
        ..agreed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_all_that_is_said() {
        let leader = of(&Settings::default(), &Deployment::default());
        let worker = [(VERSION.into(), "0.0.1".into())].into();
        let expected =
            format!("Shardline's version is 0.0.1 on host 2 and {} on the leader", env!("CARGO_PKG_VERSION"));
        assert_eq!(compare(&leader, &worker, 2).unwrap_err().cause, expected);
    }

    #[test]
    fn a_refusal_names_the_flag_of_each_model_option_that_differs() {
        let with = |options| {
            of(&Settings::default(), &Deployment { model_options: Some(options), ..Deployment::default() })
        };
        let common = ModelOptions { quantize: "int8".into(), ..ModelOptions::default() };
        let leader = with(ModelOptions { kv_cache_dtype: "fp8_e4m3fn".into(), ..common.clone() });
        let worker = with(ModelOptions { trust_remote_code: true, ..common });
        assert_eq!(
            compare(&leader, &worker, 1).unwrap_err().cause,
            "`--kv-cache-dtype` is unset on host 1 and fp8_e4m3fn on the leader; \
             `--trust-remote-code` is true on host 1 and unset on the leader"
        );
    }

    #[test]
    fn the_smallest_host_sets_the_limits_and_must_then_keep_them() {
        let with =
            |cache_blocks, max_sequences| Deployment { cache_blocks, max_sequences, ..Deployment::default() };
        let mut agreed = Deployment { graph_batches: vec![1, 8, 16, 32], ..with(500, 32) };
        fit(&mut agreed, &with(100, 12));
        assert_eq!(agreed, Deployment { graph_batches: vec![1, 8, 12], ..with(100, 12) });
        assert!(check_capacity(&agreed, &with(95, 12), 1).is_ok());
        let refusal = check_capacity(&agreed, &with(50, 12), 1).unwrap_err();
        assert_eq!(
            refusal.cause,
            "host 1 has memory for 50 blocks in the cache, and the running server has 100"
        );
    }
}
