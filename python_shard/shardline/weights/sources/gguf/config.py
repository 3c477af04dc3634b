"""Writes a GGUF file's metadata as the `config.json` of the family that computes it.

Where the converter drops a setting, the value is the one that llama.cpp assumes, or is read from the tensors.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gguf import ExpertGatingFuncType
from loguru import logger

from shardline.problems import Problem
from shardline.weights.sources.gguf.metadata import HINT, Metadata
from shardline.weights.sources.gguf.names import BLOCK
from shardline.weights.sources.source import StoredTensor

Json = dict[str, Any]

MAX_LAYERS = MAX_EXPERTS = 4096
MAX_HEAD_DIM = 1 << 16
# These keys of a config are ours. The first holds what each rotary frequency is divided by, and the second
# says that GPT-2's matrices are stored as any other family's.
FREQUENCY_DIVISORS, LINEAR_LAYOUT = "frequency_divisors", "linear_layout"
# Gemma 3 27B, which is told by its depth, scales its attention scores unlike the others.
GEMMA3_27B_LAYERS = 62
# Gemma 4's converter stops a pair from turning with a divisor of 1e30.
STOPPING_DIVISOR = 1e20

# These keys would change the result, and no family of ours applies them. Each has its neutral value.
UNAPPLIED = {
    ".attention.causal": True,
    **dict.fromkeys([".embedding_scale", ".residual_scale", ".logit_scale", ".expert_weights_scale"], 1),
    **dict.fromkeys([".rope.scaling.attn_factor", ".rope.scaling.yarn_ext_factor", ".num_loops"], 1),
    **dict.fromkeys([".attention.scale", ".attention.clamp_kqv", ".attention.max_alibi_bias"], 0),
    **dict.fromkeys([".attention.temperature_scale", ".attention.sliding_window", ".rope.scaling.alpha"], 0),
    **dict.fromkeys([".attn_logit_softcapping", ".final_logit_softcapping", ".swiglu_clamp"], 0),
    **dict.fromkeys([".attention.rope_pattern", ".hidden_activation", ".realtime_delay_tokens"], None),
}
# These repeat what the tensors or other keys say, or are about images and embeddings.
IRRELEVANT = (
    *(".vocab_size", ".tensor_data_layout", ".feed_forward_length", ".pooling_type", ".classifier."),
    *(".attention.key_length", ".attention.value_length", ".attention.head_count_kv", ".expert_"),
    *(
        ".rope.dimension_",
        ".rope.scaling.",
        ".full_attention_interval",
        ".n_deepstack_layers",
        ".vision.",
        ".mm.",
    ),
)


@dataclass(frozen=True)
class Described:
    """All that a config is made from."""

    metadata: Metadata
    # These have their names in the file.
    tensors: Mapping[str, StoredTensor]
    # This has the values of the tensors that scale rotary frequencies.
    rotary_factors: Mapping[str, list[float]]

    def has(self, role: str) -> bool:
        """Says whether any layer has this tensor."""
        return any(name.endswith(f".{role}") for name in self.tensors)

    def rows(self, name: str) -> int:
        if name not in self.tensors:
            raise self._missing(name)
        return self.tensors[name].shape[0]

    def factors(self, name: str) -> list[float]:
        if name not in self.rotary_factors:
            raise self._missing(name)
        return self.rotary_factors[name]

    def _missing(self, name: str) -> Problem:
        return Problem("tensor", name, f"`{name}` is missing from `{self.metadata.path.name}`", HINT)

    @cached_property
    def layers(self) -> int:
        """The blocks after these are for multi-token prediction."""
        blocks = self.metadata.count(".block_count", maximum=MAX_LAYERS)
        layers = blocks - self.metadata.count(".nextn_predict_layers", 0, blocks - 1, minimum=0)
        # Building a model takes time for each layer and expert, so their counts are checked first.
        stored = len({block[1] for block in map(BLOCK.fullmatch, self.tensors) if block})
        if layers > stored:
            raise self.metadata.refusal(
                ".block_count", f"{stored}, as the file has tensors of that many layers"
            )
        return layers


def config_of(file: Described) -> Json:
    metadata = file.metadata
    kind = metadata.text("general.type", "model")
    if kind != "model":
        message = f"`{metadata.path.name}` holds no model: its `general.type` is {kind[:40]!r}"
        raise Problem("file", metadata.path.name, message, "Name the file of the language model itself")
    if metadata.architecture not in ARCHITECTURES:
        wanted = f"one of those that can be served from GGUF: {', '.join(ARCHITECTURES)}"
        raise metadata.refusal("general.architecture", wanted, "Serve the checkpoint that it was made from")
    config = ARCHITECTURES[metadata.architecture](file)
    _refuse_unapplied(metadata)
    return config


def _refuse_unapplied(metadata: Metadata) -> None:
    hint = "No family here computes that"
    for key in metadata.keys():  # noqa: SIM118
        if ".hadamard." in key:
            raise metadata.refusal(key, "absent: the weights are stored rotated", hint)
    for key, value in metadata.unread().items():
        if key in UNAPPLIED and value != UNAPPLIED[key]:
            raise metadata.refusal(key, "absent" if UNAPPLIED[key] is None else str(UNAPPLIED[key]), hint)
        if key not in UNAPPLIED and not key.startswith(IRRELEVANT):
            logger.warning(
                f"`{metadata.architecture}{key}` in `{metadata.path.name}` is not known, and is ignored"
            )


def _sizes(file: Described, model_type: str) -> Json:
    return {
        "model_type": model_type,
        "vocab_size": file.rows("token_embd.weight"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "num_hidden_layers": file.layers,
        "hidden_size": file.metadata.count(".embedding_length"),
        "num_attention_heads": file.metadata.count(".attention.head_count"),
        "max_position_embeddings": file.metadata.count(".context_length"),
    }


def _stack(file: Described, model_type: str, partial_rotary: bool = False) -> Json:
    """Gives the keys that Llama's descendants share."""
    metadata, config = file.metadata, _sizes(file, model_type)
    heads = config["num_attention_heads"]
    head_dim = metadata.count(".attention.key_length", config["hidden_size"] // heads, MAX_HEAD_DIM)
    rotated = metadata.count(".rope.dimension_count", head_dim, head_dim, 2 if partial_rotary else head_dim)
    rotary = _rotary(file)
    if partial_rotary:
        rotary["partial_rotary_factor"] = _share(rotated, head_dim)
    return config | {
        "head_dim": head_dim,
        "num_key_value_heads": metadata.count(".attention.head_count_kv", heads),
        # A model that has only experts may state no width for an MLP.
        "intermediate_size": metadata.count(
            ".feed_forward_length", 1 if file.has("ffn_gate_inp.weight") else None
        ),
        "rms_norm_eps": metadata.number(".attention.layer_norm_rms_epsilon"),
        "attention_bias": file.has("attn_q.bias") or file.has("attn_qkv.bias"),
        "mlp_bias": file.has("ffn_down.bias"),
        "rope_parameters": rotary,
    }


def _share(part: int, whole: int) -> float:
    """A family multiplies this by `whole` and rounds down, which must give `part` again."""
    share = part / whole
    return share if int(share * whole) == part else (part + 0.5) / whole


def _rotary(file: Described, theta: float = 10_000.0, truncates: bool = True) -> Json:
    metadata = file.metadata
    rotary: Json = {"rope_type": "default", "rope_theta": metadata.number(".rope.freq_base", theta)}
    if "rope_freqs.weight" in file.rotary_factors:
        rotary[FREQUENCY_DIVISORS] = file.rotary_factors["rope_freqs.weight"]
    kind = metadata.text(".rope.scaling.type", "linear")
    factor = metadata.optional_number(".rope.scaling.factor") or metadata.optional_number(
        ".rope.scale_linear"
    )
    trained_key = ".rope.scaling.original_context_length"
    trained = metadata.count(trained_key, metadata.count(".context_length"))
    if kind == "longrope" or "rope_factors_long.weight" in file.rotary_factors:
        for length in ("short", "long"):
            rotary[f"{length}_factor"] = file.factors(f"rope_factors_{length}.weight")
        return rotary | {
            "rope_type": "longrope",
            "original_max_position_embeddings": trained,
            "attention_factor": metadata.optional_number(".rope.scaling.attn_factor"),
        }
    if kind not in ("none", "linear", "yarn"):
        raise metadata.refusal(".rope.scaling.type", "none, linear, yarn or longrope")
    if kind == "none" or not factor:
        return rotary
    if kind == "linear":
        return rotary | {"rope_type": kind, "factor": factor}
    return rotary | {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": trained,
        "truncate": metadata.flag(".rope.scaling.yarn_truncate", truncates),
        "attention_factor": metadata.optional_number(".rope.scaling.yarn_attn_factor"),
        "beta_fast": metadata.optional_number(".rope.scaling.yarn_beta_fast"),
        "beta_slow": metadata.optional_number(".rope.scaling.yarn_beta_slow"),
    }


def _window(metadata: Metadata) -> int | None:
    return metadata.count(".attention.sliding_window", 0, minimum=0) or None


def _layer_types(file: Described, period: int) -> list[str]:
    """Of each `period` layers the last sees everything, unless the file has a pattern of its own."""
    key = ".attention.sliding_window_pattern"
    if isinstance(file.metadata.get(key), list):
        windowed = file.metadata.flags(key, file.layers)
    else:
        period = file.metadata.count(key, period)
        windowed = [(index + 1) % period > 0 for index in range(file.layers)]
    return ["sliding_attention" if each else "full_attention" for each in windowed]


def _experts(file: Described, count_key: str) -> Json:
    count = file.metadata.count(".expert_count", maximum=MAX_EXPERTS)
    routers = (tensor for name, tensor in file.tensors.items() if name.endswith(".ffn_gate_inp.weight"))
    # llama.cpp's quantizer drops a leading dimension of 1.
    routed = next((math.prod(router.shape[:-1]) for router in routers), 0)
    if count != routed:
        raise file.metadata.refusal(
            ".expert_count", f"{routed}, as the file's routers choose among that many"
        )
    return {count_key: count, "num_experts_per_tok": file.metadata.count(".expert_used_count", maximum=count)}


def _small_experts(file: Described, count_key: str = "num_experts") -> Json:
    inner = file.metadata.count(".expert_feed_forward_length")
    return _experts(file, count_key) | {"moe_intermediate_size": inner}


def _llama(file: Described) -> Json:
    window = _window(file.metadata)
    if file.metadata.count(".expert_count", 0, minimum=0):
        config = _stack(file, "mixtral") | _experts(file, "num_local_experts")
    else:
        config = _stack(file, "mistral" if window else "llama")
    if strength := file.metadata.optional_number(".rope.scaling.yarn_log_multiplier"):
        config["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": strength}
    return config | {"sliding_window": window}


def _qwen3_moe(file: Described) -> Json:
    return _stack(file, "qwen3_moe") | _small_experts(file) | {"norm_topk_prob": True}


def _qwen3_5(file: Described) -> Json:
    metadata, key = file.metadata, ".attention.recurrent_layers"
    value_heads = metadata.count(".ssm.time_step_rank")
    config = _stack(file, "qwen3_5_text", partial_rotary=True) | {
        "linear_conv_kernel_dim": metadata.count(".ssm.conv_kernel", minimum=2),
        "linear_key_head_dim": metadata.count(".ssm.state_size"),
        "linear_num_key_heads": metadata.count(".ssm.group_count", maximum=value_heads),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": metadata.count(".ssm.inner_size", minimum=value_heads) // value_heads,
    }
    if value_heads % config["linear_num_key_heads"]:
        raise metadata.refusal(".ssm.group_count", f"a divisor of the {value_heads} value heads")
    if metadata.has(key):
        recurrent = metadata.flags(key, file.layers)
    else:
        period = metadata.count(".full_attention_interval", 4)
        recurrent = [(index + 1) % period > 0 for index in range(file.layers)]
    return config | {"layer_types": ["linear_attention" if each else "full_attention" for each in recurrent]}


def _qwen3_5_moe(file: Described) -> Json:
    shared = file.metadata.count(".expert_shared_feed_forward_length")
    own = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared}
    return _qwen3_5(file) | _small_experts(file) | own


