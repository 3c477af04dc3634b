"""The name that each of a GGUF file's tensors has in its family's own checkpoints.

The `gguf` package maps the other way, and from many names to one.
"""

import re
from dataclasses import dataclass, field

BLOCK = re.compile(r"blk\.(\d{1,9})\.(.+)", re.ASCII)
PROJECTIONS = ("gate", "up", "down")
# This stands for an expert's number in the name of a tensor that holds all the experts.
EXPERT = "{expert}"

# A key with a dot is a whole tensor. The others are modules, whose tensors keep `.weight` or `.bias`.
LLAMA_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LLAMA_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{role}": f"self_attn.{role}_proj" for role in "qkv"},
    **{f"attn_{role}_norm": f"self_attn.{role}_norm" for role in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{role}": f"mlp.{role}_proj" for role in PROJECTIONS},
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{role}_exps": f"mlp.experts.{EXPERT}.{role}_proj" for role in PROJECTIONS},
    **{f"ffn_{role}_shexp": f"mlp.shared_experts.{role}_proj" for role in PROJECTIONS},
}
# Some architectures have another name for the norm after attention. Of two names, messages use the first.
POST_NORM_LAYER = {"post_attention_norm": "post_attention_layernorm"} | LLAMA_LAYER
GEMMA_LAYER = POST_NORM_LAYER | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


@dataclass(frozen=True)
class Names:
    layer: dict[str, str]
    outside: dict[str, str] = field(default_factory=lambda: LLAMA_OUTSIDE)
    layers_at: str = "model.layers"

    def in_family(self, stored: str) -> str | None:
        if block := BLOCK.fullmatch(stored):
            name = _look_up(self.layer, block[2])
            return name and f"{self.layers_at}.{int(block[1])}.{name}"
        return _look_up(self.outside, stored)

    def in_file(self, name: str) -> str:
        """Gives the name that a tensor has in the file, or would have, for messages."""
        number, _, rest = name.removeprefix(f"{self.layers_at}.").partition(".")
        table, prefix = (self.layer, f"blk.{number}.") if number.isdecimal() else (self.outside, "")
        wanted = re.sub(r"(?<=experts\.)\d+", EXPERT, rest) if prefix else name
        stored = _look_up({theirs: ours for ours, theirs in reversed(table.items())}, wanted)
        return prefix + stored if stored else name


def _look_up(table: dict[str, str], name: str) -> str | None:
    module, _, role = name.rpartition(".")
    if name in table:
        return table[name]
    return f"{table[module]}.{role}" if module in table and role in ("weight", "bias") else None


QWEN3_5 = Names(
    POST_NORM_LAYER
    | {
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        **{f"ffn_{role}_shexp": f"mlp.shared_expert.{role}_proj" for role in PROJECTIONS},
    }
)
GEMMA4 = Names(
    GEMMA_LAYER
    | {
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        **{f"ffn_{role}_exps": f"experts.{EXPERT}.{role}_proj" for role in PROJECTIONS},
    },
    LLAMA_OUTSIDE
    | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
)
DEEPSEEK = Names(
    LLAMA_LAYER
    | {
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
    }
)
GPT2 = Names(
    {
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
    {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
    },
    "transformer.h",
)
# By `model_type`. The others have Llama's names.
FAMILIES = {
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5,
    "gemma3_text": Names(GEMMA_LAYER),
    "gemma4_text": GEMMA4,
    "glm4_moe": Names(POST_NORM_LAYER),
    "gpt_oss": Names(
        POST_NORM_LAYER | {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"}
    ),
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "phi3": Names(LLAMA_LAYER | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
    "gpt2": GPT2,
}


def names_for(config: dict[str, object]) -> Names:
    if config["model_type"] == "falcon":
        return _falcon(two_norms=config["num_ln_in_parallel_attn"] == 2)
    return FAMILIES.get(str(config["model_type"])) or Names(LLAMA_LAYER)


def _falcon(two_norms: bool) -> Names:
    layer = {
        "attn_norm": "ln_mlp" if two_norms else "input_layernorm",
        "attn_norm_2": "ln_attn",
        "attn_qkv": "self_attention.query_key_value",
        "attn_output": "self_attention.dense",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    }
    outside = {
        "token_embd": "transformer.word_embeddings",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
    }
    return Names(layer, outside, "transformer.h")