def _gemma(file: Described, full_rotary: Json) -> Json:
    sliding_rotary = {
        "rope_type": "default",
        "rope_theta": file.metadata.number(".rope.freq_base_swa", 10_000.0),
    }
    return {
        "rope_parameters": {"full_attention": full_rotary, "sliding_attention": sliding_rotary},
        "sliding_window": _window(file.metadata),
        "layer_types": _layer_types(file, 6),
        "final_logit_softcapping": file.metadata.optional_number(".final_logit_softcapping"),
    }


def _gemma3(file: Described) -> Json:
    config = _stack(file, "gemma3_text") | _gemma(file, _rotary(file, theta=1e6))
    scalar = config["head_dim"]
    if file.layers == GEMMA3_27B_LAYERS:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    if scale := file.metadata.optional_number(".attention.scale"):
        scalar = 1 / scale / scale
    return config | {"query_pre_attn_scalar": scalar}


def _gemma4(file: Described) -> Json:
    metadata, layers = file.metadata, file.layers
    full_dim = metadata.count(".attention.key_length", maximum=MAX_HEAD_DIM)
    sliding_dim = metadata.count(".attention.key_length_swa", maximum=MAX_HEAD_DIM)
    metadata.count(".rope.dimension_count_swa", sliding_dim, sliding_dim, sliding_dim)
    config = _sizes(file, "gemma4_text") | _gemma(file, _proportional_rotary(file, full_dim))
    shared = metadata.count(".attention.shared_kv_layers", 0, layers, minimum=0)
    widths = metadata.counts(".feed_forward_length", layers)
    kv_heads = metadata.counts(".attention.head_count_kv", layers)
    full = [index for index, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
    sliding = next((index for index in range(layers) if index not in full), 0)
    has_values = any(
        f"blk.{index}.attn_{role}.weight" in file.tensors for index in full for role in ("v", "qkv")
    )
    config |= {
        "head_dim": sliding_dim,
        "num_key_value_heads": kv_heads[sliding],
        "per_layer_config": {
            str(index): {"head_dim": full_dim, "num_key_value_heads": kv_heads[index]} for index in full
        },
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "rms_norm_eps": metadata.number(".attention.layer_norm_rms_epsilon"),
        "attention_bias": file.has("attn_q.bias") or file.has("attn_qkv.bias"),
        "hidden_size_per_layer_input": metadata.count(".embedding_length_per_layer_input", 0, minimum=0),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = file.rows("per_layer_token_embd.weight")
    if file.has("ffn_gate_inp.weight"):
        config |= _small_experts(file) | {"enable_moe_block": True}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config


def _proportional_rotary(file: Described, head_dim: int) -> Json:
    rotary = _rotary(file, theta=1e6)
    divisors = rotary.pop(FREQUENCY_DIVISORS, [1.0] * (head_dim // 2))
    turning = divisors.count(1.0)
    if (
        len(divisors) != head_dim // 2
        or not turning
        or min(divisors[turning:], default=1e30) < STOPPING_DIVISOR
    ):
        name = "rope_freqs.weight"
        message = (
            f"`{name}` in `{file.metadata.path.name}` does not describe Gemma 4's partial rotary positions"
        )
        raise Problem("tensor", name, message, HINT)
    if rotary["rope_type"] not in ("default", "linear"):
        raise file.metadata.refusal(".rope.scaling.type", "none or linear")
    return rotary | {"rope_type": "proportional", "partial_rotary_factor": _share(2 * turning, head_dim)}


def _gpt_oss(file: Described) -> Json:
    return (
        _stack(file, "gpt_oss")
        | _experts(file, "num_local_experts")
        | {
            "intermediate_size": file.metadata.count(".expert_feed_forward_length"),
            "rope_parameters": _rotary(file, truncates=False),
            "sliding_window": _window(file.metadata),
            "layer_types": _layer_types(file, 2),
        }
    )


def _grouped_experts(file: Described) -> Json:
    """Gives DeepSeek's routing, which GLM shares."""
    metadata = file.metadata
    groups = metadata.count(".expert_group_count", 1, minimum=0) or 1
    return _small_experts(file, "n_routed_experts") | {
        "n_shared_experts": metadata.count(".expert_shared_count", 0, minimum=0),
        "first_k_dense_replace": metadata.count(".leading_dense_block_count", 0, minimum=0),
        "n_group": groups,
        "topk_group": metadata.count(".expert_group_used_count", groups, groups, minimum=0) or groups,
        "routed_scaling_factor": metadata.optional_number(".expert_weights_scale") or 1.0,
        "norm_topk_prob": metadata.flag(".expert_weights_norm", False),
    }


def _uses_sigmoid(file: Described) -> bool:
    """Where the file does not say, the correction bias tells, since only sigmoid routing has one."""
    softmax, sigmoid = int(ExpertGatingFuncType.SOFTMAX), int(ExpertGatingFuncType.SIGMOID)
    usual = sigmoid if file.has("exp_probs_b.bias") else softmax
    return (file.metadata.count(".expert_gating_func", usual, sigmoid, minimum=0) or usual) == sigmoid


def _glm4_moe(file: Described) -> Json:
    if not _uses_sigmoid(file):
        raise file.metadata.refusal(".expert_gating_func", "2, which is sigmoid")
    config = _stack(file, "glm4_moe", partial_rotary=True) | _grouped_experts(file)
    return config | {"use_qk_norm": file.has("attn_q_norm.weight")}


def _deepseek(file: Described) -> Json:
    metadata = file.metadata
    is_v3 = _uses_sigmoid(file)
    config = _sizes(file, "deepseek_v3" if is_v3 else "deepseek_v2") | _grouped_experts(file)
    if not is_v3:
        if config["norm_topk_prob"]:
            raise metadata.refusal(".expert_weights_norm", "false where experts are chosen by softmax")
        config["topk_method"] = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
    # Files from before llama.cpp had MLA give a head's own sizes under the plain keys.
    suffix = "_mla" if metadata.has(".attention.key_length_mla") else ""
    rotated = metadata.count(".rope.dimension_count", maximum=MAX_HEAD_DIM)
    rotary = _rotary(file)
    if multiplier := metadata.optional_number(".rope.scaling.yarn_log_multiplier"):
        # The converter stores a tenth of `mscale_all_dim`, and drops `mscale`. All releases have them equal.
        rotary |= dict.fromkeys(["mscale", "mscale_all_dim"], 10 * multiplier)
    return config | {
        "intermediate_size": metadata.count(".feed_forward_length"),
        "rms_norm_eps": metadata.number(".attention.layer_norm_rms_epsilon"),
        "attention_bias": file.has("attn_kv_a_mqa.bias"),
        "q_lora_rank": metadata.count(".attention.q_lora_rank", 0, minimum=0) or None,
        "kv_lora_rank": metadata.count(".attention.kv_lora_rank"),
        "qk_nope_head_dim": metadata.count(f".attention.key_length{suffix}", minimum=rotated + 1) - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": metadata.count(f".attention.value_length{suffix}"),
        "rope_parameters": rotary,
    }


def _phi3(file: Described) -> Json:
    config = _stack(file, "phi3", partial_rotary=True)
    trained = config["rope_parameters"].get("original_max_position_embeddings")
    return config | {"sliding_window": _window(file.metadata), "original_max_position_embeddings": trained}


def _gpt2(file: Described) -> Json:
    # Here and in Falcon, the converter states four times the hidden size, whatever the MLP's width is.
    return _sizes(file, "gpt2") | {
        "n_inner": file.rows("blk.0.ffn_up.weight"),
        "layer_norm_epsilon": file.metadata.number(".attention.layer_norm_epsilon"),
        LINEAR_LAYOUT: True,
    }


def _falcon(file: Described) -> Json:
    # The newer architecture covers the older ones that the converter takes.
    return _sizes(file, "falcon") | {
        "new_decoder_architecture": True,
        "num_kv_heads": file.metadata.count(".attention.head_count_kv", 1),
        "num_ln_in_parallel_attn": 2 if file.has("attn_norm_2.weight") else 1,
        "ffn_hidden_size": file.rows("blk.0.ffn_up.weight"),
        "layer_norm_epsilon": file.metadata.number(".attention.layer_norm_epsilon"),
        "rope_parameters": _rotary(file),
    }


# By `general.architecture`. A vision model's file holds only its text model.
ARCHITECTURES: dict[str, Callable[[Described], Json]] = {
    **dict.fromkeys(["llama", "mistral3"], _llama),
    **dict.fromkeys(["qwen2", "qwen2vl"], lambda file: _stack(file, "qwen2")),
    **dict.fromkeys(["qwen3", "qwen3vl"], lambda file: _stack(file, "qwen3")),
    **dict.fromkeys(["qwen3moe", "qwen3vlmoe"], _qwen3_moe),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "glm4moe": _glm4_moe,
    "deepseek2": _deepseek,
    "phi3": _phi3,
    "gpt2": _gpt2,
    "falcon": _falcon,
}
